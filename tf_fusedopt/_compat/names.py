"""Checks that a private name of Keras still exists, when we first use it.

We override many such names, or read them with a default. Without this check, a name that Keras has
changed would not raise, but would give a wrong update.
"""

from __future__ import annotations

import functools
import importlib
from collections.abc import Iterator
from types import CodeType

import keras

TESTED_KERAS = "keras>=3.12,<3.17"


@functools.cache
def require(module: str, *names: str) -> None:
    """Raises unless the code of that module in `keras.src` mentions all of the names."""
    path = f"keras.src.{module}"
    if missing := set(names) - _names_in_module(path):
        raise RuntimeError(
            f"tf_fusedopt relies on a private name that Keras {keras.__version__} lacks: there is "
            f"no `{min(missing)}` in {path}. Upgrade tf_fusedopt, or run: "
            f"pip install '{TESTED_KERAS}'"
        )


@functools.cache
def _names_in_module(path: str) -> set[object]:
    """Reads the module's bytecode, as `hasattr` on a class cannot see its instances' attributes."""
    try:
        module = importlib.import_module(path)
    except ModuleNotFoundError:
        return set()
    return set(_names_in(module.__spec__.loader.get_code(path)))  # type: ignore[union-attr]


def _names_in(code: CodeType) -> Iterator[object]:
    """Includes the constants, as `getattr` takes a name as a string."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        else:
            yield constant
