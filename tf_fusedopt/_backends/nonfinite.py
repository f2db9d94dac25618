"""A squared norm that is not finite tells whose it is, at no cost to a healthy step.

It is a NaN with the variable's index in its payload, which float64 sums pass on. A device that
drops the payload loses only the name. custom_ops/step/passes.h makes the same.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

_MARK, _INDEX_BITS = 0x7FFA_0000_0000_0000, 32
_SIGN = 1 << 63


def marked(square_sums: Sequence[tf.Tensor], indices: Sequence[int]) -> tf.Tensor:
    """As a vector."""
    stacked = tf.stack(square_sums)
    return tf.where(tf.math.is_finite(stacked), stacked, np.array(list(map(nan_for, indices))))


def nan_after(own_sum: tf.Tensor) -> tf.Tensor:
    """For a step that some replica has found not finite. It keeps this one's index, if any."""
    return tf.where(tf.math.is_nan(own_sum), own_sum, np.float64("nan"))


def nan_for(index: int) -> np.float64:
    return np.int64(_MARK | index).view(np.float64)


def index_in(square_sum: float) -> int | None:
    bits = int(np.float64(square_sum).view(np.uint64)) & ~_SIGN
    return bits - _MARK if bits >> _INDEX_BITS == _MARK >> _INDEX_BITS else None
