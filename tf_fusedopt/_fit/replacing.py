"""Tells the optimizers whose state holds a weight when Keras replaces weights."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import keras

from tf_fusedopt import _compat, _context
from tf_fusedopt._distribution import held
from tf_fusedopt._fit.adapter import Fit
from tf_fusedopt._optimizer.keeper import resuming_keepers
from tf_fusedopt._state.following import followers

_is_replacing = ContextVar("is_replacing", default=False)
_training: list[keras.Model] = []  # Those in `fit`, up to its `on_train_end`.


@contextlib.contextmanager
def weights_of(layer: Any, is_load: bool) -> Iterator[None]:
    """Around a call that assigns them. The optimizers need not be the layer's own.

    In `fit`, `set_weights` is a part of training, as when a callback prunes after each step.
    """
    if not (followers or resuming_keepers) or _is_replacing.get():
        yield
        return
    weights = layer.weights if isinstance(layer, keras.Layer) else []
    for keeper in list(resuming_keepers):
        model = keeper.model()
        # A model's own file brings state that takes the place of what waits.
        if model and _has_any(model, weights) and not (is_load and model is layer):
            keeper.build_to_resume()
    affected = [(each, indices) for each in followers if (indices := each.indices_of(weights))]
    if affected and not is_load and any(_has_any(model, weights) for model in _training):
        affected = [pair for pair in affected if pair[0].awaits_earlier_weights()]
    for follower, indices in affected:
        follower.note(indices)
    try:
        with _context.setting(_is_replacing, True):
            yield
    finally:
        for follower, indices in affected:
            follower.follow(indices)


def _has_any(model: keras.Model, weights: Sequence[keras.Variable]) -> bool:
    return not set(map(id, model.weights)).isdisjoint(map(id, weights))


def begin(fit: Fit) -> None:
    leave = _Leave()
    for optimizer in held.fused_of(fit.model):
        optimizer._follower.forget()
        leave.stack.enter_context(_compat.overridden(optimizer._follower, is_in_fit=True))
    _training.append(fit.model)
    leave.stack.callback(_end_training, fit.model)
    fit.add_first(leave)
    fit.on_exit.enter_context(leave.stack)


def _end_training(model: keras.Model) -> None:
    _training.remove(model)
    if model not in _training:
        # So the next `fit` also sees what came by `assign` or a `tf.train.Checkpoint`.
        for optimizer in held.fused_of(model):
            optimizer._follower.note()


class _Leave(keras.callbacks.Callback):
    """Comes before `EarlyStopping` restores the best weights."""

    def __init__(self) -> None:
        super().__init__()
        self.stack = contextlib.ExitStack()

    def on_train_end(self, logs: Any = None) -> None:
        self.stack.close()


def _announcing(method: Callable[..., Any], is_load: bool) -> Callable[..., Any]:
    @functools.wraps(method)
    def replace(layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
        with weights_of(layer, is_load):
            return method(layer, *arguments, **options)

    return replace


_compat.replace_method("set_weights", _announcing(keras.Model.set_weights, is_load=False))
_compat.replace_method("load_weights", _announcing(keras.Model.load_weights, is_load=True))
