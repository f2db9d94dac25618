from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.moments import advance_moments
from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable
from tf_fusedopt._state.layout import Slot


def _adam(update: Update, beta_1: tf.Tensor, beta_2: tf.Tensor, epsilon: tf.Tensor) -> tf.Tensor:
    advance_moments(update, beta_1, beta_2)
    m, v = update.slots["momentum"], update.slots["velocity"]
    if "velocity_hat" in update.slots:
        v = update.slots["velocity_hat"] = tf.maximum(update.slots["velocity_hat"], v)
    alpha = update.rate * tf.sqrt(update.bias_correction(beta_2)) / update.bias_correction(beta_1)
    return update.decayed() - m * alpha / (tf.sqrt(v) + update.cast(epsilon))


adam = rule("adam", "momentum", "velocity")(_adam)
amsgrad = rule("amsgrad", "momentum", "velocity", "velocity_hat")(_adam)


@serializable
class FusedAdam(FusedOptimizer):
    """`keras.optimizers.Adam`, fused (Kingma and Ba, arXiv 1412.6980).

        w = w - learning_rate * weight_decay * w
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        w = w - learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    Example:
        model.compile(optimizer=FusedAdam(1e-3, global_clipnorm=1.0), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        amsgrad: Whether to divide by the largest `v` so far.
        lazy: Whether a sparse gradient updates only the rows that it holds.
        **common: Keras's optimizer arguments, and `regularizer`, `decay_regularized`,
            `accumulation_reduction`, `skip_nonfinite`, `implementation`, `accumulator_dtype`,
            `state_dtype`, `master_weights` and `shard_state`.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "beta_1": arguments.below_one,
        "beta_2": arguments.below_one,
        "epsilon": arguments.at_least_zero,
        "amsgrad": arguments.flag,
        "lazy": arguments.flag_in_place_of("weight_decay"),
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        lazy: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.amsgrad = amsgrad
        self.lazy = lazy

    def _rule(self) -> Rule:
        return amsgrad if self.amsgrad else adam

    def _slot_runs(self) -> tuple[tuple[Slot, ...], ...]:
        moments = Slot("momentum"), Slot("velocity")
        return (moments, (Slot("velocity_hat"),)) if self.amsgrad else (moments,)


@serializable
class FusedAdamW(FusedAdam):
    """`keras.optimizers.AdamW`, fused (Loshchilov and Hutter, arXiv 1711.05101).

    It is `FusedAdam` with a default `weight_decay`. A variable with a regularizer of its own is not
    decayed as well, unless `decay_regularized=True`.

    Example:
        optimizer = FusedAdamW(1e-3, weight_decay=0.05)
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        **FusedAdam._ARGUMENTS,
        "lazy": arguments.flag_in_place_of("clipnorm"),
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: float = 0.004,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        amsgrad: bool = False,
        lazy: bool = False,
        **common: Any,
    ) -> None:
        if weight_decay is None:
            raise ValueError("`weight_decay` must not be None. FusedAdam has none by default.")
        common["weight_decay"] = weight_decay
        super().__init__(learning_rate, beta_1, beta_2, epsilon, amsgrad, lazy, **common)
