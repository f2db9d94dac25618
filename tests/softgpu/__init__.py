"""Reads the software GPU's counters, in a process that `python -m tests.softgpu` started."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import json
import os
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field


@dataclass
class Counts:
    """Over all devices of this process. README.md lists the names of the totals."""

    totals: Counter[str] = field(default_factory=Counter)
    kernels: Counter[str] = field(default_factory=Counter)
    kernels_in_graphs: Counter[str] = field(default_factory=Counter)  # A part of `kernels`.

    @property
    def our_launches(self) -> int:
        return _ours_among(self.kernels)

    @property
    def our_launches_in_graphs(self) -> int:
        return _ours_among(self.kernels_in_graphs)


def is_in_use() -> bool:
    return "SOFTGPU_LIBRARY" in os.environ


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Fills in its result as the block ends."""
    before, result = _counts_so_far(), Counts()
    yield result
    for name, after in vars(_counts_so_far()).items():
        setattr(result, name, after - getattr(before, name))


def skip_above(size: int | None) -> None:
    """Launches of more threads, and copies of more words, are counted but not done."""
    library().softgpu_skip_above(ctypes.c_int64(-1 if size is None else size))


def trace(on: bool) -> None:
    """Prints each launch to stderr, with its blocks, instructions and bytes."""
    library().softgpu_trace(ctypes.c_bool(on))


@contextlib.contextmanager
def losing_graph_updates() -> Iterator[None]:
    """A planted fault: a CUDA graph keeps the arguments that it was made with."""
    library().softgpu_lose_graph_updates(True)
    try:
        yield
    finally:
        library().softgpu_lose_graph_updates(False)


def _ours_among(kernels: Counter[str]) -> int:
    return sum(count for kernel, count in kernels.items() if "fusedopt" in kernel)


def _counts_so_far() -> Counts:
    return Counts(*map(Counter, json.loads(library().softgpu_counters())))


@functools.cache
def library() -> ctypes.CDLL:
    """It has CUDA's functions too."""
    if not is_in_use():
        raise RuntimeError("There is no software GPU. Start this under `python -m tests.softgpu`.")
    loaded = ctypes.CDLL(os.environ["SOFTGPU_LIBRARY"])
    loaded.softgpu_counters.restype = ctypes.c_char_p
    return loaded
