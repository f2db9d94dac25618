"""`compare`: trains one model with Keras's optimizer and with ours, and prints a table.

Each row is a trial: one optimizer, with or without XLA. The workload is the model and its data.
"""

from __future__ import annotations

import argparse
import math
import multiprocessing
import os
import sys
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import tensorflow as tf

from tf_fusedopt._commands import report, trial
from tf_fusedopt._commands.trial import BASELINE, Result, Training, Trial
from tf_fusedopt._commands.workloads import SavedModel, Transformer, Workload, WorkloadError
from tf_fusedopt._optimizers import newton_schulz

_XLA: dict[str, list[Any]] = {"auto": ["auto"], "off": [False], "on": [True], "both": [False, True]}
_FIRST_RATE = 1e-3  # Keras's default. The search begins here.
_MOST_DOUBLINGS = 8  # Or halvings.
_RATE_FOR_RANDOM_DATA = 1e-4
_LEAST_HELD_OUT_SAMPLES = 32  # The loss on fewer is too noisy to race to.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "model",
        nargs="?",
        type=_file,
        help="a .keras file to train instead of the built-in transformer",
    )
    parser.add_argument("--batch-size", type=_count, help="the samples in a step, over all GPUs")
    parser.add_argument(
        "--steps", type=_count, help="how many steps to train: by default 400, or 80 on random data"
    )
    parser.add_argument(
        "--learning-rate", type=_rate, help="by default the best for Keras's AdamW, by a search"
    )
    parser.add_argument(
        "--xla", choices=list(_XLA), default="auto", help="by default `compile` decides"
    )
    parser.add_argument(
        "--all-gpus", action="store_true", help="train on all GPUs, under MirroredStrategy"
    )
    transformer = parser.add_argument_group("for the transformer")
    transformer.add_argument(
        "--width", type=_count, help="by default 512 on a GPU, and 128 on a CPU"
    )
    transformer.add_argument("--blocks", type=_count, help="by default 4 on a GPU, and 2 on a CPU")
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
    training = _training(options)
    first, *others = (Trial(name, xla) for xla in _XLA[options.xla] for name in trial.OPTIMIZERS)
    # A trial must take only the GPU memory that it needs, as a notebook may share the GPU.
    os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    baselines: dict[float, Result] = {}

    def baseline_loss(rate: float) -> float:
        if rate not in baselines:
            outcome = _in_a_new_process(first, training._replace(learning_rate=rate))
            if isinstance(outcome, Exception):
                raise WorkloadError(
                    f"Keras's built-in optimizer cannot train {training.workload}: {outcome}"
                )
            baselines[rate] = outcome
        return baselines[rate].losses[training.steps]

    if training.workload.has_real_data and not options.learning_rate:
        training = training._replace(learning_rate=_best_rate(baseline_loss))
    last_loss = baseline_loss(training.learning_rate)
    baseline = baselines[training.learning_rate]
    if not (obstacle := _obstacle_to_a_race(training, baseline)):
        training = training._replace(target_loss=last_loss)
    outcomes: report.Outcomes = {first: baseline}
    for other in others:
        outcomes[other] = _in_a_new_process(other, training)

    report.print_setting(training, baseline, {rate: baseline_loss(rate) for rate in baselines})
    report.print_table(training, outcomes)
    if obstacle:
        print(f"There is no time to a loss, as {obstacle}")
    return all(isinstance(outcome, Result) for outcome in outcomes.values())


def _in_a_new_process(row: Trial, training: Training) -> Result | Exception:
    print(f"{row}, at a learning rate of {training.learning_rate:g}", file=sys.stderr, flush=True)
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        future = process.submit(trial.run, row, training)
        error = future.exception()
    print(file=sys.stderr)
    if isinstance(error, WorkloadError):
        raise error
    return error if isinstance(error, Exception) else future.result()


def _best_rate(loss_at: Callable[[float], float]) -> float:
    """Doubles the learning rate, or else halves it, for as long as that lowers the loss."""
    rate = _FIRST_RATE
    factor = 2 if loss_at(rate) > loss_at(2 * rate) else 0.5
    for _ in range(_MOST_DOUBLINGS):
        # A run that diverges needs a lower rate, even if the next one diverges too.
        if math.isfinite(loss_at(rate)) and loss_at(rate) <= loss_at(factor * rate):
            break
        rate *= factor
    return rate


def _obstacle_to_a_race(training: Training, baseline: Result) -> str | None:
    """Says why the time to the baseline's last loss would mean nothing, if it would."""
    if not training.workload.has_real_data:
        return "random targets hold nothing to learn. Pass real data with --data."
    if baseline.held_out_samples < _LEAST_HELD_OUT_SAMPLES:
        return (
            f"it needs {_LEAST_HELD_OUT_SAMPLES} held-out samples. Pass more data, or a larger "
            "--batch-size."
        )
    first_half = [loss for step, loss in baseline.losses.items() if step <= training.steps / 2]
    if baseline.losses[training.steps] >= min(first_half):
        return (
            f"{BASELINE} ended no better on held-out data than in the first half of its run. Try "
            "fewer --steps, or more data."
        )
    return None


def _training(options: argparse.Namespace) -> Training:
    gpus = len(tf.config.list_physical_devices("GPU"))
    if options.all_gpus and not gpus:
        raise WorkloadError(
            "--all-gpus needs a GPU, and TensorFlow sees none. Leave it out to train on the CPU, "
            "or run `python -m tf_fusedopt check` to see why."
        )
    gpus = gpus if options.all_gpus else min(gpus, 1)
    workload = _workload(options)
    on_a_gpu, on_a_cpu = (8, 2) if options.model else (32, 16)  # A user's model may be large.
    batch_size = options.batch_size or (on_a_gpu * gpus if gpus else on_a_cpu)
    if gpus and batch_size % gpus:
        raise WorkloadError(f"--batch-size must be a multiple of the {gpus} GPUs that share it.")
    return Training(
        workload,
        gpus,
        mirrored=options.all_gpus,
        batch_size=batch_size,
        least_steps=options.steps or (400 if workload.has_real_data else 80),
        learning_rate=options.learning_rate or _RATE_FOR_RANDOM_DATA,
    )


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
    if gpus := tf.config.list_physical_devices("GPU"):
        details = tf.config.experimental.get_device_details(gpus[0])
        has_bfloat16 = details.get("compute_capability", (0, 0)) >= (8, 0)
        width, blocks, policy = 512, 4, "mixed_bfloat16" if has_bfloat16 else "mixed_float16"
    else:
        has_bfloat16 = newton_schulz.fastest_dtype("CPU") == tf.bfloat16
        width, blocks, policy = 128, 2, "mixed_bfloat16" if has_bfloat16 else "float32"
    return Transformer(options.width or width, options.blocks or blocks, options.policy or policy)


def _file(text: str) -> Path:
    if not (path := Path(text).expanduser()).is_file():
        raise argparse.ArgumentTypeError(f"there is no file {path}")
    return path


def _count(text: str) -> int:
    if not text.strip().isdecimal() or int(text) == 0:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0")
    return int(text)


def _rate(text: str) -> float:
    try:
        if 0 < float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number above 0")
