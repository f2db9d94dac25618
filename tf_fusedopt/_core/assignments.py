"""Tracks the hyperparameters assigned during a run. A load restores only these.

A run begins when the optimizer is built, loaded or passed to `fit`, whichever comes first. "The
script's values" are those that the user's code had set by then. A hyperparameter that was not
assigned later keeps the script's value, so a changed script takes effect when it resumes.
"""

from __future__ import annotations

import math
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._core.config import Config
from tf_fusedopt._core.hyperparameters import is_dynamic, is_set
from tf_fusedopt._graph import regularizers
from tf_fusedopt._saving.header import damaged
from tf_fusedopt._state.specs import Saved, StateSpec
from tf_fusedopt._state.variables import assign_copies

ROLE = "assigned"  # The name of the table of assignments in the optimizer's state.
_REGULARIZER, _COEFFICIENTS = "regularizer", ("l1", "l2")


class Assignments:
    """Keeps a table of (hash of the name, value) per hyperparameter, with zeros if unassigned."""

    def __init__(self, config: Config, assign: Callable[[str, Any], None]) -> None:
        """Takes the present values as the script's. `assign` sets an argument as a user would."""
        self._config, self._assign = config, assign
        self._number_names = list(filter(config.is_real, config.checks))
        self._script_values = {name: config[name] for name in (*self._number_names, _REGULARIZER)}
        self._assigned_names: set[str] = set()
        self.variable: tf.Variable | None = None  # Holds the table once the optimizer is built.

    def note(self, name: str) -> None:
        """Records that the argument `name` was assigned."""
        if name in self._script_values:
            self._assigned_names.add(name)
            self._write()

    def values(self) -> dict[str, Any]:
        """The assigned hyperparameters, except those that are a variable, callable or schedule."""
        return {
            name: self._config[name]
            for name in self._assigned_names
            if name == _REGULARIZER or not is_dynamic(self._config[name])
        }

    def spec(self) -> StateSpec:
        table = self._table()
        return StateSpec(
            ROLE,
            shape=table.shape,
            dtype=tf.float64,
            initial=table,
            saved=Saved.IN_TREES,
            load=self.load,
        )

    def values_in(self, table: np.ndarray) -> dict[str, Any]:
        """The hyperparameters in a saved table. Raises `ValueError` if one is invalid."""
        by_hash = dict(np.reshape(table, (-1, 2)).tolist())
        found = {
            name: by_hash[_hash_of(name)] for name in self._row_names() if _hash_of(name) in by_hash
        }
        values: dict[str, Any] = {
            name: None if math.isnan(number) else number for name, number in found.items()
        }
        try:
            if values.keys() & _COEFFICIENTS:
                l1, l2 = (values.pop(name, None) for name in _COEFFICIENTS)
                values[_REGULARIZER] = keras.regularizers.L1L2(l1, l2) if l1 or l2 else None
            return {name: self._config.checked(name, value) for name, value in values.items()}
        except ValueError as error:
            raise damaged(f"one of its hyperparameters is invalid ({error})") from None

    def load(self, table: np.ndarray) -> None:
        """Assigns a saved table's hyperparameters. The others go back to the script's values."""
        values = self.values_in(table)
        self.assign(self._script_values | values)
        self._assigned_names = set(values)
        self._write()

    def take_back(self, values: Mapping[str, Any]) -> None:
        """Undoes the assignments in `values`, except those that have been changed since."""
        names = {name for name, value in values.items() if self._config[name] == value}
        self.assign({name: self._script_values[name] for name in names})
        self._assigned_names -= names
        self._write()

    def assign(self, values: Mapping[str, Any]) -> None:
        # Only one kind of clipping may be set at a time, so unset values go first.
        for name, value in sorted(values.items(), key=lambda item: is_set(item[1])):
            present = self._config[name]
            if name != _REGULARIZER and (is_dynamic(present) or is_dynamic(value)):
                continue  # Only the user's code may set or replace a schedule or a variable.
            if present == value:
                self.note(name)
            else:
                self._assign(name, value)

    def _row_names(self) -> list[str]:
        return [*self._number_names, *_COEFFICIENTS]

    def _table(self) -> np.ndarray:
        values = self.values()
        if _REGULARIZER in values:
            coefficients = regularizers.coefficients(values[_REGULARIZER])
            values |= dict(zip(_COEFFICIENTS, coefficients, strict=True))
        rows = [
            (_hash_of(name), values[name]) if name in values else (0, 0)
            for name in self._row_names()
        ]
        return np.array(rows, np.float64)  # None becomes NaN.

    def _write(self) -> None:
        if self.variable is not None:
            assign_copies(self.variable, self._table())


def _hash_of(name: str) -> int:
    return zlib.crc32(name.encode())
