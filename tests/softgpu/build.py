"""Builds the software GPU and the op library that is linked to it, and puts them in sight."""

from __future__ import annotations

import hashlib
import os
import re
import sys
from importlib import metadata
from pathlib import Path

from custom_ops.builder import compiler
from custom_ops.builder.compiler import SOURCE_ROOT, Unit, compile_units, host_compiler
from custom_ops.builder.cuda import require_toolkit
from custom_ops.builder.headers import installed_headers
from custom_ops.builder.library import build_libraries

HERE = Path(__file__).resolve().parent
# Not -march=native, as CI carries the cache from one machine to another.
COMMAND = (*host_compiler(), "-std=c++20", "-O2", "-fPIC", "-march=x86-64-v3", "-Wall")
ARITHMETIC = ("-ffp-contract=off", "-fno-math-errno")

# TensorFlow's wheel ships the headers of the CUDA that it was built with.
_HEADERS = (
    "third_party/gpus/cuda/include",
    "third_party/gpus/cuda/libcudacxx/include",
    "external/cuda_nccl/include",
    "external/cuda_nvml/include",
)
# One library answers to all these names, so they share their state.
_NAMES = (
    *("libcuda.so.1", "libcudart.so.12", "libcublas.so.12", "libcublasLt.so.12", "libcudnn.so.9"),
    *("libcufft.so.11", "libcusolver.so.11", "libcusparse.so.12", "libnccl.so.2"),
    "libnvidia-ml.so.1",
)


def environment() -> dict[str, str]:
    """The variables that put software GPUs in a process's sight. Builds what is out of date."""
    home = SOURCE_ROOT.parent / "build" / "softgpu"
    _build(home)
    xla_flags = (
        f"--xla_gpu_cuda_data_dir={home}",  # Its ptxas leaves the PTX as it is.
        "--xla_gpu_enable_triton_gemm=false",  # The interpreter has no tensor cores.
        "--xla_gpu_autotune_level=0",
    )
    return {
        "SOFTGPU_LIBRARY": str(home / "lib/libsoftgpu.so"),
        "TF_FUSEDOPT_LIBRARY_FOLDER": str(home),
        # True here. Without it, timers queue a kernel that waits for the host.
        "CUDA_LAUNCH_BLOCKING": "1",
        "XLA_FLAGS": _before("XLA_FLAGS", " ", *xla_flags),
        "LD_LIBRARY_PATH": _before("LD_LIBRARY_PATH", ":", home / "lib"),
        "PATH": _before("PATH", ":", home / "bin", Path(sys.executable).parent),
        "PYTHONPATH": _before("PYTHONPATH", ":", SOURCE_ROOT.parent),
    }


def interpreter_units() -> list[Unit]:
    command = (*COMMAND, "-fno-semantic-interposition", *ARITHMETIC)
    return [Unit(str(source), command) for source in sorted(HERE.glob("ptx/*.cc"))]


def _build(home: Path) -> None:
    sources = [
        path
        for folder in (SOURCE_ROOT, HERE)
        for path in sorted(folder.rglob("*"))
        if path.is_file() and "__pycache__" not in path.parts
    ]
    tensorflow = metadata.distribution("tensorflow")
    digest = hashlib.sha256(tensorflow.version.encode())
    for source in sources:
        digest.update(source.read_bytes())
    # The builder would find the same, but only after it has examined nvcc and linked.
    stamp = home / "sources.sha256"
    if stamp.exists() and stamp.read_text() == digest.hexdigest():
        return
    library = home / "lib/libsoftgpu.so"
    _link_stand_ins(library, tensorflow)
    _lay_out_toolkit(home)
    build_libraries([installed_headers()], home, cuda_runtime=library)
    stamp.write_text(digest.hexdigest())


def _link_stand_ins(library: Path, tensorflow: metadata.Distribution) -> None:
    headers = tuple(str(tensorflow.locate_file(f"tensorflow/include/{each}")) for each in _HEADERS)
    command = (*COMMAND, "-fno-semantic-interposition", "-Wno-deprecated-declarations")
    driver = [
        Unit(str(source), command, headers, tensorflow.version)
        for source in sorted(HERE.glob("driver/*.cc"))
    ]
    objects = compile_units([*interpreter_units(), *driver])
    # -Bsymbolic, as TensorFlow exports functions of the same names, which lead back here.
    flags = ("-shared", "-pthread", f"-Wl,-Bsymbolic,--no-undefined,-soname,{library.name}")
    compression = ("-l:liblz4.so.1", "-l:libzstd.so.1")
    compiler.link([*host_compiler(), *flags, *map(str, objects), *compression], library)
    for name in _NAMES:
        _link_to(library, library.with_name(name))


def _lay_out_toolkit(home: Path) -> None:
    """What XLA looks for: NVIDIA's libdevice, and our stand-in for ptxas and nvlink."""
    settings = compiler.run([require_toolkit().nvcc, "--dryrun", "-c", "cuda/run.cu"])
    (libdevice,) = re.findall(r"^#\$ NVVMIR_LIBRARY_DIR=(.+)$", settings, re.MULTILINE)
    _link_to(Path(libdevice), home / "nvvm/libdevice")
    for tool in ("ptxas", "nvlink"):
        _link_to(HERE / "ptxas", home / "bin" / tool)


def _link_to(target: Path, link: Path) -> None:
    link.parent.mkdir(parents=True, exist_ok=True)
    link.unlink(missing_ok=True)
    link.symlink_to(target)


def _before(variable: str, separator: str, *values: object) -> str:
    return separator.join(filter(None, [*map(str, values), os.environ.get(variable)]))
