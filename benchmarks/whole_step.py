"""The time and the peak memory of a whole step of AdamW, on 24 layers of Dense(2048)."""

from __future__ import annotations

import argparse
import contextlib
import functools
import multiprocessing
import os
import re
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from benchmarks.output import print_table, three_digits
from benchmarks.timing import race
from tf_fusedopt._commands import memory

_LAYERS, _WIDTH, _BATCH_SIZE = 24, 2048, 8


class _Contender(NamedTuple):
    title: str
    options: dict[str, Any] | None  # None for Keras's optimizer.
    dtype: str = "float32"


_CONTENDERS = {
    "keras": _Contender("Keras", None),
    "float32": _Contender("Fused", {}),
    "bfloat16": _Contender("Fused, bfloat16 state", {"state_dtype": "bfloat16"}),
    "int8": _Contender("Fused, int8 state", {"state_dtype": "int8"}),
    "remainder": _Contender(
        "Fused, int8 state, bfloat16 weights with a remainder",
        {"state_dtype": "int8", "master_weights": "remainder"},
        "bfloat16",
    ),
}


class _Trainer:
    """Each contender has one, in a process of its own."""

    current: _Trainer

    def __init__(self, contender: _Contender, jit_compile: bool) -> None:
        tf.config.set_visible_devices([], "GPU")
        tf.zeros([])  # TensorFlow's own start is no part of the model.
        before = memory.reset_peak()
        layers = [keras.layers.Dense(_WIDTH, "tanh", dtype=contender.dtype) for _ in range(_LAYERS)]
        self.model = keras.Sequential([keras.Input((_WIDTH,)), *layers])
        optimizer = (
            keras.optimizers.AdamW()
            if contender.options is None
            else fo.FusedAdamW(implementation="native", **contender.options)
        )
        self.model.compile(optimizer, "mse", jit_compile=jit_compile)
        self.batch = np.random.default_rng(0).standard_normal((2, _BATCH_SIZE, _WIDTH), np.float32)
        self.model.train_on_batch(*self.batch)
        self.peak = (memory.peak() - before) / self.model.count_params()

    def state_bytes(self) -> float:
        optimizer = self.model.optimizer
        if not hasattr(optimizer, "summary"):
            return sum(each.numpy().nbytes for each in optimizer.variables)
        return int(re.findall(r"([\d,]+) bytes", optimizer.summary(None))[-1].replace(",", ""))


def _start(name: str, jit_compile: bool) -> tuple[float, float]:
    """The bytes for each weight: at the peak, and in the optimizer's state."""
    trainer = _Trainer.current = _Trainer(_CONTENDERS[name], jit_compile)
    return trainer.peak, trainer.state_bytes() / trainer.model.count_params()


def _train() -> None:
    _Trainer.current.model.train_on_batch(*_Trainer.current.batch)


def _process() -> ProcessPoolExecutor:
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"))


def _bytes(name: str, jit_compile: bool) -> tuple[float, float]:
    # Freed tensors then go back to the system. That slows a step, so another process is timed.
    os.environ["MALLOC_MMAP_THRESHOLD_"] = "65536"
    with _process() as process:
        measured = process.submit(_start, name, jit_compile)
        del os.environ["MALLOC_MMAP_THRESHOLD_"]
        return measured.result()


def _milliseconds(names: list[str], jit_compile: bool, rounds: int) -> dict[str, float]:
    with contextlib.ExitStack() as stack:
        processes = {name: stack.enter_context(_process()) for name in names}
        for name, process in processes.items():
            process.submit(_start, name, jit_compile).result()

        def step(name: str) -> None:
            processes[name].submit(_train).result()

        return race({name: functools.partial(step, name) for name in names}, rounds)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_step", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(_CONTENDERS), help=" ".join(_CONTENDERS))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if unknown := set(options.names) - set(_CONTENDERS):
        parser.error(f"unknown contenders: {', '.join(sorted(unknown))}")
    names, rows = list(dict.fromkeys(["keras", *options.names])), []
    for jit_compile in (False, True):
        # Without XLA, a CPU that lacks bfloat16 products takes over a minute for a step.
        timed = [name for name in names if jit_compile or _CONTENDERS[name].dtype == "float32"]
        times = _milliseconds(timed, jit_compile, options.rounds)
        for name in names:
            speed = times["keras"] / times[name] if name in times else None
            figures = times.get(name), speed, *_bytes(name, jit_compile)
            xla = "on" if jit_compile else "off"
            rows.append([_CONTENDERS[name].title, xla, *map(three_digits, figures)])
    header = ["Step, ms", "Speed over Keras", "Peak bytes a weight", "Optimizer's bytes a weight"]
    print_table(["Optimizer", "XLA", *header], rows, labels=2)


if __name__ == "__main__":
    main()
