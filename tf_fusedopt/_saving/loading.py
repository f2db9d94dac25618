"""Decides which saved tensor goes where. Every way of loading state comes through here.

The optimizer keeps the structure that the user's code gave it: a load only fills in values. Each
saved tensor goes to the state of the variable it was saved for. Everything is checked before
anything changes.

A "target" is a tensor of the optimizer's state that is to be loaded. Its `spec` describes it:
`spec.role` is the kind of state, such as `momentum`, and `spec.index` the index of its variable. A
target has one "copy" for each replica in this process, and a `position` is an index among those.
"""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_fusedopt._saving import resharding
from tf_fusedopt._saving.resharding import Recipient, SavedCopy
from tf_fusedopt._saving.state_dict import LEARNING_RATE, STEP_COUNT, SavedTensor, StateDict
from tf_fusedopt._state.allocator import initial_value
from tf_fusedopt._state.layout import SHARD_RANGES
from tf_fusedopt._state.specs import Merge, Saved, StateTensor, name_of
from tf_fusedopt._state.variables import assign_copies, backing, copies_of, path_of, value_of

# This advice ends each message about a file that lacks the state of other processes.
SAVE_ALL_PROCESSES_ADVICE = (
    "To save the state of all processes, use the callback `hvd.callbacks.Checkpoint` under "
    "Horovod, or `tf_fusedopt.MultiWorkerBackup` under a `tf.distribute` strategy"
)


class MismatchError(ValueError):
    """The saved state cannot be this optimizer's. Its message completes "the saved state ..."."""


class VariableMatch(NamedTuple):
    """For each present variable, its index among those that the saved run trained."""

    variables: Sequence[Any]
    saved_indices: Sequence[int]
    saved_count: int

    @classmethod
    def in_order(cls, variables: Sequence[Any]) -> VariableMatch:
        return cls(variables, range(len(variables)), len(variables))


class World(NamedTuple):
    """All replicas that load the state. Their number may differ from the saved run's."""

    first_rank: int  # The rank of this process's first replica.
    size: int
    sums: bool  # Whether their gradients are summed, and not averaged.


@dataclass
class LoadPlan:
    """The checked assignments of a load. Nothing changes until `run` is called."""

    actions: list[Callable[[], None]] = field(default_factory=list)
    missing: list[StateTensor] = field(default_factory=list)  # The targets with no saved value.
    unexpected: list[str] = field(default_factory=list)  # The saved names that no tensor takes.

    def run(self) -> None:
        for action in self.actions:
            action()


def match_variables(saved: StateDict, variables: Sequence[Any]) -> VariableMatch:
    """Raises `MismatchError` unless each of `variables` was trained in the saved run."""
    shapes = saved.header.shapes if saved.header else None
    # Each saved variable's "owner" is its counterpart in the present model, or None if unknown.
    owners = saved.owners() or [None] * len(variables if shapes is None else shapes)
    if shapes is not None and len(shapes) != len(owners):
        raise MismatchError(
            f"is inconsistent: it was saved for {len(owners)} variables, but records the shapes "
            f"of {len(shapes)}"
        )
    index_by_id = {id(backing(owner)): index for index, owner in enumerate(owners)}
    indices = [index_by_id.get(id(backing(variable))) for variable in variables]
    # Variables that cannot be identified, such as those outside the model, are matched in order.
    unknown = [index for index, owner in enumerate(owners) if owner is None]
    if len(unknown) == indices.count(None):
        order = iter(unknown)
        indices = [next(order) if index is None else index for index in indices]
    matched = []
    for variable, index in zip(variables, indices, strict=True):
        if index is None or (shapes and shapes[index] != list(backing(variable).shape)):
            raise MismatchError(
                f"has nothing for '{path_of(variable)}', probably because that layer was added or "
                "unfrozen after the save"
            )
        matched.append(index)
    return VariableMatch(variables, matched, len(owners))


