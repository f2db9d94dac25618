"""Gives a model its schedule-free optimizer's averaged weights, whenever it is not training."""

from __future__ import annotations

import warnings
from typing import Any

import keras

from tf_fusedopt._distribution import held
from tf_fusedopt._fit import hooks
from tf_fusedopt._fit.adapter import Fit, fit_of
from tf_fusedopt._rules.schedule_free_adamw import FusedScheduleFreeAdamW

_READING = (
    *("evaluate", "predict", "test_on_batch", "predict_on_batch"),
    *("save", "save_weights", "export"),
)


def attach(model: keras.Model) -> None:
    """After each `compile`."""
    if _optimizers_of(model):
        hooks.around(model, "make_train_function", _make_train_function)
        for name in _READING:
            hooks.around(model, name, _with_averages)


def begin(fit: Fit) -> None:
    if _optimizers_of(fit.model):
        attach(fit.model)  # Those in attributes may have come after `compile`.
        fit.add_first(_EndEpoch())
        fit.add_last(_BeginEpoch())


def _optimizers_of(model: keras.Model) -> list[FusedScheduleFreeAdamW]:
    return [each for each in held.fused_of(model) if isinstance(each, FusedScheduleFreeAdamW)]


class _EndEpoch(keras.callbacks.Callback):
    """Comes first, so that the other callbacks see the averages."""

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        for each in _optimizers_of(self.model):
            each.eval()


class _BeginEpoch(keras.callbacks.Callback):
    """Comes last, as the others may load or swap weights."""

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        for each in _optimizers_of(self.model):
            each.train()


def _make_train_function(model: keras.Model, make: Any, *arguments: Any, **options: Any) -> Any:
    if fit_of(model) is None:
        for each in _optimizers_of(model):
            each.train()
    return make(*arguments, **options)


def _has_ours(callbacks: Any) -> bool:
    return any(isinstance(each, _EndEpoch) for each in getattr(callbacks, "callbacks", ()))


def _with_averages(model: keras.Model, method: Any, *arguments: Any, **options: Any) -> Any:
    """Leaves the weights' bits as they were, as only one of several ranks may call it."""
    averaged = []
    try:
        for each in _optimizers_of(model):
            if _has_ours(options.get("callbacks")):  # It validates, at the end of an epoch.
                each.eval()
            elif not each._held().header.lacks_shards:
                averaged += [each] * each._average(keeps=True)
            elif each.built and not each._is_averaged():
                warnings.warn(
                    "The weights are those that train, and not their average, which takes every "
                    "rank's shard. Call `optimizer.eval()` on all ranks first.",
                    stacklevel=2,
                )
        return method(*arguments, **options)
    finally:
        for each in averaged:
            each.train()
