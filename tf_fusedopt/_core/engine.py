"""The inside of a fused optimizer: its config, its rule, its state, and what builds that state.

The Keras class in optimizer.py owns one engine, and the rest of the package works with that.
stepping.py takes its steps, and deferred_restore.py decides when saved state is loaded into it.

A rule is an update formula with its slots, the state of each variable. An exchange decides what
replicas send each other, and a communicator runs the collectives, like a process group. A `Layout`
says which state exists, a `StateSpec` describes one tensor of it, and its "role" is that tensor's
name, such as "momentum". A `Plan` holds the settings of one step. A "source" is a hyperparameter
that is a variable, a callable or a schedule.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable, Hashable, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.interface import Choice, Clip, Monitoring, Settings
from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._backends.rule import STATE_DTYPES, Rule
from tf_fusedopt._backends.views import View
from tf_fusedopt._compat import keras_internals, tf_internals
from tf_fusedopt._core import assignments, fan_in, hyperparameters, planning
from tf_fusedopt._core.assignments import Assignments
from tf_fusedopt._core.config import Config
from tf_fusedopt._core.deferred_restore import DeferredRestore
from tf_fusedopt._core.groups import ParameterGroups
from tf_fusedopt._core.hyperparameters import is_dynamic, is_set
from tf_fusedopt._distributed import world
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.exchanges.base import Exchange
from tf_fusedopt._saving.header import Header
from tf_fusedopt._saving.resuming import Run
from tf_fusedopt._saving.state_dict import LiveState
from tf_fusedopt._state import layout as layouts
from tf_fusedopt._state import variables as variable_state
from tf_fusedopt._state import weight_tracking
from tf_fusedopt._state.allocator import settle_formats
from tf_fusedopt._state.layout import Layout
from tf_fusedopt._state.specs import Saved, StateSpec
from tf_fusedopt._state.state import State, build_state
from tf_fusedopt._state.variables import assign_copies, copies_of, is_overwritten, path_of
from tf_fusedopt._step import deferred_apply, statistics
from tf_fusedopt._step.loss_scale import DynamicLossScale
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.resident import ResidentGradients
from tf_fusedopt._step.token_counts import CountSources

# All live engines. A layer's `set_weights` searches them for the optimizers of its weights.
ENGINES: weakref.WeakSet[Engine] = weakref.WeakSet()

# How an error describes the fields of `Layout` that do not simply match an argument.
_LAYOUT_FIELD_WORDS = {
    "rule": "formula or set of slots",
    "variable_rules": "formula or set of slots",
    "matrices": "choice of matrices",
    "initial_values": "initial value of a slot",
    "accumulation_steps": "`gradient_accumulation_steps`",
    "exchange": "`exchange` or `shard_state`",
    "has_replica_state": "`exchange`",
    "has_replica_weights": "`exchange`",
    "sharding": "division into shards",
}


def unknown_variable(variable: Any, optimizer: keras.optimizers.Optimizer) -> ValueError:
    return ValueError(
        f"Unknown variable '{path_of(variable)}': optimizer '{optimizer.name}' was built for other "
        "variables. Call `build` with all variables first, or create a new optimizer."
    )


class Algorithm(Protocol):
    """What an optimizer's class decides, from its present arguments."""

    @property
    def chooses_matrices(self) -> bool:
        """Whether `matrices` depends on more than the config, so that its result must be saved."""

    def rule(self, variable: Any = None) -> Rule:
        """The rule for `variable`. Without one, the main rule, which names the saved state."""

    def matrices(self, variables: Sequence[Any]) -> Sequence[Matrix | None]:
        """How each variable is seen, if it is updated as a matrix. Called once, at the build."""

    def exchange(self) -> Exchange:
        """What the replicas send each other. Raises `ValueError` if the arguments conflict."""

    def check(self, variables: Sequence[Any]) -> None:
        """Raises if the variables cannot be trained. Called before the build and each `plan`."""


class EvalWeights(Protocol):
    """Switches a model between its training weights and those for evaluation (schedule-free)."""

    def is_active(self) -> bool:
        """Whether the model holds the weights for evaluation."""

    def enter(self, saves_training_weights: bool) -> bool:
        """Switches to the weights for evaluation, and returns whether any changed.

        With `saves_training_weights`, `leave` restores the training weights bit for bit.
        """

    def leave(self) -> None: ...


class RunningFit(Protocol):
    @property
    def model(self) -> keras.Model: ...

    @property
    def first_epoch(self) -> int: ...


