"""Horovod's synchronized batch normalization. It lies here so that models open without Horovod."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._exchange.communicator import running_horovod_ranks


@keras.saving.register_keras_serializable(package="tf_fusedopt")
class SyncBatchNormalization(_compat.KerasBatchNormalization):
    """`BatchNormalization` by the statistics of all ranks' batches, gradients included.

    The batches may differ in size, and may have masks. In training, every rank must call the layer.
    In inference, and in a single process, it is Keras's layer.

    Args:
        fused: Must be False.
        **kwargs: The arguments of `keras.layers.BatchNormalization`.
    """

    # Saved models name the module, and must not depend on the inner ones.
    __module__ = "tf_fusedopt"
    # `tf_fusedopt.horovod` provides it.
    sum_over_ranks: ClassVar[Callable[[tf.Tensor], tf.Tensor] | None] = None

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError(f"`fused` must be False, and the rest go by name. Received: {fused=}")
        super().__init__(**kwargs)

    def _statistics(
        self, inputs: tf.Tensor, axes: Sequence[int], mask: tf.Tensor | None
    ) -> tuple[tf.Tensor, tf.Tensor] | None:
        if running_horovod_ranks() == 1:
            return None
        if (sum_over_ranks := SyncBatchNormalization.sum_over_ranks) is None:
            raise ValueError("Import `tf_fusedopt.horovod` before training this layer.")
        count, mean, variance = _own_statistics(inputs, axes, mask)
        # In float64 the difference of the squares loses nothing that float32 holds.
        own = [count, count * mean, count * (variance + tf.square(mean))]
        count, total, squares = tf.unstack(sum_over_ranks(tf.stack(own)), 3)
        mean = tf.math.divide_no_nan(total, count)
        variance = tf.maximum(tf.math.divide_no_nan(squares, count) - tf.square(mean), 0)
        return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


def _own_statistics(
    inputs: tf.Tensor, axes: Sequence[int], mask: tf.Tensor | None
) -> list[tf.Tensor]:
    """Each channel's count, mean and variance, in float64. An empty batch gives zeros."""
    if mask is None:
        count = tf.cast(tf.reduce_prod(tf.gather(tf.shape(inputs, tf.int64), axes)), tf.float64)
    else:
        mask = tf.broadcast_to(tf.cast(mask, tf.bool)[..., None], tf.shape(inputs))
        count = tf.reduce_sum(tf.cast(mask, tf.float64), axes, keepdims=True)

    def masked(values: tf.Tensor) -> tf.Tensor:
        return values if mask is None else tf.where(mask, values, tf.zeros([], values.dtype))

    def mean_of(values: tf.Tensor) -> tf.Tensor:
        total = tf.reduce_sum(values, axes, keepdims=True)
        return total / tf.cast(tf.maximum(count, 1), values.dtype)

    mean = mean_of(masked(inputs))
    variance = mean_of(tf.square(masked(inputs - tf.stop_gradient(mean))))
    statistics = tf.broadcast_to(count, tf.shape(mean)), mean, variance
    return [tf.cast(tf.squeeze(each, axes), tf.float64) for each in statistics]
