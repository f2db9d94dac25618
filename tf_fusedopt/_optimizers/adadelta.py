"""Adadelta. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

In the formulas, w is a weight and g its gradient.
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
from tf_fusedopt._optimizers.moments import blend


def _adadelta(step: Update, rho: Scalar, epsilon: Scalar) -> tf.Tensor:
    slots, g = step.slots, step.gradient
    squares = slots["accumulated_grad"] = blend(slots["accumulated_grad"], g * g, rho)
    delta = tf.sqrt(slots["accumulated_delta_var"] + epsilon) * g / tf.sqrt(squares + epsilon)
    slots["accumulated_delta_var"] = blend(slots["accumulated_delta_var"], delta * delta, rho)
    return step.weight - delta * step.rate


_ADADELTA = Rule(
    "adadelta",
    _adadelta,
    {"accumulated_grad": Slot(signed=False), "accumulated_delta_var": Slot(signed=False)},
    kernel="adadelta",
)


@public_optimizer
class FusedAdadelta(FusedOptimizer):
    """`keras.optimizers.Adadelta`, fused (Zeiler, arXiv 1212.5701).

        w = w - learning_rate * weight_decay * w
        a = rho * a + (1 - rho) * g**2
        s = g * sqrt(d + epsilon) / sqrt(a + epsilon)
        d = rho * d + (1 - rho) * s**2
        w = w - learning_rate * s

    Example:
        model.compile(optimizer=fo.FusedAdadelta(1.0), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        rho: The decay of both running means, in [0, 1].
        epsilon: Added under both roots. It sets the size of the first steps.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    rho = Argument(_arguments.fraction)
    epsilon = Argument(_arguments.at_least_zero)
    lazy = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.001,
        rho: Real = 0.95,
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
        self.rho = rho
        self.epsilon = epsilon
        self.lazy = lazy

    def _rule(self, variable: Any = None) -> Rule:
        return _ADADELTA
