"""Makes the replicas' parts of one batch add up to one device's loss and gradient.

Keras divides each replica's mean by their number, however few samples one of them has, and leaves
a sum or a scalar as it is. Its logs multiply all of those by that number again.
"""

from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_fusedopt._distribution.communicator import Communicator


class Weighting:
    """Of one replica's part. `whole` weighs the total loss by samples, and the rest amend that."""

    def __init__(self, communicator: Communicator, samples: tf.Tensor) -> None:
        self._communicator, self._has_samples = communicator, samples > 0
        own = tf.cast(samples, tf.float32)
        self._share = tf.math.divide_no_nan(own * communicator.size, communicator.total(own))

    def whole(self, loss: tf.Tensor) -> tf.Tensor:
        """Only its gradient changes, as the logs go by samples already."""
        return _reweighed(loss, self._unless_empty(loss), self._share)

    def scalar_mean(self, loss: tf.Tensor) -> tf.Tensor:
        return self._unless_empty(loss) / self._communicator.size

    def summed(self, loss: tf.Tensor) -> tf.Tensor:
        total = self._communicator.total(tf.stop_gradient(tf.cast(loss, tf.float32)))
        return _reweighed(loss, total / self._communicator.size, self._undoing_samples(1.0))

    def mean_over(self, loss: tf.Tensor, elements: tf.Tensor) -> tf.Tensor:
        """For a mean over the unmasked elements, or by the samples' weights."""
        own = tf.stack([elements, elements * tf.cast(loss, tf.float32)])
        count, total = tf.unstack(self._communicator.total(tf.stop_gradient(own)))
        share = tf.math.divide_no_nan(elements * self._communicator.size, count)
        return _reweighed(loss, tf.math.divide_no_nan(total, count), self._undoing_samples(share))

    def evened(self, count: tf.Tensor) -> tf.Tensor:
        """A window's count, for gradients that have their replica's weight already."""
        return self._communicator.total(count) / self._communicator.size

    def _undoing_samples(self, share: Any) -> tf.Tensor:
        return tf.math.divide_no_nan(share, self._share)

    def _unless_empty(self, loss: tf.Tensor) -> tf.Tensor:
        """The mean of no samples is NaN."""
        return tf.where(self._has_samples, loss, tf.zeros_like(loss))


def _reweighed(loss: tf.Tensor, value: tf.Tensor, weight: tf.Tensor) -> tf.Tensor:
    @tf.custom_gradient
    def reweighed(_: tf.Tensor, value: tf.Tensor, weight: tf.Tensor) -> Any:
        return tf.identity(value), lambda upstream: (upstream * weight, None, None)

    return reweighed(
        loss, *(tf.stop_gradient(tf.cast(each, loss.dtype)) for each in (value, weight))
    )


def samples_in(data: Any) -> tf.Tensor:
    batched = (each for each in tf.nest.flatten(data) if each is not None and _rank_of(each) != 0)
    first = next(batched, None)
    return tf.constant(1) if first is None else tf.shape(first)[0]


def _rank_of(value: Any) -> int | None:
    """An eager `train_on_batch` hands its step the user's arrays."""
    return tf.TensorShape(getattr(value, "shape", None)).rank


def with_one_sample_at_least(part: Any) -> Any:
    """To build a model on."""
    return tf.nest.map_structure(
        lambda each: tf.zeros([1, *each.shape[1:]], each.dtype) if _is_empty(each) else each, part
    )


def without_a_static_zero(part: Any) -> Any:
    def hidden(value: Any) -> Any:
        if tf.is_symbolic_tensor(value) and _is_empty(value):
            return tf.raw_ops.PlaceholderWithDefault(input=value, shape=[None, *value.shape[1:]])
        return value

    return tf.nest.map_structure(hidden, part)


def _is_empty(value: Any) -> bool:
    """Keras does not reduce a loss that it knows to be empty, and then cannot add others to it."""
    return isinstance(value, tf.Tensor) and bool(value.shape.rank) and value.shape[0] == 0
