"""Trains the tasks, in a process for each core. Times come from elsewhere: see `__main__.py`."""

from __future__ import annotations

import dataclasses
import json
import math
import multiprocessing
import os
import threading
from collections.abc import Iterable
from multiprocessing.pool import AsyncResult
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from benchmarks.muon.contenders import CONTENDERS
from benchmarks.muon.tasks import TASKS

POINTS = 5  # On a curve of held-out losses.
_SEEDS = range(3)
_WARM_UP = 0.1


@dataclasses.dataclass(frozen=True)
class Run:
    task: str
    contender: str
    rate: float
    steps: int  # A multiple of `POINTS`.
    seed: int = 0
    options: tuple[tuple[str, Any], ...] = ()  # More arguments of the optimizer.

    def compiled(self) -> keras.Model:
        """The model. Its learning rate warms up, and then falls to 0 at the run's own end."""
        task, warm_up = TASKS[self.task], _WARM_UP * self.steps
        keras.utils.set_random_seed(self.seed)
        model = task.model()
        optimizer = CONTENDERS[self.contender](
            model,
            learning_rate=_Triangle(self.rate, warm_up, self.steps),
            global_clipnorm=task.global_clipnorm,
            **dict(self.options),
        )
        model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
        return model

    def curve(self) -> list[float]:
        keras.backend.clear_session()
        task, model = TASKS[self.task], self.compiled()
        samples = task.samples(self.steps * task.batch_size, np.random.default_rng(self.seed))
        history = model.fit(
            tf.data.Dataset.from_tensor_slices(samples).batch(task.batch_size),
            epochs=POINTS,
            steps_per_epoch=self.steps // POINTS,
            validation_data=task.held_out(),
            validation_batch_size=128,
            shuffle=False,
            verbose=0,
        ).history
        return [loss if math.isfinite(loss) else math.inf for loss in history["val_loss"]]


@dataclasses.dataclass
class _Triangle(keras.optimizers.schedules.LearningRateSchedule):
    peak: float
    warm_up: float
    steps: int

    def __call__(self, step: Any) -> tf.Tensor:
        step = tf.cast(step, tf.float32)
        falling = (self.steps - step) / (self.steps - self.warm_up)
        return self.peak * tf.clip_by_value((step + 1) / self.warm_up, 0, tf.maximum(falling, 0))


def _on_one_core() -> None:
    os.environ["OMP_NUM_THREADS"] = "1"
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)


class Runner:
    """Trains each run once. With a `log`, an interrupted race goes on from that file."""

    def __init__(self, log: Path | None) -> None:
        self._log, self._lock = log, threading.Lock()
        lines = log.read_text().splitlines() if log and log.exists() else []
        self._curves: dict[str, list[float]] = dict(map(json.loads, lines))
        self._started: dict[Run, AsyncResult[list[float]]] = {}
        # TensorFlow keeps the memory of each model, so a process is replaced now and then.
        # `ProcessPoolExecutor` can stall when it does that.
        context = multiprocessing.get_context("spawn")
        self._pool = context.Pool(initializer=_on_one_core, maxtasksperchild=16)

    def curves(self, runs: Iterable[Run]) -> np.ndarray:
        """Any thread may call it."""
        runs = list(runs)
        with self._lock:
            for run in runs:
                if repr(run) not in self._curves and run not in self._started:
                    self._started[run] = self._pool.apply_async(run.curve)
        return np.array([self._result_of(run) for run in runs])

    def with_seeds(self, run: Run) -> np.ndarray:
        return self.curves(dataclasses.replace(run, seed=seed) for seed in _SEEDS)

    def with_best_rate(self, run: Run) -> Run:
        """Halves or doubles the learning rate for as long as that lowers the last loss."""
        while True:
            near = [dataclasses.replace(run, rate=run.rate * factor) for factor in (1, 0.5, 2)]
            best = near[int(np.argmin(self.curves(near)[:, -1]))]
            if best == run:
                return run
            run = best

    def _result_of(self, run: Run) -> list[float]:
        curve = self._curves.get(repr(run)) or self._started[run].get()
        with self._lock:
            if self._log and repr(run) not in self._curves:
                with self._log.open("a") as log:
                    print(json.dumps([repr(run), curve]), file=log)
            self._curves[repr(run)] = curve
        return curve
