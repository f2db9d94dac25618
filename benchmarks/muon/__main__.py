"""Finds how soon each Muon reaches the held-out loss of Keras's tuned AdamW, and draws the curves.

Every run warms its learning rate up, and decays it to 0 over its own length. Each contender's rate
is searched in powers of two. Runs of several lengths, three seeds each, then bracket the length at
which their mean loss is AdamW's. The time of a step is measured apart, side by side in `fit`.
"""

from __future__ import annotations

import argparse
import functools
import itertools
import statistics
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from matplotlib.figure import Figure

from benchmarks.muon.contenders import ADAMW, CONTENDERS, OURS
from benchmarks.muon.runs import POINTS, Run, Runner
from benchmarks.muon.tasks import TASKS
from benchmarks.output import print_table, three_digits

_LENGTHS = (0.125, 0.175, 0.25, 0.35, 0.5, 0.7, 1.0)  # As shares of AdamW's.
_FIRST_LENGTH = 0.5
_UNTUNED = f"{OURS} at AdamW's rate"
_TIMED_STEPS, _TIMED_ROUNDS = 15, 7


class Result(NamedTuple):
    run: Run  # The shortest that reaches AdamW's loss, or else the longest.
    curves: np.ndarray  # By seed.
    steps: float | None  # To AdamW's loss, interpolated. None if no run reaches it.


class Times(NamedTuple):
    step: float
    first_step: float  # With tracing and compiling.


def _to_loss(runner: Runner, run: Run, target: float) -> Result:
    runs = [replace(run, steps=round(share * TASKS[run.task].steps)) for share in _LENGTHS]

    def loss(position: int) -> float:
        return runner.with_seeds(runs[position])[:, -1].mean()

    position = _LENGTHS.index(_FIRST_LENGTH)
    while position < len(runs) - 1 and loss(position) > target:
        position += 1
    while position > 0 and loss(position - 1) <= target:
        position -= 1
    steps = None
    if loss(position) <= target:
        bracket = [position, max(position - 1, 0)]
        log_steps = np.log([runs[i].steps for i in bracket])
        steps = float(np.exp(np.interp(target, list(map(loss, bracket)), log_steps)))
    return Result(runs[position], runner.with_seeds(runs[position]), steps)


def _race(runner: Runner, name: str) -> tuple[dict[str, Result], float]:
    """Also returns by how much int8 state raises our loss."""
    task = TASKS[name]
    adamw = runner.with_best_rate(Run(name, ADAMW, task.first_rate, task.steps))
    results = {ADAMW: Result(adamw, runner.with_seeds(adamw), task.steps)}
    target = results[ADAMW].curves[:, -1].mean()
    for contender in list(CONTENDERS)[1:]:
        run = replace(adamw, contender=contender, steps=round(_FIRST_LENGTH * task.steps))
        results[contender] = _to_loss(runner, runner.with_best_rate(run), target)
    results[_UNTUNED] = _to_loss(runner, replace(adamw, contender=OURS), target)
    with_int8 = runner.with_seeds(replace(results[OURS].run, options=(("state_dtype", "int8"),)))
    return results, with_int8[:, -1].mean() / results[OURS].curves[:, -1].mean() - 1


def _times(name: str) -> dict[str, Times]:
    """The contenders take turns, on all cores."""
    task = TASKS[name]
    models = {each: Run(name, each, task.first_rate, task.steps).compiled() for each in CONTENDERS}
    samples = task.samples(_TIMED_STEPS * task.batch_size, np.random.default_rng(0))
    seconds: dict[str, list[float]] = {contender: [] for contender in models}
    marks: list[float] = []

    def mark(*_: Any, **__: Any) -> None:
        marks.append(time.perf_counter())

    for _, contender in itertools.product(range(_TIMED_ROUNDS), models):
        marks.clear()
        clock = keras.callbacks.LambdaCallback(on_train_batch_begin=mark, on_epoch_end=mark)
        models[contender].fit(*samples, task.batch_size, callbacks=[clock], verbose=0)
        seconds[contender] += np.diff(marks).tolist()
    return {each: Times(statistics.median(own), own[0]) for each, own in seconds.items()}


def _row(label: str, result: Result, adamw: Result, times: dict[str, Times]) -> list[str]:
    run, losses, own = result.run, result.curves[:, -1], times[result.run.contender]
    share = result.steps and result.steps / adamw.run.steps
    return [
        TASKS[run.task].title if label == ADAMW else "",
        label,
        f"{run.rate:g}",
        f"{losses.mean():.3f} ± {losses.std(ddof=1):.3f} in {run.steps:,}",
        f"{share:.2f}" if share else "over 1",
        three_digits(1000 * own.step),
        f"{times[ADAMW].step / own.step / share:.2f}" if share else "",
        f"{own.first_step:.1f}",
    ]


def _draw(races: dict[str, dict[str, Result]], times: dict[str, Any], path: Path) -> None:
    figure = Figure(figsize=(3.1 * len(races), 5.4), layout="constrained")
    columns = figure.subplots(2, len(races), squeeze=False).T
    for (name, results), (by_steps, by_seconds) in zip(races.items(), columns, strict=True):
        for contender in CONTENDERS:
            run, curves, _ = results[contender]
            steps = np.arange(1, POINTS + 1) * run.steps / POINTS
            for axes, x in ((by_steps, steps), (by_seconds, steps * times[name][contender].step)):
                axes.plot(x, curves.mean(0), marker=".", label=contender)
                axes.fill_between(x, curves.min(0), curves.max(0), alpha=0.15)
        for axes, unit in ((by_steps, "Steps"), (by_seconds, "Seconds")):
            axes.axhline(results[ADAMW].curves[:, -1].mean(), color="gray", linewidth=0.7)
            axes.set(xlabel=unit, xlim=(0, None))
        by_steps.set_title(TASKS[name].title, fontsize=10)
    figure.supylabel("Held-out loss: mean and range of three seeds", fontsize=10)
    columns[0][0].legend(fontsize=8)
    figure.savefig(path, dpi=100)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.muon", description=__doc__)
    parser.add_argument("tasks", nargs="*", default=list(TASKS), help=" ".join(TASKS))
    parser.add_argument("--chart", type=Path, default=Path("docs/muon.png"))
    parser.add_argument("--log", type=Path, help="keeps the runs, so that a race can be resumed")
    options = parser.parse_args()
    if unknown := set(options.tasks) - set(TASKS):
        parser.error(f"unknown tasks: {', '.join(sorted(unknown))}")
    for name in options.tasks:
        try:
            TASKS[name].held_out()
        except OSError as error:
            parser.error(f"{error}. benchmarks/muon/tasks.py tells where the data comes from.")
    with ThreadPoolExecutor(len(options.tasks)) as threads:
        raced = list(threads.map(functools.partial(_race, Runner(options.log)), options.tasks))
    races = {name: results for name, (results, _) in zip(options.tasks, raced, strict=True)}
    times = {name: _times(name) for name in races}
    rows = [
        _row(label, result, results[ADAMW], times[name])
        for name, results in races.items()
        for label, result in results.items()
    ]
    header = ["Model", "Optimizer", "Rate", "Loss, in so many steps", "Share of AdamW's steps"]
    print_table([*header, "Step, ms", "Speed on the clock", "First step, s"], rows, labels=2)
    print_table(
        ["", *(TASKS[name].title for name in races)],
        [[f"{OURS}'s loss with int8 state", *(f"{excess:+.1%}" for _, excess in raced)]],
    )
    _draw(races, times, options.chart)


if __name__ == "__main__":
    main()
