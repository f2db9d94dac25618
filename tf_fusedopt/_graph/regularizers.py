"""Moves a layer regularizer's gradient out of the graph and into the optimizer's kernel.

Keras adds regularizers to the loss, so in a traced step a variable's gradient is

    AddN(Mul(Tile(l2), Mul(Read(w), 2)), Mul(Tile(l1), Sign(Read(w))), rest...)

The kernel gets `rest` and the two scalars (the "penalty"), which already include the loss scale and
any division by the number of replicas. TensorFlow prunes the other ops. The model is not changed,
and nothing is added that was not in the gradient: where the pattern is not found, a step is slower
and never wrong.
"""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_fusedopt._backends.interface import Penalty, after
from tf_fusedopt._backends.widening import unwidened
from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._graph.index import Index

_FUSABLE = (keras.regularizers.L1, keras.regularizers.L2, keras.regularizers.L1L2)


def is_fusable(regularizer: Any) -> bool:
    # Not isinstance: a subclass may compute anything.
    return type(regularizer) in _FUSABLE


def coefficients(regularizer: Any) -> tuple[float, float]:
    """The (l1, l2) of a fusable regularizer, or zeros for None."""
    config = {} if regularizer is None else regularizer.get_config()
    return config.get("l1", 0.0), config.get("l2", 0.0)


class Split(NamedTuple):
    rest: tf.Tensor | None
    penalty: Penalty


class _Term(NamedTuple):
    """A regularizer's addend in a gradient: "l1" or "l2", its factor, and its read of `w`."""

    kind: str
    tiled: tf.Tensor
    read: tf.Operation


class Splitter:
    """Splits the gradients of one call of `apply`, in the graph that is being traced."""

    def __init__(self) -> None:
        self._graph = tf.compat.v1.get_default_graph()
        self._under_xla = tf_internals.is_traced_for_xla(self._graph)

    @functools.cached_property
    def _index(self) -> Index:
        return Index(self._graph)

    def split(self, gradient: tf.Tensor, weight: tf.Variable) -> Split | None:
        """Separates the regularizers' terms from `gradient`. Returns None if it finds none."""
        if not tf.is_symbolic_tensor(gradient) or gradient.graph is not self._graph:
            return None
        handle = tf.convert_to_tensor(weight.handle)
        scalars: dict[str, list[tf.Tensor]] = {"l1": [], "l2": []}
        rest = []
        for addend in gradient.op.inputs if gradient.op.type == "AddN" else [gradient]:
            term = _match(addend, handle)
            if term is None or self._may_be_written_since(term.read, weight):
                rest.append(addend)
            else:
                scalars[term.kind].append(self._scalar_of(term))
        if not any(scalars.values()):
            return None
        return Split(unwidened(_sum(rest)), Penalty(_sum(scalars["l1"]), _sum(scalars["l2"])))

    def _scalar_of(self, term: _Term) -> tf.Tensor:
        scalar = _as_scalar(term.tiled)
        for total in _penalty_values(term.read):
            if self._under_xla:
                # XLA copies a weight unless all its readers precede the update in the data flow.
                scalar = after(total, scalar)
            else:
                _sum_squares_in_one_pass(total)
        return scalar

    def _may_be_written_since(self, read: tf.Operation, weight: tf.Variable) -> bool:
        """Whether the weight may change after `read`, as in sharpness-aware training.

        The kernel would then see another value than the regularizer did.
        """
        uses = self._index.uses_of(weight)
        writers = [*self._index.opaque, *(use.operation for use in uses if use.may_write)]
        last_write = max(map(tf_internals.creation_order, writers), default=-1)
        return last_write > tf_internals.creation_order(read) or any(use.renames for use in uses)


def _penalty_values(read: tf.Operation) -> list[tf.Tensor]:
    """The regularizers' terms in the loss: `Sum(Square(w))` and `Sum(Abs(w))` of this read."""
    elementwise = (op for op in read.outputs[0].consumers() if op.type in ("Square", "Abs"))
    sums = (
        op for source in elementwise for op in source.outputs[0].consumers() if op.type == "Sum"
    )
    return [op.outputs[0] for op in sums if op.outputs[0].shape.rank == 0]


def _sum_squares_in_one_pass(total: tf.Tensor) -> None:
    """Replaces the reported loss's `Sum(Square(w))`, which writes a copy of `w` and rereads it."""
    square = total.op.inputs[0].op
    if square.type == "Square" and total.dtype == tf.float32:
        # The caller's control dependencies may be on the loss, and would then make a cycle.
        with tf.device(square.device or None), tf.control_dependencies(None):
            tf_internals.redirect_consumers(total, 2 * tf.nn.l2_loss(square.inputs[0]))


def _match(addend: tf.Tensor, handle: tf.Tensor) -> _Term | None:
    if addend.op.type != "Mul":
        return None
    spread, factor = addend.op.inputs
    # Group lasso has the same tree, but tiles one value for each group.
    if spread.op.type != "Tile" or spread.op.inputs[0].shape.num_elements() != 1:
        return None
    if factor.op.type == "Sign":
        kind = "l1"
    elif factor.op.type == "Mul" and _is_two(factor.op.inputs[1]):
        kind = "l2"
    else:
        return None
    read = factor.op.inputs[0].op
    if read.type != "ReadVariableOp" or read.inputs[0] is not handle:
        return None
    return _Term(kind, spread.op.inputs[0], read)


def _is_two(tensor: tf.Tensor) -> bool:
    return tensor.op.type == "Const" and tensor.shape == [] and tf.get_static_value(tensor) == 2


def _as_scalar(tensor: tf.Tensor) -> tf.Tensor:
    if tensor.op.type == "Reshape" and tensor.op.inputs[0].shape.rank == 0:
        return tensor.op.inputs[0]
    return tf.reshape(tensor, [])


def _sum(tensors: list[tf.Tensor]) -> tf.Tensor | None:
    if len(tensors) > 1:
        return tf.add_n(tensors)
    return tensors[0] if tensors else None
