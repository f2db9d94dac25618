"""Builds the kernels' library, which knows no TensorFlow, and a glue library for each TensorFlow.

tf_fusedopt/_backends/library.py loads them by the names that they get here.
"""

from __future__ import annotations

import os
import shlex
import tempfile
from collections.abc import Sequence
from pathlib import Path

from custom_ops.builder.compiler import Unit, compile_units, host_compiler, link
from custom_ops.builder.cpu import FLAGS, cpu_units
from custom_ops.builder.cuda import find_toolkit
from custom_ops.builder.headers import DEFINES, Headers

KERNELS = "_fusedopt_kernels.so"
TENSORFLOW_LIBRARIES = ("libtensorflow_framework.so.2", "libtensorflow_cc.so.2")

_GLUE_SOURCES = (
    "tensorflow/xla_lowering.cc",
    "tensorflow/ops.cc",
    "tensorflow/bucket_ops.cc",
    "xla/handlers.cc",
)
_EXTERNAL_INCLUDES = ("", "external/highwayhash", "external/farmhash_archive/src")


def glue_name(tensorflow: Headers) -> str:
    return f"_fusedopt_tf{tensorflow.minor}.so"


def build_libraries(
    tensorflows: Sequence[Headers], folder: Path, cuda_runtime: Path | None = None
) -> None:
    """`cuda_runtime` is a shared library to link to, in place of the toolkit's static runtime."""
    toolkit = find_toolkit()
    cuda = toolkit.units() if toolkit else []
    glues = {glue_name(headers): _glue_units(headers, bool(toolkit)) for headers in tensorflows}
    # All at once and the longest first, so that the cores finish together.
    units = [*cuda, *(unit for glue in glues.values() for unit in glue), *cpu_units()]
    objects = dict(zip(units, map(str, compile_units(units)), strict=True))

    runtime = []
    if toolkit:
        runtime = [str(cuda_runtime)] if cuda_runtime else toolkit.link_flags()
    _link_shared([*(objects[unit] for unit in cuda + cpu_units()), *runtime], folder / KERNELS)
    for name, glue in glues.items():
        _link_glue([objects[unit] for unit in glue], folder / name)


def _glue_units(tensorflow: Headers, with_cuda: bool) -> list[Unit]:
    command = (*host_compiler(), *FLAGS, *DEFINES, "-DEIGEN_USE_THREADS")
    if with_cuda:
        command += ("-DFO_WITH_CUDA",)
    includes = tuple(str(tensorflow.folder / name) for name in _EXTERNAL_INCLUDES)
    version = f"TensorFlow {tensorflow.release}"
    return [Unit(source, command, includes, version) for source in _GLUE_SOURCES]


def _link_glue(objects: Sequence[str], output: Path) -> None:
    # The glue need only name TensorFlow's libraries, which are loaded before it. Empty ones of the
    # same names spare the build more than a gigabyte for each version.
    with tempfile.TemporaryDirectory() as scratch:
        empty = [Path(scratch, name) for name in TENSORFLOW_LIBRARIES]
        for library in empty:
            _link_shared(["-xc++", os.devnull, "-xnone"], library)
        needed = map(str, [output.resolve().with_name(KERNELS), *empty])
        _link_shared([*objects, "-Wl,--no-as-needed,-rpath,$ORIGIN", *needed], output)


def _link_shared(inputs: Sequence[str], output: Path) -> None:
    flags = ("-shared", "-pthread", f"-Wl,-soname,{output.name}")
    link([*host_compiler(), *flags, *inputs, *shlex.split(os.environ.get("LDFLAGS", ""))], output)
