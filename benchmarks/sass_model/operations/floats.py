"""Floating-point arithmetic and conversions. Values are worked out in float64, and then rounded."""

from __future__ import annotations

import re
from collections.abc import Callable, Sequence
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.sass_model.operations.integers import fields, joined
from benchmarks.sass_model.operations.table import (
    COMPARISONS,
    combine,
    compare,
    operation,
    set_predicates,
)
from benchmarks.sass_model.sass import Instruction, Kind, Operand
from benchmarks.sass_model.warp import WORD, Lanes, Warp

_TYPES: dict[str, Any] = {"F16": np.float16, "BF16": ml_dtypes.bfloat16, "F32": np.float32}
_DIRECTIONS = ("RZ", "RM", "RP")
_ROUNDINGS = " ".join(("FTZ", *_DIRECTIONS))
_INTEGER_TYPES = "U8 S8 U16 S16 U32 S32 U64 S64"
_SCALES = {"M2": 2, "M4": 4, "M8": 8, "D2": 1 / 2, "D4": 1 / 4, "D8": 1 / 8}
_SMALLEST_NORMAL = 2.0**-126
# Outside this range a quotient takes the slow path. The hardware's own range is not documented.
_PLAIN_QUOTIENTS = (1e-30, 1e30)
_FUNCTIONS: dict[str, Callable[[Lanes], Lanes]] = {
    "RCP": np.reciprocal,
    "RSQ": lambda x: 1 / np.sqrt(x),
    "SQRT": np.sqrt,
    "EX2": np.exp2,
    "LG2": np.log2,
    "TANH": np.tanh,
}
_TO_INTEGER: dict[str, Callable[[Lanes], Lanes]] = {
    "TRUNC": np.trunc,
    "FLOOR": np.floor,
    "CEIL": np.ceil,
}


def _decoded(bits: Lanes, type_name: str) -> Lanes:
    unsigned = np.uint32 if type_name == "F32" else np.uint16
    return bits.astype(unsigned).view(_TYPES[type_name]).astype(np.float64)


def _encoded(value: Lanes, type_name: str, modifiers: Sequence[str] = ()) -> Lanes:
    """The bits of `value`, once it is clamped, rounded and flushed as the modifiers say."""
    if "SAT" in modifiers:
        value = np.fmin(np.fmax(value, 0), 1)
    if "RELU" in modifiers:
        value = np.maximum(value, 0)
    nearest = value.astype(_TYPES[type_name])
    bits = nearest.view(np.uint32 if type_name == "F32" else np.uint16).astype(np.int64)
    if any(each in modifiers for each in _DIRECTIONS):
        away = value < 0 if "RM" in modifiers else (value > 0) & ("RP" in modifiers)
        excess = np.abs(nearest.astype(np.float64)) - np.abs(value)
        bits = bits + (away & (excess < 0)) - (~away & (excess > 0))
    return _flushed(bits) if "FTZ" in modifiers and type_name == "F32" else bits


def _flushed(bits: Lanes) -> Lanes:
    return np.where(bits & 0x7F800000, bits, bits & 0x80000000)


def _with_prefix(value: Lanes, operand: Operand) -> Lanes:
    value = np.abs(value) if operand.absolute else value
    return -value if operand.prefix else value


def _single(warp: Warp, instruction: Instruction, operand: Operand) -> Lanes:
    bits = warp.bits(operand)
    bits = _flushed(bits) if "FTZ" in instruction.modifiers else bits
    return _with_prefix(_decoded(bits, "F32"), operand)


def _double(warp: Warp, operand: Operand) -> Lanes:
    # An immediate is the high word.
    bits = warp.bits(operand) << 32 if operand.kind is Kind.IMMEDIATE else warp.bits64(operand)
    return _with_prefix(bits.view(np.float64), operand)


def _half_type(instruction: Instruction) -> str:
    return "BF16" if "BF16_V2" in instruction.modifiers else "F16"


def _halves(warp: Warp, operand: Operand, type_name: str) -> Lanes:
    """A row for the low half, and one for the high."""
    bits = warp.bits(operand)
    if "F32" in operand.suffixes:
        rows = np.stack([_encoded(_decoded(bits, "F32"), type_name, ["RZ"])] * 2)
    else:
        swizzle = operand.suffixes[0] if operand.suffixes else "H1_H0"
        rows = fields(bits, 16, False)[[int(swizzle[-1]), int(swizzle[1])]]
    return _with_prefix(_decoded(rows, type_name), operand)


def _read(warp: Warp, instruction: Instruction, operand: Operand, type_name: str) -> Lanes:
    if type_name == "F64":
        return _double(warp, operand)
    if type_name == "F32":
        return _single(warp, instruction, operand)
    return _halves(warp, operand, type_name)[0]


def _write(warp: Warp, instruction: Instruction, value: Lanes, type_name: str = "F32") -> None:
    if type_name == "F64":
        warp.write64(instruction.operands[0], value.astype(np.float64).view(np.int64))
    else:
        warp.write(instruction.operands[0], _encoded(value, type_name, instruction.modifiers))


