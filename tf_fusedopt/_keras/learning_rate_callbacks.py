"""Applies Keras's learning rate callbacks to the fused optimizers in a model's attributes.

Keras's callbacks see only `model.optimizer`, but a model such as a GAN holds others.
"""

from __future__ import annotations

import copy
from typing import Any

import keras

from tf_fusedopt._core.any_optimizer import engines_in
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.adapter import Plugin
from tf_fusedopt._keras.fit import Fit
from tf_fusedopt._state.variables import value_of

# Only these exact classes are copied: a subclass may have side effects that must not repeat.
_CALLBACKS = (keras.callbacks.ReduceLROnPlateau, keras.callbacks.LearningRateScheduler)


class LearningRateCallbacks(Plugin):
    def on_fit_begin(self, fit: Fit) -> None:
        # An engine holds one fused optimizer's state. Keras's callbacks reach these already.
        reached = engines_in(self.model.optimizer)
        # A learning rate that is a schedule or a function cannot be set, so it is left out.
        missed = [
            engine.optimizer
            for engine in engines_in(*model_optimizers.stepped_by_fit(self.model).values())
            if engine not in reached and not callable(engine.base.learning_rate_source)
        ]
        callbacks = fit.callbacks.callbacks
        for callback in [callback for callback in callbacks if type(callback) in _CALLBACKS]:
            for optimizer in missed:
                copied = _ForOptimizer(callback, self.model, optimizer)
                callbacks.insert(callbacks.index(callback), copied)


class _ModelWith:
    """A proxy for a model, with another `optimizer`."""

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
            value_of(self._optimizer.learning_rate)
        )
