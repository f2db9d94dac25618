"""Checks the gradients that `apply` receives, and brings them into the form of the kernels."""

from __future__ import annotations

import re
from typing import Any

import tensorflow as tf

from tf_fusedopt._ops import interface, native
from tf_fusedopt._ops.interface import Buffers, Gradient, Operand, Source
from tf_fusedopt._ops.views import View, compute_dtype, per_row, row_count
from tf_fusedopt._ops.widening import HALF_TYPES, unwidened


def checked_gradient(
    index: int, given: Any, buffers: Buffers, checks: list[tf.Tensor], natively: bool = False
) -> Gradient:
    """Appends to `checks` what can be checked only when the graph runs.

    `natively`, here and below, is whether the kernels may run on the variable's device.
    """
    shape = buffers.weight.shape
    if isinstance(given, tf.SparseTensor):
        given = tf.sparse.to_dense(tf.sparse.reorder(given))
    if not isinstance(given, tf.IndexedSlices):
        values = _with_shape(_as_floats(given, buffers), shape, buffers, checks)
        if not shape.is_fully_defined():
            message = f"The gradient of variable '{buffers.name}' must have its present shape."
            sizes = tf.shape(values), tf.shape(buffers.weight)
            values = _if_equal(values, *sizes, f"gradient_of_{_label(buffers)}", message)
            checks.append(values)
        return Gradient(index, Source.DENSE, values)

    if shape.rank == 0:
        raise ValueError(f"Variable '{buffers.name}' is a scalar, but its gradient is sparse.")
    values, indices = _as_floats(given.values, buffers), tf.convert_to_tensor(given.indices)
    if not indices.dtype.is_integer or indices.shape.rank not in (1, None):
        raise ValueError(
            f"The sparse gradient of variable '{buffers.name}' needs a vector of integer indices, "
            f"but has {indices.dtype.name} of shape {indices.shape}."
        )
    indices = tf.ensure_shape(indices, [None])
    values = _with_shape(values, indices.shape.concatenate(shape[1:]), buffers, checks)
    if None in (indices.shape[0], values.shape[0]):
        # Sorting would hide a difference in length.
        message = f"The sparse gradient of variable '{buffers.name}' needs one index for each row."
        sizes = tf.shape(indices), tf.shape(values)[:1]
        indices = _if_equal(indices, *sizes, f"one_index_per_row_of_{_label(buffers)}", message)
        checks.append(indices)
    return sparse_gradient(index, indices, values, buffers, natively)


def _if_equal(
    result: tf.Tensor, sizes: tf.Tensor, expected: tf.Tensor, name: str, message: str
) -> tf.Tensor:
    """`result`, once two shapes are known to be equal.

    XLA drops the assertion, but refuses the reshapes. They are of ranges: if the gradient itself
    were reshaped, Grappler would infer its shape from that, and fold the assertion to true.
    """
    reshapes = []
    # Axis by axis, as a GPU would reduce the comparisons itself, and the host would wait.
    for size, wanted in zip(tf.unstack(sizes), tf.unstack(expected), strict=True):
        with tf.control_dependencies([tf.debugging.Assert(size == wanted, [message])]):
            reshapes.append(tf.reshape(tf.range(size), [wanted], name=name))
    with tf.control_dependencies(reshapes):
        return tf.identity(result)


def sparse_gradient(
    index: int, indices: tf.Tensor, values: tf.Tensor, buffers: Buffers, natively: bool
) -> Gradient:
    """The kernels add up a row's entries in this order, with no atomics and so reproducibly."""
    rows = tf.cast(indices, tf.int64)
    if natively:
        with tf.device(buffers.device):
            rows, order = native.sort_rows(rows, buffers.weight.shape[0])
    else:
        order = tf.argsort(rows, stable=True)
        rows = tf.gather(rows, order)
    return Gradient(index, Source.SPARSE, tf.gather(values, order), rows)


def addends_of(gradient: Gradient, buffers: Buffers, natively: bool) -> list[Gradient]:
    """A tied table's gradient in its dense and its sparse parts, and any other as it is.

    A tape makes the sparse part dense to add them, which takes two more copies of the table.
    """
    values = gradient.values
    if gradient.source != Source.DENSE or values is None or not tf.is_symbolic_tensor(values):
        return [gradient]
    parts = values.op.inputs if values.op.type == "AddN" and not values.op.control_inputs else ()
    sparse = [each.op for each in parts if _is_made_dense(each)]
    dense = [unwidened(each) for each in parts if not _is_made_dense(each)]
    if not (sparse and dense):
        return [gradient]
    addends = [Gradient(gradient.index, Source.DENSE, dense[0], penalty=gradient.penalty)]
    addends += (Gradient(gradient.index, Source.DENSE, each) for each in dense[1:])
    for operation in sparse:
        entries, rows = unwidened(operation.inputs[0]), tf.cast(operation.inputs[1], tf.int64)
        entries = tf.ensure_shape(entries, [None, *buffers.weight.shape[1:]])
        # That sum drops a row that is out of range.
        in_range = (rows >= 0) & (rows < row_count(buffers))
        entries = tf.where(per_row(in_range, entries), entries, tf.zeros([], entries.dtype))
        rows = tf.where(in_range, rows, 0)
        addends.append(sparse_gradient(gradient.index, rows, entries, buffers, natively))
    return addends


