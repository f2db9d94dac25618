"""What a checkpoint holds of a model, and how each replica gets its part back in any world."""

from __future__ import annotations

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._distribution import local_variables
from tf_fusedopt._distribution.checkpoint.files import Reader
from tf_fusedopt._distribution.checkpoint.manifest import PIECE, WEIGHTS
from tf_fusedopt._distribution.held import COMPILED, Optimizer
from tf_fusedopt._distribution.optimizers import (
    communicator_of,
    entries_of,
    entry_of,
    with_own_weights,
)
from tf_fusedopt._ops.formats import Format
from tf_fusedopt._ops.narrow import as_stored
from tf_fusedopt._state.layout import COUNTS, SPANS
from tf_fusedopt._state.merging import Recipient, SavedCopy, covers, restore, sources
from tf_fusedopt._state.table import Entry, Merge, Placement, Row
from tf_fusedopt._state.variables import assign_copies, backing, copies_of

_WEIGHT, _SEED = Row("weight"), Row("seed", merge=Merge.KEEP)
_OWN_WEIGHT = Row("weight", placement=Placement.REPLICA, merge=Merge.MEAN)
# The script decides whether these exist, and earlier releases saved others.
_OPTIONAL = re.compile(
    r"optimizer\d+_(master_\d+|spans|window_counts|assigned|groups|scales|group_scales"
    r"|group_members|peak_rate|mean_count|averaged)(_replica_0)?$"
)


class Inventory:
    """Names every variable of a built model, and of the optimizers that are given."""

    def __init__(self, model: keras.Model, optimizers: dict[str, Optimizer]) -> None:
        weights = {id(weight) for weight in model.weights}
        seeds = [each for each in model.variables if id(each) not in weights]
        alone = with_own_weights(*optimizers.values())
        rows = {id(backing(w)): _OWN_WEIGHT for o in alone for w in _compat.trained_variables(o)}
        own = {
            **{
                f"weight_{i}": entry_of(rows.get(id(backing(each)), _WEIGHT), each)
                for i, each in enumerate(model.weights)
            },
            **{f"seed_{i}": entry_of(_SEED, each) for i, each in enumerate(seeds)},
        }
        self._parts = [_Part(own, (), False, "")]
        self.description = {WEIGHTS: str(len(weights))}
        for name, optimizer in optimizers.items():
            self._parts += _parts_of(optimizer, _prefix_of(name))
            kinds = map(_kind_of, _compat.optimizers_in(optimizer))
            self.description[f"the {name}"] = " around ".join(kinds)
        self._entries = entries = {n: e for part in self._parts for n, e in part.entries.items()}
        self.variables = {name: entry.variable for name, entry in entries.items()}
        self.description |= {name: _describe(entry) for name, entry in entries.items()}
        self._optimizers = list(optimizers.values())

    def formats(self) -> dict[str, str]:
        """Of the arrays that are narrow."""
        formats = {name: as_stored(each).format for name, each in self.variables.items()}
        return {name: format.name.lower() for name, format in formats.items() if format}

    def names(self, position: int) -> list[str]:
        """Of what a local replica saves. The first saves all that they share."""
        return [name for name, e in self._entries.items() if position == 0 or e.row.per_replica]

    def stored(self, name: str, position: int) -> np.ndarray:
        return np.asarray(as_stored(self._entries[name].copies[position]).stored.numpy())

    def local_names(self) -> list[str]:
        local = local_variables.ids_with_state(self._optimizers)
        return [name for name, variable in self.variables.items() if id(variable) in local]

    def require_fit(
        self, saved: dict[str, str], local: Sequence[str], only_shared: bool = False
    ) -> None:
        """With `only_shared`, the checkpoint may hold more. `saved` has rank 0's `local` shapes."""
        saved = saved | {name: self.description[name] for name in self.variables.keys() & local}
        for subject in self.description if only_shared else {**self.description, **saved}:
            if not _fits(subject, saved.get(subject), self.description.get(subject)):
                raise ValueError(
                    f"It is of another model or optimizer: {subject} was {saved.get(subject)}, "
                    f"and is now {self.description.get(subject)}."
                )

    def restoring(self, reader: Reader, own: range, replicas: int) -> list[Callable[[], None]]:
        """Reads all once, to find any fault. The actions read it again, a variable at a time."""
        local, ranks = reader.manifest.get("local", ()), len(own) if reader.is_apart else replicas
        if local and ranks != len(reader.ranks):
            raise ValueError(
                f"It holds the local variables of {len(reader.ranks)} ranks, which {ranks} ranks "
                "cannot share out. Resume with as many as have saved it."
            )
        for name in self.variables.keys() & local:
            saved, shape = (
                reader.read(own[0], name).shape,
                as_stored(self.variables[name]).stored.shape,
            )
            if saved != shape:
                raise ValueError(
                    f"It is of another model: the local {name} had shape {saved}, and now has "
                    f"{tuple(shape)}."
                )
        return [
            action
            for part in self._parts
            for position, rank in enumerate(own)
            for action in part.restoring(
                reader, Recipient(position, rank - reader.ranks[0], ranks, part.sums)
            )
        ]


def _fits(subject: str, saved: str | None, now: str | None) -> bool:
    if saved == now or _OPTIONAL.search(subject):
        return True
    if saved is None and "_gradient_residual_" in subject:  # Nothing was held back yet.
        return True
    if saved is None or now is None or not re.search(r"optimizer_\d+$", subject):
        return False
    # An optimizer's state takes any dtype, and is cut anew.
    before, after = (each.partition(" ")[2] for each in (saved, now))
    return before == after or PIECE in (before, after)


