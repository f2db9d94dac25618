"""Deep Gradient Compression's selection and sparse update, in plain TensorFlow ops."""

from __future__ import annotations

import itertools
from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._ops.interface import Operand, Step
from tf_fusedopt._ops.views import View

_LOW_HALF = 2**32 - 1


def select(
    step: Step, operands: Sequence[Operand], keep: Sequence[int], square_sum: tf.Tensor
) -> tf.Tensor:
    pairs = zip(operands, keep, strict=True)
    return tf.concat([_take_largest(step, operand, k, square_sum) for operand, k in pairs], axis=0)


def scatter(
    step: Step,
    operands: Sequence[Operand],
    keep: Sequence[int],
    square_sum: tf.Tensor,
    packed: tf.Tensor,
) -> tf.Tensor:
    for operand, k, end in zip(operands, keep, itertools.accumulate(keep), strict=True):
        view = View(operand.buffers, step.takes_part(operand, square_sum))
        rate = tf.cast(step.rate_of(operand.gradient.index), view.dtype)
        weight = _subtracted(
            view, packed[:, end - k : end], rate / tf.cast(step.divisor, view.dtype)
        )
        view.write_weight(weight, seed=step.seed_of(operand))
    return square_sum


def _take_largest(step: Step, operand: Operand, k: int, square_sum: tf.Tensor) -> tf.Tensor:
    takes, slots = step.takes_part(operand, square_sum), operand.buffers.slots
    flat = tf.reshape(slots["residual"], [-1])
    # On a tie, top_k takes the lower index.
    indices = -tf.math.top_k(-tf.cast(tf.math.top_k(tf.abs(flat), k).indices, tf.int64), k).values
    values = tf.cast(tf.gather(flat, indices), tf.float32)
    masks = step.hyperparameters["momentum_masking"]
    for slot in slots.values() if masks else [slots["residual"]]:
        zeros = tf.zeros([k], slot.dtype)
        left = tf.tensor_scatter_nd_update(tf.reshape(slot, [-1]), indices[:, None], zeros)
        View(operand.buffers).write(slot, tf.reshape(left, slot.shape), takes)
    bits = tf.bitwise.bitwise_and(tf.cast(tf.bitcast(values, tf.int32), tf.int64), _LOW_HALF)
    entries = tf.bitwise.left_shift(indices, 32) + bits
    blank = tf.bitwise.left_shift(tf.cast(tf.range(k), tf.int64), 32)
    return entries if takes is None else tf.where(takes, entries, blank)


def _subtracted(view: View, entries: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    indices = tf.bitwise.right_shift(entries, 32)[..., None]
    amounts = tf.cast(tf.bitcast(tf.cast(entries, tf.int32), tf.float32), view.dtype) * rate
    # Replica by replica: a GPU adds the entries of one scatter in no fixed order.
    _, weight = tf.while_loop(
        lambda i, _: i < entries.shape[0],
        lambda i, flat: (i + 1, tf.tensor_scatter_nd_sub(flat, indices[i], amounts[i])),
        (0, tf.reshape(view.read_weight(), [-1])),
    )
    return tf.reshape(weight, view.buffers.weight.shape)
