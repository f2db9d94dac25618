"""Adam and AdamW. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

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
from tf_fusedopt._optimizers.moments import MOMENTS, advance_moments


def _adam(step: Update, beta_1: Scalar, beta_2: Scalar, epsilon: Scalar) -> tf.Tensor:
    advance_moments(step, beta_1, beta_2)
    m, v = step.slots["momentum"], step.slots["velocity"]
    if "velocity_hat" in step.slots:
        v = step.slots["velocity_hat"] = tf.maximum(step.slots["velocity_hat"], v)
    alpha = step.rate * tf.sqrt(1 - beta_2**step.number) / (1 - beta_1**step.number)
    return step.weight - m * alpha / (tf.sqrt(v) + epsilon)


ADAM = Rule("adam", _adam, MOMENTS, kernel="adam")
_AMSGRAD = Rule(
    "amsgrad",
    _adam,
    {**MOMENTS, "velocity_hat": Slot(signed=False)},
    kernel="amsgrad",
    keras_slot_order=[list(MOMENTS), ["velocity_hat"]],
)


@public_optimizer
class FusedAdam(FusedOptimizer):
    """`keras.optimizers.Adam`, fused (Kingma and Ba, arXiv 1412.6980).

        w = w - learning_rate * weight_decay * w
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        w = w - learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    Example:
        model.compile(optimizer=fo.FusedAdam(1e-3, global_clipnorm=1.0), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        amsgrad: Whether to divide by the largest `v` so far.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    beta_1 = Argument(_arguments.below_one)
    beta_2 = Argument(_arguments.below_one)
    epsilon = Argument(_arguments.at_least_zero)
    amsgrad = Argument(_arguments.flag)
    lazy = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.001,
        beta_1: Real = 0.9,
        beta_2: Real = 0.999,
        epsilon: Real = 1e-7,
        amsgrad: bool = False,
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
        self.amsgrad = amsgrad
        self.lazy = lazy

    def _rule(self, variable: Any = None) -> Rule:
        return _AMSGRAD if self.amsgrad else ADAM


@public_optimizer
class FusedAdamW(FusedAdam):
    """`keras.optimizers.AdamW`, fused (Loshchilov and Hutter, arXiv 1711.05101).

        w = w - learning_rate * weight_decay * w
        m = beta_1 * m + (1 - beta_1) * g
        v = beta_2 * v + (1 - beta_2) * g**2
        w = w - learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t) * m / (sqrt(v) + epsilon)

    It is `FusedAdam` with a default `weight_decay`. A variable with a regularizer of its own is not
    decayed as well, unless `decay_regularized=True`.

    Example:
        optimizer = fo.FusedAdamW(1e-3, weight_decay=0.05)
        optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        amsgrad: Whether to divide by the largest second moment so far.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    def __init__(
        self,
        learning_rate: Real = 0.001,
        weight_decay: Real | None = 0.004,
        beta_1: Real = 0.9,
        beta_2: Real = 0.999,
        epsilon: Real = 1e-7,
        amsgrad: bool = False,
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
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            amsgrad=amsgrad,
            lazy=lazy,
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
        if self.weight_decay is None:
            raise ValueError(
                "`weight_decay` must not be None. For no weight decay, pass 0 or use FusedAdam."
            )
