"""A warp's state, and how operands read and write it.

A register is an int64 array with 32 bits for each lane, so that a sum keeps its carry.
"""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from benchmarks.sass_model.sass import TRUE, ZERO, Kind, Operand

Lanes = NDArray[Any]

WARP_SIZE = 32
WORD = 0xFFFFFFFF
LANE = np.arange(WARP_SIZE, dtype=np.int64)
LOCAL_BYTES = 4096
_SHARED_BYTES = 1 << 16


def same(value: int) -> Lanes:
    return np.full(WARP_SIZE, value, np.int64)


def signed(value: Lanes, bits: int = 32) -> Lanes:
    """The low `bits`, with their sign extended."""
    sign = 1 << bits - 1
    return ((value & 2 * sign - 1) ^ sign) - sign


class Block:
    """What the warps of a block share. `memory` is the GPU's, and a pointer is an offset in it."""

    def __init__(self, index: int, banks: dict[int, bytes], memory: Lanes) -> None:
        self.index = index
        self.banks = banks
        self.memory = memory
        self.shared = np.zeros(_SHARED_BYTES, np.uint8)
        self.barrier_votes = np.zeros(0, bool)


@dataclass(frozen=True)
class Access:
    """A load or a store in global memory, of `width` bytes at each address."""

    is_load: bool
    width: int
    addresses: Lanes


class Warp:
    """One warp.

    Attributes:
        live: The lanes that have not exited.
        converged: Those that are at the current instruction.
        active: Those of them that execute it.
        convergence_barriers: The lanes that each BSSY expects at its BSYNC.
        jump: Where the current instruction sends the active lanes, if it is a branch.
        access: What the current instruction did in global memory.
        barrier_votes: Its lanes' predicates at a barrier that reduces them.
    """

    def __init__(self, block: Block, index: int) -> None:
        self.block = block
        self.thread = LANE + WARP_SIZE * index
        self.local = np.zeros(WARP_SIZE * LOCAL_BYTES, np.uint8)
        self.live = self.converged = self.active = np.ones(WARP_SIZE, bool)
        self.convergence_barriers: dict[str, Lanes] = {}
        self.jump: Lanes | None = None
        self.access: Access | None = None
        self.barrier_votes = np.zeros(0, bool)
        self.barrier_reduction = ""
        # Each has the ordinary file first, and then the uniform one.
        self._registers = [[same(0)] * (ZERO + 1) for _ in range(2)]
        self._predicates = [[~self.live] * TRUE + [self.live] for _ in range(2)]

    def bits(self, operand: Operand, word: int = 0) -> Lanes:
        """One 32-bit word of an operand, whatever its prefix."""
        if operand.kind is Kind.REGISTER:
            return self._registers[operand.uniform][min(operand.value + word, ZERO)]
        if operand.kind is Kind.IMMEDIATE:
            return same(operand.value >> 32 * word & WORD)
        if operand.kind is Kind.CONSTANT:
            return self.constant(operand, 4, 4 * word)
        raise NotImplementedError(f"the operand {operand.text}")

    def bits64(self, operand: Operand) -> Lanes:
        return self.bits(operand) | self.bits(operand, 1) << 32

    def integer(self, operand: Operand) -> Lanes:
        """With its prefix. The negative of 0 is 2**32, which carries as it does in the adder."""
        if operand.prefix == "~":
            return self.bits(operand) ^ WORD
        if operand.prefix == "-":
            return (self.bits(operand) ^ WORD) + 1
        return self.bits(operand)

    def predicate(self, operand: Operand) -> Lanes:
        value = self._predicates[operand.uniform][operand.value]
        return ~value if operand.prefix else value

    def constant(self, operand: Operand, size: int, skip: int = 0) -> Lanes:
        bank = self.block.banks.get(operand.value)
        if bank is None:
            raise NotImplementedError(f"constant bank {operand.value}")
        offsets = ((self.address(operand) & 0xFFFF) + skip).tolist()
        values = {at: int.from_bytes(bank[at : at + size], "little") for at in set(offsets)}
        return np.array([values[at] for at in offsets], np.int64)

    def address(self, operand: Operand, wide: bool = False) -> Lanes:
        """In a `wide` one, a register with no suffix is the first of a pair."""
        total = same(0)
        for term in operand.terms:
            if term.kind is Kind.IMMEDIATE:
                total += term.value
            elif "64" in term.suffixes or (wide and not term.suffixes):
                total += self.bits64(term)
            else:
                scale = next((int(each[1:]) for each in term.suffixes if each[0] == "X"), 1)
                total += self.bits(term) * scale
        return total

    def write(self, operand: Operand, value: Any, word: int = 0) -> None:
        if operand.value != ZERO:
            low = np.asarray(value).astype(np.int64, copy=False) & WORD
            self._assign(self._registers[operand.uniform], operand, operand.value + word, low)

    def write64(self, operand: Operand, value: Lanes) -> None:
        self.write(operand, value)
        self.write(operand, value >> 32, 1)

    def write_predicate(self, operand: Operand, value: Any) -> None:
        if operand.value != TRUE:
            file = self._predicates[operand.uniform]
            self._assign(file, operand, operand.value, np.asarray(value, bool))

    def _assign(self, file: list[Lanes], operand: Operand, number: int, value: Lanes) -> None:
        merged = np.where(self.active, value, file[number])
        if operand.uniform:
            merged.fill(merged[self.active.argmax()])
        file[number] = merged
