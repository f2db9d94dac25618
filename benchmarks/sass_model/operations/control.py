"""Branches, barriers, special registers, and what passes between lanes."""

from __future__ import annotations

import numpy as np

from benchmarks.sass_model.operations.table import operation
from benchmarks.sass_model.sass import INSTRUCTION_BYTES, Instruction, Kind
from benchmarks.sass_model.warp import LANE, WARP_SIZE, WORD, Lanes, Warp, same, signed

# Grids have one dimension and no clusters, and the window of shared memory begins at 0.
_ZERO_REGISTERS = ("SR_TID.Y", "SR_TID.Z", "SR_CTAID.Y", "SR_CTAID.Z", "SR_CgaCtaId", "SR_SWINHI")
_REDUCTIONS: dict[str, np.ufunc] = {
    "SUM": np.add,
    "MIN": np.minimum,
    "MAX": np.maximum,
    "AND": np.bitwise_and,
    "OR": np.bitwise_or,
    "XOR": np.bitwise_xor,
}


def _mask_of(lanes: Lanes) -> Lanes:
    return (lanes << LANE).sum(-1)


def _narrow_by_predicate(warp: Warp, instruction: Instruction) -> None:
    """Some instructions take a second guard as their first operand."""
    if instruction.operands and instruction.operands[0].kind is Kind.PREDICATE:
        warp.active = warp.active & warp.predicate(instruction.operands[0])


# execution.py lets lanes wait at BSYNC.
@operation("NOP BSYNC WARPSYNC DEPBAR YIELD ENDCOLLECTIVE MEMBAR ERRBAR CCTL BMOV", None)
def change_nothing(warp: Warp, instruction: Instruction) -> None:
    pass


@operation("EXIT")
def leave(warp: Warp, instruction: Instruction) -> None:
    _narrow_by_predicate(warp, instruction)
    warp.live = warp.live & ~warp.active


@operation("BSSY")
def expect_lanes(warp: Warp, instruction: Instruction) -> None:
    warp.convergence_barriers[instruction.operands[0].text] = warp.active


@operation("BREAK")
def release_lanes(warp: Warp, instruction: Instruction) -> None:
    _narrow_by_predicate(warp, instruction)
    name = instruction.operands[-1].text
    warp.convergence_barriers[name] = warp.convergence_barriers[name] & ~warp.active


@operation("BRA CALL", "DIV CONV U REL NOINC")
def branch(warp: Warp, instruction: Instruction) -> None:
    _narrow_by_predicate(warp, instruction)
    *others, target = instruction.operands
    if "DIV" in instruction.modifiers or "CONV" in instruction.modifiers:
        has_mask = others and others[-1].kind is Kind.REGISTER
        mask = warp.integer(others[-1])[warp.converged.argmax()] if has_mask else WORD
        diverged = ((mask >> LANE & 1 == 1) & warp.live & ~warp.converged).any()
        warp.active = warp.active & (diverged == ("DIV" in instruction.modifiers))
    warp.jump = same(target.value)


@operation("BRX BRXU")
def branch_by_table(warp: Warp, instruction: Instruction) -> None:
    distance, offset = instruction.operands
    following = instruction.address + INSTRUCTION_BYTES
    warp.jump = following + offset.value + signed(warp.bits(distance))


@operation("RET", "REL NODEC")
def return_from_call(warp: Warp, instruction: Instruction) -> None:
    _narrow_by_predicate(warp, instruction)
    warp.jump = warp.bits(instruction.operands[-2])


@operation("BAR", "SYNC DEFER_BLOCKING RED AND OR POPC")
def barrier(warp: Warp, instruction: Instruction) -> None:
    """execution.py lets the warp wait, and gathers the votes."""
    if "RED" in instruction.modifiers:
        warp.barrier_reduction = instruction.modifiers[1]
        warp.barrier_votes = warp.predicate(instruction.operands[-1])[warp.active]


@operation("B2R", "RESULT")
def read_barrier(warp: Warp, instruction: Instruction) -> None:
    count, *predicates = instruction.operands
    votes = warp.block.barrier_votes
    warp.write(count, votes.sum())
    for each in predicates:
        warp.write_predicate(each, votes.all() if warp.barrier_reduction == "AND" else votes.any())


@operation("S2R S2UR")
def read_special_register(warp: Warp, instruction: Instruction) -> None:
    target, source = instruction.operands
    values = dict.fromkeys(_ZERO_REGISTERS, same(0)) | {
        "SR_TID.X": warp.thread,
        "SR_CTAID.X": same(warp.block.index),
        "SR_LANEID": LANE,
        "SR_LTMASK": (1 << LANE) - 1,
    }
    if source.text not in values:
        raise NotImplementedError(f"the register {source.text}")
    warp.write(target, values[source.text])


@operation("SHFL", "IDX UP DOWN BFLY")
def shuffle(warp: Warp, instruction: Instruction) -> None:
    in_range, target, source, lane, bounds = instruction.operands
    (mode,) = instruction.modifiers
    distance, segment = warp.bits(lane) % WARP_SIZE, (warp.bits(bounds) >> 8) % WARP_SIZE
    limit = LANE & segment | warp.bits(bounds) % WARP_SIZE & ~segment
    partner = {
        "IDX": LANE & segment | distance & ~segment,
        "UP": LANE - distance,
        "DOWN": LANE + distance,
        "BFLY": LANE ^ distance,
    }[mode]
    valid = partner >= limit if mode == "UP" else partner <= limit
    warp.write(target, warp.bits(source)[np.where(valid, partner, LANE)])
    warp.write_predicate(in_range, valid)


@operation("VOTE VOTEU", "ANY ALL")
def vote(warp: Warp, instruction: Instruction) -> None:
    *ballots, target, source = instruction.operands
    votes = warp.predicate(source)
    for ballot in ballots:
        warp.write(ballot, _mask_of(votes & warp.active))
    cast = votes[warp.active]
    warp.write_predicate(target, cast.any() if "ANY" in instruction.modifiers else cast.all())


@operation("MATCH", "ANY")
def match(warp: Warp, instruction: Instruction) -> None:
    value = warp.bits(instruction.operands[-1])
    warp.write(instruction.operands[-2], _mask_of((value[:, None] == value) & warp.active))


@operation("REDUX", f"{' '.join(_REDUCTIONS)} S32")
def reduce_lanes(warp: Warp, instruction: Instruction) -> None:
    target, source = instruction.operands
    name = next((each for each in instruction.modifiers if each in _REDUCTIONS), "AND")
    value = signed(warp.bits(source)) if "S32" in instruction.modifiers else warp.bits(source)
    warp.write(target, _REDUCTIONS[name].reduce(value[warp.active]))
