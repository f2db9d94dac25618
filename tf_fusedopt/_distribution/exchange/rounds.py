"""Replicas train alone for a round, and exchange what they have changed.

docs/slow-links.md has the mathematics.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.exchange import entries, rules
from tf_fusedopt._distribution.exchange.packing import byte_size
from tf_fusedopt._distribution.exchange.protocol import Exchange, Stages, is_matrix
from tf_fusedopt._distribution.exchange.reduction import (
    Reduced,
    Sender,
    reduce_gradients,
    sender_of,
)
from tf_fusedopt._ops import arena, nonfinite
from tf_fusedopt._ops.interface import (
    Buffers,
    Gradient,
    Hyperparameters,
    Settings,
    Source,
    Step,
    host_of,
)
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._ops.views import View
from tf_fusedopt._state.layout import flags
from tf_fusedopt._state.table import THE_WEIGHT, Merge, Placement, Row, Saved
from tf_fusedopt._state.variables import is_overwritten
from tf_fusedopt._step import calls
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica

ANCHOR, ROUND = "anchor", "updates_in_round"
_RESIDUAL, _MOMENTUM = "update_residual", "outer_momentum"
_TRAINED, _LEFT_OUT = "trained_in_round", "left_out_in_round"

# Takes the step, a variable's index, its slots, and its weight before and after an exchange.
# Returns the slots that must change for the rule to go on from the new weight.
Follow = Callable[[Step, int, Mapping[str, tf.Tensor], tf.Tensor, tf.Tensor], dict[str, tf.Tensor]]


@dataclass(frozen=True)
class ShiftedCopies:
    """Moves the slots that hold a weight along with it."""

    names: tuple[str, ...]

    def __call__(
        self,
        step: Step,
        index: int,
        slots: Mapping[str, tf.Tensor],
        before: tf.Tensor,
        after: tf.Tensor,
    ) -> dict[str, tf.Tensor]:
        # Before a variable's first gradient its slots are 0, and the rule has yet to set these.
        is_unset = tf.equal(tf.add_n(list(map(tf.abs, slots.values()))), 0) & (before != 0)
        change = tf.where(is_unset, tf.zeros_like(after), after - before)
        return {name: slots[name] + change for name in self.names}


@dataclass(frozen=True)
class Rounds(Exchange):
    every: int
    sparsity: float
    rate: float
    momentum: float
    follow: Follow | None

    name = "LocalUpdates"
    own_state = own_weights = reads_step = True

    def rows(self, rows: Iterable[Row], variables: Sequence[Any]) -> Iterator[Row]:
        for row in rows:
            is_own = row.slot or row.role == "master"
            yield replace(row, placement=Placement.DIVERGING, merge=Merge.MEAN) if is_own else row
        own: dict[str, Any] = {"placement": Placement.REPLICA, "saved": Saved.LISTED}
        for index in (i for i, each in enumerate(variables) if not is_overwritten(each)):
            yield Row(ANCHOR, index, saved=Saved.LISTED, in_arena=True, on_new_weight=THE_WEIGHT)
            yield Row(_MOMENTUM, index, saved=Saved.LISTED, in_arena=True, on_new_weight=0)
            yield Row(
                _RESIDUAL,
                index,
                merge=Merge.MEAN,
                is_held_back=True,
                in_arena=True,
                on_new_weight=0,
                **own,
            )
        yield flags(_TRAINED, len(variables), merge=Merge.MAX, **own)
        yield Row(_LEFT_OUT, None, (), tf.float32, merge=Merge.MEAN, **own)
        yield Row(ROUND, None, (), tf.int64, saved=Saved.LISTED, is_optional=True)

    def compresses(self, buffers: Buffers) -> bool:
        return self.sparsity > 0 and ANCHOR in buffers.of_exchange and is_matrix(buffers.weight)

    def describe(self, plan: Plan, index: int, buffers: Buffers, replicas: int) -> str:
        share = f"top {100 * (1 - self.sparsity):.3g}%" if self.compresses(buffers) else "all"
        return f"{share} of its change, every {self.every} updates"

    def stages(self, communicator: Communicator, replicas: Sequence[Replica]) -> Stages:
        return {0: functools.partial(self._run, communicator, replicas)}

    def synchronize(self, communicator: Communicator, replicas: Sequence[Replica]) -> None:
        (is_open,) = _has_reached(replicas, 1)
        _when(is_open, lambda: self._exchange(communicator, replicas))

    def _run(self, communicator: Communicator, replicas: Sequence[Replica]) -> None:
        first = replicas[0]
        is_open, is_last = _has_reached(replicas, 1, self.every - 1)
        tf.cond(is_open, lambda: None, lambda: self._take_anchors(replicas))
        steps = [each.on_accumulators(each.as_whole_batch(communicator.size)) for each in replicas]
        skips_together = first.plan.may_overflow and first.plan.settings.skip_nonfinite
        totals: Sequence[tf.Tensor | None] = [None] * len(replicas)
        if skips_together:
            totals = _agreed_square_sums(communicator, replicas, steps)
        for replica, step, total in zip(replicas, steps, totals, strict=True):
            with tf.device(replica.state.device):
                _update_alone(replica, step, total, skips_together)
                flag_bytes = tf.float32.size * (skips_together and communicator.size > 1)
                replica.state["bytes_sent"].assign(flag_bytes, read_value=False)

        def exchange() -> None:
            self._exchange(communicator, replicas, flag_bytes)

        def exchange_unless_skipped() -> None:
            (is_over,) = _has_reached(replicas, self.every)
            _when(is_over, exchange)

        _when(is_last, exchange_unless_skipped if skips_together else exchange)

    def _take_anchors(self, replicas: Sequence[Replica]) -> None:
        """Only now, as the weights may have been assigned since the last exchange."""
        first, *others = replicas
        anchors = _anchors_of(first)
        with tf.device(first.state.device):
            self.clear_anchors(first)
            # A moving average without momentum is a copy of the weight, or of its master.
            buffers = [replace(b, average=b.of_exchange.get(ANCHOR)) for b in first.state.buffers]
            if anchors:
                calls.update(first.plan.of_exchange(), self.step(first, rules.drift), buffers, [])
        for replica in others:
            for own, common in zip(_anchors_of(replica), anchors, strict=True):
                with tf.device(own.device):
                    own.assign(common, read_value=False)

    def clear_anchors(self, replica: Replica) -> None:
        """An arena holds nothing else, so one plain op clears it."""
        arenas, others = {}, []
        for index, own in enumerate(replica.state.buffers):
            anchor = own.of_exchange.get(ANCHOR)
            if isinstance(anchor, arena.Slice):
                arenas[id(anchor.holder)] = anchor.holder
            elif anchor is not None:
                others.append(index)
        for each in arenas.values():
            with tf.device(each.device):
                each.assign(tf.zeros(each.shape, each.dtype), read_value=False)
        self.clear(replica, ANCHOR, others)

    def clear(
        self, replica: Replica, role: str, indices: Sequence[int], active: tf.Tensor | None = None
    ) -> None:
        """In one call for all variables: a step empties what it takes for an accumulator."""
        if not indices:
            return
        step = self.step(replica, rules.idle)
        step = replace(step, active=active, scales=tf.zeros_like(step.scales))
        buffers = _with_accumulators(role, replica.state.buffers)
        gradients = [Gradient(index, Source.ACCUMULATED) for index in indices]
        zero = tf.constant(0, tf.float64)
        calls.update(replica.plan.of_exchange(), step, buffers, gradients, total=zero)

    def step(self, replica: Replica, rule: Rule, rate: float = 0, divisor: int = 1) -> Step:
        """One of the exchange's own, with no clip, decay or groups."""
        inner, switches = replica.step, {"nesterov": 1, "momentum_masking": 0}
        values = dict.fromkeys(("weight_decay", "clip_limit", "l1", "l2", "ema_momentum"), 0.0)
        values |= {"momentum": self.momentum, **switches}
        vector = tf.constant(list(map(float, values.values())), tf.float64)
        return Step(
            Settings(rule),
            Hyperparameters(list(values), vector, switches),
            # Far from the updates' own numbers, which pick the random bits for rounding.
            replica.state["micro_step"] + 2**31,
            tf.constant(rate, tf.float64),
            tf.constant(divisor, tf.float64),
            inner.exclusions,
            tf.ones(inner.scales.shape, tf.float64),
        )

    def _exchange(
        self, communicator: Communicator, replicas: Sequence[Replica], sent: int = 0
    ) -> None:
        parts = [_Part(self, replica, communicator.size) for replica in replicas]
        senders = [part.sender() for part in parts]
        results = reduce_gradients(communicator, senders, replicas[0].plan.overwritten, True)
        with tf.control_dependencies([check for each in results for check in each.checks]):
            words = [part.select(each, sent) for part, each in zip(parts, results, strict=True)]
            gathered = communicator.gather_words(words) if parts[0].keep else words
            for part, own in zip(parts, gathered, strict=True):
                part.finish(own)


