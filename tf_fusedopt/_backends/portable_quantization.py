"""Quantizes gradients for sending, in plain TensorFlow ops in place of the native kernels.

A gradient is cut into 2-D tiles. A tile is sent as a scale, a byte for each column and row that
refines it, and a small integer ("code") for each element. custom_ops/step/quantization.h describes
the format.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._backends import wire_format
from tf_fusedopt._backends.interface import Parameter, Step
from tf_fusedopt._backends.views import View
from tf_fusedopt._backends.wire_format import Tiles

# These two lines are float32 bit patterns. An octave is a factor of two.
_EIGHTH_OF_AN_OCTAVE = 2**20
_INFINITY, _EIGHT, _SIXTY_FOUR = 0x7F800000, 0x41000000, 0x42800000

_LEAST = 2.0**-50
_SUMMED_ROWS = 8


def quantize(
    step: Step, parameters: Sequence[Parameter], bits: int, square_sum: tf.Tensor
) -> tf.Tensor:
    return tf.concat(
        [_take_codes(step, parameter, bits, square_sum) for parameter in parameters], axis=0
    )


def dequantize(
    step: Step, parameters: Sequence[Parameter], bits: int, words: tf.Tensor
) -> tf.Tensor:
    lengths = [wire_format.words_of_codes(parameter, bits) for parameter in parameters]
    pairs = zip(parameters, tf.split(words, lengths, axis=1), strict=True)
    return tf.concat([_sum_of(step, parameter, bits, part) for parameter, part in pairs], axis=0)


def _take_codes(step: Step, parameter: Parameter, bits: int, square_sum: tf.Tensor) -> tf.Tensor:
    """Adds the gradient to the error feedback, and returns it quantized. The error stays."""
    takes = step.takes_part(parameter, square_sum)
    tiles, (begin, end) = wire_format.tiles_of(parameter, bits), wire_format.span_of(parameter)
    view = View(parameter, takes)
    error_feedback = _in_tiles(view.read_weight(), tiles)
    values = error_feedback[begin:end]
    if (gradient := parameter.gradient.values) is not None:
        factor = _ratio(step.scales[parameter.index, 0], step.divisor)
        values += _in_tiles(tf.cast(gradient, tf.float32), tiles)[begin:end] * factor

    largest = tf.maximum(tf.reduce_max(tf.abs(values), axis=2, keepdims=True), _LEAST)
    top = tf.minimum(tf.reduce_max(_bits_of(largest), axis=1, keepdims=True), _INFINITY)
    top += -top % _EIGHTH_OF_AN_OCTAVE
    sums = _column_sums(tf.square(values * _ratio(1, largest)))
    column_bytes = _byte_for((_SIXTY_FOUR - _bits_of(sums)) // 2)
    even = values * _ratio(1, _column_scales(column_bytes))
    row_bytes = _byte_for(top - _bits_of(tf.reduce_max(tf.abs(even), axis=2, keepdims=True)))
    row_scales, lowest = _row_scales(top, row_bytes, bits), -(2.0 ** (bits - 1))
    codes = tf.clip_by_value(tf.math.rint(even * _ratio(1, row_scales)), lowest, -lowest - 1)

    left = values - codes * (row_scales * _column_scales(column_bytes))
    whole = tf.concat([error_feedback[:begin], left, error_feedback[end:]], axis=0)
    view.write_weight(tf.reshape(_as_matrix(whole, tiles), parameter.weight.shape))
    all_bytes = _in_rows_of(tf.concat([column_bytes[:, 0], row_bytes[:, :, 0]], axis=1), 4)
    fields = tf.reshape(tf.cast(codes, tf.int64) % 2**bits, [end - begin, -1])
    fields = tf.reshape(_in_rows_of(fields, 32 // bits), [end - begin, 32 // bits, -1])
    of_bytes = tf.reduce_sum(all_bytes * _field_multipliers(8), axis=2)
    of_codes = tf.reduce_sum(fields * _field_multipliers(bits)[:, None], axis=1)
    numbers = tf.reshape(tf.concat([top[:, 0], of_bytes, of_codes], axis=1), [-1])
    return wire_format.as_words(numbers if takes is None else numbers * tf.cast(takes, tf.int64))


def _sum_of(step: Step, parameter: Parameter, bits: int, words: tf.Tensor) -> tf.Tensor:
    """Decodes each replica's row of `words`, and returns their sum."""
    tiles, (begin, end) = wire_format.tiles_of(parameter, bits), wire_format.span_of(parameter)
    count, height, width = end - begin, tiles.height, tiles.width

    def add(replica: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        numbers = tf.reshape(wire_format.as_numbers(words[replica]), [count, tiles.words])
        top, of_bytes = numbers[:, :1, None], numbers[:, 1 : tiles.header_words, None]
        all_bytes = tf.reshape(of_bytes // _field_multipliers(8) % 256, [count, -1])
        scales = _row_scales(top, all_bytes[:, width : width + height, None], bits)
        scales *= _column_scales(all_bytes[:, None, :width])
        fields = numbers[:, None, tiles.header_words :] // _field_multipliers(bits)[:, None]
        fields = tf.reshape(tf.reshape(fields, [count, -1])[:, : height * width], total.shape)
        codes = (fields + 2 ** (bits - 1)) % 2**bits - 2 ** (bits - 1)
        return replica + 1, total + tf.cast(codes, tf.float32) * scales

    zeros = tf.zeros([count, height, width])
    _, total = tf.while_loop(lambda replica, _: replica < words.shape[0], add, (0, zeros))
    total *= _ratio(step.divisor, step.scales[parameter.index, 0])
    matrix = _as_matrix(tf.pad(total, [[begin, tiles.total - end], [0, 0], [0, 0]]), tiles)
    padding = wire_format.padded_size(parameter) - tiles.rows * tiles.columns
    return tf.pad(tf.reshape(matrix, [-1]), [[0, padding]])


def _column_sums(values: tf.Tensor) -> tf.Tensor:
    """Sums in the kernels' order, as one ulp can change a scale and fail the self-check."""
    count, height, width = values.shape
    padded = tf.pad(values, [[0, 0], [0, -height % _SUMMED_ROWS], [0, 0]])
    partial = sum(tf.unstack(tf.reshape(padded, [count, -1, _SUMMED_ROWS, width]), axis=2))
    return tf.expand_dims(sum(tf.unstack(partial, axis=1)), 1)


def _in_tiles(values: tf.Tensor, tiles: Tiles) -> tf.Tensor:
    """Cuts `values` into zero-padded tiles, of shape [tiles, height, width]."""
    below = tiles.down * tiles.height - tiles.rows
    beside = tiles.across * tiles.width - tiles.columns
    padded = tf.pad(tf.reshape(values, [tiles.rows, tiles.columns]), [[0, below], [0, beside]])
    cut = tf.reshape(padded, [tiles.down, tiles.height, tiles.across, tiles.width])
    return tf.reshape(tf.transpose(cut, [0, 2, 1, 3]), [tiles.total, tiles.height, tiles.width])


def _as_matrix(values: tf.Tensor, tiles: Tiles) -> tf.Tensor:
    cut = tf.reshape(values, [tiles.down, tiles.across, tiles.height, tiles.width])
    padded = tf.reshape(tf.transpose(cut, [0, 2, 1, 3]), [tiles.down * tiles.height, -1])
    return padded[: tiles.rows, : tiles.columns]


def _in_rows_of(numbers: tf.Tensor, length: int) -> tf.Tensor:
    """Reshapes [tiles, n] to [tiles, any, length], padding with zeros."""
    padded = tf.pad(numbers, [[0, 0], [0, -numbers.shape[1] % length]])
    return tf.reshape(padded, [numbers.shape[0], -1, length])


def _field_multipliers(bits: int) -> tf.Tensor:
    return tf.constant([2**shift for shift in range(0, 32, bits)], tf.int64)


def _ratio(above: tf.Tensor | int, below: tf.Tensor) -> tf.Tensor:
    """Divides float32 numbers in float64, as a GPU's float32 division may be off by an ulp."""
    above, below = (tf.cast(tf.cast(operand, tf.float32), tf.float64) for operand in (above, below))
    return tf.cast(above / below, tf.float32)


def _bits_of(magnitudes: tf.Tensor) -> tf.Tensor:
    return wire_format.as_numbers(magnitudes) % 2**31  # A NaN may have a sign.


def _byte_for(distance: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.maximum(distance // _EIGHTH_OF_AN_OCTAVE, 0), 255)


def _column_scales(column_bytes: tf.Tensor) -> tf.Tensor:
    return wire_format.as_words(_EIGHT - column_bytes * _EIGHTH_OF_AN_OCTAVE)


def _row_scales(top: tf.Tensor, row_bytes: tf.Tensor, bits: int) -> tf.Tensor:
    return wire_format.as_words(top - row_bytes * _EIGHTH_OF_AN_OCTAVE) * 2.0 ** (1 - bits)
