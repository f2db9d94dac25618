from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable


@rule("lion", "momentum")
def lion(update: Update, beta_1: tf.Tensor, beta_2: tf.Tensor) -> tf.Tensor:
    m = update.slots["momentum"]
    update.slots["momentum"] = update.blend(m, update.g, beta_2)
    return update.decayed() - tf.sign(update.blend(m, update.g, beta_1)) * update.rate


@serializable
class FusedLion(FusedOptimizer):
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
        lazy: Whether a sparse gradient updates only the rows that it holds.
        **common: Keras's optimizer arguments, and `regularizer`, `decay_regularized`,
            `accumulation_reduction`, `skip_nonfinite`, `implementation`, `accumulator_dtype`,
            `state_dtype`, `master_weights` and `shard_state`.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "beta_1": arguments.fraction,
        "beta_2": arguments.fraction,
        "lazy": arguments.flag_in_place_of("weight_decay"),
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.99,
        lazy: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.lazy = lazy

    def _rule(self) -> Rule:
        return lion
