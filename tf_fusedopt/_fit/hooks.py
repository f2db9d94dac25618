"""Wraps methods of one model, and never of its class."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import keras


def around(model: keras.Model, name: str, hook: Callable[..., Any]) -> None:
    """The method becomes `hook(model, method, *arguments)`, unless it has that hook already."""
    if not has(model, name, hook):
        method = getattr(model, name)
        hooked: Any = functools.wraps(method)(functools.partial(hook, model, method))
        hooked.hooks = (*getattr(method, "hooks", ()), hook)
        vars(model)[name] = hooked


def has(model: keras.Model, name: str, hook: Callable[..., Any]) -> bool:
    return hook in getattr(getattr(model, name), "hooks", ())
