"""Tells whether a traced step can be cut into a compiled part and the updates that follow it."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._exchange import overlap
from tf_fusedopt._step.regularizers import may_write
from tf_fusedopt.horovod._collectives import is_own


def uncompilable_ops(graph: tf.Graph) -> list[str]:
    """The types of those for which XLA has no kernel, also in the functions that `graph` calls."""
    definition = graph.as_graph_def()
    functions = definition.library.function
    nodes = itertools.chain(definition.node, *(each.node_def for each in functions))
    types = {node.op for node in nodes} - {each.signature.name for each in functions}
    return [each for each in sorted(types) if not _compat.xla_compiles(each)]


@tf.autograph.experimental.do_not_convert
def cluster_passes(graph: tf.Graph) -> None:
    """Variables and their updates stay outside: a cluster would copy what it writes."""
    for operation in overlap.passes_in(graph):
        has_handle = any(each.dtype == tf.resource for each in operation.inputs)
        stays_outside = has_handle or operation.type == "Placeholder"
        if _compat.xla_compiles(operation.type) and not (stays_outside or is_own(operation)):
            _compat.ask_for_cluster(operation)


def shared_variable(
    compiled: Any, updates: Any, starts: Sequence[int], spans: Sequence[slice]
) -> str | None:
    """The name of one that would be seen with another value, once the updates run last.

    Args:
        compiled, updates: The two concrete functions.
        starts: For each update, the position of the first compiled op that follows it.
        spans: For each update, its ops.
    """
    operations, live = compiled.graph.get_operations(), _live(compiled.graph)
    for start, span in zip(starts, spans, strict=True):
        later = _uses(compiled.graph, (each for each in operations[start:] if each in live))
        own = _uses(updates.graph, updates.graph.get_operations()[span])
        for handle, writes in later.items():
            if handle in own and (writes or own[handle]):
                known = (each for each in compiled.variables if id(each.handle) == handle)
                return next((each.name.partition(":")[0] for each in known), "a variable")
    return None


def _live(graph: tf.Graph) -> set[tf.Operation]:
    """Without reads that lead nowhere, such as of the count that `apply_gradients` returns."""
    pending = [each.op for each in graph.outputs]
    pending += [
        each
        for each in graph.get_operations()
        if any(tensor.dtype == tf.resource and may_write(each, tensor) for tensor in each.inputs)
    ]
    live = set(pending)
    while pending:
        new = {tensor.op for tensor in pending.pop().inputs} - live
        live |= new
        pending += new
    return live


def _uses(graph: tf.Graph, operations: Iterable[tf.Operation]) -> dict[int, bool]:
    """Whether `operations` may write each variable that they use, by the `id` of its handle."""
    captured = {id(inner): _outermost(outer) for outer, inner in graph.captures}
    uses: dict[int, bool] = {}
    for operation in operations:
        for tensor in operation.inputs:
            if tensor.dtype == tf.resource:
                for origin in _origins(tensor):
                    handle = id(captured.get(id(origin), origin))
                    uses[handle] = uses.get(handle, False) or may_write(operation, tensor)
    return uses


def _origins(handle: tf.Tensor) -> Iterator[tf.Tensor]:
    """A handle may have passed through an op, such as a loop."""
    sources = [each for each in handle.op.inputs if each.dtype == tf.resource]
    if not sources:
        yield handle
    for each in sources:
        yield from _origins(each)


def _outermost(handle: tf.Tensor) -> tf.Tensor:
    while tf.is_symbolic_tensor(handle):
        outer = [each for each, inner in handle.graph.captures if inner is handle]
        if not outer:
            break
        (handle,) = outer
    return handle
