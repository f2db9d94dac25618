"""Checks the fields of a JSON record that was read from a file, so that later code can trust it."""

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
        raise RecordError(f"it is {reprlib.repr(record)}")
    return record


def require(record: Mapping[str, Any], needed: Fields, optional: Fields | None = None) -> None:
    for name, check in {**needed, **(optional or {})}.items():
        if name in needed and name not in record:
            raise RecordError(f"`{name}` is missing")
        if name in record and not check(record[name]):
            raise RecordError(f"`{name}` is {reprlib.repr(record[name])}")


def anything(value: Any) -> bool:
    return True


def flag(value: Any) -> bool:
    return isinstance(value, int) and value in (0, 1)


def text(value: Any) -> bool:
    return isinstance(value, str)


def whole(least: int, most: int = 2**63 - 1) -> Check:
    return lambda value: type(value) is int and least <= value <= most


def one_of(choices: Collection[str]) -> Check:
    return lambda value: isinstance(value, str) and value in choices


def or_none(check: Check) -> Check:
    return lambda value: value is None or check(value)


def list_of(check: Check) -> Check:
    return lambda value: isinstance(value, list) and all(map(check, value))


def tuple_of(*checks: Check) -> Check:
    def holds(value: Any) -> bool:
        if not isinstance(value, list) or len(value) != len(checks):
            return False
        return all(check(item) for check, item in zip(checks, value, strict=True))

    return holds


def dict_of(check: Check) -> Check:
    return lambda value: isinstance(value, dict) and all(map(check, value.values()))
