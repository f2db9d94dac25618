"""Creates an optimizer's state, once its variables are known."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.exchange.allreduce import AllReduce
from tf_fusedopt._distribution.exchange.protocol import Exchange
from tf_fusedopt._distribution.exchange.quantized import QuantizedSum
from tf_fusedopt._distribution.exchange.rounds import Rounds
from tf_fusedopt._distribution.exchange.sharded import Sharded
from tf_fusedopt._ops import selection
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._optimizer import arguments, assignments, hyperparameters, planning
from tf_fusedopt._optimizer.assignments import Assignments
from tf_fusedopt._optimizer.declaration import Declared
from tf_fusedopt._optimizer.exchanges import LocalUpdates, Quantized
from tf_fusedopt._optimizer.selector import Selector
from tf_fusedopt._optimizer.skips import Skips
from tf_fusedopt._state import following
from tf_fusedopt._state import variables as variable_state
from tf_fusedopt._state.allocator import settle_formats
from tf_fusedopt._state.layout import COUNTS, SQUARE_SUMS, Layout, Slot, rows_of
from tf_fusedopt._state.precision import STATE_DTYPES
from tf_fusedopt._state.shards import Sharding
from tf_fusedopt._state.state import State, build_state
from tf_fusedopt._state.table import THE_WEIGHT
from tf_fusedopt._state.variables import copies_of, path_of
from tf_fusedopt._step import deferral
from tf_fusedopt._step.resident import ResidentGradients


@dataclass(eq=False)
class _Built:
    """What is known of the variables. Keras and TensorFlow do not try to save a plain object."""

    variables: list[Any]
    index_of: dict[Hashable, int]
    choices: list[selection.Choice]
    hyperparameters: list[str]  # Their order in the state.
    traced: bool = False
    sparse: set[int] = field(default_factory=set)
    regularizer_paths: dict[int, str] = field(default_factory=dict)
    measures: bool = False
    skips_alone: bool = False  # Whether a replica leaves out a local update by itself.
    formats_are_open: bool = False  # Until the first step: see `_settle_formats`.
    under_xla: bool = False  # Whether `choices` are those for XLA.
    end_round: Callable[[], None] | None = None  # Traced at its first use.
    resident: ResidentGradients = field(default_factory=ResidentGradients)


class Buildable(Declared):
    _communicator: Communicator
    _state: State
    _built: _Built
    _follower: following.Follower
    _skips: Skips
    _assignments: Assignments | None = None  # Once the run has begun.

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Any]) -> None:
        if self.built:
            return
        given, replica = list(var_list), tf.distribute.get_replica_context()
        # Inside a replica, a checkpoint that waits for the slots would restore one copy only.
        if replica is None or replica.num_replicas_in_sync == 1:
            self._build(given)
        elif deferral.is_active():  # A compiled part cannot wait for the other replicas.
            with _compat.across_replicas(replica.strategy):
                self._build(given)
        else:
            replica.merge_call(lambda _: self._build(given))

    @_compat.unchecked_numerics()
    def _build(self, given: Sequence[Any]) -> None:
        distinct = {self._key(each): variable_state.checked(each) for each in given}
        variables = list(distinct.values())
        variable_state.require_mirrored(variables, self._strategy)
        in_strategy = _compat.in_strategy_of(self)  # Asked before `init_scope` hides an open one.
        with tf.init_scope(), in_strategy:
            choices = [self._choose(variable) for variable in variables]
            for selector in self._selectors():
                selector.find_places(self._keeper.model())
            excluded, layout = self._exclusions.row(variables, self._key), self._layout()
            native = {i for i, choice in enumerate(choices) if choice is selection.NATIVE}
            sends = bool(not self._communicator.is_alone or layout.own_state or layout.sharding)
            members = self._groups.members(variables, self._key)
            formats = list(map(self._usable, self._groups.state_dtypes(members, self.state_dtype)))
            rows = [
                *self._exchange().rows(rows_of(layout, variables, sends, formats), variables),
                excluded,
            ]
            rows += self._more_rows(variables)
            variable_state.require_fixed_shapes(variables, {row.index for row in rows})
            values = self._hyperparameters()
            rows += [hyperparameters.row_for(values), *self._groups.rows(), SQUARE_SUMS]
            rows += [COUNTS] * (layout.window > 1) + [self._begin_run().row()]
            state = build_state(
                self.name, layout, self._state.entries, rows, variables, native, self._micro_step
            )
            self._start_at_weights(state)
            index_of = {key: index for index, key in enumerate(distinct)}
            built = _Built(variables, index_of, choices, list(values))
            built.formats_are_open = any(row.dense_format is not None for row in rows)
            # So far nothing has changed. The rest has no way back, so an interrupt waits for it.
            try:
                self._take_over(built, state)
            except KeyboardInterrupt:
                self._take_over(built, state)
                raise
        planning.log_replaced_decay(self, variables, excluded.initial[:, 0])
        if self.lazy:
            planning.warn_of_regularized(variables)

    def _start_at_weights(self, state: State) -> None:
        """Our own rules' slots and the anchors get their values in the step that needs them."""
        for entry in state.entries:
            row = entry.row
            if row.on_new_weight is not THE_WEIGHT or row.index is None:
                continue
            is_set_now = row.role == "average" or (row.slot and not self._rule().kernel)
            # A weight that the present trace has created gets its value only afterwards.
            if is_set_now and state.replicas[0].buffers[row.index].weight.is_initialized():
                following.restart(entry, state)

    def _take_over(self, built: _Built, state: State) -> None:
        self._built, self._state = built, state
        self._follower.bind(state, built.variables)
        self._skips.bind([each[SQUARE_SUMS.role] for each in state.replicas], built.variables)
        self._groups.bind(state)
        self._exclusions.bind(state["exclusions"])
        self._begin_run().variable = state[assignments.ROLE]
        positional = [each.positional for each in state.entries if each.positional is not None]
        averages = state.positional("average") if self.use_ema else None
        self._finish_build(built.variables, positional, averages)
        self._keeper.finish_build()

    def _selectors(self) -> list[Selector]:
        return [*self._exclusions.selectors, *(group.selector for group in self._groups.all)]

    def _begin_run(self) -> Assignments:
        """At the build, a load or `fit`. From then on, assignments are part of the state."""
        if self._assignments is None:
            names = dict.fromkeys([*self._ARGUMENTS, *arguments.OF_KERAS])
            numbers = [name for name in names if isinstance(self._check_of(name), arguments.Real)]
            self._assignments, self._groups.run_has_begun = Assignments(self, numbers), True
        return self._assignments

    def _hyperparameters(self) -> dict[str, Any]:
        """By the rule's names: a number, a flag, or a source that the step asks."""
        own = {name: getattr(self, name) for rule in self._rules() for name in rule.arguments}
        return planning.common_hyperparameters(self) | own

    def _usable(self, state_dtype: str) -> str:
        state_dtype = arguments.one_of("state_dtype", state_dtype, STATE_DTYPES)
        if state_dtype not in (usable := self._state_dtypes()):
            raise ValueError(
                f"This {type(self).__name__} cannot keep its state in {state_dtype!r}. "
                f"`state_dtype` must be one of {', '.join(map(repr, usable))}."
            )
        return state_dtype

    def _choose(
        self, variable: Any, under_xla: bool = False, rule: Rule | None = None
    ) -> selection.Choice:
        if variable_state.is_overwritten(variable):
            return selection.OVERWRITE
        requested, name, rule = self.implementation, path_of(variable), rule or self._rule()

        def choose(copy: tf.Variable) -> selection.Choice:
            if not copy.shape.is_fully_defined():
                return selection.without_shape(requested, name)
            if rule.kernel is None:
                return selection.without_kernel(requested, rule.name, copy.device)
            return selection.choose(requested, name, copy.dtype, copy.device, under_xla)

        # Replicas must round alike, so one on the portable path takes all of them there.
        choices = list(map(choose, copies_of(variable)))
        return next((each for each in choices if each is not selection.NATIVE), choices[0])

    def _layout(self) -> Layout:
        def started(slot: Slot) -> Slot:
            if not isinstance(name := slot.initial, str):
                return slot
            return replace(slot, initial=arguments.finite(name, getattr(self, name)))

        rule, window = self._rule(), self.gradient_accumulation_steps or 1
        runs = [{name: started(slot) for name, slot in run.items()} for run in self._slots()]
        self._require_fit_of_exchange()
        exchange = self._exchange()
        return Layout(
            *(rule.name, runs, self.use_ema, window, self.lazy),
            *(self.state_dtype, self.master_weights, self.accumulator_dtype),
            exchange=exchange.name,
            own_state=exchange.own_state,
            own_weights=exchange.own_weights,
            slot_prefix="" if rule.kernel else "slot_",
            sharding=self._sharding() if self.shard_state else None,
        )

    def _exchange(self) -> Exchange:
        given, sharding = self.exchange, self._state.layout.sharding
        if isinstance(given, Quantized):
            return QuantizedSum(given.bits, self.lazy)
        if isinstance(given, LocalUpdates):
            outer = given.outer_learning_rate, given.outer_momentum
            return Rounds(given.every, given.sparsity, *outer, self._follow())
        return Sharded(self._state.buckets, sharding) if sharding else AllReduce()

    def _require_fit_of_exchange(self) -> None:
        if self.exchange is None:
            return
        name = type(self.exchange).__name__
        if self.shard_state:
            raise ValueError(
                f"`{name}` cannot be combined with sharded state, which has an exchange of its "
                "own. Leave out `shard_state`, or `exchange`."
            )
        if self.use_ema and isinstance(self.exchange, LocalUpdates):
            raise ValueError(
                f"`{name}` cannot be combined with `use_ema`: each replica would average weights "
                "of its own."
            )

    def _sharding(self) -> Sharding:
        obstacle = "`lazy=True` goes by rows, which shards cut through" if self.lazy else None
        if obstacle := obstacle or self._CANNOT_SHARD:
            raise ValueError(f"{type(self).__name__} cannot take `shard_state=True`: {obstacle}.")
        return Sharding(self._communicator.size, self._communicator.rank)

    def _settle_formats(self, grads: dict[int, Any]) -> None:
        """Only gradients tell which variables are updated by rows, which blocks cut through."""
        built = self._built
        sparse = {i for i, each in grads.items() if isinstance(each, tf.IndexedSlices)}
        sparse = set() if self._communicator.sparse_as_dense else sparse

        def settle(by_replica: Sequence[tuple[set[int], set[int]]]) -> None:
            tables, seen = (set().union(*each) for each in zip(*by_replica, strict=True))
            in_strategy = _compat.in_strategy_of(self)
            with tf.init_scope(), in_strategy:
                settle_formats(self._state.entries, built.variables, tables, seen)
            built.formats_are_open = False

        if built.formats_are_open:
            present = {index for index, each in grads.items() if each is not None}
            self._communicator.merge_call(settle, (sparse, present))
        if self.lazy and (late := sparse & self._state.in_blocks()):
            raise ValueError(
                f"Variable '{path_of(built.variables[min(late)])}' has 8-bit slots and now a "
                "sparse gradient, so `lazy=True` cannot update its rows alone. Put it in a group "
                "with `state_dtype='bfloat16'`."
            )
