from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable


@rule("adadelta", "accumulated_grad", "accumulated_delta_var")
def adadelta(update: Update, rho: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
    slots, g, floor = update.slots, update.g, update.cast(epsilon)
    squares = slots["accumulated_grad"] = update.blend(slots["accumulated_grad"], g * g, rho)
    step = tf.sqrt(slots["accumulated_delta_var"] + floor) * g / tf.sqrt(squares + floor)
    slots["accumulated_delta_var"] = update.blend(slots["accumulated_delta_var"], step * step, rho)
    return update.decayed() - step * update.rate


@serializable
class FusedAdadelta(FusedOptimizer):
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
        **common: `regularizer`, `decay_regularized`, `accumulation_reduction`, `skip_nonfinite`,
            `implementation`, `accumulator_dtype`, `state_dtype`, `master_weights` and
            `shard_state`. The other arguments are those of every Keras optimizer.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "rho": arguments.fraction,
        "epsilon": arguments.at_least_zero,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        rho: float = 0.95,
        epsilon: float = 1e-7,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **arguments.for_keras(locals()), **common)
        self.rho = rho
        self.epsilon = epsilon

    def _rule(self) -> Rule:
        return adadelta
