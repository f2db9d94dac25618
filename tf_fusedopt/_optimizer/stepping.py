"""Turns a call of `apply` into a plan and a request, and hands those to the exchange."""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt import _compat, _interrupts
from tf_fusedopt._distribution import agreement
from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.exchange import rules
from tf_fusedopt._distribution.exchange.protocol import run_step
from tf_fusedopt._distribution.exchange.rounds import ROUND
from tf_fusedopt._graph import early
from tf_fusedopt._ops.interface import Clip, Hyperparameters, Settings, Source
from tf_fusedopt._ops.selection import Choice
from tf_fusedopt._optimizer import hyperparameters, planning, summary
from tf_fusedopt._optimizer.building import Buildable
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._state.variables import path_of, value_of
from tf_fusedopt._step import counts, deferral
from tf_fusedopt._step.gradients import densified
from tf_fusedopt._step.intake import for_another_graph, take_gradients
from tf_fusedopt._step.loss_scale import DynamicLossScale
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica, Request


class Stepping(Buildable):
    # Keras's loss-scale wrapper hands it 0/0 once the scale is zero, and sees only one replica.
    _is_scaled_by_keras = False

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Iterable[Any] | None = None,
        count: Any = None,
    ) -> None:
        """Takes one step, or one micro-step.

        Args:
            grads: One for each variable.
            trainable_variables: They default to those that it was built on.
            count: What this replica's loss was averaged over, such as its unmasked tokens. A
                window's mean weighs its micro-steps by it.
        """
        self._apply(grads, trainable_variables, None, count)

    @property
    def _takes_count(self) -> bool:
        return bool(self.gradient_accumulation_steps) and self.accumulation_reduction == "mean"

    @_compat.unchecked_numerics()
    def _apply(
        self,
        grads: Sequence[Any],
        variables: Iterable[Any] | None,
        loss_scale: DynamicLossScale | None,
        count: Any,
    ) -> None:
        if len(grads) == 0:
            return
        communicator = self._communicator
        communicator.require_context()
        count = counts.offered_to(self, count)
        self._keeper.settle()
        self._follower.follow()
        given = list(zip(indices := self._indices_for(grads, variables), grads, strict=True))
        for selector in self._selectors():
            selector.warn_of_lost()
        built, exchange = self._built, self._exchange()
        chosen = [built.variables[index] for index in indices]
        if later := deferral.current(communicator):
            built.measures = self._plan(communicator, loss_scale).settings.measures
            sent = [*for_another_graph(grads, chosen, later.will_write()), count]
            later.add(lambda got: self._apply(got[:-1], chosen, loss_scale, got[-1]), sent, chosen)
            return
        self._settle_formats(dict(given))
        if not (exchange.is_plain and communicator.size == 1):
            agreement.require_exchange(communicator, self, built.variables)
        agreement.begin_step(
            communicator, self, grads, chosen, self._all_choices, self._state.in_blocks
        )
        under_xla = _compat.is_traced_for_xla(tf.compat.v1.get_default_graph())
        if under_xla != built.under_xla:
            built.choices = [self._choose(variable, under_xla) for variable in built.variables]
            built.under_xla = under_xla
        plan = self._plan(communicator, loss_scale)
        request = self._request(plan, given, count if self._takes_count else None)
        built.traced |= not tf.executing_eagerly()
        built.sparse.update(g.index for g in request.gradients if g.source == Source.SPARSE)
        built.regularizer_paths |= summary.regularizer_paths(request.gradients, built.variables)
        built.measures = plan.settings.measures
        built.skips_alone = exchange.own_weights and not plan.may_overflow
        step = functools.partial(run_step, plan, exchange, communicator, self._state.replicas)
        with _interrupts.deferred():
            # A strategy runs it on another thread.
            communicator.merge_call(_compat.unchecked_numerics()(step), request)

    def _request(self, plan: Plan, given: Sequence[tuple[int, Any]], count: Any) -> Request:
        built, state = self._built, self._state.replicas[self._communicator.position()]
        buffers, window = state.buffers, plan.settings.window
        checks: list[tf.Tensor] = []
        gradients = take_gradients(given, built.variables, buffers, checks, plan)
        if self._communicator.sparse_as_dense:
            gradients = [densified(each, buffers[each.index], checks) for each in gradients]
        if early.is_large(buffers, gradients):
            # A check that a gradient flows through would hold all buckets back for the last.
            checks = [each for each in checks if isinstance(each, tf.Operation)]
        if built.under_xla and plan.settings.needs_global_norm and window == 1:
            built.resident.keep(buffers, gradients)
        return Request(gradients, *self._numbers(state), checks, count)

    def _numbers(self, state: ReplicaState) -> tuple[tf.Tensor, Hyperparameters]:
        rate = hyperparameters.scalar_from("learning_rate", self.learning_rate, None)
        with tf.device(state.device):
            values, stored = self._hyperparameters(), state[hyperparameters.ROLE]
            names = self._built.hyperparameters
            return rate, hyperparameters.read(values, names, stored, self._micro_step)

    @tf.autograph.experimental.do_not_convert
    def synchronize(self) -> None:
        """Ends a round of `LocalUpdates` now, so that all replicas have the same weights.

        Call it on every rank or worker. Between rounds, and with another exchange, it does nothing.
        """
        if not (self.built and self._exchange().own_weights):
            return
        built = self._built
        if tf.distribute.has_strategy() and (replica := tf.distribute.get_replica_context()):
            replica.merge_call(lambda _: self.synchronize())
        elif not tf.executing_eagerly():
            self._end_round()
        elif value_of(self._state[ROUND]) > 0:
            self._follower.follow()
            # As one op, the round ends whole or not at all. Only once a step is traced can the
            # arguments no longer change in a way that a trace would miss.
            if built.traced and built.end_round is None:
                built.end_round = tf.function(self._end_round, autograph=False)
            with _interrupts.deferred():
                (built.end_round or self._end_round)()

    @_compat.unchecked_numerics()
    def _end_round(self) -> None:
        plan = self._plan(self._communicator, loss_scale=None)
        with _compat.in_strategy_of(self):
            replicas = [
                Replica(plan, state, Request([], *self._numbers(state), []))
                for state in self._state.replicas
            ]
            self._exchange().synchronize(self._communicator, replicas)

    def _all_choices(self) -> list[tuple[Choice, Choice]]:
        """For each variable: what runs its rule, and what runs the exchange's own kernels."""
        built = self._built
        if not self._state.layout.own_state or self._rule().kernel:
            return list(zip(built.choices, built.choices, strict=True))
        own = (self._choose(each, built.under_xla, rules.drift) for each in built.variables)
        return list(zip(built.choices, own, strict=True))

    def _indices_for(self, grads: Sequence[Any], variables: Iterable[Any] | None) -> list[int]:
        if variables is None and not self.built:
            raise ValueError("Pass the variables to `apply`, or call `build(variables)` first.")
        variables = self._built.variables if variables is None else list(variables)
        if len(grads) != len(variables):
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        self.build(variables)
        return [self._index_of(variable) for variable in variables]

    def _index_of(self, variable: Any) -> int:
        index = self._built.index_of.get(self._key(variable))
        if index is None:
            raise ValueError(
                f"Unknown variable '{path_of(variable)}': optimizer '{self.name}' was built for "
                "others. Call `build` with all variables first, or create a new optimizer."
            )
        return index

    def _plan(self, communicator: Communicator, loss_scale: DynamicLossScale | None) -> Plan:
        if (layout := self._layout()) != self._state.layout:
            raise ValueError(
                "An argument that decides the optimizer's state was changed after it was built: "
                f"{self._state.layout} became {layout}. Create a new optimizer."
            )
        skip_nonfinite = self.skip_nonfinite
        is_scaled = bool(loss_scale or self.loss_scale_factor or self._is_scaled_by_keras)
        may_overflow = is_scaled or bool(skip_nonfinite)
        if skip_nonfinite is None:
            has_norm = planning.clip_of(self, self._once_set) == Clip.GLOBAL_NORM
            skip_nonfinite = communicator.size > 1 or is_scaled or layout.own_state or has_norm
        settings = self._settings(skip_nonfinite)
        built = self._built
        plans = planning.plan_variables(
            self, settings, built.variables, self._all_choices(), self._rule_of, self._once_set
        )
        for index in self._state.in_blocks():
            plans[index].lazy = False
        divisor = self.loss_scale_factor or 1.0
        if self.accumulation_reduction == "mean":
            divisor *= settings.window
        if communicator.averages:
            divisor *= communicator.size
        return Plan(
            settings,
            plans,
            divisor,
            loss_scale,
            built.sparse,
            may_overflow,
            self._constrain_slots(),
        )

    def _settings(self, skip_nonfinite: bool) -> Settings:
        window, frequency = self.gradient_accumulation_steps, self.ema_overwrite_frequency
        clip = planning.clip_of(self, self._once_set)
        return Settings(self._rule(), clip, skip_nonfinite, window or 1, frequency or 0)
