"""`compare`: trains one model with Keras's optimizer and with ours, and prints a table.

Each row is a trial: one optimizer, with or without XLA. The workload is the model and its data.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import platform
import re
import sys
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

import tensorflow as tf
from rich import box
from rich.console import Console
from rich.table import Column, Table

from tf_fusedopt._commands import trial
from tf_fusedopt._commands.check import versions
from tf_fusedopt._commands.trial import Result, Trial
from tf_fusedopt._commands.workloads import SavedModel, Transformer, Workload, WorkloadError

_STATE_DTYPES = (None, "float32", "int8")  # None stands for Keras's optimizer.
_XLA = {"off": [False], "on": [True], "both": [False, True]}
_RESULT_COLUMNS = ("Step, ms", "Speed over Keras", "Peak, MB", "Loss", "Loss difference")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        type=_file,
        help="a .keras file to train instead of the built-in transformer",
    )
    parser.add_argument("--batch-size", type=_count, help="by default 8 on a GPU, and 2 on a CPU")
    parser.add_argument("--steps", type=_count, default=40, help="how many steps to time")
    parser.add_argument("--xla", choices=list(_XLA), default="both")
    transformer = parser.add_argument_group("for the transformer")
    transformer.add_argument(
        "--width", type=_count, help="by default 1024 on a GPU, and 512 on a CPU"
    )
    transformer.add_argument("--blocks", type=_count, help="by default 6 on a GPU, and 2 on a CPU")
    transformer.add_argument("--policy", choices=["mixed_bfloat16", "mixed_float16", "float32"])
    keras_file = parser.add_argument_group("for a .keras file")
    keras_file.add_argument(
        "--data",
        type=_file,
        help="an .npz file with x and y, to train on with the model's own loss",
    )
    keras_file.add_argument(
        "--import",
        dest="modules",
        metavar="MODULE",
        action="append",
        help="a module that registers the model's custom classes",
    )


def compare(options: argparse.Namespace) -> bool:
    """Returns whether every trial ran. Raises if the first one, Keras's baseline, fails."""
    workload = _workload(options)
    batch_size = options.batch_size or (8 if _gpu_details() else 2)
    rounds = math.ceil(options.steps / trial.STEPS_IN_A_ROUND)
    trials = [Trial(dtype, xla) for xla in _XLA[options.xla] for dtype in _STATE_DTYPES]
    outcomes: dict[Trial, Result | Exception] = {}
    # A trial must take only the GPU memory that it needs, as a notebook may share the GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    for number, setup in enumerate(trials, start=1):
        print(f"[{number}/{len(trials)}] {_title(setup)}", file=sys.stderr, flush=True)
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            future = process.submit(trial.run, setup, workload, batch_size, rounds)
            error = future.exception()
        print(file=sys.stderr)
        outcomes[setup] = error if isinstance(error, Exception) else future.result()
        if isinstance(error, WorkloadError):
            raise error
        if error and number == 1:
            raise WorkloadError(f"Keras's built-in optimizer cannot train {workload}: {error}")
    _print_report(workload, batch_size, outcomes)
    return all(isinstance(outcome, Result) for outcome in outcomes.values())


def _workload(options: argparse.Namespace) -> Workload:
    if options.model:
        if options.width or options.blocks or options.policy:
            raise WorkloadError(
                "--width, --blocks and --policy apply only to the built-in transformer. Leave them "
                "out when you pass a .keras file."
            )
        return SavedModel(options.model, options.data, tuple(options.modules or ()))
    if options.data or options.modules:
        raise WorkloadError(
            "--data and --import go with a .keras file. Pass one, or leave them out."
        )
    if gpu := _gpu_details():
        has_bfloat16 = gpu.get("compute_capability", (0, 0)) >= (8, 0)
        width, blocks, policy = 1024, 6, "mixed_bfloat16" if has_bfloat16 else "mixed_float16"
    else:
        width, blocks, policy = 512, 2, "mixed_bfloat16"
    return Transformer(options.width or width, options.blocks or blocks, options.policy or policy)


def _print_report(
    workload: Workload, batch_size: int, outcomes: dict[Trial, Result | Exception]
) -> None:
    first = next(result for result in outcomes.values() if isinstance(result, Result))
    print(f"\n{versions()}\nDevice: {_device()}")
    print(f"Model: {workload}; {first.weights:,} weights; {', '.join(first.policies)}")
    steps = trial.RECIPE["gradient_accumulation_steps"]
    print(f"Training: global_clipnorm, batches of {batch_size}, an update every {steps} steps")
    columns = (Column(name, justify="right") for name in _RESULT_COLUMNS)
    table, notes = Table("Optimizer", "XLA", *columns, box=box.MARKDOWN), []
    for setup, outcome in outcomes.items():
        if isinstance(outcome, Result):
            cells = _cells(outcome, outcomes[setup._replace(state_dtype=None)])
            notes += [f"{_title(setup)}: {caveat}" for caveat in outcome.caveats]
        else:
            cells = ["failed"]
            notes.append(f"{_title(setup)} failed: {type(outcome).__name__}: {outcome}")
        table.add_row(setup.optimizer_name, "on" if setup.jit_compile else "off", *cells)
    Console(width=200).print(table)
    for note in notes:
        print(note)


def _cells(result: Result, baseline: Result | Exception) -> list[str]:
    speed = difference = ""
    if isinstance(baseline, Result):
        speed = f"{baseline.milliseconds / result.milliseconds:.2f}"
        difference = "" if result is baseline else f"{result.loss - baseline.loss:+.1e}"
    peak = "" if result.peak_bytes is None else f"{result.peak_bytes / 1e6:,.0f}"
    return [f"{result.milliseconds:.1f}", speed, peak, f"{result.loss:.5g}", difference]


def _title(setup: Trial) -> str:
    return f"{setup.optimizer_name}, {'with' if setup.jit_compile else 'without'} XLA"


def _gpu_details() -> dict | None:
    gpus = tf.config.list_physical_devices("GPU")
    if not gpus:
        return None
    return {"device_name": "a GPU", **tf.config.experimental.get_device_details(gpus[0])}


def _device() -> str:
    if gpu := _gpu_details():
        return gpu["device_name"]
    name = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    return f"{name[1] if name else platform.machine()}, {len(os.sched_getaffinity(0))} CPU cores"


def _file(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {path}")
    return path


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)
