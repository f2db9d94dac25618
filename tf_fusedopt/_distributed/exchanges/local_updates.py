"""An outer optimizer: replicas train alone for a round, and then take one step together.

A round is a fixed number of inner steps, which the user's optimizer takes on each replica's own
gradients. The outer step then applies the replicas' mean change. The part of a change that is not
sent waits for a later round, as error feedback. docs/slow-links.md has the mathematics.

A variable's "anchor" is its weight at the start of the round, and its "drift" is how far this
replica has moved it since. A "role" is the name of a kind of state tensor, such as "anchor". A
"rule" is an update formula, and its "slots" are its state for each variable, such as momentum.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends import compression, flat_buffer
from tf_fusedopt._backends.basic_rules import GRADIENT_DESCENT, HEAVY_BALL
from tf_fusedopt._backends.interface import (
    Gradient,
    Hyperparameters,
    Parameter,
    Settings,
    Source,
    Step,
    host_of,
)
from tf_fusedopt._backends.rule import Rule, Slot, Slots, Update
from tf_fusedopt._backends.views import View
from tf_fusedopt._distributed.exchanges.base import Exchange, Stages, is_matrix
from tf_fusedopt._distributed.exchanges.collectives import (
    LocalReplicas,
    Overflow,
    Peers,
    Program,
)
from tf_fusedopt._public import serializable
from tf_fusedopt._state.layout import LOCAL_UPDATES, flags
from tf_fusedopt._state.specs import THE_WEIGHT, Merge, Placement, Saved, StateSpec
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._state.variables import is_overwritten
from tf_fusedopt._step import calls
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica

_ANCHOR = "anchor"
_ERROR_FEEDBACK, _MOMENTUM = "update_residual", "outer_momentum"
# In this round so far: the number of updates, which variables had a gradient, and the number of
# updates that this replica skipped alone.
_UPDATES, _TRAINED, _SKIPPED = LOCAL_UPDATES.role, "trained_in_round", "left_out_in_round"


def _take_back_drift(step: Update) -> tf.Tensor:
    """Moves the drift into the error feedback, and resets the weight to its anchor."""
    step.slots["residual"] += step.slots["anchor"] - step.undecayed
    return step.slots["anchor"]


_DRIFT = Rule("drift", _take_back_drift, {"anchor": Slot(), "residual": Slot()}, kernel="drift")


@serializable
@dataclass(frozen=True)
class LocalUpdates(Exchange):
    """Lets each replica train alone for a round, and then send the largest part of its change.

    As in DiLoCo (arXiv 2311.08105) and SparseLoCo (arXiv 2508.15706). A custom loop calls
    `optimizer.synchronize()` on all replicas before it validates or saves the weights.

    Example:
        optimizer = hvd.DistributedOptimizer(fo.FusedAdamW(exchange=fo.LocalUpdates()))

    Args:
        every: The number of updates in a round.
        sparsity: The share of each matrix's change that waits for a later round, in [0, 1).
        outer_learning_rate: The factor of the replicas' mean change.
        outer_momentum: Nesterov's momentum on that change, in [0, 1).
    """

    every: int = 30
    sparsity: float = 0.91
    outer_learning_rate: float = 1.0
    outer_momentum: float = 0.3

    has_replica_state = has_replica_weights = reads_step_count = True

    def __post_init__(self) -> None:
        checks: _arguments.Checks = {
            "every": _arguments.at_least(1),
            "sparsity": _arguments.below_one,
            "outer_learning_rate": _arguments.positive,
            "outer_momentum": _arguments.below_one,
        }
        vars(self).update({name: check(name, vars(self)[name]) for name, check in checks.items()})

    def state_specs(
        self, specs: Iterable[StateSpec], variables: Sequence[Any]
    ) -> Iterator[StateSpec]:
        for spec in specs:
            if spec.can_be_sharded:  # The slots and the master weights.
                yield replace(spec, placement=Placement.DIVERGING, merge=Merge.MEAN)
            else:
                yield spec
        for index, variable in enumerate(variables):
            if is_overwritten(variable):
                continue
            spec = StateSpec(_ANCHOR, index, saved=Saved.IN_LISTS, in_flat_buffer=True)
            yield replace(spec, on_new_weight=THE_WEIGHT)
            yield replace(spec, role=_MOMENTUM, on_new_weight=0)
            yield replace(
                spec,
                role=_ERROR_FEEDBACK,
                placement=Placement.REPLICA,
                merge=Merge.MEAN,
                is_error_feedback=True,
                on_new_weight=0,
            )
        yield flags(
            _TRAINED, variables, placement=Placement.REPLICA, merge=Merge.MAX, saved=Saved.IN_LISTS
        )
        yield StateSpec(
            _SKIPPED,
            shape=(),
            dtype=tf.float32,
            placement=Placement.REPLICA,
            merge=Merge.MEAN,
            saved=Saved.IN_LISTS,
        )
        yield LOCAL_UPDATES

    def describe(self, plan: Plan, parameter: Parameter, replicas: int) -> str:
        share = f"top {100 * (1 - self.sparsity):.3g}%" if self._compresses(parameter) else "all"
        return f"{share} of its change, every {self.every} updates"

    def kept_in_broadcast(
        self, state: ReplicaState, equals_root_rank: Callable[[tf.Variable], tf.Tensor]
    ) -> dict[int, tf.Tensor]:
        """A replica keeps its own values if its step and starting weight equal the root's."""
        at_same_step = equals_root_rank(state["micro_step"]) & equals_root_rank(state[_UPDATES])
        kept = {}
        for parameter in state.parameters:
            began_alike = equals_root_rank(parameter.weight)
            if (anchor := parameter.exchange_state.get(_ANCHOR)) is not None:
                began_alike = tf.where(state[_UPDATES] > 0, equals_root_rank(anchor), began_alike)
            kept[parameter.index] = at_same_step & began_alike
        return kept

    def stages(self, local: LocalReplicas) -> Stages:
        return {0: lambda: self._step(local)}

    def synchronize(self, local: LocalReplicas) -> None:
        (round_has_begun,) = _has_reached(local, 1)
        _when(round_has_begun, lambda: local.run(self._outer_step))

    def _step(self, local: LocalReplicas) -> None:
        round_has_begun, is_last_of_round = _has_reached(local, 1, self.every - 1)
        tf.cond(round_has_begun, lambda: None, lambda: self._take_anchors(local.replicas))
        local.run(self.update)

        def outer_step() -> None:
            local.run(self._outer_step, continues=True)

        def outer_step_unless_skipped() -> None:
            (round_is_over,) = _has_reached(local, self.every)
            _when(round_is_over, outer_step)

        may_be_skipped = _skips_together(local.replicas[0].plan)
        _when(is_last_of_round, outer_step_unless_skipped if may_be_skipped else outer_step)
        if consistency := local.communicator.consistency:
            # The first update may excuse differences between replicas, as a broadcast may follow.
            # Here they are compared only in outer steps, and even the first must excuse none.
            consistency.end_grace()

    def update(self, replica: Replica, peers: Peers) -> Program[None]:
        """Takes an inner step, on this replica's own gradients."""
        state, gradients = replica.state, replica.gradients()
        step = replica.on_accumulators(replica.as_whole_batch(peers.size))
        step = replica.monitor(step, gradients)
        skips_together, square_sum = _skips_together(replica.plan), None
        if skips_together:
            overflow = Overflow(replica.measure(step, gradients))
            overflows = yield from peers.sum(overflow.flag()[None])
            (square_sum,) = overflow.unless(overflows[0], overflow.square_sum)
        square_sum = replica.update(step, gradients, square_sum)
        # A replica that skips alone must stay at the others' step count.
        replica.finish(step, gradients, square_sum, always_counts=not skips_together)

        skipped = ~tf.math.is_finite(square_sum) & step.settings.skip_nonfinite
        is_counted = ~(skipped & skips_together)
        present = {gradient.index for gradient in gradients}
        trained = step.active
        if trained is None:
            trained = [parameter.index in present for parameter in replica.parameters]
        state[_TRAINED].assign(
            (state[_TRAINED] & (state[_UPDATES] > 0)) | trained, read_value=False
        )
        state[_SKIPPED].assign_add(tf.cast(skipped & is_counted, tf.float32), read_value=False)
        state[_UPDATES].assign_add(tf.cast(is_counted, tf.int64), read_value=False)

    def _outer_step(self, replica: Replica, peers: Peers) -> Program[None]:
        state, parameters = replica.state, replica.parameters
        anchored = [parameter for parameter in parameters if parameter.exchange_state]
        compressed = list(filter(self._compresses, parameters))
        top_k_counts = [
            compression.top_k_count(parameter, self.sparsity) for parameter in compressed
        ]
        rule, zero = replica.plan.settings.rule, tf.constant(0, tf.float64)
        slots_follow_weight = rule.follow_weight or rule.weight_slots
        weights_before = (
            [View(parameter).read_weight() for parameter in anchored] if slots_follow_weight else []
        )

        # Move the drift into the error feedback. That makes the replicas' weights equal again,
        # which `all_reduce` checks.
        drifting = _with_slots(parameters, anchor=_ANCHOR, residual=_ERROR_FEEDBACK)
        zero_gradients = [Gradient(parameter.index, Source.ZERO) for parameter in anchored]
        calls.update(self._plain_step(replica, _DRIFT), drifting, zero_gradients, zero)

        summed = yield from peers.all_reduce(
            self._uncompressed(parameters),
            {
                "trained": tf.cast(state[_TRAINED], tf.float32),
                "skipped": state[_SKIPPED].read_value(),
            },
            pattern=[(p.index, count) for p, count in zip(compressed, top_k_counts, strict=True)],
            facts={"number of updates since the last exchange": state[_UPDATES].read_value()},
            merges_active=False,
        )
        # A frozen variable must not move, neither by its error feedback nor by the momentum.
        active = (summed.extras["trained"] > 0) & (replica.step.scales[:, 0] != 0)
        changes = yield from self._summed_top_k(replica, peers, compressed, top_k_counts, active)
        changes += self._finish_uncompressed(replica, summed.gradients, active)

        step = self._plain_step(replica, HEAVY_BALL, self.outer_learning_rate, peers.size)
        step = replace(step, active=active)
        outer_parameters = _with_accumulators(_ANCHOR, _with_slots(parameters, momentum=_MOMENTUM))
        replica.constrain(step, changes, calls.update(step, outer_parameters, changes, zero))
        for parameter, weight in zip(anchored, weights_before, strict=False):
            _follow_weight(replica, step, parameter, weight)
        skipped = tf.cast(tf.round(summed.extras["skipped"]), tf.int64)
        state["skipped_steps"].assign_add(skipped, read_value=False)
        state[_SKIPPED].assign(0, read_value=False)
        state[_UPDATES].assign(0, read_value=False)

    def _compresses(self, parameter: Parameter) -> bool:
        return self.sparsity > 0 and bool(parameter.exchange_state) and is_matrix(parameter.weight)

    def _uncompressed(self, parameters: Sequence[Parameter]) -> list[Gradient]:
        """Returns what is sent whole: each uncompressed variable's change.

        A variable that its gradient overwrites (`overwrite_with_gradient`) sends its value.
        """
        sent = {
            parameter.index: parameter.exchange_state.get(_ERROR_FEEDBACK, parameter.weight)
            for parameter in parameters
            if not self._compresses(parameter)
        }
        pairs = zip(sent, flat_buffer.read_all(list(sent.values())), strict=True)
        return [Gradient(index, Source.DENSE, values) for index, values in pairs]

    def _summed_top_k(
        self,
        replica: Replica,
        peers: Peers,
        parameters: Sequence[Parameter],
        counts: Sequence[int],
        active: tf.Tensor,
    ) -> Program[list[Gradient]]:
        """Sums the largest entries of the replicas' changes.

        The sums are written into the anchors, which are free until the next round begins.
        """
        if not parameters:
            return []

        def buffers(role: str) -> list[Parameter]:
            return [p.for_exchange(p.exchange_state[role]) for p in parameters]

        step, zero = self._plain_step(replica, GRADIENT_DESCENT), tf.constant(0, tf.float64)
        selecting = replace(step, active=active)
        words = compression.select_top_k(selecting, buffers(_ERROR_FEEDBACK), counts, zero)
        gathered = yield from peers.all_gather(words)
        self._clear_anchors(replica)
        compression.add_top_k(step, buffers(_ANCHOR), counts, gathered, peers.size)
        return [Gradient(parameter.index, Source.ACCUMULATED) for parameter in parameters]

    def _finish_uncompressed(
        self, replica: Replica, sums: Sequence[Gradient], active: tf.Tensor
    ) -> list[Gradient]:
        """Returns the summed changes among `sums`, and clears their error feedback.

        A variable with `overwrite_with_gradient` has no change, and is assigned its value here.
        """
        changes = []
        for total in sums:
            parameter = replica.parameters[total.index]
            if parameter.is_overwritten:
                value = tf.cast(total.values, parameter.weight.dtype)
                parameter.weight.assign(value, read_value=False)
            else:
                changes.append(total)
        self._clear(replica, _ERROR_FEEDBACK, [change.index for change in changes], active)
        return changes

    def _take_anchors(self, replicas: Sequence[Replica]) -> None:
        """Copies the weights as a round begins, as they may be assigned between rounds."""
        first, *others = replicas
        with tf.device(first.device):
            self._clear_anchors(first)
            # The anchor is passed as a moving average with momentum 0, so the kernel copies the
            # weight, or its master weight, into it.
            copying = [
                parameter.for_exchange(average=parameter.exchange_state.get(_ANCHOR))
                for parameter in first.parameters
            ]
            if _anchors_of(first):
                calls.update(self._plain_step(first, _DRIFT), copying, [])
        for replica in others:
            for anchor, common in zip(_anchors_of(replica), _anchors_of(first), strict=True):
                with tf.device(anchor.device):
                    anchor.assign(common, read_value=False)

    def _clear_anchors(self, replica: Replica) -> None:
        """Zeroes the anchors. Their flat buffers hold nothing else, so one op clears each."""
        flat_buffers, others = {}, []
        for parameter in replica.parameters:
            anchor = parameter.exchange_state.get(_ANCHOR)
            if isinstance(anchor, flat_buffer.Slice):
                flat_buffers[id(anchor.holder)] = anchor.holder
            elif anchor is not None:
                others.append(parameter.index)
        for buffer in flat_buffers.values():
            with tf.device(buffer.device):
                buffer.assign(tf.zeros(buffer.shape, buffer.dtype), read_value=False)
        self._clear(replica, _ANCHOR, others)

    def _clear(
        self, replica: Replica, role: str, indices: Sequence[int], active: tf.Tensor | None = None
    ) -> None:
        """Zeroes `role` for all variables in one call, by passing it as a step's accumulator."""
        if not indices:
            return
        step = self._plain_step(replica, GRADIENT_DESCENT)
        step = replace(step, active=active, scales=tf.zeros_like(step.scales))
        parameters = _with_accumulators(role, _with_slots(replica.parameters))
        gradients = [Gradient(index, Source.ACCUMULATED) for index in indices]
        calls.update(step, parameters, gradients, tf.constant(0, tf.float64))

    def _plain_step(
        self, replica: Replica, rule: Rule, learning_rate: float = 0, divisor: int = 1
    ) -> Step:
        """A step of the outer optimizer, with no clipping, weight decay or parameter groups."""
        values = dict.fromkeys(("weight_decay", "clip_limit", "l1", "l2", "ema_momentum"), 0.0)
        values |= {"momentum": self.outer_momentum, "nesterov": 1.0}
        vector = tf.constant(list(values.values()), tf.float64)
        return Step(
            Settings(rule),
            Hyperparameters(list(values), vector, flags={"nesterov": True}),
            # The step number seeds stochastic rounding. The offset avoids the inner steps' seeds.
            micro_step=replica.state["micro_step"] + 2**31,
            learning_rate=tf.constant(learning_rate, tf.float64),
            divisor=tf.constant(divisor, tf.float64),
            exclusions=replica.step.exclusions,
            scales=tf.ones(replica.step.scales.shape, tf.float64),
        )


