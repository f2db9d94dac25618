"""Our `LossScaleOptimizer`, which is like PyTorch's `GradScaler`, and a patch for Keras's.

The patch lets Keras's class wrap a fused optimizer, and refuses it across several processes.

An `Engine` is the object inside a fused optimizer that holds its state. A communicator runs the
collectives between replicas, like a process group.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _arguments, _contexts
from tf_fusedopt._compat import keras_2, keras_internals, saving_internals
from tf_fusedopt._core import builtin_optimizers, stepping, wrappers
from tf_fusedopt._core.any_optimizer import communicator_of, engines_in, is_fused
from tf_fusedopt._core.optimizer import (
    FusedOptimizer,
    checks_of,
    engine_of,
    refuse_horovods_wrapper,
)
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._public import serializable
from tf_fusedopt._state.variables import value_of
from tf_fusedopt._step import deferred_apply
from tf_fusedopt._step.loss_scale import MAX_SCALE, DynamicLossScale

# Attributes that the wrapper reads from the inner optimizer.
_FORWARDED = frozenset(
    {"exclude_from_layer_adaptation", "add_group", "groups", "summary", "synchronize"}
    | {"skipped_steps", "grad_norm", "bytes_sent", "register_local_var", "train", "eval"}
    | {"optimizers"}  # Keras's callbacks recognize a `MultiOptimizer` by this attribute.
)


@serializable
class LossScaleOptimizer(keras.optimizers.LossScaleOptimizer):
    """Dynamic loss scaling for `mixed_float16`, inside the fused step.

    Unscaling and the check for inf and NaN take no pass of their own, and layer regularizers stay
    fused. On an overflow all replicas skip the update together, and the scale halves. It changes
    only between updates.

    Under `mixed_float16`, `compile` puts it around a fused optimizer by itself. Around one of
    Keras's built-in optimizers it follows Keras's rule, with a floor under the scale, and with all
    replicas deciding together. The inner optimizer's arguments can be read and assigned on it.

    Example:
        optimizer = fo.LossScaleOptimizer(fo.FusedAdamW(), initial_scale=1024)
        model.compile(optimizer=optimizer, loss="mse")

    Args:
        inner_optimizer: The optimizer that updates. Its `loss_scale_factor` is switched off.
        initial_scale: The scale at the start.
        dynamic_growth_steps: The scale doubles after this many updates in a row.
        min_scale: The scale never falls below this.
        name: The optimizer's name.
        **legacy: What Keras's class takes from older configs, such as `dynamic=True`.
    """

    _is_automatic = _awaits_scaled_loss = False

    def __init__(
        self,
        inner_optimizer: keras.optimizers.Optimizer,
        initial_scale: float = 2.0**15,
        dynamic_growth_steps: int = 2000,
        min_scale: float = 1.0,
        name: str | None = None,
        **legacy: Any,
    ) -> None:
        initial_scale = _arguments.positive("initial_scale", initial_scale)
        min_scale = _arguments.positive("min_scale", min_scale)
        growth_steps = _arguments.whole_number("dynamic_growth_steps", dynamic_growth_steps, 1)
        if not 1 / MAX_SCALE <= min_scale <= initial_scale <= MAX_SCALE:
            raise ValueError(
                "`min_scale` must not exceed `initial_scale`, and both must lie in "
                f"[2**-100, 2**100]. Received: {min_scale=}, {initial_scale=}"
            )
        _check_inner(inner_optimizer)
        for engine in engines_in(inner_optimizer):
            engine.is_scaled_by_keras = False
        super().__init__(inner_optimizer, initial_scale, growth_steps, name=name, **legacy)
        self.min_scale = min_scale
        # The base class has set its own unused copies, which would hide the inner optimizer's.
        for argument in list(filter(self._is_inner_argument, vars(self))):
            delattr(self, argument)
        # These are created before `build`, so that a scale loaded before the first step is kept.
        self.step_counter = self.add_variable((), "zeros", "int", name="step_counter")
        self.dynamic_scale = self.add_variable(
            (), keras.initializers.Constant(initial_scale), "float32", name="dynamic_scale"
        )
        # Users reset an optimizer by zeroing its variables, so a scale of 0 means the initial one.
        assign = self.dynamic_scale.assign
        self.dynamic_scale.assign = lambda value: assign(
            tf.where(tf.equal(value, 0), initial_scale, tf.cast(value, tf.float32))
        )
        saving_internals.hook_checkpoints_of_wrapper(self)

    @classmethod
    def created_automatically(cls, inner: keras.optimizers.Optimizer) -> LossScaleOptimizer:
        """Makes the wrapper that is added automatically under `mixed_float16`.

        A custom `train_step` may not expect a loss scale, so `apply` raises until `scale_loss` has
        been called.
        """
        with keras_internals.in_strategy_of(inner):
            wrapper = cls(inner, name="loss_scale_optimizer")
        wrapper._is_automatic = wrapper._awaits_scaled_loss = True
        return wrapper

    @classmethod
    def in_place_of(cls, wrapper: Any, inner: Any = None) -> LossScaleOptimizer:
        """A wrapper of `inner` with the settings and scale of `wrapper`, which may be Keras's."""
        inner = inner or wrapper.inner_optimizer
        if isinstance(wrapper, cls) and wrapper.inner_optimizer is inner:
            return wrapper
        floor = getattr(wrapper, "min_scale", min(1.0, wrapper.initial_scale))
        with keras_internals.in_strategy_of(inner):
            replacement = cls(inner, wrapper.initial_scale, wrapper.dynamic_growth_steps, floor)
            if hasattr(wrapper, "dynamic_scale"):
                replacement.dynamic_scale.assign(max(float(value_of(wrapper.dynamic_scale)), floor))
                replacement.step_counter.assign(wrapper.step_counter)
            if inner.built:
                replacement.build(keras_internals.trained_variables(inner))
        replacement._is_automatic = replacement._awaits_scaled_loss = getattr(
            wrapper, "_is_automatic", False
        )
        return replacement

    def __str__(self) -> str:
        return keras_2.describe(self)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        refuse_horovods_wrapper(cls)

    def __getattr__(self, name: str) -> Any:
        if name in _FORWARDED or self._is_inner_argument(name):
            return getattr(self.inner_optimizer, name)
        raise AttributeError(f"'{type(self).__name__}' object has no attribute '{name}'")

    def __setattr__(self, name: str, value: Any) -> None:
        if self._is_inner_argument(name):
            _refuse_conflicting_argument(name, value)
            setattr(self.inner_optimizer, name, value)
        else:
            super().__setattr__(name, value)

    def _is_inner_argument(self, name: str) -> bool:
        inner = vars(self).get("inner_optimizer")
        return inner is not None and name in _arguments_of(inner.__class__)

    def exclude_from_weight_decay(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        self.inner_optimizer.exclude_from_weight_decay(var_list, var_names)

    def build(self, var_list: Iterable[Any]) -> None:
        if not self.built:
            variables = list(var_list)
            self.inner_optimizer.build(variables)
            with _contexts.overridden(self, use_ema=False, gradient_accumulation_steps=None):
                keras.optimizers.Optimizer.build(self, variables)

    @tf.autograph.experimental.do_not_convert
    def scale_loss(self, loss: tf.Tensor) -> tf.Tensor:
        self._awaits_scaled_loss = False
        for engine in engines_in(self):
            engine.restore.settle()  # State loaded before the build may hold the scale.
        return keras.ops.multiply(loss, self.dynamic_scale)

    @tf.autograph.experimental.do_not_convert
    def apply(
        self,
        grads: Sequence[Any],
        trainable_variables: Iterable[Any] | None = None,
        count: Any = None,
    ) -> None:
        inner = self.inner_optimizer
        if self._awaits_scaled_loss:
            raise ValueError(
                "The optimizer was wrapped in a LossScaleOptimizer because of the `mixed_float16` "
                "policy, but this step never called `optimizer.scale_loss(loss)`, so unscaled "
                "gradients would be divided by the loss scale. Call it inside the tape, or pass "
                "`auto_scale_loss=False` to `compile`, or to `hvd.DistributedOptimizer`."
            )
        if count is not None and not isinstance(inner, FusedOptimizer):
            raise ValueError(
                "`apply` takes `count`, the number of tokens that the loss was averaged over, only "
                f"with a fused optimizer, and {type(inner).__name__} is not one. Leave out `count`."
            )
        variables = None if trainable_variables is None else list(trainable_variables)
        if variables is not None and len(grads) > 0:
            self.build(variables)
        # A subclass's own `apply` expects gradients that are unscaled, as Keras's wrapper gives.
        if type(inner).apply is FusedOptimizer.apply:
            loss_scale = DynamicLossScale(
                self.dynamic_scale, self.step_counter, self.dynamic_growth_steps, self.min_scale
            )
            stepping.apply(engine_of(inner), grads, variables, count, loss_scale)
            return
        token_counts = engine_of(inner).token_counts if is_fused(inner) else None
        count, communicator = token_counts and token_counts.resolve(count), communicator_of(inner)
        trained = variables or keras_internals.trained_variables(inner)
        if communicator and (deferred := deferred_apply.current(communicator.size)):
            # XLA cannot run collectives, so the call is made after the compiled part.
            deferred.add(
                lambda inputs: LossScaleOptimizer.apply(
                    self, inputs[:-1], variables, count=inputs[-1]
                ),
                [*grads, count],
                trained,
            )
            return
        if communicator and not communicator.splits_global_batch:
            builtin_optimizers.begin_step(communicator, inner, grads, trained)
        # Keras's `apply` has no `count`, so the inner optimizer gets it through this context.
        with token_counts.offering(lambda _: count) if token_counts else contextlib.nullcontext():
            super().apply(grads, variables)
        self.dynamic_scale.assign(tf.clip_by_value(self.dynamic_scale, self.min_scale, MAX_SCALE))

    def apply_gradients(self, grads_and_vars: Iterable[tuple[Any, Any]]) -> Any:
        super().apply_gradients(grads_and_vars)
        return self.iterations

    def check_finite(self, grads: Sequence[Any]) -> tf.Tensor:
        return wrappers.check_finite(self, grads)

    def set_weights(self, weights: Sequence[Any]) -> None:
        # Keras's method leaves out the inner optimizer's variables, though `variables` lists them.
        own_count = len(self.variables) - len(self.inner_optimizer.variables)
        if self.built and len(weights) > own_count:
            self.inner_optimizer.set_weights(weights[own_count:])
        super().set_weights(weights[:own_count])

    def save_own_variables(self, store: Any) -> None:
        wrappers.save(self, store)

    def load_own_variables(self, store: Any) -> None:
        wrappers.load(self, store)

    def get_config(self) -> dict[str, Any]:
        config = {**super().get_config(), "min_scale": self.min_scale}
        if self._is_automatic:
            config["automatic"] = True
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> LossScaleOptimizer:
        config = dict(config)
        is_automatic = config.pop("automatic", False)
        wrapper = super().from_config(config, custom_objects)
        wrapper._is_automatic = wrapper._awaits_scaled_loss = is_automatic
        return wrapper


@functools.cache
def _arguments_of(cls: type) -> frozenset[str]:
    """The argument names of an optimizer's class, less those that the wrapper has itself."""
    constructors = (vars(base)["__init__"] for base in cls.__mro__ if "__init__" in vars(base))
    names = {name for init in constructors for name in inspect.signature(init).parameters}
    names.update(checks_of(cls))
    return frozenset(names - {"self", "name", "learning_rate"})


def _check_inner(inner: Any) -> None:
    keras_2.refuse(inner)
    if not isinstance(inner, keras.optimizers.Optimizer) or isinstance(
        inner, keras.optimizers.LossScaleOptimizer
    ):
        raise ValueError(
            "`inner_optimizer` must be a Keras optimizer, and not a loss-scale wrapper. "
            f"Received: inner_optimizer={inner!r}"
        )
    _refuse_conflicting_argument("skip_nonfinite", getattr(inner, "skip_nonfinite", None))


def _refuse_conflicting_argument(name: str, value: Any) -> None:
    if name == "loss_scale_factor" and value is not None:
        raise ValueError(
            "A dynamic loss scale cannot be combined with `loss_scale_factor`. For a fixed scale, "
            "set it on an optimizer that is not wrapped in a LossScaleOptimizer."
        )
    if name == "skip_nonfinite" and value is not None and not value:
        raise ValueError(
            "A dynamic loss scale works by skipping overflows, so `inner_optimizer` cannot have "
            "`skip_nonfinite=False`."
        )


def decides_alone(optimizer: Any) -> bool:
    """Whether it is Keras's loss-scale wrapper, which sees the gradients of one process only."""
    is_wrapper = isinstance(optimizer, keras.optimizers.LossScaleOptimizer)
    return is_wrapper and not isinstance(optimizer, LossScaleOptimizer)


def refuse_keras_scale(communicator: Communicator | None, optimizer: Any) -> None:
    is_scaled = any(map(decides_alone, keras_internals.optimizers_in(optimizer)))
    if is_scaled and communicator and communicator.processes > 1:
        noun = communicator.noun
        raise ValueError(
            f"Keras's LossScaleOptimizer looks for overflow in one {noun}'s gradients alone, so "
            f"one {noun} could skip an update that the others make. Use "
            "`tf_fusedopt.LossScaleOptimizer`. If you did not add Keras's wrapper, `compile` did: "
            "it does so if the optimizer has `skip_nonfinite=False`, or is a built-in one that was "
            "passed to `hvd.DistributedOptimizer` before the `mixed_float16` policy was set."
        )


def hook_keras_scale() -> None:
    """Patches Keras's `LossScaleOptimizer.apply` to tell a fused optimizer that it is wrapped."""
    cls = keras.optimizers.LossScaleOptimizer
    keras_apply = cls.apply

    @tf.autograph.experimental.do_not_convert
    def prepare(wrapper: keras.optimizers.LossScaleOptimizer) -> None:
        if not decides_alone(wrapper):
            return
        refuse_keras_scale(communicator_of(wrapper), wrapper)
        for engine in engines_in(wrapper):
            engine.is_scaled_by_keras = True
            if type(wrapper).check_finite is cls.check_finite:
                vars(wrapper)["check_finite"] = functools.partial(wrappers.check_finite, wrapper)

    @functools.wraps(keras_apply)
    def apply(wrapper: keras.optimizers.LossScaleOptimizer, *args: Any, **kwargs: Any) -> Any:
        prepare(wrapper)
        return keras_apply(wrapper, *args, **kwargs)

    cls.apply = apply
