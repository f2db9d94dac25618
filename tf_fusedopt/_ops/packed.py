"""The sizes of what is sent compressed. custom_ops/step/ has the formats, in compression.h and
quantization.h. Their words pass as float32, as a GPU keeps int32 on the host.
"""

from __future__ import annotations

import tensorflow as tf

from tf_fusedopt._ops.interface import Buffers

SEGMENT = 1 << 16  # The elements that an entry's short index can tell apart.
CODE_BLOCK = 128  # The elements that share a scale.
CODE_GROUP = 2 * CODE_BLOCK  # Those whose scales share a word.


def span_of(buffers: Buffers) -> tuple[int, int]:
    return buffers.span or (0, buffers.weight.shape.num_elements())


def size_of(buffers: Buffers) -> int:
    begin, end = span_of(buffers)
    return end - begin


def words_of_entries(buffers: Buffers, entries: int) -> int:
    return entries + (size_of(buffers) - 1) // SEGMENT


def groups_of(buffers: Buffers) -> int:
    return -(-size_of(buffers) // CODE_GROUP)


def words_of_group(bits: int) -> int:
    return 1 + CODE_GROUP * bits // 32


def as_words(numbers: tf.Tensor) -> tf.Tensor:
    """From int64 numbers of 32 bits."""
    return tf.bitcast(tf.cast(numbers, tf.int32), tf.float32)


def as_numbers(words: tf.Tensor) -> tf.Tensor:
    return tf.cast(tf.bitcast(words, tf.int32), tf.int64) % 2**32


def bfloat16_bits(values: tf.Tensor) -> tf.Tensor:
    halves = tf.cast(tf.cast(values, tf.float32), tf.bfloat16)
    return tf.cast(tf.bitcast(halves, tf.int16), tf.int64) % 2**16


def bfloat16_values(numbers: tf.Tensor) -> tf.Tensor:
    """Of their lower 16 bits. By way of the bits, XLA cannot leave a rounding out."""
    return as_words(numbers % 2**16 * 2**16)
