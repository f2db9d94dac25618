"""Gets nvcc for a machine that has none: NVIDIA's wheels, or else conda-forge's package."""

from __future__ import annotations

import shutil
from collections.abc import Sequence
from importlib import metadata, util

from custom_ops.builder import conda_forge
from custom_ops.builder.compiler import SOURCE_ROOT, BuildError
from custom_ops.builder.gpus import Gpu

# NVIDIA's wheels of CUDA 12 hold no nvcc.
_OF_WHEELS, _OF_CONDA = "13.0", ("12.9", "12.0")
_WHEELS = SOURCE_ROOT.parent / "requirements" / "nvcc.txt"


def requirements_for(gpus: Sequence[Gpu]) -> list[str]:
    """What pip must put into the build's environment, for `downloaded_nvcc` to find one."""
    if _release_for(gpus) != _OF_WHEELS:
        return ["py-rattler"]
    return [line for line in _WHEELS.read_text().splitlines() if line and line[0] != "#"]


def downloaded_nvcc(gpus: Sequence[Gpu]) -> str | None:
    release = _release_for(gpus)
    if release == _OF_WHEELS:
        wheel = next(iter(metadata.distributions(name="nvidia-cuda-nvcc")), None)
        return shutil.which(str(wheel.locate_file("nvidia/cu13/bin/nvcc"))) if wheel else None
    if not util.find_spec("rattler"):
        return None
    try:
        home = conda_forge.install(f"cuda-{release}", [f"cuda-nvcc-impl={release}"])
    except Exception as error:  # Rattler's errors share no other base.
        raise BuildError(
            f"This machine's driver and GPUs need nvcc of CUDA {release}, and fetching it from "
            f"conda-forge failed: {error}\nInstall that toolkit and name it in CUDA_HOME, or set "
            "TF_FUSEDOPT_CUDA=0 to build for the CPU only."
        ) from None
    return str(home / "bin/nvcc")


def _release_for(gpus: Sequence[Gpu]) -> str:
    releases = (_OF_WHEELS, *_OF_CONDA)
    return next(release for release in releases if all(gpu.runs(release) for gpu in gpus))
