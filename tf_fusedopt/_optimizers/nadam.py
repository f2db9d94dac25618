from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._ops.moments import advance_moments
from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._ops.views import compute_dtype
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable
from tf_fusedopt._state.table import Row, Saved
from tf_fusedopt._state.variables import backing


def _momentum(beta_1: tf.Tensor, number: tf.Tensor) -> tf.Tensor:
    return beta_1 * (1 - 0.5 * tf.constant(0.96, tf.float64) ** number)


def _next_product(values: Mapping[str, Any], number: tf.Tensor) -> tf.Tensor:
    return values["momentum_product"] * _momentum(values["beta_1"], number)


@rule("nadam", "momentum", "velocity", scalars={"momentum_product": _next_product})
def nadam(
    update: Update,
    beta_1: tf.Tensor,
    beta_2: tf.Tensor,
    epsilon: tf.Tensor,
    momentum_product: tf.Tensor,
) -> tf.Tensor:
    advance_moments(update, beta_1, beta_2)
    present, following = _momentum(beta_1, update.number), _momentum(beta_1, update.number + 1)
    product = momentum_product * present
    ahead = update.slots["momentum"] * update.cast(following / (1 - product * following))
    ahead += update.g * update.cast((1 - present) / (1 - product))
    root = tf.sqrt(update.slots["velocity"] / update.bias_correction(beta_2))
    return update.decayed() - ahead * update.rate / (root + update.cast(epsilon))


@serializable
class FusedNadam(FusedOptimizer):
    """`keras.optimizers.Nadam`, fused: Adam with Nesterov's momentum (Dozat, 2016).

    With m and v as in Adam, u(t) = beta_1 * (1 - 0.96**t / 2), and P(t) = u(1) * ... * u(t):

        w = w - learning_rate * weight_decay * w
        d = u(t + 1) * m / (1 - P(t + 1)) + (1 - u(t)) * g / (1 - P(t))
        w = w - learning_rate * d / (sqrt(v / (1 - beta_2**t)) + epsilon)

    Example:
        model.compile(optimizer=FusedNadam(1e-3), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        **common: `regularizer`, `decay_regularized`, `accumulation_reduction`, `skip_nonfinite`,
            `implementation`, `accumulator_dtype`, `state_dtype`, `master_weights` and
            `shard_state`. The other arguments are those of every Keras optimizer.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "beta_1": arguments.below_one,
        "beta_2": arguments.below_one,
        "epsilon": arguments.at_least_zero,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        weight_decay: float | None = None,
        clipnorm: float | None = None,
        clipvalue: float | None = None,
        global_clipnorm: float | None = None,
        use_ema: bool = False,
        ema_momentum: float = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **arguments.for_keras(locals()), **common)
        self.beta_1 = beta_1
        self.beta_2 = beta_2
        self.epsilon = epsilon

    def _rule(self) -> Rule:
        return nadam

    def _more_rows(self, variables: Sequence[Any]) -> Sequence[Row]:
        dtype = compute_dtype(backing(variables[0])) if variables else tf.float32
        return [Row("momentum_product", None, (), dtype, 1, saved=Saved.BY_POSITION)]
