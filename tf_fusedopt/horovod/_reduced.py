"""Keeps a distributed optimizer from reducing what a distributed tape has reduced."""

from __future__ import annotations

import itertools
import weakref
from collections.abc import Sequence
from typing import Any

from tf_fusedopt._state.variables import backing, path_of

_clock = itertools.count()
# The gradients that a tape has reduced, by `id`. Clipping makes new tensors, which would not be
# recognized, so their variables are noted too, with the tick of `_clock` at which that happened.
_gradients: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_weights: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()
_reduced_at: dict[int, int] = {}


def now() -> int:
    """Returns the next tick of a counter that puts events in order."""
    return next(_clock)


def note(gradient: Any, variable: Any) -> None:
    """Records that a distributed tape has reduced this gradient of `variable`."""
    weight = backing(variable)
    _gradients[id(gradient)], _weights[id(weight)], _reduced_at[id(weight)] = (
        gradient,
        weight,
        now(),
    )


def refuse(grads: Sequence[Any], variables: Sequence[Any], since: int) -> None:
    """Raises if a tape has reduced these gradients.

    `since` is the tick at which the optimizer was distributed. A tape that reduced a variable's
    gradient before then belonged to an earlier phase of training, and does not count.
    """
    for gradient, variable in zip(grads, variables, strict=False):
        key = id(backing(variable))
        if id(gradient) in _gradients or (key in _weights and _reduced_at[key] > since):
            raise ValueError(
                f"A `DistributedGradientTape` has reduced the gradient of '{path_of(variable)}', "
                "and a distributed optimizer would reduce it again. Wrap the tape or the "
                "optimizer, but not both."
            )
