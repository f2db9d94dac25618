"""The hyperparameters that a run has assigned. Saved state brings only these."""

from __future__ import annotations

import math
import zlib
from collections.abc import Iterable
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._graph import regularizers
from tf_fusedopt._optimizer.hyperparameters import is_set, is_source
from tf_fusedopt._state.header import damaged
from tf_fusedopt._state.table import Row, Saved
from tf_fusedopt._state.variables import assign_copies

ROLE, _REGULARIZER, _COEFFICIENTS = "assigned", "regularizer", ("l1", "l2")


class Assignments:
    """Its table has a line for each number: a key and the value, or zeros until it is assigned."""

    def __init__(self, optimizer: Any, numbers: Iterable[str]) -> None:
        """The run begins here."""
        self._optimizer, self._numbers = optimizer, list(numbers)
        self._compiled = {name: getattr(optimizer, name) for name in (*self._numbers, _REGULARIZER)}
        self._names: set[str] = set()
        self.variable: tf.Variable | None = None  # Holds the table once the optimizer is built.

    def note(self, name: str) -> None:
        if name in self._compiled:
            self._names.add(name)
            self._write()

    def values(self) -> dict[str, Any]:
        present = {name: getattr(self._optimizer, name) for name in self._names}
        return {
            n: value for n, value in present.items() if n == _REGULARIZER or not is_source(value)
        }

    def row(self) -> Row:
        table = self._table()
        return Row(ROLE, None, table.shape, tf.float64, table, saved=Saved.IN_TREE, take=self.take)

    def values_in(self, table: np.ndarray) -> dict[str, Any]:
        """Raises `ValueError` if one is not what its argument takes."""
        numbers = dict(np.reshape(table, (-1, 2)).tolist())
        found = {name: numbers[_key(name)] for name in self._lines() if _key(name) in numbers}
        values: dict[str, Any] = {n: None if math.isnan(x) else x for n, x in found.items()}
        try:
            if values.keys() & _COEFFICIENTS:
                l1, l2 = (values.pop(name, None) for name in _COEFFICIENTS)
                values[_REGULARIZER] = keras.regularizers.L1L2(l1, l2) if l1 or l2 else None
            return {name: self._optimizer._checked(name, value) for name, value in values.items()}
        except ValueError as error:
            raise damaged(f"a hyperparameter in it cannot hold ({error})") from None

    def take(self, table: np.ndarray) -> None:
        """What it does not hold goes back to the script's value."""
        values = self.values_in(table)
        self.assign(self._compiled | values)
        self._names = set(values)
        self._write()

    def take_back(self, values: dict[str, Any]) -> None:
        """Those of `values` that still hold."""
        names = {name for name, value in values.items() if getattr(self._optimizer, name) == value}
        self.assign({name: self._compiled[name] for name in names})
        self._names -= names
        self._write()

    def assign(self, values: dict[str, Any]) -> None:
        # One clip must be off before another comes on.
        for name, value in sorted(values.items(), key=lambda item: is_set(item[1])):
            present = getattr(self._optimizer, name)
            is_structure = name != _REGULARIZER and (is_source(present) or is_source(value))
            if not is_structure:
                self.note(name) if present == value else setattr(self._optimizer, name, value)

    def _lines(self) -> list[str]:
        return [*self._numbers, *_COEFFICIENTS]

    def _table(self) -> np.ndarray:
        values = self.values()
        if _REGULARIZER in values:
            coefficients = regularizers.coefficients(values[_REGULARIZER])
            values |= dict(zip(_COEFFICIENTS, coefficients, strict=True))
        lines = [(_key(n), values[n]) if n in values else (0, 0) for n in self._lines()]
        return np.array(lines, np.float64)  # None becomes NaN.

    def _write(self) -> None:
        if self.variable is not None:
            assign_copies(self.variable, self._table())


def _key(name: str) -> int:
    return zlib.crc32(name.encode())
