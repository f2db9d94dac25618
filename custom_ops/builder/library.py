"""Builds the op library against a TensorFlow."""

from __future__ import annotations

import shutil
from pathlib import Path

from custom_ops.builder.compiler import Unit, compile_units, host_compiler, link
from custom_ops.builder.cpu import FLAGS, cpu_units
from custom_ops.builder.cuda import find_toolkit
from custom_ops.builder.target import Target

_GLUE = (
    "tensorflow/xla_lowering.cc",
    "tensorflow/ops.cc",
    "tensorflow/bucket_ops.cc",
    "xla/handlers.cc",
)
_EXTERNAL_INCLUDES = ("", "external/highwayhash", "external/farmhash_archive/src")
_SETTINGS = """(
    tf.sysconfig.get_include(), tf.sysconfig.get_compile_flags(), tf.sysconfig.get_link_flags(),
    f"{tf.__version__} {tf.version.GIT_VERSION}"
)"""


def build_library(target: Target, output: Path, cuda_runtime: Path | None = None) -> None:
    """`cuda_runtime` is a shared library to link to, in place of the toolkit's static runtime."""
    include, compile_flags, link_flags, version = target.evaluate(_SETTINGS)
    toolkit = find_toolkit(target.has_cuda)
    command = (
        *host_compiler(),
        *FLAGS,
        *(flag for flag in compile_flags if not flag.startswith("-I")),
        "-DEIGEN_USE_THREADS",
        *(["-DFO_WITH_CUDA"] if toolkit else []),
    )
    includes = tuple(str(Path(include, folder)) for folder in _EXTERNAL_INCLUDES)
    glue = [Unit(source, command, includes, f"{target.name} {version}") for source in _GLUE]
    # The longest first, so that the cores finish together.
    objects = compile_units([*(toolkit.units() if toolkit else []), *glue, *cpu_units()])
    runtime = []
    if toolkit:
        runtime = [str(cuda_runtime)] if cuda_runtime else toolkit.link_flags()
    link(
        [
            *host_compiler(),
            "-shared",
            "-pthread",
            # Ten times faster than the default linker on TensorFlow's libraries.
            *(["-fuse-ld=gold"] if shutil.which("ld.gold") else []),
            *map(str, objects),
            # Before TensorFlow's libraries, whose own CUDA symbols would otherwise be bound.
            *runtime,
            *link_flags,
            "-l:libtensorflow_cc.so.2",
        ],
        output,
    )
