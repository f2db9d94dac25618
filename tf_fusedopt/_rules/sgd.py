from __future__ import annotations

from typing import Any

import tensorflow as tf

from tf_fusedopt._ops.rule import Update
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._state.layout import Slot


@serializable
class FusedSGD(ElementwiseOptimizer):
    """`keras.optimizers.SGD`, fused.

        w = w - learning_rate * weight_decay * w
        v = momentum * v - learning_rate * g
        w = w + v    # With nesterov: w + momentum * v - learning_rate * g

    Example:
        model.compile(optimizer=FusedSGD(0.1, momentum=0.9), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        momentum: In [0, 1]. At 0 the optimizer has no slots.
        nesterov: Whether to use Nesterov's momentum.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {"momentum": Slot(holds_rate=True)}
    defaults = {"learning_rate": 0.01, "momentum": 0.0, "nesterov": False}
    _CHECKS = {"momentum": arguments.fraction}
    _KERNELS = {"sgd": (), "momentum": tuple(slots)}
    _RULE_OPTIONS = {"rests": True}

    @staticmethod
    def formula(step: Update, momentum: Scalar, nesterov: bool) -> tf.Tensor:
        delta = step.gradient * step.rate
        if not step.slots:
            return step.weight - delta
        velocity = step.slots["momentum"] = step.slots["momentum"] * momentum - delta
        return step.weight + (velocity * momentum - delta if nesterov else velocity)

    def _kernel(self) -> str:
        return "momentum" if self._uses("momentum") else "sgd"

    @property
    def momentums(self) -> list[Any]:
        """Each variable's momentum. As in Keras, it is empty at a momentum of 0."""
        return self._state.positional("momentum") if self.built and self._rule().slots else []
