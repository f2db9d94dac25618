"""Adamax. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

In the formulas, w is a weight, g its gradient, and t the step count, from 1.
"""

from __future__ import annotations

from typing import Any, Unpack

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.rule import (
    Rule,
    Slot,
    Update,
)
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer


def _adamax(step: Update, beta_1: Scalar, beta_2: Scalar, epsilon: Scalar) -> tf.Tensor:
    slots, g = step.slots, step.gradient
    slots["momentum"] += (g - slots["momentum"]) * (1 - beta_1)
    slots["norm"] = tf.maximum(slots["norm"] * beta_2, tf.abs(g))
    alpha = step.rate / (1 - beta_1**step.number)
    return step.weight - slots["momentum"] * alpha / (slots["norm"] + epsilon)


_ADAMAX = Rule("adamax", _adamax, {"momentum": Slot(), "norm": Slot(signed=False)}, kernel="adamax")


@public_optimizer
class FusedAdamax(FusedOptimizer):
    """`keras.optimizers.Adamax`, fused (Kingma and Ba, arXiv 1412.6980).

        w = w - learning_rate * weight_decay * w
        m = beta_1 * m + (1 - beta_1) * g
        u = max(beta_2 * u, abs(g))
        w = w - learning_rate / (1 - beta_1**t) * m / (u + epsilon)

    Example:
        model.compile(optimizer=fo.FusedAdamax(2e-3), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the largest gradient so far, in [0, 1].
        epsilon: Added to the denominator.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    beta_1 = Argument(_arguments.below_one)
    beta_2 = Argument(_arguments.fraction)
    epsilon = Argument(_arguments.at_least_zero)
    lazy = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.001,
        beta_1: Real = 0.9,
        beta_2: Real = 0.999,
        epsilon: Real = 1e-7,
        weight_decay: Real | None = None,
        clipnorm: Real | None = None,
        clipvalue: Real | None = None,
        global_clipnorm: Real | None = None,
        use_ema: bool = False,
        ema_momentum: Real = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        lazy: bool = False,
        **options: Unpack[FusedOptions],
    ) -> None:
        super().__init__(
            learning_rate,
            weight_decay=weight_decay,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name,
            **options,
        )
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.lazy = lazy

    def _rule(self, variable: Any = None) -> Rule:
        return _ADAMAX
