from __future__ import annotations

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.base import LayerwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._state.layout import Slot


@rule("lars", "momentum", has_trust_ratio=True)
def lars(
    step: Update, momentum: Scalar, trust_coefficient: Scalar, epsilon: Scalar, nesterov: bool
) -> tf.Tensor:
    decay = 0.0 if step.decay is None else tf.cast(step.decay, tf.float64)
    trust = step.trust(
        step.undecayed,
        step.gradient,
        lambda w, g: trust_coefficient * w / (g + decay * w + epsilon),
    )
    delta = step.plus_decay(step.gradient) * (trust * step.rate)
    velocity = step.slots["momentum"] = step.slots["momentum"] * momentum + delta
    return step.undecayed - (delta + velocity * momentum if nesterov else velocity)


@serializable
class FusedLARS(LayerwiseOptimizer):
    """Momentum with a trust ratio for each variable (You et al., arXiv 1708.03888).

        trust = trust_coefficient * norm(w) / (norm(g) + weight_decay * norm(w) + epsilon)
        s = learning_rate * trust * (g + weight_decay * w)
        v = momentum * v + s
        w = w - v    # With nesterov: w - (s + momentum * v)

    The ratio is 1 if either norm is 0, or if the variable is excluded from layer adaptation.

    Example:
        optimizer = FusedLARS(5.0, weight_decay=1e-4)
        optimizer.exclude_from_layer_adaptation(var_names=["bias", "gamma", "beta"])

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        momentum: In [0, 1].
        trust_coefficient: Scales the trust ratio.
        epsilon: Added to the trust ratio's denominator.
        nesterov: Whether to use Nesterov's momentum.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {"momentum": Slot(holds_rate=True)}
    defaults = {
        "learning_rate": 0.01,
        "momentum": 0.9,
        "trust_coefficient": 0.001,
        "epsilon": 0.0,
        "nesterov": False,
    }
    _CHECKS = {
        "momentum": arguments.fraction,
        "trust_coefficient": arguments.positive,
        "epsilon": arguments.at_least_zero,
    }

    def _rule(self) -> Rule:
        return lars