def plan_load(
    targets: Iterable[StateTensor],
    saved: StateDict,
    match: VariableMatch,
    world: World | None = None,
) -> LoadPlan:
    """Matches saved tensors to their targets, and changes nothing.

    Raises `MismatchError` if a tensor does not fit, or if one is missing that Keras lists too,
    such as a slot or a subclass's variable. Most other missing ones take their initial values.

    Args:
        targets: The tensors to load into.
        saved: The saved state. Its keys must be names, and not a file's numbers.
        match: The saved index of each variable that the targets belong to.
        world: The replicas that load the state. By default they are those of this process.
    """
    matcher, plan, used = _Matcher(saved, match), LoadPlan(), set()
    # Tensors with their own load function (`spec.load`) come early. Such a function may refuse a
    # hyperparameter that differs from the one in an already traced step, and nothing else should
    # have changed by then. A tensor that must be equal gives the clearest error, and comes first.
    for target in sorted(targets, key=lambda t: (not t.spec.if_different, t.spec.load is None)):
        spec = target.spec
        used.add(matcher.saved_name_of(target))
        if spec.merge is Merge.LAYOUT:  # Such a tensor only describes the saved state.
            continue
        if copies := matcher.copies_for(target):
            if spec.if_different:
                matcher.require_equal(target, copies[0])
            plan.actions += matcher.restore_actions(
                target, copies, world or World(first_rank=0, size=len(target.copies), sums=True)
            )
        elif spec.role in (STEP_COUNT, LEARNING_RATE):
            continue  # It keeps its value. A run with a schedule saves no learning rate.
        elif spec.saved is Saved.AS_IN_KERAS:
            raise MismatchError(f"lacks the {matcher.describe(target)}")
        else:
            plan.missing.append(target)
            plan.actions.append(functools.partial(reset, target, match.variables))
    plan.unexpected = sorted({re.sub(r"_replica_\d+$", "", key) for key in saved.tensors} - used)
    return plan


def reset(target: StateTensor, variables: Sequence[Any]) -> None:
    """Gives a tensor its initial value.

    A tensor that the user's code also sets (`spec.load`), such as the parameter groups, is kept.
    """
    spec = target.spec
    for position, copy in enumerate(() if spec.load else target.copies):
        weight = None if spec.index is None else copies_of(variables[spec.index])[position]
        assign_copies(copy, initial_value(spec, weight, copy.shape))


def _lacks_shards() -> MismatchError:
    return MismatchError(f"lacks the shards of other processes. {SAVE_ALL_PROCESSES_ADVICE}")


