"""Finds the model of some variables, for an optimizer that `compile` was not given directly.

Such an optimizer lies in an attribute of the model, or comes from a `MultiOptimizer`'s function.
"""

from __future__ import annotations

import weakref
from collections.abc import Sequence
from typing import Any

import keras

# The live models that have been compiled, by their `id`. The latest comes last.
_MODELS: weakref.WeakValueDictionary[int, keras.Model] = weakref.WeakValueDictionary()


def add(model: keras.Model) -> None:
    _MODELS.pop(id(model), None)
    _MODELS[id(model)] = model


def holding(variables: Sequence[Any]) -> keras.Model | None:
    """The latest of the models that hold the most of these variables, if any holds one."""
    keys, found, most = set(map(id, variables)), None, 1
    for model in list(_MODELS.values()):
        if (count := len(keys.intersection(map(id, model.weights)))) >= most:
            found, most = model, count
    return found
