"""FTRL. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

In the formulas, w is a weight and g its gradient.
"""

from __future__ import annotations

from typing import Any, Unpack

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.rule import (
    Rule,
    Slot,
    Slots,
    Update,
    Values,
)
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer


def _solve_for_z(
    values: Values, learning_rate: tf.Tensor, slots: Slots, before: tf.Tensor, after: tf.Tensor
) -> Slots:
    """Solves for the slot z ("linear") that gives the weight `after`.

    Each update computes the weight anew from z, which would undo a change that came from
    synchronizing the replicas.
    """
    names = (
        "learning_rate_power",
        "l1_regularization_strength",
        "l2_regularization_strength",
        "beta",
    )
    power, l1, l2, beta = (tf.cast(values[name], after.dtype) for name in names)
    lr = tf.cast(learning_rate, after.dtype)
    quadratic = (slots["square_sum"] ** -power + beta) / lr + 2 * l2
    solved = -(after * quadratic + tf.sign(after) * l1)
    return {"linear": tf.where((after == before) | (lr == 0), slots["linear"], solved)}


def _ftrl(
    step: Update,
    learning_rate_power: Scalar,
    l1_regularization_strength: Scalar,
    l2_regularization_strength: Scalar,
    l2_shrinkage_regularization_strength: Scalar,
    beta: Scalar,
) -> tf.Tensor:
    slots, g, w, lr = step.slots, step.gradient, step.weight, step.rate
    power, l1 = -learning_rate_power, l1_regularization_strength
    old_root = slots["square_sum"] ** power  # A square root, at the default power.
    slots["square_sum"] += tf.square(g)
    new_root = slots["square_sum"] ** power
    g_with_shrinkage = g + w * (2 * l2_shrinkage_regularization_strength)
    linear = slots["linear"] + (g_with_shrinkage - (new_root - old_root) / lr * w)
    excess = tf.maximum(tf.minimum(linear, l1), -l1) - linear
    quadratic = (new_root + beta) / lr + 2 * l2_regularization_strength
    # The weight follows from `linear` over the root. At a learning rate of 0 the root still grows,
    # so `linear` is scaled with it. Otherwise the weight would jump once the rate rises.
    rescaled = slots["linear"] * tf.where(
        tf.equal(old_root, 0), tf.ones_like(lr), new_root / old_root
    )
    slots["linear"] = tf.where(tf.equal(lr, 0), rescaled, linear)
    return tf.where(tf.equal(lr, 0), w, tf.math.divide_no_nan(excess, quadratic))


_FTRL = Rule(
    "ftrl",
    _ftrl,
    {"square_sum": Slot(signed=False, initial="initial_accumulator_value"), "linear": Slot()},
    kernel="ftrl",
    keras_names={"square_sum": "accumulator"},
    # The weight is computed from the slots, so int8 slots would leave it only 8 bits of precision.
    state_dtypes=("float32", "bfloat16"),
    follow_weight=_solve_for_z,
    sample={"learning_rate_power": -0.3},  # A valid value for the kernel's self-check.
)


@public_optimizer
class FusedFtrl(FusedOptimizer):
    """`keras.optimizers.Ftrl`, fused (McMahan et al., "Ad Click Prediction", 2013).

    With the slots n, the sum of squared gradients, and z, the linear term:

        w = w - learning_rate * weight_decay * w
        p = -learning_rate_power
        z = z + g + 2 * l2_shrinkage * w - ((n + g**2)**p - n**p) / learning_rate * w
        n = n + g**2
        w = (clip(z, -l1, l1) - z) / ((n**p + beta) / learning_rate + 2 * l2)

    The weight is computed anew from the slots, so the first update sets the rows without a gradient
    to 0, unless it is `lazy`. At a learning rate of 0 the weight stays, and z grows as n**p does.

    Example:
        optimizer = fo.FusedFtrl(0.1, l1_regularization_strength=1e-3, lazy=True)

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        learning_rate_power: At most 0. The default is the fastest, as it takes only a root.
        initial_accumulator_value: Where the sum of squares starts.
        l1_regularization_strength: Weights with a smaller z than this are exactly 0.
        l2_regularization_strength: Added to the denominator, twice.
        l2_shrinkage_regularization_strength: An L2 penalty that enters z, and not n.
        beta: Damps the first steps.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    learning_rate_power = Argument(_arguments.at_most_zero)
    initial_accumulator_value = Argument(_arguments.fixed(_arguments.at_least_zero))
    l1_regularization_strength = Argument(_arguments.at_least_zero)
    l2_regularization_strength = Argument(_arguments.at_least_zero)
    l2_shrinkage_regularization_strength = Argument(_arguments.at_least_zero)
    beta = Argument(_arguments.at_least_zero)
    lazy = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.001,
        learning_rate_power: Real = -0.5,
        initial_accumulator_value: float = 0.1,
        l1_regularization_strength: Real = 0.0,
        l2_regularization_strength: Real = 0.0,
        l2_shrinkage_regularization_strength: Real = 0.0,
        beta: Real = 0.0,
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
        *,
        lazy: bool = False,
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
        self.learning_rate_power = learning_rate_power
        self.initial_accumulator_value = initial_accumulator_value
        self.l1_regularization_strength = l1_regularization_strength
        self.l2_regularization_strength = l2_regularization_strength
        self.l2_shrinkage_regularization_strength = l2_shrinkage_regularization_strength
        self.beta = beta
        self.lazy = lazy

    def _rule(self, variable: Any = None) -> Rule:
        return _FTRL
