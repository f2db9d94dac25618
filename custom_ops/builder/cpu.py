"""The part of the library that needs neither TensorFlow nor CUDA."""

from __future__ import annotations

import platform
from collections.abc import Sequence

from custom_ops.builder.compiler import Unit, host_compiler

FLAGS = ("-std=c++17", "-O2", "-fPIC", "-pthread", "-DNDEBUG", "-Wall", "-Wextra")

# No multiply is fused with an add, so that every instruction set rounds alike.
_KERNEL_FLAGS = ("-fvisibility=hidden", "-ffp-contract=off", "-fno-math-errno")
_X86_INSTRUCTION_SETS = (
    ("-DFO_AVX2", "-mavx2", "-mfma", "-mf16c"),
    # GCC 12 warns about its own AVX-512 header.
    ("-DFO_AVX512", "-mavx512f", "-Wno-maybe-uninitialized", "-Wno-uninitialized"),
)
_SOURCES = (
    "binding/call.cc",
    "binding/names.cc",
    "binding/signature.cc",
    "cpu/compression.cc",
    "cpu/instruction_set.cc",
    "cpu/parallel.cc",
    "cpu/run.cc",
    "cpu/sort.cc",
    "cpu/staging.cc",
    "rules/registry.cc",
)


def cpu_units(extra_flags: Sequence[str] = (), machine: str | None = None) -> list[Unit]:
    command = (*host_compiler(), *FLAGS, *_KERNEL_FLAGS, *extra_flags)
    variants = _X86_INSTRUCTION_SETS if (machine or platform.machine()) == "x86_64" else ()
    kernels = [
        Unit(source, command + vectorize + flags)
        for source, vectorize in (
            ("cpu/kernels.cc", ()),
            ("cpu/codes.cc", ("-ftree-vectorize",)),
        )
        for flags in ((), *variants)
    ]
    return kernels + [Unit(source, command) for source in _SOURCES]
