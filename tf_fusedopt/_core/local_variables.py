"""Tracks local variables, which each rank trains by itself and never communicates."""

from __future__ import annotations

import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt._compat import (
    keras_internals,
)
from tf_fusedopt._core.any_optimizer import is_fused, parts_of, state_tensors_in
from tf_fusedopt._state.variables import backing, path_of

# All layers and variables that were registered as local, by `id`. Broadcasts leave them out.
_registered: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()


class LocalVariables:
    """The local variables and layers of one optimizer, tape or callback."""

    def __init__(self) -> None:
        self.variables: list[Any] = []
        self._layers: list[keras.Layer] = []

    def add_variable(self, variable: Any) -> None:
        if not isinstance(variable, keras.Variable | tf.Variable):
            raise ValueError(f"A local variable must be a variable, not {variable!r}.")
        if backing(variable) not in self:
            self.variables.append(variable)
            _registered[id(variable)] = variable

    def add_layers(self, layers: list[keras.Layer]) -> None:
        self._layers += layers
        _registered.update({id(layer): layer for layer in layers})

    def has_any(self) -> bool:
        return bool(self.variables or self._layers)

    def __contains__(self, weight: tf.Variable) -> bool:
        return any(local is weight for local in _weights_of([*self.variables, *self._layers]))


def checked_layers(local_layers: Any) -> list[keras.Layer]:
    is_many = isinstance(local_layers, Iterable)
    layers = [] if local_layers is None else list(local_layers) if is_many else [local_layers]
    if not all(isinstance(layer, keras.Layer) for layer in layers):
        raise ValueError(f"`local_layers` must be a Keras layer or several, not {local_layers!r}.")
    return layers


def ids_with_state(optimizers: Iterable[keras.optimizers.Optimizer]) -> set[int]:
    """The `id` of every local `tf.Variable`, and of the optimizers' state for those variables."""
    local = set(map(id, _weights_of(_registered.values())))
    state = set()
    for optimizer in (part for outer in optimizers for part in parts_of(outer)):
        trained = keras_internals.trained_variables(optimizer)
        indices = {i for i, variable in enumerate(trained) if id(backing(variable)) in local}
        if not indices:
            continue
        if is_fused(optimizer):
            tensors = state_tensors_in(optimizer)
            state |= {id(tensor.variable) for tensor in tensors if tensor.spec.index in indices}
        else:
            state |= {id(backing(slot)) for slot in _builtin_slots(optimizer, indices)}
    return local | state


def _weights_of(holders: Iterable[Any]) -> Iterator[tf.Variable]:
    for holder in holders:
        yield from map(backing, holder.weights if isinstance(holder, keras.Layer) else [holder])


def _builtin_slots(optimizer: keras.optimizers.Optimizer, indices: set[int]) -> Iterator[Any]:
    """Yields a built-in optimizer's slots for the variables at `indices`.

    Only a slot's name tells whose it is: it begins with that variable's path.
    """
    # For each prefix: whether its variables are local. It has both values if names collide.
    is_local_by_prefix: dict[str, set[bool]] = {}
    for index, variable in enumerate(keras_internals.trained_variables(optimizer)):
        prefix = path_of(variable).replace("/", "_").replace(":", "_") + "_"
        is_local_by_prefix.setdefault(prefix, set()).add(index in indices)
    for slot in optimizer.variables:
        prefix = max(
            (start for start in is_local_by_prefix if slot.name.startswith(start)),
            key=len,
            default="",
        )
        if is_local_by_prefix.get(prefix) == {True}:
            yield slot
        elif is_local_by_prefix.get(prefix) != {False} and (prefix or len(slot.shape)):
            raise ValueError(
                f"Cannot tell whether the built-in optimizer's slot '{slot.name}' belongs to a "
                "local variable, which each rank trains by itself. Give the variables distinct "
                "names, or use a fused optimizer."
            )
