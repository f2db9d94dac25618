"""The base classes for a user's own update rule: on whole tensors, and elementwise.

A subclass's attributes are turned into its constructor and its `Rule`, which is the formula
together with its slots (the state of each variable).
"""

from __future__ import annotations

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any, ClassVar, NoReturn

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.rule import Rule, Slot
from tf_fusedopt._core import hyperparameters
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, checks_of, declare
from tf_fusedopt._graph.formulas import require_usable

# Names that a user's hyperparameter cannot have, as the step or the optimizer uses them.
_RESERVED = ("clip_limit", "l1", "l2", "built", "legacy", "formula", "min_scale", "inner_optimizer")
_PACKAGE = "tf_fusedopt"
_COMMON_ARGUMENTS = inspect.signature(FusedOptimizer).parameters


class TensorOptimizer(FusedOptimizer):
    """The base for your own update rule on whole variables, with every feature but `lazy`.

    The formula may mix a variable's elements, as a norm does. The constructor takes the learning
    rate, the names in `defaults` and the common arguments. XLA fuses the formula, also in a model
    that it does not compile. docs/guides/write-a-rule.md tells more.

    Example:
        @keras.saving.register_keras_serializable()
        class NovoGrad(fo.TensorOptimizer):
            slots = {"m": fo.Slot(), "v": fo.Slot(shape=lambda shape: ())}
            defaults = {"beta_1": 0.95, "beta_2": 0.98}

            @staticmethod
            def formula(step, beta_1, beta_2):
                slots, squares = step.slots, tf.reduce_sum(step.gradient**2)
                mean = beta_2 * slots["v"] + (1 - beta_2) * squares
                slots["v"] = tf.where(step.number == 1, squares, mean)
                slots["m"] = beta_1 * slots["m"] + step.gradient / (tf.sqrt(slots["v"]) + 1e-8)
                return step.weight - step.rate * slots["m"]

    Attributes:
        slots: The state of each variable, as a `Slot` for each name.
        defaults: The hyperparameters, each a number or a flag.
        formula: A static method. It takes the step and any of the hyperparameters, assigns every
            slot, and returns the new weight. The step has `weight` after its decay, `gradient`
            after unscaling, regularizers and clipping, `slots`, the learning rate as `rate`, and
            the update's `number`, which starts at 1.
    """

    __module__ = "tf_fusedopt"
    _DECLARED_BY_ATTRIBUTES = True
    # Arguments that all subclasses have, with their defaults. The class declares their checks.
    _BASE_DEFAULTS: ClassVar[Mapping[str, Any]] = {}
    # The fields of the `Rule`, beside the formula and the slots.
    _RULE_FIELDS: ClassVar[Mapping[str, Any]] = {"needs_whole_variables": True}

    slots: ClassVar[Mapping[str, Slot]] = {}
    defaults: ClassVar[Mapping[str, Any]] = {}
    formula: ClassVar[Callable[..., tf.Tensor]]
    _checked_flags = ""  # The `repr` of the flags with which the formula was last checked.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "defaults" in vars(cls) and "formula" not in vars(cls):
            inherited = super(cls, cls).defaults
            lists_all_inherited = inherited.keys() <= cls.defaults.keys()
            cls.defaults = cls.defaults if lists_all_inherited else {**inherited, **cls.defaults}
        if missing := {
            name: x for name, x in cls._BASE_DEFAULTS.items() if name not in cls.defaults
        }:
            cls.defaults = {**cls.defaults, **missing}
        for name in _hyperparameters_of(cls):
            if _is_name_available(cls, name) and not _is_declared_by_hand(cls, name):
                declare(cls, name, _arguments.like(cls.defaults[name]))
        has_constructor = cls.__init__ is not TensorOptimizer.__init__
        cls.__signature__ = None if has_constructor else _signature_of(cls)  # For `help`.
        if "kernel" in cls._RULE_FIELDS:
            _rule_of(cls)  # The self-check finds a rule with a kernel once it exists.

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        cls = type(self)
        _require_valid_subclass(cls)
        try:
            call = _signature_of(cls).bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{cls.__name__}(): {error}") from None
        call.apply_defaults()
        values = dict(call.arguments)
        values |= values.pop("legacy")  # The `**legacy` keywords, which go on to Keras.
        own_names = (*_lazy_of(cls), *_hyperparameters_of(cls))
        rule_arguments = {name: values.pop(name) for name in own_names}
        super().__init__(**values)
        for name, value in rule_arguments.items():
            setattr(self, name, value)

    def _rule(self, variable: Any = None) -> Rule:
        return _rule_of(type(self))

    def _check(self, variables: Sequence[Any]) -> None:
        """Checks the formula, and does so again whenever a flag has changed."""
        rule = self._rule()
        values = {name: self._config[name] for name in rule.hyperparameters}
        flags = hyperparameters.flags_in(values)
        if rule.kernel or (self.built and repr(flags) == self._checked_flags):
            return
        shapes = [variable.shape for variable in variables]
        if rule.takes_matrices:
            shapes = [matrix.shape for matrix in map(self._engine.matrix_of, variables) if matrix]
        with tf.init_scope():
            require_usable(rule, flags, shapes)
        self._checked_flags = repr(flags)


