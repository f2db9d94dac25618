"""Models the speed of the CUDA kernels from their machine code."""

from __future__ import annotations

import argparse
import os
import re
import shlex
from collections.abc import Iterator, Sequence
from pathlib import Path

from benchmarks.sass_model import report
from benchmarks.sass_model.cases import CASES, Case
from benchmarks.sass_model.gpus import GPUS, Gpu
from benchmarks.sass_model.launches import Build
from benchmarks.sass_model.scheduler import estimate
from benchmarks.sass_model.tracing import run_case
from tests.sanitizers.tools import only_rules


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks.sass_model", description=__doc__)
    add = parser.add_argument
    add("cases", nargs="*", default=[""], help="regular expressions for the cases' names")
    add("--gpus", nargs="+", choices=GPUS, default=["H100", "T4"])
    add("--summary", action="store_true", help="print one row for each case")
    add("--mix", action="store_true", help="print each pass's instructions by opcode")
    add("--listing", action="store_true", help="print each pass's instructions in order")
    add("--size", type=int, help="the tensor's elements, if a block's are no power of two")
    add("--rules", help="compile only these, such as 'Adam<false>, Lamb'")
    add("--source", type=Path, help="compile this in the place of cuda/run.cu")
    add("--flags", type=shlex.split, default=[], help="more for nvcc, as in --flags='-DA -DB'")
    return parser


def _build(options: argparse.Namespace, gpus: Sequence[Gpu]) -> Build:
    flags = [*options.flags, *([only_rules(options.rules)] if options.rules else [])]
    architectures = " ".join(str(gpu.architecture) for gpu in gpus)
    if not flags and not options.source:  # The library's own object may be in the cache.
        architectures = os.environ.get("TF_FUSEDOPT_CUDA_ARCHS") or architectures
    return Build(architectures, options.source, flags)


def _passes(
    build: Build, cases: Sequence[Case], gpus: Sequence[Gpu], size: int | None
) -> Iterator[report.Pass]:
    for case in cases:
        for gpu in gpus:
            traces = run_case(build, case, gpu.architecture, size).traces
            for number, trace in enumerate(traces, start=1):
                label = f"{case.name}: pass {number}" if len(traces) > 1 else case.name
                yield report.Pass(case.name, label, gpu, trace, estimate(trace, gpu))


def main() -> None:
    parser = _parser()
    options = parser.parse_args()
    wanted = re.compile("|".join(options.cases), re.IGNORECASE)
    cases = [case for case in CASES if wanted.search(case.name)]
    if not cases:
        parser.error("choose from these cases:\n" + "\n".join(case.name for case in CASES))
    gpus = [GPUS[name] for name in options.gpus]
    build = _build(options, gpus)
    cases = [case for case in cases if build.has_rule(case.rule)]

    passes = list(_passes(build, cases, gpus, options.size))
    for result in passes:
        if options.listing:
            report.print_listing(result)
        if options.mix:
            report.print_mix(result)
    if options.summary:
        report.print_summary(passes, gpus)
    else:
        report.print_passes(passes)


if __name__ == "__main__":
    main()
