"""Brings Keras's callbacks that set the learning rate to the optimizers in a model's attributes."""

from __future__ import annotations

import copy
from typing import Any

import keras

from tf_fusedopt import _compat
from tf_fusedopt._distribution import held
from tf_fusedopt._distribution.optimizers import fused_in
from tf_fusedopt._fit.adapter import Fit
from tf_fusedopt._state.variables import value_of

# Not their subclasses, which may do anything else too.
_CALLBACKS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


def begin(fit: Fit) -> None:
    reached = _compat.optimizers_in(fit.model.optimizer)
    missed = [
        optimizer
        for outer in held.stepped_by_fit(fit.model).values()
        for optimizer in fused_in(outer)
        if optimizer not in reached and not callable(optimizer._rate_source)
    ]
    listed = fit.callbacks.callbacks
    for callback in [each for each in listed if type(each) in _CALLBACKS]:
        for optimizer in missed:
            listed.insert(listed.index(callback), _ForOptimizer(callback, fit.model, optimizer))


class _ModelWith:
    """A model, but for its `optimizer`."""

    def __init__(self, model: keras.Model, optimizer: keras.optimizers.Optimizer) -> None:
        self._model, self.optimizer = model, optimizer

    def __getattr__(self, name: str) -> Any:
        return getattr(self._model, name)


class _ForOptimizer(keras.callbacks.Callback):
    """Runs a copy of a callback, which sees the same logs and so decides alike."""

    def __init__(
        self,
        callback: keras.callbacks.Callback,
        model: keras.Model,
        optimizer: keras.optimizers.Optimizer,
    ) -> None:
        super().__init__()
        self._callback, self._optimizer = copy.copy(callback), optimizer
        self._callback.set_model(_ModelWith(model, optimizer))

    def on_train_begin(self, logs: Any = None) -> None:
        self._callback.on_train_begin(logs)

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._callback.on_epoch_begin(epoch, logs)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._callback.on_epoch_end(epoch, dict(logs))
        logs[f"learning_rate_{self._optimizer.name}"] = float(
            value_of(self._optimizer._rate_source)
        )
