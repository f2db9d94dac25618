from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable
from tf_fusedopt._state.layout import Slot


def _rmsprop(update: Update, rho: tf.Tensor, epsilon: tf.Tensor, momentum: tf.Tensor) -> tf.Tensor:
    slots, g = update.slots, update.g
    spread = slots["velocity"] = update.blend(slots["velocity"], tf.square(g), rho)
    if "average_gradient" in slots:
        slots["average_gradient"] = update.blend(slots["average_gradient"], g, rho)
        spread -= tf.square(slots["average_gradient"])
    step = g * update.rate / tf.sqrt(spread + update.cast(epsilon))
    if "momentum" in slots:
        step = slots["momentum"] = slots["momentum"] * update.cast(momentum) + step
    return update.decayed() - step


# By whether it is centered, and whether it has momentum.
_RULES = {
    (centered, moves): rule(
        "centered_" * centered + "rmsprop" + "_momentum" * moves,
        *["velocity"] + ["momentum"] * moves + ["average_gradient"] * centered,
    )(_rmsprop)
    for centered in (False, True)
    for moves in (False, True)
}


@serializable
class FusedRMSprop(FusedOptimizer):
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
        lazy: Whether a sparse gradient updates only the rows that it holds.
        **common: Keras's optimizer arguments, and `regularizer`, `decay_regularized`,
            `accumulation_reduction`, `skip_nonfinite`, `implementation`, `accumulator_dtype`,
            `state_dtype`, `master_weights` and `shard_state`.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "rho": arguments.fraction,
        "momentum": arguments.fraction,
        "epsilon": arguments.positive,
        "centered": arguments.flag,
        "lazy": arguments.flag_in_place_of("weight_decay"),
    }
    _MOMENTUM_HOLDS_THE_RATE = True

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.9,
        momentum: float = 0.0,
        epsilon: float = 1e-7,
        centered: bool = False,
        lazy: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self.rho = rho
        self.momentum = momentum
        self.epsilon = epsilon
        self.centered = centered
        self.lazy = lazy

    def _rule(self) -> Rule:
        return _RULES[self.centered, self._uses("momentum")]

    def _slot_runs(self) -> tuple[tuple[Slot, ...], ...]:
        return tuple((Slot(name),) for name in self._rule().slots)

    def _state_dtypes(self) -> Sequence[str]:
        # It takes the root of a difference of two slots, which rounding can make negative.
        return ("float32",) if self.centered else super()._state_dtypes()
