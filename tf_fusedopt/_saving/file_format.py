"""Converts between a state dict and the arrays of a file. docs/saving.md has the format.

In a state dict, a tensor's name is its "role" (the kind of state) and its variable's index, as in
`momentum_3`. In a file, the tensors that Keras's built-in optimizer has too have numbers as keys,
in Keras's order: "0" is the step count, and "1" the learning rate unless that is a schedule. The
file's header says which tensor each number is.

The "owners" of saved state are the present variables that correspond to the saved run's variables.
"""

from __future__ import annotations

import dataclasses
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np

from tf_fusedopt._backends.formats import Format
from tf_fusedopt._saving.header import Header, damaged
from tf_fusedopt._saving.loading import MismatchError
from tf_fusedopt._saving.parameter_paths import ParameterPaths
from tf_fusedopt._saving.state_dict import GONE, LEARNING_RATE, STEP_COUNT, SavedTensor, StateDict
from tf_fusedopt._state.layout import LOCAL_UPDATES, SHARD_RANGES
from tf_fusedopt._state.specs import name_of

Arrays = Mapping[str, SavedTensor]
_FLOATS = {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}
# The dtypes allowed for an array without a low-precision format, in our files and in Keras's.
_OUR_DTYPES = {"bool", "int32", "int64", *_FLOATS}
_KERAS_DTYPES = {"int8", "int16", "uint8", "uint16", "uint32", "uint64", *_OUR_DTYPES}
_REPLICA = re.compile(r"_replica_\d+$")
_WEIGHT = re.compile(r"(?:training_)?weight_(\d{1,9})")
# Format version 1 stores the parameter groups in these arrays, where version 2 has `groups`. They
# are in the order of `optimizer.variables`.
VERSION_1_GROUPS = ("scales", "group_scales", "group_members")


def from_file(
    header: Header | None, arrays: Arrays, owners: Callable[[], Sequence[Any]]
) -> StateDict:
    """Makes a state dict of a file's arrays, or raises `ValueError` if they are damaged.

    `header` is None for Keras's built-in optimizers, which write none.
    """
    arrays = upgraded(arrays)
    formats = (header and header.formats) or {}
    for key, name in formats.items():
        if key in arrays:
            arrays[key] = arrays[key].in_format(Format[name.upper()])
    for key, array in arrays.items():
        _require_dtype(key, array, _OUR_DTYPES if header else _KERAS_DTYPES)
    if "0" in arrays and arrays["0"].shape != ():
        raise damaged("its step count is not a scalar")
    if header is None:
        return StateDict(arrays, owners=owners)
    _require_keys(header, arrays)
    _require_tables(header, arrays)
    names = {number: name for name, number in numbers_in(header).items()}
    tensors = {names.get(key, key): array for key, array in arrays.items()}
    if len(tensors) < len(arrays) or len(names) < len(header.positional or ()):
        raise damaged("two of its arrays have the same name")
    return StateDict(tensors, header.local_replicas, header, owners)


def to_file(
    state: StateDict, model: keras.Layer | None
) -> tuple[Header | None, dict[str, SavedTensor]]:
    """The header and the arrays to write. The header has the parameter paths in `model`."""
    if (header := state.header) is None:
        return None, dict(state.tensors)
    numbers = numbers_in(header)
    arrays = {numbers.get(key, key): tensor for key, tensor in state.tensors.items()}
    formats = {key: array.format.name.lower() for key, array in arrays.items() if array.format}
    header = dataclasses.replace(header, formats=formats)
    if model is not None and (owners := state.owners()):
        paths = ParameterPaths(model).of(owners)
        paths = ["" if owner is GONE else path for owner, path in zip(owners, paths, strict=True)]
        header = dataclasses.replace(header, places=paths)
    return header, arrays


def numbers_in(header: Header | None) -> dict[str, str]:
    """The key in the file of each tensor that has a number there."""
    order = (header and header.positional) or ()
    return {name_of(role, index): str(number) for number, (role, index) in enumerate(order)}


def owners_in(model: keras.Layer | None, header: Header | None) -> list[Any]:
    """Finds each saved variable in `model`, by the path that the header records.

    An entry is `GONE` if the model has no weight at that path, and None if no path was saved.
    """
    if model is None or header is None or not header.places:
        return []
    weights = ParameterPaths(model).weights
    return [None if path is None else weights.get(path, GONE) for path in header.places]


def is_named(state: StateDict) -> bool:
    """Whether the tensors have names, and no longer the numbers that they had in a file."""
    return "0" not in state.tensors


def named_in_order(state: StateDict, keras_order: Sequence[str]) -> StateDict:
    """Names numbered tensors by Keras's order, for a file whose header does not name them."""
    if (count := sum(map(str.isdigit, state.tensors))) != len(keras_order):
        raise MismatchError(
            f"has {count} variables, and not {len(keras_order)} as this optimizer does, probably "
            "because the optimizer's settings or the trainable layers have changed"
        )
    names = {str(number): name for number, name in enumerate(keras_order)}
    tensors = {names.get(key, key): tensor for key, tensor in state.tensors.items()}
    return dataclasses.replace(state, tensors=tensors)


