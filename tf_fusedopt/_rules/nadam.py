from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt._ops.rule import Update
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._ops.views import compute_dtype
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._rules.moments import MOMENTS, advance_moments
from tf_fusedopt._state.table import Row, Saved
from tf_fusedopt._state.variables import backing


def _momentum(beta_1: Any, number: Any) -> Any:
    return beta_1 * (1 - 0.5 * 0.96**number)


def _next_product(values: Mapping[str, Any], number: tf.Tensor) -> tf.Tensor:
    return values["momentum_product"] * _momentum(values["beta_1"], number)


@serializable
class FusedNadam(ElementwiseOptimizer):
    """`keras.optimizers.Nadam`, fused: Adam with Nesterov's momentum (Dozat, 2016).

    With m and v as in Adam, u(t) = beta_1 * (1 - 0.96**t / 2), and P(t) = u(1) * ... * u(t):

        w = w - learning_rate * weight_decay * w
        d = u(t + 1) * m / (1 - P(t + 1)) + (1 - u(t)) * g / (1 - P(t))
        w = w - learning_rate * d / (sqrt(v / (1 - beta_2**t)) + epsilon)

    Example:
        model.compile(optimizer=FusedNadam(1e-3), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = MOMENTS
    defaults = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}
    _CHECKS = {
        "beta_1": arguments.below_one,
        "beta_2": arguments.below_one,
        "epsilon": arguments.at_least_zero,
    }
    _KERNELS = {"nadam": tuple(slots)}
    _RULE_OPTIONS = {"scalars": {"momentum_product": _next_product}}

    @staticmethod
    def formula(
        step: Update, beta_1: Scalar, beta_2: Scalar, epsilon: Scalar, momentum_product: Scalar
    ) -> tf.Tensor:
        advance_moments(step, beta_1, beta_2)
        present, following = _momentum(beta_1, step.number), _momentum(beta_1, step.number + 1)
        product = momentum_product * present
        ahead = step.slots["momentum"] * (following / (1 - product * following))
        ahead += step.gradient * ((1 - present) / (1 - product))
        root = tf.sqrt(step.slots["velocity"] / (1 - beta_2**step.number))
        return step.weight - ahead * step.rate / (root + epsilon)

    def _more_rows(self, variables: Sequence[Any]) -> Sequence[Row]:
        dtype = compute_dtype(backing(variables[0])) if variables else tf.float32
        return [Row("momentum_product", None, (), dtype, 1, saved=Saved.BY_POSITION)]
