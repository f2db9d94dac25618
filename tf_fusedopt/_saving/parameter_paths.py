"""Names each weight by its parameter path in a model, as `layers/dense:1/kernel`.

A Keras variable's `path` may repeat, and changes from one build to the next. A parameter path is
unique and stable. Like a layer's name in a weights file, it joins the attributes that lead to the
weight. A layer in a list or a dict is named by its class, and a repeated name gets `:1`, `:2`, ...
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import keras

from tf_fusedopt._compat import (
    saving_internals,
)
from tf_fusedopt._state.variables import backing


class ParameterPaths:
    def __init__(self, model: keras.Layer) -> None:
        self.weights = dict(_weights_in(model, "", set()))
        self._names = {id(backing(weight)): name for name, weight in self.weights.items()}

    def of(self, variables: Sequence[Any]) -> list[str | None]:
        """The path of each variable, or None for one that is not in the model."""
        return [self._names.get(id(backing(variable))) for variable in variables]


def _weights_in(value: Any, prefix: str, seen: set[int]) -> Iterator[tuple[str, keras.Variable]]:
    if isinstance(value, keras.Variable | keras.Layer):
        if id(value) in seen:
            return
        seen.add(id(value))
    if isinstance(value, keras.Variable):
        yield prefix.removesuffix("/"), value
        return
    for name, child in _children_of(value):
        yield from _weights_in(child, f"{prefix}{name}/", seen)


def _children_of(value: Any) -> Iterable[tuple[str, Any]]:
    if isinstance(value, keras.Layer):
        layer_weights = saving_internals.own_weights(value)
        # Keras numbers unnamed weights, and the numbers change from one build to the next.
        weights = [
            (re.sub(r"^variable_\d+$", "variable", weight.name), weight) for weight in layer_weights
        ]
        attributes = saving_internals.attributes_of(value)
        return _numbered([*weights, *(pair for pair in attributes if _may_hold_layers(pair[1]))])
    items = value.values() if isinstance(value, dict) else value
    return _numbered(
        (type(item).__name__.lower() if isinstance(item, keras.Layer) else "container", item)
        for item in items
        if _may_hold_layers(item)
    )


def _may_hold_layers(value: Any) -> bool:
    return isinstance(value, keras.Layer | list | tuple | dict)


def _numbered(named: Iterable[tuple[str, Any]]) -> Iterator[tuple[str, Any]]:
    times_seen: Counter[str] = Counter()
    for name, value in named:
        yield f"{name}:{times_seen[name]}" if times_seen[name] else name, value
        times_seen[name] += 1
