from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Shape, Update, rule, square_sum_of
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._rules.moments import blend
from tf_fusedopt._state.layout import Slot, SlotForm

_AXES = {"row_velocity": -1, "column_velocity": -2}  # Over which each factor is a mean.


def _adafactor(
    step: Update,
    beta_2_decay: Scalar,
    epsilon_1: Scalar,
    epsilon_2: Scalar,
    clip_threshold: Scalar,
    relative_step: bool,
) -> tf.Tensor:
    slots, w, kept = step.slots, step.weight, 1 - step.number**beta_2_decay
    if w.shape.num_elements() == 0:
        return w
    squares = tf.square(step.gradient) + epsilon_1
    if "row_velocity" in slots:
        for name, axis in _AXES.items():
            slots[name] = blend(slots[name], tf.reduce_mean(squares, axis), kept)
        rows, columns = slots["row_velocity"], slots["column_velocity"]
        # The rows have the same mean. The kernels take this one.
        rows = tf.math.divide_no_nan(rows, tf.reduce_mean(columns, -1, keepdims=True))
        slots["velocity"] = tf.expand_dims(rows, -1) * tf.expand_dims(columns, -2)
    else:
        slots["velocity"] = blend(slots["velocity"], squares, kept)
    # Where a row and a column without any gradient cross, the velocity underflows to 0.
    tiny = np.finfo(w.dtype.as_numpy_dtype).tiny
    direction = step.gradient / tf.sqrt(tf.where(slots["velocity"] < tiny, tiny, slots["velocity"]))
    size = tf.maximum(_rms(w), epsilon_2.exact) / tf.maximum(_rms(direction) / clip_threshold, 1)
    rate = tf.minimum(step.rate, step.number**-0.5) if relative_step else step.rate
    return w - direction * (tf.cast(size, w.dtype) * rate)


def _rms(values: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(square_sum_of(values) / values.shape.num_elements())


def _factored_shapes(shape: Shape) -> tuple[Shape, ...] | None:
    return (shape, shape[:-1], shape[:-2] + shape[-1:]) if len(shape) >= 2 else None


_SAMPLE = {"beta_2_decay": -0.8}
adafactor = rule("adafactor", "velocity", sample=_SAMPLE)(_adafactor)
factored_adafactor = rule(
    "factored_adafactor", "velocity", *_AXES, sample=_SAMPLE, shapes=_factored_shapes
)(_adafactor)


@dataclass(frozen=True)
class _Factor(Slot):
    axis: int = -1

    def for_variable(self, variable: Any) -> SlotForm:
        if len(variable.shape) < 2:
            return SlotForm(exists=False, has_placeholder=True)
        return SlotForm(tuple(np.delete(variable.shape, self.axis).tolist()), narrow=False)


class _Velocity(Slot):
    def for_variable(self, variable: Any) -> SlotForm:
        # A matrix's kernels keep float32 sums in it, which one row in bfloat16 is too small for.
        return SlotForm(narrow=len(variable.shape) < 2 or min(variable.shape[-2:]) > 1)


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
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {name: _Factor(signed=False, axis=axis) for name, axis in _AXES.items()} | {
        "velocity": _Velocity(signed=False)
    }
    defaults = {
        "beta_2_decay": -0.8,
        "epsilon_1": 1e-30,
        "epsilon_2": 1e-3,
        "clip_threshold": 1.0,
        "relative_step": True,
    }
    _CHECKS = {
        "beta_2_decay": arguments.at_most_zero,
        "epsilon_1": arguments.at_least_zero,
        "epsilon_2": arguments.at_least_zero,
        "clip_threshold": arguments.positive,
    }
    _CANNOT_SHARD = "its factors are sums over whole matrices"

    def _rule(self) -> Rule:
        return adafactor

    def _rule_of(self, variable: Any) -> Rule | None:
        return factored_adafactor if len(variable.shape) >= 2 else None

    def _slots(self) -> Sequence[Mapping[str, Slot]]:
        return (self.slots,)

    def _state_dtypes(self) -> Sequence[str]:
        return ("float32", "bfloat16")  # Its passes go by rows, which straddle blocks.
