"""Compares `fo.Muon`'s defaults with their neighbours, at half of AdamW's steps."""

from __future__ import annotations

import argparse
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any

from benchmarks.muon.contenders import OURS
from benchmarks.muon.runs import Run, Runner
from benchmarks.muon.tasks import TASKS
from benchmarks.output import print_table

_TUNED_ON = ("transformer", "cnn")
_VARIANTS: list[dict[str, Any]] = [
    {},
    {"momentum": 0.8},
    {"momentum": 0.95},
    {"ns_coefficients": (3.4445, -4.775, 2.0315)},
    {"ns_steps": 3},
    {"ns_dtype": "float32"},
]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.muon.defaults", description=__doc__)
    parser.add_argument("--log", type=Path, help="as for `python -m benchmarks.muon`")
    runner = Runner(parser.parse_args().log)

    def column(name: str) -> list[str]:
        task = TASKS[name]
        run = runner.with_best_rate(Run(name, OURS, task.first_rate, task.steps // 2))
        runs = (replace(run, options=tuple(options.items())) for options in _VARIANTS)
        losses = (runner.with_seeds(variant)[:, -1] for variant in runs)
        return [f"{seeds.mean():.3f} ± {seeds.std(ddof=1):.3f}" for seeds in losses]

    with ThreadPoolExecutor() as threads:
        columns = list(threads.map(column, _TUNED_ON))
    labels = [
        "".join(f"`{name}={value!r}`" for name, value in options.items()) or "The defaults"
        for options in _VARIANTS
    ]
    header = ["Held-out loss", *(TASKS[name].title for name in _TUNED_ON)]
    print_table(header, zip(labels, *columns, strict=True))


if __name__ == "__main__":
    main()
