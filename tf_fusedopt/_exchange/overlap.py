"""Makes the backward pass hand over each bucket before it goes on.

TensorFlow is free to leave the weights' gradients until the end of the backward pass, as nothing
there waits for them, and it often does. Control edges take that freedom away. They wait only for
local work and never for a collective, so a slow rank or link does not hold up the backward pass.
"""

from __future__ import annotations

import bisect
from collections.abc import Iterable, Sequence

import tensorflow as tf

from tf_fusedopt import _compat

_BACKWARD_SCOPES = frozenset({"gradient_tape", "gradients"})


def send_early(buckets: Sequence[tf.Tensor]) -> None:
    """`buckets` are one replica's inputs to its collectives. It changes no value."""
    graph = tf.compat.v1.get_default_graph()
    packs = [each.op for each in buckets if tf.is_symbolic_tensor(each) and each.graph is graph]
    if len(packs) < 2:
        return
    operations = _ancestors(packs)
    ready = _times_ready(operations)
    packs.sort(key=ready.__getitem__)
    times = [ready[pack] for pack in packs]
    # How many of the packs each op waits for already, through its inputs.
    awaited: dict[tf.Operation, int] = {}
    for operation in operations:
        count = max((awaited[each] for each in _inputs_of(operation)), default=0)
        if _is_backward(operation) and _computes(operation):
            due = bisect.bisect_left(times, _compat.creation_order(operation))
            for pack in packs[count:due]:
                if _may_share_a_device(operation, pack):
                    _compat.add_control_input(operation, pack)
            count = max(count, due)
        awaited[operation] = count


def follows_a_backward_pass(gradients: Iterable[tf.Tensor]) -> bool:
    """Whether the graph that is being traced computes some of them."""
    graph = tf.compat.v1.get_default_graph()
    own = [each.op for each in gradients if tf.is_symbolic_tensor(each) and each.graph is graph]
    return any(map(_is_backward, _ancestors(own)))


def passes_in(graph: tf.Graph) -> list[tf.Operation]:
    """The ops of the backward passes, and all that these need."""
    return _ancestors(list(filter(_is_backward, graph.get_operations())))


def _times_ready(operations: Sequence[tf.Operation]) -> dict[tf.Operation, int]:
    """For each, the latest step of the backward pass that it needs, in the order of creation.

    An edge runs only to an op that was created after that, so there can be no cycle. Stateful ops
    count too, as a `tf.function` will make them wait for earlier ones.
    """
    ready: dict[tf.Operation, int] = {}
    for operation in operations:
        counts = _is_backward(operation) or _compat.keeps_program_order(operation)
        own = _compat.creation_order(operation) if counts else 0
        ready[operation] = max([own, *(ready[each] for each in _inputs_of(operation))])
    return ready


def _ancestors(last: Sequence[tf.Operation]) -> list[tf.Operation]:
    """With `last` themselves, each after its inputs."""
    done: dict[tf.Operation, None] = {}
    pending = [(each, False) for each in last]
    seen = set()
    while pending:
        operation, is_complete = pending.pop()
        if is_complete:
            done[operation] = None
        elif operation not in seen:
            seen.add(operation)
            pending += [(operation, True), *((each, False) for each in _inputs_of(operation))]
    return list(done)


def _inputs_of(operation: tf.Operation) -> list[tf.Operation]:
    return [*(tensor.op for tensor in operation.inputs), *operation.control_inputs]


def _is_backward(operation: tf.Operation) -> bool:
    return not _BACKWARD_SCOPES.isdisjoint(operation.name.split("/")[:-1])


def _may_share_a_device(operation: tf.Operation, pack: tf.Operation) -> bool:
    """An edge between two devices is a message, for which one of them would wait."""
    own, packs = map(tf.DeviceSpec.from_string, (operation.device, pack.device))
    return own.make_merged_spec(packs) == packs.make_merged_spec(own)


def _computes(operation: tf.Operation) -> bool:
    """Not a constant, which should still fold, nor a shape, which lies on the host."""
    return all(
        any(tensor.dtype.is_floating for tensor in side)
        for side in (operation.inputs, operation.outputs)
    )
