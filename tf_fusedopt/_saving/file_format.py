"""Converts between a state dict and the arrays of a file. docs/saving.md has the format.

A file numbers the tensors that Keras's built-in optimizer has too, in Keras's order. Its header
says which tensor each number is.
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
_OUR_DTYPES = {"bool", "int32", "int64", *_FLOATS}  # Of an array that has no low precision.
_KERAS_DTYPES = {"int8", "int16", "uint8", "uint16", "uint32", "uint64", *_OUR_DTYPES}
_REPLICA = re.compile(r"_replica_\d+$")
_WEIGHT = re.compile(r"(?:training_)?weight_(\d{1,9})")
# What version 1 has in the place of `groups`, in the order of its `optimizer.variables`.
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
        raise damaged("its step count is no number")
    if header is None:
        return StateDict(arrays, owners=owners)
    _require_keys(header, arrays)
    _require_tables(header, arrays)
    names = {number: name for name, number in numbers_in(header).items()}
    tensors = {names.get(key, key): array for key, array in arrays.items()}
    if len(tensors) < len(arrays) or len(names) < len(header.positional or ()):
        raise damaged("two of its arrays have one name")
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
    """For each saved variable: the weight at its path, `GONE`, or None if it has no path."""
    if model is None or header is None or not header.places:
        return []
    weights = ParameterPaths(model).weights
    return [None if path is None else weights.get(path, GONE) for path in header.places]


def is_named(state: StateDict) -> bool:
    return "0" not in state.tensors


def named_in_order(state: StateDict, keras_order: Sequence[str]) -> StateDict:
    """Names the numbered tensors of a file without a list of roles, by Keras's order."""
    if (count := sum(map(str.isdigit, state.tensors))) != len(keras_order):
        raise MismatchError(f"has {count} variables, and not {len(keras_order)}")
    names = {str(number): name for number, name in enumerate(keras_order)}
    tensors = {names.get(key, key): tensor for key, tensor in state.tensors.items()}
    return dataclasses.replace(state, tensors=tensors)


def head_keys(state: StateDict) -> dict[str, str]:
    """The keys of the step count and the learning rate (the "head"), of those that `state` has."""
    keys = (STEP_COUNT, LEARNING_RATE) if is_named(state) else ("0", "1")
    return {
        name: key
        for name, key in zip((STEP_COUNT, LEARNING_RATE), keys, strict=True)
        if key in state.tensors and state.tensors[key].shape == ()
    }


def upgraded(tensors: Arrays) -> dict[str, SavedTensor]:
    """Converts tensors to the present format version. No other code knows the older ones."""
    tensors = dict(tensors)
    tensors.pop("origin", None)
    _, scales, members = (tensors.pop(key, None) for key in VERSION_1_GROUPS)
    if members and scales:
        if len(members.shape) != 2 or scales.shape != (members.shape[1], 2):
            raise damaged("its groups' members and scales do not match")
        tensors["groups"] = SavedTensor.holding(np.vstack([members.read(), scales.read().T]))
    return tensors


def _require_dtype(key: str, array: SavedTensor, plain_dtypes: set[str]) -> None:
    allowed = {array.format.dtype.name} if array.format else plain_dtypes
    if array.dtype.name not in allowed or not array.dtype.isnative:
        raise damaged(f"its array '{key}' cannot be {array.dtype}")
    if array.format is Format.REMAINDER and not key.startswith("master_"):
        raise damaged(
            f"its array '{key}' has the 'remainder' format, which only master weights can have"
        )


def _require_keys(header: Header, arrays: Arrays) -> None:
    needed = {"0", *numbers_in(header).values(), *(header.formats or ())}
    if header.built:
        needed.add("exclusions")
        if header.sharding:
            needed.update(map(SHARD_RANGES.key_on, range(header.local_replicas)))
    if missing := needed - arrays.keys():
        raise damaged(f"it lacks its array '{min(missing)[:40]}'")
    # Release 0.3 wrote a learning rate that was assigned after a load, whatever the header said.
    for key in sorted(arrays.keys() - needed - {"1"}):
        is_unlisted = key.isdigit() and header.positional is not None
        if is_unlisted or _REPLICA.sub("", key) in ("exclusions", SHARD_RANGES.role):
            raise damaged(f"its header does not account for its array '{key}'")


def _require_tables(header: Header, arrays: Arrays) -> None:
    """Checks the arrays that loading reads, and does not just assign to a variable."""
    shapes = header.shapes
    if shapes is not None:
        count = len(shapes)
    else:
        count = next(iter(arrays["exclusions"].shape), 0) if header.built else 0
    forms: dict[str, tuple[str, tuple[int | None, ...]]] = {
        "0": ("i", ()),
        "assigned": ("f", (None, 2)),
        "exclusions": ("b", (count, 2)),
        "groups": ("f", (count + 2, None)),
        LOCAL_UPDATES.role: ("i", ()),
        SHARD_RANGES.role: ("i", (count, 2)),
    }
    for key, array in arrays.items():
        name = _REPLICA.sub("", key)
        if name in forms:
            kind, shape = forms[name]
            fits = array.dtype.kind == kind and _has_shape(array, shape)
        elif shapes is not None and (weight := _WEIGHT.fullmatch(name)):
            fits = int(weight[1]) < count and _has_shape(array, tuple(shapes[int(weight[1])]))
        else:
            continue
        if not fits:
            raise damaged(f"its array '{key}' cannot be {array.dtype} of shape {array.shape}")
        if name == SHARD_RANGES.role and np.any(np.diff(array.read(), prepend=0) < 0):
            raise damaged(f"a shard in its array '{key}' ends before it begins")


def _has_shape(array: SavedTensor, shape: tuple[int | None, ...]) -> bool:
    if len(array.shape) != len(shape):
        return False
    return all(wanted in (None, found) for found, wanted in zip(array.shape, shape, strict=True))
