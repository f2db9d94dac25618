"""The files of a checkpoint. docs/saving.md has the format.

A checkpoint is a numbered folder, and is complete once it holds a manifest, which is written last
and appears in one move.
"""

from __future__ import annotations

import contextlib
import hashlib
import json
import os
import re
import shutil
import zipfile
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

import numpy as np

from tf_fusedopt._keras.checkpoint.manifest import parse_manifest
from tf_fusedopt._saving.header import FORMAT_VERSION
from tf_fusedopt._saving.json_fields import RecordError

_MANIFEST = "manifest.json"
_FOLDER = re.compile(r"tf_fusedopt-(\d+)")


def _numbered(directory: Path) -> list[tuple[int, Path]]:
    found = ((_FOLDER.fullmatch(path.name), path) for path in directory.glob("*"))
    return sorted((int(match[1]), path) for match, path in found if match)


def is_complete(folder: Path) -> bool:
    return (folder / _MANIFEST).exists()


def complete(directory: Path) -> list[int]:
    return [number for number, path in _numbered(directory) if is_complete(path)]


def folder_of(directory: Path, number: int) -> Path:
    return directory / f"tf_fusedopt-{number:06}"


def make_room(directory: Path) -> int:
    """Removes what interrupted saves have left, which may fill the disk. Gives the next number."""
    directory.mkdir(parents=True, exist_ok=True)
    folders = _numbered(directory)
    for _, path in folders:
        if not is_complete(path):
            discard(path)
    return folders[-1][0] + 1 if folders else 1


def claim(folder: Path) -> bool:
    """Creates the folder. Of the processes that share a directory, only one gets True."""
    try:
        folder.mkdir()
    except FileExistsError:
        return False
    return True


def discard(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if folder.is_symlink():  # The link's target belongs to another run, so it stays.
            folder.unlink()
        else:
            (folder / _MANIFEST).unlink(missing_ok=True)
            shutil.rmtree(folder)


def _file_of(folder: Path, rank: int) -> Path:
    return folder / f"rank-{rank}.npz"


def digest_of(array: np.ndarray) -> str:
    return hashlib.sha256(np.ravel(array).view(np.uint8).data).hexdigest()


@contextlib.contextmanager
def _durable(path: Path) -> Iterator[IO[bytes]]:
    with open(path, "wb") as file:
        yield file
        file.flush()
        os.fsync(file.fileno())


def _digest_of_archive(archive: zipfile.ZipFile) -> str:
    """Hashes the archive's list of contents, whose checksums stand for the arrays."""
    listed = [(member.filename, member.CRC) for member in archive.infolist()]
    return hashlib.sha256(json.dumps(listed).encode()).hexdigest()


def write_arrays(
    folder: Path, rank: int, arrays: Iterable[tuple[str, np.ndarray]]
) -> tuple[int, str]:
    """Writes a rank's file, one array in memory at a time. Returns its size and its digest."""
    with _durable(_file_of(folder, rank)) as file, zipfile.ZipFile(file, "w") as archive:
        for name, array in arrays:
            # NumPy's format has no bfloat16.
            stored = array.view(np.uint16) if array.dtype.name == "bfloat16" else array
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, stored, allow_pickle=False)
    return _file_of(folder, rank).stat().st_size, _digest_of_archive(archive)


def commit(folder: Path, manifest: dict[str, Any]) -> None:
    """Completes the checkpoint by writing its manifest."""
    # With separate directories ("apart"), this process cannot see the others' files.
    _require_files(folder, manifest, range(0 if manifest["apart"] else len(manifest["sizes"])))
    with _durable(folder / "manifest.partial") as file:
        file.write(json.dumps({"format_version": FORMAT_VERSION, **manifest}).encode())
    _sync(folder)
    (folder / "manifest.partial").replace(folder / _MANIFEST)
    _sync(folder)
    _sync(folder.parent)


def discard_others(folder: Path) -> None:
    for _, other in _numbered(folder.parent):
        if other != folder:
            discard(other)


def _sync(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _require_files(folder: Path, manifest: dict[str, Any], ranks: range) -> None:
    for rank in ranks:
        path, size = _file_of(folder, rank), manifest["sizes"][rank]
        if not path.exists():
            raise FileNotFoundError(f"The checkpoint's file {path} is missing.")
        if path.stat().st_size != size:
            raise OSError(f"{path} is damaged: it has {path.stat().st_size} bytes, and not {size}.")


class Reader(contextlib.ExitStack):
    """Reads the arrays of one checkpoint, and closes its files on exit."""

    def __init__(self, folder: Path, own_ranks: range, replicas: int) -> None:
        """`own_ranks` are this process's ranks, and `replicas` is the world size."""
        super().__init__()
        self._folder = folder
        self._archives: dict[int, zipfile.ZipFile] = {}
        try:
            self.manifest = parse_manifest((folder / _MANIFEST).read_bytes())
        except RecordError as error:
            raise self.damaged(str(error)) from None
        # "apart" is 0 for a shared directory, and otherwise the number of replicas per process.
        saved, self.ranks_per_directory = len(self.manifest["sizes"]), self.manifest.get("apart", 0)
        is_same_layout = (saved, self.ranks_per_directory) == (replicas, len(own_ranks))
        if self.ranks_per_directory and not is_same_layout:
            raise ValueError(
                f"The checkpoint's {saved} replicas were saved in separate directories, "
                f"{self.ranks_per_directory} per process. Restore it with the same numbers of "
                "replicas and processes, and give each process its own directory."
            )
        # The ranks whose files are in this folder.
        self.ranks = own_ranks if self.ranks_per_directory else range(saved)
        _require_files(folder, self.manifest, self.ranks)

    def damaged(self, how: str) -> OSError:
        return OSError(f"{self._folder / _MANIFEST} is damaged: {how}.")

    def read(self, rank: int, name: str, dtype: Any = None) -> np.ndarray:
        """Reads an array. One that a rank's file omits is the same as the first rank's."""
        try:
            if rank not in self._archives:
                self._archives[rank] = self._open(rank)
            if rank > self.ranks[0] and f"{name}.npy" not in self._archives[rank].NameToInfo:
                return self.read(self.ranks[0], name, dtype)
            with self._archives[rank].open(f"{name}.npy") as member:
                array = np.lib.format.read_array(member, allow_pickle=False)
                member.read()  # The checksum is compared at the end.
        except (zipfile.BadZipFile, ValueError, KeyError, EOFError) as error:
            raise OSError(f"{_file_of(self._folder, rank)} is damaged: {error}") from None
        wanted = np.dtype(dtype or array.dtype)
        if array.dtype != (np.uint16 if wanted.name == "bfloat16" else wanted):
            raise self.damaged(f"{name} is stored as {array.dtype}, and not as {wanted}")
        return array.view(wanted)

    def _open(self, rank: int) -> zipfile.ZipFile:
        path, digests = _file_of(self._folder, rank), self.manifest.get("digests")
        archive = self.enter_context(zipfile.ZipFile(path))
        # The first release wrote no digests.
        if digests and _digest_of_archive(archive) != digests[rank]:
            raise OSError(f"{path} is not the file that rank {rank} wrote for this checkpoint.")
        return archive
