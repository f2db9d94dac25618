"""Writes and reads an optimizer's part of a `.keras` or `.weights.h5` file.

The state has two entries (HDF5 groups) in the file. Keras's built-in optimizer reads the first,
whose keys are numbers, with "0" for the step count. All other arrays, a JSON header and the
checksums go into a second entry beside it. docs/saving.md has the format.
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
    """Writes `state` to `store`, the entry that Keras has opened for the optimizer.

    `has_weight_slots` is whether a slot holds a copy of the weight, as in schedule-free optimizers.
    """
    header, arrays = file_format.to_file(state, saving_internals.model_in_file())
    checksums = {}

    def put(entry: Any, key: str, value: np.ndarray) -> None:
        entry[key], checksums[key] = value, _checksum(value)

    # The first entry stays empty unless Keras's built-in optimizer could resume from it.
    if header is None or _suits_keras(header, arrays, has_weight_slots):
        for key in filter(str.isdigit, list(arrays)):
            put(store, key, arrays.pop(key).read())
    if header is not None:
        second_entry = saving_internals.entry_to_write(store)
        for key, array in arrays.items():
            put(second_entry, key, array.read())
        put(second_entry, _HEADER, _as_array(header.to_json()))
        second_entry[_CHECKSUMS] = _as_array(json.dumps(checksums))


def read(entries: saving_internals.Entries, model: keras.Layer | None) -> StateDict:
    """Raises `ValueError` if the saved state is damaged, or of a later format version."""
    entries = entries.innermost()
    first_entry, second_entry = entries.readers(beside=False), entries.readers(beside=True)
    readers = second_entry | first_entry
    if "format_version" in readers:
        version = _readable("format_version", readers.pop("format_version"))
        if version.shape != () or version.dtype.kind not in "iu":
            raise damaged("its format version is not an integer")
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
            raise damaged(
                f"its array '{key}' is not what was written (its checksum does not match)"
            )
        arrays[key] = SavedTensor.checked(value, reader)
    arrays.pop(_HEADER, None)
    owners = file_format.owners_in(model, header)
    return file_format.from_file(header, arrays, lambda: owners)


def _suits_keras(header: Header, arrays: file_format.Arrays, has_weight_slots: bool) -> bool:
    """Whether Keras's built-in optimizer could resume from the numbered arrays alone."""
    is_per_replica = (
        header.sharding or header.own_slots or (header.replicas > 1 and header.mid_window)
    )
    has_8_bits = any(array.format.has_blocks for array in arrays.values())
    # A slot that copies the weight is still 0 before the first update, which takes `header.window`
    # accumulation steps. Keras would load that 0, and lose the weights.
    is_unset = has_weight_slots and arrays["0"].read() < header.window
    return not (is_per_replica or has_8_bits or is_unset)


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
        raise damaged(f"its array '{key}' is not numeric")
    return value


def _checksum(value: np.ndarray) -> int:
    return zlib.crc32(np.ravel(value).view(np.uint8).data)


def _as_array(text: str) -> np.ndarray:
    return np.frombuffer(text.encode(), np.uint8)
