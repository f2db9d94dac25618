"""Tells whether a loss function that gives a scalar is a plain sum or mean over the samples."""

from __future__ import annotations

import enum
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fusedopt._graph.index import folded

_LINEAR = ("Identity", "Cast", "Neg", "Add", "AddV2", "AddN", "Sub", "Pack", "Reshape", "Squeeze")
_QUOTIENTS = ("RealDiv", "Div", "DivNoNan")
_ALONG_AN_AXIS = (
    "Cumsum",
    "Cumprod",
    "CumulativeLogsumexp",
    "Roll",
    "ReverseV2",
    "TopKV2",
    "Where",
)


class Kind(enum.Enum):
    FIXED = enum.auto()  # It does not depend on the batch.
    SIZE = enum.auto()  # It depends on the batch's size alone.
    ROWS = enum.auto()  # A value for each sample.
    SUM = enum.auto()
    MEAN = enum.auto()
    OTHER = enum.auto()  # Or unknown.


def kind_of(loss: Callable[..., tf.Tensor], *arguments: Any) -> Kind:
    """It is traced once more, with the batch's size as the only unknown one."""

    def spec(tensor: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, *(size or 7 for size in tensor.shape[1:])], tensor.dtype)

    try:
        specs = tf.nest.map_structure(spec, arguments)
        graph = tf.function(lambda *each: loss(*each)).get_concrete_function(*specs).graph
    except Exception:  # It needs eager tensors, or those of its step.
        return Kind.OTHER
    result = graph.outputs[0].op
    return folded([result], _kind, control=False)[result]


def _kind(op: tf.Operation, given: list[Kind]) -> Kind:
    kinds, shape = set(given) - {Kind.FIXED}, op.outputs[0].shape
    unknown = 2 if shape.rank is None else shape.as_list().count(None)
    if Kind.OTHER in kinds or unknown > 1 or (kinds and op.type in _ALONG_AN_AXIS):
        return Kind.OTHER
    if unknown:
        is_scaled = any(
            k is Kind.SIZE and t.dtype.is_floating for k, t in zip(given, op.inputs, strict=True)
        )
        return Kind.ROWS if kinds <= {Kind.ROWS, Kind.SIZE} and not is_scaled else Kind.OTHER
    if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape" and not shape.rank:
        return given[0] if tf.get_static_value(op.inputs[1]) == [0] else Kind.FIXED
    if kinds <= {Kind.SIZE}:
        return Kind.SIZE if kinds else Kind.FIXED
    if kinds == {Kind.ROWS}:
        reductions = {"Mean": Kind.MEAN, "Sum": Kind.SUM, "Shape": Kind.SIZE, "Size": Kind.SIZE}
        return reductions.get(op.type, Kind.OTHER)
    if op.type in _QUOTIENTS and given == [Kind.SUM, Kind.SIZE]:
        return Kind.MEAN
    is_scaled = Kind.FIXED in given[op.type in _QUOTIENTS :] and op.type in ("Mul", *_QUOTIENTS)
    # Each replica would add a fixed term to its sum.
    is_shifted = kinds == {Kind.SUM} and Kind.FIXED in given and op.type != "Reshape"
    is_linear = is_scaled or op.type in ("Sum", "Mean") or (op.type in _LINEAR and not is_shifted)
    return kinds.pop() if is_linear and len(kinds) == 1 else Kind.OTHER
