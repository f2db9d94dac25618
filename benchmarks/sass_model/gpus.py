"""The rates that the model assumes of each GPU. None was measured here."""

from __future__ import annotations

import math
from dataclasses import dataclass

from benchmarks.sass_model.sass import Instruction
from benchmarks.sass_model.warp import WARP_SIZE

SCHEDULERS_PER_SM = 4
_REGISTERS_PER_SM = 65536
_REGISTER_GRANULE = 8
_MOST_BLOCKS_PER_WARP_SLOT = 1 / 2

# What is not listed goes to the ALU, or to the uniform datapath.
_OPCODES = {
    "fp32": "FADD FMUL FFMA HFMA2 HADD2 HMUL2 HSET2 HSETP2",
    "imad": "IMAD IDP",
    "fp64": "DADD DMUL DFMA DSETP",
    "cvt": "F2F I2F F2I FRND",
    "mufu": "MUFU FCHK FLO POPC BREV",
    "memory": "LDG STG LDS STS LDL STL LD ST LDC ATOMS ATOMG RED REDG SHFL MATCH REDUX S2R S2UR",
    "control": "BRA BRX BRXU BSSY BSYNC CALL RET EXIT WARPSYNC BAR NOP BREAK ENDCOLLECTIVE YIELD",
    "uniform": "VOTEU R2UR",
}
_CLASSES = {opcode: name for name, opcodes in _OPCODES.items() for opcode in opcodes.split()}


def class_of(instruction: Instruction) -> str:
    name = _CLASSES.get(instruction.opcode, "uniform" if instruction.opcode[0] == "U" else "alu")
    is_wide = any("64" in modifier for modifier in instruction.modifiers)
    return "cvt64" if name == "cvt" and is_wide else name


@dataclass(frozen=True)
class Gpu:
    """A GPU.

    Attributes:
        bandwidth: What a kernel that only streams can reach, in GB/s.
        pipes: For each class of instructions, the pipe of a scheduler that takes it, and the cycles
            for which a warp holds that pipe. Other classes only take their cycle of issue.
    """

    name: str
    architecture: int
    sms: int
    gigahertz: float
    bandwidth: float
    warps_per_sm: int
    pipes: dict[str, tuple[str, int]]

    @property
    def bytes_per_cycle(self) -> float:
        """One scheduler's share of the bandwidth."""
        return self.bandwidth / self.gigahertz / self.sms / SCHEDULERS_PER_SM

    def resident_warps(self, registers: int, threads: int) -> int:
        """Of an SM. Shared memory is taken to set no limit."""
        warps = math.ceil(threads / WARP_SIZE)
        allocated = math.ceil(registers / _REGISTER_GRANULE) * _REGISTER_GRANULE * WARP_SIZE
        fitting = _REGISTERS_PER_SM // SCHEDULERS_PER_SM // allocated * SCHEDULERS_PER_SM
        most_blocks = int(self.warps_per_sm * _MOST_BLOCKS_PER_WARP_SLOT)
        return min(min(fitting, self.warps_per_sm) // warps, most_blocks) * warps


def _pipes(fp32: int, fp64: int) -> dict[str, tuple[str, int]]:
    """From the cycles of a float32 instruction, and of a float64 one."""
    return {
        "fp32": ("fp32", fp32),
        "imad": ("imad" if fp32 == 1 else "fp32", 2),
        "alu": ("alu", 2),
        "mufu": ("mufu", 8),
        "cvt": ("mufu", 8),
        "fp64": ("fp64", fp64),
        # Where float64 is slow, its conversions are too.
        "cvt64": ("fp64", fp64) if fp64 > 8 else ("mufu", 8),
    }


GPUS = {
    gpu.name: gpu
    for gpu in (
        Gpu("H100", 90, 132, 1.755, 3000, 64, _pipes(fp32=1, fp64=2)),
        Gpu("A100", 80, 108, 1.41, 1400, 64, _pipes(fp32=2, fp64=4)),
        Gpu("T4", 75, 40, 1.35, 260, 32, _pipes(fp32=2, fp64=64)),
        Gpu("4090", 89, 128, 2.52, 920, 48, _pipes(fp32=1, fp64=64)),
        Gpu("L4", 89, 58, 1.7, 260, 48, _pipes(fp32=1, fp64=64)),
    )
}
