"""Tells a sum over the batch from a mean, in a loss function that reduces to a scalar itself."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_fusedopt._graph.index import folded

_SUMS = ("Sum", "L2Loss", "Size", "CountNonzero")
_POWERS = {"Sqrt": 0.5, "Rsqrt": -0.5, "EuclideanNorm": 0.5, "Square": 2, "Reciprocal": -1}
_POWERS |= dict.fromkeys(("Log", "Log1p", "Greater", "Less", "Equal", "NotEqual", "Sign"), 0)


def is_summed(loss: Callable[..., tf.Tensor], *arguments: Any) -> bool:
    """Whether it grows with the batch. It is traced once more, for a batch of unknown size."""

    def spec(tensor: tf.Tensor) -> tf.TensorSpec:
        return tf.TensorSpec([None, *tensor.shape[1:]], tensor.dtype)

    try:
        specs = tf.nest.map_structure(spec, arguments)
        graph = tf.function(lambda *each: loss(*each)).get_concrete_function(*specs).graph
    except Exception:  # It needs a fixed batch, or eager tensors. Keras calls any scalar a mean.
        return False
    result = graph.outputs[0].op
    return folded([result], _exponent, control=False)[result] > 0.5


def _exponent(op: tf.Operation, given: list[float]) -> float:
    """The power of the batch's size with which the op's values grow."""
    if op.type in _SUMS:
        before, after = (each.shape for each in (op.inputs[0], op.outputs[0]))
        return given[0] + (_is_batched(before) and not _is_batched(after))
    if op.type == "Shape":
        return _is_batched(op.inputs[0].shape)
    if op.type == "StridedSlice" and op.inputs[0].op.type == "Shape":
        return given[0] * (tf.get_static_value(op.inputs[1]) == [0]).all()
    if op.type in ("Mul", "MulNoNan"):
        return given[0] + given[1]
    if op.type in ("RealDiv", "Div", "DivNoNan"):
        return given[0] - given[1]
    if op.type in ("Reshape", "BroadcastTo", "Tile", "Mean", "Max", "Min", *_POWERS):
        return given[0] * _POWERS.get(op.type, 1)
    if op.type in ("Fill", "Range"):
        return 0
    return max(given, key=abs, default=0)


def _is_batched(shape: tf.TensorShape) -> bool:
    return shape.rank is None or (shape.rank > 0 and shape[0] is None)
