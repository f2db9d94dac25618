from __future__ import annotations

import tensorflow as tf

from tf_fusedopt._ops.rule import Update
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._rules.moments import blend
from tf_fusedopt._state.layout import Slot


@serializable
class FusedLion(ElementwiseOptimizer):
    """`keras.optimizers.Lion`, fused (Chen et al., arXiv 2302.06675).

        w = w - learning_rate * weight_decay * w
        w = w - learning_rate * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g

    Example:
        model.compile(optimizer=FusedLion(1e-4, weight_decay=0.1), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The momentum's share in the direction, in [0, 1].
        beta_2: The decay of the momentum, in [0, 1].
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {"momentum": Slot()}
    defaults = {"beta_1": 0.9, "beta_2": 0.99}
    _CHECKS = dict.fromkeys(defaults, arguments.fraction)
    _KERNELS = {"lion": tuple(slots)}

    @staticmethod
    def formula(step: Update, beta_1: Scalar, beta_2: Scalar) -> tf.Tensor:
        m = step.slots["momentum"]
        step.slots["momentum"] = blend(m, step.gradient, beta_2)
        return step.weight - tf.sign(blend(m, step.gradient, beta_1)) * step.rate
