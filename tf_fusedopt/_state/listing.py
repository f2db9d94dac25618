"""The state as `optimizer.variables` lists it, which `set_weights` and state trees copy."""

from __future__ import annotations

import functools
import re
import warnings
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._state.layout import SPANS
from tf_fusedopt._state.table import Entry, Placement, Saved
from tf_fusedopt._state.variables import assign_copies

# Keras's names for rows that we name otherwise.
_STOCK_NAMES = {"square_sum": "accumulator", "momentum_product": "variable"}
_EARLIER_NAMES = {"groups": "group_scales"}  # In trees of format version 1.

is_for_tree = ContextVar("is_for_tree", default=False)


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
        is_numbered = name == "variable" and bool(re.fullmatch(r"variable_\d+", last))
        is_same = is_numbered or last in (name, _EARLIER_NAMES.get(name))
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
        # These keep in step what follows from this variable, but is not listed.
        self.before_assign: Callable[[tf.Tensor], tf.Tensor] | None = None
        self.after_assign: Callable[[], None] | None = None
        self.take: Callable[[np.ndarray], None] | None = None  # As `Row.take`.

    @property
    def path(self) -> str:
        return self._in_tree

    def assign(self, value: Any) -> Any:
        if self.take is not None and tf.executing_eagerly():
            self.take(np.asarray(value, np.float64))
            return self.value
        if self.before_assign is not None and self.shape == np.shape(value):
            value = self.before_assign(tf.cast(value, self.value.dtype))
        result = super().assign(value)
        if self.after_assign is not None:
            self.after_assign()
        return result


def link_slot(entry: Entry) -> None:
    """A slot that was saved alone stands for every replica that has not diverged."""

    def spread(value: tf.Tensor) -> tf.Tensor:
        for copy in entry.copies[1:]:
            copy.assign(tf.where(tf.reduce_all(copy == entry.variable), value, copy))
        return value

    if entry.row.placement is Placement.DIVERGING and entry.positional is not None:
        entry.positional.before_assign = spread


def link_initial_value(entry: Entry, micro_step: tf.Variable) -> None:
    """Zeros in all variables reset an optimizer, also one whose slots do not start at 0."""
    initial, then = entry.row.initial, getattr(entry.positional, "before_assign", None)

    def restart(value: tf.Tensor) -> tf.Tensor:
        is_reset = tf.equal(micro_step, 0) & tf.reduce_all(tf.equal(value, 0))
        value = tf.where(is_reset, tf.cast(np.asarray(initial), value.dtype), value)
        return then(value) if then else value

    if entry.positional is not None and initial != 0:
        entry.positional.before_assign = restart


def listed_of(entries: Sequence[Entry]) -> list[keras.Variable]:
    """What follows the positional state."""
    chosen = (each for each in entries if each.row.saved is not Saved.IN_TREE or is_for_tree.get())
    in_order = sorted(chosen, key=lambda entry: entry.row.is_optional)
    return [each for entry in in_order for each in entry.listed]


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
    variables, weights = [*positional, *listed_of(entries)], list(weights)
    optional = {
        e.row.role: e.listed for e in entries if e.row.is_optional and e.row.saved is Saved.LISTED
    }
    required = len(variables) - sum(map(len, optional.values()))
    if (
        "groups" in optional
        and len(weights) == required + 3
        and np.asarray(weights[-1]).dtype == bool
    ):
        # Format version 1 ends with each variable's scales, the groups' scales and their members.
        variables[required:], weights[required:] = optional["groups"], [weights[-2]]
    if len(weights) not in (len(variables), required):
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
        if variable.shape != np.shape(weight) and not getattr(variable, "take", None):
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
        if entry.row.is_optional and entry.row.take is None:
            assign_copies(entry.variable, np.zeros(entry.variable.shape))
        for copy in entry.copies[entry.positional is not None :]:
            if entry.row.placement is Placement.DIVERGING:
                copy.assign(entry.variable)
            elif entry.row.placement is Placement.REPLICA and entry.row.role != SPANS.role:
                copy.assign(tf.zeros_like(copy))