def _skips_together(plan: Plan) -> bool:
    """Whether all replicas skip an update if one overflows.

    That costs a collective per update, so it is done only where overflows are expected.
    """
    return plan.may_overflow and plan.settings.skip_nonfinite


def _has_reached(local: LocalReplicas, *updates: int) -> list[tf.Tensor]:
    """For each number, whether the round has had that many updates. It takes one host copy."""
    state = local.replicas[0].state
    with tf.device(state.device):
        so_far = state[_UPDATES].read_value()
    with tf.device(host_of(state.device)):
        return [so_far >= number for number in updates]


def _when(condition: tf.Tensor, action: Callable[[], None]) -> None:
    tf.cond(condition, action, lambda: None)


def _with_slots(parameters: Sequence[Parameter], **roles: str) -> list[Parameter]:
    """Copies the parameters, with the state named in `roles` as their slots (optimizer state)."""
    return [
        parameter.for_exchange(
            slots={name: parameter.exchange_state.get(role) for name, role in roles.items()}
        )
        for parameter in parameters
    ]


def _with_accumulators(role: str, parameters: Sequence[Parameter]) -> list[Parameter]:
    """Copies the parameters, with the state named `role` as their gradient accumulators."""
    return [
        parameter.replace(accumulator=parameter.exchange_state.get(role), marks=None)
        for parameter in parameters
    ]


