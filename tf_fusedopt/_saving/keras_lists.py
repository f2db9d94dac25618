"""Lists and loads state in Keras's two in-memory forms.

One is the flat list of `optimizer.variables` and `set_weights`. The other is the state tree, the
nested dict of `model.get_state_tree`.

`live` is always the optimizer's present variables. A `LoadPlan` holds checked assignments, which
the caller runs.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_fusedopt._saving import file_format, loading
from tf_fusedopt._saving.loading import LoadPlan, MismatchError, VariableMatch
from tf_fusedopt._saving.state_dict import LiveState, SavedTensor, StateDict
from tf_fusedopt._state.keras_variables import ListedVariable
from tf_fusedopt._state.layout import SHARD_RANGES
from tf_fusedopt._state.specs import Saved, StateTensor


class Listed(NamedTuple):
    """One entry of `optimizer.variables` or of a state tree."""

    key: str  # The variable's key in a state dict.
    variable: keras.Variable
    tensor: StateTensor


def listed_in(live: LiveState, for_tree: bool = False) -> list[Listed]:
    """Lists the state that Keras's built-in optimizer has too, in its order, and then ours."""
    listed = [
        Listed(name, variable, live.tensors[name]) for name, variable in live.keras_order.items()
    ]
    for tensor in sorted(live.tensors.values(), key=lambda tensor: tensor.spec.is_optional):
        if for_tree or tensor.spec.saved is not Saved.IN_TREES:
            pairs = zip(tensor.by_key(), tensor.listed, strict=False)
            listed += (
                Listed(key, variable, tensor)
                for key, variable in pairs
                if key not in live.keras_order
            )
    return listed


def plan_list(optimizer_name: str, live: LiveState, values: Sequence[Any]) -> LoadPlan:
    """Plans `set_weights`.

    The list may be shorter than `optimizer.variables`. It may hold only the state of Keras's
    built-in optimizer, or lack the optional tensors at the end, such as the parameter groups.
    """
    listed, keras_count = listed_in(live), len(live.keras_order)
    keys = [item.key for item in listed]
    required = sum(not item.tensor.spec.is_optional for item in listed)
    # In format version 1, a list ends with the parameter groups' arrays, the last of them bool.
    version_1_count = required + len(file_format.VERSION_1_GROUPS)
    if len(values) == version_1_count and np.asarray(values[-1]).dtype == bool:
        keys[required:] = file_format.VERSION_1_GROUPS
    if len(values) not in (len(keys), required):
        if len(values) > keras_count:
            warnings.warn(
                f"Optimizer '{optimizer_name}' has {len(listed)} variables, but `set_weights` got "
                f"{len(values)} values. It takes the first {keras_count}, and ignores the rest, "
                "which were saved with other dtypes, parameter groups or replicas. To convert "
                "those too, save and load the model as a `.weights.h5` file.",
                stacklevel=3,
            )
        keys = keys[:keras_count]
    # A complete list replaces the training run. Per-replica and optional state that the list lacks
    # is therefore reset, as it would belong to the old run.
    stale = [
        tensor
        for tensor in live.saved_tensors.values()
        if len(values) >= keras_count and (tensor.spec.per_replica or tensor.spec.is_optional)
    ]
    return _plan(optimizer_name, live, dict(zip(keys, values, strict=False)), listed, stale)


def plan_tree(
    optimizer_name: str, live: LiveState, by_path: Mapping[str, Any]
) -> tuple[LoadPlan, set[str]]:
    """Plans loading a state tree's flattened `optimizer_variables`. Also returns the paths used."""
    listed = listed_in(live, for_tree=True)
    by_name = {
        item.variable.name: item for item in listed if isinstance(item.variable, ListedVariable)
    }
    key_by_path = {item.variable.path: item.key for item in listed}
    values, used_paths = {}, set()
    for path, value in by_path.items():
        *scopes, name = path.split("/")
        # Keras numbers unnamed variables, and the numbers change from one build to the next.
        same_name = by_name.get(re.sub(r"^variable_\d+$", "variable", name))
        if path in key_by_path:
            key = key_by_path[path]
        elif same_name and _is_in_scope(scopes, same_name.variable):
            key = same_name.key
        elif name in file_format.VERSION_1_GROUPS and "groups" in live.tensors:
            key = name
        else:
            continue
        values[key] = value
        used_paths.add(path)
    return _plan(optimizer_name, live, values, listed, ()), used_paths


def _is_in_scope(scopes: list[str], variable: keras.Variable) -> bool:
    """Whether a tree's entry under `scopes` can be this variable.

    The outer scopes are those that were open when the optimizer was built, so they may differ.
    Trees of format version 1 lack the innermost scope, which is the optimizer's name.
    """
    *outer, optimizer_name, _ = variable.path.split("/")
    return scopes in ([], outer) or scopes[-1] == optimizer_name


def _plan(
    optimizer_name: str,
    live: LiveState,
    values: Mapping[str, Any],
    listed: Sequence[Listed],
    stale: Sequence[StateTensor],
) -> LoadPlan:
    """The `stale` tensors are reset unless they are among the values. All other state stays."""
    tensors = file_format.upgraded({key: _as_saved(value) for key, value in values.items()})
    assigned = [item for item in listed if item.key in tensors]
    targets = {tensor.spec.name: tensor for tensor in (*(item.tensor for item in assigned), *stale)}
    # Lists and trees do not record how they were sharded, so assume this optimizer's sharding.
    if ranges := live.tensors.get(SHARD_RANGES.name):
        tensors |= {
            key: SavedTensor.of_variable(variable) for key, variable in ranges.by_key().items()
        }
    saved = StateDict(tensors, max(len(tensor.copies) for tensor in live.tensors.values()))
    try:
        plan = loading.plan_load(targets.values(), saved, VariableMatch.in_order(live.trained))
    except MismatchError as mismatch:
        raise ValueError(f"The state for optimizer '{optimizer_name}' {mismatch}.") from None
    plan.actions += (
        item.variable.note_assignment
        for item in assigned
        if isinstance(item.variable, ListedVariable)
    )
    return plan


def _as_saved(value: Any) -> SavedTensor:
    """Defers the read, so that a tree of another optimizer's variables is not copied at once."""
    return SavedTensor(lambda: np.asarray(value))
