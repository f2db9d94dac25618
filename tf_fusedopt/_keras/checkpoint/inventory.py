"""Names the variables that a checkpoint holds of a model, and matches them on a restore.

A `StateTensor` is a variable with its copy on each of this process's replicas. Its `StateSpec`
gives its `role` (the base of its name, such as "momentum"), and says how to merge the copies for
another world size. A "local variable" is one that each rank trains by itself, with no all-reduce.
The manifest is the checkpoint's JSON index.
"""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.formats import Format
from tf_fusedopt._backends.low_precision import as_stored
from tf_fusedopt._compat import keras_internals
from tf_fusedopt._core import local_variables
from tf_fusedopt._core.any_optimizer import (
    communicator_of,
    keras_state_of,
    live_state_of,
    with_replica_weights,
)
from tf_fusedopt._keras.checkpoint.files import Reader
from tf_fusedopt._keras.checkpoint.manifest import SHARD, WEIGHTS
from tf_fusedopt._keras.model_optimizers import COMPILED, Optimizer
from tf_fusedopt._saving import file_format, loading
from tf_fusedopt._saving.loading import LoadPlan, MismatchError, VariableMatch, World
from tf_fusedopt._saving.state_dict import SavedTensor, StateDict
from tf_fusedopt._state.layout import TOKEN_COUNTS
from tf_fusedopt._state.specs import Merge, Placement, StateSpec, StateTensor, replica_key
from tf_fusedopt._state.variables import backing

# The training script's settings decide whether these exist, so either side may lack them: master
# weights, shard ranges, accumulated token counts, assigned hyperparameters and parameter groups.
_OPTIONAL_TENSORS = re.compile(r"master_\d+|spans|window_counts|assigned|groups")


class _Part(NamedTuple):
    """The model's own variables, or those of one optimizer without what it wraps."""

    tensors: dict[str, StateTensor]  # By their names in the files.
    key_pattern: re.Pattern[str]  # Matches a name in the files. Group 1 is its state dict key.
    trained: Sequence[Any] = ()  # The variables that the optimizer updates.
    sums: bool = False  # Whether the ranks' gradients are summed, and not averaged.


class Inventory:
    """Names every variable of a built model, and of the optimizers that are given."""

    def __init__(self, model: keras.Model, optimizers: dict[str, Optimizer]) -> None:
        self._optimizers = list(optimizers.values())
        self._parts = [_part_of_model(model, self._optimizers)]
        # What a checkpoint must agree with, whatever the optimizers' state.
        self._identity = {WEIGHTS: str(len(model.weights))} | _described(self._parts[0].tensors)
        # For each optimizer, how many of its variables are saved by position, as Keras does.
        self._numbered: dict[str, int] = {}
        for name, optimizer in optimizers.items():
            prefix = name if name == COMPILED else f"{name}:optimizer"
            self._parts += _parts_of_optimizer(optimizer, prefix)
            self._numbered[prefix] = len(keras_state_of(optimizer))
            kinds = map(_kind_of, keras_internals.optimizers_in(optimizer))
            self._identity[f"the {name}"] = " around ".join(kinds)
        self._tensors = {
            name: tensor for part in self._parts for name, tensor in part.tensors.items()
        }
        self.description = self._identity | _described(self._tensors)

    def formats(self) -> dict[str, str]:
        """The format of each low-precision array, by name."""
        formats = {
            name: as_stored(tensor.variable).format for name, tensor in self._tensors.items()
        }
        return {name: format.name.lower() for name, format in formats.items() if format}

    def names(self, position: int) -> list[str]:
        """The arrays that a local replica saves. The first also saves those that all share."""
        tensors = self._tensors.items()
        return [name for name, tensor in tensors if position == 0 or tensor.spec.per_replica]

    def stored(self, name: str, position: int) -> np.ndarray:
        return np.asarray(as_stored(self._tensors[name].copies[position]).stored.numpy())

    def local_names(self) -> list[str]:
        local = local_variables.ids_with_state(self._optimizers)
        return [name for name, tensor in self._tensors.items() if id(tensor.variable) in local]

    def require_same_model(self, manifest: dict[str, Any]) -> None:
        saved, local = manifest["description"], manifest.get("local", ())
        for subject, now in self._identity.items():
            # The manifest has rank 0's shape of a local variable.
            if saved.get(subject) != now and subject not in local:
                raise _mismatch_error(f"{subject} was {saved.get(subject)}, and is now {now}")
        for prefix, now_count in self._numbered.items():
            count = sum(bool(re.fullmatch(rf"{re.escape(prefix)}_\d+", name)) for name in saved)
            if count != now_count:
                raise _mismatch_error(
                    f"the {prefix} had {count} variables, and now has {now_count}"
                )

    def plan_load(self, reader: Reader, own_ranks: range, replicas: int) -> LoadPlan:
        """Reads every array once, to find any fault. The plan rereads them one at a time."""
        # A process with a directory of its own sees only the files of its own ranks.
        ranks = len(own_ranks) if reader.ranks_per_directory else replicas
        if reader.manifest.get("local") and ranks != len(reader.ranks):
            raise ValueError(
                f"The checkpoint holds the local variables of {len(reader.ranks)} ranks. Each rank "
                f"trains its own copy of those, so they cannot be divided among {ranks} ranks. "
                "Resume with the same number of ranks."
            )
        combined = LoadPlan()
        for part in self._parts:
            saved = _state_dict_of(part, reader, is_resized=ranks != len(reader.ranks))
            world = World(own_ranks[0] - reader.ranks[0], ranks, part.sums)
            targets = {tensor.spec.name: tensor for tensor in part.tensors.values()}.values()
            try:
                plan = loading.plan_load(
                    targets, saved, VariableMatch.in_order(part.trained), world
                )
            except MismatchError as mismatch:
                raise _mismatch_error(f"it {mismatch}") from None
            _require_all_matched(plan)
            combined.actions += plan.actions
        return combined


