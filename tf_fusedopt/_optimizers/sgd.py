"""SGD. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

In the formulas, w is a weight and g its gradient.
"""

from __future__ import annotations

from typing import Any, Unpack

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.basic_rules import GRADIENT_DESCENT
from tf_fusedopt._backends.rule import (
    Rule,
    Slot,
    Update,
)
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer


def _with_momentum(step: Update, momentum: Scalar, nesterov: bool) -> tf.Tensor:
    delta = step.gradient * step.rate
    velocity = step.slots["momentum"] = step.slots["momentum"] * momentum - delta
    return step.weight + (velocity * momentum - delta if nesterov else velocity)


_MOMENTUM = Rule("momentum", _with_momentum, {"momentum": Slot(holds_rate=True)}, kernel="momentum")


@public_optimizer
class FusedSGD(FusedOptimizer):
    """`keras.optimizers.SGD`, fused.

        w = w - learning_rate * weight_decay * w
        v = momentum * v - learning_rate * g
        w = w + v    # With nesterov: w + momentum * v - learning_rate * g

    Example:
        model.compile(optimizer=fo.FusedSGD(0.1, momentum=0.9), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        momentum: In [0, 1]. At 0 the optimizer has no slots.
        nesterov: Whether to use Nesterov's momentum.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    momentum = Argument(_arguments.fraction)
    nesterov = Argument(_arguments.flag)
    lazy = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.01,
        momentum: Real = 0.0,
        nesterov: bool = False,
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
        self.momentum = momentum
        self.nesterov = nesterov
        self.lazy = lazy

    def _rule(self, variable: Any = None) -> Rule:
        return _MOMENTUM if self._config.uses("momentum") else GRADIENT_DESCENT

    @property
    def momentums(self) -> list[Any]:
        """Each variable's momentum. As in Keras, it is empty at a momentum of 0."""
        has_slots = self.built and self._rule().slots
        return self._engine.state.of_each_variable("momentum") if has_slots else []
