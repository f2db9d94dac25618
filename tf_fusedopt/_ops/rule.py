"""Describes an update rule: its name, its slots, and its arithmetic in plain TensorFlow ops."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_fusedopt._ops.scalar import Scalar

Formula = Callable[..., tf.Tensor]
Shape = tuple[int, ...]


@dataclass(frozen=True, eq=False)
class Rule:
    """A functor in custom_ops/rules/ has the same names, and decides their order in the op."""

    name: str
    slots: tuple[str, ...]
    formula: Formula
    hyperparameters: tuple[str, ...]
    kernel: str | None  # The functor's name, if there is one.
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
    multiplies_matrices: bool = False  # Then a branch skips its update inside a window.
    has_trust_ratio: bool = False  # Whether it calls `Update.trust`.
    weight_copies: tuple[str, ...] = ()  # The slots that the first update finds at the weight.
    rests: bool = False  # Whether, without slots, a gradient of 0 leaves the weight as it is.
    # For the self-check: the hyperparameters for which a number in (0, 1) will not do.
    sample: Mapping[str, Any] = field(default_factory=dict)

    @property
    def arguments(self) -> list[str]:
        """What it reads from the optimizer's attributes."""
        computed = {*self.scalars, *self.derived}
        return [*(name for name in self.hyperparameters if name not in computed), self.decay]

    def run(self, update: Update, values: Any) -> tf.Tensor:
        """Gives the new weight, and replaces entries of `update.slots`."""
        own = {name: values[name] for name in self.hyperparameters}
        numbers = {n: Scalar(v, update.rate.dtype) for n, v in own.items() if tf.is_tensor(v)}
        return self.formula(update, **own | numbers)

    def slot_shapes(self, weight: Iterable[int]) -> dict[str, Shape]:
        """Empty for a weight that the rule cannot take."""
        shapes = self.shapes(tuple(weight)) if self.shapes else [tuple(weight)] * len(self.slots)
        return dict(zip(self.slots, shapes, strict=True)) if shapes else {}


RULES: dict[str, Rule] = {}  # Those with a kernel.


def rule(name: str, *slots: str, **options: Any) -> Callable[[Formula], Rule]:
    """Makes a rule of `formula(update, *, hyperparameters) -> the new weight`.

    The formula gets each hyperparameter that it names as a `Scalar`, or as a Python value if that
    is a flag or a count. `options` are `Rule`'s.
    """

    def register(formula: Formula) -> Rule:
        _, *hyperparameters = inspect.signature(formula).parameters
        made = Rule(name, slots, formula, tuple(hyperparameters), **{"kernel": name, **options})
        return RULES.setdefault(name, made) if made.kernel else made

    return register


def square_sum_of(values: tf.Tensor) -> tf.Tensor:
    real = tf.abs(values) if values.dtype.is_complex else values
    return tf.reduce_sum(tf.square(tf.cast(real, tf.float64)))


def square_sums_of(weight: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
    return tf.stack([square_sum_of(weight), square_sum_of(direction)])


@dataclass(eq=False)
class Update:
    """One variable's part in an update, in the dtype of the arithmetic."""

    undecayed: tf.Tensor
    gradient: tf.Tensor
    slots: dict[str, tf.Tensor]
    rate: tf.Tensor
    decay: tf.Tensor | None
    adapts: tf.Tensor
    number: Scalar  # From 1.
    # For a piece, it gives those of the whole variable.
    square_sums: Callable[..., tf.Tensor] = square_sums_of

    @functools.cached_property
    def weight(self) -> tf.Tensor:
        """After the decoupled decay."""
        w = self.undecayed
        return w if self.decay is None else w - w * self.decay * self.rate

    def plus_decay(self, direction: tf.Tensor) -> tf.Tensor:
        return direction if self.decay is None else direction + self.undecayed * self.decay

    def trust(
        self,
        weight: tf.Tensor,
        direction: tf.Tensor,
        ratio: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = tf.divide,
    ) -> tf.Tensor:
        norms = tf.unstack(tf.sqrt(self.square_sums(weight, direction)))
        adapted = self.adapts & (norms[0] > 0) & (norms[1] > 0)
        return tf.cast(tf.where(adapted, ratio(*norms), 1), self.rate.dtype)
