"""Creates the variables of a table's rows: each by itself, or in an arena."""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._ops import arena
from tf_fusedopt._ops.formats import Format
from tf_fusedopt._ops.narrow import MirroredNarrow, Narrow, NarrowSlot, Remainder
from tf_fusedopt._ops.views import compute_dtype
from tf_fusedopt._state.listing import ListedVariable
from tf_fusedopt._state.table import Entry, Placement, Row, Saved, Span
from tf_fusedopt._state.variables import backing, copies_of, path_of


def allocate(
    rows: Sequence[Row],
    optimizer: str = "",
    variables: Sequence[Any] = (),
    native: Collection[int] = (),
    spans: Sequence[Sequence[Span]] = (),
) -> list[Entry]:
    """Call it in `tf.init_scope()`, and in the strategy's scope.

    `native` are the variables that the kernels update: plain ops would queue up at an arena.
    `spans` has each variable's piece on each local replica, if the state is sharded.
    """
    weights = {row: None if row.index is None else backing(variables[row.index]) for row in rows}
    slices = _slices_for(
        {
            row: weight
            for row, weight in weights.items()
            if row.index in native and _fits(row, weight)
        }
    )
    entries = []
    for row, weight in weights.items():
        own_spans = None
        if row.index is not None and row.placement is Placement.SHARDED:
            own_spans = spans[row.index]
            pieces = zip(copies_of(weight), own_spans, strict=True)
            copies = [_create_copy(row, own, [end - begin]) for own, (begin, end) in pieces]
        elif row not in slices and row.format is not Format.FLOAT32:
            copies = [_create_copy(row, own, row.shape) for own in copies_of(weight)]
        else:
            variable = slices[row] if row in slices else _create(row, weight, row.shape)
            copies = list(copies_of(variable))
        if row.format is not Format.FLOAT32:
            copies = _narrowed(row, weight, copies, own_spans)
            variable = copies[0] if len(copies) == 1 else MirroredNarrow(copies)
        # A mirrored variable is saved as its first copy alone, so of some only the copies are kept.
        variable = copies[0] if row.per_replica else variable
        owner = "" if row.index is None else path_of(variables[row.index])
        entries.append(_with_listing(Entry(row, variable, copies, own_spans), optimizer, owner))
    return entries


def settle_formats(
    entries: Sequence[Entry],
    variables: Sequence[Any],
    tables: Collection[int],
    seen: Collection[int],
) -> None:
    """Before the first lazy step. The slots of `tables` take bfloat16, which has rows.

    Of a variable that is not among those `seen` with a gradient, its slots' present form tells.
    """
    for entry in entries:
        row = entry.row
        slots = [each for each in entry.copies if isinstance(each, NarrowSlot) and each.is_open]
        if not slots or row.index is None or row.dense_format is None:
            continue
        has_rows = row.index in tables if row.index in seen else slots[0].holds_bfloat16
        format = Format.BFLOAT16 if has_rows else row.dense_format
        if format is not slots[0].format:
            for slot, weight in zip(slots, copies_of(variables[row.index]), strict=True):
                slot.move_to(_create_copy(replace(row, format=format), weight, row.shape), format)
        for slot in slots:
            slot.settle()


def _narrowed(
    row: Row, weight: tf.Variable, stored: Sequence[tf.Variable], spans: Sequence[Span] | None
) -> list[Narrow]:
    narrow: list[Narrow] = []
    for position, own in enumerate(stored):
        span = spans[position] if spans else None
        if row.format is Format.REMAINDER:
            narrow.append(Remainder(own, copies_of(weight)[position], span))
            continue
        shape = [span[1] - span[0]] if span else _shape_of(row, weight)
        narrow.append(NarrowSlot(own, row.format, shape, is_open=row.dense_format is not None))
        if row.initial != 0:
            with tf.device("CPU:0"):
                narrow[-1].assign(initial_value(row, weight, shape), read_value=False)
    return narrow


def _with_listing(entry: Entry, optimizer: str, owner: str) -> Entry:
    row = entry.row
    if row.saved not in (Saved.BY_POSITION, Saved.LISTED, Saved.IN_TREE):
        return entry
    listed = [ListedVariable(each, optimizer, name, owner) for name, each in entry.named().items()]
    if row.saved is not Saved.BY_POSITION:
        listed[0].take = row.take
        return replace(entry, listed=listed)
    positional = ListedVariable(entry.variable, optimizer, row.role, owner)
    return replace(entry, positional=positional, listed=listed)


def initial_value(row: Row, weight: tf.Variable, shape: Any) -> tf.Tensor:
    dtype = compute_dtype(weight) if row.dtype is None else row.dtype
    return tf.broadcast_to(
        tf.cast(np.asarray(row.initial), dtype), weight.shape if shape is None else shape
    )


def _stored_value(row: Row, weight: tf.Variable | None, shape: Any) -> tf.Tensor:
    if row.format is Format.FLOAT32:
        return initial_value(row, weight, shape)
    whole = _shape_of(row, weight) if shape is None else shape
    return tf.zeros(row.format.stored_shape(whole), row.format.dtype)


def _create_copy(row: Row, weight: tf.Variable, shape: Any) -> tf.Variable:
    """Not through the strategy, which broadcasts the first worker's, and only in some dtypes."""
    with tf.device(weight.device):
        value = _stored_value(row, weight, shape)
        return _compat.UnmirroredVariable(value, trainable=False, name=row.role)


def _create(row: Row, weight: tf.Variable | None, shape: Any) -> tf.Variable:
    def create() -> tf.Variable:
        return tf.Variable(
            lambda: _stored_value(row, weight, shape), trainable=False, name=row.role
        )

    if weight is None:
        return create()
    with tf.distribute.get_strategy().extended.colocate_vars_with(weight):
        return create()


def _shape_of(row: Row, weight: tf.Variable) -> Any:
    return weight.shape if row.shape is None else row.shape


def _fits(row: Row, weight: tf.Variable) -> bool:
    # A strategy's `update` and `reduce` need its own kind of variable.
    is_plain = not isinstance(weight, tf.distribute.DistributedValues)
    is_whole = row.placement is not Placement.SHARDED
    is_small = 0 < math.prod(_shape_of(row, weight)) <= arena.MAX_SLICE_ELEMENTS
    return row.in_arena and is_plain and is_whole and is_small


def _slices_for(weights: dict[Row, tf.Variable]) -> dict[Row, arena.Slice]:
    sharing: dict[tuple[str, Format, str], list[Row]] = {}
    for row, weight in weights.items():
        sharing.setdefault((row.role, row.format, weight.device), []).append(row)
    slices: dict[Row, arena.Slice] = {}
    for (role, format, _), rows in sharing.items():
        with tf.distribute.get_strategy().extended.colocate_vars_with(weights[rows[0]]):
            shapes = [
                tf.TensorShape(format.stored_shape(_shape_of(row, weights[row]))) for row in rows
            ]
            slices.update(zip(rows, arena.allocate(shapes, role, format.dtype), strict=True))
    for row, own in slices.items():
        if row.initial != 0 and row.format is Format.FLOAT32:
            own.assign(initial_value(row, weights[row], own.shape), read_value=False)
    return slices
