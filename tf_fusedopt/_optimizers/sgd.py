from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable


@rule("sgd")
def sgd(update: Update) -> tf.Tensor:
    return update.decayed() - update.g * update.rate


@rule("momentum", "momentum")
def sgd_with_momentum(update: Update, momentum: tf.Tensor, nesterov: bool) -> tf.Tensor:
    step, momentum = update.g * update.rate, update.cast(momentum)
    velocity = update.slots["momentum"] = update.slots["momentum"] * momentum - step
    return update.decayed() + (velocity * momentum - step if nesterov else velocity)


@serializable
class FusedSGD(FusedOptimizer):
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
        lazy: Whether a sparse gradient updates only the rows that it holds.
        **common: Keras's optimizer arguments, and `regularizer`, `decay_regularized`,
            `accumulation_reduction`, `skip_nonfinite`, `implementation`, `accumulator_dtype`,
            `state_dtype`, `master_weights` and `shard_state`.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "momentum": arguments.fraction,
        "nesterov": arguments.flag,
        "lazy": arguments.flag_in_place_of("weight_decay"),
    }
    _MOMENTUM_HOLDS_THE_RATE = True

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.0,
        nesterov: bool = False,
        lazy: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self.momentum = momentum
        self.nesterov = nesterov
        self.lazy = lazy

    def _rule(self) -> Rule:
        return sgd_with_momentum if self._uses("momentum") else sgd

    @property
    def momentums(self) -> list[Any]:
        """Each variable's momentum. As in Keras, it is empty at a momentum of 0."""
        return self._state.positional("momentum") if self.built and self._rule().slots else []