def step_and_rate_keys(state: StateDict) -> dict[str, str]:
    """The keys of the step count and the learning rate, if `state` has them."""
    keys = (STEP_COUNT, LEARNING_RATE) if is_named(state) else ("0", "1")
    return {
        name: key
        for name, key in zip((STEP_COUNT, LEARNING_RATE), keys, strict=True)
        if key in state.tensors and state.tensors[key].shape == ()
    }


def upgraded(tensors: Arrays) -> dict[str, SavedTensor]:
    """Converts tensors to the present format version. Only this module knows the older ones."""
    tensors = dict(tensors)
    tensors.pop("origin", None)  # Only version 1 has this array, and nothing needs it.
    _, scales, members = (tensors.pop(key, None) for key in VERSION_1_GROUPS)
    if members and scales:
        if len(members.shape) != 2 or scales.shape != (members.shape[1], 2):
            raise damaged(
                "its parameter group arrays 'group_members' and 'group_scales' disagree in shape"
            )
        tensors["groups"] = SavedTensor.holding(np.vstack([members.read(), scales.read().T]))
    return tensors


def upgraded_for(state: StateDict, keras_order: Sequence[str]) -> StateDict:
    """Renames a subclass's first variable, which release 0.3 saved as the learning rate.

    It did so only with a schedule, where that variable comes second in Keras's order.
    """
    order = list(numbers_in(state.header))
    is_misnamed = order[1:2] == [LEARNING_RATE] and "variable_1" in keras_order
    if not is_misnamed or len(order) != len(keras_order):
        return state
    tensors = dict(state.tensors)
    tensors["variable_1"] = tensors.pop(LEARNING_RATE)
    return dataclasses.replace(state, tensors=tensors)


def _require_dtype(key: str, array: SavedTensor, plain_dtypes: set[str]) -> None:
    allowed = {array.format.dtype.name} if array.format else plain_dtypes
    if array.dtype.name not in allowed or not array.dtype.isnative:
        raise damaged(f"its array '{key}' cannot be {array.dtype}, but is stored as that")
    if array.format is Format.REMAINDER and not key.startswith("master_"):
        raise damaged(
            f"its array '{key}' is not a master weight, but is stored as the low 16 bits of one "
            "(the 'remainder' format)"
        )


def _require_keys(header: Header, arrays: Arrays) -> None:
    needed = {"0", *numbers_in(header).values(), *(header.formats or ())}
    if header.built:
        needed.add("exclusions")
        if header.sharding:
            needed.update(map(SHARD_RANGES.key_on, range(header.local_replicas)))
    if missing := needed - arrays.keys():
        raise damaged(f"it lacks its array '{min(missing)[:40]}'")
    # "1" is always allowed: release 0.3 wrote a learning rate that was assigned after a load, even
    # if the header did not list one.
    for key in sorted(arrays.keys() - needed - {"1"}):
        is_unlisted = key.isdigit() and header.positional is not None
        if is_unlisted or _REPLICA.sub("", key) in ("exclusions", SHARD_RANGES.role):
            raise damaged(f"its header does not account for its array '{key}'")


def _require_tables(header: Header, arrays: Arrays) -> None:
    """Checks the dtype and shape of each array whose contents the loading code interprets."""
    shapes = header.shapes
    if shapes is not None:
        variable_count = len(shapes)
    else:
        variable_count = next(iter(arrays["exclusions"].shape), 0) if header.built else 0
    # Each entry is a NumPy dtype kind and a shape, in which None allows any length.
    expected: dict[str, tuple[str, tuple[int | None, ...]]] = {
        "0": ("i", ()),
        # A row has the key and the value of a hyperparameter that was assigned during the run.
        "assigned": ("f", (None, 2)),
        # A row says whether a variable is excluded from weight decay, and from layer adaptation.
        "exclusions": ("b", (variable_count, 2)),
        # A column has a parameter group's members, and then its learning rate and decay scales.
        "groups": ("f", (variable_count + 2, None)),
        LOCAL_UPDATES.role: ("i", ()),
        # A row says where the shard of a variable begins and ends.
        SHARD_RANGES.role: ("i", (variable_count, 2)),
    }
    for key, array in arrays.items():
        name = _REPLICA.sub("", key)
        if name in expected:
            kind, shape = expected[name]
            fits = array.dtype.kind == kind and _has_shape(array, shape)
        elif shapes is not None and (weight := _WEIGHT.fullmatch(name)):
            fits = int(weight[1]) < variable_count and _has_shape(
                array, tuple(shapes[int(weight[1])])
            )
        else:
            continue
        if not fits:
            raise damaged(
                f"its array '{key}' cannot be {array.dtype} of shape {array.shape}, "
                "but is stored as that"
            )
        if name == SHARD_RANGES.role and np.any(np.diff(array.read(), prepend=0) < 0):
            raise damaged(f"its array '{key}' has a shard range that is negative or reversed")


def _has_shape(array: SavedTensor, shape: tuple[int | None, ...]) -> bool:
    if len(array.shape) != len(shape):
        return False
    return all(wanted in (None, found) for found, wanted in zip(array.shape, shape, strict=True))
