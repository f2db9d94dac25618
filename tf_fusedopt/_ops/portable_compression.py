"""Entries and codes in plain TensorFlow ops. `interface.Compressor` describes the stages."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._ops import packed
from tf_fusedopt._ops.interface import Operand, Step
from tf_fusedopt._ops.packed import SEGMENT
from tf_fusedopt._ops.portable_codes import dequantize, quantize
from tf_fusedopt._ops.views import View

__all__ = ["dequantize", "quantize", "scatter", "select"]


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
    words: tf.Tensor,
) -> tf.Tensor:
    sizes = [packed.words_of_entries(o.buffers, k) for o, k in zip(operands, keep, strict=True)]
    for operand, k, own in zip(operands, keep, tf.split(words, sizes, axis=1), strict=True):
        view = View(operand.buffers, step.takes_part(operand, square_sum))
        rate = tf.cast(step.rate_of(operand.gradient.index), view.dtype)
        rate /= tf.cast(step.divisor, view.dtype)
        weight = _subtracted(view, packed.as_numbers(own), k, rate)
        view.write_weight(weight, seed=step.seed_of(operand))
    return square_sum


def _take_largest(step: Step, operand: Operand, k: int, square_sum: tf.Tensor) -> tf.Tensor:
    takes, slots = step.takes_part(operand, square_sum), operand.buffers.slots
    flat = tf.reshape(slots["residual"], [-1])
    # On a tie, top_k takes the lower index.
    indices = -tf.math.top_k(-tf.cast(tf.math.top_k(tf.abs(flat), k).indices, tf.int64), k).values
    values = tf.gather(flat, indices)
    bits = packed.bfloat16_bits(values)
    left = {"residual": values - tf.cast(packed.bfloat16_values(bits), values.dtype)}
    if step.hyperparameters["momentum_masking"]:
        left["momentum"] = tf.zeros_like(values)
    for name, own in left.items():
        whole = tf.tensor_scatter_nd_update(tf.reshape(slots[name], [-1]), indices[:, None], own)
        View(operand.buffers).write(slots[name], tf.reshape(whole, slots[name].shape), takes)
    numbers = indices % SEGMENT * SEGMENT + bits
    if starts := list(range(SEGMENT, flat.shape[0], SEGMENT)):
        counts = tf.searchsorted(indices, tf.constant(starts, tf.int64), out_type=tf.int64)
        numbers = tf.concat([numbers, counts], axis=0)
    return packed.as_words(numbers if takes is None else numbers * tf.cast(takes, tf.int64))


def _subtracted(view: View, numbers: tf.Tensor, k: int, rate: tf.Tensor) -> tf.Tensor:
    entries, counts = numbers[:, :k], numbers[:, k:]
    indices = entries // SEGMENT
    if counts.shape[1]:
        places = tf.broadcast_to(tf.cast(tf.range(k), tf.int64), entries.shape)
        indices += SEGMENT * tf.searchsorted(counts, places, "right", tf.int64)
    amounts = tf.cast(packed.bfloat16_values(entries), view.dtype) * rate
    # Replica by replica: a GPU adds the entries of one scatter in no fixed order.
    _, weight = tf.while_loop(
        lambda i, _: i < entries.shape[0],
        lambda i, flat: (i + 1, tf.tensor_scatter_nd_sub(flat, indices[i, :, None], amounts[i])),
        (0, tf.reshape(view.read_weight(), [-1])),
    )
    return tf.reshape(weight, view.buffers.weight.shape)