def _anchors_of(replica: Replica) -> list[tf.Variable]:
    states = (parameter.exchange_state for parameter in replica.parameters)
    return [state[_ANCHOR] for state in states if state]


def _follow_weight(replica: Replica, outer: Step, parameter: Parameter, before: tf.Tensor) -> None:
    """Adjusts the inner optimizer's state, so that it does not pull back the outer step."""
    inner, view = replica.step, View(parameter)
    rule, after = parameter.treatment.rule or inner.settings.rule, view.read_weight()
    slots = {name: view.read(slot) for name, slot in parameter.slots.items()}
    if rule.follow_weight:
        learning_rate = inner.rate_of(parameter.index)
        moved = rule.follow_weight(inner.hyperparameters, learning_rate, slots, before, after)
    else:
        moved = _shifted(rule.weight_slots, slots, before, after)
    view.write_slots(moved, outer.seed_for(parameter.index))


def _shifted(names: Sequence[str], slots: Slots, before: tf.Tensor, after: tf.Tensor) -> Slots:
    # Before a variable's first gradient its slots are 0, and the rule has yet to set these.
    sizes = [tf.abs(slot) for slot in slots.values() if slot.shape == before.shape]
    is_unset = tf.equal(tf.add_n(sizes), 0) & (before != 0)
    change = tf.where(is_unset, tf.zeros_like(after), after - before)
    return {name: slots[name] + change for name in names}
