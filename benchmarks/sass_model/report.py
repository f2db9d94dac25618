"""Prints the model's results."""

from __future__ import annotations

import re
import subprocess
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from benchmarks.output import print_table, three_digits
from benchmarks.sass_model.gpus import Gpu, class_of
from benchmarks.sass_model.scheduler import Estimate
from benchmarks.sass_model.tracing import Trace
from benchmarks.sass_model.warp import WARP_SIZE


class Pass(NamedTuple):
    """One launch of a case that moves its tensor."""

    case: str
    label: str
    gpu: Gpu
    trace: Trace
    estimate: Estimate

    @property
    def bytes_per_element(self) -> float:
        return sum(self.trace.traffic) / self.trace.elements

    @property
    def memory_share(self) -> float:
        return self.estimate.memory_cycles / self.estimate.cycles

    def per_element(self, instructions: float) -> float:
        """What each thread runs for one of its elements."""
        return instructions * WARP_SIZE / self.trace.elements


def print_passes(passes: Iterable[Pass]) -> None:
    header = (
        *("Case", "GPU", "Registers", "Resident warps", "Bytes an element"),
        *("Instructions an element", "The memory's time, in instructions"),
        *("Busiest pipe, over the memory's time", "Waits for memory"),
        *("Share of the memory's speed", "Modelled ms for 10⁹ weights"),
    )
    print_table(header, map(_row, passes), labels=2)


def _row(result: Pass) -> list[str]:
    estimate = result.estimate
    ((pipe, cycles),) = estimate.busy.most_common(1)
    return [
        result.label,
        result.gpu.name,
        str(result.trace.launch.kernel.registers),
        str(estimate.resident_warps),
        f"{result.bytes_per_element:.2f}",
        f"{result.per_element(len(result.trace.issued)):.1f}",
        f"{result.per_element(estimate.memory_cycles):.0f}",
        f"{pipe} {cycles / estimate.memory_cycles:.2f}",
        str(estimate.waits),
        f"{result.memory_share:.0%}",
        three_digits(estimate.milliseconds),
    ]


def print_summary(passes: Iterable[Pass], gpus: Sequence[Gpu]) -> None:
    """A row for each case, with its passes added up."""
    by_case: dict[str, list[Pass]] = defaultdict(list)
    for result in passes:
        by_case[result.case].append(result)
    rows = []
    for case, results in by_case.items():
        moved = sum(result.bytes_per_element for result in results if result.gpu is gpus[0])
        row = [case, f"{moved:.1f}"]
        for gpu in gpus:
            own = [result for result in results if result.gpu is gpu]
            time = sum(result.estimate.milliseconds for result in own)
            least = sum(result.estimate.milliseconds * result.memory_share for result in own)
            row += [three_digits(time), f"{least / time:.0%}"]
        rows.append(row)
    header = ["Case", "Bytes per parameter"]
    for gpu in gpus:
        header += [f"{gpu.name}: ms for 10⁹ weights", "Share of its memory's speed"]
    print_table(header, rows)
    print("These figures are modelled from the kernels' machine code. They are not timings.")


def print_mix(result: Pass) -> None:
    """The instructions for an element, by class and opcode."""
    trace, estimate = result.trace, result.estimate
    name = subprocess.check_output(["c++filt", "-p", trace.launch.kernel.name], text=True)
    print(f"{result.label}, {result.gpu.name}: {re.sub(r'(fusedopt|cuda)::', '', name.strip())}")
    first_access = next(place for place, moved in enumerate(trace.traffic) if moved)
    print(
        f"  {trace.launch.threads} threads of {trace.elements / WARP_SIZE:g} elements; "
        f"{first_access} of {len(trace.issued)} instructions come before the first load"
    )
    busy = (f"{pipe} {n / estimate.memory_cycles:.2f}" for pipe, n in estimate.busy.most_common())
    print(f"  pipes, over the memory's time: {', '.join(busy)}")
    classes: dict[str, Counter[str]] = defaultdict(Counter)
    for issued in trace.issued:
        width = f".{8 * issued.access.width}" if issued.access else ""
        classes[class_of(issued.instruction)][issued.instruction.opcode + width] += 1
    for name, counts in sorted(classes.items(), key=lambda item: -item[1].total()):
        opcodes = (f"{opcode} {result.per_element(n):.2f}" for opcode, n in counts.most_common())
        print(f"  {name} {result.per_element(counts.total()):.1f}: {', '.join(opcodes)}")
    print()


def print_listing(result: Pass) -> None:
    """Each instruction that the warp issued: its address, how often, and the bytes it moved."""
    times: Counter[int] = Counter()
    moved: Counter[int] = Counter()
    for issued, traffic in zip(result.trace.issued, result.trace.traffic, strict=True):
        times[issued.instruction.address] += 1
        moved[issued.instruction.address] += traffic
    print(f"{result.label}, {result.gpu.name}:")
    for address in sorted(times):
        text = result.trace.launch.kernel.code[address].text
        print(f"  {address:05x} {times[address]:3} {moved[address] or '':>5} {text}")
    print()
