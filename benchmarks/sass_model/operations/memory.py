"""Loads, stores and atomics. Their hints about caches and ordering are ignored."""

from __future__ import annotations

import operator
from collections.abc import Callable

import numpy as np

from benchmarks.sass_model.operations.table import operation
from benchmarks.sass_model.sass import Instruction, Kind, Operand
from benchmarks.sass_model.warp import (
    LANE,
    LOCAL_BYTES,
    WARP_SIZE,
    WORD,
    Access,
    Lanes,
    Warp,
    signed,
)

_WIDTHS = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_ATOMICS: dict[str, Callable[[int, int], int]] = {
    "ADD": operator.add,
    "POPC": operator.add,  # POPC.INC adds 1 for each lane.
    "MIN": min,
    "MAX": max,
    "OR": operator.or_,
    "AND": operator.and_,
    "EXCH": lambda old, new: new,
}


def _width(instruction: Instruction) -> int:
    return next((_WIDTHS[each] for each in instruction.modifiers if each in _WIDTHS), 4)


def _extended(instruction: Instruction, value: Lanes) -> Lanes:
    is_signed = "S8" in instruction.modifiers or "S16" in instruction.modifiers
    return signed(value, 8 * _width(instruction)) if is_signed else value


def _locate(warp: Warp, instruction: Instruction, operand: Operand) -> tuple[Lanes, Lanes]:
    """The memory that it names, and the offset in it of each active lane."""
    if instruction.opcode in ("LDS", "STS", "ATOMS"):
        memory, offsets = warp.block.shared, warp.address(operand) % warp.block.shared.size
    elif instruction.opcode in ("LDL", "STL"):
        memory, offsets = warp.local, LANE * LOCAL_BYTES + warp.address(operand) % LOCAL_BYTES
    else:
        memory, offsets = warp.block.memory, warp.address(operand, wide=True)
    offsets = offsets[warp.active]
    if (offsets % _width(instruction)).any() or offsets.min() < 0:
        raise IndexError("a misaligned or negative address")
    return memory, offsets


@operation("LDC", " ".join(_WIDTHS))
def load_constant(warp: Warp, instruction: Instruction) -> None:
    target, source = instruction.operands
    width = _width(instruction)
    words = [warp.constant(source, min(width, 4), skip) for skip in range(0, width, 4)]
    for word, value in enumerate(words):
        warp.write(target, _extended(instruction, value), word)


@operation("LDG LD LDS LDL", None)
def load(warp: Warp, instruction: Instruction) -> None:
    target, address = instruction.operands
    memory, offsets = _locate(warp, instruction, address)
    width = _width(instruction)
    loaded = np.zeros((WARP_SIZE, max(width, 4)), np.uint8)
    loaded[warp.active, :width] = memory[offsets[:, None] + np.arange(width)]
    for word, value in enumerate(loaded.view(np.uint32).T.astype(np.int64)):
        warp.write(target, _extended(instruction, value), word)
    if memory is warp.block.memory:
        warp.access = Access(True, width, offsets)


@operation("STG ST STS STL", None)
def store(warp: Warp, instruction: Instruction) -> None:
    address, source = instruction.operands
    memory, offsets = _locate(warp, instruction, address)
    width = _width(instruction)
    words = np.stack([warp.bits(source, word) for word in range(max(width // 4, 1))], 1)
    stored = words.astype(np.uint32).view(np.uint8)[warp.active, :width]
    memory[offsets[:, None] + np.arange(width)] = stored
    if memory is warp.block.memory:
        warp.access = Access(False, width, offsets)


@operation("ATOMS ATOMG RED REDG", f"{' '.join(_ATOMICS)} INC 32 E STRONG GPU")
def atomic(warp: Warp, instruction: Instruction) -> None:
    operands, modifiers = instruction.operands, instruction.modifiers
    place = next(i for i, each in enumerate(operands) if each.kind is Kind.ADDRESS)
    memory, offsets = _locate(warp, instruction, operands[place])
    name = next((each for each in modifiers if each in _ATOMICS), None)
    if name is None:
        raise NotImplementedError("this atomic")
    values = np.ones(WARP_SIZE, int) if name == "POPC" else warp.bits(operands[-1])
    words, earlier = memory.view(np.uint32), np.zeros(WARP_SIZE, np.int64)
    for lane, word in zip(LANE[warp.active], offsets // 4, strict=True):
        earlier[lane] = words[word]
        words[word] = _ATOMICS[name](int(earlier[lane]), int(values[lane])) & WORD
    if place > 0:
        warp.write(operands[place - 1], earlier)
