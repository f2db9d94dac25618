"""Reads the kernels out of a compiled object: their code, registers, constants and parameters."""

from __future__ import annotations

import os
import struct
import subprocess
import sysconfig
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from benchmarks.sass_model import sass

# Attributes in the .nv.info sections. `cuobjdump -elf` shows them as EIATTR_*.
_PARAM_CBANK, _KPARAM_INFO, _REGCOUNT, _KPARAM_INFO_V2 = 0x0A, 0x17, 0x2F, 0x45
_SIZED_FORMAT = 4
_SECTION_HEADER, _SYMBOL, _RELOCATION = "<IIQQQQIIQQ", "<IBBHQQ", "<QQq"


@dataclass(frozen=True)
class Kernel:
    """One kernel's machine code.

    Attributes:
        parameters: The offset of each in constant bank 0, and its size.
        banks: The constant banks that the compiler filled.
    """

    name: str
    code: dict[int, sass.Instruction]
    registers: int
    parameters: list[tuple[int, int]]
    banks: dict[int, bytes]


class Cubin:
    """The machine code in an object for one architecture, such as 90 for sm_90."""

    def __init__(self, compiled: Path, architecture: int) -> None:
        self._folder = tempfile.TemporaryDirectory()
        _cuobjdump("-xelf", "all", str(compiled), folder=self._folder.name)
        paths = list(Path(self._folder.name).glob(f"*.sm_{architecture}.cubin"))
        if not paths:
            raise SystemExit(f"The kernels were not compiled for sm_{architecture}.")
        self._path = paths[0]
        self._sections = _sections_of(self._path.read_bytes())
        self._kernels: dict[str, Kernel] = {}

    def registers(self) -> dict[str, int]:
        """Those of a thread, for each kernel's mangled name."""
        symbols = list(struct.iter_unpack(_SYMBOL, self._sections[".symtab"]))
        counts = {}
        for attribute, value in _attributes(self._sections[".nv.info"]):
            if attribute == _REGCOUNT:
                symbol, count = struct.unpack("<II", value)
                counts[_string_at(self._sections[".strtab"], symbols[symbol][0])] = count
        return counts

    def kernel(self, name: str) -> Kernel:
        if name not in self._kernels:
            code = sass.parse(_cuobjdump("-sass", "-fun", name, str(self._path)))
            banks = {2: self._own_constants(name), 3: self._sections.get(".nv.constant3", b"")}
            registers = self.registers()[name]
            self._kernels[name] = Kernel(name, code, registers, self._parameters(name), banks)
        return self._kernels[name]

    def _parameters(self, name: str) -> list[tuple[int, int]]:
        base, places = 0, {}
        for attribute, value in _attributes(self._sections[f".nv.info.{name}"]):
            if attribute == _PARAM_CBANK:
                (base,) = struct.unpack_from("<H", value, 4)
            elif attribute in (_KPARAM_INFO, _KPARAM_INFO_V2):
                ordinal, offset, low, high = struct.unpack_from("<4H", value, 4)
                places[ordinal] = offset, (high >> 2 if attribute == _KPARAM_INFO else low)
        return [(base + offset, size) for _, (offset, size) in sorted(places.items())]

    def _own_constants(self, name: str) -> bytes:
        bank = bytearray(self._sections.get(f".nv.constant2.{name}", b""))
        # Jump tables hold addresses within the kernel, which begins at 0.
        relocations = self._sections.get(f".rela.nv.constant2.{name}", b"")
        for offset, _, addend in struct.iter_unpack(_RELOCATION, relocations):
            struct.pack_into("<I", bank, offset, addend)
        return bytes(bank)


def _sections_of(elf: bytes) -> dict[str, bytes]:
    (table,) = struct.unpack_from("<Q", elf, 0x28)
    entry_size, count, names_index = struct.unpack_from("<3H", elf, 0x3A)
    headers = list(struct.iter_unpack(_SECTION_HEADER, elf[table : table + entry_size * count]))
    sections = [(name, elf[start : start + size]) for name, _, _, _, start, size, *_ in headers]
    names = sections[names_index][1]
    return {_string_at(names, name): contents for name, contents in sections}


def _string_at(table: bytes, offset: int) -> str:
    return table[offset : table.index(0, offset)].decode()


def _attributes(section: bytes) -> Iterator[tuple[int, bytes]]:
    position = 0
    while position < len(section):
        form, attribute, size = struct.unpack_from("<BBH", section, position)
        position += 4
        if form == _SIZED_FORMAT:
            yield attribute, section[position : position + size]
            position += size


def _cuobjdump(*arguments: str, folder: str | None = None) -> str:
    # It starts nvdisasm, which it looks for on PATH too.
    wheels = Path(sysconfig.get_path("purelib"), "nvidia/cu13/bin")
    environment = os.environ | {"PATH": f"{wheels}{os.pathsep}{os.environ['PATH']}"}
    try:
        return subprocess.check_output(
            ["cuobjdump", *arguments], cwd=folder, env=environment, text=True
        )
    except FileNotFoundError:
        raise SystemExit(
            "cuobjdump was not found. Run: pip install nvidia-cuda-cuobjdump nvidia-cuda-nvdisasm"
        ) from None
