"""What an exchange is, and how a step of all this process's replicas runs through one."""

from __future__ import annotations

import contextlib
from collections import Counter
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.lockstep import Lockstep
from tf_fusedopt._ops.interface import Buffers, Gradient, host_of
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._state.table import Row
from tf_fusedopt._step.counts import Count
from tf_fusedopt._step.intake import in_fixed_form
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica, Request

Stages = dict[int, Callable[[], None]]
_MIN_MATRIX_ELEMENTS = 1024


@dataclass(frozen=True)
class Exchange:
    """Takes the replicas' gradients to their updates, at the end of a window."""

    name: ClassVar[str] = ""  # As users know it, if they choose it.
    is_plain: ClassVar[bool] = False  # Whether a world of one has nothing to do for it.
    own_state: ClassVar[bool] = False  # Whether it lets slots or residuals differ by replica.
    own_weights: ClassVar[bool] = False  # Whether it lets the weights differ too.
    reads_step: ClassVar[bool] = False  # Whether the step count decides which collectives run.

    def rows(self, rows: Iterable[Row], variables: Sequence[Any]) -> Iterable[Row]:
        """The optimizer's rows of state as this exchange needs them, and its own."""
        return rows

    def stages(self, communicator: Communicator, replicas: Sequence[Replica]) -> Stages:
        """What to do, by the first update at which it holds. Each updates and finishes the step."""
        raise NotImplementedError

    def synchronize(self, communicator: Communicator, replicas: Sequence[Replica]) -> None:
        """With `own_weights`: makes them alike now."""

    def describe(self, plan: Plan, index: int, buffers: Buffers, replicas: int) -> str:
        """How a variable is sent, for `summary()`."""
        if replicas == 1:
            return "-"
        keeps_rows = plan.settings.window == 1 or plan.variables[index].lazy
        return "rows, gathered" if index in plan.sparse and keeps_rows else "dense, packed"


def is_matrix(weight: tf.Variable) -> bool:
    """Vectors and small variables are few bytes, and suffer most from compression."""
    return weight.shape.rank > 1 and (weight.shape.num_elements() or 0) >= _MIN_MATRIX_ELEMENTS


def require_listed_once(gradients: Iterable[Gradient], buffers: Sequence[Buffers]) -> None:
    for index, times in Counter(gradient.index for gradient in gradients).items():
        if times > 1:
            raise ValueError(
                f"Variable '{buffers[index].name}' is listed twice, so it cannot be compressed "
                "or sharded."
            )


def run_step(
    plan: Plan,
    exchange: Exchange,
    communicator: Communicator,
    states: Sequence[ReplicaState],
    requests: Sequence[Request],
) -> None:
    checks = [check for request in requests for check in request.checks]
    with tf.control_dependencies(checks), _outside_clusters():
        # A window's sum has one form anyway.
        if communicator.size > len(states) and plan.settings.window == 1:
            requests = list(map(_as_any_process_sends_it, states, requests))
        replicas = [Replica(plan, *pair) for pair in zip(states, requests, strict=True)]
        if plan.settings.window > 1:
            present = {gradient.index for request in requests for gradient in request.gradients}
            counts = _counts_of(communicator, states, requests)
            for replica, count in zip(replicas, counts, strict=True):
                replica.accumulate(present, count)
        stages = exchange.stages(communicator, replicas)
        if exchange.own_weights and (lockstep := communicator.lockstep):
            stages = {first: _ending_grace(each, lockstep) for first, each in stages.items()}
        # Alone, the kernels do nothing inside a window. XLA might copy the variables into a branch.
        is_alone = exchange.is_plain and communicator.size == 1
        if len(stages) == 1 and (plan.settings.window == 1 or is_alone):
            stages[0]()
        else:
            _run_present_stage(stages, replicas)


def _ending_grace(stage: Callable[[], None], lockstep: Lockstep) -> Callable[[], None]:
    """The first comparison may come many updates after the first, and be the only one."""

    def run() -> None:
        stage()
        lockstep.end_grace()

    return run


def _counts_of(
    communicator: Communicator, states: Sequence[ReplicaState], requests: Sequence[Request]
) -> Sequence[Count | None]:
    own = [each.count for each in requests if each.count is not None]
    if not own:
        return [None] * len(requests)
    if len(own) < len(requests):
        raise ValueError("Give a `count` on all replicas, or on none.")
    if not communicator.shares_batches:
        return [Count(each.count, each.count) for each in own]
    totals = communicator.sum([[each.count] for each in own])
    counts = []
    for state, each, (total,) in zip(states, own, totals, strict=True):
        with tf.device(state.device):
            counts.append(
                Count(total if each.is_weighed else each.count * communicator.size, total)
            )
    return counts


def _as_any_process_sends_it(state: ReplicaState, request: Request) -> Request:
    """Each process traces its own graph, and one may find a regularizer where another cannot."""
    with tf.device(state.device):
        gradients = [in_fixed_form(each, state.buffers[each.index]) for each in request.gradients]
    return replace(request, gradients=gradients)


def _outside_clusters() -> contextlib.AbstractContextManager[None]:
    """A cluster that XLA forms by itself does not alias its variables, and would copy all state."""
    if tf.executing_eagerly() or _compat.is_traced_for_xla(tf.compat.v1.get_default_graph()):
        return contextlib.nullcontext()
    return tf.xla.experimental.jit_scope(compile_ops=False)


def _run_present_stage(stages: Stages, replicas: Sequence[Replica]) -> None:
    """One branch for all choices, as each branch makes the host wait for a GPU."""

    def only_count() -> None:
        for replica in replicas:
            with tf.device(replica.state.device):
                replica.state["micro_step"].assign_add(1, read_value=False)

    step, firsts = replicas[0].step, sorted(stages)
    with tf.device(replicas[0].state.device):
        begun = step.micro_step // step.settings.window >= tf.constant(firsts, tf.int64)
        branch = tf.reduce_sum(tf.cast(begun, tf.int64))
        if (closes := step.closes_window()) is not None:
            branch *= tf.cast(closes, tf.int64)
        with tf.device(host_of(replicas[0].state.device)):
            branch = tf.cast(branch, tf.int32)
        for replica in replicas:
            replica.step = replace(replica.step, is_closing=True)
        tf.switch_case(branch, [only_count, *map(stages.get, firsts)])
