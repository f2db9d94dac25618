"""Records which variable's gradient had an inf or a NaN, at no cost to a healthy step.

That gradient's squared norm becomes a NaN with the variable's index in its payload bits, which
float64 sums pass on. If a device drops the payload, only the index is lost.
custom_ops/step/passes.h builds the same NaN.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

# The bits of a quiet float64 NaN (0x7FF8...), plus one payload bit that says "this holds an index".
# Without that bit, an ordinary NaN would be read as index 0.
_TAGGED_NAN = 0x7FFA_0000_0000_0000
_INDEX_BITS = 32  # The index is in the lowest bits.
_SIGN = 1 << 63


def marked(square_sums: Sequence[tf.Tensor], indices: Sequence[int]) -> tf.Tensor:
    """Stacks the sums, with each non-finite one replaced by its variable's NaN."""
    stacked = tf.stack(square_sums)
    return tf.where(tf.math.is_finite(stacked), stacked, np.array(list(map(nan_for, indices))))


def nan_after(local_square_sum: tf.Tensor) -> tf.Tensor:
    """Returns the NaN for a step that overflowed on any replica. A local NaN keeps its index."""
    return tf.where(tf.math.is_nan(local_square_sum), local_square_sum, np.float64("nan"))


def nan_for(index: int) -> np.float64:
    return np.int64(_TAGGED_NAN | index).view(np.float64)


def index_in(square_sum: float) -> int | None:
    """Returns the variable index in a NaN from `nan_for`, or None for any other value."""
    bits = int(np.float64(square_sum).view(np.uint64)) & ~_SIGN
    return bits - _TAGGED_NAN if bits >> _INDEX_BITS == _TAGGED_NAN >> _INDEX_BITS else None
