from __future__ import annotations

from typing import ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.base import LayerwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._rules.moments import MOMENTS, advance_moments


@rule("lamb", *MOMENTS, has_trust_ratio=True)
def lamb(
    step: Update, beta_1: Scalar, beta_2: Scalar, epsilon: Scalar, decay_in_trust_ratio: bool
) -> tf.Tensor:
    advance_moments(step, beta_1, beta_2)
    m = step.slots["momentum"] / (1 - beta_1**step.number)
    v = step.slots["velocity"] / (1 - beta_2**step.number)
    d = m / (tf.sqrt(v) + epsilon)
    w, d = (step.undecayed, step.plus_decay(d)) if decay_in_trust_ratio else (step.weight, d)
    return w - d * (step.trust(w, d) * step.rate)


@serializable
class FusedLAMB(LayerwiseOptimizer):
    """Adam with a trust ratio for each variable (You et al., arXiv 1904.00962).

        d = m / (1 - beta_1**t) / (sqrt(v / (1 - beta_2**t)) + epsilon) + weight_decay * w
        w = w - learning_rate * norm(w) / norm(d) * d

    The ratio is 1 if either norm is 0, or if the variable is excluded from layer adaptation.

    Example:
        optimizer = FusedLAMB(2e-3, weight_decay=0.01, global_clipnorm=1.0)
        optimizer.exclude_from_layer_adaptation(var_names=["bias"])

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        decay_in_trust_ratio: True follows the paper. False decays the weight before the step, as
            `keras.optimizers.Lamb` does.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = MOMENTS
    defaults = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}
    _KEYWORDS = {"decay_in_trust_ratio": True}
    _CHECKS: ClassVar[arguments.Checks] = {
        "beta_1": arguments.below_one,
        "beta_2": arguments.below_one,
        "epsilon": arguments.at_least_zero,
    }

    def _rule(self) -> Rule:
        return lamb
