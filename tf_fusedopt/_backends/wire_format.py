"""The sizes and bit layouts of the compressed gradients that replicas send each other.

compression.h and quantization.h in custom_ops/step/ define the formats. Data is sent as 32-bit
words, typed as float32 because TensorFlow keeps a GPU's int32 tensors on the host. Quantization
cuts a gradient into 2-D "tiles", and sends a small integer ("code") for each element.
"""

from __future__ import annotations

import math
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._backends.interface import Parameter

SEGMENT = 1 << 16  # How many elements a 16-bit top-k index can address.
TILE_ROWS, TILE_COLUMNS = 64, 256  # The largest tile.
_ALIGNMENT = 16  # Each dequantized tensor is padded to a multiple of this: `FO_BLOCK` in abi.h.


class Tiles(NamedTuple):
    """How a variable is tiled for quantization. Its columns are its last axis."""

    rows: int
    columns: int
    bits: int

    @property
    def down(self) -> int:
        """The number of tiles from top to bottom."""
        return _ceil_div(self.rows, TILE_ROWS)

    @property
    def across(self) -> int:
        """The number of tiles from left to right."""
        return _ceil_div(self.columns, TILE_COLUMNS)

    @property
    def height(self) -> int:
        return _ceil_div(self.rows, self.down)

    @property
    def width(self) -> int:
        return _ceil_div(self.columns, self.across)

    @property
    def total(self) -> int:
        return self.down * self.across

    @property
    def header_words(self) -> int:
        """One word for the tile's scale, and then a byte for each column's and each row's."""
        return 1 + _ceil_div(self.width + self.height, 4)

    @property
    def words(self) -> int:
        """The number of 32-bit words in each tile."""
        return self.header_words + _ceil_div(self.height * self.width * self.bits, 32)


def _ceil_div(size: int, divisor: int) -> int:
    return -(-size // divisor)


def sent_range_of(parameter: Parameter) -> tuple[int, int]:
    """Returns the range that is sent. It counts elements for top-k, and tiles for quantization."""
    return parameter.shard_range or (0, parameter.weight.shape.num_elements())


def sent_length_of(parameter: Parameter) -> int:
    begin, end = sent_range_of(parameter)
    return end - begin


def words_of_top_k(parameter: Parameter, k: int) -> int:
    """One word for each value, and one for the start of each `SEGMENT` but the first."""
    return k + (sent_length_of(parameter) - 1) // SEGMENT


def tiles_of(parameter: Parameter, bits: int) -> Tiles:
    *others, columns = parameter.weight.shape.as_list()
    return Tiles(math.prod(others), columns, bits)


def words_of_codes(parameter: Parameter, bits: int) -> int:
    """Returns the number of words for the quantized tiles in the parameter's `shard_range`."""
    return sent_length_of(parameter) * tiles_of(parameter, bits).words


def padded_size(parameter: Parameter) -> int:
    """The parameter's length in the dequantized vector, with padding."""
    return _ceil_div(parameter.weight.shape.num_elements(), _ALIGNMENT) * _ALIGNMENT


def as_words(numbers: tf.Tensor) -> tf.Tensor:
    """Reinterprets 32-bit numbers, held in int64, as float32 words."""
    return tf.bitcast(tf.cast(numbers, tf.int32), tf.float32)


def as_numbers(words: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.bitcast(words, tf.int32), tf.int64) % 2**32


def bfloat16_bits(values: tf.Tensor) -> tf.Tensor:
    halves = tf.cast(tf.cast(values, tf.float32), tf.bfloat16)
    return tf.cast(tf.bitcast(halves, tf.int16), tf.int64) % 2**16


def bfloat16_values(numbers: tf.Tensor) -> tf.Tensor:
    """Decodes the lower 16 bits as bfloat16. XLA could skip the rounding of a plain cast."""
    return as_words(numbers % 2**16 * 2**16)
