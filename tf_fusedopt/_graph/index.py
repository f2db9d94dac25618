"""Indexes a traced graph, to tell which ops read or write a variable, and in what order.

A "handle" is the resource tensor through which an op reaches a variable.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tf_fusedopt._compat import (
    tf_internals,
)

Value = TypeVar("Value")

_READS = frozenset(
    {"ReadVariableOp", "ResourceGather", "ResourceGatherNd", "VariableShape", "VarIsInitializedOp"}
    | {"Identity"}
)
# These ops return the variable's own memory, or XLA computes their result where it is used.
_VIEWS = frozenset(
    {"ReadVariableOp", "Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims"}
    | {"Cast", "Transpose"}
)
_LOOPS = ("While", "StatelessWhile")  # A handle's output position equals its input position.
# These ops use only the shape of their input.
SHAPE_ONLY = frozenset({"Shape", "ShapeN", "Size", "Rank", "ZerosLike", "OnesLike"})
# Name prefixes of the stateful ops that are known to reach variables only through a handle.
_CONTAINED = (
    *("Assert", "Print", "CheckNumerics", "Timestamp", "CudnnRNN", "Random", "TruncatedNormal"),
    *("Multinomial", "Horovod", "Collective", "Nccl", "FusedOpt"),
)
_BACKWARD_SCOPES = frozenset({"gradient_tape", "gradients"})


class Use(NamedTuple):
    """One op that takes a variable's handle."""

    operation: tf.Operation
    may_write: bool
    # Whether the op outputs an alias of the handle. TensorFlow does not order an alias's uses.
    renames: bool


class Index:
    """An index of a graph's ops so far. A variable's key is the `id` of its handle."""

    def __init__(self, graph: tf.Graph | None = None) -> None:
        self.graph = graph or tf.compat.v1.get_default_graph()
        self.operations: list[tf.Operation] = self.graph.get_operations()

    @property
    def captured(self) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Each tensor that the graph takes from outside, with its placeholder."""
        return list(self.graph.captures)

    @functools.cached_property
    def uses(self) -> Mapping[int, list[Use]]:
        """Each variable's uses, by its key. A handle that an op outputs is followed too."""
        keys_by_handle = {id(inner): {_key_of(outer)} for outer, inner in self.graph.captures}
        uses: dict[int, list[Use]] = {}
        for op in self.operations:
            keys_by_input = {
                position: keys_by_handle.get(id(tensor), {id(tensor)})
                for position, tensor in enumerate(op.inputs)
                if tensor.dtype == tf.resource
            }
            if not keys_by_input:
                continue
            handles = [output for output in op.outputs if output.dtype == tf.resource]
            is_loop, all_keys = op.type in _LOOPS, set().union(*keys_by_input.values())
            keys_by_handle |= {
                id(handle): keys_by_input[handle.value_index] if is_loop else all_keys
                for handle in handles
            }
            renames = not is_loop and any(handle.consumers() for handle in handles)
            read_only = keys_by_input if op.type in _READS else tf_internals.read_only_inputs(op)
            for position, variable_keys in keys_by_input.items():
                for key in variable_keys:
                    uses.setdefault(key, []).append(Use(op, position not in read_only, renames))
        return uses

    def uses_of(self, variable: tf.Variable) -> Sequence[Use]:
        return self.uses.get(_key_of(variable.handle), ())

    def readers_of(self, variable: tf.Variable) -> Iterator[tf.Operation]:
        """The ops that compute with the variable, looking through those that only view it."""
        pending = [use.operation for use in self.uses_of(variable)]
        while pending:
            if (op := pending.pop()).type in _VIEWS:
                pending += (reader for output in op.outputs for reader in output.consumers())
            else:
                yield op

    @functools.cached_property
    def opaque(self) -> list[tf.Operation]:
        """The ops that might use any variable without taking its handle, such as `py_function`."""
        stateful = self.stateful()
        found = [op for op in stateful if not _is_contained(op.op_def)]
        if calls := [op for op in stateful if _calls_a_function(op.op_def)]:
            inner = {node.op for name, body in self.bodies.items() if name for node in body}
            definitions = map(self.graph.op_def_for_type, inner - set(self.bodies))
            if not all(map(_is_contained, definitions)):
                found += calls
        return found

    def hides_uses(self) -> bool:
        """Whether some ops may use a variable without showing in `uses`, or in no known order."""
        renames = any(use.renames for uses in self.uses.values() for use in uses)
        return renames or bool(self.opaque)

    def stateful(self) -> list[tf.Operation]:
        return [op for op in self.operations if op.op_def.is_stateful]

    def live(self) -> set[tf.Operation]:
        """The ops that an output of the graph, or a write to a variable, needs."""
        writes = (use.operation for uses in self.uses.values() for use in uses if use.may_write)
        return set(
            ancestors([*(output.op for output in self.graph.outputs), *writes], control=False)
        )

    def passes(self) -> list[tf.Operation]:
        """The ops of the backward passes, and the forward ops that they need."""
        return ancestors(filter(is_backward, self.operations))

    def types(self) -> set[str]:
        """The types of the graph's ops, and of those in the functions that it calls."""
        return {node.op for body in self.bodies.values() for node in body} - set(self.bodies)

    @functools.cached_property
    def bodies(self) -> Mapping[str, Sequence[tf.compat.v1.NodeDef]]:
        """The ops of each function that the graph calls, by name. Its own ops are under `""`."""
        definition = self.graph.as_graph_def()
        called = {
            function.signature.name: function.node_def for function in definition.library.function
        }
        return {"": definition.node, **called}

    def first_after(self, targets: Sequence[tf.Operation]) -> dict[tf.Operation, int]:
        """Maps each op to the position in `targets` of the first one that needs its values.

        A target needs itself. An op that no target needs is left out.
        """
        first = {op: position for position, op in reversed(list(enumerate(targets)))}
        for op in reversed(self.operations):
            # XLA knows a shape without its input.
            if op in first and op.type not in ("Shape", "ShapeN", "Size", "Rank"):
                for source in inputs_of(op, control=False):
                    first[source] = min(first.get(source, first[op]), first[op])
        return first


