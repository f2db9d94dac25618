"""Replicas skip an overflow together. One that skipped alone would leave the others waiting."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._distribution.communicator import Communicator


def finite_everywhere(communicator: Communicator, is_finite: tf.Tensor) -> tf.Tensor:
    """For a stock optimizer. A fused one finds an overflow in the gradients' sum."""
    return tf.equal(communicator.total(tf.cast(~is_finite, tf.float32)), 0)


def decides_alone(optimizer: Any) -> bool:
    """Whether it is Keras's loss-scale wrapper, and not ours."""
    is_scale = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_scale and not hasattr(type(optimizer), "in_place_of")


def refuse_keras_scale(communicator: Communicator, optimizer: Any) -> None:
    wrappers = [*_compat.optimizers_in(optimizer), *_compat.wrappers_at_work("apply")]
    is_scaled = getattr(optimizer, "_is_scaled_by_keras", False) or any(
        map(decides_alone, wrappers)
    )
    if is_scaled and communicator.processes > 1:
        noun = communicator.noun
        raise ValueError(
            f"Keras's LossScaleOptimizer decides on one {noun}'s gradients alone, so the {noun}s "
            "would fall out of step. Use `tf_fusedopt.LossScaleOptimizer`. `compile` takes Keras's "
            "for an optimizer with `skip_nonfinite=False`, and for a stock one that Horovod's "
            "wrapper got before the `mixed_float16` policy was set."
        )
