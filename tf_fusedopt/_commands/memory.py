"""Measures this process's peak memory in bytes: the host's through Linux's /proc, or the GPUs'."""

from __future__ import annotations

import ctypes
from pathlib import Path

import tensorflow as tf

_RESET = Path("/proc/self/clear_refs")


def is_measurable() -> bool:
    return _RESET.exists()


def reset_peak() -> int:
    """Resets the peak to the memory now in use, and returns that."""
    _RESET.write_text("5")  # Linux's code for resetting the peak. See `man proc`.
    return peak()


def peak() -> int:
    # VmHWM is the "high-water mark" of resident memory, in KiB.
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


class HostPeak:
    """The growth of resident memory. It is None where a sandbox hides the peak."""

    def __init__(self) -> None:
        self._bytes_at_start = reset_peak() if is_measurable() else None

    def reset(self) -> None:
        if self._bytes_at_start is not None:
            ctypes.CDLL(None).malloc_trim(0)  # Freed memory would still count as resident.
            reset_peak()

    def bytes(self) -> int | None:
        return None if self._bytes_at_start is None else peak() - self._bytes_at_start


class GpuPeak:
    """The peak of TensorFlow's allocator on the fullest GPU, as that decides what fits."""

    def __init__(self, gpus: int) -> None:
        self._devices = [f"GPU:{index}" for index in range(gpus)]

    def reset(self) -> None:
        for device in self._devices:
            tf.config.experimental.reset_memory_stats(device)

    def bytes(self) -> int:
        return max(tf.config.experimental.get_memory_info(name)["peak"] for name in self._devices)
