"""What an optimizer's class declares, and the signature and the checks that follow from it."""

from __future__ import annotations

import inspect
from collections.abc import Mapping, Sequence
from inspect import Parameter
from typing import Any, ClassVar

from tf_fusedopt import _compat_saving
from tf_fusedopt._distribution.exchange.rounds import Follow, ShiftedCopies
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._optimizer import arguments, exchanges
from tf_fusedopt._optimizer.hyperparameters import is_set, is_source
from tf_fusedopt._state.layout import Slot
from tf_fusedopt._state.precision import STATE_DTYPES
from tf_fusedopt._state.table import Row
from tf_fusedopt._step.constraints import ConstrainSlots

COMMON: arguments.Checks = {**arguments.COMMON, "exchange": exchanges.checked}


class Declared(_compat_saving.CheckpointedOptimizer):
    slots: ClassVar[Mapping[str, Slot]] = {}
    # The arguments in their order. Keras's follow, and the rate is first, wherever it is listed.
    defaults: ClassVar[Mapping[str, Any]] = {}
    _KEYWORDS: ClassVar[Mapping[str, Any]] = {}  # More of them, which go only by name.
    _CHECKS: ClassVar[arguments.Checks] = {}  # Where any flag or finite number will not do.
    _CANNOT_SHARD: ClassVar[str | None] = None  # Why not.

    # These two follow from the above. Each assignment of an argument is checked.
    _ARGUMENTS: ClassVar[arguments.Checks]
    _SIGNATURE: ClassVar[inspect.Signature]

    lazy = False
    _once_set: frozenset[str] = frozenset()  # Arguments that were not 0 or None since the build.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        ordered = {"learning_rate": 0.001, **cls.defaults}
        ordered |= {
            name: each for name, each in arguments.KERAS_DEFAULTS.items() if name not in ordered
        }
        named = {**arguments.COMMON_DEFAULTS, **cls._KEYWORDS}
        ours = {"learning_rate", *arguments.KERAS_DEFAULTS, *arguments.COMMON_DEFAULTS}
        cls._ARGUMENTS = {
            name: cls._CHECKS.get(name) or arguments.like(default)
            for name, default in (named | ordered).items()
            if name not in ours or name in cls._CHECKS
        }
        cls._SIGNATURE = inspect.Signature(
            [
                *(
                    Parameter(n, Parameter.POSITIONAL_OR_KEYWORD, default=v)
                    for n, v in ordered.items()
                ),
                *(
                    Parameter(n, Parameter.KEYWORD_ONLY, default=v)
                    for n, v in named.items()
                    if n not in ordered
                ),
                Parameter("legacy", Parameter.VAR_KEYWORD),  # Keras refuses or ignores these.
            ]
        )
        if cls.__init__.__module__.startswith("tf_fusedopt."):
            cls.__init__ = _with_signature(cls)  # type: ignore[method-assign]

    def _bound(self, given: Sequence[Any], named: Mapping[str, Any]) -> dict[str, Any]:
        """All of the constructor's arguments, by name."""
        try:
            call = self._SIGNATURE.bind(*given, **named)
        except TypeError as error:
            raise TypeError(f"{type(self).__name__}(): {error}") from None
        call.apply_defaults()
        legacy = call.arguments.pop("legacy")
        return call.arguments | legacy

    def _check_of(self, name: str) -> arguments.Check | None:
        return self._ARGUMENTS.get(name) or COMMON.get(name) or arguments.OF_KERAS.get(name)

    def _checked(self, name: str, value: Any) -> Any:
        check = self._check_of(name)
        if check is None or (isinstance(check, arguments.Real) and is_source(value)):
            return value
        return check(name, value)

    def _uses(self, name: str) -> bool:
        """Whether an argument is not 0 or None, or has not always been since the build."""
        return is_set(getattr(self, name)) or name in self._once_set

    def _rule(self) -> Rule:
        raise NotImplementedError

    def _rules(self) -> Sequence[Rule]:
        """All that its variables may take."""
        return (self._rule(),)

    def _rule_of(self, variable: Any) -> Rule | None:
        """For a variable that takes another rule than `_rule()`."""
        return None

    def _slots(self) -> Sequence[Mapping[str, Slot]]:
        """In runs, as the stock optimizer creates them. Those of one run are interleaved."""
        return ({name: self.slots[name] for name in self._rule().slots},)

    def _state_dtypes(self) -> Sequence[str]:
        """The formats with which the rule still does its job."""
        return STATE_DTYPES

    def _follow(self) -> Follow | None:
        """For a rule whose slots would pull back a weight that an exchange has moved."""
        copies = [name for run in self._slots() for name, slot in run.items() if slot.holds_weight]
        return ShiftedCopies(tuple(copies)) if copies else None

    def _constrain_slots(self) -> ConstrainSlots | None:
        """For a rule that takes the weights from a slot, which must then obey their constraints."""
        return None

    def _more_rows(self, variables: Sequence[Any]) -> Sequence[Row]:
        """State that is no slot. A step finds a row with no index in `replica.state[role]`."""
        return ()


def _with_signature(cls: Any) -> Any:
    """The class's constructor, for `help` and `inspect`."""
    own = vars(cls).get("__init__")

    def __init__(self: Any, *given: Any, **named: Any) -> None:
        (own.__get__(self) if own else super(cls, self).__init__)(*given, **named)

    parameters = [
        Parameter("self", Parameter.POSITIONAL_OR_KEYWORD),
        *cls._SIGNATURE.parameters.values(),
    ]
    vars(__init__)["__signature__"] = inspect.Signature(parameters)
    return __init__
