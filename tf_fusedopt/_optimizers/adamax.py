from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable


@rule("adamax", "momentum", "norm")
def adamax(update: Update, beta_1: tf.Tensor, beta_2: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
    slots, g = update.slots, update.g
    slots["momentum"] += (g - slots["momentum"]) * update.cast(1 - beta_1)
    slots["norm"] = tf.maximum(slots["norm"] * update.cast(beta_2), tf.abs(g))
    alpha = update.rate / update.bias_correction(beta_1)
    return update.decayed() - slots["momentum"] * alpha / (slots["norm"] + update.cast(epsilon))


@serializable
class FusedAdamax(FusedOptimizer):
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
        **common: `regularizer`, `decay_regularized`, `accumulation_reduction`, `skip_nonfinite`,
            `implementation`, `accumulator_dtype`, `state_dtype`, `master_weights` and
            `shard_state`. The other arguments are those of every Keras optimizer.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "beta_1": arguments.below_one,
        "beta_2": arguments.fraction,
        "epsilon": arguments.at_least_zero,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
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
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon

    def _rule(self) -> Rule:
        return adamax
