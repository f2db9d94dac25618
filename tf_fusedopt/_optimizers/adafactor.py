"""Adafactor. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

In the formulas, w is a weight, g its gradient, and t the step count, from 1.
"""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import Any, Unpack

import numpy as np
import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.rule import (
    Rule,
    Shape,
    Slot,
    SlotForm,
    Update,
    square_sum_of,
)
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer
from tf_fusedopt._optimizers.moments import blend

# A matrix's second moment ("velocity") has two factors. Each is a mean over the axis given here.
_AXES = {"row_velocity": -1, "column_velocity": -2}


def _adafactor(
    step: Update,
    beta_2_decay: Scalar,
    epsilon_1: Scalar,
    epsilon_2: Scalar,
    clip_threshold: Scalar,
    relative_step: bool,
) -> tf.Tensor:
    slots, w, beta_2 = step.slots, step.weight, 1 - step.number**beta_2_decay
    if w.shape.num_elements() == 0:
        return w
    squares = tf.square(step.gradient) + epsilon_1
    if "row_velocity" in slots:
        for name, axis in _AXES.items():
            slots[name] = blend(slots[name], tf.reduce_mean(squares, axis), beta_2)
        rows, columns = slots["row_velocity"], slots["column_velocity"]
        # The paper divides by the rows' mean. The columns' mean is equal, and the kernels use it.
        rows = tf.math.divide_no_nan(rows, tf.reduce_mean(columns, -1, keepdims=True))
        slots["velocity"] = tf.expand_dims(rows, -1) * tf.expand_dims(columns, -2)
    else:
        slots["velocity"] = blend(slots["velocity"], squares, beta_2)
    # Where a row and a column without any gradient cross, the velocity underflows to 0.
    tiny = np.finfo(w.dtype.as_numpy_dtype).tiny
    direction = step.gradient / tf.sqrt(tf.where(slots["velocity"] < tiny, tiny, slots["velocity"]))
    size = tf.maximum(_rms(w), epsilon_2.exact) / tf.maximum(_rms(direction) / clip_threshold, 1)
    learning_rate = tf.minimum(step.rate, step.number**-0.5) if relative_step else step.rate
    return w - direction * (tf.cast(size, w.dtype) * learning_rate)


def _rms(values: tf.Tensor) -> tf.Tensor:
    return tf.sqrt(square_sum_of(values) / values.shape.num_elements())


@dataclass(frozen=True)
class _Factor(Slot):
    """A float32 slot with the weight's shape, less one axis."""

    axis: int = -1

    def form_for(self, weight_shape: Shape) -> SlotForm:
        shape = tuple(np.delete(weight_shape, self.axis).tolist())
        return SlotForm(shape, may_have_low_precision=False)


class _FactoredVelocity(Slot):
    def form_for(self, weight_shape: Shape) -> SlotForm:
        # The kernels use this slot as scratch for float32 sums. One bfloat16 row is too small.
        return SlotForm(may_have_low_precision=min(weight_shape[-2:]) > 1)


_FOR_VECTORS = Rule(
    "adafactor",
    _adafactor,
    {"velocity": Slot(signed=False)},
    kernel="adafactor",
    # int8 state is quantized in blocks, but the kernels work on rows, which straddle those blocks.
    state_dtypes=("float32", "bfloat16"),
    cannot_shard="it averages over the rows and columns of whole matrices",
    keras_slot_order=[[*_AXES, "velocity"]],
    keras_pads_slots=True,
    sample={"beta_2_decay": -0.8},  # A valid value for the kernel's self-check.
)
_FOR_MATRICES = replace(
    _FOR_VECTORS,
    name="factored_adafactor",
    kernel="factored_adafactor",
    slots={
        "velocity": _FactoredVelocity(signed=False),
        **{name: _Factor(signed=False, axis=axis) for name, axis in _AXES.items()},
    },
    accepts=lambda shape: len(shape) >= 2,
)


@public_optimizer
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
        model.compile(optimizer=fo.FusedAdafactor(1e-2), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_2_decay: At most 0. How fast b approaches 1.
        epsilon_1: Added to the gradient's square.
        epsilon_2: The lower bound on rms(w), the weight's root mean square.
        clip_threshold: The largest root mean square of a direction.
        relative_step: Whether the learning rate is capped at 1 / sqrt(t).
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    _UNUSED_METHODS = (*FusedOptimizer._UNUSED_METHODS, "_rms")

    beta_2_decay = Argument(_arguments.at_most_zero)
    epsilon_1 = Argument(_arguments.at_least_zero)
    epsilon_2 = Argument(_arguments.at_least_zero)
    clip_threshold = Argument(_arguments.positive)
    relative_step = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.001,
        beta_2_decay: Real = -0.8,
        epsilon_1: Real = 1e-30,
        epsilon_2: Real = 1e-3,
        clip_threshold: Real = 1.0,
        relative_step: bool = True,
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
        self.beta_2_decay = beta_2_decay
        self.epsilon_1 = epsilon_1
        self.epsilon_2 = epsilon_2
        self.clip_threshold = clip_threshold
        self.relative_step = relative_step

    def _rule(self, variable: Any = None) -> Rule:
        is_matrix = variable is not None and _FOR_MATRICES.accepts(variable.shape)
        return _FOR_MATRICES if is_matrix else _FOR_VECTORS
