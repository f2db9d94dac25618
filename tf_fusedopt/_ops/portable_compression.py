"""Entries and codes in plain TensorFlow ops. `interface.Compressor` describes the stages."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tf_fusedopt._ops import packed
from tf_fusedopt._ops.interface import Operand, Step
from tf_fusedopt._ops.packed import CODE_BLOCK, CODE_GROUP, SEGMENT
from tf_fusedopt._ops.views import Span, View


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


def quantize(
    step: Step, operands: Sequence[Operand], bits: int, square_sum: tf.Tensor
) -> tf.Tensor:
    return tf.concat([_take_codes(step, each, bits, square_sum) for each in operands], axis=0)


def dequantize(step: Step, operands: Sequence[Operand], bits: int, words: tf.Tensor) -> tf.Tensor:
    def add(replica: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        groups = tf.reshape(packed.as_numbers(words[replica]), [-1, packed.words_of_group(bits)])
        scales = packed.bfloat16_values(groups[:, :1] // tf.constant([1, 2**16], tf.int64))
        fields = tf.reshape(groups[:, 1:], [-1, 1, CODE_BLOCK * bits // 32]) // _places(bits)
        codes = (fields + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        values = tf.cast(codes, tf.float32) * tf.reshape(scales, [-1, 1, 1])
        return replica + 1, total + tf.reshape(values, total.shape)

    zeros = tf.zeros([sum(packed.groups_of(each.buffers) for each in operands) * CODE_GROUP])
    _, total = tf.while_loop(lambda replica, _: replica < words.shape[0], add, (0, zeros))
    return total * tf.cast(step.divisor, tf.float32)


def _places(bits: int) -> tf.Tensor:
    return tf.constant([[2**shift] for shift in range(0, 32, bits)], tf.int64)


def _take_codes(step: Step, operand: Operand, bits: int, square_sum: tf.Tensor) -> tf.Tensor:
    buffers, takes = operand.buffers, step.takes_part(operand, square_sum)
    view, size = (
        Span(replace(buffers, span=packed.span_of(buffers)), takes),
        packed.size_of(buffers),
    )
    values, lowest = view.read_weight(), -(2.0 ** (bits - 1))
    if (gradient := operand.gradient.values) is not None:
        values += tf.cast(gradient, tf.float32) * (1 / tf.cast(step.divisor, tf.float32))
    blocks = tf.reshape(tf.pad(values, [[0, -size % CODE_GROUP]]), [-1, CODE_BLOCK])
    low, high = (each(blocks, axis=1, keepdims=True) for each in (tf.reduce_min, tf.reduce_max))
    stored = packed.bfloat16_bits(tf.where(-low >= high, low, high) / lowest)
    scales = packed.bfloat16_values(stored)
    # A GPU's float32 division may be off in its last place.
    inverses = tf.cast(tf.math.reciprocal_no_nan(tf.cast(scales, tf.float64)), tf.float32)
    codes = tf.math.rint(blocks * inverses)
    codes = tf.clip_by_value(codes, lowest, -lowest - 1)
    view.write_weight(tf.reshape(blocks - codes * scales, [-1])[:size])
    fields = tf.reshape(tf.cast(codes, tf.int64) % 2**bits, [blocks.shape[0], 32 // bits, -1])
    of_codes = tf.reshape(tf.reduce_sum(fields * _places(bits), axis=1), [blocks.shape[0] // 2, -1])
    numbers = tf.reshape(tf.concat([stored[::2] + stored[1::2] * 2**16, of_codes], axis=1), [-1])
    return packed.as_words(numbers if takes is None else numbers * tf.cast(takes, tf.int64))