@dataclasses.dataclass(eq=False)
class Built:
    """What is known once there are variables, and what the steps have found out since."""

    variables: list[Any]
    index_of: dict[Hashable, int]
    layout: Layout
    hyperparameter_names: list[str]  # In their order in the state.
    # Per variable: whether native kernels or plain ops run its rule, and which run its exchange.
    choices: list[tuple[Choice, Choice]]
    formats_are_open: bool  # Whether the first step has yet to pick some slots' storage format.
    under_xla: bool = False  # Whether `choices` are those for XLA.
    traced: bool = False
    settings: Settings | None = None  # Those of the last step that ran eagerly, or was traced.
    skips_alone: bool = False  # Whether a replica skips a local update without the others.
    # The indices of the variables that have had a sparse gradient.
    sparse: set[int] = dataclasses.field(default_factory=set)
    # For `summary()`: whether each variable's regularizer was fused, or why not.
    regularizer_status: dict[int, str] = dataclasses.field(default_factory=dict)
    synchronize: Callable[[], None] | None = None  # Traced at its first use.
    # Variables that keep large CPU gradients in the same memory from step to step, under XLA.
    resident: ResidentGradients = dataclasses.field(default_factory=ResidentGradients)


class Engine:
    """Holds the parts of one fused optimizer.

    It is a plain object, so Keras and TensorFlow do not try to save what it holds.
    """

    def __init__(
        self,
        optimizer: keras.optimizers.Optimizer,
        config: Config,
        algorithm: Algorithm,
        groups: ParameterGroups,
    ) -> None:
        self.optimizer, self.base = optimizer, keras_internals.KerasBase(optimizer)
        self.config, self.algorithm, self.groups = config, algorithm, groups
        self.strategy = tf.distribute.get_strategy()
        self.communicator = world.communicator_under(self.strategy)
        self.built: Built | None = None
        with tf.init_scope(), tf_internals.unchecked_numerics():
            self.state = State.before_build(layouts.STATISTICS)
        self.restore = DeferredRestore(self)
        self.eval_weights: EvalWeights | None = None
        self.weight_tracker = weight_tracking.WeightTracker(self._is_in_eval_mode)
        self.token_counts = CountSources()
        self.model: Callable[[], keras.Model | None] = lambda: None  # The model compiled with it.
        self._matrices: dict[Hashable, Matrix | None] = {}  # By the variable's key.
        self.matrices_in_config: Any = None  # An earlier optimizer's choice, from its config.
        self.fit: RunningFit | None = None  # The call of `Model.fit` that is training it.
        # Whether Keras's loss-scale wrapper is around it. The step must then check for NaN itself:
        # that wrapper checks only one replica, and passes on 0/0 once its scale has fallen to zero.
        self.is_scaled_by_keras = False
        # Consecutive skipped updates in `fit`, other than those that lowered the loss scale.
        self.skips_in_a_row = 0.0
        self.monitoring = Monitoring.OFF
        # Lets a monitor see the weights before a first step that also builds the optimizer.
        self.after_build: Callable[[], None] | None = None
        self._assignments: Assignments | None = None
        ENGINES.add(self)

    @property
    def is_built(self) -> bool:
        return self.built is not None

    @property
    def first_epoch(self) -> int:
        return self.fit.first_epoch if self.fit else 0

    @property
    def takes_token_count(self) -> bool:
        return (
            self.config.accumulation_steps > 1 and self.config["accumulation_reduction"] == "mean"
        )

    def require_built(self) -> Built:
        assert self.built is not None
        return self.built

    def index_of(self, variable: Any) -> int:
        index = self.require_built().index_of.get(self.base.key_of(variable))
        if index is None:
            raise unknown_variable(variable, self.optimizer)
        return index

    def matrix_of(self, variable: Any) -> Matrix | None:
        return self._matrices.get(self.base.key_of(variable))

    def saved_fan_in_axes(self, variables: Sequence[Any]) -> list[tuple[int, ...]] | None:
        """The choice of matrices in the run that this one continues, if any."""
        saved = self.restore.to_resume
        in_state = saved and fan_in.in_state(saved, variables)
        return in_state or fan_in.in_config(self.matrices_in_config, variables)

    def _is_in_eval_mode(self) -> bool:
        return self.eval_weights is not None and self.eval_weights.is_active()

    # The arguments.

    def assign(self, name: str, value: Any) -> None:
        """Sets an argument. Raises `ValueError` if a traced step could not see the change."""
        config, value = self.config, self.config.checked(name, value)
        if self.built is None:
            config.values[name] = value
        else:
            self._reassign(self.built, name, value)
        if self._assignments is not None:
            self._assignments.note(name)

    def _reassign(self, built: Built, name: str, value: Any) -> None:
        config, old = self.config, self.config[name]
        if is_set(old):
            config.once_set.add(name)
        is_plain_number = config.is_real(name) and not (is_dynamic(old) or is_dynamic(value))
        # A traced step reads numbers from a variable, but may lack the ops for one that was 0.
        is_harmless = not built.traced or (is_plain_number and old)
        before = None if is_harmless else self._constants_of_traces()
        config.values[name] = value
        try:
            if before is not None and self._constants_of_traces() != before:
                raise ValueError(
                    "The training step was already traced with the old value, and would ignore the "
                    "new one. Create a new optimizer."
                )
        except ValueError as error:
            config.values[name] = old
            raise ValueError(f"`{name}` cannot change from {old!r} to {value!r}. {error}") from None
        numbers = hyperparameters.numbers_in(self.hyperparameters(), built.hyperparameter_names)
        assign_copies(self.state[hyperparameters.ROLE], numbers)

    def _constants_of_traces(self) -> tuple[Any, ...]:
        """All that a traced step holds as a constant."""
        plan, values = self.plan(Communicator()), self.hyperparameters()
        treatments = [
            treatment._replace(lazy=treatment.lazy and index in plan.sparse)
            for index, treatment in enumerate(plan.treatments)
        ]
        return (
            dataclasses.replace(plan, treatments=treatments),
            self.algorithm.exchange(),
            self.config["skip_nonfinite"],
            self.config["implementation"],
            hyperparameters.flags_in(values),
            {name: id(value) for name, value in values.items() if is_dynamic(value)},
        )

    def hyperparameters(self, layout: Layout | None = None) -> dict[str, Any]:
        layout = layout or self.require_built().layout
        rules = dict.fromkeys([layout.rule, *layout.variable_rules])
        return planning.hyperparameters_of(self.config, rules)

    def begin_run(self) -> Assignments:
        """Starts to track assigned hyperparameters as state: at the build, a load or `fit`."""
        if self._assignments is None:
            self._assignments = Assignments(self.config, self.assign)
        if self.groups.assigned is None:
            self.groups.assigned = {}
        return self._assignments

    def keeping_assignments(self, load: Callable[[], None]) -> None:
        """Calls `load`, and then assigns again what the user has assigned during the run."""
        values, scales = self.begin_run().values(), dict(self.groups.assigned or {})
        load()
        self.begin_run().assign(values)
        for (number, column), scale in scales.items():
            self.groups.assign(number, column, scale)

    def usable_state_dtype(self, state_dtype: str) -> str:
        state_dtype = _arguments.one_of("state_dtype", state_dtype, STATE_DTYPES)
        if state_dtype not in (usable := self.algorithm.rule().state_dtypes):
            raise ValueError(
                f"This {type(self.optimizer).__name__} cannot keep its state in {state_dtype!r}. "
                f"`state_dtype` must be one of {', '.join(map(repr, usable))}."
            )
        return state_dtype

    def layout(
        self, variables: Sequence[Any] = (), communicator: Communicator | None = None
    ) -> Layout:
        """The state's layout under the present arguments."""
        config, rule, exchange = self.config, self.algorithm.rule(), self.algorithm.exchange()
        sharding = exchange.sharding(communicator or self.communicator)
        obstacle = rule.cannot_shard
        if config.lazy:
            obstacle = "`lazy=True` updates whole rows, and a shard may hold only part of a row"
        if sharding and obstacle:
            name = type(self.optimizer).__name__
            raise ValueError(
                f"{name} cannot take `shard_state=True`: {obstacle}. Train it without sharding."
            )
        # The arguments that give slots their initial values.
        initial_names = (
            slot.initial for slot in rule.slots.values() if isinstance(slot.initial, str)
        )
        return Layout(
            rule=rule,
            variable_rules=list(map(self.algorithm.rule, variables)),
            matrices=list(map(self.matrix_of, variables)),
            initial_values={name: _arguments.finite(name, config[name]) for name in initial_names},
            use_ema=config["use_ema"],
            accumulation_steps=config.accumulation_steps,
            lazy=config.lazy,
            state_dtype=config["state_dtype"],
            master_weights=config["master_weights"],
            accumulator_dtype=config["accumulator_dtype"],
            exchange=exchange.name,
            has_replica_state=exchange.has_replica_state,
            has_replica_weights=exchange.has_replica_weights,
            sharding=sharding,
        )

    def plan(self, communicator: Communicator, loss_scale: DynamicLossScale | None = None) -> Plan:
        config, built = self.config, self.require_built()
        self.algorithm.check(built.variables)
        if (layout := self.layout(built.variables)) != built.layout:
            changed = next(
                name for name, value in vars(layout).items() if value != vars(built.layout)[name]
            )
            setting = _LAYOUT_FIELD_WORDS.get(changed, f"`{changed}`")
            raise ValueError(
                "One of the optimizer's arguments was changed after it was built, but its state "
                f"was created for a different {setting}. Create a new optimizer."
            )
        clip, skip_nonfinite = planning.clip_of(config), config["skip_nonfinite"]
        is_scaled = bool(loss_scale or config["loss_scale_factor"] or self.is_scaled_by_keras)
        may_overflow = is_scaled or bool(skip_nonfinite)
        if skip_nonfinite is None:
            is_distributed = communicator.size > 1 or layout.has_replica_state
            skip_nonfinite = is_distributed or is_scaled or clip == Clip.GLOBAL_NORM
        divisor = config["loss_scale_factor"] or 1.0
        if config["accumulation_reduction"] == "mean":
            divisor *= layout.accumulation_steps
        if communicator.averages:
            divisor *= communicator.size
        frequency = config["ema_overwrite_frequency"] or 0
        return Plan(
            settings=Settings(
                layout.rule,
                clip,
                skip_nonfinite,
                layout.accumulation_steps,
                frequency,
                monitoring=self.monitoring,
            ),
            treatments=planning.treatments_of(
                config, layout, built.variables, built.choices, self.state.with_8_bit_slots()
            ),
            static_divisor=divisor,
            loss_scale=loss_scale,
            sparse=built.sparse,
            lazy=layout.lazy,
            may_overflow=may_overflow,
        )

    # The state.

    def build(self, variables: Sequence[Any]) -> None:
        replica = tf.distribute.get_replica_context()
        # Inside a replica, a checkpoint that waits for the slots would restore one copy only.
        if replica is None or replica.num_replicas_in_sync == 1:
            self._build(variables)
        elif deferred_apply.is_active():  # XLA-compiled code cannot wait for other replicas.
            with tf_internals.across_replicas(replica.strategy):
                self._build(variables)
        else:
            replica.merge_call(lambda _: self._build(variables))

    @tf_internals.unchecked_numerics()
    def _build(self, listed: Sequence[Any]) -> None:
        distinct = {
            self.base.key_of(variable): variable_state.checked(variable) for variable in listed
        }
        variables = list(distinct.values())
        variable_state.require_mirrored(variables, self.strategy)
        # This comes first because `init_scope` hides any strategy scope that is open.
        in_strategy = keras_internals.in_strategy_of(self.optimizer)
        with tf.init_scope(), in_strategy:
            for selector in self.groups.selectors:
                selector.find_parameter_paths(self.model())
            self.groups.match(variables, self.base.key_of)
            matrices = zip(distinct.items(), self.algorithm.matrices(variables), strict=True)
            self._matrices = {
                key: matrix for (key, variable), matrix in matrices if not is_overwritten(variable)
            }
            self.algorithm.check(variables)
            layout = self.layout(variables)
            choices = planning.choices_for(self.config, layout, variables, under_xla=False)
            specs = self._specs_for(layout, variables)
            variable_state.require_fixed_shapes(variables, {spec.index for spec in specs})
            state = build_state(
                self.state,
                layout,
                specs,
                variables,
                optimizer_name=self.optimizer.name,
                native={index for index, (choice, _) in enumerate(choices) if choice.is_native},
                micro_step=self.base.micro_step,
            )
            _start_at_weights(state, layout)
            built = Built(
                variables,
                index_of={key: index for index, key in enumerate(distinct)},
                layout=layout,
                hyperparameter_names=list(self.hyperparameters(layout)),
                choices=choices,
                formats_are_open=any(spec.dense_format is not None for spec in specs),
            )
            # `_install` cannot be undone, so after Ctrl-C it is run again to completion.
            try:
                self._install(built, state)
            except KeyboardInterrupt:
                self._install(built, state)
                raise
            if self.after_build:
                self.after_build()
        excluded = self.groups.excluded[:, 0]  # Column 0 is the exclusion from weight decay.
        planning.explain_regularizers(self.optimizer.name, self.config, variables, excluded)

    def _specs_for(self, layout: Layout, variables: Sequence[Any]) -> list[StateSpec]:
        sends_gradients = bool(
            not self.communicator.is_alone or layout.has_replica_state or layout.sharding
        )
        given = self.groups.last_given("state_dtype")
        dtypes = [self.usable_state_dtype(dtype or layout.state_dtype) for dtype in given]
        variable_specs = layouts.specs_of(
            layout, variables, dtypes, sends_gradients=sends_gradients
        )
        specs = [
            *self.algorithm.exchange().state_specs(variable_specs, variables),
            *layouts.scalar_specs(layout.rule, variables),
            hyperparameters.spec_for(self.hyperparameters(layout)),
            *self.groups.specs(),
            layouts.SQUARE_SUMS,
            *statistics.specs_for(len(variables)),
        ]
        if self.algorithm.chooses_matrices:
            specs.append(fan_in.spec_for(layout.matrices))
        if layout.accumulation_steps > 1:
            specs.append(layouts.TOKEN_COUNTS)
        return [*specs, self.begin_run().spec()]

    def _install(self, built: Built, state: State) -> None:
        """Switches the optimizer over to the newly created state, and marks it as built."""
        self.state = state
        self.weight_tracker.bind(state, built.variables)
        self.groups.bind(state)
        self.begin_run().variable = state[assignments.ROLE]
        if built.layout.use_ema:
            keras_internals.set_averages(self.optimizer, state.of_each_variable("average"))
        keras_tensors = (
            tensor for tensor in state.tensors.values() if tensor.spec.saved is Saved.AS_IN_KERAS
        )
        self.built = built
        self.base.finish_build(built.variables, [tensor.listed[0] for tensor in keras_tensors])
        self.restore.finish_build()

    def settle_formats(self, gradients: dict[int, Any]) -> None:
        """With `lazy=True`, picks bfloat16 or 8 bits for each low-precision slot at the first step.

        A variable with sparse gradients is updated row by row, which 8-bit slots do not allow, as
        their blocks straddle rows. Only the first gradients tell which variables those are.
        """
        built, sparse = self.require_built(), set()
        if not self.communicator.sparse_as_dense:
            sparse = {i for i, grad in gradients.items() if isinstance(grad, tf.IndexedSlices)}

        def settle(by_replica: Sequence[tuple[set[int], set[int]]]) -> None:
            any_sparse, any_present = (set().union(*sets) for sets in zip(*by_replica, strict=True))
            in_strategy = keras_internals.in_strategy_of(self.optimizer)
            with tf.init_scope(), in_strategy:
                settle_formats(
                    list(self.state.tensors.values()), built.variables, any_sparse, any_present
                )
            built.formats_are_open = False

        if built.formats_are_open:
            present = {index for index, gradient in gradients.items() if gradient is not None}
            self.communicator.merge_call(settle, (sparse, present))
        if built.layout.lazy and (conflicting := sparse & self.state.with_8_bit_slots()):
            raise ValueError(
                f"Variable '{path_of(built.variables[min(conflicting)])}' got a sparse "
                "gradient after it had been given 8-bit slots, which `lazy=True` cannot update row "
                "by row. Call `add_group([variable], state_dtype='bfloat16')` before the optimizer "
                "is built."
            )

    def live_state(self) -> LiveState:
        return LiveState.of(
            keras_internals.own_variables(self.optimizer),
            list(self.state.tensors.values()),
            self.built.variables if self.built else (),
        )

    def run(self) -> Run:
        """Bundles what saving and loading need of this optimizer."""
        with tf.init_scope():
            # `tf.saved_model.save` asks from inside a graph, where there are no values.
            micro_step = int(copies_of(self.base.micro_step)[0]) if tf.executing_eagerly() else 0
        layout = self.layout()
        header = Header.describe(
            layout, self.strategy, self.communicator.size, self.is_built, micro_step
        )
        return Run(self.optimizer.name, header, layout, self.state, self.live_state())


def _start_at_weights(state: State, layout: Layout) -> None:
    """Initializes state that starts from its weight, such as the moving average.

    State that a native kernel or an exchange initializes later is left alone.
    """
    for tensor in state.tensors.values():
        spec = tensor.spec
        if spec.index is None:
            continue
        rule = layout.variable_rules[spec.index]
        slot = rule.slots[spec.slot] if spec.slot and not rule.kernel else None
        if spec.role != "average" and not (slot and slot.starts_from_weight):
            continue
        parameters = [replica.parameters[spec.index] for replica in state.replicas]
        # A weight that the present trace has created gets its value only afterwards.
        if not parameters[0].weight.is_initialized():
            continue
        if slot is None or slot.holds_weight:
            weight_tracking.restart(tensor, state)
            continue
        for position, (copy, parameter) in enumerate(zip(tensor.copies, parameters, strict=True)):
            if position not in tensor.not_owned:
                assign_copies(
                    copy, slot.initial_for(View(parameter).read_weight(), parameter.matrix)
                )
