"""This process's resident memory, in bytes."""

from __future__ import annotations

from pathlib import Path


def reset_peak() -> int:
    """Returns the memory in use."""
    Path("/proc/self/clear_refs").write_text("5")
    return peak()


def peak() -> int:
    return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])
