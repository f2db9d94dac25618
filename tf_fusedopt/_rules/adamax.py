from __future__ import annotations

import tensorflow as tf

from tf_fusedopt._ops.rule import Update
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._state.layout import Slot


@serializable
class FusedAdamax(ElementwiseOptimizer):
    """`keras.optimizers.Adamax`, fused (Kingma and Ba, arXiv 1412.6980).

        w = w - learning_rate * weight_decay * w
        m = beta_1 * m + (1 - beta_1) * g
        u = max(beta_2 * u, abs(g))
        w = w - learning_rate / (1 - beta_1**t) * m / (u + epsilon)

    Example:
        model.compile(optimizer=FusedAdamax(2e-3), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the largest gradient so far, in [0, 1].
        epsilon: Added to the denominator.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {"momentum": Slot(), "norm": Slot(signed=False)}
    defaults = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}
    _CHECKS = {
        "beta_1": arguments.below_one,
        "beta_2": arguments.fraction,
        "epsilon": arguments.at_least_zero,
    }
    _KERNELS = {"adamax": tuple(slots)}

    @staticmethod
    def formula(step: Update, beta_1: Scalar, beta_2: Scalar, epsilon: Scalar) -> tf.Tensor:
        slots, g = step.slots, step.gradient
        slots["momentum"] += (g - slots["momentum"]) * (1 - beta_1)
        slots["norm"] = tf.maximum(slots["norm"] * beta_2, tf.abs(g))
        alpha = step.rate / (1 - beta_1**step.number)
        return step.weight - slots["momentum"] * alpha / (slots["norm"] + epsilon)
