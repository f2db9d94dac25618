"""Tells whether a traced step can be cut into a compiled part and the updates that follow it."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._graph.index import Index


def uncompilable_ops(graph: tf.Graph) -> list[str]:
    """The types of those for which XLA has no kernel."""
    return [each for each in sorted(Index(graph).types()) if not _compat.xla_compiles(each)]


@tf.autograph.experimental.do_not_convert
def cluster_passes(communicates: Callable[[tf.Operation], bool]) -> None:
    """Variables and their updates stay outside: a cluster would copy what it writes."""
    for op in Index().passes():
        has_handle = any(each.dtype == tf.resource for each in op.inputs)
        stays_outside = has_handle or op.type == "Placeholder" or communicates(op)
        if _compat.xla_compiles(op.type) and not stays_outside:
            _compat.ask_for_cluster(op)


def shared_variable(
    compiled: Any, updates: Any, starts: Sequence[int], spans: Sequence[slice]
) -> str | None:
    """The name of one that would be seen with another value, once the updates run last.

    Args:
        compiled, updates: The two concrete functions.
        starts: For each update, the position of the first compiled op that follows it.
        spans: For each update, its ops.
    """
    first, second = Index(compiled.graph), Index(updates.graph)
    live = first.live()  # Without reads such as of the count that `apply_gradients` returns.
    for start, span in zip(starts, spans, strict=True):
        own = _may_write(second, set(second.operations[span]))
        for key, writes in _may_write(first, live.intersection(first.operations[start:])).items():
            if key in own and (writes or own[key]):
                known = (each for each in compiled.variables if id(each.handle) == key)
                return next((each.name.partition(":")[0] for each in known), "a variable")
    return None


def _may_write(index: Index, operations: Collection[tf.Operation]) -> dict[int, bool]:
    """For each variable that they use."""
    found = {
        key: [use.may_write for use in uses if use.operation in operations]
        for key, uses in index.uses.items()
    }
    return {key: any(writes) for key, writes in found.items() if writes}
