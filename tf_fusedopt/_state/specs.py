"""Describes each tensor of an optimizer's state. The build, files and broadcasts all read this.

A tensor's "role" is the kind of state that it holds, such as `momentum`. A "rule" is the
optimizer's formula. An "exchange" is the way in which replicas share gradients or weights. A "state
tree" is the nested dict of Keras's `get_state_tree`.
"""

from __future__ import annotations

import enum
from collections.abc import Callable, Collection, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import Any, Final, Literal

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.formats import Format
from tf_fusedopt._state.keras_variables import ListedVariable
from tf_fusedopt._state.variables import backing, copies_of

ShardRange = tuple[int, int]  # Where a shard begins and ends in its flattened variable.
THE_WEIGHT: Final = "the weight"  # As `on_new_weight`, it resets a tensor to the new weight.


class Placement(enum.Enum):
    """Which replicas hold the same value of a tensor."""

    REPLICATED = "the same everywhere"
    PROCESS = "each process's own"
    REPLICA = "each replica's own"
    DIVERGING = "the same everywhere, until the exchange lets it differ"
    SHARDED = "a shard on each replica"
    OWNED = "whole on the replica that owns its variable, and empty on the others"


class Merge(enum.Enum):
    """How saved values are combined if the number of replicas has changed. Shards are recut."""

    FIRST = enum.auto()  # Every replica takes the first saved replica's value.
    TOTAL = enum.auto()  # The result of reducing over the replicas is preserved.
    MEAN = enum.auto()
    MAX = enum.auto()
    KEEP = enum.auto()  # The saved values are ignored, and the present one stays.
    LAYOUT = enum.auto()  # The tensor only describes the saved state, and is never loaded.


class Saved(enum.Enum):
    """Where a tensor is exposed or saved. All but the last two kinds are in every saved file."""

    # Keras's built-in optimizer has this tensor too. Files number such tensors in Keras's order.
    AS_IN_KERAS = enum.auto()
    IN_LISTS = enum.auto()  # It is in state trees, and after Keras's in `optimizer.variables`.
    IN_TREES = enum.auto()  # It is in state trees, but not in `optimizer.variables`.
    IN_FILES = enum.auto()  # It is only in files.
    IN_TF_CHECKPOINTS = enum.auto()  # It is only in TensorFlow's checkpoints.
    NEVER = enum.auto()  # It follows from the arguments, and from other tensors.


@dataclass(frozen=True, eq=False)
class StateSpec:
    """One tensor of state, of one variable or of the whole optimizer.

    Attributes:
        role: The kind of state, such as `momentum`. Saved keys contain it, so it must not change.
        index: The index of its variable, or None for state of the whole optimizer.
        shape: Its shape, or None for its variable's shape.
        dtype: Its dtype, or None for the dtype in which the variable's update is computed.
        initial: Its initial value, a number or an array.
        slot: Its name in the rule's formula, if it is the rule's own state, such as momentum.
        holds_rate: Whether it sums steps that have the learning rate in them.
        is_never_cut: Whether sharding keeps it whole, as its rule needs the whole variable.
        keras_name: Its role in Keras's built-in optimizer, if that differs.
        is_error_feedback: Whether it holds what compression has left unsent on its replica.
        on_new_weight: The value it is reset to when other code replaces the weight, as
            `set_weights` does. With None it is not reset. See weight_tracking.py.
        has_row_per_variable: Whether its first axis begins with a row for each variable.
        is_optional: Whether saved state may lack it, as it was added in a later version, or
            exists only with some training code.
        load: A function that takes the saved value in place of an assignment, for a tensor that
            the user's code also sets.
        if_different: For a tensor with a row per variable that a load must find equal: what a
            difference means, with `{}` for the variable's name.
        in_flat_buffer: Whether it may share one buffer with other tensors, if its variable is
            small and a native kernel updates it.
        format: How it is stored. A low-precision format is still read and written as float32.
        dense_format: With `lazy=True`, the format that it takes if the first gradient is dense.
    """

    role: str
    index: int | None = None
    _: KW_ONLY
    shape: Any = None
    dtype: tf.DType | None = None
    initial: Any = 0
    placement: Placement = Placement.REPLICATED
    merge: Merge = Merge.FIRST
    saved: Saved = Saved.IN_FILES
    slot: str | None = None
    holds_rate: bool = False
    is_never_cut: bool = False
    keras_name: str | None = None
    is_error_feedback: bool = False
    on_new_weight: float | Literal["the weight"] | None = None
    has_row_per_variable: bool = False
    is_optional: bool = False
    load: Callable[[np.ndarray], None] | None = None
    if_different: str | None = None
    in_flat_buffer: bool = False
    format: Format = Format.FLOAT32
    dense_format: Format | None = None

    @property
    def name(self) -> str:
        return name_of(self.role, self.index)

    @property
    def per_replica(self) -> bool:
        return self.placement not in (Placement.REPLICATED, Placement.PROCESS)

    @property
    def is_sharded(self) -> bool:
        return self.placement in (Placement.SHARDED, Placement.OWNED)

    @property
    def can_be_sharded(self) -> bool:
        return self.slot is not None or self.role == "master"

    def key_on(self, replica: int) -> str:
        """The key of a local replica's copy in a state dict."""
        if not self.per_replica or (replica == 0 and self.saved is Saved.AS_IN_KERAS):
            return self.name
        return replica_key(self.name, replica)


def name_of(role: str, index: int | None) -> str:
    return role if index is None else f"{role}_{index}"


def replica_key(name: str, replica: int) -> str:
    return f"{name}_replica_{replica}"


@dataclass(frozen=True, eq=False)
class StateTensor:
    """A spec, and the variables that hold it."""

    spec: StateSpec
    variable: tf.Variable  # The mirrored variable, or the first copy of per-replica state.
    copies: Sequence[tf.Variable]  # One for each local replica.
    shard_ranges: Sequence[ShardRange] | None = None  # One for each copy, with `Placement.SHARDED`.
    # The positions of the copies that are empty, as another replica owns the variable.
    not_owned: Collection[int] = ()
    listed: Sequence[ListedVariable] = ()  # Keras variables that wrap those of `by_key()`.

    @classmethod
    def around(cls, variable: Any, spec: StateSpec) -> StateTensor:
        """Wraps a variable that was created elsewhere."""
        return cls(spec, backing(variable), copies_of(variable))

    def by_key(self) -> dict[str, tf.Variable]:
        """The variables that hold this tensor, by their keys in a state dict."""
        variables = self.copies if self.spec.per_replica else [self.variable]
        return {self.spec.key_on(replica): variable for replica, variable in enumerate(variables)}
