"""Compiles the kernels, and records what `fo_cuda_run` launches for a call of the C ABI."""

from __future__ import annotations

import ctypes
import dataclasses
import functools
import struct
import tempfile
from collections.abc import Sequence
from ctypes import POINTER, c_char_p, c_uint, c_void_p
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from benchmarks.sass_model.cubin import Cubin, Kernel
from benchmarks.sass_model.warp import LOCAL_BYTES, Lanes
from custom_ops.builder.compiler import Unit, compile_units, host_compiler, link
from custom_ops.builder.cpu import FLAGS
from custom_ops.builder.cuda import require_toolkit
from tests.gpu_check import abi

_Listener = ctypes.CFUNCTYPE(None, c_char_p, c_uint, c_uint, POINTER(c_void_p))
_ALIGNMENT = 256
_BANK_BYTES = 1 << 16
_STACK_POINTER = 0x28  # Its place in constant bank 0, which begins with the block and the grid.


class Memory:
    """The GPU's memory, in which a pointer is an offset."""

    def __init__(self) -> None:
        self.bytes = np.zeros(_ALIGNMENT, np.uint8)  # No array is at the null pointer.
        self._places: dict[int, slice] = {}
        self.square_sum = np.zeros(1)

    def put(self, array: Lanes) -> int:
        start, padding = self.bytes.size, np.zeros(-array.nbytes % _ALIGNMENT, np.uint8)
        self.bytes = np.concatenate([self.bytes, array.reshape(-1).view(np.uint8), padding])
        self._places[id(array)] = slice(start, start + array.nbytes)
        return start

    def place_of(self, array: Lanes) -> slice:
        return self._places[id(array)]

    def read(self, array: Lanes) -> Lanes:
        """What lies now where `array` was put."""
        return self.bytes[self.place_of(array)].view(array.dtype).reshape(array.shape)


@dataclass(frozen=True)
class Launch:
    kernel: Kernel
    blocks: int
    threads: int
    banks: dict[int, bytes]


class Build:
    """The kernels, linked to a runtime that only records.

    Args:
        architectures: As in TF_FUSEDOPT_CUDA_ARCHS.
        source: Compiled in the place of cuda/run.cu. It must define the same functions.
        flags: More of nvcc's flags.
    """

    def __init__(
        self, architectures: str, source: Path | None = None, flags: Sequence[str] = ()
    ) -> None:
        unit = require_toolkit(architectures).units()[0]
        unit = dataclasses.replace(
            unit,
            source=str(source.resolve()) if source else unit.source,
            command=(*unit.command, *flags),
        )
        # A header that is replaced may change the rules' numbers.
        host = (*host_compiler(), *FLAGS, *(flag for flag in flags if flag.startswith("-I")))
        recorder = Unit(str(Path(__file__).with_name("recorder.cc")), host)
        objects = compile_units([unit, recorder, Unit("rules/registry.cc", host)])
        self.compiled = objects[0]
        self.cubin = functools.cache(functools.partial(Cubin, self.compiled))
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "recorded.so")
            link([*host_compiler(), "-shared", "-Wl,-Bsymbolic", *map(str, objects)], path)
            self.library = abi.Library(path)

    def has_rule(self, name: str) -> bool:
        return self.library.symbols.fo_find_rule(name.encode(), abi.FoRule()) == 0

    def record(self, call: abi.Call, architecture: int) -> tuple[Memory, list[Launch]]:
        """The memory before the call, and its launches."""
        memory = Memory()
        step = self.library.step(call, lambda array, shifted: memory.put(array))
        if call.result is None:
            step.square_sum = memory.put(memory.square_sum)
        scratch = memory.put(np.zeros(self.library.scratch_bytes(step), np.uint8))

        cubin, launches, errors = self.cubin(architecture), [], []

        def listen(name: bytes, blocks: int, threads: int, arguments: Sequence[int]) -> None:
            try:
                launches.append(_launch(cubin.kernel(name.decode()), blocks, threads, arguments))
            except BaseException as error:  # ctypes would print it and go on.
                errors.append(error)

        listener = _Listener(listen)
        self.library.symbols.listen_to_launches(listener)
        self.library.run_on_gpu(step, scratch, None)
        if errors:
            raise errors[0]
        return memory, launches


def _launch(kernel: Kernel, blocks: int, threads: int, arguments: Sequence[int]) -> Launch:
    bank = bytearray(_BANK_BYTES)
    struct.pack_into("<6I", bank, 0, threads, 1, 1, blocks, 1, 1)
    struct.pack_into("<I", bank, _STACK_POINTER, LOCAL_BYTES)
    for position, (offset, size) in enumerate(kernel.parameters):
        bank[offset : offset + size] = ctypes.string_at(arguments[position], size)
    return Launch(kernel, blocks, threads, {0: bytes(bank), **kernel.banks})
