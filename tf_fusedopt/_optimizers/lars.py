"""LARS. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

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


def _lars(
    step: Update, momentum: Scalar, trust_coefficient: Scalar, epsilon: Scalar, nesterov: bool
) -> tf.Tensor:
    decay = 0.0 if step.decay is None else tf.cast(step.decay, tf.float64)
    trust = step.trust(
        step.undecayed,
        step.gradient,
        lambda w_norm, g_norm: trust_coefficient * w_norm / (g_norm + decay * w_norm + epsilon),
    )
    delta = step.plus_decay(step.gradient) * (trust * step.rate)
    velocity = step.slots["momentum"] = step.slots["momentum"] * momentum + delta
    return step.undecayed - (delta + velocity * momentum if nesterov else velocity)


_LARS = Rule(
    "lars", _lars, {"momentum": Slot(holds_rate=True)}, kernel="lars", has_trust_ratio=True
)


@public_optimizer
class FusedLARS(FusedOptimizer):
    """Momentum with a trust ratio for each variable (You et al., arXiv 1708.03888).

        trust = trust_coefficient * norm(w) / (norm(g) + weight_decay * norm(w) + epsilon)
        s = learning_rate * trust * (g + weight_decay * w)
        v = momentum * v + s
        w = w - v    # With nesterov: w - (s + momentum * v)

    The ratio is 1 if either norm is 0, or if the variable is excluded from layer adaptation.

    Example:
        optimizer = fo.FusedLARS(5.0, weight_decay=1e-4)
        optimizer.exclude_from_layer_adaptation(var_names=["bias", "gamma", "beta"])

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        momentum: In [0, 1].
        trust_coefficient: Scales the trust ratio.
        epsilon: Added to the trust ratio's denominator.
        nesterov: Whether to use Nesterov's momentum.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    momentum = Argument(_arguments.fraction)
    trust_coefficient = Argument(_arguments.positive)
    epsilon = Argument(_arguments.at_least_zero)
    nesterov = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.01,
        momentum: Real = 0.9,
        trust_coefficient: Real = 0.001,
        epsilon: Real = 0.0,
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
        self.trust_coefficient = trust_coefficient
        self.epsilon = epsilon
        self.nesterov = nesterov

    def _rule(self, variable: Any = None) -> Rule:
        return _LARS
