"""Which rows of state an optimizer has. docs/saving.md lists them."""

from __future__ import annotations

import math
import numbers
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import tensorflow as tf

from tf_fusedopt._ops.formats import Format
from tf_fusedopt._state import precision
from tf_fusedopt._state.shards import Sharding
from tf_fusedopt._state.table import THE_WEIGHT, Merge, Placement, Row, Saved
from tf_fusedopt._state.variables import is_overwritten

ACCUMULATOR = "gradient_accumulator"
# See `_step/counts.py`.
COUNTS = Row(
    "window_counts",
    *(None, (2,), tf.float64, 0, Placement.REPLICA, Merge.MEAN, Saved.LISTED),
    is_optional=True,
)
SPANS = Row("spans", dtype=tf.int64, placement=Placement.REPLICA, merge=Merge.LAYOUT)
# The sum of all squared norms so far. See `_ops/nonfinite.py`.
SQUARE_SUMS = Row(
    "square_sums", None, (), tf.float64, placement=Placement.REPLICA, saved=Saved.NEVER
)
# They exist before the build.
STATISTICS = (
    Row("skipped_steps", None, (), tf.int64),
    Row("grad_norm", None, (), tf.float32, math.nan, saved=Saved.IN_CHECKPOINT),
    Row("bytes_sent", None, (), tf.int64, saved=Saved.IN_CHECKPOINT),
)


@dataclass(frozen=True)
class Slot:
    """State that a rule keeps for each element of a variable.

    Args:
        signed: False promises that it is never negative, which gives 8 bits a wider range.
        initial: Where it starts: a number, or the name of the hyperparameter that gives it.
        narrow: Whether it follows `state_dtype`. One that sums steps, as a weight does, should not.
        holds_rate: Whether it is a sum of steps with the rate in them, which Horovod's
            `momentum_correction` then scales along with the rate.
        holds_weight: Whether it is a point among the weights, such as a slow copy. It then starts
            at the weight, starts again when that is replaced, and moves with it in an exchange.
    """

    __module__ = "tf_fusedopt"
    signed: bool = True
    initial: float | str = 0.0
    narrow: bool = True
    holds_rate: bool = False
    holds_weight: bool = False

    def __post_init__(self) -> None:
        is_number = isinstance(self.initial, numbers.Real) and math.isfinite(self.initial)
        if not (is_number or isinstance(self.initial, str)):
            raise ValueError(f"A slot starts at a finite number, and not at {self.initial!r}.")
        if is_number and not self.signed and float(self.initial) < 0:
            raise ValueError(f"A slot with `signed=False` cannot start at {self.initial}.")

    def for_variable(self, variable: Any) -> SlotForm:
        return SlotForm(None, self.narrow)


class SlotForm(NamedTuple):
    """A slot of one variable, for rules that treat their variables differently."""

    shape: Any = None  # None: the variable's.
    narrow: bool = True
    exists: bool = True
    has_placeholder: bool = False  # Whether Keras saves an unused scalar where it does not exist.


@dataclass(frozen=True)
class Layout:
    """What decides which state exists."""

    rule: str
    slot_runs: Sequence[Mapping[str, Slot]]  # As in Keras, those of one run are interleaved.
    use_ema: bool
    window: int
    lazy: bool
    state_dtype: str = "float32"  # Of the variables for which no group gives another.
    master_weights: str = "float32"
    accumulator_dtype: str = "float32"
    exchange: str = ""
    own_state: bool = False  # Whether that lets slots or residuals differ between replicas.
    own_weights: bool = False  # Whether it lets the weights differ too.
    slot_prefix: str = ""  # Keeps the roles of a user's slots apart from ours.
    sharding: Sharding | None = None  # Of the slots and the masters.

    @property
    def holds_weights(self) -> bool:
        slots = (slot for run in self.slot_runs for slot in run.values())
        return self.use_ema or self.own_weights or any(slot.holds_weight for slot in slots)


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
        for index in trained:
            yield Row(
                "average", index, saved=Saved.BY_POSITION, in_arena=True, on_new_weight=THE_WEIGHT
            )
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
                # Unlike a whole master, a remainder cannot tell that it is stale.
                on_new_weight=0 if format is Format.REMAINDER else None,
            )

    # Read only in the middle of a window. True is right for state that Keras saved there.
    yield flags(
        "active", len(variables), initial=True, placement=Placement.PROCESS, merge=Merge.MAX
    )


def flags(role: str, variables: int, **options: Any) -> Row:
    return Row(role, None, (variables,), tf.bool, per_variable=True, **options)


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
    placement = Placement.SHARDED if layout.sharding else Placement.SHARED
    for run in layout.slot_runs:
        for index, variable in enumerate(variables):
            for name, slot in run.items():
                form = slot.for_variable(variable)
                if form.has_placeholder:
                    yield Row(f"no_{name}_{index}", None, (), tf.int32, saved=Saved.BY_POSITION)
                elif form.exists and not is_overwritten(variable):
                    state_dtype = state_dtypes[index] if form.narrow else "float32"
                    row = Row(
                        *(
                            layout.slot_prefix + name,
                            index,
                            form.shape,
                            None,
                            slot.initial,
                            placement,
                        ),
                        saved=Saved.BY_POSITION,
                        slot=name,
                        on_new_weight=THE_WEIGHT if slot.holds_weight else None,
                        in_arena=True,
                    )
                    format = precision.slot_format(state_dtype, slot.signed, variable)
                    yield _with_format(row, format, layout.lazy, variable)


def _with_format(row: Row, format: Format, lazy: bool, variable: Any) -> Row:
    if not (lazy and format.has_blocks):
        return replace(row, format=format)
    # Until the first gradient tells, Keras's name for a table is the best guess.
    first = Format.BFLOAT16 if variable.name == "embeddings" else format
    return replace(row, format=first, dense_format=format)
