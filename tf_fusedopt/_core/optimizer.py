"""`FusedOptimizer`, the Keras base class of all fused optimizers.

It is thin: an `Engine` does the work. A subclass gives its `Rule`, which is the update formula with
its slots (the state of each variable). An `Exchange` decides what replicas send each other.
"""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, ClassVar, NamedTuple, Self, TypeAlias

import keras
import tensorflow as tf

from tf_fusedopt import _arguments, _contexts
from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._backends.rule import STATE_DTYPES, Rule
from tf_fusedopt._backends.selection import IMPLEMENTATIONS
from tf_fusedopt._backends.views import View
from tf_fusedopt._compat import keras_2, saving_internals, tf_internals
from tf_fusedopt._core import hyperparameters, stepping, summary
from tf_fusedopt._core.config import COMMON_DOC, LAZY_DOC, Config, check_exchange, check_regularizer
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._core.groups import ONE, Group, ParameterGroups
from tf_fusedopt._distributed.exchanges.base import AllReduce, Exchange
from tf_fusedopt._distributed.exchanges.sharded import Sharded
from tf_fusedopt._public import Class, serializable
from tf_fusedopt._saving import keras_lists, tf_checkpoint
from tf_fusedopt._state.layout import ACCUMULATOR_DTYPES, MASTER_WEIGHTS
from tf_fusedopt._step.constraints import constrain

# A real-valued argument may also be a variable, a callable or a schedule: see docs/api.md.
Real: TypeAlias = (
    float
    | keras.Variable
    | tf.Variable
    | Callable[[], Any]
    | keras.optimizers.schedules.LearningRateSchedule
)
# `public_optimizer` replaces this line of a class's docstring with the full list of arguments.
_COMMON_LINE = "**options: The arguments that all fused optimizers share. See docs/api.md."


class ScheduledRateError(ValueError, TypeError):
    """A learning rate that follows a schedule was assigned. Keras raises a `TypeError` for it."""


class Argument:
    """Declares an argument of an optimizer's class. Each assignment of the attribute is checked."""

    def __init__(self, check: _arguments.Check) -> None:
        self.check = check

    def __set_name__(self, owner: type, name: str) -> None:
        self.name = name

    def __get__(self, optimizer: FusedOptimizer | None, owner: type) -> Any:
        if optimizer is None:
            return self
        try:
            return optimizer._config[self.name]
        except KeyError:
            raise AttributeError(f"`{self.name}` has no value yet.") from None

    def __set__(self, optimizer: FusedOptimizer, value: Any) -> None:
        if engine := vars(optimizer).get("_engine"):
            engine.assign(self.name, value)
        else:  # Keras's constructor is running.
            optimizer._config.values[self.name] = optimizer._config.checked(self.name, value)


class _Algorithm(NamedTuple):
    rule: Callable[..., Rule]
    matrices: Callable[[Sequence[Any]], Sequence[Matrix | None]]
    chooses_matrices: bool
    exchange: Callable[[], Exchange]
    check: Callable[[Sequence[Any]], None]


