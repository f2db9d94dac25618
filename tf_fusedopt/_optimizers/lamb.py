from __future__ import annotations

from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.moments import advance_moments
from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import LayerwiseOptimizer
from tf_fusedopt._optimizers.public import serializable


@rule("lamb", "momentum", "velocity", has_trust_ratio=True)
def lamb(
    update: Update,
    beta_1: tf.Tensor,
    beta_2: tf.Tensor,
    epsilon: tf.Tensor,
    decay_in_trust_ratio: bool,
) -> tf.Tensor:
    advance_moments(update, beta_1, beta_2)
    m = update.slots["momentum"] / update.bias_correction(beta_1)
    v = update.slots["velocity"] / update.bias_correction(beta_2)
    d = m / (tf.sqrt(v) + update.cast(epsilon))
    w, d = (update.w, update.plus_decay(d)) if decay_in_trust_ratio else (update.decayed(), d)
    return w - d * (update.trust(w, d) * update.rate)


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
        **common: Keras's optimizer arguments, and `regularizer`, `decay_regularized`,
            `accumulation_reduction`, `skip_nonfinite`, `implementation`, `accumulator_dtype`,
            `state_dtype`, `master_weights` and `shard_state`.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "beta_1": arguments.below_one,
        "beta_2": arguments.below_one,
        "epsilon": arguments.at_least_zero,
        "decay_in_trust_ratio": arguments.flag_in_place_of("weight_decay"),
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        decay_in_trust_ratio: bool = True,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon
        self.decay_in_trust_ratio = decay_in_trust_ratio

    def _rule(self) -> Rule:
        return lamb
