"""Lion. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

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


def _lion(step: Update, beta_1: Scalar, beta_2: Scalar) -> tf.Tensor:
    m = step.slots["momentum"]
    step.slots["momentum"] = blend(m, step.gradient, beta_2)
    return step.weight - tf.sign(blend(m, step.gradient, beta_1)) * step.rate


_LION = Rule("lion", _lion, {"momentum": Slot()}, kernel="lion")


@public_optimizer
class FusedLion(FusedOptimizer):
    """`keras.optimizers.Lion`, fused (Chen et al., arXiv 2302.06675).

        w = w - learning_rate * weight_decay * w
        w = w - learning_rate * sign(beta_1 * m + (1 - beta_1) * g)
        m = beta_2 * m + (1 - beta_2) * g

    Example:
        model.compile(optimizer=fo.FusedLion(1e-4, weight_decay=0.1), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The momentum's share in the direction, in [0, 1].
        beta_2: The decay of the momentum, in [0, 1].
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    beta_1 = Argument(_arguments.fraction)
    beta_2 = Argument(_arguments.fraction)
    lazy = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.001,
        beta_1: Real = 0.9,
        beta_2: Real = 0.99,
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
        self.lazy = lazy

    def _rule(self, variable: Any = None) -> Rule:
        return _LION
