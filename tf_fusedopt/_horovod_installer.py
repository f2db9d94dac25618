"""Builds Horovod's last release against the installed TensorFlow, and installs it.

That release predates TensorFlow's move of the XLA headers, so a few of its lines are changed first.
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
from pathlib import Path

import tensorflow as tf

_VERSION = "0.28.1"
_SOURCE_SHA256 = "92a43f5a94c43907a56805bad15f19700c62ffc83b7ca483f9e104e229f67ef0"
_BUILD_REQUIREMENTS = ("setuptools>=77", "wheel", "packaging", "cloudpickle", "psutil", "pyyaml")

# Gloo is always built. MPI joins an NCCL build if it is found.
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

_QUEUE = "horovod/common/tensor_queue"
# The file, a text in it, and what takes its place.
_EDITS = (
    # These ops include headers that are gone.
    (
        "horovod/tensorflow/CMakeLists.txt",
        'list(APPEND TF_SOURCES "${PROJECT_SOURCE_DIR}/horovod/tensorflow/xla_mpi_ops.cc")',
        "",
    ),
    (
        "horovod/tensorflow/mpi_ops.cc",
        '#include "tensorflow/compiler/xla/stream_executor/stream.h"',
        '#include "xla/stream_executor/stream.h"\n'
        "GpuStreamHandle stream_executor::gpu::AsGpuStreamValue(Stream* stream) {\n"
        "  return static_cast<GpuStreamHandle>(stream->platform_specific_handle().stream);\n"
        "}",
    ),
    ("horovod/common/ops/cuda/CMakeLists.txt", "CUDA_STANDARD 11", "CUDA_STANDARD 14"),
    # Without this Gloo ignores the chosen interface, and listens on the host name's address.
    (
        "horovod/common/gloo/gloo_context.cc",
        "assert(global_context.IsEnabled());",
        "gloo_iface_ = global_context.gloo_iface_;",
    ),
    # An op that was queued just as a peer died would never end, and so its rank would hang.
    (f"{_QUEUE}.h", "protected:", "  std::atomic_bool closed{false};\nprotected:"),
    (f"{_QUEUE}.h", "#include <mutex>", "#include <atomic>\n#include <mutex>"),
    (f"{_QUEUE}.cc", "  tensor_table_.clear();", "  tensor_table_.clear();\n  closed = true;"),
    *(
        (f"{_QUEUE}.cc", line, f"  if (closed) return SHUT_DOWN_ERROR;\n{line}")
        for line in (
            "  if (tensor_table_.find(e.tensor_name) != tensor_table_.end()) {",
            "  for (std::size_t i = 0; i < entries.size(); ++i) {",
        )
    ),
    (
        "horovod/common/operations.cc",
        "// Signal that initialization is completed.",
        "state.process_set_table.Get(0).tensor_queue.closed = false;",
    ),
    # A second `init` would write to an empty vector if the threshold and the cycle time are set.
    (
        "horovod/common/parameter_manager.cc",
        "} else {\n    Eigen::VectorXd v = ",
        "} else if (fixed_values_.count(variable) == 0) {\n    Eigen::VectorXd v = ",
    ),
    # The rest only saves time: no debug information, and one copy of Gloo where it makes two.
    (
        "CMakeLists.txt",
        "# Add architecture",
        'set(CMAKE_CXX_FLAGS_RELWITHDEBINFO "-O2 -DNDEBUG")\n#',
    ),
    (
        "CMakeLists.txt",
        "(third_party/gloo)\n    include",
        "(third_party/gloo EXCLUDE_FROM_ALL)\ninclude",
    ),
)


class InstallError(RuntimeError):
    pass


def install(backend: str) -> None:
    """Takes the wheel from the cache if these same settings have built one."""
    given = {name: value for name, value in os.environ.items() if name.startswith("HOROVOD_")}
    settings = {**_SETTINGS, **BACKENDS[backend], **given}
    folder = _cache_folder() / _fingerprint(settings)
    _pip("install", "--quiet", *_BUILD_REQUIREMENTS)
    if not any(folder.glob("*.whl")):
        _build(settings, folder)
    _pip("install", "--quiet", "--force-reinstall", "--no-deps", *map(str, folder.glob("*.whl")))
    print(f"Installed Horovod {_VERSION} ({backend}) for TensorFlow {tf.__version__}.")


def _cache_folder() -> Path:
    home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
    return Path(os.environ.get("TF_FUSEDOPT_CACHE") or home / "tf_fusedopt").resolve() / "horovod"


def _fingerprint(settings: Mapping[str, str]) -> str:
    python = sysconfig.get_config_var("EXT_SUFFIX")
    target = tf.__version__, tf.test.is_built_with_cuda(), python, platform.libc_ver()
    # Horovod compiles for the CPU that it is built on, as far as these three go.
    with open("/proc/cpuinfo") as description:
        features = sorted({"avx", "f16c", "fma"}.intersection(description.read().split()))
    described = repr((_VERSION, _EDITS, sorted(settings.items()), target, features))
    return hashlib.sha256(described.encode()).hexdigest()[:20]


def _build(settings: Mapping[str, str], folder: Path) -> None:
    if not shutil.which(os.environ.get("HOROVOD_CMAKE", "cmake")):
        raise InstallError("Horovod needs CMake 3.13 or later on the PATH.")
    print(f"Building Horovod {_VERSION}. This takes several minutes.", flush=True)
    jobs = os.environ.get("MAX_JOBS") or min(os.cpu_count() or 1, 8)
    folder.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=folder) as scratch:
        source = _patched_source(Path(scratch))
        options = "--no-deps", "--no-build-isolation", "--wheel-dir", scratch
        _pip("wheel", *options, str(source), MAKEFLAGS=f"-j{jobs}", **settings)
        # In one move, so that an interrupted build leaves no wheel.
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
    for name, old, new in _EDITS:
        text = (source / name).read_text()
        assert text.count(old) == 1, (name, old)
        (source / name).write_text(text.replace(old, new))
    return source


def _pip(*arguments: str, **environment: str) -> None:
    command = [sys.executable, "-m", "pip", *arguments]
    if subprocess.run(command, env=os.environ | environment).returncode != 0:
        raise InstallError(f"`pip {arguments[0]}` failed. Its output is above.")