def _float_types(instruction: Instruction) -> list[str]:
    return [each for each in instruction.modifiers if each in (*_TYPES, "F64")] or ["F32"]


def _integer_type(instruction: Instruction) -> tuple[int, bool]:
    """Its bits, and whether it is signed."""
    name = next((each for each in instruction.modifiers if re.fullmatch(r"[US]\d+", each)), "S32")
    return int(name[1:]), name[0] == "S"


def _arithmetic(instruction: Instruction, values: list[Lanes]) -> Lanes:
    if "MUL" in instruction.opcode:
        return values[0] * values[1]
    a, b = values if "ADD" in instruction.opcode else (values[0] * values[1], values[2])
    total = a + b
    if total.dtype == np.float64 and any(each in instruction.modifiers for each in _DIRECTIONS):
        # Rounded to odd, so that what float64 drops still decides a directed rounding.
        part = total - a
        error = (a - (total - part)) + (b - part)
        moves = (np.abs(error) > 0) & (total.view(np.int64) & 1 == 0)
        total = np.where(moves, np.nextafter(total, error * np.inf), total)
    return total


def _extreme(warp: Warp, instruction: Instruction, a: Lanes, b: Lanes) -> Lanes:
    wants_minimum = warp.predicate(instruction.operands[3])
    if "NAN" in instruction.modifiers:
        return np.where(wants_minimum, np.minimum(a, b), np.maximum(a, b))
    return np.where(wants_minimum, np.fmin(a, b), np.fmax(a, b))


def _whole(instruction: Instruction, value: Lanes) -> Lanes:
    chosen = (_TO_INTEGER[each] for each in instruction.modifiers if each in _TO_INTEGER)
    return next(chosen, np.rint)(value)


@operation("FADD FMUL FFMA", f"{_ROUNDINGS} SAT {' '.join(_SCALES)}")
def single_arithmetic(warp: Warp, instruction: Instruction) -> None:
    values = [_single(warp, instruction, each) for each in instruction.operands[1:]]
    scale = next((_SCALES[each] for each in instruction.modifiers if each in _SCALES), 1)
    _write(warp, instruction, _arithmetic(instruction, values) * scale)


# Only the slow paths of quotients and roots round in a direction, which is not modelled.
@operation("DADD DMUL DFMA")
def double_arithmetic(warp: Warp, instruction: Instruction) -> None:
    values = [_double(warp, each).astype(np.longdouble) for each in instruction.operands[1:]]
    _write(warp, instruction, _arithmetic(instruction, values), "F64")


@operation("HADD2 HMUL2 HFMA2 HMNMX2", "BF16_V2 F32 MMA SAT RELU NAN")
def half_arithmetic(warp: Warp, instruction: Instruction) -> None:
    target, *sources = instruction.operands
    type_name = _half_type(instruction)
    if instruction.opcode == "HMNMX2":
        a, b = (_halves(warp, each, type_name) for each in sources[:2])
        result = _extreme(warp, instruction, a, b)
    else:
        result = _arithmetic(instruction, [_halves(warp, each, type_name) for each in sources])
    if "F32" in instruction.modifiers:
        _write(warp, instruction, result[0])
    else:
        warp.write(target, joined(_encoded(result, type_name, instruction.modifiers)))


@operation("FMNMX", "FTZ NAN")
def minimum_or_maximum(warp: Warp, instruction: Instruction) -> None:
    a, b = (_single(warp, instruction, each) for each in instruction.operands[1:3])
    _write(warp, instruction, _extreme(warp, instruction, a, b))


@operation("FSEL", "FTZ")
def select(warp: Warp, instruction: Instruction) -> None:
    def bits(operand: Operand) -> Lanes:  # It also moves words that are not floats.
        value = warp.bits(operand) & (WORD >> 1 if operand.absolute else WORD)
        value = _flushed(value) if instruction.modifiers else value
        return value ^ 0x80000000 if operand.prefix else value

    target, a, b, choice = instruction.operands
    warp.write(target, np.where(warp.predicate(choice), bits(a), bits(b)))


@operation("FSETP DSETP", f"{COMPARISONS} FTZ")
def compare_to_predicate(warp: Warp, instruction: Instruction) -> None:
    type_name = "F64" if instruction.opcode == "DSETP" else "F32"
    a, b = (_read(warp, instruction, each, type_name) for each in instruction.operands[2:4])
    result = compare(instruction, a, b)
    set_predicates(warp, instruction, result, ~result)


@operation("FSET", f"{COMPARISONS} FTZ BF")
def compare_to_register(warp: Warp, instruction: Instruction) -> None:
    target, a, b, other = instruction.operands
    result = compare(instruction, _single(warp, instruction, a), _single(warp, instruction, b))
    true = 0x3F800000 if "BF" in instruction.modifiers else WORD
    warp.write(target, combine(instruction, result, warp.predicate(other)) * true)


