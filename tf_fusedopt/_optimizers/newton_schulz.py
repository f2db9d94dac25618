"""The Newton-Schulz iteration, which brings a matrix's singular values near 1."""

from __future__ import annotations

import math

import tensorflow as tf


def newton_schulz(x: tf.Tensor, a: tf.Tensor, b: tf.Tensor, c: tf.Tensor, steps: int) -> tf.Tensor:
    """Normalizes x, then repeats `x = a * x + (b * G + c * G @ G) @ x`, with `G = x @ x.T`."""
    # The norm is taken in float64, where no square overflows.
    norm = tf.sqrt(tf.reduce_sum(tf.square(tf.cast(x, tf.float64)), (-2, -1), keepdims=True))
    # The 1e-7 is Keras's. It lets the updates fade once a matrix's gradients have ceased.
    x /= tf.cast(norm + 1e-7, x.dtype)
    a, b, c = (tf.cast(coefficient, x.dtype) for coefficient in (a, b, c))
    is_tall = x.shape[-2] > x.shape[-1]  # Then `x.T @ x` is the smaller Gram matrix.
    for _ in range(steps):
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        polynomial = b * gram + c * tf.matmul(gram, gram)
        x = a * x + (tf.matmul(x, polynomial) if is_tall else tf.matmul(polynomial, x))
    return x


def scaled_to_rms(x: tf.Tensor, rms_rate: tf.Tensor) -> tf.Tensor:
    """Scales an orthogonal matrix to a root mean square near `rms_rate`, unless that is 0."""
    return x * tf.cast(tf.where(rms_rate > 0, rms_rate * math.sqrt(max(x.shape[:2])), 1), x.dtype)