def _part_of_model(model: keras.Model, optimizers: Sequence[Optimizer]) -> _Part:
    # The weights that differ between replicas, as they do with `LocalUpdates` (local SGD).
    engines = with_replica_weights(*optimizers)
    diverging = {
        id(backing(weight)) for engine in engines for weight in engine.live_state().trained
    }
    tensors = {}
    for number, weight in enumerate(model.weights):
        spec = StateSpec(f"weight_{number}")
        if id(backing(weight)) in diverging:
            spec = StateSpec(spec.role, placement=Placement.REPLICA, merge=Merge.MEAN)
        tensors[spec.name] = StateTensor.around(weight, spec)
    weights = set(map(id, model.weights))
    seeds = (variable for variable in model.variables if id(variable) not in weights)
    for number, seed in enumerate(seeds):
        spec = StateSpec(f"seed_{number}", merge=Merge.KEEP)
        tensors[spec.name] = StateTensor.around(seed, spec)
    return _Part(tensors, re.compile(r"((?:weight|seed)_\d+)"))


def _parts_of_optimizer(outer: Optimizer, prefix: str) -> Iterator[_Part]:
    """One part for `outer`, and one for each optimizer that it wraps.

    State that a built-in optimizer would have too is named by its index in one list for all parts.
    """
    numbered = [id(backing(variable)) for variable in keras_state_of(outer)]
    for depth, optimizer in enumerate(keras_internals.optimizers_in(outer)):
        live = live_state_of(optimizer)
        keras_tensors = {
            id(live.tensors[name].variable): live.tensors[name] for name in live.keras_order
        }
        tensors = {
            f"{prefix}_{number}": keras_tensors[key]
            for number, key in enumerate(numbered)
            if key in keras_tensors
        }
        for name, tensor in live.saved_tensors.items() if optimizer.built else ():
            if name not in live.keras_order:
                tensors[f"{prefix}{depth}_{tensor.spec.key_on(0)}"] = tensor
        communicator = communicator_of(optimizer)
        yield _Part(
            tensors,
            re.compile(rf"{re.escape(prefix)}{depth}_([^:]+?)(?:_replica_0)?"),
            live.trained,
            sums=communicator is not None and not communicator.averages,
        )


def _state_dict_of(part: _Part, reader: Reader, is_resized: bool) -> StateDict:
    description, formats = reader.manifest["description"], reader.manifest.get("formats", {})
    names = {name: found[1] for name in description if (found := part.key_pattern.fullmatch(name))}
    names |= {
        name: tensor.spec.name for name, tensor in part.tensors.items() if name in description
    }

    def saved_tensor(rank: int, name: str) -> SavedTensor:
        format = Format[formats.get(name, "float32").upper()]
        dtype = format.dtype if format else tf.as_dtype(description[name].partition(" ")[0])
        return SavedTensor(functools.partial(reader.read, rank, name, dtype.as_numpy_dtype), format)

    tensors: dict[str, SavedTensor] = {}
    for replica, rank in enumerate(reader.ranks):
        rank_tensors = file_format.upgraded(
            {key: saved_tensor(rank, name) for name, key in names.items()}
        )
        if is_resized and (counts := rank_tensors.get(TOKEN_COUNTS.name)) and counts.shape == (2,):
            # Accumulated batches are weighted relative to the first one's token count, which is
            # `counts[0]`. A rank's batch size may differ now, so 0 lets the next batch set it.
            rank_tensors[TOKEN_COUNTS.name] = SavedTensor.holding(counts.read() * [0, 1])
        tensors |= {replica_key(key, replica): tensor for key, tensor in rank_tensors.items()}
    return StateDict(tensors, len(reader.ranks))


def _require_all_matched(plan: LoadPlan) -> None:
    for spec in (tensor.spec for tensor in plan.missing):
        if not (
            spec.is_optional or spec.is_error_feedback or _OPTIONAL_TENSORS.fullmatch(spec.name)
        ):
            raise _mismatch_error(f"it lacks the tensor '{spec.name}'")
    for name in plan.unexpected:
        if not _OPTIONAL_TENSORS.fullmatch(name):
            raise _mismatch_error(f"it has an unexpected tensor '{name}'")


def _mismatch_error(difference: str) -> ValueError:
    return ValueError(
        f"The checkpoint is of another model or optimizer: {difference}. Create both as they were "
        "when it was saved."
    )


def _described(tensors: dict[str, StateTensor]) -> dict[str, str]:
    described = {}
    for name, tensor in tensors.items():
        shape = SHARD if tensor.spec.is_sharded else tuple(tensor.variable.shape)
        described[name] = f"{tensor.variable.dtype.name} {shape}"
    return described


def _kind_of(optimizer: Optimizer) -> str:
    # A wrapper repeats its inner optimizer's accumulation steps, so only the inner one lists them.
    steps = not keras_internals.wrapped_by(optimizer) and optimizer.gradient_accumulation_steps
    return type(optimizer).__name__ + (f" (accumulating {steps} steps)" if steps else "")
