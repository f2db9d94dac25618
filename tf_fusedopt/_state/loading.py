"""Fits saved state to a built optimizer. The script decides its structure, and each slot follows
its own variable. All is checked before anything changes.
"""

from __future__ import annotations

import functools
import math
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from tf_fusedopt._state import merging
from tf_fusedopt._state.allocator import initial_value
from tf_fusedopt._state.layout import SPANS
from tf_fusedopt._state.merging import Recipient, SavedCopy
from tf_fusedopt._state.saved import HEAD, TRAINING_WEIGHT, Held, SavedState
from tf_fusedopt._state.table import Entry, Merge, Row, Saved
from tf_fusedopt._state.variables import assign_copies, backing, copies_of, path_of

ALL_RANKS = (
    "`hvd.callbacks.Checkpoint` saves all ranks, and `tf_fusedopt.MultiWorkerBackup` all workers"
)


class MismatchError(Exception):
    """The saved state cannot be this optimizer's."""


def start_afresh(held: Held) -> None:
    """The rate, and all else that was assigned, stays."""
    assign_copies(held.positional[0], 0)
    held.state.training_weights.clear()
    for entry in held.state.entries:
        if _is_saved(entry.row):
            _reset(entry, held)


def _reset(entry: Entry, held: Held) -> None:
    row = entry.row
    for position, copy in enumerate(() if row.take else entry.copies):
        weight = None if row.index is None else copies_of(held.trained[row.index])[position]
        assign_copies(copy, initial_value(row, weight, copy.shape))


def head_of(saved: SavedState, held: Held) -> Iterator[tuple[Any, np.ndarray]]:
    """Each of `held.head` that was saved, with its value."""
    roles = [role for role, _ in (saved.header and saved.header.positional) or ()] or HEAD
    for position, (variable, role) in enumerate(zip(held.head, roles, strict=False)):
        array = saved.arrays.get(str(position))
        if array and array.shape == () and role == HEAD[position]:
            yield variable, array.read()


