"""Moves, integer arithmetic, and operations on bits and predicates."""

from __future__ import annotations

import numpy as np

from benchmarks.sass_model.operations.table import COMPARISONS, compare, operation, set_predicates
from benchmarks.sass_model.sass import TRUE, Instruction, Kind, Operand
from benchmarks.sass_model.warp import WORD, Lanes, Warp, same, signed

_PREDICATES = [Operand(Kind.PREDICATE, f"P{number}", number) for number in range(TRUE)]


def fields(value: Lanes, bits: int, is_signed: bool) -> Lanes:
    """A row for each field of a word, from the lowest on."""
    rows = value >> np.arange(0, 32, bits)[:, None]
    return signed(rows, bits) if is_signed else rows & (1 << bits) - 1


def joined(rows: Lanes) -> Lanes:
    """The inverse of `fields`."""
    bits = 32 // len(rows)
    return ((rows & (1 << bits) - 1) << np.arange(0, 32, bits)[:, None]).sum(0)


def _typed(instruction: Instruction, value: Lanes) -> Lanes:
    return value & WORD if "U32" in instruction.modifiers else signed(value)


def _split_carries(
    warp: Warp, instruction: Instruction
) -> tuple[list[Operand], list[Operand], Lanes | int]:
    """The predicates that take its carries, its sources, and the carries that come in."""
    carries, sources = [], list(instruction.operands[1:])
    carried: Lanes | int = 0
    while sources[0].kind is Kind.PREDICATE:
        carries.append(sources.pop(0))
    while sources[-1].kind is Kind.PREDICATE:
        carried = carried + warp.predicate(sources.pop()).astype(np.int64)
    return carries, sources, carried


def _write_sum(warp: Warp, instruction: Instruction, carries: list[Operand], total: Lanes) -> None:
    warp.write(instruction.operands[0], total)
    for earlier, carry in enumerate(carries):
        warp.write_predicate(carry, total >> 32 > earlier)


@operation("MOV R2UR")
def move(warp: Warp, instruction: Instruction) -> None:
    warp.write(instruction.operands[0], warp.integer(instruction.operands[1]))


@operation("CS2R")
def clear_pair(warp: Warp, instruction: Instruction) -> None:
    warp.write64(instruction.operands[0], warp.bits(instruction.operands[1]))


@operation("SEL")
def select(warp: Warp, instruction: Instruction) -> None:
    target, a, b, choice = instruction.operands
    warp.write(target, np.where(warp.predicate(choice), warp.integer(a), warp.integer(b)))


@operation("IADD3", "X")
def add_three(warp: Warp, instruction: Instruction) -> None:
    carries, (a, b, c), carried = _split_carries(warp, instruction)
    total = warp.integer(a) + warp.integer(b) + warp.integer(c) + carried
    _write_sum(warp, instruction, carries, total)


@operation("VIADD", "16x2")
def add(warp: Warp, instruction: Instruction) -> None:
    bits = 16 if instruction.modifiers else 32
    a, b = (fields(warp.integer(each), bits, False) for each in instruction.operands[1:])
    warp.write(instruction.operands[0], joined(a + b))


@operation("IMAD", "U32 WIDE HI X MOV SHL IADD")
def multiply_add(warp: Warp, instruction: Instruction) -> None:
    carries, (a, b, c), carried = _split_carries(warp, instruction)
    target, modifiers = instruction.operands[0], instruction.modifiers
    product = _typed(instruction, warp.integer(a)) * _typed(instruction, warp.integer(b))
    if "WIDE" not in modifiers and "HI" not in modifiers:
        warp.write(target, product + warp.integer(c) + carried)
        return
    addend = warp.bits64(c)
    addend = {"": addend, "-": -addend, "~": ~addend}[c.prefix]
    total = product + addend + carried
    for carry in carries:
        warp.write_predicate(carry, total.view(np.uint64) < addend.view(np.uint64))
    if "WIDE" in modifiers:
        warp.write64(target, total)
    else:
        warp.write(target, total >> 32)


