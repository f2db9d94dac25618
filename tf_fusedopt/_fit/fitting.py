"""Takes the place of Keras's `fit`, which a model with nothing of ours runs unchanged."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._distribution import held
from tf_fusedopt._distribution.optimizers import communicator_of, may_hold_fused
from tf_fusedopt._fit import (
    evaluating,
    progress,
    rate_callbacks,
    replacing,
    replicated,
    resuming,
    swap_ema,
    synchronizing,
)
from tf_fusedopt._fit.adapter import Fit
from tf_fusedopt._optimizer.loss_scale import LossScaleOptimizer

_keras_fit = keras.Model.fit
_SIGNATURE = inspect.signature(_keras_fit)


@functools.wraps(_keras_fit)
def _fit(model: keras.Model, /, *arguments: Any, **options: Any) -> Any:
    call = _SIGNATURE.bind(model, *arguments, **options)
    call.apply_defaults()
    given = {name: value for name, value in call.arguments.items() if name != "self"}
    if not _is_ours(model, given["callbacks"]):
        return _keras_fit(model, **given)
    return Fit(model, given).run(_keras_fit, _begin)


def _is_ours(model: keras.Model, callbacks: Any) -> bool:
    listed = tf.nest.flatten(getattr(callbacks, "callbacks", callbacks))
    if any(isinstance(each, replicated.TeamCallback | swap_ema.SwapEMAWeights) for each in listed):
        return True
    return replicated.is_attached(model) or any(
        may_hold_fused(each) or communicator_of(each) or isinstance(each, LossScaleOptimizer)
        for each in held.optimizers_of(model).values()
    )


def _begin(fit: Fit) -> None:
    """What each adds as the first callback comes before that of the ones above it."""
    resuming.begin(fit)
    replacing.begin(fit)
    swap_ema.begin(fit)
    rate_callbacks.begin(fit)
    evaluating.begin(fit)
    progress.begin(fit)
    synchronizing.begin(fit)
    replicated.begin(fit)


_compat.replace_method("fit", _fit)
