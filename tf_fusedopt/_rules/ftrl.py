from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_fusedopt._distribution.exchange.rounds import Follow
from tf_fusedopt._ops.interface import Step
from tf_fusedopt._ops.rule import Update
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._state.layout import Slot


def _solve_for_z(
    step: Step, index: int, slots: Mapping[str, tf.Tensor], before: tf.Tensor, after: tf.Tensor
) -> dict[str, tf.Tensor]:
    """Each update computes the weight anew from z, so z must give the weight of an exchange."""
    names = (
        "learning_rate_power",
        "l1_regularization_strength",
        "l2_regularization_strength",
        "beta",
    )
    power, l1, l2, beta = (tf.cast(step.hyperparameters[name], after.dtype) for name in names)
    rate = tf.cast(step.rate_of(index), after.dtype)
    quadratic = (slots["square_sum"] ** -power + beta) / rate + 2 * l2
    solved = -(after * quadratic + tf.sign(after) * l1)
    return {"linear": tf.where((after == before) | (rate == 0), slots["linear"], solved)}


@serializable
class FusedFtrl(ElementwiseOptimizer):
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
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {
        "square_sum": Slot(signed=False, initial="initial_accumulator_value"),
        "linear": Slot(),
    }
    defaults = {
        "learning_rate_power": -0.5,
        "initial_accumulator_value": 0.1,
        "l1_regularization_strength": 0.0,
        "l2_regularization_strength": 0.0,
        "l2_shrinkage_regularization_strength": 0.0,
        "beta": 0.0,
    }
    _CHECKS = {
        **dict.fromkeys(defaults, arguments.at_least_zero),
        "learning_rate_power": arguments.at_most_zero,
        "initial_accumulator_value": arguments.fixed(arguments.at_least_zero),
    }
    _KERNELS = {"ftrl": tuple(slots)}
    _RULE_OPTIONS = {"sample": {"learning_rate_power": -0.3}}

    @staticmethod
    def formula(
        step: Update,
        learning_rate_power: Scalar,
        l1_regularization_strength: Scalar,
        l2_regularization_strength: Scalar,
        l2_shrinkage_regularization_strength: Scalar,
        beta: Scalar,
    ) -> tf.Tensor:
        slots, g, w, rate = step.slots, step.gradient, step.weight, step.rate
        power, l1 = -learning_rate_power, l1_regularization_strength
        before = slots["square_sum"] ** power
        slots["square_sum"] += tf.square(g)
        after = slots["square_sum"] ** power
        shrunk = g + w * (2 * l2_shrinkage_regularization_strength)
        linear = slots["linear"] + (shrunk - (after - before) / rate * w)
        excess = tf.maximum(tf.minimum(linear, l1), -l1) - linear
        quadratic = (after + beta) / rate + 2 * l2_regularization_strength
        # The weight is a quotient of the slots. At rest both grow alike, or it would jump later.
        at_rest = slots["linear"] * tf.where(
            tf.equal(before, 0), tf.ones_like(rate), after / before
        )
        slots["linear"] = tf.where(tf.equal(rate, 0), at_rest, linear)
        return tf.where(tf.equal(rate, 0), w, tf.math.divide_no_nan(excess, quadratic))

    def _follow(self) -> Follow:
        return _solve_for_z

    def _state_dtypes(self) -> Sequence[str]:
        return ("float32", "bfloat16")  # The weight is a quotient of the slots, and as coarse.
