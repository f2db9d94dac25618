"""What a checkpoint holds of a model, and how each rank gets its part back in any world."""

from __future__ import annotations

import functools
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_fusedopt import _compat
from tf_fusedopt._optimizers.distribution import communicator_of, entries_of, entry_of
from tf_fusedopt._state.layout import COUNTS, SPANS
from tf_fusedopt._state.merging import SavedCopy, fit
from tf_fusedopt._state.table import Entry, Merge, Row
from tf_fusedopt.horovod import _local
from tf_fusedopt.horovod._checkpoint_files import Reader
from tf_fusedopt.horovod._held import COMPILED, Optimizer

_WEIGHT, _SEED = Row("weight"), Row("seed", merge=Merge.KEEP)
_OPTIONAL = re.compile(rf"_(master_\d+|{COUNTS.role})(_replica_0)?$")


class Inventory:
    """Names every variable of a built model, and of the optimizers that are given."""

    def __init__(self, model: keras.Model, optimizers: dict[str, Optimizer]) -> None:
        weights = {id(weight) for weight in model.weights}
        seeds = [each for each in model.variables if id(each) not in weights]
        own = {
            **{f"weight_{i}": entry_of(_WEIGHT, each) for i, each in enumerate(model.weights)},
            **{f"seed_{i}": entry_of(_SEED, each) for i, each in enumerate(seeds)},
        }
        self._parts = [_Part(own, (), False)]
        self.description = {"the number of weights": str(len(weights))}
        for name, optimizer in optimizers.items():
            communicator = communicator_of(optimizer)
            sums = communicator is not None and not communicator.averages
            entries = entries_of(optimizer, _prefix_of(name))
            self._parts.append(_Part(entries, _compat.trained_variables(optimizer), sums))
            kinds = map(_kind_of, _compat.optimizers_in(optimizer))
            self.description[f"the {name}"] = " around ".join(kinds)
        entries = {name: entry for part in self._parts for name, entry in part.entries.items()}
        self.variables = {name: entry.variable for name, entry in entries.items()}
        self.description |= {name: _describe(entry) for name, entry in entries.items()}
        self._optimizers = list(optimizers.values())

    def local_names(self) -> list[str]:
        local = _local.ids_with_state(self._optimizers)
        return [name for name, variable in self.variables.items() if id(variable) in local]

    def require_fit(
        self, saved: dict[str, str], local: Sequence[str], only_shared: bool = False
    ) -> None:
        """With `only_shared`, the checkpoint may hold more. `saved` has rank 0's `local` shapes."""
        saved = saved | {name: self.description[name] for name in self.variables.keys() & local}
        for subject in self.description if only_shared else {**self.description, **saved}:
            # `master_weights` may have changed. A missing master starts from its weight.
            # Release 0.2 saved no counts.
            is_optional = _OPTIONAL.search(subject) and (subject in saved) != (
                subject in self.variables
            )
            if saved.get(subject) != self.description.get(subject) and not is_optional:
                raise ValueError(
                    f"It is of another model or optimizer: {subject} was {saved.get(subject)}, "
                    f"and is now {self.description.get(subject)}."
                )

    def read(self, reader: Reader, rank: int, ranks: int) -> dict[str, np.ndarray]:
        local = reader.manifest.get("local", ())
        if local and ranks != reader.ranks:
            raise ValueError(
                f"It holds the local variables of {reader.ranks} ranks, which {ranks} ranks cannot "
                "share out. Resume with as many as have saved it."
            )
        values = {n: v for part in self._parts for n, v in part.read(reader, rank, ranks).items()}
        for name in values.keys() & local:
            if values[name].shape != (shape := tuple(self.variables[name].shape)):
                raise ValueError(
                    f"It is of another model: the local {name} had shape {values[name].shape}, "
                    f"and now has {shape}."
                )
        return values


def without_optimizer(description: dict[str, str], name: str) -> dict[str, str]:
    its = re.compile(rf"the {re.escape(name)}|{re.escape(_prefix_of(name))}\d*_[^:]*")
    return {subject: text for subject, text in description.items() if not its.fullmatch(subject)}


def _prefix_of(name: str) -> str:
    return name if name == COMPILED else f"{name}:optimizer"


class _Part(NamedTuple):
    """The model's own variables, or one optimizer's."""

    entries: dict[str, Entry]
    trained: Sequence[Any]
    sums: bool  # Whether the ranks' gradients are summed, and not averaged.

    def read(self, reader: Reader, rank: int, ranks: int) -> dict[str, np.ndarray]:
        tables = (name for name, entry in self.entries.items() if entry.row.role == SPANS.role)
        table = next(tables, None)
        spans = table and [reader.read(r, table, np.dtype(np.int64)) for r in range(reader.ranks)]
        values: dict[str, np.ndarray | None] = {}
        for name, entry in self.entries.items():
            dtype, index = np.dtype(entry.variable.dtype.as_numpy_dtype), entry.row.index
            if _OPTIONAL.search(name) and name not in reader.manifest["description"]:
                values[name] = np.zeros(entry.variable.shape, dtype)
                continue
            saved = [
                SavedCopy(
                    functools.partial(reader.read, each, name, dtype),
                    tuple(spans[each][index]) if spans and entry.spans else None,
                )
                for each in range(reader.ranks)
            ]
            if index is not None and entry.spans:
                variable = self.trained[index]
                if max(each.span[1] for each in saved if each.span) != np.prod(variable.shape):
                    raise ValueError(f"It holds another variable's moments for '{variable.name}'.")
            values[name] = fit(entry, saved, 0, rank, ranks, self.sums)
        return {name: value for name, value in values.items() if value is not None}


def _describe(entry: Entry) -> str:
    shape = "a piece" if entry.spans else tuple(entry.variable.shape)
    return f"{entry.variable.dtype.name} {shape}"


def _kind_of(optimizer: Optimizer) -> str:
    window = vars(optimizer).get("gradient_accumulation_steps")  # A wrapper has none of its own.
    return type(optimizer).__name__ + (f" (accumulating {window} steps)" if window else "")
