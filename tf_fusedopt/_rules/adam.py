from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt._ops.rule import Update
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._rules.moments import MOMENTS, advance_moments
from tf_fusedopt._state.layout import Slot


@serializable
class FusedAdam(ElementwiseOptimizer):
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
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {**MOMENTS, "velocity_hat": Slot(signed=False)}
    defaults = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7, "amsgrad": False}
    _CHECKS = {
        "beta_1": arguments.below_one,
        "beta_2": arguments.below_one,
        "epsilon": arguments.at_least_zero,
    }
    _KERNELS = {"adam": tuple(MOMENTS), "amsgrad": tuple(slots)}

    @staticmethod
    def formula(step: Update, beta_1: Scalar, beta_2: Scalar, epsilon: Scalar) -> tf.Tensor:
        advance_moments(step, beta_1, beta_2)
        m, v = step.slots["momentum"], step.slots["velocity"]
        if "velocity_hat" in step.slots:
            v = step.slots["velocity_hat"] = tf.maximum(step.slots["velocity_hat"], v)
        alpha = step.rate * tf.sqrt(1 - beta_2**step.number) / (1 - beta_1**step.number)
        return step.weight - m * alpha / (tf.sqrt(v) + epsilon)

    def _kernel(self) -> str:
        return "amsgrad" if self.amsgrad else "adam"

    def _slots(self) -> Sequence[Mapping[str, Slot]]:
        (slots,) = map(dict, super()._slots())
        peak = {name: slots.pop(name) for name in slots.keys() & {"velocity_hat"}}
        return slots, peak


@serializable
class FusedAdamW(FusedAdam):
    """`keras.optimizers.AdamW`, fused (Loshchilov and Hutter, arXiv 1711.05101).

    It is `FusedAdam` with a default `weight_decay`. A variable with a regularizer of its own is not
    decayed as well, unless `decay_regularized=True`.

    Example:
        optimizer = FusedAdamW(1e-3, weight_decay=0.05)
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    """

    defaults = {"weight_decay": 0.004, **FusedAdam.defaults}

    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        if self.weight_decay is None:
            raise ValueError("`weight_decay` must not be None. FusedAdam has none by default.")
