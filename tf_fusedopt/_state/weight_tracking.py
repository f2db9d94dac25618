"""Resets state that holds a copy of a weight when something else has replaced that weight.

Such state is, for example, a moving average. Checksums detect the replacement: the weight has
changed, and its state has not. A step or a load of saved state changes both, so neither needs to
report here.

`note` records the checksums, and `follow` later compares them and resets the state. If the old
weights are put back before the next step, the old state is put back too. An `index` is a variable's
index in the optimizer.
"""

from __future__ import annotations

import contextlib
import zlib
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.low_precision import stored_of
from tf_fusedopt._backends.views import View
from tf_fusedopt._state.specs import THE_WEIGHT, StateTensor
from tf_fusedopt._state.state import State
from tf_fusedopt._state.variables import assign_copies, backing, value_of


@dataclass
class _Record:
    """One variable's checksums, from when its weight and its state belonged together."""

    # The weight may have several valid checksums, as the optimizer itself may swap in another
    # value, such as the moving average.
    weight_checksums: set[int]
    state_checksum: int
    # After a reset, `earlier` is the record from before it, and `earlier.state_values` is the old
    # state. Both are kept in case the old weight comes back.
    earlier: _Record | None = None
    state_values: list[tuple[tf.Variable, np.ndarray]] = field(default_factory=list)


class WeightTracker:
    """Tracks one optimizer's weights. It is idle unless the optimizer has state to reset."""

    def __init__(self, is_in_eval_mode: Callable[[], bool]) -> None:
        """`is_in_eval_mode` tells whether the model holds evaluation weights for the moment."""
        self._is_in_eval_mode = is_in_eval_mode
        self._tensors: Mapping[int, Sequence[StateTensor]] = {}  # The state to reset, by index.
        self._indices: dict[int, int] = {}  # By the `id` of the weight.
        self._step: int | None = None  # The step at which the records were taken.
        self._records: dict[tuple[bool, int], _Record] = {}  # By `_is_in_eval_mode()` and index.
        # "Global" tensors belong to no one variable. These are their values from before a reset.
        self._earlier_global_values: list[tuple[tf.Variable, np.ndarray]] = []
        self._assigned_at: int | None = None  # The step at which user code last assigned the state.

    def bind(self, state: State, variables: Sequence[Any]) -> None:
        """Starts tracking the state of a built optimizer."""
        tensors: dict[int | None, list[StateTensor]] = defaultdict(list)
        for tensor in state.tensors.values():
            if tensor.spec.on_new_weight is not None:
                tensors[tensor.spec.index].append(tensor)
        self._state, self._global_tensors = state, tensors.pop(None, [])
        self._tensors = {index: group for index, group in tensors.items() if index is not None}
        self._indices = {id(backing(variables[index])): index for index in self._tensors}
        for tensor in (member for group in self._tensors.values() for member in group):
            for listed in tensor.listed:
                listed.after_assign.append(self._note_assignment)

    @property
    def tracks_any(self) -> bool:
        return bool(self._tensors)

    def indices_of(self, weights: Iterable[Any]) -> list[int]:
        keys = (id(backing(weight)) for weight in weights)
        return [self._indices[key] for key in keys if key in self._indices]

    def note(self, indices: Collection[int] | None = None) -> None:
        """Records checksums before these weights may be replaced. The default is all."""
        if not self._tensors or not tf.executing_eagerly():
            return
        self.follow(indices)
        self._step, mode = self._present_step(), self._is_in_eval_mode()
        for index in self._tensors if indices is None else indices:
            if (mode, index) not in self._records:
                self._records[mode, index] = self._record_of(index)

    def follow(self, indices: Collection[int] | None = None) -> None:
        """Resets the state of those weights that were replaced since `note`."""
        if not self._records or not tf.executing_eagerly():
            return
        if self._step != self._present_step():
            self.forget()
            return
        mode = self._is_in_eval_mode()
        for index in self._tensors if indices is None else indices:
            if record := self._records.get((mode, index)):
                self._records[mode, index] = self._updated_record(index, record)
        records = self._records.values()
        if not any(record.earlier for record in records):
            _assign(self._earlier_global_values)
            self._earlier_global_values = []

    def awaits_earlier_weights(self) -> bool:
        """Whether some weights were swapped out since the last step."""
        is_swapped = any(record.earlier for record in self._records.values())
        return is_swapped and self._step == self._present_step()

    def forget(self) -> None:
        self._records, self._earlier_global_values = {}, []

    @contextlib.contextmanager
    def own_change(self) -> Iterator[None]:
        """Wraps the optimizer's own writes to the weights between two steps."""
        self.follow()
        yield
        if self._records and tf.executing_eagerly():
            mode = self._is_in_eval_mode()
            for index in {index for _, index in self._records}:
                present = self._record_of(index)
                record = self._records.setdefault((mode, index), present)
                record.weight_checksums |= present.weight_checksums
                record.state_checksum = present.state_checksum

    def _updated_record(self, index: int, record: _Record) -> _Record:
        """Resets or restores a variable's state if its weight was replaced. Returns the record."""
        present = self._record_of(index)
        # State that has changed or was assigned stays: a program that copies both the weights and
        # the state may assign the state first.
        if present.state_checksum != record.state_checksum or self._assigned_at == self._step:
            return present
        if present.weight_checksums <= record.weight_checksums:
            return record
        earlier = record.earlier
        if earlier and present.weight_checksums <= earlier.weight_checksums:
            _assign(earlier.state_values)
            earlier.state_values = []
            return earlier
        if earlier is None:
            earlier, record.state_values = record, _values_of(self._tensors[index])
        if not self._earlier_global_values:
            self._earlier_global_values = _values_of(self._global_tensors)
        # Reset the master weight first, as the other tensors read the new weight through it.
        for tensor in sorted(self._tensors[index], key=lambda t: t.spec.role != "master"):
            restart(tensor, self._state)
        for tensor in self._global_tensors:
            restart(tensor, self._state)
        return _Record(present.weight_checksums, self._record_of(index).state_checksum, earlier)

    def _record_of(self, index: int) -> _Record:
        weights = [replica.parameters[index].weight for replica in self._state.replicas]
        return _Record({_checksum(weights)}, _checksum(_stored(self._tensors[index])))

    def _present_step(self) -> int:
        return int(value_of(self._state.replicas[0]["micro_step"]))

    def _note_assignment(self) -> None:
        if tf.executing_eagerly():
            self._assigned_at, self._earlier_global_values = self._present_step(), []


