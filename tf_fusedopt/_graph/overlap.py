"""Overlaps communication with the backward pass, which must finish each gradient bucket early.

TensorFlow is free to leave the weights' gradients until the end of the backward pass, as nothing
there waits for them, and it often does. Control edges take that freedom away. They wait only for
local work and never for a collective, so a slow rank or link does not hold up the backward pass.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._graph.index import ancestors, is_backward, ops_in_current_graph, propagate


def send_early(buckets: Sequence[tf.Tensor]) -> None:
    """Makes the backward pass finish each bucket before it runs the ops that were traced later.

    `buckets` are one replica's packed gradients, which are the inputs to its collectives.
    """
    if len(pack_ops := ops_in_current_graph(buckets)) < 2:
        return
    ready = propagate(pack_ops, _time_ready)
    pack_ops.sort(key=ready.__getitem__)
    ready_times = [ready[pack] for pack in pack_ops]
    edges: list[tuple[tf.Operation, tf.Operation]] = []

    def plan_edges(op: tf.Operation, awaited_by_inputs: list[int]) -> int:
        """Notes the edges that `op` lacks, and returns how many buckets it then waits for."""
        already_awaited = due = max(awaited_by_inputs, default=0)
        if is_backward(op) and _computes(op):
            due = bisect.bisect_left(ready_times, tf_internals.creation_order(op))
            edges.extend(
                (op, pack)
                for pack in pack_ops[already_awaited:due]
                if _may_share_a_device(op, pack)
            )
        return max(already_awaited, due)

    propagate(pack_ops, plan_edges)
    for edge in edges:
        tf_internals.add_control_input(*edge)


def follows_a_backward_pass(gradients: Iterable[tf.Tensor]) -> bool:
    """Whether a backward pass in the graph that is being traced computes any of `gradients`."""
    return any(map(is_backward, ancestors(ops_in_current_graph(gradients))))


def _time_ready(op: tf.Operation, input_times: list[int]) -> int:
    """The position, in order of creation, of the latest backward op that `op` needs.

    Only ops that were created later are made to wait for `op`, so there can be no cycle. Stateful
    ops count like backward ops, as a `tf.function` will make them wait for earlier ones.
    """
    is_ordered = is_backward(op) or tf_internals.keeps_program_order(op)
    return max([tf_internals.creation_order(op) if is_ordered else 0, *input_times])


def _may_share_a_device(operation: tf.Operation, pack: tf.Operation) -> bool:
    """Whether both may run on one device. An edge across devices would stall one of them."""
    op_device, pack_device = map(tf.DeviceSpec.from_string, (operation.device, pack.device))
    return op_device.make_merged_spec(pack_device) == pack_device.make_merged_spec(op_device)


def _computes(operation: tf.Operation) -> bool:
    """Whether the op takes and returns floats.

    No other op is made to wait: a constant should still fold, and a shape is on the host.
    """
    return all(
        any(tensor.dtype.is_floating for tensor in side)
        for side in (operation.inputs, operation.outputs)
    )
