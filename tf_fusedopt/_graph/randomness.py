"""Makes XLA draw the numbers that TensorFlow's kernels draw, so that dropout drops the same units.

Both get the same bits from a seed, but they turn those bits into floats differently.
"""

from __future__ import annotations

import math

import tensorflow as tf

from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._graph.index import Index

_UNIFORM, _NORMAL = "StatelessRandomUniformV2", "StatelessRandomNormalV2"
_MANTISSA_BITS = {tf.float32: 23, tf.float16: 10, tf.bfloat16: 7}
_LEAST_UNIFORM = 1e-7  # Keeps the logarithm in `_normal` finite.


def draw_as_without_xla() -> None:
    """Rewrites the uniform and normal random ops of the graph that is being traced."""
    for op in Index().operations:
        if op.type not in (_UNIFORM, _NORMAL):
            continue
        (drawn,) = op.outputs
        if drawn.dtype in _MANTISSA_BITS and drawn.consumers():
            draw = _uniform if op.type == _UNIFORM else _normal
            with tf.device(op.device or None):
                tf_internals.redirect_consumers(drawn, tf.ensure_shape(draw(op), drawn.shape))


def _uniform(op: tf.Operation) -> tf.Tensor:
    return _fraction(_words(op, op.inputs[0]), op.outputs[0].dtype)


def _normal(op: tf.Operation) -> tf.Tensor:
    """The Box-Muller transform, which turns each two uniform numbers into two normal ones."""
    shape = op.inputs[0]
    size = tf.reduce_prod(shape)
    fractions = _fraction(_words(op, [(size + 1) // 2, 2]), tf.float32)
    radius = tf.sqrt(-2 * tf.math.log(tf.maximum(fractions[:, :1], _LEAST_UNIFORM)))
    angle = 2 * math.pi * fractions[:, 1:]
    pairs = radius * tf.concat([tf.sin(angle), tf.cos(angle)], axis=1)
    return tf.cast(tf.reshape(tf.reshape(pairs, [-1])[:size], shape), op.outputs[0].dtype)


def _words(op: tf.Operation, shape: object) -> tf.Tensor:
    """The random 32-bit integers that the seed of `op` gives."""
    _, key, counter, algorithm = op.inputs
    return tf.raw_ops.StatelessRandomUniformFullIntV2(
        shape=shape, key=key, counter=counter, alg=algorithm, dtype=tf.uint32
    )


def _fraction(words: tf.Tensor, dtype: tf.DType) -> tf.Tensor:
    """Turns the low bits of random integers into floats in [0, 1)."""
    steps = 1 << _MANTISSA_BITS[dtype]
    return tf.cast(tf.cast(tf.bitwise.bitwise_and(words, steps - 1), tf.float32) / steps, dtype)