def _hyperparameters_of(cls: type[TensorOptimizer]) -> list[str]:
    """The formula's hyperparameters. The other `defaults` only override a common argument's."""
    return [
        name
        for name in cls.defaults
        if name == "legacy" or name not in (*_COMMON_ARGUMENTS, "lazy")
    ]


def _lazy_of(cls: type) -> tuple[str, ...]:
    """The name of the argument `lazy`, if the class has it."""
    return ("lazy",) if "lazy" in checks_of(cls) else ()


def _is_declared_by_hand(cls: type, name: str) -> bool:
    """Whether one of the package's classes has its own check for that argument."""
    return any(name in vars(base) for base in cls.__mro__ if base.__module__.startswith(_PACKAGE))


def _is_name_available(cls: type, name: str) -> bool:
    is_other_attribute = hasattr(cls, name) and not isinstance(getattr(cls, name), Argument)
    return not (name in _RESERVED or name.startswith("_") or is_other_attribute)


def _signature_of(cls: type[TensorOptimizer]) -> inspect.Signature:
    """The constructor's signature: learning rate, `defaults`, Keras's arguments, and then ours."""
    common = {
        name: parameter.default for name, parameter in _COMMON_ARGUMENTS.items() if name != "legacy"
    }
    by_keyword = {name: common.pop(name) for name in FusedOptions.__annotations__}
    by_keyword |= dict.fromkeys(_lazy_of(cls), False)
    positional = {"learning_rate": 0.001, **cls.defaults}
    positional |= {name: default for name, default in common.items() if name not in positional}
    positional.pop("legacy", None)
    parameters = [
        Parameter(name, Parameter.POSITIONAL_OR_KEYWORD, default=default)
        for name, default in positional.items()
    ]
    parameters += (
        Parameter(name, Parameter.KEYWORD_ONLY, default=default)
        for name, default in by_keyword.items()
        if name not in positional
    )
    return inspect.Signature([*parameters, Parameter("legacy", Parameter.VAR_KEYWORD)])


def _rule_of(cls: type[TensorOptimizer]) -> Rule:
    """The class's rule, named after the last class to change the formula or the slots."""
    defining_class = next(base for base in cls.__mro__ if vars(base).keys() & {"formula", "slots"})
    return _declared_by(defining_class if issubclass(defining_class, TensorOptimizer) else cls)  # type: ignore[arg-type]


@functools.cache
def _declared_by(cls: type[TensorOptimizer]) -> Rule:
    fields = {"name": cls.__name__, "kernel": None, **cls._RULE_FIELDS}
    return Rule(formula=cls.formula, slots=cls.slots, **fields)


def _require_valid_subclass(cls: type[TensorOptimizer]) -> None:
    def refuse(fault: str) -> NoReturn:
        raise TypeError(f"{cls.__name__} {fault}. See docs/guides/write-a-rule.md.")

    if not isinstance(inspect.getattr_static(cls, "formula", None), staticmethod):
        refuse("needs a `formula` that is a `@staticmethod`")
    if not isinstance(cls.slots, Mapping):
        refuse("needs `slots` as a dict of names and `Slot`s")
    for name, slot in cls.slots.items():
        if not (isinstance(slot, Slot) and isinstance(name, str) and name.isidentifier()):
            refuse(
                f"has {name!r}: {slot!r} in `slots`, but each entry needs a plain name and a "
                "`Slot`, as in `'momentum': Slot()`"
            )
        if (slot.shape or callable(slot.initial)) and not cls._RULE_FIELDS:
            refuse(
                f"gives slot {name!r} a `shape`, or a function as `initial`, which only a subclass "
                "of `TensorOptimizer` can"
            )
        if isinstance(slot.initial, str) and slot.initial not in cls.defaults:
            refuse(
                f"takes the initial value of slot {name!r} from {slot.initial!r}, which is not in "
                "its `defaults`"
            )
    for name in _hyperparameters_of(cls):
        if not _is_name_available(cls, name):
            refuse(f"cannot name a hyperparameter `{name}`, as the optimizer uses that name")
    if not (parameters := list(inspect.signature(cls.formula).parameters)):
        refuse("needs a `formula` whose first parameter is `step`")
    for name in parameters[1:]:
        if name not in (*_hyperparameters_of(cls), *_lazy_of(cls)):
            refuse(f"has a `formula` that takes `{name}`, which is none of its own `defaults`")


class ElementwiseOptimizer(TensorOptimizer):
    """The base for your own elementwise update rule, with every feature of the fused optimizers.

    It is declared as `TensorOptimizer` is. As its formula treats each element alone, it also takes
    `lazy`, and its state is sharded evenly. docs/guides/write-a-rule.md tells more.

    Example:
        @keras.saving.register_keras_serializable()
        class Signum(fo.ElementwiseOptimizer):
            slots = {"momentum": fo.Slot()}
            defaults = {"beta": 0.9}

            @staticmethod
            def formula(step, beta):
                step.slots["momentum"] = beta * step.slots["momentum"] + (1 - beta) * step.gradient
                return step.weight - step.rate * tf.sign(step.slots["momentum"])
    """

    __module__ = "tf_fusedopt"
    _RULE_FIELDS: ClassVar = {}

    lazy = Argument(_arguments.flag)
