"""Prints the results of the `compare` command."""

from __future__ import annotations

import itertools
import math
import os
import platform
import re
from collections import Counter
from pathlib import Path

import tensorflow as tf
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tf_fusedopt._commands.check import versions
from tf_fusedopt._commands.trial import BASELINE, Result, Training, Trial

Outcomes = dict[Trial, Result | Exception]

_COLUMNS = ("Compile, s", "Step, ms", "State, MB", "Peak, MB", "Loss")
_TARGET_COLUMNS = ("Steps to loss", "Time to loss, s")


def print_setting(training: Training, first: Result, losses_by_rate: dict[float, float]) -> None:
    print(f"\n{versions()}\nDevice: {_device(training)}")
    print(f"Model: {training.workload}; {first.weights:,} weights; {', '.join(first.policies)}")
    print(
        f"Training: {training.steps} steps on batches of {training.batch_size}, global_clipnorm, "
        f"a learning rate of {training.learning_rate:g} after a warm-up"
    )
    if len(losses_by_rate) > 1:
        tried = (f"{loss:.4g} at {rate:g}" for rate, loss in sorted(losses_by_rate.items()))
        print(f"Loss of {BASELINE} by learning rate: {', '.join(tried)}")
    print(f"Loss: on {first.held_out_samples} held-out samples, {first.losses[0]:.5g} at the start")


def print_table(training: Training, outcomes: Outcomes) -> None:
    names = _COLUMNS if training.target_loss is None else _COLUMNS + _TARGET_COLUMNS
    columns = (Column(name, justify="right") for name in names)
    table, notes = Table("Optimizer", "XLA", *columns, box=box.MARKDOWN), []
    for trial, outcome in outcomes.items():
        if isinstance(outcome, Exception):
            table.add_row(trial.optimizer, "", "failed")
            notes.append(f"{trial} failed: {type(outcome).__name__}: {outcome}")
            continue
        baseline = outcomes[trial._replace(optimizer=BASELINE)]
        cells = _cells(training, outcome, baseline if isinstance(baseline, Result) else None)
        table.add_row(trial.optimizer, "on" if outcome.jit_compile else "off", *cells)
        notes += [f"{trial}: {caveat}" for caveat in outcome.caveats]
        if trial.jit_compile is True and not outcome.jit_compile:
            notes.append(f"{trial}: Keras switched XLA off")
    Console(width=200).print(table)
    print(f"In brackets is the speed over {BASELINE}.")
    if training.target_loss is not None:
        print(
            f"The loss to reach is {training.target_loss:.5g}, with which the first row ends. "
            "Each time to it leaves out compiling and evaluating."
        )
    for note in notes:
        print(note)


def _cells(training: Training, result: Result, baseline: Result | None) -> list[str]:
    cells = [
        f"{result.compile_seconds:.1f}",
        _with_speed(result.milliseconds, baseline.milliseconds if baseline else None),
        f"{result.state_bytes / 1e6:,.1f}",
        "" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:,.0f}",
        f"{result.losses[training.steps]:.5g}",
    ]
    if (target := training.target_loss) is None:
        return cells
    if (steps := _steps_to(target, result.losses)) is None:
        return [*cells, f"over {max(result.losses)}", "not reached"]
    baseline_seconds = None
    if baseline and (baseline_steps := _steps_to(target, baseline.losses)):
        baseline_seconds = baseline_steps * baseline.milliseconds / 1000
    seconds = steps * result.milliseconds / 1000
    return [*cells, f"{steps:.0f}", _with_speed(seconds, baseline_seconds)]


def _steps_to(target: float, losses: dict[int, float]) -> float | None:
    """Where the curve first falls to the target, on a straight line between two of its points."""
    for (start, before), (end, after) in itertools.pairwise(losses.items()):
        if after <= target < before:
            share = (before - target) / (before - after) if math.isfinite(before) else 1
            return start + share * (end - start)
    return None


def _with_speed(time: float, baseline_time: float | None) -> str:
    return f"{time:.1f}" if baseline_time is None else f"{time:.1f} ({baseline_time / time:.2f}x)"


def _device(training: Training) -> str:
    if not training.gpus:
        name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
        return (
            f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} CPU cores"
        )
    counts = Counter(
        tf.config.experimental.get_device_details(gpu).get("device_name", "GPU")
        for gpu in tf.config.list_physical_devices("GPU")[: training.gpus]
    )
    gpus = ", ".join(f"{count} x {name}" for name, count in counts.items())
    return f"{gpus}, under MirroredStrategy" if training.mirrored else gpus
