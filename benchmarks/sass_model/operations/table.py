"""The table of opcodes, and the comparisons that integers and floats share."""

from __future__ import annotations

import functools
from collections.abc import Callable

import numpy as np

from benchmarks.sass_model.sass import Instruction
from benchmarks.sass_model.warp import Lanes, Warp

Operation = Callable[[Warp, Instruction], None]

_ORDERS: dict[str, Callable[[Lanes, Lanes], Lanes]] = {
    "LT": np.less,
    "LE": np.less_equal,
    "GT": np.greater,
    "GE": np.greater_equal,
    "EQ": np.equal,
    "NE": lambda a, b: (a < b) | (a > b),
}
_TESTS = (*_ORDERS, *(f"{order}U" for order in _ORDERS), "NAN", "NUM")
COMPARISONS = " ".join((*_TESTS, "AND", "OR", "XOR"))

_TABLE: dict[str, tuple[Operation, list[str] | None]] = {}


def operation(opcodes: str, modifiers: str | None = "") -> Callable[[Operation], Operation]:
    """Enters a function for `opcodes`. It knows `modifiers`, or with None may ignore any."""

    def enter(function: Operation) -> Operation:
        for opcode in opcodes.split():
            _TABLE[opcode] = function, (None if modifiers is None else modifiers.split())
        return function

    return enter


@functools.cache
def find_operation(opcode: str, modifiers: tuple[str, ...]) -> Operation:
    # An opcode of the uniform datapath does what its namesake does.
    entry = _TABLE.get(opcode) or _TABLE.get(opcode.removeprefix("U"))
    if entry is None:
        raise NotImplementedError(f"the opcode {opcode}")
    function, known = entry
    if known is not None and (unknown := set(modifiers).difference(known)):
        raise NotImplementedError(f"the modifier {min(unknown)} of {opcode}")
    return function


def compare(instruction: Instruction, a: Lanes, b: Lanes) -> Lanes:
    test = next(each for each in instruction.modifiers if each in _TESTS)
    if test in _ORDERS:
        return _ORDERS[test](a, b)
    unordered = np.isnan(a) | np.isnan(b)
    if test in ("NAN", "NUM"):
        return unordered == (test == "NAN")
    return _ORDERS[test[:2]](a, b) | unordered


def combine(instruction: Instruction, result: Lanes, other: Lanes) -> Lanes:
    """Joins a comparison's result to the predicate that it takes as an operand."""
    if "AND" in instruction.modifiers:
        return result & other
    return result | other if "OR" in instruction.modifiers else result ^ other


def set_predicates(warp: Warp, instruction: Instruction, first: Lanes, second: Lanes) -> None:
    other = warp.predicate(instruction.operands[4])
    warp.write_predicate(instruction.operands[0], combine(instruction, first, other))
    warp.write_predicate(instruction.operands[1], combine(instruction, second, other))