class Loading:
    """Raises `MismatchError` unless every variable of the optimizer has its own saved state."""

    def __init__(self, saved: SavedState, held: Held, name: str) -> None:
        self._saved, self._held, self._name = saved, held, name
        self._actions: list[Callable[[], None]] = []
        self.indices: Sequence[int] = ()  # For each variable, its index when it was saved.
        if saved.header and not saved.header.built:
            self._actions.append(functools.partial(start_afresh, held))
            for variable, value in head_of(saved, held):
                self._actions.append(functools.partial(assign_copies, variable, value))
            return
        positional = list(held.positional_entries())
        self._count, self.indices = _matched(saved, held.trained)
        self._numbered = self._numbered_keys(positional)
        named = [e for e in held.state.entries if e.positional is None and _is_saved(e.row)]
        # A traced step may refuse a hyperparameter, so those come first.
        for entry in sorted([*positional, *named], key=lambda each: each.row.take is None):
            self._actions += self._restoring(entry)
        for index, key in self._training_weights():
            if saved.arrays[key].shape != tuple(backing(held.trained[index]).shape):
                raise MismatchError(f"its weight for {self._describe(index)} has another shape")
        self._actions += [self._settle_window, self._keep_training_weights]

    def run(self) -> None:
        for action in self._actions:
            action()

    def _numbered_keys(self, entries: Sequence[Entry]) -> dict[tuple[Any, ...], str]:
        if (roles := self._saved.header.positional if self._saved.header else None) is None:
            count = sum(key.isdigit() for key in self._saved.arrays)
            if count != len(entries):
                raise MismatchError(f"it has {count} variables, and not {len(entries)}")
            if list(self.indices) != list(range(self._count)):
                raise MismatchError("it was saved with the variables in another order")
            roles = [(each.row.role, each.row.index) for each in entries]
        return {tuple(role): str(position) for position, role in enumerate(roles)}

    def _restoring(self, entry: Entry) -> Iterator[Callable[[], None]]:
        row = entry.row
        if not (copies := list(self._copies_of(entry))):
            if row.index is not None and entry.positional is not None:
                raise MismatchError(f"it lacks the {row.role} of {self._describe(row.index)}")
            if row.role not in HEAD:
                yield functools.partial(_reset, entry, self._held)
            return
        count = len(entry.copies) if row.per_replica else 1
        for position in range(count):
            weight = None
            if row.index is not None:
                weight = copies_of(self._held.trained[row.index])[position]
                span = entry.spans[position] if entry.spans else None
                if copies[0].span and not merging.covers(copies, span or (0, _size_of(weight))):
                    raise MismatchError(f"it lacks the shards of other processes. {ALL_RANKS}")
            to = Recipient(position, position, count, sums=True)
            yield functools.partial(merging.restore, entry, copies, to, weight)

    def _copies_of(self, entry: Entry) -> Iterator[SavedCopy]:
        row, header, arrays = entry.row, self._saved.header, self._saved.arrays
        index = None if row.index is None else self.indices[row.index]
        name = row.role if index is None else f"{row.role}_{index}"
        is_piece = header and header.sharding and (row.slot or row.role == "master")
        for position in range(header.local_replicas if header else 1):
            keys = [f"{name}_replica_{position}"]
            if position == 0:
                keys.append(name if row.take else self._numbered.get((row.role, index), name))
            if (key := next((each for each in keys if each in arrays), None)) is None:
                continue
            span = tuple(self._spans[position][index]) if is_piece else None
            self._check_shape(entry, key, span)
            read = arrays[key].read
            read = functools.partial(self._reordered, read) if row.per_variable else read
            yield SavedCopy(read, self._saved.format_of(key), span)

    @functools.cached_property
    def _spans(self) -> list[np.ndarray]:
        assert self._saved.header
        keys = map(SPANS.name_on, range(self._saved.header.local_replicas))
        tables = [self._saved.arrays[key or ""].read() for key in keys]
        if len(tables[0]) != self._count:
            raise MismatchError("its shards are of other variables")
        return tables

    def _check_shape(self, entry: Entry, key: str, span: Any) -> None:
        row, found = entry.row, self._saved.arrays[key].shape
        shape, fits = tuple(entry.variable.shape), True
        if row.per_variable:
            shape = (
                self._count + shape[0] - len(self.indices),
                *(found if row.take else shape)[1:],
            )
        elif row.take:
            return
        elif row.index is not None and (span or entry.spans):
            weight = backing(self._held.trained[row.index])
            shape = (span[1] - span[0],) if span else tuple(weight.shape)
            fits = not span or span[1] <= _size_of(weight)
        if not fits or found != self._saved.format_of(key).stored_shape(shape):
            owner = "" if row.index is None else f" of {self._describe(row.index)}"
            raise MismatchError(f"the {row.role}{owner} has shape {found}, and not {shape}")

    def _reordered(self, read: Callable[[], np.ndarray]) -> np.ndarray:
        array = read()
        return np.concatenate([array[list(self.indices)], array[self._count :]])

    def _describe(self, index: int) -> str:
        return f"'{path_of(self._held.trained[index])}'"

    def _settle_window(self) -> None:
        saved, current, state = self._saved.header, self._held.header, self._held.state
        if saved and saved.lacks_other_workers(current):
            warnings.warn(
                f"The state of optimizer '{self._name}' was saved in the middle of a window by "
                f"{saved.worker or 'one process'}, and lacks the other workers' gradients. That "
                "window starts again. To resume inside it, let each worker save and load a file.",
                stacklevel=2,
            )
            for replica in state.replicas:
                replica["micro_step"].assign_sub(replica["micro_step"] % current.window)
                for buffers in replica.buffers:
                    buffers.clear_window()
        elif int(state.replicas[0]["micro_step"]) % current.window:
            # State saved without `lazy` has no marks, and stands for every row.
            for entry in state.entries:
                if entry.row.role == "marks" and not any(self._copies_of(entry)):
                    for copy in entry.copies:
                        assign_copies(copy, np.ones(copy.shape))

    def _keep_training_weights(self) -> None:
        kept = self._held.state.training_weights
        kept.clear()
        for index, key in self._training_weights():
            kept[index] = self._saved.arrays[key].read()

    def _training_weights(self) -> list[tuple[int, str]]:
        keys = (f"{TRAINING_WEIGHT}_{saved}" for saved in self.indices)
        return [(index, key) for index, key in enumerate(keys) if key in self._saved.arrays]


def _is_saved(row: Row) -> bool:
    return row.saved is not Saved.NEVER and row.merge is not Merge.LAYOUT


def _size_of(weight: Any) -> int:
    return math.prod(weight.shape)


def _matched(saved: SavedState, variables: Sequence[Any]) -> tuple[int, list[int]]:
    """How many variables were saved, and which of them each of `variables` is."""
    shapes = saved.header.shapes if saved.header else None
    owners = saved.owners() or [None] * len(variables if shapes is None else shapes)
    if shapes is not None and len(shapes) != len(owners):
        raise MismatchError(f"it has {len(owners)} variables, and the shapes of {len(shapes)}")
    known: Mapping[int, int] = {id(backing(each)): i for i, each in enumerate(owners)}
    indices = [known.get(id(backing(each))) for each in variables]
    # Of variables outside the model nothing is known but their order.
    unknown = [index for index, each in enumerate(owners) if each is None]
    if len(unknown) == indices.count(None):
        order = iter(unknown)
        indices = [next(order) if each is None else each for each in indices]
    matched = []
    for variable, index in zip(variables, indices, strict=True):
        if index is None or (shapes and shapes[index] != list(backing(variable).shape)):
            raise MismatchError(f"it has none for '{path_of(variable)}'")
        matched.append(index)
    return len(owners), matched
