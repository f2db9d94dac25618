"""Checks the gradients that the optimizer's `apply` receives, and converts them for the kernels."""

from __future__ import annotations

import re
from typing import Any

import tensorflow as tf

from tf_fusedopt._backends import interface, native
from tf_fusedopt._backends.interface import Gradient, Parameter, Source
from tf_fusedopt._backends.views import View, compute_dtype, per_row, row_count
from tf_fusedopt._backends.widening import HALF_TYPES, unwidened


def checked_gradient(gradient: Any, parameter: Parameter, checks: list[tf.Tensor]) -> Gradient:
    """Checks and converts one gradient. Checks that must wait for run time go into `checks`."""
    index = parameter.index
    shape = parameter.weight.shape
    if isinstance(gradient, tf.SparseTensor):
        gradient = tf.sparse.to_dense(tf.sparse.reorder(gradient))
    if not isinstance(gradient, tf.IndexedSlices):
        values = _with_shape(_as_floats(gradient, parameter), shape, parameter, checks)
        if not shape.is_fully_defined():
            message = (
                f"The gradient of variable '{parameter.name}' must have that variable's shape."
            )
            sizes = tf.shape(values), tf.shape(parameter.weight)
            values = _if_equal(values, *sizes, f"gradient_of_{_label(parameter)}", message)
            checks.append(values)
        return Gradient(index, Source.DENSE, values)

    if shape.rank == 0:
        raise ValueError(f"Variable '{parameter.name}' is a scalar, but its gradient is sparse.")
    values, indices = _as_floats(gradient.values, parameter), tf.convert_to_tensor(gradient.indices)
    if not indices.dtype.is_integer or indices.shape.rank not in (1, None):
        raise ValueError(
            f"The sparse gradient of variable '{parameter.name}' needs a vector of integer "
            f"indices, but has {indices.dtype.name} of shape {indices.shape}."
        )
    indices = tf.ensure_shape(indices, [None])
    values = _with_shape(values, indices.shape.concatenate(shape[1:]), parameter, checks)
    if None in (indices.shape[0], values.shape[0]):
        # Sorting would hide a difference in length.
        message = (
            f"The sparse gradient of variable '{parameter.name}' needs one index for each row."
        )
        sizes = tf.shape(indices), tf.shape(values)[:1]
        indices = _if_equal(indices, *sizes, f"one_index_per_row_of_{_label(parameter)}", message)
        checks.append(indices)
    return sparse_gradient(index, indices, values, parameter, parameter.is_native)


def _if_equal(
    result: tf.Tensor, sizes: tf.Tensor, expected: tf.Tensor, name: str, message: str
) -> tf.Tensor:
    """Returns `result`, made to depend on a run-time check that two shapes are equal.

    XLA drops assertions, so each axis also gets a reshape that fails if the sizes differ. It
    reshapes a `tf.range`. If it reshaped the gradient, TensorFlow's graph optimizer would infer the
    gradient's shape from that, and fold the assertion to true.
    """
    reshapes = []
    # Each axis is asserted alone, as a `reduce_all` would run on a GPU and make the host wait.
    for size, wanted in zip(tf.unstack(sizes), tf.unstack(expected), strict=True):
        with tf.control_dependencies([tf.debugging.Assert(size == wanted, [message])]):
            reshapes.append(tf.reshape(tf.range(size), [wanted], name=name))
    with tf.control_dependencies(reshapes):
        return tf.identity(result)


def sparse_gradient(
    index: int, indices: tf.Tensor, values: tf.Tensor, parameter: Parameter, natively: bool
) -> Gradient:
    """Sorts by row. The kernels add repeated rows in this order, reproducibly, with no atomics."""
    rows = tf.cast(indices, tf.int64)
    if natively:
        with tf.device(parameter.device):
            rows, order = native.sort_rows(rows, parameter.weight.shape[0])
    else:
        order = tf.argsort(rows, stable=True)
        rows = tf.gather(rows, order)
    return Gradient(index, Source.SPARSE, tf.gather(values, order), rows)


def addends_of(gradient: Gradient, parameter: Parameter) -> list[Gradient]:
    """Splits a tied embedding's gradient into its dense and sparse parts. Any other stays whole.

    The tape would make the sparse part dense to add them, which takes two more copies of the table.
    """
    values = gradient.values
    if gradient.source != Source.DENSE or values is None or not tf.is_symbolic_tensor(values):
        return [gradient]
    parts = values.op.inputs if values.op.type == "AddN" and not values.op.control_inputs else ()
    sparse = [part.op for part in parts if _is_made_dense(part)]
    dense = [unwidened(part) for part in parts if not _is_made_dense(part)]
    if not (sparse and dense):
        return [gradient]
    addends = [Gradient(gradient.index, Source.DENSE, dense[0], penalty=gradient.penalty)]
    addends += (Gradient(gradient.index, Source.DENSE, part) for part in dense[1:])
    for operation in sparse:
        row_values, rows = unwidened(operation.inputs[0]), tf.cast(operation.inputs[1], tf.int64)
        row_values = tf.ensure_shape(row_values, [None, *parameter.weight.shape[1:]])
        # The tape's `UnsortedSegmentSum` would drop a row that is out of range.
        in_range = (rows >= 0) & (rows < row_count(parameter))
        row_values = tf.where(
            per_row(in_range, row_values), row_values, tf.zeros([], row_values.dtype)
        )
        rows = tf.where(in_range, rows, 0)
        addends.append(
            sparse_gradient(gradient.index, rows, row_values, parameter, parameter.is_native)
        )
    return addends


