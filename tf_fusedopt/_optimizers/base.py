"""The base of the fused optimizers: Keras's interface, on top of a fused step."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import keras
import tensorflow as tf

from tf_fusedopt import _compat, _compat_saving, _keras_2
from tf_fusedopt._exchange.allreduce import AllReduce, Local
from tf_fusedopt._exchange.communicator import (
    Communicator,
    current_communicator,
    first_replica_of,
    running_horovod_ranks,
)
from tf_fusedopt._exchange.protocol import Exchange, run_step
from tf_fusedopt._exchange.sharded import Sharded
from tf_fusedopt._ops import selection
from tf_fusedopt._ops.interface import Settings, Source
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._ops.views import View
from tf_fusedopt._optimizers import (
    agreement,
    arguments,
    assignments,
    hyperparameters,
    planning,
    summary,
)
from tf_fusedopt._optimizers.assignments import Assignments
from tf_fusedopt._optimizers.exclusions import Exclusions
from tf_fusedopt._optimizers.groups import ONE, Group, Groups
from tf_fusedopt._optimizers.hyperparameters import is_set, is_source
from tf_fusedopt._optimizers.keeper import Keeper
from tf_fusedopt._optimizers.public import refuse_horovods_wrapper, refuse_overrides
from tf_fusedopt._optimizers.selector import Selector
from tf_fusedopt._state import checkpoint, listing
from tf_fusedopt._state import variables as variable_state
from tf_fusedopt._state.allocator import allocate, settle_formats
from tf_fusedopt._state.header import Header
from tf_fusedopt._state.layout import COUNTS, STATISTICS, Layout, Slot, rows_of
from tf_fusedopt._state.precision import STATE_DTYPES
from tf_fusedopt._state.saved import Held
from tf_fusedopt._state.shards import Sharding
from tf_fusedopt._state.state import State, build_state
from tf_fusedopt._state.table import Row
from tf_fusedopt._state.variables import copies_of, path_of
from tf_fusedopt._step import counts, deferral, early
from tf_fusedopt._step.gradients import densified
from tf_fusedopt._step.intake import for_another_graph, take_gradients
from tf_fusedopt._step.loss_scale import DynamicLossScale
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Request
from tf_fusedopt._step.resident import ResidentGradients


@dataclass(eq=False)
class _Built:
    """What is known of the variables. Keras and TensorFlow do not try to save a plain object."""

    variables: list[Any]
    index_of: dict[Hashable, int]
    choices: list[selection.Choice]
    native: set[int]
    hyperparameters: list[str]  # Their order in the state.
    once_set: set[str] = field(default_factory=set)  # Arguments that were not always 0 or None.
    traced: bool = False
    sparse: set[int] = field(default_factory=set)
    regularizer_paths: dict[int, str] = field(default_factory=dict)
    measures: bool = False
    formats_are_open: bool = False  # Until the first step: see `_settle_formats`.
    under_xla: bool = False  # Whether `choices` are those for XLA.
    resident: ResidentGradients = field(default_factory=ResidentGradients)


class FusedOptimizer(_compat_saving.CheckpointedOptimizer):
    """A subclass names its rule, and stores its own arguments.

    docs/api.md describes the arguments that all fused optimizers share.
    """

    lazy = False
    # The subclass's own arguments. Each assignment is checked, and `get_config` saves them.
    _ARGUMENTS: ClassVar[arguments.Checks] = {}
    # Whether the slot named "momentum" sums steps, and so must follow a change of the rate.
    _MOMENTUM_HOLDS_THE_RATE = False
    # Why it cannot take `shard_state=True`, if it cannot.
    _CANNOT_SHARD: str | None = None
    # Replicas that no `tf.distribute` scope provides.
    _communicator: Communicator | None = None
    _assignments: Assignments | None = None  # Once the run has begun.
    _built: _Built

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        refuse_horovods_wrapper(cls)

    def __init__(
        self,
        learning_rate: Any,
        *,
        regularizer: Any = None,
        decay_regularized: bool = False,
        accumulation_reduction: str = "mean",
        skip_nonfinite: bool | None = None,
        implementation: str = "auto",
        state_dtype: str = "float32",
        master_weights: str = "float32",
        accumulator_dtype: str = "float32",
        shard_state: bool = False,
        exclusions: dict[str, Any] | None = None,
        groups: Sequence[dict[str, Any]] | None = None,
        **keras_arguments: Any,
    ) -> None:
        refuse_overrides(type(self))
        for name in keras_arguments.keys() & arguments.OF_KERAS.keys():
            keras_arguments[name] = self._checked(name, keras_arguments[name])
        ema_momentum = keras_arguments.pop("ema_momentum", 0.99)  # Keras takes only a number.
        super().__init__(arguments.learning_rate(learning_rate), **keras_arguments)
        self.ema_momentum, self._groups = ema_momentum, Groups(groups)
        self.regularizer, self.decay_regularized = regularizer, decay_regularized
        self.accumulation_reduction, self.skip_nonfinite = accumulation_reduction, skip_nonfinite
        self.implementation = implementation
        self.state_dtype, self.master_weights = state_dtype, master_weights
        self.accumulator_dtype = accumulator_dtype
        self._strategy = tf.distribute.get_strategy()
        self.shard_state, self._first_replica = shard_state, first_replica_of(self._strategy)
        self._exclusions, self._keeper = Exclusions(exclusions), Keeper(self)
        with tf.init_scope():
            self._state = State(Layout("", (), False, 1, False), allocate(STATISTICS))

    def __str__(self) -> str:
        return _keras_2.describe(self)

    def __setattr__(self, name: str, value: Any) -> None:
        if self._check_of(name) is None:
            super().__setattr__(name, value)
        elif "_built" in vars(self):
            self._reassign(name, self._checked(name, value))
        else:
            # Untracked: Keras would take a source's variable for a part of the positional state.
            self.__dict__[name] = self._checked(name, value)
        if self._assignments is not None:
            self._assignments.note(name)

    def _check_of(self, name: str) -> arguments.Check | None:
        return (
            self._ARGUMENTS.get(name) or arguments.COMMON.get(name) or arguments.OF_KERAS.get(name)
        )

    def _checked(self, name: str, value: Any) -> Any:
        check = self._check_of(name)
        if check is None or (isinstance(check, arguments.Real) and is_source(value)):
            return value
        return check(name, value)

    def _reassign(self, name: str, value: Any) -> None:
        built, old = self._built, vars(self).get(name)
        if is_set(old):
            built.once_set.add(name)
        is_real = isinstance(self._check_of(name), arguments.Real)
        only_a_number = is_real and name in built.once_set and not any(map(is_source, (old, value)))
        before = self._held_by_traces() if built.traced and not (only_a_number and old) else None
        self.__dict__[name] = value
        try:
            if before is not None and self._held_by_traces() != before:
                raise ValueError("The step was traced without it. Create a new optimizer.")
        except ValueError as error:
            self.__dict__[name] = old
            raise ValueError(f"`{name}` cannot change from {old!r} to {value!r}. {error}") from None
        numbers = hyperparameters.numbers_in(self._hyperparameters(), built.hyperparameters)
        variable_state.assign_copies(self._state[hyperparameters.ROLE], numbers)

    def _held_by_traces(self) -> tuple[Any, ...]:
        """All that a traced step holds as a constant."""
        plan, values = self._plan(Communicator(), loss_scale=None), self._hyperparameters()
        for index, variable in enumerate(plan.variables):
            variable.lazy &= index in plan.sparse
        return (
            *(plan, self._exchange(self._world_size()), self.skip_nonfinite, self.implementation),
            hyperparameters.flags_in(values),
            {name: id(value) for name, value in values.items() if is_source(value)},
        )

    def _uses(self, name: str) -> bool:
        """Whether an argument is not 0 or None, or has not always been since the build."""
        return is_set(getattr(self, name)) or name in self._once_set

    @property
    def _once_set(self) -> set[str]:
        return self._built.once_set if "_built" in vars(self) else set()

    def _hyperparameters(self) -> dict[str, Any]:
        """By the rule's names: a number, a flag, or a source that the step asks."""
        own = {name: getattr(self, name) for rule in self._rules() for name in rule.arguments}
        return planning.common_hyperparameters(self) | own

    def _rule(self) -> Rule:
        raise NotImplementedError

    def _rules(self) -> Sequence[Rule]:
        """All that its variables may take."""
        return (self._rule(),)

    def _rule_of(self, variable: Any) -> Rule | None:
        """For a variable that takes another rule than `_rule()`."""
        return None

    def _slot_runs(self) -> tuple[tuple[Slot, ...], ...]:
        """The slots, grouped as the stock optimizer creates them."""
        return (tuple(map(Slot, self._rule().slots)),)

    def _state_dtypes(self) -> Sequence[str]:
        """The formats with which the rule still does its job."""
        return STATE_DTYPES

    def _usable(self, state_dtype: str) -> str:
        state_dtype = arguments.one_of("state_dtype", state_dtype, STATE_DTYPES)
        if state_dtype not in (usable := self._state_dtypes()):
            raise ValueError(
                f"This {type(self).__name__} cannot keep its state in {state_dtype!r}. "
                f"`state_dtype` must be one of {', '.join(map(repr, usable))}."
            )
        return state_dtype

    def _more_rows(self, variables: Sequence[Any]) -> Sequence[Row]:
        """State that is no slot. A step finds a row with no index in `replica.state[role]`."""
        return ()

    def _exchange(self, replicas: int) -> Exchange:
        if sharding := self._state.layout.sharding:
            return Sharded(self._state.buckets, sharding)
        return Local() if replicas == 1 else AllReduce()

    def _sharding(self) -> Sharding:
        obstacle = "`lazy=True` goes by rows, which shards cut through" if self.lazy else None
        if obstacle := obstacle or self._CANNOT_SHARD:
            raise ValueError(f"{type(self).__name__} cannot take `shard_state=True`: {obstacle}.")
        rank = self._communicator.rank if self._communicator else self._first_replica
        return Sharding(self._world_size(), rank)

    def _settings(self, skip_nonfinite: bool) -> Settings:
        window, frequency = self.gradient_accumulation_steps, self.ema_overwrite_frequency
        clip = planning.clip_of(self, self._once_set)
        return Settings(self._rule(), clip, skip_nonfinite, window or 1, frequency or 0)

    def _skips_by_default(self) -> bool:
        return self.loss_scale_factor is not None or _compat.called_by_keras_loss_scaling(self)

    @property
    def skipped_steps(self) -> tf.Tensor:
        """How many updates were skipped for inf or NaN."""
        return tf.convert_to_tensor(self._state["skipped_steps"])

    @property
    def grad_norm(self) -> tf.Tensor | None:
        """The last update's global norm before clipping, or None if steps do not compute it."""
        measures = self.built and self._built.measures
        return tf.convert_to_tensor(self._state["grad_norm"]) if measures else None

    @property
    def bytes_sent(self) -> tf.Tensor:
        """The payload that this replica handed to collectives in the last update."""
        return tf.convert_to_tensor(self._state["bytes_sent"])

    @property
    def learning_rate(self) -> Any:
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if not tf.is_tensor(value):
            value = arguments.learning_rate(value)
        old = self._rate_source
        if (
            self.built
            and self._built.traced
            and value is not old
            and (callable(value) or callable(old))
        ):
            raise ValueError(
                f"`learning_rate` cannot change from {old!r} to {value!r}. Once a step has been "
                "traced, only a number can take a number's place. Create a new optimizer."
            )
        keras.optimizers.Optimizer.learning_rate.fset(self, value)
        self._keeper.note_new_rate()

    def exclude_from_weight_decay(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Switches off `weight_decay` and `regularizer` for some variables. Calls add up.

        Args:
            var_list: Variables.
            var_names: Regular expressions. Each is searched in `variable.name`, or in
                `variable.path` if it holds a `/`.
        """
        self._exclusions.decay.add(var_list, var_names)

    def add_group(
        self,
        var_list: Iterable[Any] | None = None,
        var_names: Iterable[str] | None = None,
        learning_rate_scale: float = ONE,
        weight_decay_scale: float = ONE,
        state_dtype: str | None = None,
    ) -> Group:
        """Gives some variables their own scales of the rate and the decay, which can change later.

        Call it before the optimizer is built. Where groups overlap, the later call wins for each
        option that it gives.

        Args:
            var_list, var_names: As in `exclude_from_weight_decay`.
            learning_rate_scale: At 0 the weights stay as they are, while the slots advance.
            weight_decay_scale: Scales `weight_decay` and `regularizer`, but no layer's regularizer.
            state_dtype: The format of the group's slots, in the place of the optimizer's.
        """
        scales = learning_rate_scale, weight_decay_scale
        format = None if state_dtype is None else self._usable(state_dtype)
        return self._groups.add(var_list, var_names, scales, format)

    @property
    def groups(self) -> tuple[Group, ...]:
        """In the order of the calls of `add_group`."""
        return tuple(self._groups.all)

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Any]) -> None:
        if self.built:
            return
        given, replica = list(var_list), tf.distribute.get_replica_context()
        if replica is not None and replica.num_replicas_in_sync > 1:
            # Inside a replica, a checkpoint that waits for the slots would restore one copy only.
            replica.merge_call(lambda _: self._build(given))
        else:
            self._build(given)

    def _build(self, given: Sequence[Any]) -> None:
        distinct = {self._key(each): variable_state.checked(each) for each in given}
        variables = list(distinct.values())
        variable_state.require_mirrored(variables, self._strategy)
        in_strategy = self._in_strategy()
        with tf.init_scope(), in_strategy:
            choices = [self._choose(variable) for variable in variables]
            for selector in self._selectors():
                selector.find_places(self._keeper.model())
            excluded, layout = self._exclusions.row(variables, self._key), self._layout()
            native = {i for i, choice in enumerate(choices) if choice is selection.NATIVE}
            sends = bool(self._communicator or layout.own_slots or layout.sharding)
            members = self._groups.members(variables, self._key)
            formats = list(map(self._usable, self._groups.state_dtypes(members, self.state_dtype)))
            rows = [*rows_of(layout, variables, sends, formats), excluded]
            rows += self._more_rows(variables)
            variable_state.require_fixed_shapes(variables, {row.index for row in rows})
            values = self._hyperparameters()
            rows += [hyperparameters.row_for(values), *self._groups.rows()]
            rows += [COUNTS] * (layout.window > 1) + [self._begin_run().row()]
            state = build_state(
                self.name, layout, self._state.entries, rows, variables, native, self._micro_step
            )
            index_of = {key: index for index, key in enumerate(distinct)}
            built = _Built(variables, index_of, choices, native, list(values))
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

    def _take_over(self, built: _Built, state: State) -> None:
        self._built, self._state = built, state
        self._groups.bind(state)
        self._exclusions.bind(state["exclusions"])
        self._begin_run().variable = state[assignments.ROLE]
        positional = [each.positional for each in state.entries if each.positional is not None]
        averages = state.positional("average") if self.use_ema else None
        self._finish_build(built.variables, positional, averages)
        self._keeper.finish_build()

    def _selectors(self) -> list[Selector]:
        return [*self._exclusions.selectors, *(group.selector for group in self.groups)]

    def _begin_run(self) -> Assignments:
        """At the build, a load or `fit`. From then on, assignments are part of the state."""
        if self._assignments is None:
            names = dict.fromkeys([*self._ARGUMENTS, *arguments.OF_KERAS])
            numbers = [name for name in names if isinstance(self._check_of(name), arguments.Real)]
            self._assignments, self._groups.run_has_begun = Assignments(self, numbers), True
        return self._assignments

    def _weights_were_replaced(self) -> None:
        """By a file whose state it cannot use."""

    def _keeping_assignments(self, load: Callable[[], None]) -> None:
        values, scales = self._begin_run().values(), dict(self._groups.assigned)
        load()
        self._begin_run().assign(values)
        for place, scale in scales.items():
            self._groups.assign(*place, scale)

    def _choose(self, variable: Any, under_xla: bool = False) -> selection.Choice:
        if variable_state.is_overwritten(variable):
            return selection.OVERWRITE
        choices = [
            selection.choose(
                self.implementation, path_of(variable), copy.dtype, copy.device, under_xla
            )
            if copy.shape.is_fully_defined()
            else selection.without_shape(self.implementation, path_of(variable))
            for copy in copies_of(variable)
        ]
        # Replicas must round alike, so one on the portable path takes all of them there.
        return next((each for each in choices if each is not selection.NATIVE), choices[0])

    def _layout(self) -> Layout:
        window = self.gradient_accumulation_steps or 1
        formats = self.state_dtype, self.master_weights, self.accumulator_dtype
        return Layout(
            self._rule().name,
            self._slot_runs(),
            self.use_ema,
            window,
            self.lazy,
            *formats,
            sharding=self._sharding() if self.shard_state else None,
        )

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

    def _apply(
        self,
        grads: Sequence[Any],
        variables: Iterable[Any] | None,
        loss_scale: DynamicLossScale | None,
        count: Any,
    ) -> None:
        if len(grads) == 0:
            return
        count = counts.offered_to(self) if count is None else count
        count = None if count is None else counts.checked(count)
        communicator = self._communicator or current_communicator(self._strategy)
        self._keeper.settle()
        indices = self._indices_for(grads, variables)
        for selector in self._selectors():
            selector.warn_of_lost()
        built, exchange = self._built, self._exchange(communicator.size)
        chosen = [built.variables[index] for index in indices]
        if later := deferral.current(self._communicator):
            built.measures = self._plan(communicator, loss_scale).settings.measures
            sent = [*for_another_graph(grads, chosen, later.will_write()), count]
            later.add(lambda got: self._apply(got[:-1], chosen, loss_scale, got[-1]), sent, chosen)
            return
        self._settle_formats(communicator, dict(zip(indices, grads, strict=True)))
        agreement.begin_step(communicator, self, grads, chosen, built.native, self._state.in_blocks)
        under_xla = _compat.is_traced_for_xla(tf.compat.v1.get_default_graph())
        if under_xla != built.under_xla:
            built.choices = [self._choose(variable, under_xla) for variable in built.variables]
            built.under_xla = under_xla
        plan = self._plan(communicator, loss_scale)
        is_alone = type(communicator) is Communicator and not isinstance(exchange, Local)
        if is_alone and running_horovod_ranks() > 1:
            raise ValueError(
                f"Horovod runs with several ranks, but {type(self).__name__} would train alone. "
                "Wrap it in `tf_fusedopt.horovod.DistributedOptimizer`."
            )
        if not isinstance(exchange, Local):
            variable_state.require_sendable(built.variables)
        replicas = self._state.replicas
        checks: list[tf.Tensor] = []
        buffers = replicas[communicator.position()].buffers
        given = list(zip(indices, grads, strict=True))
        gradients = take_gradients(
            given, built.variables, buffers, checks, plan.settings.window > 1
        )
        if communicator.sparse_as_dense:
            gradients = [densified(each, buffers[each.index], checks) for each in gradients]
        if early.is_large(buffers, gradients):
            # A check that a gradient flows through would hold all buckets back for the last.
            checks = [each for each in checks if isinstance(each, tf.Operation)]
        if under_xla and plan.settings.needs_global_norm and plan.settings.window == 1:
            built.resident.keep(buffers, gradients)
        rate = hyperparameters.scalar_from("learning_rate", self.learning_rate, None)
        state = replicas[communicator.position()]
        with tf.device(state.device):
            numbers = hyperparameters.read(
                self._hyperparameters(),
                built.hyperparameters,
                state[hyperparameters.ROLE],
                self._micro_step,
            )
        built.traced |= not tf.executing_eagerly()
        built.sparse.update(each.index for each in gradients if each.source == Source.SPARSE)
        built.regularizer_paths |= summary.regularizer_paths(gradients, built.variables)
        built.measures = plan.settings.measures
        communicator.merge_call(
            functools.partial(run_step, plan, exchange, communicator, replicas),
            Request(gradients, rate, numbers, checks, count if self._takes_count else None),
        )

    def _settle_formats(self, communicator: Communicator, grads: dict[int, Any]) -> None:
        """Only gradients tell which variables are updated by rows, which blocks cut through."""
        built = self._built
        sparse = {i for i, each in grads.items() if isinstance(each, tf.IndexedSlices)}
        sparse = set() if communicator.sparse_as_dense else sparse

        def settle(by_replica: Sequence[tuple[set[int], set[int]]]) -> None:
            tables, seen = (set().union(*each) for each in zip(*by_replica, strict=True))
            in_strategy = self._in_strategy()
            with tf.init_scope(), in_strategy:
                settle_formats(self._state.entries, built.variables, tables, seen)
            built.formats_are_open = False

        if built.formats_are_open:
            present = {index for index, each in grads.items() if each is not None}
            communicator.merge_call(settle, (sparse, present))
        if self.lazy and (late := sparse & self._state.in_blocks()):
            raise ValueError(
                f"Variable '{path_of(built.variables[min(late)])}' has 8-bit slots and now a "
                "sparse gradient, so `lazy=True` cannot update its rows alone. Put it in a group "
                "with `state_dtype='bfloat16'`."
            )

    def _in_strategy(self) -> contextlib.AbstractContextManager[Any]:
        return contextlib.nullcontext() if tf.distribute.has_strategy() else self._strategy.scope()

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
        if skip_nonfinite is None:
            skip_nonfinite = communicator.size > 1 or bool(loss_scale) or self._skips_by_default()
        settings = self._settings(skip_nonfinite)
        built = self._built
        plans = planning.plan_variables(
            self, settings, built.variables, built.choices, self._rule_of, built.once_set
        )
        for index in self._state.in_blocks():
            plans[index].lazy = False
        divisor = self.loss_scale_factor or 1.0
        if self.accumulation_reduction == "mean":
            divisor *= settings.window
        if communicator.averages:
            divisor *= communicator.size
        return Plan(settings, plans, divisor, loss_scale, built.sparse)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        raise NotImplementedError(
            "A fused optimizer updates all variables together. Call `apply(grads, variables)`."
        )

    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """With `use_ema`, replaces the variables by their averages, once there are any."""
        if not (self.use_ema and self.built):
            return
        indices = [self._index_of(variable) for variable in var_list]
        for replica in self._state.replicas:
            has_averages = replica["micro_step"] >= self._layout().window
            for buffers in (replica.buffers[index] for index in indices):
                if buffers.average is not None:
                    view = View(buffers)
                    with tf.device(buffers.device):
                        view.write_weight(
                            tf.where(has_averages, buffers.average, view.read_weight())
                        )

    def summary(self, print_fn: Callable[[str], object] | None = print) -> str:
        """Prints and returns a table of each variable's path, state, decay and transport.

        Whether a regularizer is fused is known once a step has been traced.
        """
        if not self.built:
            raise ValueError("`summary()` needs a built optimizer. Train it, or call `build`.")
        plan, replicas = self._plan(Communicator(), loss_scale=None), self._world_size()
        built, exchange = self._built, self._exchange(replicas)
        text = summary.table(
            built.variables,
            plan,
            exchange,
            self._state,
            built.regularizer_paths,
            replicas,
            is_set(self.weight_decay),
            self._groups.describe() if self.groups else (),
        )
        if print_fn is not None:
            print_fn(text)
        return text

    def _world_size(self) -> int:
        return (
            self._communicator.size if self._communicator else self._strategy.num_replicas_in_sync
        )

    def _held(self) -> Held:
        with tf.init_scope():
            # `tf.saved_model.save` asks from inside a graph, where there are no values.
            micro_step = int(copies_of(self._micro_step)[0]) if tf.executing_eagerly() else 0
        header = Header.describe(
            self._layout(), self._strategy, self._world_size(), self.built, micro_step
        )
        return Held(
            header, self._state, self._positional, self._built.variables if self.built else ()
        )

    @property
    def variables(self) -> list[keras.Variable]:
        """Stock Keras's state in its order, and then the masters, marks and groups, if any."""
        return [*self._positional, *listing.listed_of(self._state.entries)]

    def set_weights(self, weights: Sequence[Any]) -> None:
        if not self.built:
            raise ValueError("`set_weights()` needs a built optimizer. Call `build(variables)`.")
        listing.assign_list(self.name, self._state.entries, self._positional, list(weights))
        self._keeper.forget()

    def save_own_variables(self, store: Any) -> None:
        self._keeper.save(store)

    def load_own_variables(self, store: Any) -> None:
        self._keeper.load(store)

    def _state_in_checkpoint(self, is_exported: bool) -> Mapping[str, Any]:
        if not is_exported:
            return self._keeper.in_checkpoint()
        values = self._hyperparameters().items()
        sources = {n: v for n, v in values if isinstance(v, keras.Variable | tf.Variable)}
        resident = self._built.resident.variables if self.built else {}
        return checkpoint.exported(self._held(), sources | resident)

    def _restore(self, restoration: _compat_saving.Restoration) -> None:
        self._keeper.restore(restoration)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config.update({name: getattr(self, name) for name in (*self._ARGUMENTS, *arguments.COMMON)})
        config = {
            name: hyperparameters.serialize(value)
            for name, value in config.items()
            if name != "regularizer"
        }
        config["regularizer"] = self.regularizer and keras.regularizers.serialize(self.regularizer)
        if exclusions := self._exclusions.get_config():
            config["exclusions"] = exclusions
        if self.groups:
            config["groups"] = self._groups.get_config()
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> FusedOptimizer:
        sources = {
            name: keras.saving.deserialize_keras_object(value, custom_objects)
            for name, value in config.items()
            if isinstance(value, dict) and "class_name" in value
        }
        return cls(**config | sources)


class LayerwiseOptimizer(FusedOptimizer):
    """The base of the rules that scale each variable's step by a trust ratio."""

    def exclude_from_layer_adaptation(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Fixes some variables' trust ratio at 1. Arguments as in `exclude_from_weight_decay`."""
        self._exclusions.adaptation.add(var_list, var_names)