def _is_made_dense(values: tf.Tensor) -> bool:
    return values.op.type == "UnsortedSegmentSum" and values.op.inputs[1].shape.rank == 1


def as_dense(gradient: Gradient, buffers: Buffers) -> tf.Tensor:
    """Widens a 16-bit gradient too, so that a sum of several cannot overflow."""
    return View(buffers).read_gradient(Operand(buffers, gradient))


def densified(gradient: Gradient, buffers: Buffers, checks: list[tf.Tensor]) -> Gradient:
    if gradient.source != Source.SPARSE:
        return gradient
    # The sum would drop a negative row without a word.
    if interface.is_host(buffers.device):
        checks += filter(None, [range_check(gradient.rows, buffers)])
    return Gradient(gradient.index, Source.DENSE, as_dense(gradient, buffers))


def entries_of(gradient: Gradient, buffers: Buffers) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows and values of a sparse or zero gradient, in the dtype of the arithmetic."""
    dtype = compute_dtype(buffers.weight)
    if gradient.source == Source.ZERO:
        return tf.zeros([0], tf.int64), tf.zeros([0, *buffers.weight.shape[1:]], dtype)
    return gradient.rows, tf.cast(gradient.values, dtype)


def with_distinct_rows(gradient: Gradient, buffers: Buffers) -> tuple[tf.Tensor, tf.Tensor]:
    """As `entries_of`, with each row once, and its entries summed."""
    rows, values = entries_of(gradient, buffers)
    if gradient.source == Source.ZERO:
        return rows, values
    rows, segments = tf.unique(rows, tf.int64)
    # Unlike the other sums over segments, this one takes no atomics on a GPU. But there it refuses
    # to make no segment, as for a replica without samples, so it makes one too many.
    entries = tf.range(tf.size(segments))
    sums = tf.sparse.segment_sum(values, entries, segments, num_segments=tf.size(rows) + 1)[:-1]
    return rows, tf.ensure_shape(sums, [None, *buffers.weight.shape[1:]])


def range_check(rows: tf.Tensor, buffers: Buffers) -> tf.Operation | None:
    count = buffers.weight.shape[0]
    return tf.debugging.Assert(
        tf.reduce_all((rows >= 0) & (rows < row_count(buffers))),
        [f"Variable '{buffers.name}': its sparse gradient has an index not in [0, {count})"],
    )


def _as_floats(given: Any, buffers: Buffers) -> tf.Tensor:
    dtype = compute_dtype(buffers.weight)
    values = given if isinstance(given, tf.Tensor) else _converted(given, buffers, dtype)
    if dtype == tf.float32 and values.dtype in (tf.float32, *HALF_TYPES):
        return unwidened(values)
    if not (values.dtype.is_floating or (values.dtype.is_complex and dtype.is_complex)):
        raise ValueError(
            f"The gradient of variable '{buffers.name}' must be of a floating-point type, "
            f"but is {values.dtype.name}."
        )
    return tf.cast(values, dtype)


def _converted(given: Any, buffers: Buffers, dtype: tf.DType) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(given, dtype_hint=dtype)
    except (TypeError, ValueError) as error:
        message = f"The gradient of variable '{buffers.name}' is not a tensor: {error}"
        raise ValueError(message) from None


def _with_shape(
    values: tf.Tensor, shape: tf.TensorShape, buffers: Buffers, checks: list[tf.Tensor]
) -> tf.Tensor:
    if values.shape == shape:
        return values
    if not shape.is_compatible_with(values.shape):
        raise ValueError(
            f"The gradient of variable '{buffers.name}' must have shape {shape}, "
            f"but has {values.shape}."
        )
    checks.append(tf.ensure_shape(values, shape, name=f"gradient_of_{_label(buffers)}"))
    return checks[-1]


def _label(buffers: Buffers) -> str:
    """For the name of an op, which is all that its error tells."""
    return re.sub(r"\W", "_", buffers.name, flags=re.ASCII)
