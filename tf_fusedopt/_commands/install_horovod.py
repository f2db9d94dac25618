"""Builds Horovod's last release against the installed TensorFlow, and installs it.

That release predates today's TensorFlow and compilers, so horovod.patch is applied first.
"""

from __future__ import annotations

import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
import tarfile
import tempfile
from collections.abc import Mapping
from importlib import metadata
from pathlib import Path

import tensorflow as tf

_VERSION = "0.28.1"
_SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
_CUDA_MAJOR = 12  # Every TensorFlow that we support uses this CUDA version.
_PATCH = Path(__file__).with_name("horovod.patch")
_BUILD_REQUIREMENTS = ("setuptools>=77", "wheel", "packaging", "cloudpickle", "psutil", "pyyaml")

# Gloo is always built. An NCCL build also includes MPI, if MPI is found.
BACKENDS = {
    "gloo": {"HOROVOD_WITHOUT_MPI": "1"},
    "mpi": {"HOROVOD_WITH_MPI": "1"},
    "nccl": {"HOROVOD_GPU_OPERATIONS": "NCCL"},
}
_SETTINGS = {
    "HOROVOD_WITH_TENSORFLOW": "1",
    "HOROVOD_WITHOUT_PYTORCH": "1",
    "HOROVOD_WITHOUT_MXNET": "1",
    "CMAKE_POLICY_VERSION_MINIMUM": "3.5",  # CMake 4 refuses Gloo's older minimum.
}


class InstallError(RuntimeError):
    pass


def install(backend: str | None) -> None:
    """With no backend given, a machine with GPUs gets NCCL if that can be built."""
    if backend or not tf.config.list_physical_devices("GPU"):
        _install(backend or "gloo")
        return
    try:
        _require_tensorflows_toolkit()
        _install("nccl")
    except InstallError as error:
        _install("gloo")
        print(
            "This machine has GPUs, but Horovod is without NCCL, so gradients will go through the "
            f"host. {error} Building with NCCL needs a CUDA {_CUDA_MAJOR} toolkit, and the NCCL "
            "library that `tensorflow[and-cuda]` installs. Install those, and run this command "
            "again."
        )


def _install(backend: str) -> None:
    """Builds and installs Horovod. It reuses a cached wheel that had the same settings."""
    from_environment = {
        name: value for name, value in os.environ.items() if name.startswith("HOROVOD_")
    }
    settings = {**_SETTINGS, **BACKENDS[backend], **from_environment}
    if backend == "nccl":
        settings = _nccl_from_pip() | settings
    folder = _cache_folder() / _fingerprint(settings)
    _pip("install", "--quiet", *_BUILD_REQUIREMENTS)
    if not any(folder.glob("*.whl")):
        _build(settings, folder)
    _pip("install", "--quiet", "--force-reinstall", "--no-deps", *map(str, folder.glob("*.whl")))
    print(f"Installed Horovod {_VERSION} ({backend}) for TensorFlow {tf.__version__}.")


def _require_tensorflows_toolkit() -> None:
    """Raises unless nvcc has TensorFlow's major CUDA version, as Horovod shares its runtime."""
    nvcc = _find("nvcc", "HOROVOD_CUDA_HOME")
    if nvcc is None:
        raise InstallError("There is no nvcc on the PATH or under HOROVOD_CUDA_HOME.")
    if f"release {_CUDA_MAJOR}." not in _version_of(nvcc):
        raise InstallError(f"{nvcc} is not of CUDA {_CUDA_MAJOR}, which TensorFlow uses.")


def _find(program: str, home_variable: str) -> str | None:
    home = os.environ.get(home_variable)
    return shutil.which(program, path=Path(home, "bin") if home else None)


def _version_of(program: str) -> str:
    return subprocess.run([program, "--version"], capture_output=True, text=True).stdout


def _toolkit_environment() -> dict[str, str]:
    if (nvcc := _find("nvcc", "HOROVOD_CUDA_HOME")) is None:
        return {}
    # conda-forge's toolkit has its headers only under `targets/`.
    targets = map(str, Path(nvcc).parents[1].glob("targets/*"))
    prefixes = filter(None, [os.environ.get("CMAKE_PREFIX_PATH"), *targets])
    environment = {"CMAKE_PREFIX_PATH": os.pathsep.join(prefixes)}
    # Horovod compiles with this nvcc, but asks the PATH's nvcc which architectures to build for.
    if shutil.which("nvcc") != nvcc:
        environment["PATH"] = os.pathsep.join([os.path.dirname(nvcc), *os.get_exec_path()])
    return environment


