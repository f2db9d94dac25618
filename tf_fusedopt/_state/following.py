"""Starts state that holds a weight again when something else has replaced that weight.

The rule is one comparison of checksums: the weight has changed, and its state has not. A step or a
load of saved state changes both, so neither needs to report here.
"""

from __future__ import annotations

import contextlib
import weakref
import zlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._ops.narrow import stored_of
from tf_fusedopt._ops.views import View
from tf_fusedopt._state.state import State
from tf_fusedopt._state.table import THE_WEIGHT, Entry
from tf_fusedopt._state.variables import assign_copies, backing, value_of

# Those that have any such state.
followers: weakref.WeakSet[Follower] = weakref.WeakSet()


@dataclass
class _Record:
    """One variable's checksums, from when its weight and its state belonged together."""

    weights: set[int]  # The optimizer may have put others there itself, such as the average.
    state: int
    # Once the state has started again: what it was, in case that weight comes back.
    earlier: _Record | None = None
    values: list[tuple[tf.Variable, np.ndarray]] = field(default_factory=list)


class Follower:
    """An optimizer's. It does nothing until the optimizer is built with such state."""

    def __init__(self) -> None:
        self.is_in_fit = False
        self._entries: Mapping[int, Sequence[Entry]] = {}
        self._step: int | None = None  # The records are of this one.
        self._records: dict[tuple[bool, int], _Record] = {}  # By `_is_averaged()` and index.
        self._shared_values: list[tuple[tf.Variable, np.ndarray]] = []
        self._assigned_at: int | None = None

    def bind(self, state: State, variables: Sequence[Any]) -> None:
        entries: dict[int | None, list[Entry]] = defaultdict(list)
        for entry in state.entries:
            if entry.row.on_new_weight is not None:
                entries[entry.row.index].append(entry)
        self._state, self._shared = state, entries.pop(None, [])
        self._entries = {index: own for index, own in entries.items() if index is not None}
        self._indices = {id(backing(variables[index])): index for index in self._entries}
        for entry in (each for own in self._entries.values() for each in own):
            for listed in (entry.positional, *entry.listed):
                if listed is not None:
                    listed.after_assign = self._note_assignment
        if self._entries:
            followers.add(self)

    def indices_of(self, weights: Iterable[Any]) -> list[int]:
        keys = (id(backing(each)) for each in weights)
        return [self._indices[key] for key in keys if key in self._indices]

    def note(self, indices: Collection[int] | None = None) -> None:
        """Before these weights may be replaced. The default is all."""
        if not self._entries or not tf.executing_eagerly():
            return
        self.follow(indices)
        self._step, is_averaged = self._present_step(), self._is_averaged()
        for index in self._entries if indices is None else indices:
            if (is_averaged, index) not in self._records:
                self._records[is_averaged, index] = self._record_of(index)

    def follow(self, indices: Collection[int] | None = None) -> None:
        """After they may have been."""
        if not self._records or not tf.executing_eagerly():
            return
        if self._step != self._present_step():
            self.forget()
            return
        is_averaged = self._is_averaged()
        for index in self._entries if indices is None else indices:
            if record := self._records.get((is_averaged, index)):
                self._records[is_averaged, index] = self._followed(index, record)
        records = self._records.values()
        if not any(each.earlier for each in records):
            _assign(self._shared_values)
            self._shared_values = []

    def awaits_earlier_weights(self) -> bool:
        """Whether some were swapped out since the last step."""
        is_swapped = any(each.earlier for each in self._records.values())
        return is_swapped and self._step == self._present_step()

    def forget(self) -> None:
        self._records, self._shared_values = {}, []

    @contextlib.contextmanager
    def own_change(self) -> Iterator[None]:
        """Around the optimizer's own writes to the weights between two steps."""
        self.follow()
        yield
        if self._records and tf.executing_eagerly():
            is_averaged = self._is_averaged()
            for index in {index for _, index in self._records}:
                present = self._record_of(index)
                record = self._records.setdefault((is_averaged, index), present)
                record.weights |= present.weights
                record.state = present.state

    def _followed(self, index: int, record: _Record) -> _Record:
        present = self._record_of(index)
        # A program that copies both may assign the state first.
        if present.state != record.state or self._assigned_at == self._step:
            return present
        if present.weights <= record.weights:
            return record
        earlier = record.earlier
        if earlier and present.weights <= earlier.weights:
            _assign(earlier.values)
            earlier.values = []
            return earlier
        if earlier is None:
            earlier, record.values = record, _values_of(self._entries[index])
        if not self._shared_values:
            self._shared_values = _values_of(self._shared)
        # A master's remainder is a part of the weight that the others take.
        for entry in sorted(self._entries[index], key=lambda each: each.row.role != "master"):
            restart(entry, self._state)
        for entry in self._shared:
            restart(entry, self._state)
        return _Record(present.weights, self._record_of(index).state, earlier)

    def _record_of(self, index: int) -> _Record:
        weights = [replica.buffers[index].weight for replica in self._state.replicas]
        return _Record({_checksum(weights)}, _checksum(_stored(self._entries[index])))

    def _present_step(self) -> int:
        return int(value_of(self._state.replicas[0]["micro_step"]))

    def _is_averaged(self) -> bool:
        """Whether the weights hold a schedule-free rule's average, and not what trains."""
        flag = self._state.replicas[0].by_role.get("averaged")
        return flag is not None and bool(value_of(flag))

    def _note_assignment(self) -> None:
        if tf.executing_eagerly():
            self._assigned_at, self._shared_values = self._present_step(), []


def restart(entry: Entry, state: State) -> None:
    """Gives it the value that it has with a new weight."""
    row = entry.row
    for position, copy in enumerate(entry.copies):
        if row.on_new_weight is not THE_WEIGHT or row.index is None:
            assign_copies(copy, tf.fill(copy.shape, tf.constant(row.on_new_weight, copy.dtype)))
            continue
        buffers = state.replicas[position].buffers[row.index]
        with tf.device(buffers.device):
            weight = View(buffers).read_weight()
            if entry.spans:
                weight = tf.reshape(weight, [-1])[slice(*entry.spans[position])]
            copy.assign(weight, read_value=False)


def _values_of(entries: Iterable[Entry]) -> list[tuple[tf.Variable, np.ndarray]]:
    return [(each, each.numpy()) for each in _stored(entries)]


def _stored(entries: Iterable[Entry]) -> list[tf.Variable]:
    return [stored_of(copy) for entry in entries for copy in entry.copies]


def _assign(values: Iterable[tuple[tf.Variable, np.ndarray]]) -> None:
    for variable, value in values:
        assign_copies(variable, value)


def _checksum(variables: Iterable[tf.Variable]) -> int:
    checksum = 0
    for variable in variables:
        checksum = zlib.crc32(np.ravel(variable.numpy()).view(np.uint8).data, checksum)
    return checksum
