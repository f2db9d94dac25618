"""Measures this process's peak resident memory, in bytes, through Linux's /proc."""

from __future__ import annotations

from pathlib import Path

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
