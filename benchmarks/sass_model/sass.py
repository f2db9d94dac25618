"""Reads the SASS that `cuobjdump -sass` prints."""

from __future__ import annotations

import enum
import functools
import re
from dataclasses import dataclass

INSTRUCTION_BYTES = 16
# The numbers of RZ and URZ, which read as 0, and of PT and UPT, which read as true.
ZERO, TRUE = 255, 7
SCOREBOARDS = 6

# Its address, its text, and the two halves of its encoding.
_LINE = re.compile(r"/\*([0-9a-f]+)\*/\s+(.*?)\s*;\s*/\* 0x(\w{16}) \*/\s*/\* 0x(\w{16}) \*/")
_REGISTER = re.compile(r"(U|S)?([RP])(\d+|Z|T)((?:\.\w+)*)")
_CONSTANT = re.compile(r"c\[(\w+)\] ?\[(.*)\]((?:\.\w+)*)")
_ADDRESS = re.compile(r"(?:desc\[\w+\])?\[(.*)\]")
_FLOAT = re.compile(r"[-+]?(INF|[QS]NAN|[\d.]+(e[-+]?\d+)?)")
_FIRST_CONTROL_BIT = 41


class Kind(enum.Enum):
    REGISTER = enum.auto()
    PREDICATE = enum.auto()
    IMMEDIATE = enum.auto()
    CONSTANT = enum.auto()
    ADDRESS = enum.auto()
    NAME = enum.auto()  # Such as SR_TID.X, or B0.


@dataclass(frozen=True)
class Operand:
    """One operand.

    Attributes:
        value: A register's number, an immediate's bits, or a constant's bank.
        prefix: "-", "~", "!" or "".
        suffixes: Such as "64" or "H0_H0".
        terms: What an address or a constant's offset is the sum of.
    """

    kind: Kind
    text: str
    value: int = 0
    uniform: bool = False
    prefix: str = ""
    absolute: bool = False
    suffixes: tuple[str, ...] = ()
    terms: tuple[Operand, ...] = ()


@dataclass(frozen=True)
class Instruction:
    """One instruction, with what the compiler tells the scheduler about it.

    Attributes:
        stall: The cycles until the warp may issue again.
        write_scoreboard: Is held until the result has arrived. From `SCOREBOARDS` on, none.
        read_scoreboard: Is held until the operands have been read.
        waits_for: The scoreboards that must be free before it issues.
    """

    address: int
    text: str
    guard: Operand | None
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[Operand, ...]
    stall: int
    write_scoreboard: int
    read_scoreboard: int
    waits_for: tuple[int, ...]


def parse(listing: str) -> dict[int, Instruction]:
    """The instructions of one kernel, by address."""
    instructions = (
        _instruction(int(address, 16), text, int(low, 16), int(high, 16))
        for address, text, low, high in _LINE.findall(listing)
    )
    return {instruction.address: instruction for instruction in instructions}


def _instruction(address: int, text: str, low: int, high: int) -> Instruction:
    guard, rest = None, text.replace(".reuse", "")
    if rest.startswith("@"):
        name, rest = rest[1:].split(None, 1)
        guard = _operand(name)
    mnemonic, _, rest = rest.partition(" ")
    opcode, *modifiers = mnemonic.split(".")
    words = rest.split() if opcode in ("RET", "BRX", "BRXU") else rest.split(",")

    operands: list[Operand] = []
    for word in filter(None, map(str.strip, words)):
        if not _FLOAT.fullmatch(word):
            operands.append(_operand(word))
        # The text loses a NaN's bits, and shows a pair of halves as two operands.
        elif not (operands and _FLOAT.fullmatch(operands[-1].text)):
            operands.append(Operand(Kind.IMMEDIATE, word, low >> 32))

    control = high >> _FIRST_CONTROL_BIT
    return Instruction(
        address,
        text,
        guard,
        opcode,
        tuple(modifiers),
        tuple(operands),
        stall=control & 15,
        write_scoreboard=control >> 5 & 7,
        read_scoreboard=control >> 8 & 7,
        waits_for=tuple(board for board in range(SCOREBOARDS) if control >> 11 + board & 1),
    )


@functools.cache
def _operand(text: str) -> Operand:
    if re.fullmatch(r"-?0x[0-9a-f]+", text):
        return Operand(Kind.IMMEDIATE, text, int(text, 16))
    prefix = text[0] if text[0] in "-~!" else ""
    bare, absolute = text.removeprefix(prefix).replace("|", ""), "|" in text
    if found := _REGISTER.fullmatch(bare):
        kind = Kind.REGISTER if found[2] == "R" else Kind.PREDICATE
        number = {"Z": ZERO, "T": TRUE}.get(found[3]) or int(found[3])
        suffixes = tuple(found[4].split(".")[1:])
        return Operand(kind, text, number, found[1] == "U", prefix, absolute, suffixes)
    if found := _CONSTANT.fullmatch(bare):
        bank, suffixes = int(found[1], 16), tuple(found[3].split(".")[1:])
        terms = _terms(found[2])
        return Operand(Kind.CONSTANT, text, bank, False, prefix, absolute, suffixes, terms)
    if found := _ADDRESS.fullmatch(bare):
        return Operand(Kind.ADDRESS, text, terms=_terms(found[1]))
    return Operand(Kind.NAME, text)


def _terms(text: str) -> tuple[Operand, ...]:
    return tuple(_operand(term.strip()) for term in text.split("+"))
