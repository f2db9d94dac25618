"""The Newton-Schulz iteration, which brings a matrix's singular values near 1."""

from __future__ import annotations

import functools
import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends import interface
from tf_fusedopt._compat import tf_internals

# The Polar Express (Amsel et al., arXiv 2505.16932): each (a, b, c) is the best for the singular
# values that the rows above it leave of [_LEAST, 1].
_POLAR_EXPRESS = np.array(
    [
        (8.28721201814563, -23.595886519098837, 17.300387312530933),
        (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
        (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
        (3.3184196573706015, -2.488488024314874, 0.51004894012372),
        (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
        (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
        (1.875, -1.25, 0.375),
    ]
)
_LEAST = 1e-3
_STEPS_TO_CONVERGE = 5  # After these, the singular values lie within 15% of 1.
# Each step first divides by this. A singular value that rounding had pushed above the range would
# otherwise grow without bound.
_MARGIN = 1.03
_POWERS = np.array([1, 3, 5])
# From this ratio of the sides on, iterating on the Gram matrix takes fewer multiplications.
_MIN_RATIO_FOR_GRAM = 2


def polar_express(steps: int) -> np.ndarray:
    """The coefficients of each step. Fewer than five steps give up the least singular values."""
    skipped, least = max(_STEPS_TO_CONVERGE - steps, 0), _LEAST
    for row in _POLAR_EXPRESS[:skipped]:
        least = row @ least**_POWERS
    rows = _POLAR_EXPRESS[np.minimum(skipped + np.arange(steps), len(_POLAR_EXPRESS) - 1)]
    if skipped:  # The first row that is used expects singular values in [least, 2 - least].
        rows[:1] *= (2 - least) ** _POWERS
    return rows / _MARGIN**_POWERS


class Precision(NamedTuple):
    """How the iteration rounds. A dtype of None is that of the matrices."""

    products: tf.DType | None = None
    result: tf.DType | None = None
    on_gram: bool = False  # Whether a long matrix may take several steps on its Gram matrix alone.


AS_WRITTEN = Precision()


def newton_schulz(
    x: tf.Tensor, coefficients: Any, scale: Any = 1.0, precision: Precision = AS_WRITTEN
) -> tf.Tensor:
    """Normalizes each matrix, then repeats `x = (a + b * G + c * G @ G) @ x`, with `G = x @ x.T`.

    Args:
        x: Matrices, in the last two axes.
        coefficients: A row (a, b, c) for each step.
        scale: Multiplies the result.
        precision: By default, each step is computed as written, in the dtype of `x`.
    """
    result_dtype, (short, long) = precision.result or x.dtype, sorted(x.shape[-2:])
    # The norm is taken in float64, where no square overflows.
    norms = tf.sqrt(tf.reduce_sum(tf.square(tf.cast(x, tf.float64)), (-2, -1), keepdims=True))
    # The 1e-7 lets the updates fade once a matrix's gradients have ceased.
    x = tf.cast(x / tf.cast(norms + 1e-7, x.dtype), precision.products or x.dtype)
    coefficients, scale = (tf.convert_to_tensor(v, tf.float64) for v in (coefficients, scale))
    # bfloat16 is too coarse for the polynomial, whose terms nearly cancel.
    sum_dtype = tf.float32 if x.dtype == tf.bfloat16 else x.dtype
    steps = [tf.unstack(row) for row in tf.unstack(tf.cast(coefficients, sum_dtype))]
    if is_tall := x.shape[-2] > short:  # Its transpose has the smaller Gram matrix.
        x = tf.linalg.matrix_transpose(x)
    # A rounded Gram matrix has small negative eigenvalues, which each step multiplies. So it is
    # computed afresh after the two steepest steps, and then after every three. In bfloat16 even
    # that diverges.
    on_gram = precision.on_gram and long >= _MIN_RATIO_FOR_GRAM * short and x.dtype != tf.bfloat16
    starts = [0, *range(2, len(steps), 3)] if on_gram else range(len(steps))
    for first, end in itertools.pairwise([*starts, len(steps)]) if steps else ():
        x = tf.matmul(_factor(tf.matmul(x, x, transpose_b=True), steps[first:end]), x)
    x = tf.cast(x, result_dtype) * tf.cast(scale, result_dtype)
    return tf.linalg.matrix_transpose(x) if is_tall else x


def _factor(gram: tf.Tensor, steps: Sequence[Sequence[tf.Tensor]]) -> tf.Tensor:
    """The square matrix by which these steps together multiply the matrix of `gram`."""
    (a, b, c), *later = steps
    square = tf.cast(tf.matmul(gram, gram), a.dtype)
    factor = tf.cast(_plus_diagonal(c * square + b * tf.cast(gram, a.dtype), a), gram.dtype)
    if not later:
        return factor
    return tf.matmul(_factor(tf.matmul(tf.matmul(factor, gram), factor), later), factor)


def _plus_diagonal(matrices: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    if tf_internals.is_under_xla():
        # XLA would keep each step's diagonal matrix as a large constant.
        return tf.linalg.set_diag(matrices, tf.linalg.diag_part(matrices) + value)
    # `diag_part` has a padding value, which a GPU would send to the host in each step.
    return matrices + tf.linalg.tensor_diag(tf.fill(matrices.shape[-1:], value))


def fastest_dtype(device: str) -> tf.DType:
    """float16 is more exact than bfloat16, but only a GPU is fast in it."""
    if not interface.is_host(device):
        return tf.float16
    return tf.bfloat16 if _cpu_multiplies_bfloat16() else tf.float32


@functools.cache
def _cpu_multiplies_bfloat16() -> bool:
    return bool(re.search(r"\b(avx512|amx)_bf16\b", Path("/proc/cpuinfo").read_text()))


def rms_factor(shape: Sequence[int], rms: Any) -> Any:
    """An orthogonal matrix of this shape, times the factor, has the root mean square `rms`."""
    return rms * math.sqrt(max(shape))


def on_device(
    device: str, stack: tf.Tensor, coefficients: Any, scale: Any, precision: Precision = AS_WRITTEN
) -> tf.Tensor:
    """`newton_schulz` between the two kernels of a native update.

    On a CPU, XLA compiles it: that halves the time for small matrices, and is fast in bfloat16
    with or without oneDNN. On a GPU, XLA picks its products by timing them, so replicas that each
    iterate the same matrix could round apart.
    """
    if tf_internals.is_under_xla() or not interface.is_host(device):
        return newton_schulz(stack, coefficients, scale, precision)
    if stack.shape[-2] > stack.shape[-1]:  # TensorFlow's own op transposes faster than XLA.
        wide = on_device(device, tf.linalg.matrix_transpose(stack), coefficients, scale, precision)
        return tf.linalg.matrix_transpose(wide)
    inputs = [stack, *(tf.convert_to_tensor(v, tf.float64) for v in (coefficients, scale))]
    return _compiled(precision, *(tf.TensorSpec(x.shape, x.dtype) for x in inputs))(*inputs)


@functools.cache
def _compiled(precision: Precision, *specs: tf.TensorSpec) -> Any:
    """One function for each shape, which XLA compiles once for all steps and optimizers."""
    function = functools.partial(newton_schulz, precision=precision)
    with tf.init_scope():
        return tf.function(function, jit_compile=True, autograph=False).get_concrete_function(
            *specs
        )