class FusedOptimizer(keras.optimizers.Optimizer):
    """The base of all fused optimizers. A subclass declares its `Argument`s, and gives its rule."""

    # Keras's own step calls these methods. A fused step does not, so overriding one is an error.
    _UNUSED_METHODS: ClassVar[Sequence[str]] = (
        "update_step",
        "_backend_update_step",
        "_backend_apply_gradients",
        "_clip_gradients",
        "_apply_weight_decay",
        "_use_weight_decay",
        "assign",
        "assign_add",
        "assign_sub",
    )
    # Whether a subclass gives its rule as `formula`, `slots` and `defaults`.
    _DECLARED_BY_ATTRIBUTES: ClassVar[bool] = False
    _CHOOSES_MATRICES: ClassVar[bool] = False  # `engine.Algorithm` describes it.
    _config: Config
    _engine: Engine

    weight_decay = Argument(_arguments.optional(_arguments.at_least_zero))
    clipnorm = Argument(_arguments.optional(_arguments.limit))
    clipvalue = Argument(_arguments.optional(_arguments.limit))
    global_clipnorm = Argument(_arguments.optional(_arguments.limit))
    loss_scale_factor = Argument(_arguments.optional(_arguments.fixed(_arguments.positive)))
    gradient_accumulation_steps = Argument(_arguments.unless_zero(_arguments.at_least(1)))
    use_ema = Argument(_arguments.flag)
    ema_momentum = Argument(_arguments.fraction)
    ema_overwrite_frequency = Argument(_arguments.unless_zero(_arguments.at_least(1)))
    regularizer = Argument(check_regularizer)
    decay_regularized = Argument(_arguments.flag)
    accumulation_reduction = Argument(_arguments.among(("mean", "sum")))
    skip_nonfinite = Argument(_arguments.optional(_arguments.flag))
    implementation = Argument(_arguments.among(IMPLEMENTATIONS))
    state_dtype = Argument(_arguments.among(STATE_DTYPES))
    master_weights = Argument(_arguments.among(MASTER_WEIGHTS))
    accumulator_dtype = Argument(_arguments.among(ACCUMULATOR_DTYPES))
    shard_state = Argument(_arguments.flag)
    exchange = Argument(check_exchange)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        refuse_horovods_wrapper(cls)

    def __init__(
        self,
        learning_rate: Real,
        *,
        weight_decay: Real | None = None,
        clipnorm: Real | None = None,
        clipvalue: Real | None = None,
        global_clipnorm: Real | None = None,
        use_ema: bool = False,
        ema_momentum: Real = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        regularizer: keras.Regularizer | str | None = None,
        decay_regularized: bool = False,
        accumulation_reduction: str = "mean",
        skip_nonfinite: bool | None = None,
        implementation: str = "auto",
        state_dtype: str = "float32",
        accumulator_dtype: str = "float32",
        master_weights: str = "float32",
        shard_state: bool = False,
        exchange: Exchange | None = None,
        exclusions: Mapping[str, Any] | None = None,
        groups: Sequence[Mapping[str, Any]] | None = None,
        **legacy: Any,
    ) -> None:
        """Other keywords (`legacy`) go to Keras's constructor, which refuses or ignores them."""
        self._refuse_overrides()
        config = self._config = Config(checks_of(type(self)))
        keras_arguments = {
            "weight_decay": weight_decay,
            "clipnorm": clipnorm,
            "clipvalue": clipvalue,
            "global_clipnorm": global_clipnorm,
            "use_ema": use_ema,
            "ema_overwrite_frequency": ema_overwrite_frequency,
            "loss_scale_factor": loss_scale_factor,
            "gradient_accumulation_steps": gradient_accumulation_steps,
        }
        keras_arguments = {
            key: config.checked(key, value) for key, value in keras_arguments.items()
        }
        super().__init__(
            _arguments.learning_rate(learning_rate), name=name, **keras_arguments, **legacy
        )
        self.ema_momentum = ema_momentum  # Keras's constructor would refuse a schedule.
        self.regularizer = regularizer
        self.decay_regularized = decay_regularized
        self.accumulation_reduction = accumulation_reduction
        self.skip_nonfinite = skip_nonfinite
        self.implementation = implementation
        self.state_dtype = state_dtype
        self.accumulator_dtype = accumulator_dtype
        self.master_weights = master_weights
        self.shard_state = shard_state
        self.exchange = exchange
        self._require_one_exchange()

        algorithm = _Algorithm(
            self._rule, self._matrices, self._CHOOSES_MATRICES, self._exchange, self._check
        )
        engine = Engine(self, config, algorithm, ParameterGroups(groups, exclusions))
        for group in engine.groups.groups:
            self._group_options(group.options.get("rule"), group.options.get("fan_in_axes"))
        self._engine = engine
        saving_internals.hook_checkpoints(self, self._in_checkpoint, engine.restore.restore)

    # Subclasses override the next four methods. `engine.Algorithm` describes them.

    def _rule(self, variable: Any = None) -> Rule:
        raise NotImplementedError

    def _matrices(self, variables: Sequence[Any]) -> Sequence[Matrix | None]:
        return [None] * len(variables)

    def _exchange(self) -> Exchange:
        self._require_one_exchange()
        return self.exchange or (Sharded() if self.shard_state else AllReduce())

    def _check(self, variables: Sequence[Any]) -> None:
        pass

    def _group_options(self, rule: str | None, fan_in_axes: Any) -> dict[str, Any]:
        """Checks these two arguments of `add_group`, and returns them as a group keeps them."""
        if rule is not None or fan_in_axes is not None:
            raise ValueError(
                f"A parameter group of {type(self).__name__} takes no `rule` or `fan_in_axes`. "
                "Those are for `tf_fusedopt.Muon`, and for other subclasses of `MatrixOptimizer`."
            )
        return {}

    def _require_one_exchange(self) -> None:
        if self.exchange and self.shard_state:
            raise ValueError(
                f"`{self.exchange.name}` cannot be combined with sharded state, which sends "
                "gradients between replicas in its own way. Leave out `shard_state` or `exchange`."
            )
        if self.exchange and self.exchange.has_replica_weights and self.use_ema:
            raise ValueError(
                f"`{self.exchange.name}` cannot be combined with `use_ema`: the replicas' weights "
                "differ, so their moving averages would too. Leave out `use_ema` or `exchange`."
            )

    def _refuse_overrides(self) -> None:
        cls = type(self)
        for name in () if cls._DECLARED_BY_ATTRIBUTES else ("formula", "slots", "defaults"):
            if _defined_outside(cls, name):
                raise TypeError(
                    f"{cls.__name__} defines `{name}`, which only a subclass of "
                    "`ElementwiseOptimizer` or `TensorOptimizer` can use. Subclass one of those to "
                    "write your own update rule, as docs/guides/write-a-rule.md shows."
                )
        for name in cls._UNUSED_METHODS:
            if owner := _defined_outside(cls, name):
                raise TypeError(
                    f"{owner.__name__} overrides `{name}`, which a fused step never calls. "
                    "Override `apply` to change the gradients, or subclass Keras's built-in "
                    "optimizer."
                )

    # Attributes.

    def __setattr__(self, name: str, value: Any) -> None:
        if isinstance(argument := getattr(type(self), name, None), Argument):
            # Bypass Keras's tracking, which would add a hyperparameter's variable to the state.
            argument.__set__(self, value)
        elif name in ("_config", "_engine"):
            # Keras's `__setattr__` raises if Keras's constructor has not run yet.
            object.__setattr__(self, name, value)
        else:
            super().__setattr__(name, value)

    def __str__(self) -> str:
        return keras_2.describe(self)

    @property
    def learning_rate(self) -> Any:
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if not tf.is_tensor(value):
            value = _arguments.learning_rate(value)
        engine, old = self._engine, self._engine.base.learning_rate_source
        if isinstance(old, keras.optimizers.schedules.LearningRateSchedule) and not callable(value):
            raise ScheduledRateError(
                f"`learning_rate` cannot change to {value!r}, as it follows a "
                f"{type(old).__name__}. `ReduceLROnPlateau` and `LearningRateScheduler` need an "
                "optimizer whose learning rate is a number. To scale a schedule, call `group = "
                "optimizer.add_group(model.trainable_weights)` before training, and assign "
                "`group.learning_rate_scale` from a callback."
            )
        is_traced = engine.built is not None and engine.built.traced
        if is_traced and value is not old and (callable(value) or callable(old)):
            raise ValueError(
                f"`learning_rate` cannot change from {old!r} to {value!r}. Once a step has been "
                "traced, it cannot switch to or from a schedule or a callable. Create a new "
                "optimizer."
            )
        keras.optimizers.Optimizer.learning_rate.fset(self, value)
        engine.restore.note_new_learning_rate()

    @property
    def skipped_steps(self) -> tf.Tensor:
        """How many updates were skipped for inf or NaN."""
        return tf.convert_to_tensor(self._engine.state["skipped_steps"])

    @property
    @tf_internals.unchecked_numerics()
    def grad_norm(self) -> tf.Tensor | None:
        """The last update's global norm before clipping, or None if steps do not compute it."""
        engine = self._engine
        settings = engine.built.settings if engine.built else None
        is_known = settings is not None and settings.measures
        return tf.convert_to_tensor(engine.state["grad_norm"]) if is_known else None

    @property
    def bytes_sent(self) -> tf.Tensor:
        """The payload that this replica handed to collectives in the last update."""
        return tf.convert_to_tensor(self._engine.state["bytes_sent"])

    # Parameter groups.

    @property
    def groups(self) -> tuple[Group, ...]:
        """The parameter groups, in the order of the calls of `add_group`."""
        return tuple(self._engine.groups.groups)

    def add_group(
        self,
        var_list: Iterable[Any] | None = None,
        var_names: Iterable[str] | None = None,
        learning_rate_scale: float = ONE,
        weight_decay_scale: float = ONE,
        state_dtype: str | None = None,
        *,
        rule: str | None = None,
        fan_in_axes: int | Sequence[int] | None = None,
    ) -> Group:
        """Adds a parameter group, with its own scales of the learning rate and of the decay.

        Call it before the optimizer is built. The scales can change later. Where groups overlap,
        the later call wins for each option that it gives.

        Args:
            var_list, var_names: As in `exclude_from_weight_decay`.
            learning_rate_scale: At 0 the weights stay as they are, while the slots advance.
            weight_decay_scale: Scales `weight_decay` and `regularizer`, but no layer's regularizer.
            state_dtype: The format of the group's slots, in the place of the optimizer's.
            rule: For `Muon` or another `MatrixOptimizer`: "adamw" for AdamW's step, or "muon" or
                "matrix" for the optimizer's own.
            fan_in_axes: For those too: the axes that make a matrix's rows. The other axes make its
                columns. Giving them implies `rule="matrix"`.
        """
        options = self._group_options(rule, fan_in_axes)
        if state_dtype is not None:
            options["state_dtype"] = self._engine.usable_state_dtype(state_dtype)
        scales = learning_rate_scale, weight_decay_scale
        return self._engine.groups.add(var_list, var_names, scales, options)

    def exclude_from_weight_decay(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Switches off `weight_decay` and `regularizer` for some variables. Calls add up.

        Args:
            var_list: Variables.
            var_names: Regular expressions. Each is searched in `variable.name`, or in
                `variable.path` if it holds a `/`.
        """
        self._engine.groups.exclusions["decay"].add(var_list, var_names)

    def exclude_from_layer_adaptation(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Fixes some variables' trust ratio at 1. Arguments as in `exclude_from_weight_decay`."""
        if not self._rule().has_trust_ratio:
            raise ValueError(f"{type(self).__name__} has no trust ratio to exclude variables from.")
        self._engine.groups.exclusions["adaptation"].add(var_list, var_names)

    # Training.

    @tf.autograph.experimental.do_not_convert
    def build(self, var_list: Iterable[Any]) -> None:
        """Creates the state for these variables. The first step does so by itself."""
        if not self.built:
            self._engine.build(list(var_list))

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Iterable[Any] | None = None,
        count: Any = None,
    ) -> None:
        """Takes one step. With accumulation, only the last of each set of steps updates weights.

        Args:
            grads: One for each variable.
            trainable_variables: By default, those that the optimizer was built for.
            count: The number of tokens or samples that this replica's loss was averaged over.
                Accumulated gradients are weighted by it in their mean.
        """
        stepping.apply(self._engine, grads, trainable_variables, count)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        raise NotImplementedError(
            "A fused optimizer updates all variables together. Call `apply(grads, variables)`."
        )

    @tf.autograph.experimental.do_not_convert
    def synchronize(self) -> None:
        """Ends a round of `LocalUpdates` now, so that all replicas have the same weights.

        Call it on every rank or worker. Between rounds, and with another exchange, it does nothing.
        """
        stepping.synchronize(self._engine)

    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """With `use_ema`, replaces the variables by their averages, once there are any."""
        engine = self._engine
        if not self.use_ema or (built := engine.built) is None:
            return
        indices = list(map(engine.index_of, var_list))
        if engine.fit is None:
            # A custom loop may put the present weights back, which must not reset their state.
            engine.weight_tracker.note(indices)
        with _contexts.uninterrupted(), engine.weight_tracker.own_change():
            for replica in engine.state.replicas:
                has_averages = replica["micro_step"] >= built.layout.accumulation_steps
                for parameter in (replica.parameters[index] for index in indices):
                    if parameter.average is not None:
                        view = View(parameter, has_averages)
                        with tf.device(parameter.device):
                            view.write_weight(view.read(parameter.average))
                            constrain(view, built.variables[parameter.index].constraint)

    def summary(self, print_fn: Callable[[str], object] | None = print) -> str:
        """Prints and returns a table of how each variable is updated, stored, decayed and sent.

        Whether a regularizer is fused is known once a step has been traced.
        """
        if not self.built:
            raise ValueError("`summary()` needs a built optimizer. Train it, or call `build`.")
        text = summary.table(self._engine)
        if print_fn is not None:
            print_fn(text)
        return text

    # Saving.

    @property
    def variables(self) -> list[keras.Variable]:
        """The state of Keras's built-in optimizer in its order, and then ours, if any."""
        return [listed.variable for listed in keras_lists.listed_in(self._engine.live_state())]

    def set_weights(self, weights: Sequence[Any]) -> None:
        if not self.built:
            raise ValueError("`set_weights()` needs a built optimizer. Call `build(variables)`.")
        keras_lists.plan_list(self.name, self._engine.live_state(), list(weights)).run()
        self._engine.restore.forget()

    @tf_internals.unchecked_numerics()
    def save_own_variables(self, store: Any) -> None:
        self._engine.restore.save(store)

    def load_own_variables(self, store: Any) -> None:
        self._engine.restore.load(store)

    def _in_checkpoint(self, is_exported: bool) -> Mapping[str, Any]:
        """The objects that a `tf.train.Checkpoint` holds, or a SavedModel if `is_exported`."""
        engine = self._engine
        if not is_exported:
            return engine.restore.in_checkpoint()
        values = engine.config.values.items()
        used_by_step = {
            name: value for name, value in values if isinstance(value, keras.Variable | tf.Variable)
        }
        if engine.built:
            used_by_step |= engine.built.resident.variables
        return tf_checkpoint.exported(engine.run(), used_by_step)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config() | self._config.values
        regularizer, exchange = config.pop("regularizer"), config.pop("exchange")
        config = {name: hyperparameters.serialize(value) for name, value in config.items()}
        config["regularizer"] = regularizer and keras.regularizers.serialize(regularizer)
        if exchange:
            config["exchange"] = keras.saving.serialize_keras_object(exchange)
        return config | self._engine.groups.get_config()

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        objects = {
            name: keras.saving.deserialize_keras_object(value, custom_objects)
            for name, value in config.items()
            if isinstance(value, dict) and "class_name" in value
        }
        return cls(**config | objects)


