"""Schedule-free AdamW, which keeps three versions of each weight, named as in its paper.

- z, the base iterate, takes Adam's steps without momentum. It is the slot `momentum`.
- x is a running mean of z, and is what the model is evaluated with.
- y lies between z and x, and is where gradients are taken.

The model's variable holds y or x, and the other is computed from it and z. The scalar `averaged`
is 1 while it holds x. `share` is the newest z's share in x, and `peak_rate` is the largest learning
rate so far.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, Unpack

import tensorflow as tf

from tf_fusedopt import _arguments, _contexts
from tf_fusedopt._backends.interface import Parameter
from tf_fusedopt._backends.rule import (
    Rule,
    ScalarState,
    Slot,
    Slots,
    Update,
    Values,
)
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._backends.views import ShardView, View
from tf_fusedopt._compat import keras_internals
from tf_fusedopt._core import hyperparameters, stepping
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._state.variables import assign_copies, path_of, value_of
from tf_fusedopt._step.constraints import constrained

# The `mean_count` that restarts the mean. Exactly 0 marks state from Keras, which has no count.
_EMPTY_MEAN = 1e-30


def _schedule_free_adamw(
    step: Update,
    beta_1: Scalar,
    beta_2: Scalar,
    epsilon: Scalar,
    warmup_steps: Scalar,
    share: Scalar,
    averaged: Scalar,
) -> tf.Tensor:
    slots, g, w = step.slots, step.gradient, step.undecayed
    z = tf.where(step.number == 1, w, _z_of(slots, w))
    y = w + (z - w) * (averaged * (1 - beta_1))
    slots["velocity"] += (tf.square(g) - slots["velocity"]) * (1 - beta_2)
    root = tf.sqrt(slots["velocity"] / (1 - beta_2**step.number))
    delta = g / (root + epsilon) + (0 if step.decay is None else y * step.decay)
    delta *= _rate_with_warmup(step.rate, step.number.exact, warmup_steps.exact)
    slots["momentum"] = z - delta
    return y + ((z - y) * share - delta * (1 - beta_1 + beta_1 * share))


def _z_of(slots: Slots, weight: tf.Tensor) -> tf.Tensor:
    """Returns z. Before a variable's first gradient both slots are 0, and z is the weight."""
    z = slots["momentum"]
    return tf.where(tf.equal(z * z + slots["velocity"], 0), weight, z)


def _average(y: tf.Tensor, slots: Slots, beta_1: float) -> tf.Tensor:
    """Returns x."""
    return y + (_z_of(slots, y) - y) * (1 - 1 / beta_1)


def _rate_with_warmup(
    learning_rate: tf.Tensor, number: tf.Tensor, warmup_steps: tf.Tensor
) -> tf.Tensor:
    return learning_rate * tf.cast(number / tf.maximum(number, warmup_steps), learning_rate.dtype)


def _next_peak(values: Values, number: tf.Tensor, learning_rate: tf.Tensor) -> tf.Tensor:
    return tf.maximum(
        values["peak_rate"], _rate_with_warmup(learning_rate, number, values["warmup_steps"])
    )


def _share(values: Values, number: tf.Tensor, learning_rate: tf.Tensor) -> tf.Tensor:
    """The new z's share in the mean x.

    Each z counts by the square of the peak rate. `mean_count` is the sum of those squares, divided
    by the latest one. It is 0 in state from Keras, where every z so far counted equally.
    """
    fading = tf.square(tf.math.divide_no_nan(values["peak_rate"], values["next_peak"]))
    return 1 / tf.where(values["mean_count"] > 0, values["mean_count"] * fading + 1, number)


def _constrain_z(
    values: Values, slots: Slots, constrain: Callable[[tf.Tensor], tf.Tensor]
) -> tuple[Slots, tf.Tensor]:
    """Constrains z, so that x is a mean of allowed points. y follows as if z had stepped there."""
    z = slots["momentum"]
    allowed = constrain(z)
    part_of_z = tf.cast(1 - values["beta_1"] * (1 - values["share"]), z.dtype)
    return {"momentum": allowed}, (allowed - z) * part_of_z