def ancestors(last: Iterable[tf.Operation], control: bool = True) -> list[tf.Operation]:
    """`last` and all ops that they depend on, in topological order.

    Here and below, `control` says whether control dependencies count too.
    """
    done: dict[tf.Operation, None] = {}
    pending, seen = [(root, False) for root in last], set()
    while pending:
        op, inputs_are_done = pending.pop()
        if inputs_are_done:
            done[op] = None
        elif op not in seen:
            seen.add(op)
            pending += [(op, True), *((source, False) for source in inputs_of(op, control))]
    return list(done)


def value_ancestors(last: Iterable[tf.Operation]) -> set[tf.Operation]:
    """`last` and the ops whose values they need. An op needed only for a shape is left out."""
    pending, found = list(last), set()
    while pending:
        if (op := pending.pop()) not in found:
            found.add(op)
            pending += () if op.type in SHAPE_ONLY else inputs_of(op, control=False)
    return found


def propagate(
    last: Iterable[tf.Operation],
    value_of: Callable[[tf.Operation, list[Value]], Value],
    control: bool = True,
) -> dict[tf.Operation, Value]:
    """Computes `value_of(op, its inputs' values)` for `last` and their ancestors, inputs first."""
    values: dict[tf.Operation, Value] = {}
    for op in ancestors(last, control):
        values[op] = value_of(op, [values[source] for source in inputs_of(op, control)])
    return values


def inputs_of(op: tf.Operation, control: bool = True) -> list[tf.Operation]:
    return [*(tensor.op for tensor in op.inputs), *(op.control_inputs if control else ())]


def ops_in_current_graph(tensors: Iterable[tf.Tensor | None]) -> list[tf.Operation]:
    """The ops that produce these tensors, skipping tensors outside the graph being traced."""
    graph = tf.compat.v1.get_default_graph()
    return [t.op for t in tensors if tf.is_symbolic_tensor(t) and t.graph is graph]  # type: ignore[union-attr]


def is_backward(op: tf.Operation) -> bool:
    return not _BACKWARD_SCOPES.isdisjoint(op.name.split("/")[:-1])


def _is_contained(definition: Any) -> bool:
    """Whether the op reaches variables only by handles. Functions that it calls are not checked."""
    takes_a_handle = any(argument.type == tf.resource for argument in definition.input_arg)
    is_known = takes_a_handle or definition.name.startswith(_CONTAINED)
    return is_known or _calls_a_function(definition) or not definition.is_stateful


def _calls_a_function(definition: Any) -> bool:
    return any("func" in attribute.type for attribute in definition.attr)


def _key_of(handle: tf.Tensor) -> int:
    """The `id` of the original handle, followed out through the graphs that have captured it."""
    while tf.is_symbolic_tensor(handle):
        captures = getattr(handle.graph, "captures", ())
        if not (outer := [source for source, inner in captures if inner is handle]):
            break
        (handle,) = outer
    return id(handle)
