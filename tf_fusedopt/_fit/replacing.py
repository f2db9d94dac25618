"""Tells the optimizers whose state holds a weight when Keras replaces weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

import keras

from tf_fusedopt import _compat
from tf_fusedopt._distribution import held
from tf_fusedopt._fit import hooks
from tf_fusedopt._fit.adapter import Fit
from tf_fusedopt._state.following import Follower, followers

_is_replacing = ContextVar("is_replacing", default=False)


@contextlib.contextmanager
def weights_of(layer: Any, in_fit_too: bool) -> Iterator[None]:
    """Around a call that assigns them. The optimizers need not be the layer's own."""
    chosen = [each for each in followers if in_fit_too or not each.is_in_fit]
    if not chosen or _is_replacing.get() or not isinstance(layer, keras.Layer):
        yield
        return
    weights = layer.weights
    affected = [(each, indices) for each in chosen if (indices := each.indices_of(weights))]
    for follower, indices in affected:
        follower.note(indices)
    try:
        with hooks.setting(_is_replacing, True):
            yield
    finally:
        for follower, indices in affected:
            follower.follow(indices)
            if follower.is_in_fit:
                follower.forget()


def begin(fit: Fit) -> None:
    """In `fit`, `set_weights` is a part of training, as when a callback prunes after each step."""
    own = [each._follower for each in held.fused_of(fit.model)]
    leave = _Leave(own)
    for follower in own:
        follower.forget()
        follower.is_in_fit = True
    fit.add_first(leave)
    fit.on_exit.callback(leave.on_train_end)


class _Leave(keras.callbacks.Callback):
    """Comes before `EarlyStopping` restores the best weights."""

    def __init__(self, own: list[Follower]) -> None:
        super().__init__()
        self._followers = own

    def on_train_end(self, logs: Any = None) -> None:
        for follower in self._followers:
            if follower.is_in_fit:
                follower.is_in_fit = False
                # So the next `fit` also sees what came by `assign` or a `tf.train.Checkpoint`.
                follower.note()


def _announcing(method: Callable[..., Any], in_fit_too: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def replace(layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
        with weights_of(layer, in_fit_too):
            return method(layer, *arguments, **options)

    return replace


_compat.replace_method("set_weights", _announcing(keras.Model.set_weights, in_fit_too=False))
_compat.replace_method("load_weights", _announcing(keras.Model.load_weights, in_fit_too=True))
