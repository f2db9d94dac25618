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
from tf_fusedopt._graph.index import ancestors, folded, is_backward, made_here


def send_early(buckets: Sequence[tf.Tensor]) -> None:
    """Adds the control edges for `buckets`, one replica's inputs to its collectives."""
    if len(packs := made_here(buckets)) < 2:
        return
    ready = folded(packs, _time_ready)
    packs.sort(key=ready.__getitem__)
    times = [ready[pack] for pack in packs]
    edges: list[tuple[tf.Operation, tf.Operation]] = []

    def awaited(op: tf.Operation, by_inputs: list[int]) -> int:
        """How many of the packed buckets `op` waits for."""
        count = due = max(by_inputs, default=0)
        if is_backward(op) and _computes(op):
            due = bisect.bisect_left(times, tf_internals.creation_order(op))
            edges.extend((op, pack) for pack in packs[count:due] if _may_share_a_device(op, pack))
        return max(count, due)

    folded(packs, awaited)
    for edge in edges:
        tf_internals.add_control_input(*edge)


def follows_a_backward_pass(gradients: Iterable[tf.Tensor]) -> bool:
    """Whether a backward pass in the graph that is being traced computes any of `gradients`."""
    return any(map(is_backward, ancestors(made_here(gradients))))


def _time_ready(op: tf.Operation, of_inputs: list[int]) -> int:
    """The latest op of the backward pass that `op` needs, in the order of creation.

    An edge runs only to an op that was created after that, so there can be no cycle. Stateful ops
    count too, as a `tf.function` will make them wait for earlier ones.
    """
    counts = is_backward(op) or tf_internals.keeps_program_order(op)
    return max([tf_internals.creation_order(op) if counts else 0, *of_inputs])


def _may_share_a_device(operation: tf.Operation, pack: tf.Operation) -> bool:
    """Whether both may run on one device. An edge between two would make one of them wait."""
    op_device, packs = map(tf.DeviceSpec.from_string, (operation.device, pack.device))
    return op_device.make_merged_spec(packs) == packs.make_merged_spec(op_device)


def _computes(operation: tf.Operation) -> bool:
    """False for a constant, which should still fold, and for a shape, which is on the host."""
    return all(
        any(tensor.dtype.is_floating for tensor in side)
        for side in (operation.inputs, operation.outputs)
    )
