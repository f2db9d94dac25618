from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import LayerwiseOptimizer
from tf_fusedopt._optimizers.public import serializable


@rule("lars", "momentum", has_trust_ratio=True)
def lars(
    update: Update,
    momentum: tf.Tensor,
    trust_coefficient: tf.Tensor,
    epsilon: tf.Tensor,
    nesterov: bool,
) -> tf.Tensor:
    decay = 0.0 if update.decay is None else tf.cast(update.decay, tf.float64)
    trust = update.trust(
        update.w, update.g, lambda w, g: trust_coefficient * w / (g + decay * w + epsilon)
    )
    step, momentum = update.plus_decay(update.g) * (trust * update.rate), update.cast(momentum)
    velocity = update.slots["momentum"] = update.slots["momentum"] * momentum + step
    return update.w - (step + velocity * momentum if nesterov else velocity)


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
        **common: Keras's optimizer arguments, and `regularizer`, `decay_regularized`,
            `accumulation_reduction`, `skip_nonfinite`, `implementation`, `accumulator_dtype`,
            `state_dtype`, `master_weights` and `shard_state`.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "momentum": arguments.fraction,
        "trust_coefficient": arguments.positive,
        "epsilon": arguments.at_least_zero,
        "nesterov": arguments.flag,
    }
    _MOMENTUM_HOLDS_THE_RATE = True

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.9,
        trust_coefficient: float = 0.001,
        epsilon: float = 0.0,
        nesterov: bool = False,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self.momentum = momentum
        self.trust_coefficient = trust_coefficient
        self.epsilon = epsilon
        self.nesterov = nesterov

    def _rule(self) -> Rule:
        return lars
