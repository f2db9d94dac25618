"""Tells whether a loss function that gives a scalar is a plain sum or mean over the samples.

It is one only if each of its ops is known here to keep the samples apart, or to add them up.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._graph.formulas import ELEMENTWISE
from tf_fusedopt._graph.index import propagate

# These ops keep the samples apart whenever their result still begins with the batch's axis.
_BY_SHAPE = frozenset(
    {"Sum", "Mean", "Max", "Min", "Prod", "All", "Any", "ArgMax", "ArgMin", "OneHot"}
    | {"Squeeze", "ExpandDims", "Transpose", "Pack", "Unpack"}
    | {"SoftmaxCrossEntropyWithLogits", "SparseSoftmaxCrossEntropyWithLogits"}
)
# These ops keep the samples apart if their first input has a second axis, and no other input
# depends on the batch.
_BY_FIRST_INPUT = frozenset(
    {"Softmax", "LogSoftmax", "MatMul", "BiasAdd", "Conv2D", "DepthwiseConv2dNative"}
    | {"MaxPool", "AvgPool"}
)
# These ops keep the samples apart unless they work along the first axis. Each maps to the position
# of the input that gives its axis.
_AXIS_INPUT = {"ConcatV2": -1, "Split": 0, "SplitV": 2, "Cumsum": 1, "Cumprod": 1, "ReverseV2": 1}
_LINEAR = ("Identity", "Cast", "Neg", "Reshape", "Squeeze", "Sum", "Mean")
_ADDITIVE = ("Add", "AddV2", "AddN", "Sub", "Pack")
_QUOTIENTS = ("RealDiv", "DivNoNan")
# Stands in for an unknown or empty dimension. A size of 1 would broadcast or be squeezed.
_STAND_IN_SIZE = 7


class Kind(enum.Enum):
    """How a tensor in the loss depends on the batch."""

    FIXED = enum.auto()  # It does not depend on the batch.
    SIZE = enum.auto()  # A scalar: the batch's size, times a fixed number.
    SHAPE = enum.auto()  # A vector: a SIZE, followed by fixed numbers.
    ROWS = enum.auto()  # Equally many rows for each sample, which depend on no other sample.
    SUM = enum.auto()  # A sum over the samples.
    MEAN = enum.auto()  # A mean over the samples.
    OTHER = enum.auto()  # It depends on the batch in another way, or in an unknown one.


def kind_of(loss: Callable[..., tf.Tensor], *arguments: Any) -> Kind:
    """Returns the kind of the result of `loss`, traced with only the batch size unknown."""

    def spec(tensor: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec(
            [None, *(size or _STAND_IN_SIZE for size in tensor.shape[1:])], tensor.dtype
        )

    try:
        specs = tf.nest.map_structure(spec, arguments)
        graph = tf.function(lambda *inputs: loss(*inputs)).get_concrete_function(*specs).graph
    except Exception:  # The loss may need eager tensors, or tensors of the training step.
        return Kind.OTHER
    batch = {tensor.op for tensor in graph.inputs[: len(tf.nest.flatten(specs))]}
    result = graph.outputs[0].op

    def kind(op: tf.Operation, input_kinds: list[Kind]) -> Kind:
        return Kind.ROWS if op in batch else _kind(op, input_kinds)

    return propagate([result], kind, control=False)[result]


def _kind(op: tf.Operation, input_kinds: list[Kind]) -> Kind:
    kinds = set(input_kinds) - {Kind.FIXED}
    if all(map(_begins_with_the_batch, op.outputs)):
        return Kind.ROWS if _keeps_samples_apart(op, input_kinds) else Kind.OTHER
    if not all(output.shape.is_fully_defined() for output in op.outputs):
        return Kind.OTHER
    if not kinds:
        return Kind.FIXED
    if kinds <= {Kind.SIZE, Kind.SHAPE}:
        return _of_sizes(op, input_kinds)
    if not _only_first_is(Kind.ROWS, input_kinds):
        return _of_totals(op, input_kinds)
    if op.type == "Mean" and op.outputs[0].dtype.is_floating:
        return Kind.MEAN
    return {"Sum": Kind.SUM, "Shape": Kind.SHAPE, "Size": Kind.SIZE}.get(op.type, Kind.OTHER)


def _begins_with_the_batch(tensor: tf.Tensor) -> bool:
    shape = tensor.shape
    return bool(shape.rank) and shape[0] is None and shape[1:].is_fully_defined()


def _only_first_is(kind: Kind, input_kinds: list[Kind]) -> bool:
    return input_kinds[:1] == [kind] and set(input_kinds[1:]) <= {Kind.FIXED}


def _keeps_samples_apart(op: tf.Operation, input_kinds: list[Kind]) -> bool:
    """Whether `op`, whose results begin with an axis of unknown length, mixes no samples."""
    if op.type == "Fill":
        return input_kinds == [Kind.SHAPE, Kind.FIXED]
    if op.type == "Reshape" and input_kinds == [Kind.ROWS, Kind.SHAPE]:
        return True
    if set(input_kinds) - {Kind.FIXED} != {Kind.ROWS}:
        return False
    ranks = {
        t.shape.rank for t, kind in zip(op.inputs, input_kinds, strict=True) if kind is Kind.ROWS
    }
    if op.type in ELEMENTWISE:  # Broadcasting would move a lower-rank input's batch axis.
        return ranks == {op.outputs[0].shape.rank}
    if op.type in _BY_FIRST_INPUT:
        return _only_first_is(Kind.ROWS, input_kinds) and min(ranks) > 1
    if op.type in _AXIS_INPUT:
        axes = tf.get_static_value(op.inputs[_AXIS_INPUT[op.type]])
        is_padded = op.type == "ConcatV2" and Kind.FIXED in input_kinds[:-1]
        return axes is not None and bool(np.all(axes % min(ranks))) and not is_padded
    if op.type == "GatherV2":
        axis = tf.get_static_value(op.inputs[2])
        is_within_rows = axis is not None and axis % op.inputs[0].shape.rank > 0
        is_paired = input_kinds[1] is Kind.FIXED or op.get_attr("batch_dims") > 0
        return input_kinds[0] is Kind.FIXED or (is_within_rows and is_paired)
    if op.type == "Reshape":
        before, after = (math.prod(tensor.shape[1:]) for tensor in (op.inputs[0], op.outputs[0]))
        return _only_first_is(Kind.ROWS, input_kinds) and after > 0 and before % after == 0
    if op.type == "StridedSlice":
        return _only_first_is(Kind.ROWS, input_kinds) and _takes_all_rows(op)
    return op.type in _BY_SHAPE


def _takes_all_rows(op: tf.Operation) -> bool:
    """Whether a `StridedSlice` keeps the whole first axis, in order."""
    strides = tf.get_static_value(op.inputs[3])
    if strides is None:
        return False
    if op.get_attr("ellipsis_mask") & 1:
        sliced = len(strides) - 1 - op.get_attr("new_axis_mask").bit_count()
        return sliced < op.inputs[0].shape.rank
    return bool(op.get_attr("begin_mask") & op.get_attr("end_mask") & 1) and strides[0] == 1


def _of_sizes(op: tf.Operation, input_kinds: list[Kind]) -> Kind:
    """Returns the kind of an op that depends on the batch only through its size."""
    if op.type == "Identity" or (op.type == "Cast" and op.inputs[0].dtype.is_integer):
        return Kind.OTHER if op.outputs[0].dtype.is_bool else input_kinds[0]
    is_scalar = op.outputs[0].shape.rank == 0
    if op.type == "Mul" and set(input_kinds) == {Kind.SIZE, Kind.FIXED} and is_scalar:
        return Kind.SIZE
    if op.type == "Pack" and _only_first_is(Kind.SIZE, input_kinds):
        return Kind.SHAPE
    if not _only_first_is(Kind.SHAPE, input_kinds):
        return Kind.OTHER
    if op.type == "ConcatV2":
        return Kind.SHAPE
    if op.type == "Prod" and is_scalar:
        return Kind.SIZE
    return _part_of_a_shape(op) if op.type == "StridedSlice" else Kind.OTHER


def _part_of_a_shape(op: tf.Operation) -> Kind:
    """Returns the kind of a slice of a shape, which depends on whether it has the batch size."""
    begin, _, strides = map(tf.get_static_value, op.inputs[1:])
    is_plain = not (op.get_attr("ellipsis_mask") or op.get_attr("new_axis_mask"))
    if begin is None or strides is None or strides.tolist() != [1] or not is_plain:
        return Kind.OTHER
    has_first = op.get_attr("begin_mask") or begin[0] == 0 or begin[0] <= -op.inputs[0].shape[0]
    if not has_first or op.outputs[0].shape == [0]:
        return Kind.FIXED
    return Kind.SHAPE if op.outputs[0].shape.rank else Kind.SIZE


def _of_totals(op: tf.Operation, input_kinds: list[Kind]) -> Kind:
    """Returns the kind of an op on sums or means over the batch."""
    if op.type in _QUOTIENTS and input_kinds == [Kind.SUM, Kind.SIZE]:
        return Kind.MEAN
    kinds = set(input_kinds) - {Kind.FIXED}
    if kinds not in ({Kind.SUM}, {Kind.MEAN}) or not op.outputs[0].dtype.is_floating:
        return Kind.OTHER
    (kind,) = kinds
    if op.type in _ADDITIVE:  # A fixed term added to a sum would count once for each replica.
        is_linear = kind is Kind.MEAN or Kind.FIXED not in input_kinds
    elif op.type == "Mul":
        is_linear = Kind.FIXED in input_kinds
    else:
        is_linear = op.type in (*_LINEAR, *_QUOTIENTS) and _only_first_is(kind, input_kinds)
    return kind if is_linear else Kind.OTHER
