"""Describes an update rule: its name, its slots, and its arithmetic in plain TensorFlow ops."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

Formula = Callable[..., tf.Tensor]
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Rule:
    """A functor in custom_ops/rules/ has the same names, and decides their order in the op."""

    name: str
    slots: tuple[str, ...]
    formula: Formula
    hyperparameters: tuple[str, ...]
    kernel: str  # The functor's name.
    decay: str = "weight_decay"  # The argument that holds its decoupled decay.
    # Those of its hyperparameters that are rows of state. Each maps to its value after an update,
    # as a function of all the hyperparameters and of the update's number.
    scalars: Mapping[str, Callable[[Any, tf.Tensor], tf.Tensor]] = field(default_factory=dict)
    # More of them, in order, as functions of those before, the update's number and the rate.
    derived: Mapping[str, Callable[..., tf.Tensor]] = field(default_factory=dict)
    # Gives the slots' shapes for a weight's, or None for a weight that the rule cannot take.
    shapes: Callable[[Shape], tuple[Shape, ...] | None] | None = None
    # Takes the place of the one native call, for a rule with plain ops between two.
    native_update: Callable[..., tf.Tensor] | None = None
    has_trust_ratio: bool = False  # Whether it calls `Update.trust`.
    # For the self-check: the hyperparameters for which a number in (0, 1) will not do.
    sample: Mapping[str, Any] = field(default_factory=dict)

    @property
    def arguments(self) -> list[str]:
        """What it reads from the optimizer's attributes."""
        computed = {*self.scalars, *self.derived}
        return [*(name for name in self.hyperparameters if name not in computed), self.decay]

    def slot_shapes(self, weight: Iterable[int]) -> dict[str, Shape]:
        """Empty for a weight that the rule cannot take."""
        shapes = self.shapes(tuple(weight)) if self.shapes else [tuple(weight)] * len(self.slots)
        return dict(zip(self.slots, shapes, strict=True)) if shapes else {}


RULES: dict[str, Rule] = {}


def rule(name: str, *slots: str, **options: Any) -> Callable[[Formula], Rule]:
    """Makes a rule of `formula(update, *, hyperparameters) -> the new weight`.

    The formula replaces entries of `update.slots`. It gets each hyperparameter that it names as a
    float64 scalar, or as a Python value if that is a flag or a count. `options` are `Rule`'s.
    """

    def register(formula: Formula) -> Rule:
        _, *hyperparameters = inspect.signature(formula).parameters
        RULES[name] = Rule(
            name, slots, formula, tuple(hyperparameters), **{"kernel": name, **options}
        )
        return RULES[name]

    return register


def square_sum_of(values: tf.Tensor) -> tf.Tensor:
    real = tf.abs(values) if values.dtype.is_complex else values
    return tf.reduce_sum(tf.square(tf.cast(real, tf.float64)))


def square_sums_of(weight: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
    return tf.stack([square_sum_of(weight), square_sum_of(direction)])


@dataclass(frozen=True, eq=False)
class Update:
    """One variable's part in an update, in the dtype of the arithmetic."""

    w: tf.Tensor
    g: tf.Tensor
    slots: dict[str, tf.Tensor]
    rate: tf.Tensor
    decay: tf.Tensor | None
    adapts: tf.Tensor
    number: tf.Tensor  # float64, from 1.
    # For a piece, it gives those of the whole variable.
    square_sums: Callable[..., tf.Tensor] = square_sums_of

    def cast(self, scalar: Any) -> tf.Tensor:
        """Round last: 1 - 0.999 would lose its precision in float32."""
        return tf.cast(scalar, self.w.dtype)

    def blend(self, old: tf.Tensor, new: tf.Tensor, kept: tf.Tensor) -> tf.Tensor:
        return old * self.cast(kept) + new * self.cast(1 - kept)

    def decayed(self) -> tf.Tensor:
        return self.w if self.decay is None else self.w - self.w * self.decay * self.rate

    def plus_decay(self, direction: tf.Tensor) -> tf.Tensor:
        return direction if self.decay is None else direction + self.w * self.decay

    def bias_correction(self, beta: tf.Tensor) -> tf.Tensor:
        return self.cast(1 - beta**self.number)

    def trust(
        self,
        weight: tf.Tensor,
        direction: tf.Tensor,
        ratio: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = tf.divide,
    ) -> tf.Tensor:
        norms = tf.unstack(tf.sqrt(self.square_sums(weight, direction)))
        adapted = self.adapts & (norms[0] > 0) & (norms[1] > 0)
        return self.cast(tf.where(adapted, ratio(*norms), 1))
