"""Runs a case's launches, and traces one warp of each pass over the tensor."""

from __future__ import annotations

from dataclasses import dataclass

import numpy as np

from benchmarks.sass_model.cases import Case
from benchmarks.sass_model.execution import Issued, run_block
from benchmarks.sass_model.launches import Build, Launch, Memory
from benchmarks.sass_model.warp import WARP_SIZE, Block, Lanes
from tests.gpu_check import abi

_SECTOR_BYTES = 32
_SMALL_SIZE, _LARGE_SIZE = 1 << 12, 1 << 18
_TRACED_WARP = 1  # The first may have more to do than the others.


@dataclass(frozen=True)
class Trace:
    """What one warp issued in a launch.

    Attributes:
        traffic: For each instruction, the bytes that it moves from or to the GPU's memory.
        elements: The warp's share of the tensor.
    """

    launch: Launch
    issued: list[Issued]
    traffic: list[int]
    elements: float


@dataclass(frozen=True)
class Run:
    """`call` holds the arrays as they were before, and `memory` as they are afterwards."""

    call: abi.Call
    memory: Memory
    traces: list[Trace]


def run_case(build: Build, case: Case, architecture: int, size: int | None = None) -> Run:
    """A launch runs whole if a later one may need its results, and else only as far as needed."""
    size = size or _least_size(build, case, architecture)
    call = case.call(size)
    memory, launches = build.record(call, architecture)
    streamed = _streamed_bytes(call, memory)
    traces = []
    for launch in launches:
        code, warps = launch.kernel.code, launch.threads // WARP_SIZE or 1
        middle, traced = launch.blocks // 2, min(_TRACED_WARP, warps - 1)
        whole = launch is not launches[-1] or launch.blocks == 1
        together = whole or any(each.opcode == "BAR" for each in code.values())
        for index in range(launch.blocks) if whole else [middle]:
            block = Block(index, launch.banks, memory.bytes)
            issued = run_block(code, block, range(warps) if together else [traced])[traced]
            if index == middle and launch.blocks > 1:
                elements = size / launch.blocks / warps
                traces.append(Trace(launch, issued, _traffic(issued, streamed), elements))
    return Run(call, memory, [trace for trace in traces if any(trace.traffic)])


def _least_size(build: Build, case: Case, architecture: int) -> int:
    """The least power of two at which each pass has several blocks, as it has for a large one."""

    def passes(size: int) -> int:
        return sum(launch.blocks > 1 for launch in build.record(case.call(size), architecture)[1])

    size, wanted = _SMALL_SIZE, passes(_LARGE_SIZE)
    while passes(size) < wanted:
        size *= 2
    return size


def _streamed_bytes(call: abi.Call, memory: Memory) -> Lanes:
    """Marks the large arrays. Scalars, row numbers and the scratch are taken to be in a cache."""
    (tensor,) = call.tensors
    arrays = [array for name, array in tensor.arrays.items() if name != "rows"]
    streamed = np.zeros(memory.bytes.size, bool)
    for array in arrays if call.result is None else [*arrays, call.result]:
        streamed[memory.place_of(array)] = True
    return streamed


def _traffic(issued: list[Issued], streamed: Lanes) -> list[int]:
    """A byte is loaded once and stored once, and after that comes from a cache."""
    untouched = {True: streamed.copy(), False: streamed.copy()}
    traffic = []
    for each in issued:
        if each.access is None:
            traffic.append(0)
            continue
        sectors = np.unique(each.access.addresses // _SECTOR_BYTES)
        # A lone sector, such as one of scales, is shared with other warps.
        if len(sectors) == 1:
            starts, width = np.unique(each.access.addresses), each.access.width
        else:
            starts, width = sectors * _SECTOR_BYTES, _SECTOR_BYTES
        moved = starts[:, None] + np.arange(width)
        traffic.append(int(untouched[each.access.is_load][moved].sum()))
        untouched[each.access.is_load][moved] = False
    return traffic
