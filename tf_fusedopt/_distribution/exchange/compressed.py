"""The exchange of Deep Gradient Compression. docs/dgc.md has the mathematics."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.exchange import entries
from tf_fusedopt._distribution.exchange.allreduce import reduce_and_update
from tf_fusedopt._distribution.exchange.packing import byte_size
from tf_fusedopt._distribution.exchange.protocol import Exchange, Stages, require_listed_once
from tf_fusedopt._distribution.exchange.reduction import (
    Reduced,
    Sender,
    reduce_gradients,
    sender_of,
    step_after,
)
from tf_fusedopt._distribution.exchange.rules import heavy_ball
from tf_fusedopt._distribution.lockstep import Check
from tf_fusedopt._ops import nonfinite, portable
from tf_fusedopt._ops.interface import Buffers, Clip, Gradient, Source
from tf_fusedopt._state.layout import flags
from tf_fusedopt._state.table import Merge, Placement, Row
from tf_fusedopt._step import calls
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica


@dataclass(frozen=True)
class Compressed(Exchange):
    """Each stage of the warm-up is a branch, in which all sizes are static."""

    sparsity: Sequence[float]
    begin: int
    steps: int
    min_size: int

    name = "DGCMomentum"
    own_state = reads_step = True

    def rows(self, rows: Iterable[Row], variables: Sequence[Any]) -> Iterator[Row]:
        own = {"placement": Placement.DIVERGING, "merge": Merge.MEAN, "diverged": "compressed"}
        for row in rows:
            yield replace(row, is_held_back=row.slot == "residual", **own) if row.slot else row  # type: ignore[arg-type]
        yield flags("compressed", len(variables))

    def compresses(self, plan: Plan, index: int, buffers: Buffers) -> bool:
        is_dense = index not in plan.sparse and not plan.variables[index].overwritten
        return is_dense and buffers.weight.shape.num_elements() >= max(self.min_size, 1)

    def describe(self, plan: Plan, index: int, buffers: Buffers, replicas: int) -> str:
        if self.compresses(plan, index, buffers):
            return f"compressed, top {100 * (1 - self.sparsity[-1]):.3g}%"
        return super().describe(plan, index, buffers, replicas)

    def stages(self, communicator: Communicator, replicas: Sequence[Replica]) -> Stages:
        # Of the stages that begin together, the last one counts.
        stages: Stages = {0: functools.partial(self._dense_update, communicator, replicas)}
        for number, sparsity in enumerate(self.sparsity):
            first = self.begin - (-number * self.steps // len(self.sparsity))
            stages[first] = functools.partial(self._sparse_update, communicator, replicas, sparsity)
        return stages

    def _dense_update(self, communicator: Communicator, replicas: Sequence[Replica]) -> None:
        senders = [_sender(each, each.drain(each.gradients()), {}) for each in replicas]
        reduce_and_update(communicator, replicas, senders, heavy_ball, at_once=True)

    def _sparse_update(
        self, communicator: Communicator, replicas: Sequence[Replica], sparsity: float
    ) -> None:
        keep = self._keep(replicas, sparsity)
        parts = [_Part(replica, communicator.size, keep) for replica in replicas]
        senders = [part.sender() for part in parts]
        results = reduce_gradients(communicator, senders, replicas[0].plan.overwritten, True)
        words = [part.select(reduced) for part, reduced in zip(parts, results, strict=True)]
        gathered = communicator.gather_words(words) if keep else words
        for part, reduced, received in zip(parts, results, gathered, strict=True):
            part.update(reduced, received)

    def _keep(self, replicas: Sequence[Replica], sparsity: float) -> dict[int, int]:
        """How many entries each compressed variable sends."""
        plan, buffers = replicas[0].plan, replicas[0].state.buffers
        keep: dict[int, int] = {}
        for replica in replicas:
            large = [
                g for g in replica.gradients() if self.compresses(plan, g.index, buffers[g.index])
            ]
            require_listed_once(large, buffers)
            keep |= {g.index: entries.entries_to_keep(buffers[g.index], sparsity) for g in large}
        return dict(sorted(keep.items()))


def _sender(
    replica: Replica, gradients: Sequence[Gradient], keep: Collection[int], **extras: tf.Tensor
) -> Sender:
    """A compressed variable's momentum differs between replicas, so it cannot go back."""
    state, present = replica.state, {gradient.index for gradient in gradients}
    message = (
        "DGC has compressed a variable that it would now average, and the replicas would drift "
        "apart. Keep `min_size` and `rampup_begin_step` as they were, and its gradient dense."
    )
    with tf.device(state.device):
        averaged = [index in present for index in range(len(state.buffers))]
        check = Check(~tf.reduce_any(state["compressed"] & averaged, keepdims=True), [message])
    return sender_of(replica, gradients, **extras)._replace(pattern=keep or None, checks=[check])


