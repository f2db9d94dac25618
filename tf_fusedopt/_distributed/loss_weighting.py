"""Makes the replicas' parts of one batch add up to one device's loss and gradient.

Keras divides each replica's mean loss by the number of replicas, which is wrong if they have
different numbers of samples. It does not divide a summed loss, or one that is already a scalar.
For its logs it multiplies every kind of loss by the number of replicas.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fusedopt._compat import (
    keras_internals,
    tf_internals,
)
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._graph.reductions import Kind
from tf_fusedopt._step import deferred_apply


class Weighting:
    """Weights one replica's losses by its share of the batch.

    The share is the replica's number of `samples` over the replicas' mean, so 1 for an even split.
    `whole` weights the total loss by it. The other methods correct that for a term of the loss that
    is not a mean over samples.

    `samples` is None in a function or a loop nested in a step, where no collective can run. All
    replicas then have the same weight.
    """

    def __init__(self, communicator: Communicator, samples: tf.Tensor | None) -> None:
        self._communicator, self._samples = communicator, samples
        self._share = tf.constant(1.0) if samples is None else self._share_of(samples)

    def whole(self, loss: tf.Tensor) -> tf.Tensor:
        """Scales the total loss's gradient, but not its value, as Keras weights the logs itself."""

        @tf.custom_gradient
        def weighted(loss: tf.Tensor, share: tf.Tensor) -> Any:
            # The mean of no samples is NaN.
            return tf.where(share > 0, loss, 0), lambda upstream: (upstream * share, None)

        return weighted(loss, tf.cast(self._share, loss.dtype))

    def summed(self, loss: tf.Tensor) -> tf.Tensor:
        """Cancels the factor that `whole` applies, as a sum over samples needs no weighting."""
        return tf.math.divide_no_nan(loss, tf.cast(self._share, loss.dtype))

    def mean_over(self, loss: tf.Tensor, elements: tf.Tensor) -> tf.Tensor:
        """Reweights a mean over `elements`: the unmasked count, or the sum of sample weights."""
        if self._samples is None:
            return loss
        return self.summed(loss) * tf.cast(self._share_of(elements), loss.dtype)

    def scalar(self, loss: Callable[..., tf.Tensor], kind: Kind, arguments: Any) -> tf.Tensor:
        """Calls `loss` so that its sample-weighted mean over replicas is the whole batch's loss.

        `loss` returns a scalar. Unless `kind` says that this is a plain sum or mean over samples,
        every replica computes it on the whole batch, all-gathered.
        """
        if kind not in (Kind.SUM, Kind.MEAN) and self._samples is not None:
            join = functools.partial(keras_internals.with_attached, self._communicator.joined)
            arguments = tf.nest.map_structure(join, arguments)
        # Hide the strategy, or Keras's losses inside `loss` would divide by the number of replicas.
        with tf_internals.as_on_one_device():
            value = tf.convert_to_tensor(loss(*arguments))
        if kind is Kind.SUM:
            return self.summed(value) * self._communicator.size
        return tf.where(self._share > 0, value, 0)

    def _share_of(self, count: tf.Tensor) -> tf.Tensor:
        """This replica's `count`, divided by the replicas' mean count."""
        local_count = tf.stop_gradient(tf.cast(count, tf.float32))
        communicator = self._communicator
        # XLA cannot compile the all-reduce, so under XLA it is moved ahead of the compiled part.
        if deferral := deferred_apply.current(communicator.size):
            total = deferral.total(communicator.total, local_count)
        else:
            total = communicator.total(local_count)
        return tf.math.divide_no_nan(local_count * communicator.size, total)


def samples_in(data: Any) -> tf.Tensor:
    """The batch size: the length of the first tensor in `data` that is no scalar, or else 1."""
    batched = (leaf for leaf in tf.nest.flatten(data) if leaf is not None and _rank_of(leaf) != 0)
    first = next(batched, None)
    return tf.constant(1) if first is None else tf.shape(first)[0]


def _rank_of(value: Any) -> int | None:
    """The rank of a tensor, or of a NumPy array, which an eager `train_on_batch` passes on."""
    return tf.TensorShape(getattr(value, "shape", None)).rank


def with_one_sample_at_least(part: Any) -> Any:
    """Replaces an empty batch by one sample of zeros, so that a model can be built on it."""
    return tf.nest.map_structure(
        lambda leaf: tf.zeros([1, *leaf.shape[1:]], leaf.dtype) if _is_empty(leaf) else leaf, part
    )


def without_a_static_zero(part: Any) -> Any:
    """Hides from the static shape that a batch is empty.

    Keras does not reduce a loss that it knows to be empty, and then cannot add others to it.
    """

    def with_unknown_batch_size(value: Any) -> Any:
        if tf.is_symbolic_tensor(value) and _is_empty(value):
            return tf.raw_ops.PlaceholderWithDefault(input=value, shape=[None, *value.shape[1:]])
        return value

    return tf.nest.map_structure(with_unknown_batch_size, part)


def _is_empty(value: Any) -> bool:
    """Whether `value` is a tensor whose static batch size is 0."""
    return isinstance(value, tf.Tensor) and bool(value.shape.rank) and value.shape[0] == 0
