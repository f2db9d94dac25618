"""An optimizer's part of a `tf.train.Checkpoint` or a SavedModel. docs/saving.md has the format."""

from __future__ import annotations

import dataclasses
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._compat_saving import NAMED, POSITIONAL, TRAINED, Leaf, Restoration
from tf_fusedopt._ops.narrow import as_stored
from tf_fusedopt._state.contents import checked_arrays
from tf_fusedopt._state.header import Header
from tf_fusedopt._state.saved import GONE, Array, Held, SavedState, owners_within
from tf_fusedopt._state.table import Saved
from tf_fusedopt._state.variables import backing, copies_of

_HEADER = "header"
Describe = Callable[[], Header | None]


class _HeaderState(tf.train.experimental.PythonState):
    def __init__(self, describe: Describe) -> None:
        self._describe = describe

    def serialize(self) -> str:
        header = self._describe()
        return header.to_json() if header else ""

    def deserialize(self, string_value: str | bytes) -> None:
        """`read` does that."""


class Tree:
    """The objects that TensorFlow saves in the place of the optimizer's own lists."""

    def __init__(self, leaves: Mapping[str, Any], describe: Describe) -> None:
        self.leaves = {**leaves, _HEADER: _HeaderState(describe)}
        self.children = {
            POSITIONAL: _node({key: each for key, each in self.leaves.items() if key.isdigit()}),
            NAMED: _node({key: each for key, each in self.leaves.items() if not key.isdigit()}),
        }

    @classmethod
    def of_held(cls, held: Held, describe: Describe) -> Tree:
        def leaf(variable: Any) -> Any:
            own = backing(variable)
            # Our own scalars and tables may mark with NaN, which a `Leaf` reads unchecked.
            is_plain = isinstance(variable, keras.Variable) and not as_stored(own).format
            return variable if is_plain else Leaf(lambda: as_stored(copies_of(own)[0]).stored)

        variables = held.variables(Saved.IN_CHECKPOINT)
        return cls({key: leaf(each) for key, each in variables.items()}, describe)

    @classmethod
    def of_waiting(cls, saved: SavedState, head: Mapping[str, Any], describe: Describe) -> Tree:
        """`head` has the variables that take the place of some arrays."""
        tree = cls(
            {**{key: Leaf(each.read) for key, each in saved.arrays.items()}, **head}, describe
        )
        owners = [tf.Module() if each is None or each is GONE else each for each in saved.owners()]
        tree.children[TRAINED] = _node({str(index): each for index, each in enumerate(owners)})
        return tree


def exported(held: Held, used: Mapping[str, tf.Variable]) -> dict[str, Any]:
    """A SavedModel holds narrow state as float32, and also all else that a step has `used`."""
    header = dataclasses.replace(held.saved().header or held.header, formats={})
    leaves = {**held.variables(Saved.IN_CHECKPOINT, Saved.NEVER), **used}
    return {NAMED: Tree(leaves, lambda: header).children[NAMED]}


def read(restoration: Restoration, model: Callable[[], keras.Layer | None]) -> SavedState:
    readers = restoration.readers(POSITIONAL) | restoration.readers(NAMED)
    text = readers.pop(_HEADER, bytes)()
    header = Header.from_json(text) if text else None
    arrays = {key: Array.checked(np.asarray(each()), each) for key, each in readers.items()}

    def owners() -> list[Any]:
        # TensorFlow reaches layers that a model keeps in a list only through the optimizer.
        pairs = itertools.zip_longest(restoration.trained(), owners_within(model(), header))
        return [bound if _is_variable(bound) else placed for bound, placed in pairs]

    return SavedState(header, checked_arrays(header, arrays), owners)


def restore_weights(restoration: Restoration, owners: Mapping[int, Any]) -> None:
    """Those, by their saved index, that the checkpoint holds only as the optimizer's."""
    restoration.restore_trained({i: each for i, each in owners.items() if _is_variable(each)})


def _is_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable | tf.Variable)


def _node(children: Mapping[str, Any]) -> tf.Module:
    node = tf.Module()
    for name, child in children.items():
        setattr(node, name, child)
    return node
