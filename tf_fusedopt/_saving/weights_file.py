"""Writes and reads an optimizer's part of a `.keras` or `.weights.h5` file.

Arrays go into the entry that Keras's built-in optimizer would read, or into a second entry beside
it. docs/saving.md has the format.
"""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tf_fusedopt._compat import (
    saving_internals,
)
from tf_fusedopt._saving import file_format, json_fields
from tf_fusedopt._saving.header import Header, damaged, require_known_version
from tf_fusedopt._saving.state_dict import SavedTensor, StateDict

_HEADER, _CHECKSUMS = "header", "checksums"


def write(store: Any, state: StateDict, has_weight_slots: bool) -> None:
    """`has_weight_slots` is whether a slot holds a copy of the weight, like schedule-free's z."""
    header, arrays = file_format.to_file(state, saving_internals.model_in_file())
    checksums = {}

    def put(entry: Any, key: str, value: np.ndarray) -> None:
        entry[key], checksums[key] = value, _checksum(value)

    # Keras's built-in optimizer takes its entry only if that holds exactly its variables.
    if header is None or _suits_keras(header, arrays, has_weight_slots):
        for key in filter(str.isdigit, list(arrays)):
            put(store, key, arrays.pop(key).read())
    if header is not None:
        beside = saving_internals.entry_to_write(store)
        for key, array in arrays.items():
            put(beside, key, array.read())
        put(beside, _HEADER, _as_array(header.to_json()))
        beside[_CHECKSUMS] = _as_array(json.dumps(checksums))


def read(entries: saving_internals.Entries, model: keras.Layer | None) -> StateDict:
    """Raises `ValueError` if the saved state is damaged, or of a later format version."""
    entries = entries.innermost()
    of_keras, beside = entries.readers(beside=False), entries.readers(beside=True)
    readers = beside | of_keras
    if "format_version" in readers:
        version = _readable("format_version", readers.pop("format_version"))
        if version.shape != () or version.dtype.kind not in "iu":
            raise damaged("its format version is no number")
        require_known_version(int(version))
    header = None
    if _HEADER in readers:
        header = Header.from_json(_readable(_HEADER, readers[_HEADER]).tobytes())
    has_checksums = _CHECKSUMS in readers or (header and header.format_version > 1)
    expected = _checksums_in(readers) if has_checksums else None
    arrays = {}
    for key, reader in readers.items():
        value = _readable(key, reader)
        if expected is not None and expected.get(key) != _checksum(value):
            raise damaged(f"its array '{key}' is not what was written")
        arrays[key] = SavedTensor.checked(value, reader)
    arrays.pop(_HEADER, None)
    owners = file_format.owners_in(model, header)
    return file_format.from_file(header, arrays, lambda: owners)


def _suits_keras(header: Header, arrays: file_format.Arrays, has_weight_slots: bool) -> bool:
    is_spread = header.sharding or header.own_slots or (header.replicas > 1 and header.mid_window)
    has_8_bits = any(array.format.has_blocks for array in arrays.values())
    # Before the first update such a slot is not set. Keras would take 0, and lose the weights.
    is_unset = has_weight_slots and arrays["0"].read() < header.window
    return not (is_spread or has_8_bits or is_unset)


def _checksums_in(readers: dict[str, Callable[[], Any]]) -> Mapping[str, int]:
    try:
        expected = json_fields.parse(_readable(_CHECKSUMS, readers.pop(_CHECKSUMS)).tobytes())
    except (KeyError, json_fields.RecordError):
        raise damaged("its checksums cannot be read") from None
    if missing := expected.keys() - readers.keys():
        raise damaged(f"it lacks its array '{min(missing)}'")
    return expected


def _readable(key: str, reader: Callable[[], Any]) -> np.ndarray:
    try:
        value = np.asarray(reader())
    except (OSError, KeyError, TypeError, ValueError) as error:
        raise damaged(f"its array '{key}' cannot be read ({error})") from None
    if value.dtype.hasobject:
        raise damaged(f"its array '{key}' holds no numbers")
    return value


def _checksum(value: np.ndarray) -> int:
    return zlib.crc32(np.ravel(value).view(np.uint8).data)


def _as_array(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)
