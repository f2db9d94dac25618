"""The GPUs of the machine that builds, and which CUDA can serve them."""

from __future__ import annotations

import re
from typing import NamedTuple

from custom_ops.builder.compiler import BuildError, run

# The first with __grid_constant__ and 32 KB of arguments. Only CUDA 12 knows it.
OLDEST_ARCHITECTURE = 70
# From which release on a build needs which driver. Minor releases share a driver, except that the
# kernels take 32 KB of arguments from 12.1 on.
_FIRST_DRIVERS = {(12, 0): 525, (12, 1): 530, (13, 0): 580}
_OLDEST_ARCHITECTURES = {12: OLDEST_ARCHITECTURE, 13: 75}


class Gpu(NamedTuple):
    architecture: int  # Such as 86 for sm_86.
    driver: int  # Such as 580.

    def runs(self, release: str) -> bool:
        """Whether it can run what CUDA `release`, such as "12.9", compiles."""
        major, minor = map(int, release.split("."))
        driver = _FIRST_DRIVERS[max(each for each in _FIRST_DRIVERS if each <= (major, minor))]
        return self.driver >= driver and self.architecture >= _OLDEST_ARCHITECTURES[major]


def present_gpus() -> list[Gpu]:
    """Those that some build can serve."""
    try:
        listed = run(["nvidia-smi", "--query-gpu=compute_cap,driver_version", "--format=csv"])
    except (BuildError, OSError):
        return []
    rows = re.findall(r"^(\d+)\.(\d), (\d+)", listed, re.MULTILINE)
    gpus = {Gpu(int(major + minor), int(driver)) for major, minor, driver in rows}
    return sorted(gpu for gpu in gpus if gpu.runs("12.0"))
