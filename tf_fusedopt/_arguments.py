"""Checks of arguments.

A check takes a name and a value. It returns the value as a plain Python type, or raises ValueError.
"""

from __future__ import annotations

import functools
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import tensorflow as tf

Check = Callable[[str, Any], Any]
Checks = Mapping[str, Check]


def refusal(name: str, wanted: str, value: Any) -> ValueError:
    return ValueError(f"`{name}` must be {wanted}. Received: {name}={value!r}")


@dataclass(frozen=True)
class Real:
    """Checks a real number. An optimizer lets a variable or a schedule bypass this check."""

    wanted: str  # Completes "`name` must be ..." in the error.
    is_valid: Callable[[float], bool]
    may_be_none: bool = False

    def __call__(self, name: str, value: Any) -> Any:
        if value is None and self.may_be_none:
            return None
        is_array = isinstance(value, np.ndarray | tf.Tensor) and not tf.is_symbolic_tensor(value)
        number = np.asarray(value).item() if is_array and value.shape == () else value
        if isinstance(number, bool) or not isinstance(number, numbers.Real):
            raise refusal(name, self.wanted, value)
        if not self.is_valid(float(number)):
            raise refusal(name, self.wanted, value)
        return float(number)


finite = Real("a finite number", math.isfinite)
at_least_zero = Real("a finite number that is not negative", lambda x: 0 <= x < math.inf)
at_most_zero = Real("a finite number that is not above 0", lambda x: -math.inf < x <= 0)
positive = Real("a finite number above 0", lambda x: 0 < x < math.inf)
fraction = Real("a number in [0, 1]", lambda x: 0 <= x <= 1)
below_one = Real("a number in [0, 1)", lambda x: 0 <= x < 1)
# A clipping limit. Infinity is allowed, as a common way to get the norm without clipping.
limit = Real("a number that is not negative", lambda x: x >= 0)


def fractions(name: str, value: Any) -> tuple[float, ...]:
    values = list(value) if isinstance(value, Sequence) or np.ndim(value) else [value]
    if not values:
        raise refusal(name, "one or more numbers in [0, 1)", value)
    return tuple(below_one(name, number) for number in values)


def whole_number(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, numbers.Integral) or int(value) < least:
        raise refusal(name, f"an integer of at least {least}", value)
    return int(value)


def axes(name: str, value: Any) -> tuple[int, ...]:
    values = list(value) if isinstance(value, Sequence) or np.ndim(value) else [value]
    are_integers = (isinstance(x, numbers.Integral) and not isinstance(x, bool) for x in values)
    if not values or not all(are_integers):
        raise refusal(name, "an axis, or a list of axes", value)
    return tuple(map(int, values))


def at_least(least: int) -> Check:
    return functools.partial(whole_number, least=least)


def fixed(check: Real) -> Check:
    """The same check, but for a constant: a variable or a schedule is not allowed."""
    return check.__call__  # Only an instance of `Real` may be bypassed, and this is not one.


def optional(check: Check) -> Check:
    if isinstance(check, Real):
        return replace(check, may_be_none=True)
    return lambda name, value: None if value is None else check(name, value)


def unless_zero(check: Check) -> Check:
    return lambda name, value: check(name, value) if value else value


def power_of_two(name: str, value: Any) -> int:
    if whole_number(name, value, 1).bit_count() != 1:
        raise refusal(name, "a power of two", value)
    return int(value)


def flag(name: str, value: Any) -> bool:
    if not isinstance(value, numbers.Integral | np.bool_) or value not in (0, 1):
        raise refusal(name, "True or False", value)
    return bool(value)


def like(default: Any) -> Check:
    """Picks a check by the type of an argument's default: True or False, or a finite number."""
    return flag if isinstance(default, bool) else finite


def one_of(name: str, value: Any, choices: Sequence[str]) -> str:
    # A dtype equals its name, but a config cannot hold a dtype, so the name is returned.
    named = value.__name__ if isinstance(value, type) else getattr(value, "name", value)
    if not isinstance(named, str) or named not in choices:
        raise refusal(name, f"one of {', '.join(map(repr, choices))}", value)
    return str(named)


def among(choices: Sequence[str]) -> Check:
    return functools.partial(one_of, choices=choices)


def learning_rate(value: Any) -> Any:
    return value if callable(value) else at_least_zero("learning_rate", value)