@operation("LEA", "HI X SX32")
def shift_add(warp: Warp, instruction: Instruction) -> None:
    carries, (a, b, *upper, shift), carried = _split_carries(warp, instruction)
    value = warp.bits(a)
    if "HI" in instruction.modifiers:
        value = value | warp.bits(upper[0]) << 32 if upper else signed(value)
        shifted = value << shift.value >> 32 & WORD
    else:
        shifted = value << shift.value & WORD
    if a.prefix:
        shifted = (shifted ^ WORD) + (a.prefix == "-")
    _write_sum(warp, instruction, carries, shifted + warp.integer(b) + carried)


@operation("IDP", "4A 2A LO HI U8 S8 U16 S16")
def dot_product(warp: Warp, instruction: Instruction) -> None:
    target, a, b, c = instruction.operands
    type_a, type_b = instruction.modifiers[-2:]
    left = fields(warp.bits(a), int(type_a[1:]), type_a[0] == "S")
    right = fields(warp.bits(b), 8, type_b[0] == "S")
    right = right[2:] if "HI" in instruction.modifiers else right[: len(left)]
    warp.write(target, (left * right).sum(0) + warp.integer(c))


@operation("IMNMX VIMNMX VIMNMX3 VIADDMNMX", "U32 U16x2 S16x2 RELU")
def minimum_or_maximum(warp: Warp, instruction: Instruction) -> None:
    target, *sources, wants_minimum = instruction.operands
    type_name = next((each for each in instruction.modifiers if each != "RELU"), "S32")
    bits, is_signed = int(type_name[1:3]), type_name[0] == "S"
    values = [fields(warp.integer(each), bits, is_signed) for each in sources]
    if instruction.opcode == "VIADDMNMX":
        values = [fields(joined(values[0] + values[1]), bits, is_signed), values[2]]
    result = np.where(warp.predicate(wants_minimum), np.min(values, 0), np.max(values, 0))
    warp.write(target, joined(result.clip(0) if "RELU" in instruction.modifiers else result))


@operation("IABS")
def absolute(warp: Warp, instruction: Instruction) -> None:
    warp.write(instruction.operands[0], np.abs(signed(warp.integer(instruction.operands[1]))))


@operation("I2IP", "U8 S8 S32 SAT")
def saturate_and_pack(warp: Warp, instruction: Instruction) -> None:
    target, a, b, rest = instruction.operands
    limits = (0, 255) if "U8" in instruction.modifiers else (-128, 127)
    high, low = (signed(warp.bits(each)).clip(*limits) & 255 for each in (a, b))
    warp.write(target, warp.bits(rest) << 16 | high << 8 | low)


@operation("ISETP", f"{COMPARISONS} U32 EX")
def compare_integers(warp: Warp, instruction: Instruction) -> None:
    a, b = (_typed(instruction, warp.integer(each)) for each in instruction.operands[2:4])
    result = compare(instruction, a, b)
    if "EX" in instruction.modifiers:  # Of equal high words, the low ones decide.
        result = np.where(a == b, warp.predicate(instruction.operands[5]), result)
    set_predicates(warp, instruction, result, ~result)


@operation("LOP3", "LUT")
def logic(warp: Warp, instruction: Instruction) -> None:
    *nonzero, target, a, b, c, table, other = instruction.operands
    x, y, z = warp.integer(a), warp.integer(b), warp.integer(c)
    result = same(0)
    for row in range(8):
        if table.value >> row & 1:
            result |= (x if row & 4 else ~x) & (y if row & 2 else ~y) & (z if row & 1 else ~z)
    warp.write(target, result)
    for predicate in nonzero:
        warp.write_predicate(predicate, (result & WORD != 0) | warp.predicate(other))


