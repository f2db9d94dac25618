"""The table of an optimizer's state. Building, saving, broadcasting and `summary()` all read it."""

from __future__ import annotations

import enum
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Final, Literal

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._ops.formats import Format

Span = tuple[int, int]  # Where a piece begins and ends in its flattened variable.
THE_WEIGHT: Final = "the weight"


class Placement(enum.Enum):
    SHARED = "the same everywhere"
    PROCESS = "each process's own"
    REPLICA = "each replica's own"
    DIVERGING = "the same everywhere, until the exchange lets it differ"
    SHARDED = "a piece on each replica"


class Merge(enum.Enum):
    """How a row crosses to another number of replicas. Sharded rows are cut anew."""

    FIRST = enum.auto()
    TOTAL = enum.auto()  # What the replicas' reduction gives is kept.
    MEAN = enum.auto()
    MAX = enum.auto()
    KEEP = enum.auto()  # The present value stays.
    LAYOUT = enum.auto()  # It only describes the saved state, and is never restored.


class Saved(enum.Enum):
    # Exactly stock Keras's state, in its order, which is what makes its files load.
    BY_POSITION = enum.auto()
    # All that we add, so that a later release can add more.
    BY_NAME = enum.auto()
    LISTED = enum.auto()  # By name. It also ends `optimizer.variables`, for those who copy these.
    IN_TREE = enum.auto()  # Likewise, but only while Keras makes or takes a state tree.
    IN_CHECKPOINT = enum.auto()  # Only in a `tf.train.Checkpoint`.
    NEVER = enum.auto()  # It follows from the arguments, and from other rows.


@dataclass(frozen=True, eq=False)
class Row:
    """One kind of state, of one variable or of the whole optimizer."""

    role: str
    index: int | None = None  # Of its variable.
    shape: Any = None  # None: the variable's.
    dtype: tf.DType | None = None  # None: that of the variable's arithmetic.
    initial: Any = 0  # A number or an array.
    placement: Placement = Placement.SHARED
    merge: Merge = Merge.FIRST
    saved: Saved = Saved.BY_NAME
    slot: str | None = None  # Its name in the rule's formula.
    # If it is `DIVERGING`: the role of the flags that tell for which variables it has diverged.
    diverged: str | None = None
    is_held_back: bool = False  # Whether it holds steps that its replica has yet to send.
    # If it holds a weight: where it starts again when that is replaced. See following.py.
    on_new_weight: float | Literal["the weight"] | None = None
    per_variable: bool = False  # Whether its first axis begins with an entry for each variable.
    is_optional: bool = False  # Whether a list or a checkpoint of all ranks may lack it.
    # For a row in which the script has a say: takes a saved value, in the place of an assignment.
    take: Callable[[np.ndarray], None] | None = None
    in_arena: bool = False  # If its variable is small, and the kernels update it.
    format: Format = Format.FLOAT32  # Any other is stored so, and read and written as float32.
    # With `lazy`: the format of blocks that it takes unless the first gradient is sparse.
    dense_format: Format | None = None

    @property
    def per_replica(self) -> bool:
        return self.placement not in (Placement.SHARED, Placement.PROCESS)

    @property
    def is_named(self) -> bool:
        return self.saved in (Saved.BY_NAME, Saved.LISTED, Saved.IN_TREE)

    def name_on(self, position: int) -> str | None:
        """What a local replica's copy is saved as. None for one that is saved by position."""
        if position == 0 and self.saved is Saved.BY_POSITION:
            return None
        name = self.role if self.index is None else f"{self.role}_{self.index}"
        return f"{name}_replica_{position}" if self.per_replica else name


@dataclass(frozen=True, eq=False)
class Entry:
    """A row, and the variables that hold it."""

    row: Row
    variable: tf.Variable  # Mirrored, unless the row is per replica. Then it is the first's.
    copies: Sequence[tf.Variable]  # One for each local replica.
    spans: Sequence[Span] | None = None  # Likewise, if it is sharded.
    positional: keras.Variable | None = None
    listed: Sequence[keras.Variable] = ()  # What it adds to the end of `optimizer.variables`.

    def named(self) -> dict[str, tf.Variable]:
        held = self.copies if self.row.per_replica else [self.variable]
        return {name: each for p, each in enumerate(held) if (name := self.row.name_on(p))}
