"""Nadam. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

In the formulas, w is a weight, g its gradient, and t the step count, from 1.
"""

from __future__ import annotations

from typing import Any, Unpack

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.rule import (
    Rule,
    ScalarState,
    Update,
    Values,
)
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer
from tf_fusedopt._optimizers.moments import MOMENTS, advance_moments


def _momentum(beta_1: Any, number: Any) -> Any:
    """The momentum schedule, u(t) below, with the same constants as in Keras."""
    return beta_1 * (1 - 0.5 * 0.96**number)


def _next_product(values: Values, number: tf.Tensor) -> tf.Tensor:
    return values["momentum_product"] * _momentum(values["beta_1"], number)


def _nadam(
    step: Update, beta_1: Scalar, beta_2: Scalar, epsilon: Scalar, momentum_product: Scalar
) -> tf.Tensor:
    advance_moments(step, beta_1, beta_2)
    u_now, u_next = _momentum(beta_1, step.number), _momentum(beta_1, step.number + 1)
    product = momentum_product * u_now
    direction = step.slots["momentum"] * (u_next / (1 - product * u_next))
    direction += step.gradient * ((1 - u_now) / (1 - product))
    root = tf.sqrt(step.slots["velocity"] / (1 - beta_2**step.number))
    return step.weight - direction * step.rate / (root + epsilon)


_NADAM = Rule(
    "nadam",
    _nadam,
    MOMENTS,
    kernel="nadam",
    scalars={"momentum_product": ScalarState(_next_product, initial=1, keras_has_it=True)},
    keras_names={"momentum_product": "variable"},
)


@public_optimizer
class FusedNadam(FusedOptimizer):
    """`keras.optimizers.Nadam`, fused: Adam with Nesterov's momentum (Dozat, 2016).

    With m and v as in Adam, u(t) = beta_1 * (1 - 0.96**t / 2), and P(t) = u(1) * ... * u(t):

        w = w - learning_rate * weight_decay * w
        d = u(t + 1) * m / (1 - P(t + 1)) + (1 - u(t)) * g / (1 - P(t))
        w = w - learning_rate * d / (sqrt(v / (1 - beta_2**t)) + epsilon)

    Example:
        model.compile(optimizer=fo.FusedNadam(1e-3), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    beta_1 = Argument(_arguments.below_one)
    beta_2 = Argument(_arguments.below_one)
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
        return _NADAM