def without_optimizer(description: dict[str, str], name: str) -> dict[str, str]:
    its = re.compile(rf"the {re.escape(name)}|{re.escape(_prefix_of(name))}\d*_[^:]*")
    return {subject: text for subject, text in description.items() if not its.fullmatch(subject)}


def _prefix_of(name: str) -> str:
    return name if name == COMPILED else f"{name}:optimizer"


def _parts_of(optimizer: Optimizer, prefix: str) -> Iterator[_Part]:
    entries = entries_of(optimizer, prefix)
    nested = _compat.optimizers_in(optimizer)
    # A wrapper comes before what it wraps, so the innermost owner stays.
    depths = {id(e.variable): d for d, each in enumerate(nested) for e in entries_of(each).values()}
    for depth, each in enumerate(nested):
        own = {name: e for name, e in entries.items() if depths[id(e.variable)] == depth}
        communicator = communicator_of(each)
        sums = communicator is not None and not communicator.averages
        spans = f"{prefix}{depth}_{SPANS.name_on(0)}"
        yield _Part(own, _compat.trained_variables(each), sums, spans)


class _Part(NamedTuple):
    """The model's own variables, or those of one optimizer without what it wraps."""

    entries: dict[str, Entry]
    trained: Sequence[Any]
    sums: bool  # Whether the ranks' gradients are summed, and not averaged.
    spans: str  # The name of the table of its shards.

    def restoring(self, reader: Reader, to: Recipient) -> Iterator[Callable[[], None]]:
        spans = self._saved_spans(reader)
        for name, entry in self.entries.items():
            if to.position > 0 and not entry.row.per_replica:
                continue
            index, saved_as = entry.row.index, _saved_name(name, reader)
            if saved_as is None:
                yield functools.partial(_clear, entry)
                continue
            weight = None if index is None else copies_of(self.trained[index])[to.position]
            description = reader.manifest["description"][saved_as]
            format = Format[reader.manifest.get("formats", {}).get(saved_as, "float32").upper()]
            dtype = format.dtype if format else tf.as_dtype(description.partition(" ")[0])
            is_piece = description.endswith(PIECE)
            if is_piece and (index is None or not spans):
                raise reader.damaged(f"{saved_as} is no piece of a variable")
            saved = [
                SavedCopy(
                    functools.partial(reader.read, each, saved_as, dtype.as_numpy_dtype),
                    format,
                    tuple(spans[each][index]) if is_piece else None,
                )
                for each in reader.ranks
            ]
            if entry.row is COUNTS and to.ranks != len(reader.ranks):
                # A rank's batch may have another size now, so the next count becomes the unit.
                saved = [
                    SavedCopy(functools.partial(np.multiply, each.read(), [0, 1])) for each in saved
                ]
            if weight is not None and (saved[0].span or entry.spans):
                size, span = (
                    np.prod(weight.shape),
                    entry.spans[to.position] if entry.spans else None,
                )
                ends = [each.span[1] for each in saved if each.span]
                fits = (
                    covers(saved, span or (0, size))
                    if reader.is_apart
                    else max(ends, default=None) == size
                )
                if not (fits or description.endswith(str(tuple(weight.shape)))):
                    raise ValueError(f"It holds another variable's moments for '{weight.name}'.")
            for copy in sources(entry, saved, to):
                if not _has_its_shape(copy, entry, weight):
                    raise reader.damaged(f"{saved_as} has another shape than it says")
            yield functools.partial(restore, entry, saved, to, weight)

    def _saved_spans(self, reader: Reader) -> dict[int, np.ndarray]:
        if self.spans not in reader.manifest["description"]:
            return {}
        return {rank: reader.read(rank, self.spans) for rank in reader.ranks}


def _has_its_shape(copy: SavedCopy, entry: Entry, weight: tf.Variable | None) -> bool:
    found, shape = copy.read().shape, entry.variable.shape
    if copy.span:
        shape = [copy.span[1] - copy.span[0]]
    elif entry.spans and weight is not None:
        shape = weight.shape
    if entry.row.take:  # It finds its own in a table of any size.
        return len(found) == len(shape)
    stored = copy.format.stored_shape(shape)
    return found == stored or (None in stored and len(found) == len(stored))


def _saved_name(name: str, reader: Reader) -> str | None:
    """A master's name tells whether it is sharded. Version 1 has the groups' scales alone."""
    whole = name.removesuffix("_replica_0")
    names = name, whole, f"{whole}_replica_0", re.sub("_groups$", "_group_scales", name)
    return next((each for each in names if each in reader.manifest["description"]), None)


def _clear(entry: Entry) -> None:
    """A master of zeros follows its weight, and an assignment of zeros is none."""
    zeros = np.zeros(entry.variable.shape, entry.variable.dtype.as_numpy_dtype)
    if entry.row.take:
        entry.row.take(zeros)
    elif entry.row.merge is not Merge.LAYOUT:
        for copy in entry.copies:
            assign_copies(copy, np.zeros(copy.shape))


def _describe(entry: Entry) -> str:
    shape = PIECE if entry.spans else tuple(entry.variable.shape)
    return f"{entry.variable.dtype.name} {shape}"


def _kind_of(optimizer: Optimizer) -> str:
    window = vars(optimizer).get("gradient_accumulation_steps")  # A wrapper has none of its own.
    return type(optimizer).__name__ + (f" (accumulating {window} steps)" if window else "")
