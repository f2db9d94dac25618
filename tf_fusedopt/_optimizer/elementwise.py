"""The public way to write a rule."""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._graph.formulas import require_elementwise
from tf_fusedopt._ops.rule import Rule, rule
from tf_fusedopt._optimizer import hyperparameters
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._state.layout import Slot
from tf_fusedopt._step.plan import Plan

# The step's own hyperparameters, and the optimizer's attributes that its class lacks.
_TAKEN = ("clip_limit", "l1", "l2", "built", "legacy", "formula", "min_scale", "inner_optimizer")


class ElementwiseOptimizer(FusedOptimizer):
    """The base of a rule that updates each element alone. It gets every feature of the others.

    The constructor takes the rate, the names in `defaults` and the common arguments. XLA fuses the
    formula, also in a model that it does not compile. docs/own-rule.md tells more.

    Example:
        @keras.saving.register_keras_serializable()
        class Signum(fo.ElementwiseOptimizer):
            slots = {"momentum": fo.Slot()}
            defaults = {"beta": 0.9}

            @staticmethod
            def formula(step, beta):
                step.slots["momentum"] = beta * step.slots["momentum"] + (1 - beta) * step.gradient
                return step.weight - step.rate * tf.sign(step.slots["momentum"])

    Attributes:
        slots: The state of each variable, as a `Slot` for each name.
        defaults: The hyperparameters, each a number or a flag.
        formula: A static method. It takes the step and any of the hyperparameters, assigns every
            slot, and returns the new weight. The step has `weight` after its decay, `gradient`
            after unscaling, regularizers and clipping, `slots`, `rate`, and `number` from 1.
    """

    __module__ = "tf_fusedopt"
    formula: ClassVar[Callable[..., tf.Tensor]]
    _KEYWORDS: ClassVar[Mapping[str, Any]] = {"lazy": False}
    # The functors of custom_ops/rules/ that compute the formula, each with the slots that it has.
    _KERNELS: ClassVar[Mapping[str, Sequence[str]]] = {}
    _RULE_OPTIONS: ClassVar[Mapping[str, Any]] = {}

    def __init_subclass__(cls) -> None:
        if "defaults" in vars(cls) and "formula" not in vars(cls):
            inherited = super(cls, cls).defaults
            is_reordered = inherited.keys() <= cls.defaults.keys()
            cls.defaults = cls.defaults if is_reordered else {**inherited, **cls.defaults}
        super().__init_subclass__()
        if "_KERNELS" in vars(cls):
            _rules_of(_author_of(cls))  # The self-check finds them by their names.

    def __init__(self, *given: Any, **named: Any) -> None:
        _require_whole(type(self))
        super().__init__(*given, **named)

    def _kernel(self) -> str:
        """Which of the `_KERNELS` its arguments ask for."""
        return next(iter(self._KERNELS))

    def _rule(self) -> Rule:
        rules = _rules_of(_author_of(type(self)))
        return rules[None] if None in rules else rules[self._kernel()]

    def _build(self, given: Sequence[Any]) -> None:
        self._check_formula(given)
        super()._build(given)

    def _plan(self, *arguments: Any, **options: Any) -> Plan:
        self._check_formula(self._built.variables)  # A flag may have changed.
        return super()._plan(*arguments, **options)

    def _check_formula(self, variables: Sequence[Any]) -> None:
        if (own := self._rule()).kernel is None:
            flags = hyperparameters.flags_in(self._hyperparameters())
            if not self.built or flags != vars(self).get("_checked_flags"):
                with tf.init_scope():
                    require_elementwise(own, flags, (each.shape for each in variables))
                self.__dict__["_checked_flags"] = flags


def _author_of(cls: type) -> type:
    """The last class to change the rule. A kernel does not compute a subclass's formula."""
    last = next(each for each in cls.__mro__ if vars(each).keys() & {"formula", "slots"})
    return last if issubclass(last, ElementwiseOptimizer) else cls


@functools.cache
def _rules_of(cls: Any) -> dict[str | None, Rule]:
    if kernels := vars(cls).get("_KERNELS"):
        return {
            k: rule(k, *slots, **cls._RULE_OPTIONS)(cls.formula) for k, slots in kernels.items()
        }
    copies = tuple(name for name, slot in cls.slots.items() if slot.holds_weight)
    return {None: rule(cls.__name__, *cls.slots, kernel=None, weight_copies=copies)(cls.formula)}


def _require_whole(cls: Any) -> None:
    def refuse(fault: str) -> None:
        raise TypeError(f"{cls.__name__} {fault}. docs/own-rule.md shows how to write a rule.")

    if not isinstance(inspect.getattr_static(cls, "formula", None), staticmethod):
        refuse("needs a `formula` that is a `@staticmethod`")
    if vars(_author_of(cls)).get("_KERNELS"):
        return
    if not isinstance(cls.slots, Mapping):
        refuse("needs `slots` as a dict of names and `Slot`s")
    for name, slot in cls.slots.items():
        if not (isinstance(slot, Slot) and isinstance(name, str) and name.isidentifier()):
            refuse(f"has slot {name!r}: {slot!r}, where it needs a plain name and a `Slot`")
        if isinstance(slot.initial, str) and slot.initial not in cls.defaults:
            refuse(f"starts slot {name!r} at {slot.initial!r}, which is not in its `defaults`")
    for name in cls._ARGUMENTS.keys() & cls.defaults.keys() - {"lazy"}:
        if name in _TAKEN or name.startswith("_") or hasattr(cls, name):
            refuse(f"cannot name a hyperparameter `{name}`, as the optimizer uses that name")
    if not (parameters := list(inspect.signature(cls.formula).parameters)):
        refuse("needs a `formula` that takes the step")
    for name in parameters[1:]:
        if name not in cls._ARGUMENTS:
            refuse(f"has a `formula` that takes `{name}`, which is none of its own `defaults`")
