"""An optimizer's state as a whole, and each replica's view of it."""

from __future__ import annotations

import functools
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._ops.interface import Buffers
from tf_fusedopt._ops.narrow import format_of
from tf_fusedopt._state import listing, shards
from tf_fusedopt._state.allocator import allocate
from tf_fusedopt._state.layout import ACCUMULATOR, SPANS, Layout
from tf_fusedopt._state.table import Entry, Row, Saved, Span
from tf_fusedopt._state.variables import (
    assign_copies,
    backing,
    copies_of,
    is_overwritten,
    path_of,
    value_of,
)

_FIELDS = ("master", "average", "accumulator", "marks")


@dataclass(frozen=True, eq=False)
class ReplicaState:
    position: int  # Among this process's replicas.
    device: str
    by_role: Mapping[str, tf.Variable]  # The rows that belong to no one variable.
    buffers: tuple[Buffers, ...]
    pieces: tuple[Buffers, ...]  # With `sharding`, one for each variable. Most are empty.

    def __getitem__(self, role: str) -> tf.Variable:
        return self.by_role[role]


@dataclass(frozen=True, eq=False)
class State:
    layout: Layout
    entries: Sequence[Entry]
    replicas: Sequence[ReplicaState] = ()
    buckets: Sequence[shards.Bucket] = ()
    # By index: the exact weights that a schedule-free rule has averaged only for a moment.
    training_weights: dict[int, np.ndarray] = field(default_factory=dict)

    def __getitem__(self, role: str) -> tf.Variable:
        return self._of_the_optimizer[role]

    @functools.cached_property
    def _of_the_optimizer(self) -> dict[str, tf.Variable]:
        return {each.row.role: each.variable for each in self.entries if each.row.index is None}

    @property
    def named(self) -> dict[str, tf.Variable]:
        """What a weights file holds beside the positional state."""
        named = self.by_name(Saved.BY_POSITION, Saved.BY_NAME, Saved.LISTED, Saved.IN_TREE)
        for replica in self.replicas[1:] if self.layout.own_weights else ():
            # The model saves only the first replica's.
            for index, buffers in enumerate(replica.buffers):
                named[own_weight_key(index, replica.position)] = buffers.weight
        return named

    def by_name(self, *kinds: Saved) -> dict[str, tf.Variable]:
        chosen = (each.named() for each in self.entries if each.row.saved in kinds)
        return {name: variable for named in chosen for name, variable in named.items()}

    def take_own_values(self) -> None:
        """After its variables were overwritten one by one, as by a broadcast."""
        self.training_weights.clear()
        for entry in self.entries:
            if entry.row.take and entry.listed:
                entry.row.take(value_of(entry.variable))

    def in_blocks(self) -> set[int]:
        """The variables with 8-bit slots, whose rows cannot be updated one by one."""
        slots = (own.slots.values() for own in self.replicas[0].buffers)
        return {i for i, own in enumerate(slots) if any(format_of(s).has_blocks for s in own)}

    def positional(self, role: str) -> list[keras.Variable | None]:
        """One for each variable, as a stock optimizer lists them."""
        found = {each.row.index: each.positional for each in self.entries if each.row.role == role}
        return [found.get(index) for index in range(len(self.replicas[0].buffers))]


def own_weight_key(index: int, position: int) -> str:
    return f"weight_{index}_replica_{position}"


def build_state(
    optimizer: str,
    layout: Layout,
    existing: Sequence[Entry],
    rows: Sequence[Row],
    variables: Sequence[Any],
    native: Collection[int],
    micro_step: keras.Variable,
) -> State:
    """Changes nothing that exists. Call it in `tf.init_scope()`, and in the strategy's scope."""
    counters, entries = copies_of(micro_step), list(existing)
    buckets: Sequence[shards.Bucket] = ()
    tables: list[list[Span]] = []
    if sharding := layout.sharding:
        weights = {i: backing(each) for i, each in enumerate(variables) if not is_overwritten(each)}
        buckets = shards.lay_out(weights, sharding)
        owned = map(sharding.shard_of, range(len(counters)))
        tables = [shards.spans_in(buckets, shard, len(variables)) for shard in owned]
        entries += allocate([replace(SPANS, shape=(len(variables), 2))])
        for copy, table in zip(entries[-1].copies, tables, strict=True):
            assign_copies(copy, tf.reshape(tf.constant(table, tf.int64), copy.shape))
    entries += allocate(rows, optimizer, variables, native, list(zip(*tables, strict=True)))
    _link(entries, counters[0])
    replicas = [
        _replica(
            layout, position, counter, entries, variables, tables[position] if tables else None
        )
        for position, counter in enumerate(counters)
    ]
    return State(layout, entries, replicas, buckets)


def _link(entries: Sequence[Entry], micro_step: tf.Variable) -> None:
    found = {(each.row.role, each.row.index): each for each in entries}
    for (role, index), entry in found.items():
        if role == ACCUMULATOR:
            listing.link_accumulator(entry, found.get(("marks", index)), found["active", None])
        listing.link_slot(entry)
        listing.link_initial_value(entry, micro_step)


def _replica(
    layout: Layout,
    position: int,
    micro_step: tf.Variable,
    entries: Sequence[Entry],
    variables: Sequence[Any],
    spans: Sequence[Span] | None,
) -> ReplicaState:
    by_role = {"micro_step": micro_step}
    whole: list[dict[str, Any]] = [{"slots": {}, "of_exchange": {}} for _ in variables]
    cut: list[dict[str, Any]] = [{"slots": {}, "span": span} for span in spans or ()]
    for entry in entries:
        row, own = entry.row, entry.copies[position]
        if row.index is None:
            by_role[row.role] = own
            continue
        fields = (whole if entry.spans is None else cut)[row.index]
        name = "accumulator" if row.role == ACCUMULATOR else row.slot or row.role
        if row.slot or name not in _FIELDS:
            fields = fields["slots" if row.slot else "of_exchange"]
        fields[name] = own

    def buffers(variable: Any, fields: dict[str, Any]) -> Buffers:
        weight = copies_of(variable)[position]
        rounds = layout.master_weights == "none" and weight.dtype.size == 2
        return Buffers(path_of(variable), weight.device, weight, rounds_weight=rounds, **fields)

    held = (tuple(map(buffers, variables, each)) for each in (whole, cut))
    return ReplicaState(position, micro_step.device, by_role, *held)