def _has_reached(replicas: Sequence[Replica], *updates: int) -> list[tf.Tensor]:
    """Whether the round has had so many updates, for each number. It takes one copy to the host."""
    state = replicas[0].state
    with tf.device(state.device):
        so_far = state[ROUND].read_value()
    with tf.device(host_of(state.device)):
        return [so_far >= each for each in updates]


def _when(condition: tf.Tensor, action: Callable[[], None]) -> None:
    tf.cond(condition, action, lambda: None)


def _with_accumulators(role: str, buffers: Sequence[Buffers]) -> list[Buffers]:
    return [replace(own, accumulator=own.of_exchange.get(role), marks=None) for own in buffers]


def _anchors_of(replica: Replica) -> list[tf.Variable]:
    return [own.of_exchange[ANCHOR] for own in replica.state.buffers if own.of_exchange]


def _agreed_square_sums(
    communicator: Communicator, replicas: Sequence[Replica], steps: Sequence[Step]
) -> list[tf.Tensor]:
    """Each replica's own, or NaN on all if one has overflowed."""
    sums, overflows = [], []
    for replica, step in zip(replicas, steps, strict=True):
        with tf.device(replica.state.device):
            own = calls.measure(replica.plan, step, replica.state.buffers, replica.gradients())
            sums.append(own)
            overflows.append([tf.cast(~tf.math.is_finite(own), tf.float32)[None]])
    agreed = []
    for replica, own, (total,) in zip(replicas, sums, communicator.sum(overflows), strict=True):
        with tf.device(replica.state.device):
            agreed.append(tf.where(total[0] > 0, nonfinite.nan_after(own), own))
    return agreed


