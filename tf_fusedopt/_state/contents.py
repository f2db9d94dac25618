"""Checks the arrays that a file holds of an optimizer against their header, before any is used."""

from __future__ import annotations

import re
from collections.abc import Mapping

import numpy as np

from tf_fusedopt._ops.formats import Format
from tf_fusedopt._state.header import Header, damaged
from tf_fusedopt._state.layout import SPANS
from tf_fusedopt._state.saved import Array

_FLOATS = {"float16", "bfloat16", "float32", "float64", "complex64", "complex128"}
_OUR_DTYPES = {"bool", "int32", "int64", *_FLOATS}  # Of an array that is not narrow.
_STOCK_DTYPES = {"int8", "int16", "uint8", "uint16", "uint32", "uint64", *_OUR_DTYPES}
_REPLICA = re.compile(r"_replica_\d+$")
_WEIGHT = re.compile(r"(?:training_)?weight_(\d{1,9})")


def checked_arrays(header: Header | None, arrays: Mapping[str, Array]) -> dict[str, Array]:
    """As the present format version has them. Raises `ValueError` if they are damaged."""
    kept = _upgraded(arrays)
    for key, array in kept.items():
        _require_dtype(header, key, array)
    if "0" in kept and kept["0"].shape != ():
        raise damaged("its step count is no number")
    if header is not None:
        _require_keys(header, kept)
        _require_tables(header, kept)
    return kept


def _upgraded(arrays: Mapping[str, Array]) -> dict[str, Array]:
    """Version 1 has three arrays for the groups, and one that nothing reads any more."""
    kept = dict(arrays)
    _, _, members, scales = (
        kept.pop(key, None) for key in ("origin", "scales", "group_members", "group_scales")
    )
    if members and scales:
        if len(members.shape) != 2 or scales.shape != (members.shape[1], 2):
            raise damaged("its groups' members and scales do not match")
        kept["groups"] = Array.holding(np.vstack([members.read(), scales.read().T]))
    return kept


def _require_dtype(header: Header | None, key: str, array: Array) -> None:
    format, allowed = Format.FLOAT32, _STOCK_DTYPES
    if header is not None:
        format = Format[(header.formats or {}).get(key, "float32").upper()]
        allowed = {format.dtype.name} if format else _OUR_DTYPES
    if array.dtype.name not in allowed or not array.dtype.isnative:
        raise damaged(f"its array '{key}' cannot be {array.dtype}")
    if format is Format.REMAINDER and not key.startswith("master_"):
        raise damaged(f"its array '{key}' is no master")


def _require_keys(header: Header, arrays: Mapping[str, Array]) -> None:
    needed = {"0", *map(str, range(len(header.positional or ()))), *(header.formats or ())}
    if header.built:
        needed.add("exclusions")
        if header.sharding:
            needed.update(SPANS.name_on(p) or "" for p in range(header.local_replicas))
    if missing := needed - arrays.keys():
        raise damaged(f"it lacks its array '{min(missing)[:40]}'")
    for key in sorted(arrays.keys() - needed - {"1"}):  # A rate may be assigned after a load.
        is_unlisted = key.isdigit() and header.positional is not None
        if is_unlisted or _REPLICA.sub("", key) in ("exclusions", SPANS.role):
            raise damaged(f"its header does not account for its array '{key}'")


def _require_tables(header: Header, arrays: Mapping[str, Array]) -> None:
    """Those that are read, and not just assigned to a variable of a known shape."""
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
        "updates_in_round": ("i", ()),
        SPANS.role: ("i", (count, 2)),
    }
    for key, array in arrays.items():
        role = _REPLICA.sub("", key)
        if role in forms:
            kind, shape = forms[role]
            fits = array.dtype.kind == kind and _has_shape(array, shape)
        elif shapes is not None and (weight := _WEIGHT.fullmatch(role)):
            fits = int(weight[1]) < count and _has_shape(array, tuple(shapes[int(weight[1])]))
        else:
            continue
        if not fits:
            raise damaged(f"its array '{key}' cannot be {array.dtype} of shape {array.shape}")
        if role == SPANS.role and np.any(np.diff(array.read(), prepend=0) < 0):
            raise damaged(f"a piece in its array '{key}' ends before it begins")


def _has_shape(array: Array, shape: tuple[int | None, ...]) -> bool:
    if len(array.shape) != len(shape):
        return False
    return all(wanted in (None, found) for found, wanted in zip(array.shape, shape, strict=True))
