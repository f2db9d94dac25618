"""An optimizer's entries in a `.keras` or `.weights.h5` file. docs/saving.md has the format."""

from __future__ import annotations

import json
import zlib
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np

from tf_fusedopt import _compat_saving
from tf_fusedopt._state import records
from tf_fusedopt._state.contents import checked_arrays
from tf_fusedopt._state.header import Header, damaged, require_known_version
from tf_fusedopt._state.saved import Array, SavedState, owners_within

_HEADER, _CHECKSUMS = "header", "checksums"


def write(store: Any, saved: SavedState) -> None:
    header = saved.header_within(_compat_saving.model_in_file())
    arrays, checksums = dict(saved.arrays), {}

    def put(entry: Any, key: str, value: np.ndarray) -> None:
        entry[key], checksums[key] = value, _checksum(value)

    # A stock optimizer takes Keras's entry only if that holds exactly its variables.
    if header is None or _suits_stock(saved, header):
        for key in filter(str.isdigit, list(arrays)):
            put(store, key, arrays.pop(key).read())
    if header is not None:
        beside = _compat_saving.entry_to_write(store)
        for key, array in arrays.items():
            put(beside, key, array.read())
        put(beside, _HEADER, _as_array(header.to_json()))
        beside[_CHECKSUMS] = _as_array(json.dumps(checksums))


def read(entries: _compat_saving.Entries, model: keras.Layer | None) -> SavedState:
    """Raises `ValueError` if it is damaged, or of a later version."""
    entries = entries.innermost()
    kerass, beside = entries.readers(beside=False), entries.readers(beside=True)
    readers = beside | kerass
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
        arrays[key] = Array.checked(value, reader)
    arrays.pop(_HEADER, None)
    owners = owners_within(model, header)
    return SavedState(header, checked_arrays(header, arrays), lambda: owners)


def _suits_stock(saved: SavedState, header: Header) -> bool:
    is_spread = header.sharding or header.own_slots or (header.replicas > 1 and header.mid_window)
    in_blocks = any(saved.format_of(key).has_blocks for key in header.formats or ())
    # Keras's schedule-free rule would take a z that is not set yet for 0, and lose the weights.
    lacks_z = "mean_count" in saved.arrays and saved.arrays["0"].read() < header.window
    return not (is_spread or in_blocks or lacks_z)


def _checksums_in(readers: dict[str, Callable[[], Any]]) -> Mapping[str, int]:
    try:
        expected = records.parse(_readable(_CHECKSUMS, readers.pop(_CHECKSUMS)).tobytes())
    except (KeyError, records.RecordError):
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
