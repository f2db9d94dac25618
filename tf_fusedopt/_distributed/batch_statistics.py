"""Synchronized batch normalization, which uses the mean and variance of all replicas' batches."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt._compat import (
    keras_internals,
)
from tf_fusedopt._distributed import world
from tf_fusedopt._distributed.communicator import Communicator

Moments = tuple[tf.Tensor, tf.Tensor]

# During a step of `fit`, this holds the communicator (the process group) of its replicas.
training: ContextVar[Communicator | None] = ContextVar("training", default=None)


@keras.saving.register_keras_serializable(package="tf_fusedopt")
class SyncBatchNormalization(keras.layers.BatchNormalization):
    """`BatchNormalization` by the statistics of all ranks' batches, gradients included.

    The batches may differ in size, and may have masks. In training, every rank must call the layer.
    In inference, and in a single process, it is Keras's layer.

    Example:
        model = keras.Sequential([keras.layers.Dense(64), hvd.SyncBatchNormalization()])

    Args:
        fused: Must be False. It is here to match Horovod's signature.
        **kwargs: The arguments of `keras.layers.BatchNormalization`.
    """

    # A saved model records the class's module, which must be the public one.
    __module__ = "tf_fusedopt"

    def __init__(self, fused: bool = False, **kwargs: Any) -> None:
        if fused is not False:
            raise ValueError(
                "`fused`, the first argument of `SyncBatchNormalization`, must be False. Pass the "
                f"other arguments by name. Received: {fused=}"
            )
        super().__init__(**kwargs)
        synchronize_keras_layers()


def is_synchronized(layer: keras.Layer) -> bool:
    is_built_in = isinstance(layer, keras.layers.BatchNormalization) and layer.synchronized
    return is_built_in or isinstance(layer, SyncBatchNormalization)


@functools.cache
def synchronize_keras_layers() -> None:
    """Makes Keras's `BatchNormalization` get its mean and variance from `_moments`.

    Keras's own `synchronized=True` works neither under Horovod nor with a mask.
    """
    keras_internals.hook_batch_statistics(_moments)


def _moments(
    layer: Any, keras_moments: Callable[..., Moments], inputs: tf.Tensor, mask: Any
) -> Moments:
    communicator = training.get()
    if is_synchronized(layer) and not world.launchers and world.horovod_ranks() > 1:
        raise ValueError(
            "Horovod runs with several ranks, but synchronized batch normalization cannot reach "
            "them. Import `tf_fusedopt.horovod` before training."
        )
    if is_synchronized(layer) and communicator is None:
        communicator = world.around(tf.distribute.get_strategy())
    if communicator is None or communicator.size == 1 or not tf.distribute.get_replica_context():
        return keras_moments(inputs, mask)
    if is_synchronized(layer):
        return _moments_of_all_replicas(communicator, layer.axis, inputs, mask)
    if not communicator.splits_global_batch:
        return keras_moments(inputs, mask)
    # If a short batch leaves this replica no samples, its moving statistics would become NaN.
    moving = (
        tf.cast(statistic, inputs.dtype) for statistic in (layer.moving_mean, layer.moving_variance)
    )
    return tuple(
        map(functools.partial(tf.where, tf.size(inputs) > 0), keras_moments(inputs, mask), moving)
    )


def _moments_of_all_replicas(
    communicator: Communicator, channel_axis: int, inputs: tf.Tensor, mask: Any
) -> Moments:
    axes = [axis for axis in range(inputs.shape.rank) if axis != channel_axis % inputs.shape.rank]
    count, mean, variance = _local_statistics(inputs, axes, mask)
    # The variance is E[x^2] - E[x]^2. Float64 keeps that subtraction accurate enough for float32.
    local_sums = [count, count * mean, count * (variance + tf.square(mean))]
    count, total, squares = tf.unstack(communicator.total(tf.stack(local_sums)), 3)
    mean = tf.math.divide_no_nan(total, count)
    variance = tf.maximum(tf.math.divide_no_nan(squares, count) - tf.square(mean), 0)
    return tf.cast(mean, inputs.dtype), tf.cast(variance, inputs.dtype)


def _local_statistics(
    inputs: tf.Tensor, axes: Sequence[int], mask: tf.Tensor | None
) -> list[tf.Tensor]:
    """This replica's count, mean and variance per channel, in float64. No samples give zeros."""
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
    return [tf.cast(tf.squeeze(statistic, axes), tf.float64) for statistic in statistics]
