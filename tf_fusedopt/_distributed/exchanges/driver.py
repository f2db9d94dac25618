"""Takes one step on all replicas of this process: accumulates, and then runs the exchange.

The exchange is the way in which replicas communicate in an update, by default an all-reduce. A
`Request` holds one replica's arguments of `apply`.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tf_fusedopt._backends.interface import host_of
from tf_fusedopt._compat import tf_internals
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.exchanges.base import AllReduce, Exchange, Stages
from tf_fusedopt._distributed.exchanges.collectives import LocalReplicas
from tf_fusedopt._step.intake import in_fixed_form
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica, Request
from tf_fusedopt._step.token_counts import Share


def is_idle(exchange: Exchange, communicator: Communicator) -> bool:
    """Whether the exchange can be skipped: it is a plain all-reduce, with only one replica."""
    return isinstance(exchange, AllReduce) and communicator.size == 1


def run_step(
    plan: Plan, exchange: Exchange, communicator: Communicator, requests: Sequence[Request]
) -> None:
    accumulates = plan.settings.accumulation_steps > 1
    checks = [check for request in requests for check in request.checks]
    with tf.control_dependencies(checks), _outside_clusters():
        # Accumulated gradients already have the same form in every process.
        if communicator.processes > 1 and not accumulates:
            requests = list(map(_with_fixed_form, requests))
        replicas = [Replica(plan, request) for request in requests]
        if accumulates:
            present = {gradient.index for request in requests for gradient in request.gradients}
            for replica, share in zip(replicas, _token_shares(communicator, requests), strict=True):
                replica.accumulate(present, share)
        if is_idle(exchange, communicator):
            _update_alone(replicas[0])
            return
        stages = exchange.stages(LocalReplicas(communicator, replicas))
        if len(stages) == 1 and not accumulates:
            stages[0]()
        else:
            _run_due_stage(stages, replicas)


def _update_alone(replica: Replica) -> None:
    """Updates the only replica. It uses no `tf.cond`, into which XLA might copy the variables.

    The kernels themselves skip the update on a step that only accumulates.
    """
    step, gradients = replica.on_accumulators(replica.step), replica.gradients()
    step = replica.monitor(step, gradients)
    replica.finish(step, gradients, replica.update(step, gradients))


def _token_shares(
    communicator: Communicator, requests: Sequence[Request]
) -> Sequence[Share | None]:
    """Each replica's token count and its batch's, which weigh a micro-batch in an accumulation."""
    counts = [request.token_count for request in requests if request.token_count is not None]
    if not counts:
        return [None] * len(requests)
    if len(counts) < len(requests):
        raise ValueError(
            "Only some replicas passed a token `count` to the optimizer's `apply`. Pass it on all "
            "replicas, or on none."
        )
    if not communicator.splits_global_batch:
        return [Share(count, count) for count, _ in counts]
    totals = communicator.sum([[count] for count, _ in counts])
    shares = []
    for request, (count, is_weighed), (total,) in zip(requests, counts, totals, strict=True):
        with tf.device(request.state.device):
            shares.append(Share(total if is_weighed else count * communicator.size, total))
    return shares


def _with_fixed_form(request: Request) -> Request:
    """Puts the gradients into a form that does not depend on how this process traced them.

    Each process traces its own graph, and one may find a regularizer where another cannot.
    """
    with tf.device(request.state.device):
        gradients = [
            in_fixed_form(gradient, request.parameters[gradient.index])
            for gradient in request.gradients
        ]
    return replace(request, gradients=gradients)


def _outside_clusters() -> contextlib.AbstractContextManager[None]:
    """Turns off XLA's auto-clustering, which would copy all state and not update it in place."""
    if tf.executing_eagerly() or tf_internals.is_under_xla():
        return contextlib.nullcontext()
    return tf.xla.experimental.jit_scope(compile_ops=False)


def _run_due_stage(stages: Stages, replicas: Sequence[Replica]) -> None:
    """Runs the stage (the update function) that is due, or only counts an accumulating step.

    One `switch_case` makes both choices, as each conditional makes the host wait for a GPU.
    """

    def only_count() -> None:
        for replica in replicas:
            with tf.device(replica.device):
                replica.state["micro_step"].assign_add(1, read_value=False)

    step, device, stage_starts = replicas[0].step, replicas[0].device, sorted(stages)
    with tf.device(device):
        updates = step.micro_step // step.settings.accumulation_steps
        branch = tf.reduce_sum(tf.cast(updates >= tf.constant(stage_starts, tf.int64), tf.int64))
        if (is_last := step.is_last_micro_step()) is not None:
            branch *= tf.cast(is_last, tf.int64)
        with tf.device(host_of(device)):
            branch = tf.cast(branch, tf.int32)
        for replica in replicas:
            replica.step = replace(replica.step, is_last=True)
        tf.switch_case(branch, [only_count, *(stages[first] for first in stage_starts)])
