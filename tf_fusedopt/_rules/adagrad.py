from __future__ import annotations

import tensorflow as tf

from tf_fusedopt._ops.rule import Update
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._state.layout import Slot


@serializable
class FusedAdagrad(ElementwiseOptimizer):
    """`keras.optimizers.Adagrad`, fused (Duchi, Hazan and Singer, 2011).

        w = w - learning_rate * weight_decay * w
        n = n + g**2
        w = w - learning_rate * g / sqrt(n + epsilon)

    Example:
        model.compile(optimizer=FusedAdagrad(0.05, lazy=True), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        initial_accumulator_value: Where the sum of squares starts.
        epsilon: Added under the root.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {"square_sum": Slot(signed=False, initial="initial_accumulator_value")}
    defaults = {"initial_accumulator_value": 0.1, "epsilon": 1e-7}
    _CHECKS = {
        "initial_accumulator_value": arguments.fixed(arguments.at_least_zero),
        "epsilon": arguments.at_least_zero,
    }
    _KERNELS = {"adagrad": tuple(slots)}

    @staticmethod
    def formula(step: Update, epsilon: Scalar) -> tf.Tensor:
        step.slots["square_sum"] += tf.square(step.gradient)
        return step.weight - step.gradient * step.rate / tf.sqrt(step.slots["square_sum"] + epsilon)