def _update_alone(
    replica: Replica, step: Step, total: tf.Tensor | None, skips_together: bool
) -> None:
    state, gradients = replica.state, replica.gradients()
    square_sum = replica.update(step, gradients, total)
    replica.finish(step, gradients, square_sum, always_counts=not skips_together)
    skipped = ~tf.math.is_finite(square_sum) & step.settings.skip_nonfinite
    counts = ~(skipped & skips_together)
    present = {gradient.index for gradient in gradients}
    now = [i in present for i in range(len(state.buffers))] if step.active is None else step.active
    is_open = state[ROUND] > 0
    state[_TRAINED].assign((state[_TRAINED] & is_open) | now, read_value=False)
    state[_LEFT_OUT].assign_add(tf.cast(skipped & counts, tf.float32), read_value=False)
    state[ROUND].assign_add(tf.cast(counts, tf.int64), read_value=False)


class _Part:
    """One replica's work in an exchange, between the collectives."""

    def __init__(self, rounds: Rounds, replica: Replica, replicas: int) -> None:
        self._rounds, self._replica, self._replicas = rounds, replica, replicas
        self._state, self._kernels = replica.state, replica.plan.of_exchange()
        self._buffers = buffers = replica.state.buffers
        self._own = {i: each.of_exchange for i, each in enumerate(buffers) if each.of_exchange}
        self.keep = {
            index: entries.entries_to_keep(own, rounds.sparsity)
            for index, own in enumerate(buffers)
            if rounds.compresses(own)
        }
        self._step = functools.partial(rounds.step, replica)
        with tf.device(self._state.device):
            self._zero = tf.constant(0, tf.float64)
            self._before = {i: View(buffers[i]).read_weight() for i in self._own if rounds.follow}
            # This loses nothing, and brings back the common weights, which the replicas compare.
            slots = self._with_slots(anchor=ANCHOR, residual=_RESIDUAL)
            bare = [Gradient(index, Source.ZERO) for index in self._own]
            self._update(self._step(rules.drift), slots, bare)

    def sender(self) -> Sender:
        state = self._state
        with tf.device(state.device):
            sent = {
                index: own.of_exchange.get(_RESIDUAL, own.weight)
                for index, own in enumerate(self._buffers)
                if index not in self.keep
            }
            values = arena.read_all(list(sent.values()))
            whole = [Gradient(i, Source.DENSE, each) for i, each in zip(sent, values, strict=True)]
            trained = tf.cast(state[_TRAINED], tf.float32)
            left_out = state[_LEFT_OUT].read_value()
            sender = sender_of(self._replica, whole, trained=trained, left_out=left_out)
            sender.extras.pop("active", None)
            sender.facts["number of updates since the last exchange"] = state[ROUND].read_value()
        return sender._replace(pattern=self.keep)

    def select(self, reduced: Reduced, bytes_before: int) -> tf.Tensor:
        state, self._reduced = self._state, reduced
        with tf.device(state.device):
            # A variable that is frozen must not move, neither by its residual nor by the momentum.
            self._active = (reduced.extras["trained"] > 0) & (self._replica.step.scales[:, 0] != 0)
            step = replace(self._step(rules.dgc), active=self._active)
            slots = self._with_slots(momentum=ANCHOR, residual=_RESIDUAL)
            words = entries.select(self._kernels, step, slots, self.keep, self._zero)
            sent = bytes_before + reduced.bytes_sent + byte_size(words) * (self._replicas > 1)
            state["bytes_sent"].assign(sent, read_value=False)
            return words

    def finish(self, gathered: tf.Tensor) -> None:
        state, rounds = self._state, self._rounds
        with tf.device(state.device):
            step = self._step(rules.heavy_ball, rounds.rate, self._replicas)
            step = replace(step, active=self._active)
            sums = [*self._sums_of_entries(gathered), *self._sums_of_the_rest()]
            buffers = _with_accumulators(ANCHOR, self._with_slots(momentum=_MOMENTUM))
            done = self._update(step, buffers, sums)
            self._replica.constrain(step, sums, done)
            for index, before in self._before.items():
                self._follow(step, index, before)
            left_out = tf.cast(tf.round(self._reduced.extras["left_out"]), tf.int64)
            state["skipped_steps"].assign_add(left_out, read_value=False)
            state[_LEFT_OUT].assign(0, read_value=False)
            state[ROUND].assign(0, read_value=False)

    def _sums_of_entries(self, gathered: tf.Tensor) -> list[Gradient]:
        """They take the anchors' memory, which is free until the next round begins."""
        if self.keep:
            self._rounds.clear_anchors(self._replica)
        sums = list(self._buffers)
        for index in self.keep:
            sums[index] = Buffers(sums[index].name, sums[index].device, self._own[index][ANCHOR])
        adding = self._step(rules.dgc, rate=-1)
        given = self.keep, self._zero, gathered, self._replicas
        entries.scatter(self._kernels, adding, sums, *given)
        return [Gradient(index, Source.ACCUMULATED) for index in self.keep]

    def _sums_of_the_rest(self) -> list[Gradient]:
        sums = [each for each in self._reduced.gradients if each.index in self._own]
        for gradient in self._reduced.gradients:
            if gradient.index not in self._own:  # It is overwritten.
                weight = self._buffers[gradient.index].weight
                weight.assign(tf.cast(gradient.values, weight.dtype), read_value=False)
        self._rounds.clear(self._replica, _RESIDUAL, [g.index for g in sums], self._active)
        return sums

    def _follow(self, step: Step, index: int, before: tf.Tensor) -> None:
        assert self._rounds.follow
        view = View(self._buffers[index])
        slots = {name: view.read(slot) for name, slot in view.buffers.slots.items()}
        moved = self._rounds.follow(self._replica.step, index, slots, before, view.read_weight())
        view.write_slots(moved, step.seed_for(index))

    def _with_slots(self, **roles: str) -> list[Buffers]:
        return [
            replace(own, slots={name: own.of_exchange.get(role) for name, role in roles.items()})
            for own in self._buffers
        ]

    def _update(
        self, step: Step, buffers: Sequence[Buffers], gradients: Sequence[Gradient]
    ) -> tf.Tensor:
        return calls.update(self._kernels, step, buffers, gradients, total=self._zero)
