from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar

import numpy as np
import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Shape, Update, rule, square_sum_of
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable
from tf_fusedopt._state.layout import Slot


def _adafactor(
    update: Update,
    beta_2_decay: tf.Tensor,
    epsilon_1: tf.Tensor,
    epsilon_2: tf.Tensor,
    clip_threshold: tf.Tensor,
    relative_step: bool,
) -> tf.Tensor:
    slots, w, kept = update.slots, update.decayed(), 1 - update.number**beta_2_decay
    if w.shape.num_elements() == 0:
        return w
    squares = tf.square(update.g) + update.cast(epsilon_1)
    if "row_velocity" in slots:
        for name, axis in (("row_velocity", -1), ("column_velocity", -2)):
            slots[name] = update.blend(slots[name], tf.reduce_mean(squares, axis), kept)
        rows, columns = slots["row_velocity"], slots["column_velocity"]
        # The rows have the same mean. The kernels take this one.
        rows = tf.math.divide_no_nan(rows, tf.reduce_mean(columns, -1, keepdims=True))
        slots["velocity"] = tf.expand_dims(rows, -1) * tf.expand_dims(columns, -2)
    else:
        slots["velocity"] = update.blend(slots["velocity"], squares, kept)
    # Where a row and a column without any gradient cross, the velocity underflows to 0.
    tiny = np.finfo(w.dtype.as_numpy_dtype).tiny
    direction = update.g / tf.sqrt(tf.where(slots["velocity"] < tiny, tiny, slots["velocity"]))
    size = tf.maximum(_rms(w), epsilon_2) / tf.maximum(_rms(direction) / clip_threshold, 1)
    cap = update.cast(tf.math.rsqrt(update.number))
    rate = tf.minimum(update.rate, cap) if relative_step else update.rate
    return w - direction * (update.cast(size) * rate)


def _rms(values: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(square_sum_of(values) / values.shape.num_elements())


def _factored_shapes(shape: Shape) -> tuple[Shape, ...] | None:
    return (shape, shape[:-1], shape[:-2] + shape[-1:]) if len(shape) >= 2 else None


_SAMPLE = {"beta_2_decay": -0.8}
adafactor = rule("adafactor", "velocity", sample=_SAMPLE)(_adafactor)
factored_adafactor = rule(
    "factored_adafactor",
    "velocity",
    "row_velocity",
    "column_velocity",
    sample=_SAMPLE,
    shapes=_factored_shapes,
)(_adafactor)


def _factor(name: str) -> Slot:
    return Slot(
        name,
        shape=lambda variable: factored_adafactor.slot_shapes(variable.shape).get(name),
        placeholder=lambda variable: len(variable.shape) < 2,
        narrows=lambda variable: False,
    )


# A matrix's kernels keep float32 sums in its velocity, which one row in bfloat16 is too small for.
_VELOCITY = Slot("velocity", narrows=lambda v: len(v.shape) < 2 or min(v.shape[-2:]) > 1)


@serializable
class FusedAdafactor(FusedOptimizer):
    """`keras.optimizers.Adafactor`, fused (Shazeer and Stern, arXiv 1804.04235).

    With b = 1 - t**beta_2_decay, and rows and columns those of the last two axes:

        w = w - learning_rate * weight_decay * w
        r = b * r + (1 - b) * (mean of each row of g**2 + epsilon_1)
        c = b * c + (1 - b) * (mean of each column of g**2 + epsilon_1)
        u = g / sqrt(outer(r, c) / mean(r))
        u = u / max(1, rms(u) / clip_threshold)
        w = w - min(learning_rate, 1 / sqrt(t)) * max(epsilon_2, rms(w)) * u

    A vector or a scalar has a second moment for each element. As in Keras, the product of r and c
    is kept too, so the state is as large as the weights.

    Example:
        model.compile(optimizer=FusedAdafactor(1e-2), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_2_decay: At most 0. How fast b approaches 1.
        epsilon_1: Added to the gradient's square.
        epsilon_2: The least size that a weight is taken to have.
        clip_threshold: The largest root mean square of a direction.
        relative_step: Whether the rate is capped at 1 / sqrt(t).
        **common: `regularizer`, `decay_regularized`, `accumulation_reduction`, `skip_nonfinite`,
            `implementation`, `accumulator_dtype`, `state_dtype` and `master_weights`. The other
            arguments are those of every Keras optimizer.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "beta_2_decay": arguments.at_most_zero,
        "epsilon_1": arguments.at_least_zero,
        "epsilon_2": arguments.at_least_zero,
        "clip_threshold": arguments.positive,
        "relative_step": arguments.flag,
    }
    _CANNOT_SHARD = "its factors are sums over whole matrices"

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_2_decay: float = -0.8,
        epsilon_1: float = 1e-30,
        epsilon_2: float = 1e-3,
        clip_threshold: float = 1.0,
        relative_step: bool = True,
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
        self.beta_2_decay = beta_2_decay
        self.epsilon_1 = epsilon_1
        self.epsilon_2 = epsilon_2
        self.clip_threshold = clip_threshold
        self.relative_step = relative_step

    def _rule(self) -> Rule:
        return adafactor

    def _rule_of(self, variable: Any) -> Rule | None:
        return factored_adafactor if len(variable.shape) >= 2 else None

    def _slot_runs(self) -> tuple[tuple[Slot, ...], ...]:
        return ((_factor("row_velocity"), _factor("column_velocity"), _VELOCITY),)

    def _state_dtypes(self) -> Sequence[str]:
        return ("float32", "bfloat16")  # Its passes go by rows, which straddle blocks.