def _defined_outside(cls: type, name: str) -> type | None:
    """The class that gives `cls` this attribute, if that is neither ours nor Keras's."""
    owner = next((base for base in cls.__mro__ if name in vars(base)), None)
    is_outside = owner and owner.__module__.partition(".")[0] not in ("tf_fusedopt", "keras")
    return owner if is_outside else None


def declare(cls: type, name: str, check: _arguments.Check) -> None:
    """Has the effect of `name = Argument(check)` in the body of the class."""
    argument = Argument(check)
    argument.__set_name__(cls, name)
    setattr(cls, name, argument)


def checks_of(cls: type) -> _arguments.Checks:
    """The checks of all arguments that the class and its bases declare."""
    attributes = (item for base in reversed(cls.__mro__) for item in vars(base).items())
    return {name: value.check for name, value in attributes if isinstance(value, Argument)}


def engine_of(optimizer: FusedOptimizer) -> Engine:
    """Gives the rest of the package the optimizer's private engine."""
    return optimizer._engine


def public_optimizer(cls: Class) -> Class:
    """Makes it `serializable`, and spells out the common arguments in its docstring."""
    if cls.__doc__:  # `python -OO` drops it.
        has_lazy = "lazy" in checks_of(cls)
        common = f"{LAZY_DOC}\n{COMMON_DOC}" if has_lazy else COMMON_DOC
        spelt_out = textwrap.indent(common, "    ").lstrip()
        cls.__doc__ = inspect.cleandoc(cls.__doc__).replace(_COMMON_LINE, spelt_out)
    return serializable(cls)


def refuse_horovods_wrapper(cls: type) -> None:
    """Raises if Horovod's own `DistributedOptimizer` made this subclass: it adds `_allreduce`."""
    if "_allreduce" in vars(cls):
        raise TypeError(
            "Horovod's own DistributedOptimizer does not reduce gradients under Keras 3, so the "
            "ranks would drift apart. Use `import tf_fusedopt.horovod as hvd` in place of "
            "`import horovod.tensorflow.keras as hvd`."
        )