_SCHEDULE_FREE_ADAMW = Rule(
    "schedule_free_adamw",
    _schedule_free_adamw,
    {"momentum": Slot(narrow=False, holds_weight=True), "velocity": Slot(signed=False)},
    kernel="schedule_free_adamw",
    scalars={
        "peak_rate": ScalarState(lambda values, _: values["next_peak"]),
        "mean_count": ScalarState(lambda values, _: 1 / values["share"], on_new_weight=_EMPTY_MEAN),
        "averaged": ScalarState(lambda values, _: tf.zeros([], tf.float64)),
    },
    derived={"next_peak": _next_peak, "share": _share},
    constrain_slots=_constrain_z,
    sample={"warmup_steps": 5.0},  # A valid value for the kernel's self-check.
)


@public_optimizer
class FusedScheduleFreeAdamW(FusedOptimizer):
    """Schedule-free AdamW, as in its authors' `schedulefree` (Defazio et al., arXiv 2405.15682).

    The iterate z and its running mean x start at the weight. With g the gradient, t the step count,
    v as in Adam, and r the learning rate with its warm-up:

        z = z - r * (g / (sqrt(v / (1 - beta_2**t)) + epsilon) + weight_decay * y)
        x = x + (z - x) * c    # c weighs each z by the square of the largest r so far
        y = (1 - beta_1) * z + beta_1 * x

    The weights hold y while they train. Validation, saved models and the end of `fit` get x. A
    custom loop calls `eval()` and `train()`.

    Example:
        model.compile(optimizer=fo.FusedScheduleFreeAdamW(warmup_steps=500), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: Where the weight lies between z and its mean x, in [0, 1].
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        warmup_steps: The updates over which the learning rate rises from 0.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    # There is no `lazy` (updating only a sparse gradient's rows), as every row's mean always moves.
    beta_1 = Argument(_arguments.fraction)
    beta_2 = Argument(_arguments.below_one)
    epsilon = Argument(_arguments.at_least_zero)
    warmup_steps = Argument(_arguments.at_least_zero)

    def __init__(
        self,
        learning_rate: Real = 0.0025,
        beta_1: Real = 0.9,
        beta_2: Real = 0.999,
        epsilon: Real = 1e-8,
        warmup_steps: Real = 0,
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
        **options: Unpack[FusedOptions],
    ) -> None:
        super().__init__(
            learning_rate,
            weight_decay=weight_decay,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name,
            **options,
        )
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.warmup_steps = warmup_steps
        self._engine.eval_weights = _Averages(self._engine)

    def _rule(self, variable: Any = None) -> Rule:
        return _SCHEDULE_FREE_ADAMW

    def _check(self, variables: Sequence[Any]) -> None:
        for variable in variables if self.shard_state else ():
            if variable.constraint is not None:
                raise ValueError(
                    f"{type(self).__name__} cannot take `shard_state=True` with the constraint of "
                    f"'{path_of(variable)}'. The constraint must also be applied to the "
                    "optimizer's own copy of that weight, of which each replica would hold only a "
                    "part. Remove the constraint, or leave out `shard_state`."
                )

    def eval(self) -> None:
        """Puts the average x in the weights.

        Call it on every rank if the state is sharded, or if the `exchange` lets each replica update
        its own weights between synchronizations.
        """
        stepping.use_eval_weights(self._engine)

    def train(self) -> None:
        """Puts y back in the weights. A step does so too, but with a gradient taken at x."""
        _Averages(self._engine).leave()

    def finalize_variable_values(self, var_list: Any) -> None:
        self.eval()
        super().finalize_variable_values(var_list)


class _Averages:
    """Moves the weights between y, where they train, and the average x. It is an `EvalWeights`."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def is_active(self) -> bool:
        return self._engine.is_built and bool(value_of(self._engine.state["averaged"]))

    def enter(self, saves_training_weights: bool) -> bool:
        """Puts x in the weights, and returns whether it did.

        With `saves_training_weights` it keeps a copy of y, so that `leave` restores y exactly.
        """
        engine = self._engine
        engine.restore.build_to_resume()
        if engine.restore.resumes:
            raise ValueError(
                "The averaged weights need the restored state, which is loaded when the optimizer "
                "is built. Call `optimizer.build` first."
            )
        if engine.built is None or self.is_active():
            return False
        has_updated = value_of(engine.base.micro_step) >= engine.config.accumulation_steps
        # At a `beta_1` of 0 the weights are z, and nothing holds x.
        if not has_updated or not (beta_1 := self._beta_1()):
            return False
        with _contexts.uninterrupted(), engine.weight_tracker.own_change():
            if engine.built.layout.has_replica_weights and not saves_training_weights:
                self._average_z_over_replicas()
            engine.state.training_weights.clear()
            for index, replica, y, slots in self._whole_variables():
                if saves_training_weights:
                    engine.state.training_weights.setdefault(index, y.numpy())
                _write(replica, index, self._constrained(index, _average(y, slots, beta_1)))
            assign_copies(engine.state["averaged"], 1)
        return True

    def leave(self) -> None:
        """Puts y back in the weights."""
        if not self.is_active():
            return
        state, beta_1 = self._engine.state, self._beta_1()
        with _contexts.uninterrupted(), self._engine.weight_tracker.own_change():
            for index, replica, x, slots in self._whole_variables():
                y = self._constrained(index, x + (_z_of(slots, x) - x) * (1 - beta_1))
                if (saved_y := state.training_weights.get(index)) is not None and beta_1:
                    # Computing y from x rounds, so prefer the saved y, except where x has been
                    # assigned since.
                    expected = self._constrained(
                        index, _average(tf.constant(saved_y), slots, beta_1)
                    )
                    dtype = replica.parameters[index].weight.dtype
                    y = tf.where(tf.cast(expected, dtype) == tf.cast(x, dtype), saved_y, y)
                _write(replica, index, y)
            state.training_weights.clear()
            assign_copies(state["averaged"], 0)

    def _beta_1(self) -> float:
        source, micro_step = self._engine.config["beta_1"], self._engine.base.micro_step
        return float(hyperparameters.scalar_from("beta_1", source, micro_step))

    def _constrained(self, index: int, value: tf.Tensor) -> tf.Tensor:
        dtype = self._engine.state.replicas[0].parameters[index].weight.dtype
        return constrained(value, dtype, self._engine.require_built().variables[index].constraint)

    def _average_z_over_replicas(self) -> None:
        """Replicas that update on their own differ in z. Averaging it gives them the same x."""
        engine = self._engine
        for copies in zip(*(replica.parameters for replica in engine.state.replicas), strict=True):
            if not copies[0].slots:
                continue
            with keras_internals.in_strategy_of(engine.optimizer):
                ys = [View(copy).read_weight() for copy in copies]
                gaps = [[_z_of(_slots_of(copy), y) - y] for copy, y in zip(copies, ys, strict=True)]
                for copy, y, (total,) in zip(
                    copies, ys, engine.communicator.sum(gaps), strict=True
                ):
                    z = y + total / engine.communicator.size
                    copy.slots["momentum"].assign(z, read_value=False)

    def _whole_variables(self) -> Iterator[tuple[int, ReplicaState, tf.Tensor, Slots]]:
        """Yields (variable index, replica, weight, slots), with any shards gathered."""
        replicas = self._engine.state.replicas
        for index, first in enumerate(replicas[0].parameters):
            if first.slots:
                for replica in replicas:
                    parameter = replica.parameters[index]
                    yield index, replica, View(parameter).read_weight(), _slots_of(parameter)
            elif replicas[0].shards and replicas[0].shards[index].slots:
                shards = [replica.shards[index] for replica in replicas]
                slots = {
                    name: self._gather([shard.slots[name].read_value() for shard in shards], first)
                    for name in shards[0].slots
                }
                weight = self._gather([ShardView(shard).read_weight() for shard in shards], first)
                yield from ((index, replica, weight, slots) for replica in replicas)

    def _gather(self, shards: Sequence[tf.Tensor], like: Parameter) -> tf.Tensor:
        with keras_internals.in_strategy_of(self._engine.optimizer):
            return tf.reshape(self._engine.communicator.gather(shards)[0], like.weight.shape)


def _slots_of(parameter: Parameter) -> Slots:
    return {name: slot.read_value() for name, slot in parameter.slots.items()}


def _write(replica: ReplicaState, index: int, weight: tf.Tensor) -> None:
    with tf.device(replica.parameters[index].device):
        View(replica.parameters[index]).write_weight(weight)
        if replica.shards and (shard := replica.shards[index]).master is not None:
            shard.master.assign(tf.reshape(weight, [-1])[slice(*shard.shard_range or ())])