class _Part:
    """One replica's work in a compressed update, between the collectives."""

    def __init__(self, replica: Replica, replicas: int, keep: dict[int, int]) -> None:
        self._replica, self._replicas, self._keep = replica, replicas, keep
        self._plan, self._buffers = replica.plan, replica.state.buffers
        settings, gradients = replica.step.settings, replica.gradients()
        # Another replica of this process may have a gradient where this one has None.
        given = {gradient.index: gradient for gradient in gradients}
        self._large = [given.get(index, Gradient(index, Source.ZERO)) for index in keep]
        others = [each for each in gradients if each.index not in keep]
        with tf.device(replica.state.device):
            numbers = replica.step.hyperparameters
            if settings.clip in (Clip.NORM, Clip.GLOBAL_NORM):
                numbers = numbers.replace(clip_limit=numbers["clip_limit"] * math.sqrt(replicas))
            self._own_step = replace(replica.as_whole_batch(replicas), hyperparameters=numbers)
            self._own_sum = tf.constant(0, tf.float64)
            if settings.measures:
                step, everything = replica.on_accumulators(self._own_step), [*self._large, *others]
                self._own_sum = calls.measure(self._plan, step, self._buffers, everything)
        self._others = replica.drain(others)
        self._clips = settings.clip != Clip.NONE

    def sender(self) -> Sender:
        with tf.device(self._replica.state.device):
            overflows = tf.cast(~tf.math.is_finite(self._own_sum), tf.float32)
            norm = tf.cast(tf.sqrt(self._own_sum) / self._replicas, tf.float32)
        # All but the clip is linear, and can wait for the sum.
        gradients = self._clipped(self._others) if self._clips else self._others
        return _sender(self._replica, gradients, self._keep, overflows=overflows, norm=norm)

    def _clipped(self, gradients: Sequence[Gradient]) -> list[Gradient]:
        clipped = []
        for call in calls.sort(self._plan, self._own_step, self._buffers, gradients):
            with tf.device(call.device):
                clipped += [
                    operand.gradient
                    if self._plan.variables[operand.gradient.index].overwritten
                    else portable.clipped_gradient(self._own_step, operand, self._own_sum)
                    for operand in call.operands
                ]
        return clipped

    def select(self, reduced: Reduced) -> tf.Tensor:
        """Advances the momentum and the residual, and takes the entries to send out of it."""
        state = self._replica.state
        with tf.device(state.device), tf.control_dependencies(reduced.checks):
            self._step = step_after(self._replica, reduced)
            is_finite = tf.equal(reduced.extras["overflows"], 0)
            nan = nonfinite.nan_after(self._own_sum)
            mean_norm = tf.minimum(reduced.extras["norm"], tf.float32.max)
            self._agreed_sum = tf.where(is_finite, tf.cast(mean_norm, tf.float64) ** 2, nan)
            own_sum = tf.where(is_finite, self._own_sum, nan)
            step = replace(self._replica.on_accumulators(self._own_step), active=self._step.active)
            for call in calls.sort(self._plan, step, self._buffers, self._large, averages=False):
                with tf.device(call.device):
                    call.implementation.update(step, call.operands, own_sum)
            words = entries.select(self._plan, step, self._buffers, self._keep, self._agreed_sum)
            now = [index in self._keep for index in range(len(self._buffers))]
            state["compressed"].assign(state["compressed"] | now, read_value=False)
            sent = reduced.bytes_sent + byte_size(words) * (self._replicas > 1)
            state["bytes_sent"].assign(sent, read_value=False)
            return words

    def update(self, reduced: Reduced, gathered: tf.Tensor) -> None:
        with tf.device(self._replica.state.device), tf.control_dependencies(reduced.checks):
            mean = replace(self._step, divisor=tf.constant(self._replicas, tf.float64))
            given = self._keep, self._agreed_sum, gathered, self._replicas
            done = entries.scatter(self._plan, mean, self._buffers, *given)
            step = mean if self._clips else self._step
            settings = replace(step.settings, rule=heavy_ball, clip=Clip.NONE)
            step = replace(step, settings=settings)
            if self._clips:  # The regularizer was added before the clip.
                step = replace(step, hyperparameters=step.hyperparameters.replace(l1=0, l2=0))
            # This also advances the compressed variables' averages.
            square_sum = self._replica.update(step, reduced.gradients, self._agreed_sum)
            with tf.control_dependencies(done):
                self._replica.finish(step, [*self._large, *reduced.gradients], square_sum)
