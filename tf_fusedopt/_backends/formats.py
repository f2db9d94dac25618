"""Encodes and decodes low-precision optimizer state in plain TensorFlow ops.

The results match the native kernels' (custom_ops/step/formats.h) bit for bit. A "master weight" is
the float32 copy of a 16-bit weight.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Iterable

import tensorflow as tf
from tensorflow import bitwise

BLOCK = 16  # In the 8-bit formats, this many elements share one scale.
# Each variable has four streams of random bits: 0 to 2 for its state arrays, and 3 for its weight.
WEIGHT_ARRAY, _ARRAYS = 3, 4
_SIGN, _NAN = 0x80000000, 0x7FC00000  # float32 bit patterns.
_NEAREST = 0x80000000  # In place of random bits, this rounds to nearest.
_LARGEST_IN_BYTES = 2.0**126  # 8 bits store larger values as NaN, as `_lifted` must double them.
_GOLDEN_RATIO_STEP = 0x9E3779B1  # About 2**32 / 1.618, which spreads consecutive indices evenly.


class Format(enum.IntEnum):
    """How state is stored. The first four mirror the kernels' `FoSlotFormat`.

    The two byte formats, which users know as "int8", are block-scaled 8-bit floats.
    """

    FLOAT32 = 0
    BFLOAT16 = 1
    SIGNED_BYTES = 2
    UNSIGNED_BYTES = 3
    REMAINDER = 4  # The 16 bits that a bfloat16 weight lacks of its float32 master weight.

    @property
    def has_blocks(self) -> bool:
        return self in (Format.SIGNED_BYTES, Format.UNSIGNED_BYTES)

    @property
    def label(self) -> str:
        return "int8" if self.has_blocks else self.name.lower()

    @property
    def dtype(self) -> tf.DType:
        return (tf.float32, tf.bfloat16, tf.uint8, tf.uint8, tf.int16)[self]

    def stored_shape(self, shape: Iterable[int]) -> tuple[int, ...]:
        return (_blocks_in(shape) * (BLOCK + 1),) if self.has_blocks else tuple(shape)


def seed_of(update_number: tf.Tensor, key: int) -> tf.Tensor:
    """Returns the seed for one update of the variable with index `key`."""
    return _mix(tf.cast(update_number, tf.uint32)) + _word(key * _ARRAYS)


def random_bits(elements: tf.Tensor, seed: tf.Tensor, array: int) -> tf.Tensor:
    """Random bits for the elements at these indices of the flattened array."""
    counter = tf.cast(elements, tf.uint32) * _word(_GOLDEN_RATIO_STEP) + _mix(seed + _word(array))
    # Counters lie a fixed distance apart. This permutation keeps elements from rounding alike.
    return counter * (counter + counter + _word(1))


def rounded_at_random(values: tf.Tensor, dtype: tf.DType, random: tf.Tensor) -> tf.Tensor:
    """Rounds stochastically, to float32 values that the 16-bit `dtype` holds exactly."""
    bits = _bits(values)
    # Add random bits to the mantissa bits that `dtype` lacks (16 or 13), and then cut those off.
    if dtype == tf.bfloat16:
        rounded = _and(bits + _right(random, 16), 0xFFFF0000)
    else:
        least = tf.constant(2.0**-14)  # float16's smallest normal number.
        lifted = _and(_lifted(tf.abs(values), least) + _right(random, 19), 0xFFFFE000)
        rounded = bitwise.bitwise_or(_lowered(lifted, least), _and(bits, _SIGN))
    return tf.where(tf.math.is_nan(values), values, _floats(rounded))


def remainder_of(master: tf.Tensor) -> tf.Tensor:
    """The master weight's bits minus those of its bfloat16 rounding, as int16.

    Rounding is to even, so a tie can give 0x8000. That overflows int16, and is stored as 0x7FFF.
    """
    difference = _bits(master) - _nearest_bfloat16(_bits(master))
    lower_bits = tf.where(tf.equal(difference, 0x8000), _word(0x7FFF), _and(difference, 0xFFFF))
    return tf.bitcast(tf.cast(lower_bits, tf.uint16), tf.int16)


def with_remainder(weight: tf.Tensor, remainder: tf.Tensor) -> tf.Tensor:
    """Rebuilds the master weight. A stale remainder never changes the bfloat16 value."""
    upper, lower = (tf.cast(tf.bitcast(half, tf.uint16), tf.uint32) for half in (weight, remainder))
    upper = _left(upper, 16)
    # The xor and the subtraction sign-extend the remainder.
    master = upper + bitwise.bitwise_xor(lower, _word(0x8000)) - _word(0x8000)
    agrees = tf.equal(_floats(_nearest_bfloat16(master)), _floats(upper))
    return _floats(tf.where(agrees & ~tf.math.is_nan(_floats(master)), master, upper))


def to_bytes(values: tf.Tensor, signed: bool, random: tf.Tensor | None = None) -> tf.Tensor:
    """Encodes a byte per element, then a scale per block. Without `random`, rounds to nearest.

    A byte is a float with 3 mantissa bits, where float32 has 23. A block's scale is the float32
    exponent of `least`, the smallest normal number that its bytes can hold.
    """
    values, (not_finite, octaves) = _in_blocks(values), _range_of(signed)
    magnitudes = tf.abs(values)
    is_finite = magnitudes <= _LARGEST_IN_BYTES
    largest = tf.reduce_max(tf.where(is_finite, magnitudes, 0), axis=1, keepdims=True)
    # The top exponent leaves room to round `largest` up, as the greatest finite mantissa is 1.75.
    # The lower bound keeps every nonzero decoded value a normal float32.
    top_exponent = tf.maximum(_right(_bits(largest) + _word(0x1FFFFF), 23), _word(octaves + 4))
    scales = top_exponent - _word(octaves)
    least = _left(scales, 23)
    dither = _right(_word(_NEAREST) if random is None else _in_blocks(random), 12)
    codes = _right(_lifted(magnitudes, _floats(least)) - least + dither, 20)
    if not signed:
        # Optimizers divide by unsigned state, so a positive value must not round to 0.
        codes = tf.maximum(codes, tf.minimum(_bits(magnitudes), _word(1)))
    codes = tf.where(is_finite, codes, _word(not_finite))
    if signed:
        codes = bitwise.bitwise_or(codes, _and(_right(_bits(values), 24), 0x80))
    return tf.concat([tf.cast(tf.reshape(part, [-1]), tf.uint8) for part in (codes, scales)], 0)


def from_bytes(stored: tf.Tensor, signed: bool, shape: tf.TensorShape) -> tf.Tensor:
    end, (not_finite, _) = _blocks_in(shape) * BLOCK, _range_of(signed)
    code_bytes = tf.cast(tf.reshape(stored[:end], [-1, BLOCK]), tf.uint32)
    least = _left(tf.cast(stored[end:], tf.uint32), 23)[:, None]
    codes = _and(code_bytes, not_finite)
    bits = _lowered(_left(codes, 20) + least, _floats(least))
    if signed:
        bits = bitwise.bitwise_or(bits, _and(_left(code_bytes, 24), _SIGN))
    values = _floats(tf.where(tf.equal(codes, not_finite), _word(_NAN), bits))
    return tf.reshape(tf.reshape(values, [-1])[: shape.num_elements()], shape)


def _range_of(signed: bool) -> tuple[int, int]:
    """The code for inf and NaN, and the number of powers of two above the least normal number."""
    return (0x7F, 14) if signed else (0xFF, 30)


def _blocks_in(shape: Iterable[int]) -> int:
    return -(-math.prod(shape) // BLOCK)


def _in_blocks(values: tf.Tensor) -> tf.Tensor:
    padding = tf.constant(0, values.dtype, [-values.shape.num_elements() % BLOCK])
    return tf.reshape(tf.concat([tf.reshape(values, [-1]), padding], 0), [-1, BLOCK])


def _lifted(magnitudes: tf.Tensor, least: tf.Tensor) -> tf.Tensor:
    """Maps magnitudes to float32 bits that can be cut off to round to a smaller float format.

    `least` is that format's smallest normal number. From there up, `x` becomes `2 * x`. Below, it
    becomes `x + least`, which gives the even spacing of subnormal numbers.
    """
    return _bits(magnitudes + tf.maximum(magnitudes, least))


def _lowered(lifted: tf.Tensor, least: tf.Tensor) -> tf.Tensor:
    """Undoes `_lifted`."""
    return _bits(tf.minimum(_floats(lifted) * 0.5, _floats(lifted) - least))


def _nearest_bfloat16(bits: tf.Tensor) -> tf.Tensor:
    """Rounds with integer ops, as XLA may keep the excess precision of a cast."""
    return _and(bits + _word(0x7FFF) + _and(_right(bits, 16), 1), 0xFFFF0000)


def _mix(x: tf.Tensor) -> tf.Tensor:
    """Hashes 32 bits with MurmurHash3's finalizer."""
    return _xor_shift(_xor_shift(_xor_shift(x, 16) * _word(0x85EBCA6B), 13) * _word(0xC2B2AE35), 16)


def _xor_shift(x: tf.Tensor, shift: int) -> tf.Tensor:
    return bitwise.bitwise_xor(x, _right(x, shift))


def _word(value: int) -> tf.Tensor:
    return tf.constant(value, tf.uint32)


def _and(x: tf.Tensor, mask: int) -> tf.Tensor:
    return bitwise.bitwise_and(x, _word(mask))


def _left(x: tf.Tensor, shift: int) -> tf.Tensor:
    return bitwise.left_shift(x, _word(shift))


def _right(x: tf.Tensor, shift: int) -> tf.Tensor:
    return bitwise.right_shift(x, _word(shift))


def _bits(values: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(values, tf.uint32)


def _floats(bits: tf.Tensor) -> tf.Tensor:
    return tf.bitcast(bits, tf.float32)
