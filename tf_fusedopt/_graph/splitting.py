"""Tells whether a traced training step can be cut into an XLA part and the updates after it.

XLA cannot compile collectives, so the updates that need them must run outside it.
"""

from __future__ import annotations

from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._graph.index import Index, ancestors, value_ancestors

# The name scope of each Horovod collective. If we fail to notice that XLA will compile a step,
# XLA's error names the op that it cannot compile, and so shows the user this hint.
COLLECTIVE_SCOPE = "horovod_needs_jit_compile_False"


def is_collective(op_type: str) -> bool:
    return op_type.startswith(("Horovod", "Collective", "Nccl"))


def uncompilable_ops(index: Index) -> list[str]:
    """The types of the collectives, and of the ops for which XLA has no kernel."""
    return [op_type for op_type in sorted(index.types()) if not _compiles(op_type)]


def takes_or_gives_strings(graph: tf.Graph) -> bool:
    """Whether an input or output is a string, which XLA refuses even in an op that it knows."""
    return any(tensor.dtype == tf.string for tensor in (*graph.inputs, *graph.outputs))


def has_an_unbounded_list(index: Index) -> bool:
    """Whether a loop keeps values for the backward pass in a list of unknown size.

    XLA must know that size.
    """
    for body in index.bodies.values():
        bounds = {node.input[1].partition(":")[0] for node in body if node.op == "EmptyTensorList"}
        constants = (node for node in body if node.name in bounds and node.op == "Const")
        if any(tf.make_ndarray(constant.attr["value"].tensor) < 0 for constant in constants):
            return True
    return False


def _compiles(op_type: str) -> bool:
    return tf_internals.xla_compiles(op_type) and not is_collective(op_type)


def variable_on_another_device(compiled: Any) -> str | None:
    """The name of a variable that XLA cannot reach, if the caller has chosen a device."""
    here = tf.DeviceSpec.from_string(tf.no_op().device)
    if here.device_type is None:
        return None
    for variable in filter(Index(compiled.graph).uses_of, compiled.variables):
        there = tf.DeviceSpec.from_string(variable.device)
        if (there.device_type, there.device_index) != (here.device_type, here.device_index or 0):
            return _name_of(variable)
    return None


def can_run_ahead(
    graph: tf.Graph, tensors: Sequence[tf.Tensor], unknown: Sequence[tf.Tensor]
) -> bool:
    """Whether `tensors` can be computed before `graph` runs.

    They may depend only on shapes, and on the graph's inputs other than `unknown`.
    """
    if not tensors:
        return True
    index, last = Index(graph), [tensor.op for tensor in tensors]
    writes = {use.operation for uses in index.uses.values() for use in uses if use.may_write}
    unknown_ids = set(map(id, unknown))
    known = {inner.op for outer, inner in index.captured if id(outer) not in unknown_ids}
    for op in ancestors(last, control=False):
        if op in writes or (op.type == "Placeholder" and op not in known):
            return False
    return not any(op.op_def.is_stateful for op in value_ancestors(last))


def run_ahead(graph: tf.Graph, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
    """Computes `tensors` in the caller's graph, which holds all inputs of `graph`.

    A mask may take its shape from the model's outputs. XLA knows that without computing those.
    """
    if not tensors:
        return []

    def copy() -> list[tf.Tensor]:
        copies = {id(inner): outer for outer, inner in Index(graph).captured}
        tf_internals.share_functions(graph)
        for op in ancestors((tensor.op for tensor in tensors), control=False):
            if op.type != "Placeholder":
                outputs = tf_internals.copy_op(
                    op, [copies[id(tensor)] for tensor in op.inputs]
                ).outputs
                copies.update(zip(map(id, op.outputs), outputs, strict=True))
        return [copies[id(tensor)] for tensor in tensors]

    return tf.function(copy, jit_compile=True, autograph=False)()


def cluster_passes() -> None:
    """Marks the forward and backward ops for XLA's auto-clustering.

    Ops on variables stay unmarked, as a cluster would copy the variables.
    """
    for op in Index().passes():
        has_handle = any(tensor.dtype == tf.resource for tensor in op.inputs)
        stays_outside = has_handle or op.type == "Placeholder" or COLLECTIVE_SCOPE in op.name
        if _compiles(op.type) and not stays_outside:
            tf_internals.ask_for_cluster(op)


def conflicting_variable(
    compiled: Any, updates: Any, starts: Sequence[int], op_ranges: Sequence[slice]
) -> str | None:
    """The name of a variable that would be read with another value if the updates ran last.

    Args:
        compiled: The concrete function of the step without its updates, which XLA compiles.
        updates: The concrete function of the updates.
        starts: For each update, the position of the first compiled op that follows it.
        op_ranges: For each update, the range of its ops in `updates`.
    """
    compiled_index, updates_index = Index(compiled.graph), Index(updates.graph)
    # Unused reads do not count, such as that of the step count which `apply_gradients` returns.
    live = compiled_index.live()
    for start, op_range in zip(starts, op_ranges, strict=True):
        update_writes = _may_write(updates_index, set(updates_index.operations[op_range]))
        later_ops = live.intersection(compiled_index.operations[start:])
        for key, writes in _may_write(compiled_index, later_ops).items():
            if key in update_writes and (writes or update_writes[key]):
                matches = (
                    variable for variable in compiled.variables if id(variable.handle) == key
                )
                return next(map(_name_of, matches), "<unnamed>")
    return None


def _name_of(variable: tf.Variable) -> str:
    return variable.name.partition(":")[0]


def _may_write(index: Index, operations: Collection[tf.Operation]) -> dict[int, bool]:
    """For each variable that `operations` use, whether they may write it."""
    found = {
        key: [use.may_write for use in uses if use.operation in operations]
        for key, uses in index.uses.items()
    }
    return {key: any(writes) for key, writes in found.items() if writes}
