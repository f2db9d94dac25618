from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable
from tf_fusedopt._state.layout import Slot


@rule("ftrl", "square_sum", "linear", sample={"learning_rate_power": -0.3})
def ftrl(
    update: Update,
    learning_rate_power: tf.Tensor,
    l1_regularization_strength: tf.Tensor,
    l2_regularization_strength: tf.Tensor,
    l2_shrinkage_regularization_strength: tf.Tensor,
    beta: tf.Tensor,
) -> tf.Tensor:
    slots, g, w, rate = update.slots, update.g, update.decayed(), update.rate
    power, l1 = update.cast(-learning_rate_power), update.cast(l1_regularization_strength)
    before = slots["square_sum"] ** power
    slots["square_sum"] += tf.square(g)
    after = slots["square_sum"] ** power
    shrunk = g + w * update.cast(2 * l2_shrinkage_regularization_strength)
    linear = slots["linear"] + (shrunk - (after - before) / rate * w)
    excess = tf.maximum(tf.minimum(linear, l1), -l1) - linear
    quadratic = (after + update.cast(beta)) / rate + update.cast(2 * l2_regularization_strength)
    # The weight is a quotient of the slots. At rest both grow alike, or it would jump later.
    at_rest = slots["linear"] * tf.where(tf.equal(before, 0), update.cast(1), after / before)
    slots["linear"] = tf.where(tf.equal(rate, 0), at_rest, linear)
    return tf.where(tf.equal(rate, 0), w, tf.math.divide_no_nan(excess, quadratic))


@serializable
class FusedFtrl(FusedOptimizer):
    """`keras.optimizers.Ftrl`, fused (McMahan et al., "Ad Click Prediction", 2013).

        w = w - learning_rate * weight_decay * w
        p = -learning_rate_power
        z = z + g + 2 * l2_shrinkage * w - ((n + g**2)**p - n**p) / learning_rate * w
        n = n + g**2
        w = (clip(z, -l1, l1) - z) / ((n**p + beta) / learning_rate + 2 * l2)

    The weight is computed anew from the slots, so the first update sets the rows without a gradient
    to 0, unless it is `lazy`. At a rate of 0 the weight stays, and z grows as n**p does.

    Example:
        optimizer = FusedFtrl(0.1, l1_regularization_strength=1e-3, lazy=True)

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        learning_rate_power: At most 0. The default is the fastest, as it takes only a root.
        initial_accumulator_value: Where the sum of squares starts.
        l1_regularization_strength: Weights with a smaller z than this are exactly 0.
        l2_regularization_strength: Added to the denominator, twice.
        l2_shrinkage_regularization_strength: An L2 penalty that enters z, and not n.
        beta: Damps the first steps.
        lazy: Whether a sparse gradient updates only the rows that it holds.
        **common: `regularizer`, `decay_regularized`, `accumulation_reduction`, `skip_nonfinite`,
            `implementation`, `accumulator_dtype`, `state_dtype`, `master_weights` and
            `shard_state`. The other arguments are those of every Keras optimizer.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "learning_rate_power": arguments.at_most_zero,
        "initial_accumulator_value": arguments.fixed(arguments.at_least_zero),
        "l1_regularization_strength": arguments.at_least_zero,
        "l2_regularization_strength": arguments.at_least_zero,
        "l2_shrinkage_regularization_strength": arguments.at_least_zero,
        "beta": arguments.at_least_zero,
        "lazy": arguments.flag,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        learning_rate_power: float = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: float = 0.0,
        l2_regularization_strength: float = 0.0,
        l2_shrinkage_regularization_strength: float = 0.0,
        beta: float = 0.0,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        lazy: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **arguments.for_keras(locals()), **common)
        self.learning_rate_power = learning_rate_power
        self.initial_accumulator_value = initial_accumulator_value
        self.l1_regularization_strength = l1_regularization_strength
        self.l2_regularization_strength = l2_regularization_strength
        self.l2_shrinkage_regularization_strength = l2_shrinkage_regularization_strength
        self.beta = beta
        self.lazy = lazy

    def _rule(self) -> Rule:
        return ftrl

    def _slot_runs(self) -> tuple[tuple[Slot, ...], ...]:
        return ((Slot("square_sum", self.initial_accumulator_value), Slot("linear")),)

    def _state_dtypes(self) -> Sequence[str]:
        return ("float32", "bfloat16")  # The weight is a quotient of the slots, and as coarse.
