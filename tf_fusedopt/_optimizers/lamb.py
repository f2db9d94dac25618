"""LAMB. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

In the formulas, w is a weight, g its gradient, and t the step count, from 1.
"""

from __future__ import annotations

from typing import Any, Unpack

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.rule import (
    Rule,
    Update,
)
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer
from tf_fusedopt._optimizers.moments import MOMENTS, advance_moments


def _lamb(
    step: Update, beta_1: Scalar, beta_2: Scalar, epsilon: Scalar, decay_in_trust_ratio: bool
) -> tf.Tensor:
    advance_moments(step, beta_1, beta_2)
    m = step.slots["momentum"] / (1 - beta_1**step.number)
    v = step.slots["velocity"] / (1 - beta_2**step.number)
    d = m / (tf.sqrt(v) + epsilon)
    w, d = (step.undecayed, step.plus_decay(d)) if decay_in_trust_ratio else (step.weight, d)
    return w - d * (step.trust(w, d) * step.rate)


_LAMB = Rule("lamb", _lamb, MOMENTS, kernel="lamb", has_trust_ratio=True)


@public_optimizer
class FusedLAMB(FusedOptimizer):
    """Adam with a trust ratio for each variable (You et al., arXiv 1904.00962).

    With m and v the first and second moments, as in Adam:

        d = m / (1 - beta_1**t) / (sqrt(v / (1 - beta_2**t)) + epsilon) + weight_decay * w
        w = w - learning_rate * norm(w) / norm(d) * d

    The trust ratio is norm(w) / norm(d). It is 1 if either norm is 0, or if the variable is
    excluded from layer adaptation.

    Example:
        optimizer = fo.FusedLAMB(2e-3, weight_decay=0.01, global_clipnorm=1.0)
        optimizer.exclude_from_layer_adaptation(var_names=["bias"])

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        decay_in_trust_ratio: True follows the paper. False decays the weight before the step, as
            `keras.optimizers.Lamb` does.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    beta_1 = Argument(_arguments.below_one)
    beta_2 = Argument(_arguments.below_one)
    epsilon = Argument(_arguments.at_least_zero)
    decay_in_trust_ratio = Argument(_arguments.flag)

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
        decay_in_trust_ratio: bool = True,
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
        self.decay_in_trust_ratio = decay_in_trust_ratio

    def _rule(self, variable: Any = None) -> Rule:
        return _LAMB