def restart(tensor: StateTensor, state: State) -> None:
    """Resets the tensor to its value for a new weight."""
    spec = tensor.spec
    for position, copy in enumerate(tensor.copies):
        if spec.on_new_weight is not THE_WEIGHT or spec.index is None:
            assign_copies(copy, tf.fill(copy.shape, tf.constant(spec.on_new_weight, copy.dtype)))
            continue
        if position in tensor.not_owned:
            continue
        parameter = state.replicas[position].parameters[spec.index]
        with tf.device(parameter.device):
            weight = View(parameter).read_weight()
            if tensor.shard_ranges:
                weight = tf.reshape(weight, [-1])[slice(*tensor.shard_ranges[position])]
            copy.assign(weight, read_value=False)


def _values_of(tensors: Iterable[StateTensor]) -> list[tuple[tf.Variable, np.ndarray]]:
    return [(variable, variable.numpy()) for variable in _stored(tensors)]


def _stored(tensors: Iterable[StateTensor]) -> list[tf.Variable]:
    return [stored_of(copy) for tensor in tensors for copy in tensor.copies]


def _assign(values: Iterable[tuple[tf.Variable, np.ndarray]]) -> None:
    for variable, value in values:
        assign_copies(variable, value)


def _checksum(variables: Iterable[tf.Variable]) -> int:
    checksum = 0
    for variable in variables:
        checksum = zlib.crc32(np.ravel(variable.numpy()).view(np.uint8).data, checksum)
    return checksum