@operation("PLOP3", "LUT")
def predicate_logic(warp: Warp, instruction: Instruction) -> None:
    operands, row = instruction.operands, same(0)
    for source in operands[2:5]:
        bit = warp.bits(source) >> 31 if "SIGN" in source.suffixes else warp.predicate(source)
        row = 2 * row + bit
    for target, table in zip(operands[:2], operands[5:], strict=True):
        warp.write_predicate(target, table.value >> row & 1)


@operation("SHF", "L R W HI U32 S32 U64 S64")
def funnel_shift(warp: Warp, instruction: Instruction) -> None:
    target, low, amount, high = instruction.operands
    modifiers = instruction.modifiers
    wide = "U64" in modifiers or "S64" in modifiers
    if "W" in modifiers:
        distance = warp.bits(amount) & (63 if wide else 31)
    else:
        distance = np.minimum(warp.bits(amount), 64 if wide else 32)
    value = warp.bits(low) | warp.bits(high) << 32
    if "L" in modifiers:
        value = value << distance
    elif "S32" in modifiers or "S64" in modifiers:
        value = value >> distance
    else:
        value = (value.view(np.uint64) >> distance.view(np.uint64)).view(np.int64)
    warp.write(target, value >> 32 if "HI" in modifiers else value)


@operation("PRMT")
def permute_bytes(warp: Warp, instruction: Instruction) -> None:
    target, low, selector, high = instruction.operands
    selectors = fields(warp.bits(selector), 4, False)[:4]
    chosen = (warp.bits(low) | warp.bits(high) << 32) >> 8 * (selectors & 7) & 255
    warp.write(target, joined(np.where(selectors & 8, (chosen >> 7) * 255, chosen)))


@operation("SGXT", "U32")
def extend(warp: Warp, instruction: Instruction) -> None:
    target, source, width = instruction.operands
    limit = 1 << np.minimum(warp.bits(width), 32)
    value, sign = warp.bits(source) & limit - 1, limit >> 1
    warp.write(target, value if instruction.modifiers else (value ^ sign) - sign)


@operation("BMSK")
def bit_mask(warp: Warp, instruction: Instruction) -> None:
    start, width = (np.minimum(warp.bits(each), 32) for each in instruction.operands[1:])
    warp.write(instruction.operands[0], (1 << width) - 1 << start)


@operation("BREV")
def reverse_bits(warp: Warp, instruction: Instruction) -> None:
    target, source = instruction.operands
    warp.write(target, joined(fields(warp.bits(source), 1, False)[::-1]))


@operation("FLO", "U32 SH")
def find_leading_one(warp: Warp, instruction: Instruction) -> None:
    value = _typed(instruction, warp.integer(instruction.operands[-1]))
    place = np.frexp(np.where(value < 0, ~value, value))[1] - 1
    if "SH" in instruction.modifiers:
        place = np.where(place < 0, place, 31 - place)
    warp.write(instruction.operands[0], place)


@operation("POPC")
def count_ones(warp: Warp, instruction: Instruction) -> None:
    target, source = instruction.operands
    warp.write(target, fields(warp.integer(source), 1, False).sum(0))


@operation("P2R", "B1 B2 B3")
def predicates_to_register(warp: Warp, instruction: Instruction) -> None:
    target, _, rest, chosen = instruction.operands
    shift = 8 * int(instruction.modifiers[0][1]) if instruction.modifiers else 0
    value = sum(warp.predicate(each).astype(np.int64) << each.value for each in _PREDICATES)
    mask = warp.bits(chosen) << shift
    warp.write(target, warp.bits(rest) & ~mask | value << shift & mask)


@operation("R2P")
def register_to_predicates(warp: Warp, instruction: Instruction) -> None:
    _, source, chosen = instruction.operands
    value = warp.bits(source) >> (8 * int(source.suffixes[0][1]) if source.suffixes else 0)
    for predicate in _PREDICATES:
        if chosen.value >> predicate.value & 1:
            warp.write_predicate(predicate, value >> predicate.value & 1)