def _is_made_dense(values: tf.Tensor) -> bool:
    return values.op.type == "UnsortedSegmentSum" and values.op.inputs[1].shape.rank == 1


def as_dense(gradient: Gradient, parameter: Parameter) -> tf.Tensor:
    """Returns a dense tensor, cast up from 16 bits so that a sum of several cannot overflow."""
    return View(parameter).read_gradient(parameter.replace(gradient=gradient))


def densified(gradient: Gradient, parameter: Parameter, checks: list[tf.Tensor]) -> Gradient:
    if gradient.source != Source.SPARSE:
        return gradient
    # Making it dense would silently drop a negative row index.
    if interface.is_host(parameter.device):
        checks += filter(None, [range_check(gradient.rows, parameter)])
    return Gradient(gradient.index, Source.DENSE, as_dense(gradient, parameter))


def entries_of(gradient: Gradient, parameter: Parameter) -> tuple[tf.Tensor, tf.Tensor]:
    """The rows and values of a sparse or zero gradient, in the dtype of the arithmetic."""
    dtype = compute_dtype(parameter.weight)
    if gradient.source == Source.ZERO:
        return tf.zeros([0], tf.int64), tf.zeros([0, *parameter.weight.shape[1:]], dtype)
    return gradient.rows, tf.cast(gradient.values, dtype)


def with_distinct_rows(gradient: Gradient, parameter: Parameter) -> tuple[tf.Tensor, tf.Tensor]:
    """As `entries_of`, with each row once, and its values summed."""
    rows, values = entries_of(gradient, parameter)
    if gradient.source == Source.ZERO:
        return rows, values
    rows, segments = tf.unique(rows, tf.int64)
    # Unlike the other segment sums, this one uses no atomics on a GPU. There it fails for zero
    # segments, which a replica without samples has. So ask for one more segment, and drop it.
    positions = tf.range(tf.size(segments))
    sums = tf.sparse.segment_sum(values, positions, segments, num_segments=tf.size(rows) + 1)[:-1]
    return rows, tf.ensure_shape(sums, [None, *parameter.weight.shape[1:]])


def range_check(rows: tf.Tensor, parameter: Parameter) -> tf.Operation | None:
    count = parameter.weight.shape[0] or "its number of rows"
    return tf.debugging.Assert(
        tf.reduce_all((rows >= 0) & (rows < row_count(parameter))),
        [f"Variable '{parameter.name}': its sparse gradient has an index not in [0, {count})"],
    )


def _as_floats(gradient: Any, parameter: Parameter) -> tf.Tensor:
    dtype = compute_dtype(parameter.weight)
    values = gradient if isinstance(gradient, tf.Tensor) else _converted(gradient, parameter, dtype)
    if dtype == tf.float32 and values.dtype in (tf.float32, *HALF_TYPES):
        return unwidened(values)
    if not (values.dtype.is_floating or (values.dtype.is_complex and dtype.is_complex)):
        raise ValueError(
            f"The gradient of variable '{parameter.name}' must be of a floating-point type, "
            f"but is {values.dtype.name}."
        )
    return tf.cast(values, dtype)


def _converted(gradient: Any, parameter: Parameter, dtype: tf.DType) -> tf.Tensor:
    try:
        return tf.convert_to_tensor(gradient, dtype_hint=dtype)
    except (TypeError, ValueError) as error:
        message = f"The gradient of variable '{parameter.name}' is not a tensor: {error}"
        raise ValueError(message) from None


def _with_shape(
    values: tf.Tensor, shape: tf.TensorShape, parameter: Parameter, checks: list[tf.Tensor]
) -> tf.Tensor:
    if values.shape == shape:
        return values
    if not shape.is_compatible_with(values.shape):
        raise ValueError(
            f"The gradient of variable '{parameter.name}' must have shape {shape}, "
            f"but has {values.shape}."
        )
    checks.append(tf.ensure_shape(values, shape, name=f"gradient_of_{_label(parameter)}"))
    return checks[-1]


def _label(parameter: Parameter) -> str:
    """Returns the variable's name in a form fit for an op's name, which is all its error shows."""
    return re.sub(r"\W", "_", parameter.name, flags=re.ASCII)
