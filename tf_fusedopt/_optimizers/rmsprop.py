"""RMSprop. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

In the formulas, w is a weight and g its gradient.
"""

from __future__ import annotations

from dataclasses import replace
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


def _rmsprop(step: Update, rho: Scalar, epsilon: Scalar, momentum: Scalar) -> tf.Tensor:
    slots, g = step.slots, step.gradient
    spread = slots["velocity"] = blend(slots["velocity"], tf.square(g), rho)
    if "average_gradient" in slots:
        slots["average_gradient"] = blend(slots["average_gradient"], g, rho)
        spread -= tf.square(slots["average_gradient"])
    delta = g * step.rate / tf.sqrt(spread + epsilon)
    if "momentum" in slots:
        delta = slots["momentum"] = slots["momentum"] * momentum + delta
    return step.weight - delta


def _variant(name: str, centered: bool, has_momentum: bool) -> Rule:
    slots = {"velocity": Slot(signed=False)}
    if has_momentum:
        slots["momentum"] = Slot(holds_rate=True)
    if centered:
        slots["average_gradient"] = Slot()
    rule = Rule(name, _rmsprop, slots, kernel=name, keras_slot_order=[[slot] for slot in slots])
    # The centered variant takes the root of a difference of two slots. Low precision could make
    # that difference negative.
    return replace(rule, state_dtypes=("float32",)) if centered else rule


# The keys are (centered, has_momentum).
_RULES = {
    (False, False): _variant("rmsprop", centered=False, has_momentum=False),
    (False, True): _variant("rmsprop_momentum", centered=False, has_momentum=True),
    (True, False): _variant("centered_rmsprop", centered=True, has_momentum=False),
    (True, True): _variant("centered_rmsprop_momentum", centered=True, has_momentum=True),
}


@public_optimizer
class FusedRMSprop(FusedOptimizer):
    """`keras.optimizers.RMSprop`, fused.

        w = w - learning_rate * weight_decay * w
        v = rho * v + (1 - rho) * g**2
        a = rho * a + (1 - rho) * g    # If centered, and otherwise 0
        m = momentum * m + learning_rate * g / sqrt(v - a**2 + epsilon)
        w = w - m

    Example:
        model.compile(optimizer=fo.FusedRMSprop(1e-3, momentum=0.9), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        rho: The decay of the running means, in [0, 1].
        momentum: In [0, 1].
        epsilon: Added under the root. Above 0.
        centered: Whether to divide by the gradient's deviation, and not its root mean square.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    rho = Argument(_arguments.fraction)
    momentum = Argument(_arguments.fraction)
    epsilon = Argument(_arguments.positive)
    centered = Argument(_arguments.flag)
    lazy = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.001,
        rho: Real = 0.9,
        momentum: Real = 0.0,
        epsilon: Real = 1e-7,
        centered: bool = False,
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
        self.momentum = momentum
        self.epsilon = epsilon
        self.centered = centered
        self.lazy = lazy

    def _rule(self, variable: Any = None) -> Rule:
        return _RULES[self.centered, self._config.uses("momentum")]
