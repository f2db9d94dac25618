"""Runs the warps of a block through a kernel's instructions."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from benchmarks.sass_model.operations import find_operation
from benchmarks.sass_model.sass import INSTRUCTION_BYTES, Instruction
from benchmarks.sass_model.warp import Access, Block, Lanes, Warp

_MOST_INSTRUCTIONS = 400_000


class Issued(NamedTuple):
    """An instruction that a warp issued. It `ran` if its guard held in any lane."""

    instruction: Instruction
    ran: bool
    jumped: bool
    access: Access | None


def run_block(
    code: dict[int, Instruction], block: Block, indices: Iterable[int]
) -> dict[int, list[Issued]]:
    """Runs these warps in turn, from barrier to barrier, and returns the trace of each."""
    traces: dict[int, list[Issued]] = {index: [] for index in indices}
    warps = [Warp(block, index) for index in traces]
    runs = [_run(code, warp, trace) for warp, trace in zip(warps, traces.values(), strict=True)]
    with np.errstate(all="ignore"):
        while runs := [run for run in runs if next(run, None)]:
            block.barrier_votes = np.concatenate([warp.barrier_votes for warp in warps])
    return traces


def _run(code: dict[int, Instruction], warp: Warp, trace: list[Issued]) -> Iterator[Instruction]:
    """Yields at each barrier."""
    paths = {0: warp.live}  # The lanes at each address.
    while paths:
        instruction = code[_next_address(code, warp, paths)]
        warp.converged = warp.active = paths.pop(instruction.address)
        warp.jump = warp.access = None
        if instruction.guard:
            warp.active = warp.converged & warp.predicate(instruction.guard)
        if np.count_nonzero(warp.active):
            _execute(warp, instruction)
        ran = bool(np.count_nonzero(warp.active))
        trace.append(Issued(instruction, ran, ran and warp.jump is not None, warp.access))
        if len(trace) > _MOST_INSTRUCTIONS:
            raise RuntimeError(f"a warp has not ended after {_MOST_INSTRUCTIONS} instructions")

        staying = warp.converged & warp.live
        if warp.jump is not None:
            staying &= ~warp.active
            for target in set(warp.jump[warp.active].tolist()):
                _join(paths, target, warp.active & (warp.jump == target))
        if np.count_nonzero(staying):
            _join(paths, instruction.address + INSTRUCTION_BYTES, staying)
        if ran and instruction.opcode == "BAR":
            yield instruction


def _next_address(code: dict[int, Instruction], warp: Warp, paths: dict[int, Lanes]) -> int:
    """The lowest one whose lanes do not wait for others."""
    for address in sorted(paths):
        if code[address].opcode != "BSYNC":
            return address
        expected = warp.convergence_barriers[code[address].operands[0].text]
        if not (expected & warp.live & ~paths[address]).any():
            return address
    return min(paths)


def _join(paths: dict[int, Lanes], address: int, lanes: Lanes) -> None:
    paths[address] = paths[address] | lanes if address in paths else lanes


def _execute(warp: Warp, instruction: Instruction) -> None:
    try:
        find_operation(instruction.opcode, instruction.modifiers)(warp, instruction)
    except Exception as error:
        error.add_note(f"At {instruction.address:#x}: {instruction.text}")
        raise
