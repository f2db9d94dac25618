"""Ends a round of local updates before `fit` validates, or ends an epoch."""

from __future__ import annotations

from typing import Any

import keras

from tf_fusedopt import _compat
from tf_fusedopt._distribution import held
from tf_fusedopt._distribution.optimizers import with_own_weights
from tf_fusedopt._fit import hooks


def attach(model: keras.Model) -> None:
    """After each `compile`."""
    hooks.around(model, "make_train_function", _make_train_function)


def _optimizers_of(model: keras.Model) -> list[Any]:
    return with_own_weights(*held.optimizers_of(model).values())


class _Synchronize(keras.callbacks.Callback):
    """Comes first, so that the other callbacks see the common weights."""

    def on_test_begin(self, logs: Any = None) -> None:
        for each in _optimizers_of(self.model):
            each.synchronize()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()


def _make_train_function(model: keras.Model, make: Any, *arguments: Any, **options: Any) -> Any:
    function, fit = make(*arguments, **options), _compat.running_fit()
    if fit is not None and fit.model is model and _optimizers_of(model):
        listed, first = fit.callbacks.callbacks, _Synchronize()
        first.set_model(model)
        listed[:] = first, *(each for each in listed if not isinstance(each, _Synchronize))
    return function
