"""Loss against bytes and time, for AdamW on four ranks. Needs root, and iproute2. Draws a chart.

The runs train on an unlimited link. Their steps are then timed on a limited one.
"""

from __future__ import annotations

import argparse
import itertools
import json
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from matplotlib.figure import Figure

from benchmarks.network import enter_own_network, limited_links
from benchmarks.output import print_table, three_digits
from benchmarks.ranks import reports_of, run_ranks
from benchmarks.slow_link_runs import EPOCH, Run

_RANKS, _STEPS, _MEGABITS = 4, 960, 30
_DENSE = "Dense"
# Four ranks share two cores, which Horovod's idle cycles would take from the model.
_ENVIRONMENT = {
    "HOROVOD_CYCLE_TIME": "10",
    "HOROVOD_DYNAMIC_PROCESS_SETS": "0",
    "TF_ENABLE_ONEDNN_OPTS": "1",
}
# Each one's exchange, its arguments, and its schedule's length over the dense run's.
_CONTESTANTS: dict[str, tuple[str, list[float], float]] = {
    _DENSE: ("dense", [], 1),
    "`Quantized(4)`": ("Quantized", [4], 1),
    "`LocalUpdates()`": ("LocalUpdates", [], 2.5),
    "PyTorch's DDP, PowerSGD of rank 4": ("PowerSGD", [4], 2),
}


def _results(runs: Sequence[Run], megabits: float | None = None) -> list[Any]:
    results = []
    for _, alike in itertools.groupby(runs, lambda run: run.exchange == "PowerSGD"):
        with limited_links(_RANKS, megabits) as network:
            arguments = "-m", "benchmarks.slow_link_runs", json.dumps(list(alike))
            results += reports_of(run_ranks(_RANKS, arguments, 3600, network))
    return results


def _curves(runs: Mapping[str, Run], seeds: int) -> dict[str, dict[str, np.ndarray]]:
    """Of the losses and the bytes, by seed and epoch."""
    seeded = [run._replace(seed=seed) for run in runs.values() for seed in range(seeds)]
    left, curves = iter(_results(seeded)), {}
    for name in runs:
        own = list(itertools.islice(left, seeds))
        curves[name] = {key: np.array([each[key] for each in own]) for key in ("losses", "bytes")}
    return curves


def _step_seconds(runs: Mapping[str, Run]) -> dict[str, float]:
    """The median of the epochs after the first, which compiles."""
    timed = [run._replace(steps=3 * EPOCH, is_timed=True) for run in runs.values()]
    ends = (each["ends"] for each in _results(timed, _MEGABITS))
    return {n: float(np.median(np.diff(own))) / EPOCH for n, own in zip(runs, ends, strict=True)}


def _steps_to(losses: np.ndarray, goal: float) -> int | None:
    reached = np.flatnonzero(losses.mean(0) <= goal)
    return EPOCH * (int(reached[0]) + 1) if reached.size else None


def _print(curves: Mapping[str, Any], seconds: Mapping[str, float]) -> None:
    goal = curves[_DENSE]["losses"][:, -1].mean()
    dense_bytes, rows = curves[_DENSE]["bytes"][:, -1].mean() / _STEPS, []
    for name, own in curves.items():
        last, steps = own["losses"][:, -1], EPOCH * own["losses"].shape[1]
        sent = own["bytes"][:, -1].mean() / steps
        needed = _steps_to(own["losses"], goal * 1.01)
        rows.append([name, f"{steps:,}", f"{sent:,.0f}", three_digits(dense_bytes / sent)])
        rows[-1] += [
            f"{last.mean():.3f}" + f" ± {np.ptp(last) / 2:.3f}" * (len(last) > 1),
            f"{needed:,}" if needed else "Never",
        ]
        if seconds:
            dense = seconds[_DENSE] * (_steps_to(curves[_DENSE]["losses"], goal * 1.01) or _STEPS)
            speed = needed and dense / (needed * seconds[name])
            rows[-1] += [three_digits(1000 * seconds[name]), three_digits(speed)]
    header = ["", "Steps", "Bytes a step", "Times fewer", "Last loss", "Steps to the dense loss"]
    print_table(
        header + [f"Step at {_MEGABITS} Mbit/s, ms", "Speed to that loss"] * bool(seconds), rows
    )
    if seconds:
        share = 1 - seconds["alone"] / seconds[_DENSE]
        alone = three_digits(1000 * seconds["alone"])
        print(f"A step alone takes {alone} ms, so the dense step is {share:.0%} exchange.")


def _draw(curves: Mapping[str, Any], seconds: Mapping[str, float], chart: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    by_bytes, by_time = figure.subplots(1, 2, sharey=True)
    for name, own in curves.items():
        losses, steps = own["losses"], EPOCH * np.arange(1, own["losses"].shape[1] + 1)
        for axes, x in ((by_bytes, own["bytes"].mean(0) / 1e6), (by_time, steps * seconds[name])):
            axes.plot(x, losses.mean(0), label=name.replace("`", ""))
            axes.fill_between(x, losses.min(0), losses.max(0), alpha=0.2)
    by_bytes.set(xscale="log", xlabel="MB sent by each rank", ylabel="Validation loss")
    by_time.set(xlabel=f"Seconds at {_MEGABITS} Mbit/s")
    by_time.legend()
    figure.suptitle("The language model on four ranks: mean and range of the seeds", fontsize=10)
    figure.savefig(chart, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.slow_links", description=__doc__)
    parser.add_argument("task", choices=["decoder", "fashion"], help="only the first is timed")
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=Path("docs/slow-links.png"))
    options = parser.parse_args()
    enter_own_network()
    os.environ.update(_ENVIRONMENT)
    is_decoder = options.task == "decoder"
    runs = {
        name: Run(options.task, exchange, arguments, round(_STEPS * length))
        for name, (exchange, arguments, length) in _CONTESTANTS.items()
        if is_decoder or exchange != "PowerSGD"
    }
    curves, alone = _curves(runs, options.seeds), Run(options.task, "alone", [], 0)
    seconds = _step_seconds({"alone": alone, **runs}) if is_decoder else {}
    _print(curves, seconds)
    if is_decoder:
        _draw(curves, seconds, options.chart)


if __name__ == "__main__":
    main()
