"""Takes the place of Keras's `compile`, and fits a model to its fused optimizer."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import keras

from tf_fusedopt import _compat
from tf_fusedopt._fit import counting, evaluating, resuming
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.loss_scale import LossScaleOptimizer
from tf_fusedopt._optimizers.wrappers import fused_in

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
    if fused_in(optimizer):
        counting.attach(model)
        resuming.attach(model)
        evaluating.attach(model)


def _needs_our_loss_scale(model: keras.Model, optimizer: Any) -> bool:
    # Ours works by skipping. Keras's wrapper does that itself.
    can_skip = isinstance(optimizer, FusedOptimizer) and optimizer.skip_nonfinite is not False
    # Exactly where Keras adds its own: a `tf.train.Checkpoint` cannot cross into a wrapper.
    return can_skip and model.dtype_policy.name == "mixed_float16"


_compat.replace_compile(_compile)
