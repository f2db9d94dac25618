"""Lists and loads state in Keras's two in-memory forms.

One is the flat list of `optimizer.variables` and `set_weights`. The other is the state tree, the
nested dict of `model.get_state_tree`.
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

    The list may end after the state that Keras's built-in optimizer has too, or before the optional
    tensors.
    """
    listed, of_keras = listed_in(live), len(live.keras_order)
    keys = [item.key for item in listed]
    required = sum(not item.tensor.spec.is_optional for item in listed)
    if len(values) == required + 3 and np.asarray(values[-1]).dtype == bool:
        keys[required:] = file_format.VERSION_1_GROUPS
    if len(values) not in (len(keys), required):
        if len(values) > of_keras:
            warnings.warn(
                f"Optimizer '{optimizer_name}' has {len(listed)} variables, but got {len(values)}. "
                f"It takes the first {of_keras}, and ignores the rest, which were saved with other "
                "dtypes, parameter groups or replicas. A `.weights.h5` file can convert those.",
                stacklevel=3,
            )
        keys = keys[:of_keras]
    # A whole list replaces the run, so nothing may stay that belongs to the earlier gradients.
    stale = [
        tensor
        for tensor in live.saved_tensors.values()
        if len(values) >= of_keras and (tensor.spec.per_replica or tensor.spec.is_optional)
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
    of_keras = {item.variable.path: item.key for item in listed}
    values, taken = {}, set()
    for path, value in by_path.items():
        *scopes, name = path.split("/")
        found = by_name.get(re.sub(r"^variable_\d+$", "variable", name))  # Keras numbers these.
        if path in of_keras:
            key = of_keras[path]
        elif found and _is_in_scope(scopes, found.variable):
            key = found.key
        elif name in file_format.VERSION_1_GROUPS and "groups" in live.tensors:
            key = name
        else:
            continue
        values[key] = value
        taken.add(path)
    return _plan(optimizer_name, live, values, listed, ()), taken


def _is_in_scope(scopes: list[str], variable: keras.Variable) -> bool:
    """Whether a tree's entry under `scopes` can be this variable.

    Keras puts a slot under the name scopes that were open at the build.

    Trees of format version 1 lack the optimizer's name.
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
    if ranges := live.tensors.get(SHARD_RANGES.name):  # A list's shards are taken to be ours.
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
    """A tree may hold the variables of another optimizer, which are read one at a time."""
    return SavedTensor(lambda: np.asarray(value))
