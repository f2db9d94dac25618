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

# Scales are computed on float32 bit patterns, which grow about as the values' logarithms. Adding
# 2**23 doubles a value (an "octave"). A scale's byte counts eighths of an octave below a ceiling.
_EIGHTH_OF_AN_OCTAVE = 2**20
# Bit patterns of float32 values. A tile has at most 64 rows, so once they are scaled to [-1, 1], a
# column's squared norm is at most 64, and its norm at most 8.
_INFINITY, _EIGHT, _SIXTY_FOUR = 0x7F800000, 0x41000000, 0x42800000

_MIN_ROW_MAGNITUDE = 2.0**-50  # Keeps every scale and its inverse within float32's range.
_SUMMED_ROWS = 8  # The kernels sum a column in groups of this many rows.


def quantize(
    step: Step, parameters: Sequence[Parameter], bits: int, square_sum: tf.Tensor
) -> tf.Tensor:
    return tf.concat(
        [_quantize_one(step, parameter, bits, square_sum) for parameter in parameters], axis=0
    )


def dequantize(
    step: Step, parameters: Sequence[Parameter], bits: int, words: tf.Tensor
) -> tf.Tensor:
    lengths = [wire_format.words_of_codes(parameter, bits) for parameter in parameters]
    pairs = zip(parameters, tf.split(words, lengths, axis=1), strict=True)
    return tf.concat(
        [_dequantize_one(step, parameter, bits, part) for parameter, part in pairs], axis=0
    )


def _quantize_one(step: Step, parameter: Parameter, bits: int, square_sum: tf.Tensor) -> tf.Tensor:
    """Adds the gradient to the error feedback, and returns the sum quantized.

    The error feedback is `parameter.weight`. It keeps the rounding error.
    """
    is_sent = step.takes_part(parameter, square_sum)
    tiles, (begin, end) = (
        wire_format.tiles_of(parameter, bits),
        wire_format.sent_range_of(parameter),
    )
    view = View(parameter, is_sent)
    error_feedback = _in_tiles(view.read_weight(), tiles)
    values = error_feedback[begin:end]
    if (gradient := parameter.gradient.values) is not None:
        factor = _ratio(step.scales[parameter.index, 0], step.divisor)
        values += _in_tiles(tf.cast(gradient, tf.float32), tiles)[begin:end] * factor

    row_max = tf.maximum(tf.reduce_max(tf.abs(values), axis=2, keepdims=True), _MIN_ROW_MAGNITUDE)
    tile_max_bits = tf.minimum(tf.reduce_max(_bits_of(row_max), axis=1, keepdims=True), _INFINITY)
    tile_max_bits += -tile_max_bits % _EIGHTH_OF_AN_OCTAVE
    sums = _column_sums(tf.square(values * _ratio(1, row_max)))
    # Halving the bits takes the square root.
    column_bytes = _byte_for((_SIXTY_FOUR - _bits_of(sums)) // 2)
    column_scaled = values * _ratio(1, _column_scales(column_bytes))
    row_bytes = _byte_for(
        tile_max_bits - _bits_of(tf.reduce_max(tf.abs(column_scaled), axis=2, keepdims=True))
    )
    row_scales, lowest = _row_scales(tile_max_bits, row_bytes, bits), -(2.0 ** (bits - 1))
    codes = tf.clip_by_value(
        tf.math.rint(column_scaled * _ratio(1, row_scales)), lowest, -lowest - 1
    )

    error = values - codes * (row_scales * _column_scales(column_bytes))
    whole = tf.concat([error_feedback[:begin], error, error_feedback[end:]], axis=0)
    view.write_weight(tf.reshape(_as_matrix(whole, tiles), parameter.weight.shape))
    all_bytes = _in_rows_of(tf.concat([column_bytes[:, 0], row_bytes[:, :, 0]], axis=1), 4)
    fields = tf.reshape(tf.cast(codes, tf.int64) % 2**bits, [end - begin, -1])
    fields = tf.reshape(_in_rows_of(fields, 32 // bits), [end - begin, 32 // bits, -1])
    scale_words = tf.reduce_sum(all_bytes * _field_multipliers(8), axis=2)
    code_words = tf.reduce_sum(fields * _field_multipliers(bits)[:, None], axis=1)
    numbers = tf.reshape(tf.concat([tile_max_bits[:, 0], scale_words, code_words], axis=1), [-1])
    return wire_format.as_words(
        numbers if is_sent is None else numbers * tf.cast(is_sent, tf.int64)
    )


def _dequantize_one(step: Step, parameter: Parameter, bits: int, words: tf.Tensor) -> tf.Tensor:
    """Decodes each replica's row of `words`, and returns their sum."""
    tiles, (begin, end) = (
        wire_format.tiles_of(parameter, bits),
        wire_format.sent_range_of(parameter),
    )
    count, height, width = end - begin, tiles.height, tiles.width

    def add(replica: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        numbers = tf.reshape(wire_format.as_numbers(words[replica]), [count, tiles.words])
        tile_max_bits, scale_words = numbers[:, :1, None], numbers[:, 1 : tiles.header_words, None]
        all_bytes = tf.reshape(scale_words // _field_multipliers(8) % 256, [count, -1])
        scales = _row_scales(tile_max_bits, all_bytes[:, width : width + height, None], bits)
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
    """Sums in the kernels' order, as one ulp can change a scale, and both must agree exactly."""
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
    """Returns the powers of two that shift a value to each `bits`-wide field of a 32-bit word."""
    return tf.constant([2**shift for shift in range(0, 32, bits)], tf.int64)


def _ratio(numerator: tf.Tensor | int, denominator: tf.Tensor) -> tf.Tensor:
    """Divides float32 numbers in float64, as a GPU's float32 division may be off by an ulp."""
    numerator, denominator = (
        tf.cast(tf.cast(operand, tf.float32), tf.float64) for operand in (numerator, denominator)
    )
    return tf.cast(numerator / denominator, tf.float32)


def _bits_of(magnitudes: tf.Tensor) -> tf.Tensor:
    return wire_format.as_numbers(magnitudes) % 2**31  # A NaN may have a sign.


def _byte_for(distance: tf.Tensor) -> tf.Tensor:
    return tf.minimum(tf.maximum(distance // _EIGHTH_OF_AN_OCTAVE, 0), 255)


def _column_scales(column_bytes: tf.Tensor) -> tf.Tensor:
    return wire_format.as_words(_EIGHT - column_bytes * _EIGHTH_OF_AN_OCTAVE)


def _row_scales(tile_max_bits: tf.Tensor, row_bytes: tf.Tensor, bits: int) -> tf.Tensor:
    return wire_format.as_words(tile_max_bits - row_bytes * _EIGHTH_OF_AN_OCTAVE) * 2.0 ** (
        1 - bits
    )