def _nccl_from_pip() -> dict[str, str]:
    """Points the build at the NCCL that pip installed. Without one, CMake searches by itself."""
    wheel = next(iter(metadata.distributions(name=f"nvidia-nccl-cu{_CUDA_MAJOR}")), None)
    return {"HOROVOD_NCCL_HOME": str(wheel.locate_file("nvidia/nccl"))} if wheel else {}


def _cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TF_FUSEDOPT_CACHE") or home / "tf_fusedopt").resolve() / "horovod"


def _fingerprint(settings: Mapping[str, str]) -> str:
    """The cache key of a wheel: a hash of what the build depends on."""
    python = sysconfig.get_config_var("EXT_SUFFIX")
    target = tf.__version__, tf.test.is_built_with_cuda(), python, platform.libc_ver()
    # Horovod compiles for the CPU that it is built on, but only these three features matter.
    with open("/proc/cpuinfo") as description:
        features = sorted({"avx", "f16c", "fma"}.intersection(description.read().split()))
    build_inputs = (_VERSION, _PATCH.read_text(), sorted(settings.items()), target, features)
    return hashlib.sha256(repr((*build_inputs, *_tools_for(settings))).encode()).hexdigest()[:20]


def _tools_for(settings: Mapping[str, str]) -> list[tuple[str, str]]:
    """The path and the version of the MPI and the nvcc that the build would find."""
    programs = []
    if settings.get("HOROVOD_WITHOUT_MPI") != "1":
        # An MPI can be installed without its compiler, and is then of no use to the build.
        programs += [_find("mpiexec", "MPI_HOME"), _find("mpicxx", "MPI_HOME")]
    if any(name.startswith("HOROVOD_GPU") for name in settings):
        programs.append(_find("nvcc", "HOROVOD_CUDA_HOME"))
    return [(os.path.realpath(program), _version_of(program)) for program in programs if program]


def _build(settings: Mapping[str, str], folder: Path) -> None:
    if not shutil.which(os.environ.get("HOROVOD_CMAKE", "cmake")):
        raise InstallError("Horovod needs CMake 3.13 or later on the PATH.")
    if not shutil.which("patch"):
        raise InstallError("Building Horovod needs the program `patch` on the PATH.")
    print(f"Building Horovod {_VERSION}. This takes several minutes.", flush=True)
    jobs = os.environ.get("MAX_JOBS") or min(os.cpu_count() or 1, 8)
    environment = {"MAKEFLAGS": f"-j{jobs}", **_toolkit_environment(), **settings}
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = _patched_source(Path(scratch))
        options = "--no-deps", "--no-build-isolation", "--wheel-dir", scratch
        _pip("wheel", *options, str(source), **environment)
        # The wheel enters the cache by one rename, so an interrupted build leaves none there.
        (wheel,) = Path(scratch).glob("*.whl")
        wheel.replace(folder / wheel.name)


def _patched_source(scratch: Path) -> Path:
    requirement = scratch / "requirement.txt"
    requirement.write_text(f"horovod=={_VERSION} --hash=sha256:{_SOURCE_SHA256}")
    options = "--quiet", "--no-deps", "--no-build-isolation", "--no-binary=horovod"
    _pip("download", *options, "--dest", str(scratch), "--requirement", str(requirement))
    with tarfile.open(scratch / f"horovod-{_VERSION}.tar.gz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)  # From Python 3.11.4.
        archive.extractall(scratch)
    source = scratch / f"horovod-{_VERSION}"
    subprocess.run(["patch", "-p1", "--quiet", "--input", _PATCH], cwd=source, check=True)
    return source


def _pip(*arguments: str, **environment: str) -> None:
    command = [sys.executable, "-m", "pip", *arguments]
    if subprocess.run(command, env=os.environ | environment).returncode != 0:
        raise InstallError(f"`pip {arguments[0]}` failed. Its output is above.")