@operation("HSETP2", f"{COMPARISONS} BF16_V2")
def compare_halves_to_predicates(warp: Warp, instruction: Instruction) -> None:
    a, b = (_halves(warp, each, _half_type(instruction)) for each in instruction.operands[2:4])
    set_predicates(warp, instruction, *compare(instruction, a, b))


@operation("HSET2", f"{COMPARISONS} BF16_V2 BF")
def compare_halves_to_register(warp: Warp, instruction: Instruction) -> None:
    target, a, b, other = instruction.operands
    type_name = _half_type(instruction)
    result = compare(instruction, _halves(warp, a, type_name), _halves(warp, b, type_name))
    true = _encoded(np.ones(1), type_name) if "BF" in instruction.modifiers else 0xFFFF
    warp.write(target, joined(combine(instruction, result, warp.predicate(other)) * true))


@operation("FCHK")
def check_quotient(warp: Warp, instruction: Instruction) -> None:
    values = np.abs([_single(warp, instruction, each) for each in instruction.operands[1:]])
    least, most = _PLAIN_QUOTIENTS
    warp.write_predicate(instruction.operands[0], ~((values > least) & (values < most)).all(0))


@operation("MUFU", f"{' '.join(_FUNCTIONS)} RCP64H RSQ64H")
def special_function(warp: Warp, instruction: Instruction) -> None:
    """Exact, where the hardware's last bits are approximate."""
    target, source = instruction.operands
    (name,) = instruction.modifiers
    if name.endswith("64H"):
        value = _with_prefix((warp.bits(source) << 32).view(np.float64), source)
        warp.write(target, _FUNCTIONS[name[:3]](value).view(np.int64) >> 32)
    else:
        value = _single(warp, instruction, source)
        value = np.where(np.abs(value) < _SMALLEST_NORMAL, value * 0, value)
        warp.write(target, _encoded(_FUNCTIONS[name](value), "F32", ["FTZ"]))


@operation("F2F", f"{_ROUNDINGS} F16 BF16 F32 F64")
def float_to_float(warp: Warp, instruction: Instruction) -> None:
    to, source = _float_types(instruction)
    _write(warp, instruction, _read(warp, instruction, instruction.operands[1], source), to)


@operation("F2FP", "F16 BF16 F32 PACK_AB RZ RELU")
def floats_to_halves(warp: Warp, instruction: Instruction) -> None:
    target, high, low = instruction.operands
    type_name = "BF16" if "BF16" in instruction.modifiers else "F16"
    values = np.stack([_single(warp, instruction, each) for each in (low, high)])
    warp.write(target, joined(_encoded(values, type_name, instruction.modifiers)))


@operation("FRND", f"FTZ F64 {' '.join(_TO_INTEGER)}")
def round_to_whole(warp: Warp, instruction: Instruction) -> None:
    (type_name,) = _float_types(instruction)
    value = _read(warp, instruction, instruction.operands[1], type_name)
    _write(warp, instruction, _whole(instruction, value), type_name)


@operation("I2F I2FP", f"{_ROUNDINGS} {_INTEGER_TYPES} F16 F32 F64")
def integer_to_float(warp: Warp, instruction: Instruction) -> None:
    source = instruction.operands[1]
    bits, is_signed = _integer_type(instruction)
    if bits == 64:
        value = warp.bits64(source).view(np.int64 if is_signed else np.uint64)
    else:
        field = int(source.suffixes[0][1]) if source.suffixes else 0  # Such as B2, or H1.
        value = fields(warp.integer(source), bits, is_signed)[field]
    _write(warp, instruction, value.astype(np.float64), _float_types(instruction)[0])


@operation("F2I", f"FTZ NTZ {' '.join(_TO_INTEGER)} {_INTEGER_TYPES} F16 F64")
def float_to_integer(warp: Warp, instruction: Instruction) -> None:
    target, source = instruction.operands
    bits, is_signed = _integer_type(instruction)
    least = -(1 << bits - 1) if is_signed else 0
    value = _whole(instruction, _read(warp, instruction, source, _float_types(instruction)[0]))
    # In Python's integers, as the limits of 64 bits are not floats.
    clamped = [min(max(int(each), least), least + (1 << bits) - 1) for each in np.nan_to_num(value)]
    warp.write(target, [each & WORD for each in clamped])
    if bits == 64:
        warp.write(target, [each >> 32 for each in clamped], 1)


@operation("F2IP", "U8 S8 F32 NTZ TRUNC")
def floats_to_bytes(warp: Warp, instruction: Instruction) -> None:
    target, a, b, rest = instruction.operands
    limits = (0, 255) if "U8" in instruction.modifiers else (-128, 127)
    values = _whole(instruction, np.stack([_single(warp, instruction, each) for each in (a, b)]))
    high, low = np.nan_to_num(values).clip(*limits).astype(np.int64) & 255
    warp.write(target, warp.bits(rest) << 16 | high << 8 | low)
