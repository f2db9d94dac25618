"""Takes the place of Keras's `compile`, and fits a model to its fused optimizer."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import keras

from tf_fusedopt import _compat
from tf_fusedopt._fit import counting
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.loss_scale import LossScaleOptimizer

_keras_compile = keras.Model.compile
_SIGNATURE = inspect.signature(_keras_compile)


@functools.wraps(_keras_compile)
def _compile(model: keras.Model, /, *arguments: Any, **options: Any) -> None:
    call = _SIGNATURE.bind(model, *arguments, **options)
    call.apply_defaults()
    given = call.arguments
    given["optimizer"] = optimizer = keras.optimizers.get(given["optimizer"])
    if given["auto_scale_loss"] and _needs_our_loss_scale(model, optimizer):
        given["optimizer"] = LossScaleOptimizer.for_compile(optimizer)
    _keras_compile(*call.args, **call.kwargs)
    if any(isinstance(each, FusedOptimizer) for each in _compat.optimizers_in(optimizer)):
        counting.attach(model)


def _needs_our_loss_scale(model: keras.Model, optimizer: Any) -> bool:
    # Ours works by skipping. Keras's wrapper does that itself.
    if not isinstance(optimizer, FusedOptimizer) or optimizer.skip_nonfinite is False:
        return False
    if model.dtype_policy.name == "mixed_float16":
        return True
    # Keras goes by that alone, and so misses a model that was loaded under another global policy.
    has_keras_step = type(model).train_step is keras.Model.train_step
    policies = {layer.dtype_policy.name for layer in _compat.all_layers(model)}
    return "mixed_float16" in policies and has_keras_step and optimizer.loss_scale_factor is None


_compat.replace_compile(_compile)
