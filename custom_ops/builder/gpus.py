"""The GPUs of the machine that builds, and which CUDA can serve them."""

from __future__ import annotations

import re
import sys
from typing import NamedTuple

from custom_ops.builder.compiler import BuildError, run

# The first with __grid_constant__ and 32 KB of arguments. Only CUDA 12 knows it.
OLDEST_ARCHITECTURE = 70
# From which release on a build needs which driver. Minor releases share a driver, except that the
# kernels take 32 KB of arguments from 12.1 on.
_FIRST_DRIVERS = {(12, 0): 525, (12, 1): 530, (13, 0): 580}
_OLDEST_ARCHITECTURES = {12: OLDEST_ARCHITECTURE, 13: 75}
# Prints the latest CUDA that the driver's library supports, such as 13000, if that library works.
_ASK_THE_LIBRARY = """
import ctypes
library, version = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
if library.cuInit(0) == 0 and library.cuDriverGetVersion(ctypes.byref(version)) == 0:
    print("CUDA", version.value)
"""


class Gpu(NamedTuple):
    architecture: int  # Such as 86 for sm_86.
    driver: int  # Such as 580.

    def runs(self, release: str) -> bool:
        """Whether it can run what CUDA `release`, such as "12.9", compiles."""
        major, minor = map(int, release.split("."))
        return (
            self.driver >= _first_driver(major, minor)
            and self.architecture >= _OLDEST_ARCHITECTURES[major]
        )


def present_gpus() -> list[Gpu]:
    """Those that some build can serve."""
    try:
        listed = run(["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv"])
    except (BuildError, OSError):
        return []
    rows = re.findall(r"^(\d+)\.(\d), (\d+)", listed, re.MULTILINE)
    loaded = _driver_of_the_library() if rows else 0
    gpus = {Gpu(int(major + minor), max(int(driver), loaded)) for major, minor, driver in rows}
    return sorted(gpu for gpu in gpus if gpu.runs("12.0"))


def _first_driver(major: int, minor: int) -> int:
    drivers = (driver for release, driver in _FIRST_DRIVERS.items() if release <= (major, minor))
    return max(drivers, default=0)


def _driver_of_the_library() -> int:
    """The least that it stands for, or 0.

    nvidia-smi names the kernel's module. A container may bring a later, forward-compatible library.
    """
    try:  # In a process of its own, which lets go of the GPUs again.
        printed = run([sys.executable, "-I", "-S", "-c", _ASK_THE_LIBRARY])
    except BuildError:
        return 0
    found = re.search(r"^CUDA (\d+)$", printed, re.MULTILINE)
    return _first_driver(int(found[1]) // 1000, int(found[1]) % 1000 // 10) if found else 0
