"""Checks the fields of a JSON record that was read from a file, so that later code can trust it.

A check is a function that tells whether a value is valid, such as `text` or `list_of(whole(0))`.
"""

from __future__ import annotations

import json
import reprlib
from collections.abc import Callable, Collection, Mapping
from typing import Any

Check = Callable[[Any], bool]
Fields = Mapping[str, Check]


class RecordError(Exception):
    """A JSON record is malformed. The caller adds which record it is."""


def parse(data: str | bytes) -> dict[str, Any]:
    try:
        record = json.loads(data)
    except (ValueError, TypeError, RecursionError) as error:
        raise RecordError(str(error)) from None
    if not isinstance(record, dict):
        raise RecordError(f"it must be a JSON object, but is {reprlib.repr(record)}")
    return record


def require(record: Mapping[str, Any], needed: Fields, optional: Fields | None = None) -> None:
    """Raises `RecordError` if a `needed` field is missing, or a field fails its check."""
    for name, check in {**needed, **(optional or {})}.items():
        if name in needed and name not in record:
            raise RecordError(f"the required field `{name}` is missing")
        if name in record and not check(record[name]):
            raise RecordError(
                f"the field `{name}` is {reprlib.repr(record[name])}, which is not a valid value"
            )


def anything(value: Any) -> bool:
    return True


def flag(value: Any) -> bool:
    return isinstance(value, int) and value in (0, 1)


def text(value: Any) -> bool:
    return isinstance(value, str)


def whole(least: int, most: int = 2**63 - 1) -> Check:
    """Accepts an integer from `least` to `most`, which by default is the largest int64."""
    return lambda value: type(value) is int and least <= value <= most


def one_of(choices: Collection[str]) -> Check:
    return lambda value: isinstance(value, str) and value in choices


def or_none(check: Check) -> Check:
    return lambda value: value is None or check(value)


def list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def tuple_of(*checks: Check) -> Check:
    """Accepts a list that has exactly one item for each check."""

    def is_valid(value: Any) -> bool:
        if not isinstance(value, list) or len(value) != len(checks):
            return False
        return all(check(item) for check, item in zip(checks, value, strict=True))

    return is_valid


def dict_of(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))
