"""Trains each contender in a process of its own, for its step's time and its peak memory."""

from __future__ import annotations

import contextlib
import functools
import multiprocessing
import os
import re
from collections.abc import Callable, Mapping
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from benchmarks.timing import race
from tf_fusedopt._commands import memory

# Gives a compiled model and its batch. It must be picklable.
Prepare = Callable[[], tuple[keras.Model, Any]]


class BytesForEachWeight(NamedTuple):
    peak: float
    state: float


class _Trainer:
    current: _Trainer

    def __init__(self, prepare: Prepare) -> None:
        tf.config.set_visible_devices([], "GPU")
        tf.zeros([])  # TensorFlow's own start is no part of the model.
        before = memory.reset_peak()
        self.model, self.batch = prepare()
        self.window = self.model.optimizer.gradient_accumulation_steps or 1
        self.update()
        self.peak = memory.peak() - before

    def update(self) -> None:
        for _ in range(self.window):
            self.model.train_on_batch(*self.batch)

    def state_bytes(self) -> float:
        optimizer = self.model.optimizer
        if not hasattr(optimizer, "summary"):
            return sum(each.numpy().nbytes for each in optimizer.variables)
        return int(re.findall(r"([\d,]+) bytes", optimizer.summary(None))[-1].replace(",", ""))


def _start(prepare: Prepare) -> BytesForEachWeight:
    trainer = _Trainer.current = _Trainer(prepare)
    weights = trainer.model.count_params()
    return BytesForEachWeight(trainer.peak / weights, trainer.state_bytes() / weights)


def _update() -> None:
    _Trainer.current.update()


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def bytes_for_each_weight(contenders: Mapping[str, Prepare]) -> dict[str, BytesForEachWeight]:
    # Freed tensors then go back to the system. That slows a step, so another process is timed.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with contextlib.ExitStack() as stack:
        started = {
            name: stack.enter_context(_process()).submit(_start, each)
            for name, each in contenders.items()
        }
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        return {name: each.result() for name, each in started.items()}


def milliseconds(contenders: Mapping[str, Prepare], rounds: int) -> dict[str, float]:
    """For one update, which is a whole window."""
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_process()) for name in contenders}
        started = [processes[name].submit(_start, each) for name, each in contenders.items()]
        for each in started:
            each.result()

        def update(name: str) -> None:
            processes[name].submit(_update).result()

        return race({name: functools.partial(update, name) for name in contenders}, rounds)
