"""An optimizer's state as arrays by key: what every kind of file is written from and read into."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._ops.formats import Format
from tf_fusedopt._ops.narrow import as_stored
from tf_fusedopt._state.header import Header
from tf_fusedopt._state.listing import ListedVariable
from tf_fusedopt._state.places import Places
from tf_fusedopt._state.state import State
from tf_fusedopt._state.table import Entry, Row, Saved
from tf_fusedopt._state.variables import backing, copies_of

TRAINING_WEIGHT = "training_weight"
HEAD = ("iteration", "learning_rate")
GONE = object()  # For a saved variable whose place the model no longer has.
_SMALL_BYTES = 1 << 14  # Reading such an array again would cost more than keeping it.


class Array(NamedTuple):
    shape: tuple[int, ...]
    dtype: np.dtype
    read: Callable[[], np.ndarray]

    @classmethod
    def holding(cls, value: np.ndarray) -> Array:
        return cls(value.shape, value.dtype, lambda: value)

    @classmethod
    def checked(cls, value: np.ndarray, read: Callable[[], np.ndarray]) -> Array:
        """One that has just been read, to find any damage before a variable changes."""
        is_small = value.nbytes <= _SMALL_BYTES
        return cls.holding(value) if is_small else cls(value.shape, value.dtype, read)


@dataclasses.dataclass(frozen=True, eq=False)
class SavedState:
    header: Header | None  # None for state that stock Keras saved.
    arrays: Mapping[str, Array]
    # For each saved variable: the one that has taken its place, `GONE`, or None if that is unknown.
    owners: Callable[[], Sequence[Any]] = tuple

    def format_of(self, key: str) -> Format:
        name = ((self.header and self.header.formats) or {}).get(key)
        return Format[name.upper()] if name else Format.FLOAT32

    def in_memory(self) -> SavedState:
        """For after its file is closed."""
        arrays = {key: Array.holding(array.read()) for key, array in self.arrays.items()}
        return dataclasses.replace(self, arrays=arrays)

    def header_within(self, model: keras.Layer | None) -> Header | None:
        """With the variables' places in `model`."""
        if self.header is None or model is None or not (owners := self.owners()):
            return self.header
        places = Places(model).of(owners)
        places = ["" if o is GONE else place for o, place in zip(owners, places, strict=True)]
        return dataclasses.replace(self.header, places=places)


def owners_within(model: keras.Layer | None, header: Header | None) -> list[Any]:
    if model is None or header is None or not header.places:
        return []
    weights = Places(model).weights
    return [None if place is None else weights.get(place, GONE) for place in header.places]


class Held(NamedTuple):
    """What an optimizer holds now."""

    header: Header
    state: State
    positional: Sequence[keras.Variable]
    trained: Sequence[Any]

    @property
    def head(self) -> list[keras.Variable]:
        """The step count, and the rate unless it is a schedule. They exist before the build."""
        return [each for each in self.positional[:2] if not isinstance(each, ListedVariable)]

    def positional_entries(self) -> Iterator[Entry]:
        ours = {id(each.positional): each for each in self.state.entries}
        for position, each in enumerate(self.positional):
            role = HEAD[position] if position < len(HEAD) else f"variable_{position}"
            yield ours.get(id(each)) or Entry(Row(role), backing(each), copies_of(each))

    def variables(self, *more: Saved) -> dict[str, Any]:
        """By key."""
        numbered = {str(position): each for position, each in enumerate(self.positional)}
        return numbered | self.state.named | self.state.by_name(*more)

    def saved(self) -> SavedState:
        """Each array is read when it is asked for."""
        stored = {key: as_stored(copies_of(each)[0]) for key, each in self.variables().items()}
        arrays = {
            key: Array(
                tuple(each.stored.shape),
                np.dtype(each.stored.dtype.as_numpy_dtype),
                functools.partial(_read, each.stored),
            )
            for key, each in stored.items()
        }
        for index, value in self.state.training_weights.items():
            arrays[f"{TRAINING_WEIGHT}_{index}"] = Array.holding(value)
        header = dataclasses.replace(
            self.header,
            positional=[(each.row.role, each.row.index) for each in self.positional_entries()],
            formats={key: each.format.name.lower() for key, each in stored.items() if each.format},
            shapes=[list(backing(each).shape) for each in self.trained],
        )
        return SavedState(header, arrays, lambda: self.trained)


def _read(stored: tf.Variable | tf.Tensor) -> np.ndarray:
    return np.asarray(stored.numpy())
