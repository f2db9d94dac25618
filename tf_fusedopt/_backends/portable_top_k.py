"""Top-k sparsification of gradients, in plain TensorFlow ops in place of the native kernels.

The module also re-exports quantization, so that it implements `interface.Compressor`. Each value is
sent as one 32-bit word: a 16-bit index within its segment of `SEGMENT` elements, and a bfloat16.
After those words comes, for each segment but the first, the number of values before it.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._backends import wire_format
from tf_fusedopt._backends.interface import Parameter, Step
from tf_fusedopt._backends.portable_quantization import dequantize, quantize
from tf_fusedopt._backends.views import View
from tf_fusedopt._backends.wire_format import SEGMENT

__all__ = ["dequantize", "quantize", "scatter", "select"]


def select(
    step: Step, parameters: Sequence[Parameter], counts: Sequence[int], square_sum: tf.Tensor
) -> tf.Tensor:
    pairs = zip(parameters, counts, strict=True)
    return tf.concat(
        [_take_largest(step, parameter, k, square_sum) for parameter, k in pairs], axis=0
    )


def scatter(
    step: Step,
    parameters: Sequence[Parameter],
    counts: Sequence[int],
    square_sum: tf.Tensor,
    words: tf.Tensor,
) -> tf.Tensor:
    sizes = [wire_format.words_of_top_k(p, k) for p, k in zip(parameters, counts, strict=True)]
    for parameter, k, part in zip(parameters, counts, tf.split(words, sizes, axis=1), strict=True):
        view = View(parameter, step.takes_part(parameter, square_sum))
        learning_rate = tf.cast(step.rate_of(parameter.index), view.dtype)
        learning_rate /= tf.cast(step.divisor, view.dtype)
        weight = _subtracted(view, wire_format.as_numbers(part), k, learning_rate)
        view.write_weight(weight, seed=step.seed_of(parameter))
    return square_sum


def _take_largest(step: Step, parameter: Parameter, k: int, square_sum: tf.Tensor) -> tf.Tensor:
    """Packs the `k` largest magnitudes of `parameter.weight`, which is the error feedback.

    At their indices only the rounding error remains, and any momentum is zeroed.
    """
    is_sent = step.takes_part(parameter, square_sum)
    flat = tf.reshape(parameter.weight, [-1])
    # On a tie, the inner top_k takes the lower index. The outer one sorts the indices.
    indices = -tf.math.top_k(-tf.cast(tf.math.top_k(tf.abs(flat), k).indices, tf.int64), k).values
    values = tf.gather(flat, indices)
    bits = wire_format.bfloat16_bits(values)
    errors = values - tf.cast(wire_format.bfloat16_values(bits), values.dtype)
    masked = [(slot, tf.zeros_like(values)) for slot in parameter.slots.values()]
    for variable, new_values in [(parameter.weight, errors), *masked]:
        whole = tf.tensor_scatter_nd_update(
            tf.reshape(variable, [-1]), indices[:, None], new_values
        )
        View(parameter).write(variable, tf.reshape(whole, variable.shape), is_sent)

    numbers = indices % SEGMENT * SEGMENT + bits
    if starts := list(range(SEGMENT, flat.shape[0], SEGMENT)):
        counts = tf.searchsorted(indices, tf.constant(starts, tf.int64), out_type=tf.int64)
        numbers = tf.concat([numbers, counts], axis=0)
    return wire_format.as_words(
        numbers if is_sent is None else numbers * tf.cast(is_sent, tf.int64)
    )


def _subtracted(view: View, numbers: tf.Tensor, k: int, learning_rate: tf.Tensor) -> tf.Tensor:
    """Returns the weight minus `learning_rate` times each replica's values (a row of `numbers`)."""
    selected, counts = numbers[:, :k], numbers[:, k:]
    indices = selected // SEGMENT
    if counts.shape[1]:
        positions = tf.broadcast_to(tf.cast(tf.range(k), tf.int64), selected.shape)
        indices += SEGMENT * tf.searchsorted(counts, positions, "right", tf.int64)
    amounts = tf.cast(wire_format.bfloat16_values(selected), view.dtype) * learning_rate
    # Each replica gets its own scatter, as a GPU adds the values of one scatter in no fixed order.
    _, weight = tf.while_loop(
        lambda i, _: i < selected.shape[0],
        lambda i, flat: (i + 1, tf.tensor_scatter_nd_sub(flat, indices[i, :, None], amounts[i])),
        (0, tf.reshape(view.read_weight(), [-1])),
    )
    return tf.reshape(weight, view.parameter.weight.shape)
