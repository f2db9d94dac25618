"""Replays a trace on one scheduler of an SM, with as many warps as are resident there.

It leaves out launches, tails, waits at barriers and the instruction cache.
"""

from __future__ import annotations

import heapq
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import NamedTuple

from benchmarks.sass_model.execution import Issued
from benchmarks.sass_model.gpus import SCHEDULERS_PER_SM, Gpu, class_of
from benchmarks.sass_model.sass import SCOREBOARDS, Instruction
from benchmarks.sass_model.tracing import Trace

# In cycles. That of LDG is for a load from a cache.
_MEMORY_LATENCY = 600
_LATENCIES = {
    "LDG": 35,
    "LDL": 35,
    "LDC": 30,
    "SHFL": 25,
    "LDS": 25,
    "MATCH": 40,
    "REDUX": 30,
    "S2R": 25,
}
_OTHER_LATENCY = 18
_OPERAND_READ = 12
_TAKEN_BRANCH = 6

# Warps start this many cycles apart for each instruction of the trace, so as not to move in step.
_STAGGER = 1.3
# How often each warp runs the trace. The first time is not counted.
_ROUNDS = 4


@dataclass(frozen=True)
class Estimate:
    """The model's result for one pass.

    Attributes:
        cycles: What one warp costs its scheduler.
        memory_cycles: What its bytes alone would cost.
        busy: The cycles for which it holds each pipe, and the scheduler's issue.
        waits: How often it stops for loads from memory.
        milliseconds: For 10^9 elements.
    """

    resident_warps: int
    cycles: float
    memory_cycles: float
    busy: Counter[str]
    waits: int
    milliseconds: float


class _Cost(NamedTuple):
    instruction: Instruction
    stall: int
    pipe: str
    held: int
    latency: int
    bytes: int
    is_load: bool


def estimate(trace: Trace, gpu: Gpu) -> Estimate:
    resident = gpu.resident_warps(trace.launch.kernel.registers, trace.launch.threads)
    costs = [_cost(*each, gpu) for each in zip(trace.issued, trace.traffic, strict=True)]
    memory_cycles = sum(trace.traffic) / gpu.bytes_per_cycle
    warps = max(resident // SCHEDULERS_PER_SM, 1)
    cycles = max(_replay(costs, warps, gpu.bytes_per_cycle), memory_cycles)

    busy = Counter(issue=len(costs))
    for cost in costs:
        if cost.held:
            busy[cost.pipe] += cost.held
    nanoseconds = cycles / trace.elements / gpu.sms / SCHEDULERS_PER_SM / gpu.gigahertz
    return Estimate(resident, cycles, memory_cycles, busy, _waits(costs), nanoseconds * 1e3)


def _cost(issued: Issued, traffic: int, gpu: Gpu) -> _Cost:
    instruction = issued.instruction
    pipe, held = gpu.pipes.get(class_of(instruction), ("", 0))
    latency = _LATENCIES.get(instruction.opcode, _OTHER_LATENCY + held)
    return _Cost(
        instruction,
        stall=max(instruction.stall, 1) + (_TAKEN_BRANCH if issued.jumped else 0),
        pipe=pipe,
        held=held if issued.ran else 0,
        latency=latency if issued.ran else 1,
        bytes=traffic,
        is_load=traffic > 0 and issued.access is not None and issued.access.is_load,
    )


def _replay(costs: list[_Cost], warps: int, bytes_per_cycle: float) -> float:
    """The mean of the cycles between the ends of two warps."""
    pipe_free: dict[str, float] = defaultdict(float)
    issue_free = memory_free = 0.0
    scoreboards: list[dict[int, float]] = [defaultdict(float) for _ in range(warps)]
    positions = [0] * warps
    queue = [(warp * len(costs) * _STAGGER, warp) for warp in range(warps)]
    ends: list[float] = []

    while len(ends) < _ROUNDS * warps:
        now, warp = heapq.heappop(queue)
        cost, boards = costs[positions[warp]], scoreboards[warp]
        instruction = cost.instruction
        ready = max(now, issue_free, pipe_free[cost.pipe] if cost.held else 0)
        for board in instruction.waits_for:
            ready = max(ready, boards[board])
        if ready > now and queue and ready > queue[0][0]:  # Another warp may go first.
            heapq.heappush(queue, (ready, warp))
            continue

        now, issue_free, arrival = ready, ready + 1, ready + cost.latency
        if cost.held:
            pipe_free[cost.pipe] = now + cost.held
        if cost.bytes:
            memory_free = max(memory_free, now) + cost.bytes / bytes_per_cycle
        if cost.is_load:
            arrival = memory_free + _MEMORY_LATENCY
        if (board := instruction.write_scoreboard) < SCOREBOARDS:
            boards[board] = max(boards[board], arrival)
        if (board := instruction.read_scoreboard) < SCOREBOARDS:
            boards[board] = max(boards[board], now + _OPERAND_READ)

        positions[warp] += 1
        if positions[warp] == len(costs):
            positions[warp] = 0
            boards.clear()
            ends.append(now)
        heapq.heappush(queue, (now + cost.stall, warp))
    return (ends[-1] - ends[warps - 1]) / (len(ends) - warps)


def _waits(costs: list[_Cost]) -> int:
    waits = 0
    loading: set[int] = set()
    for cost in costs:
        if loading.intersection(cost.instruction.waits_for):
            waits += 1
            loading.clear()
        if cost.is_load:
            loading.add(cost.instruction.write_scoreboard)
    return waits
