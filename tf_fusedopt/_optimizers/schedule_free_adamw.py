from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable
from tf_fusedopt._state.layout import Slot, exact_slot


@rule("schedule_free_adamw", "momentum", "velocity", sample={"warmup_steps": 5.0})
def schedule_free_adamw(
    update: Update,
    beta_1: tf.Tensor,
    beta_2: tf.Tensor,
    epsilon: tf.Tensor,
    warmup_steps: tf.Tensor,
) -> tf.Tensor:
    slots, g, t, y = update.slots, update.g, update.number, update.decayed()
    # The first update replaces the weight by z, which would undo an assignment since the build.
    z = tf.where(tf.equal(t, 1), update.w, slots["momentum"])
    slots["velocity"] += (tf.square(g) - slots["velocity"]) * update.cast(1 - beta_2)
    rate = update.rate * update.cast(t / tf.maximum(t, warmup_steps))
    root = tf.sqrt(slots["velocity"] / update.bias_correction(beta_2))
    step = g * rate / (root + update.cast(epsilon))
    slots["momentum"] = z - step
    return y + ((z - y) * update.cast(1 / t) - step * update.cast(1 - beta_1 + beta_1 / t))


@serializable
class FusedScheduleFreeAdamW(FusedOptimizer):
    """`keras.optimizers.ScheduleFreeAdamW`, fused (Defazio et al., arXiv 2405.15682).

    With v as in Adam, z starting at the weight, and r the rate after the warm-up:

        w = w - learning_rate * weight_decay * w
        x = (w - (1 - beta_1) * z) / beta_1
        z = z - r * g / (sqrt(v / (1 - beta_2**t)) + epsilon)
        x = x + (z - x) / t
        w = (1 - beta_1) * z + beta_1 * x

    On TensorFlow, Keras 3.16 acts as if `beta_1` were 1. Pass that to repeat its results.

    Example:
        model.compile(optimizer=FusedScheduleFreeAdamW(warmup_steps=500), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The weight's place between z and its mean x, in [0, 1].
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        warmup_steps: The updates over which the rate rises from 0.
        **common: `regularizer`, `decay_regularized`, `accumulation_reduction`, `skip_nonfinite`,
            `implementation`, `accumulator_dtype`, `state_dtype`, `master_weights` and
            `shard_state`. The other arguments are those of every Keras optimizer.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "beta_1": arguments.fraction,
        "beta_2": arguments.below_one,
        "epsilon": arguments.at_least_zero,
        "warmup_steps": arguments.at_least_zero,
    }

    def __init__(
        self,
        learning_rate: Any = 0.0025,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-8,
        warmup_steps: float = 0,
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
        self.warmup_steps = warmup_steps

    def _rule(self) -> Rule:
        return schedule_free_adamw

    def _slot_runs(self) -> tuple[tuple[Slot, ...], ...]:
        return ((exact_slot("momentum", tf.convert_to_tensor), Slot("velocity")),)
