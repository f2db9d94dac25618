"""Adagrad. A `Rule` pairs a formula in plain ops with its slots and its native kernel.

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


def _adagrad(step: Update, epsilon: Scalar) -> tf.Tensor:
    step.slots["square_sum"] += tf.square(step.gradient)
    return step.weight - step.gradient * step.rate / tf.sqrt(step.slots["square_sum"] + epsilon)


_ADAGRAD = Rule(
    "adagrad",
    _adagrad,
    {"square_sum": Slot(signed=False, initial="initial_accumulator_value")},
    kernel="adagrad",
    keras_names={"square_sum": "accumulator"},
)


@public_optimizer
class FusedAdagrad(FusedOptimizer):
    """`keras.optimizers.Adagrad`, fused (Duchi, Hazan and Singer, 2011).

        w = w - learning_rate * weight_decay * w
        n = n + g**2
        w = w - learning_rate * g / sqrt(n + epsilon)

    Example:
        model.compile(optimizer=fo.FusedAdagrad(0.05, lazy=True), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        initial_accumulator_value: Where the sum of squares starts.
        epsilon: Added under the root.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    initial_accumulator_value = Argument(_arguments.fixed(_arguments.at_least_zero))
    epsilon = Argument(_arguments.at_least_zero)
    lazy = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.001,
        initial_accumulator_value: float = 0.1,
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
        lazy: bool = False,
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
        self.initial_accumulator_value = initial_accumulator_value
        self.epsilon = epsilon
        self.lazy = lazy

    def _rule(self, variable: Any = None) -> Rule:
        return _ADAGRAD
