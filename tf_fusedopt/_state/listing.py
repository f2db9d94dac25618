"""The state as `optimizer.variables` lists it, which `set_weights` and state trees copy."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._state.layout import COUNTS, SPANS
from tf_fusedopt._state.table import Entry, Placement

# Keras's names for rows that we name otherwise.
_STOCK_NAMES = {"square_sum": "accumulator", "momentum_product": "variable"}


class _Path(str):
    """A tree is matched by `==`, and what is not matched is dropped without a word.

    Keras puts a slot under the scopes that were open at the build, and trees of format version 1
    lack the optimizer's name.
    """

    __hash__ = str.__hash__

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, str):
            return NotImplemented
        (*scopes, optimizer, name), (*others, last) = self.split("/"), other.split("/")
        is_same = last == name or (name == "variable" and bool(re.fullmatch(r"variable_\d+", last)))
        return is_same and (others in ([], scopes) or others[-1] == optimizer)

    def __ne__(self, other: object) -> bool:
        return not self == other


class ListedVariable(keras.Variable):
    """Wraps a variable of the state, and makes no copy of it."""

    def __init__(self, value: tf.Variable, optimizer: str, role: str, owner: str = "") -> None:
        name = (f"{owner}_" if owner else "") + _STOCK_NAMES.get(role, role)
        super().__init__(value, trainable=False, autocast=False, name=re.sub("[/:]", "_", name))
        assert self.value is value, "Keras has made a copy, which would be saved in its place"
        self._in_tree = _Path(f"{super().path.removesuffix(self.name)}{optimizer}/{self.name}")
        # Keeps in step what follows from this variable, but is not listed.
        self.before_assign: Callable[[tf.Tensor], None] | None = None
        self.after_assign: Callable[[], None] | None = None

    @property
    def path(self) -> str:
        return self._in_tree

    def assign(self, value: Any) -> Any:
        if self.before_assign is not None and self.shape == np.shape(value):
            self.before_assign(tf.cast(value, self.value.dtype))
        result = super().assign(value)
        if self.after_assign is not None:
            self.after_assign()
        return result


def link_slot(entry: Entry) -> None:
    """A DGC slot that was saved alone stands for every replica that has not diverged."""

    def spread(value: tf.Tensor) -> None:
        for copy in entry.copies[1:]:
            copy.assign(tf.where(tf.reduce_all(copy == entry.variable), value, copy))

    if entry.row.placement is Placement.DIVERGING and entry.positional is not None:
        entry.positional.before_assign = spread


def link_accumulator(entry: Entry, marks: Entry | None, active: Entry) -> None:
    """A window's sum shows that its variable, and which of its rows, had a gradient."""

    def settle() -> None:
        touched = [tf.not_equal(copy, 0) for copy in entry.copies]
        had_gradient = functools.reduce(tf.logical_or, map(tf.reduce_any, touched))
        for flags in active.copies:
            flags.assign(tf.tensor_scatter_nd_update(flags, [[entry.row.index]], [had_gradient]))
        for own, rows in zip(touched, marks.copies if marks else (), strict=False):
            rows.assign(rows | tf.reduce_any(own, list(range(1, own.shape.rank))))

    for variable in (entry.positional, *entry.listed):
        assert variable is not None
        variable.after_assign = settle


def assign_list(
    name: str,
    entries: Sequence[Entry],
    positional: Sequence[keras.Variable],
    weights: Sequence[Any],
) -> None:
    """`weights` may end with the positional state, as stock Keras's does."""
    variables = [*positional, *(each for entry in entries for each in entry.listed)]
    # Release 0.2 did not list a window's counts, which come last.
    counts = sum(len(entry.listed) for entry in entries if entry.row is COUNTS)
    if len(weights) not in (len(variables), len(variables) - counts):
        if len(weights) > len(positional):
            warnings.warn(
                f"Optimizer '{name}' has {len(variables)} variables, but got {len(weights)}. It "
                f"takes the first {len(positional)}. The rest are of other dtypes, groups or "
                "replicas, which only a `.weights.h5` file can be fitted to.",
                stacklevel=3,
            )
        variables = list(positional)
    pairs = list(zip(variables, weights, strict=False))
    for variable, weight in pairs:
        if variable.shape != np.shape(weight):
            raise ValueError(
                f"Optimizer variable '{variable.path}' has shape {variable.shape}, which is not "
                f"compatible with the given shape {np.shape(weight)}."
            )
    if len(pairs) >= len(positional):
        _forget_unlisted(entries)
    for variable, weight in pairs:
        variable.assign(weight)


def _forget_unlisted(entries: Sequence[Entry]) -> None:
    for entry in entries:
        for copy in entry.copies[entry.positional is not None :]:
            if entry.row.placement is Placement.DIVERGING:
                copy.assign(entry.variable)
            elif entry.row.placement is Placement.REPLICA and entry.row.role != SPANS.role:
                copy.assign(tf.zeros_like(copy))
