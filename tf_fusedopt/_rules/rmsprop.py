from __future__ import annotations

from collections.abc import Mapping, Sequence

import tensorflow as tf

from tf_fusedopt._ops.rule import Update
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._rules.moments import blend
from tf_fusedopt._state.layout import Slot


@serializable
class FusedRMSprop(ElementwiseOptimizer):
    """`keras.optimizers.RMSprop`, fused.

        w = w - learning_rate * weight_decay * w
        v = rho * v + (1 - rho) * g**2
        a = rho * a + (1 - rho) * g    # If centered, and otherwise 0
        m = momentum * m + learning_rate * g / sqrt(v - a**2 + epsilon)
        w = w - m

    Example:
        model.compile(optimizer=FusedRMSprop(1e-3, momentum=0.9), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        rho: The decay of the running means, in [0, 1].
        momentum: In [0, 1].
        epsilon: Added under the root. Above 0.
        centered: Whether to divide by the gradient's deviation, and not its root mean square.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {
        "velocity": Slot(signed=False),
        "momentum": Slot(holds_rate=True),
        "average_gradient": Slot(),
    }
    defaults = {"rho": 0.9, "momentum": 0.0, "epsilon": 1e-7, "centered": False}
    _CHECKS = {
        "rho": arguments.fraction,
        "momentum": arguments.fraction,
        "epsilon": arguments.positive,
    }
    _KERNELS = {
        "rmsprop": ("velocity",),
        "rmsprop_momentum": ("velocity", "momentum"),
        "centered_rmsprop": ("velocity", "average_gradient"),
        "centered_rmsprop_momentum": tuple(slots),
    }

    @staticmethod
    def formula(step: Update, rho: Scalar, epsilon: Scalar, momentum: Scalar) -> tf.Tensor:
        slots, g = step.slots, step.gradient
        spread = slots["velocity"] = blend(slots["velocity"], tf.square(g), rho)
        if "average_gradient" in slots:
            slots["average_gradient"] = blend(slots["average_gradient"], g, rho)
            spread -= tf.square(slots["average_gradient"])
        delta = g * step.rate / tf.sqrt(spread + epsilon)
        if "momentum" in slots:
            delta = slots["momentum"] = slots["momentum"] * momentum + delta
        return step.weight - delta

    def _kernel(self) -> str:
        return "centered_" * self.centered + "rmsprop" + "_momentum" * self._uses("momentum")

    def _slots(self) -> Sequence[Mapping[str, Slot]]:
        return [{name: self.slots[name]} for name in self._rule().slots]

    def _state_dtypes(self) -> Sequence[str]:
        # It takes the root of a difference of two slots, which rounding can make negative.
        return ("float32",) if self.centered else super()._state_dtypes()
