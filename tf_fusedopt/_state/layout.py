"""Which rows of state an optimizer has. docs/saving.md lists them."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from tf_fusedopt._ops.formats import Format
from tf_fusedopt._state import precision
from tf_fusedopt._state.shards import Sharding
from tf_fusedopt._state.table import Merge, Placement, Row, Saved
from tf_fusedopt._state.variables import is_overwritten

ACCUMULATOR = "gradient_accumulator"
# See `_step/counts.py`.
COUNTS = Row(
    "window_counts",
    *(None, (2,), tf.float64, 0, Placement.REPLICA, Merge.MEAN, Saved.LISTED),
    is_optional=True,
)
SPANS = Row("spans", dtype=tf.int64, placement=Placement.REPLICA, merge=Merge.LAYOUT)
# They exist before the build.
STATISTICS = (
    Row("skipped_steps", None, (), tf.int64),
    Row("grad_norm", None, (), tf.float32, math.nan, saved=Saved.IN_CHECKPOINT),
    Row("bytes_sent", None, (), tf.int64, saved=Saved.IN_CHECKPOINT),
)


@dataclass(frozen=True)
class Slot:
    name: str
    initial: Any = 0  # As `Row.initial`.
    # Gives a variable's slot another shape than its own, or None for no slot.
    shape: Callable[[Any], Any] | None = field(default=None, compare=False)
    # Whether Keras saves an unused scalar in the place of a variable's slot.
    placeholder: Callable[[Any], bool] | None = field(default=None, compare=False)
    # Whether a variable's slot follows `state_dtype`.
    narrows: Callable[[Any], bool] = field(default=lambda variable: True, compare=False)


def exact_slot(name: str, initial: Any = 0) -> Slot:
    """One that sums steps as a weight does, and so stays float32."""
    return Slot(name, initial, narrows=lambda variable: False)


@dataclass(frozen=True)
class Layout:
    """What decides which state exists."""

    rule: str
    slot_runs: tuple[tuple[Slot, ...], ...]  # As in Keras, the slots of one run are interleaved.
    use_ema: bool
    window: int
    lazy: bool
    state_dtype: str = "float32"  # Of the variables for which no group gives another.
    master_weights: str = "float32"
    accumulator_dtype: str = "float32"
    own_slots: bool = False  # Whether they may differ between replicas.
    sharding: Sharding | None = None  # Of the slots and the masters.


def accumulator_row(index: int, variable: Any) -> Row:
    merge = Merge.MAX if is_overwritten(variable) else Merge.TOTAL
    return Row(
        ACCUMULATOR, index, placement=Placement.REPLICA, merge=merge, saved=Saved.BY_POSITION
    )


def rows_of(
    layout: Layout, variables: Sequence[Any], sends: bool, state_dtypes: Sequence[str]
) -> Iterator[Row]:
    """The positional ones come in Keras's order. `sends` is whether there is an exchange."""
    trained = {i: each for i, each in enumerate(variables) if not is_overwritten(each)}
    if layout.use_ema:
        yield from (Row("average", i, saved=Saved.BY_POSITION, in_arena=True) for i in trained)
    if layout.window > 1:
        yield from _window_rows(layout, variables, sends)
    yield from _slot_rows(layout, variables, state_dtypes)
    placement = Placement.SHARDED if layout.sharding else Placement.SHARED
    for index, variable in trained.items():
        if (format := precision.master_format(layout.master_weights, variable)) is not None:
            # Zeros will do: a master follows its variable wherever the two disagree.
            yield Row(
                "master",
                index,
                placement=placement,
                saved=Saved.LISTED,
                in_arena=True,
                format=format,
            )

    flags = functools.partial(Row, shape=(len(variables),), dtype=tf.bool, per_variable=True)
    # Read only in the middle of a window. True is right for state that Keras saved there.
    yield flags("active", initial=True, placement=Placement.PROCESS, merge=Merge.MAX)
    if layout.own_slots:
        yield flags("compressed")


def _window_rows(layout: Layout, variables: Sequence[Any], sends: bool) -> Iterator[Row]:
    # An arena is no place for the plain ops that write rows, or that empty it for sending.
    in_arena = not (layout.lazy or sends)
    for index, variable in enumerate(variables):
        format = precision.accumulator_format(layout.accumulator_dtype, variable)
        yield replace(accumulator_row(index, variable), in_arena=in_arena, format=format)
        if layout.lazy and len(variable.shape) > 0 and not is_overwritten(variable):
            held = Placement.REPLICA, Merge.MAX, Saved.LISTED
            yield Row("marks", index, variable.shape[:1], tf.bool, False, *held)


def _slot_rows(
    layout: Layout, variables: Sequence[Any], state_dtypes: Sequence[str]
) -> Iterator[Row]:
    row = functools.partial(Row, saved=Saved.BY_POSITION, is_slot=True)
    if layout.own_slots:
        row = functools.partial(row, placement=Placement.DIVERGING, merge=Merge.MEAN)
    elif layout.sharding:
        row = functools.partial(row, placement=Placement.SHARDED)
    for run in layout.slot_runs:
        for index, variable in enumerate(variables):
            for slot in run:
                shape = None if slot.shape is None else slot.shape(variable)
                if slot.placeholder and slot.placeholder(variable):
                    yield Row(
                        f"no_{slot.name}_{index}", None, (), tf.int32, saved=Saved.BY_POSITION
                    )
                elif not is_overwritten(variable) and (slot.shape is None or shape is not None):
                    state_dtype = state_dtypes[index] if slot.narrows(variable) else "float32"
                    format = precision.slot_format(state_dtype, slot.name, variable)
                    own = row(slot.name, index, shape, initial=slot.initial, in_arena=True)
                    yield _with_format(own, format, layout.lazy, variable)


def _with_format(row: Row, format: Format, lazy: bool, variable: Any) -> Row:
    if not (lazy and format.has_blocks):
        return replace(row, format=format)
    # Until the first gradient tells, Keras's name for a table is the best guess.
    first = Format.BFLOAT16 if variable.name == "embeddings" else format
    return replace(row, format=first, dense_format=format)
