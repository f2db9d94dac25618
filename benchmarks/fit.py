"""What a user of `model.fit` sees: a step's time, the wait for the first, and the peak memory."""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import random
import statistics
import time
from collections import defaultdict
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt as fo
from benchmarks.models import TASKS
from benchmarks.output import draw_times, print_table, three_digits
from tf_fusedopt._commands import memory

_CONTESTANTS = ("Fused", "Fused, XLA", "Keras", "Keras, XLA")
_STEPS_IN_A_ROUND = 10
_MEASURES = ("Step, ms", "First step, s", "Peak memory, MB")


class _Trainer(keras.callbacks.Callback):
    """Each contestant has one, in a process of its own."""

    current: _Trainer

    def __init__(self, task_name: str, contestant: str) -> None:
        super().__init__()
        tf.config.set_visible_devices([], "GPU")
        self._memory_before = memory.reset_peak()
        self._task = task = TASKS[task_name]()
        self._data = tf.data.Dataset.from_tensors((task.inputs, task.labels)).repeat()
        start = time.perf_counter()
        optimizer = (
            getattr(fo, f"Fused{task.optimizer}")(implementation="native", **task.arguments)
            if contestant.startswith("Fused")
            else getattr(keras.optimizers, task.optimizer)(**task.arguments)
        )
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        task.model.compile(optimizer, loss, jit_compile=contestant.endswith("XLA"))
        self.milliseconds_per_step(1)
        self.seconds_to_first_step = time.perf_counter() - start

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._seconds = time.perf_counter() - self._start

    def milliseconds_per_step(self, steps: int) -> float:
        options = {"verbose": 0, "shuffle": False, "callbacks": [self]}
        # The first epoch makes the data's iterator, and the second is timed.
        epochs = 1 if steps == 1 else 2
        self._task.model.fit(self._data, steps_per_epoch=steps, epochs=epochs, **options)
        return 1000 * self._seconds / steps

    def megabytes(self) -> float:
        return (memory.peak() - self._memory_before) / 1e6


def _start(task_name: str, contestant: str) -> float:
    _Trainer.current = _Trainer(task_name, contestant)
    return _Trainer.current.seconds_to_first_step


def _train() -> float:
    return _Trainer.current.milliseconds_per_step(_STEPS_IN_A_ROUND)


def _megabytes() -> float:
    return _Trainer.current.megabytes()


def _measure(task_name: str, starts: int, rounds: int) -> dict[str, list[float]]:
    """Each contestant's median of each measure. They take turns."""
    # A forked process has imported TensorFlow already, and has run nothing.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["benchmarks.models", "benchmarks.output", "tf_fusedopt"])
    samples: dict[tuple[str, str], list[float]] = defaultdict(list)
    order, chance = list(_CONTESTANTS), random.Random(0)
    for _ in range(starts):
        with contextlib.ExitStack() as stack:
            processes = {n: stack.enter_context(ProcessPoolExecutor(1, context)) for n in order}
            for measure in (_MEASURES[1], *[_MEASURES[0]] * rounds, _MEASURES[2]):
                chance.shuffle(order)
                for name in order:
                    jobs: Any = (_train,), (_start, task_name, name), (_megabytes,)
                    job = processes[name].submit(*jobs[_MEASURES.index(measure)])
                    samples[name, measure].append(job.result())
    return {n: [statistics.median(samples[n, each]) for each in _MEASURES] for n in _CONTESTANTS}


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.fit", description=__doc__)
    parser.add_argument("models", nargs="*", default=list(TASKS), help=" ".join(TASKS))
    parser.add_argument("--starts", type=int, default=3, help="fresh processes per contestant")
    parser.add_argument("--rounds", type=int, default=3, help="timed epochs in each")
    parser.add_argument("--chart", type=Path)
    options = parser.parse_args()
    if unknown := set(options.models) - set(TASKS):
        parser.error(f"unknown models: {', '.join(sorted(unknown))}")
    results = {name: _measure(name, options.starts, options.rounds) for name in options.models}
    rows = []
    for model, figures in results.items():
        for place, measure in enumerate(_MEASURES):
            own = [figures[name][place] for name in _CONTESTANTS]
            ratios = f"{own[2] / own[0]:.2f} / {own[3] / own[1]:.2f}"
            rows.append([model, measure, *map(three_digits, own), ratios])
    header = ["Model", "Median", *_CONTESTANTS, "Keras over fused, without / with XLA"]
    print_table(header, rows, labels=2)
    if options.chart:
        steps = {m: {name: own[0] for name, own in each.items()} for m, each in results.items()}
        draw_times(steps, "Milliseconds for a whole step of fit", options.chart)


if __name__ == "__main__":
    main()
