from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable
from tf_fusedopt._state.layout import Slot


@rule("adagrad", "square_sum")
def adagrad(update: Update, epsilon: tf.Tensor) -> tf.Tensor:
    update.slots["square_sum"] += tf.square(update.g)
    root = tf.sqrt(update.slots["square_sum"] + update.cast(epsilon))
    return update.decayed() - update.g * update.rate / root


@serializable
class FusedAdagrad(FusedOptimizer):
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
        lazy: Whether a sparse gradient updates only the rows that it holds.
        **common: `regularizer`, `decay_regularized`, `accumulation_reduction`, `skip_nonfinite`,
            `implementation`, `accumulator_dtype`, `state_dtype`, `master_weights` and
            `shard_state`. The other arguments are those of every Keras optimizer.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "initial_accumulator_value": arguments.fixed(arguments.at_least_zero),
        "epsilon": arguments.at_least_zero,
        "lazy": arguments.flag,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        initial_accumulator_value: float = 0.1,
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
        lazy: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **arguments.for_keras(locals()), **common)
        self.initial_accumulator_value = initial_accumulator_value
        self.epsilon = epsilon
        self.lazy = lazy

    def _rule(self) -> Rule:
        return adagrad

    def _slot_runs(self) -> tuple[tuple[Slot, ...], ...]:
        return ((Slot("square_sum", self.initial_accumulator_value),),)
