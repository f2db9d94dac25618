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
class FusedAdadelta(ElementwiseOptimizer):
    """`keras.optimizers.Adadelta`, fused (Zeiler, arXiv 1212.5701).

        w = w - learning_rate * weight_decay * w
        a = rho * a + (1 - rho) * g**2
        s = g * sqrt(d + epsilon) / sqrt(a + epsilon)
        d = rho * d + (1 - rho) * s**2
        w = w - learning_rate * s

    Example:
        model.compile(optimizer=FusedAdadelta(1.0), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        rho: The decay of both running means, in [0, 1].
        epsilon: Added under both roots. It sets the size of the first steps.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {"accumulated_grad": Slot(signed=False), "accumulated_delta_var": Slot(signed=False)}
    defaults = {"rho": 0.95, "epsilon": 1e-7}
    _CHECKS = {"rho": arguments.fraction, "epsilon": arguments.at_least_zero}
    _KERNELS = {"adadelta": tuple(slots)}

    @staticmethod
    def formula(step: Update, rho: Scalar, epsilon: Scalar) -> tf.Tensor:
        slots, g = step.slots, step.gradient
        squares = slots["accumulated_grad"] = blend(slots["accumulated_grad"], g * g, rho)
        delta = tf.sqrt(slots["accumulated_delta_var"] + epsilon) * g / tf.sqrt(squares + epsilon)
        slots["accumulated_delta_var"] = blend(slots["accumulated_delta_var"], delta * delta, rho)
        return step.weight - delta * step.rate