class _Matcher:
    """Finds the saved copies of a target, and checks that they fit it."""

    def __init__(self, saved: StateDict, match: VariableMatch) -> None:
        self._saved, self._match = saved, match

    def saved_name_of(self, target: StateTensor) -> str:
        return name_of(target.spec.role, self._saved_index_of(target))

    def describe(self, target: StateTensor) -> str:
        role, index = target.spec.role, target.spec.index
        tensor = f"state tensor '{role}'"
        if index is None:
            return tensor
        return f"{tensor} of variable '{path_of(self._match.variables[index])}'"

    def copies_for(self, target: StateTensor) -> list[SavedCopy]:
        copies = []
        for replica, key in self._saved.keys_of(self.saved_name_of(target)).items():
            shard_range = None
            if target.spec.can_be_sharded and self._shard_ranges:
                begin, end = self._shard_ranges[replica][self._saved_index_of(target)]
                shard_range = int(begin), int(end)
            copies.append(SavedCopy(self._saved.tensors[key], shard_range))
        return copies

    def require_equal(self, target: StateTensor, copy: SavedCopy) -> None:
        self._check_shape(target, copy)
        saved, present = self._reordered(copy).tensor.read(), value_of(target.variable)
        for index in np.flatnonzero(saved != present)[:1]:
            name = path_of(self._match.variables[index])
            raise MismatchError(str(target.spec.if_different).format(name))

    def restore_actions(
        self, target: StateTensor, copies: list[SavedCopy], world: World
    ) -> Iterator[Callable[[], None]]:
        spec = target.spec
        if spec.is_never_cut:
            # The one saved shard that is not empty is the whole tensor.
            ranges = [(copy, copy.shard_range or (0, 1)) for copy in copies]
            copies = [SavedCopy(copy.tensor) for copy, (begin, end) in ranges if begin < end]
        for position in range(len(target.copies) if spec.per_replica else 1):
            if position in target.not_owned:
                continue
            if not copies:
                raise _lacks_shards()
            recipient = Recipient(position, world.first_rank + position, world.size, world.sums)
            weight = None
            if spec.index is not None:
                weight = copies_of(self._match.variables[spec.index])[position]
                self._check_shards(target, copies, position, math.prod(weight.shape))
            for copy in resharding.sources(target, copies, recipient):
                self._check_shape(target, copy, position)
            in_order = list(map(self._reordered, copies)) if spec.has_row_per_variable else copies
            yield functools.partial(resharding.restore, target, in_order, recipient, weight)

    def _saved_index_of(self, target: StateTensor) -> int | None:
        index = target.spec.index
        return None if index is None else self._match.saved_indices[index]

    @functools.cached_property
    def _shard_ranges(self) -> dict[int, np.ndarray]:
        """Each replica's table of shard ranges. Empty unless the state was sharded."""
        keys = self._saved.keys_of(SHARD_RANGES.role)
        tables = {replica: self._saved.tensors[key].read() for replica, key in keys.items()}
        shape = self._match.saved_count, 2
        is_complete = len(tables) in (0, self._saved.replicas)
        if not is_complete or any(table.shape != shape for table in tables.values()):
            raise MismatchError(
                "is sharded, but its record of the shards is incomplete or is for other variables"
            )
        return tables

    def _check_shards(
        self, target: StateTensor, copies: Sequence[SavedCopy], position: int, size: int
    ) -> None:
        ends = [copy.shard_range[1] for copy in copies if copy.shard_range]
        if not ends:
            return
        if max(ends) > size:
            raise MismatchError(
                f"has shards of the {self.describe(target)} that are too large for that variable"
            )
        needed = target.shard_ranges[position] if target.shard_ranges else (0, size)
        if not resharding.covers(copies, needed):
            raise _lacks_shards()

    def _check_shape(self, target: StateTensor, copy: SavedCopy, position: int = 0) -> None:
        spec, saved_shape = target.spec, copy.tensor.shape
        shape: list[Any] = list(target.copies[position].shape)
        if copy.shard_range:
            shape = [copy.shard_range[1] - copy.shard_range[0]]
        elif target.shard_ranges and spec.index is not None:
            shape = list(backing(self._match.variables[spec.index]).shape)
        # `spec.load` picks the rows it needs, so the saved array may have any size.
        if spec.load and spec.saved is not Saved.IN_FILES:
            shape = [None] * len(shape)
        if spec.has_row_per_variable:
            other_rows = target.variable.shape[0] - len(self._match.variables)
            shape[0] = self._match.saved_count + other_rows
        if not tf.TensorShape(copy.tensor.format.stored_shape(shape)).is_compatible_with(
            saved_shape
        ):
            raise MismatchError(
                f"has shape {saved_shape} for the {self.describe(target)}, but this optimizer "
                f"needs {tuple(shape)}"
            )

    def _reordered(self, copy: SavedCopy) -> SavedCopy:
        """Puts a tensor's per-variable rows in the present variables' order. Later rows stay."""

        def read() -> np.ndarray:
            table, (_, indices, count) = copy.tensor.read(), self._match
            return np.concatenate([table[list(indices)], table[count:]])

        return SavedCopy(SavedTensor(read))
