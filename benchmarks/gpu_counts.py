"""Counts what `fit`'s step of a transformer asks of GPUs, with AdamW and a global clip.

It runs on software GPUs, which skip the large kernels. So the model learns nothing, but the calls
and TensorFlow's allocations are those of a real size.
"""

from __future__ import annotations

import argparse
import contextlib
import multiprocessing
import os
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple
from unittest import mock

import keras
import tensorflow as tf

import tf_fusedopt as fo
from benchmarks.output import print_table
from tests import softgpu
from tests.softgpu.build import environment
from tf_fusedopt._commands import decoder

_BATCH_SIZE, _WARM_UP, _STEPS = 8, 4, 4
_ONE_BLOCK = 1024  # Of threads, which is enough for scalars.


class Setting(NamedTuple):
    gpus: int
    width: int
    blocks: int


class Case(NamedTuple):
    title: str
    options: dict[str, Any] | None  # None for Keras's optimizer.
    jit_compile: bool


class Result(NamedTuple):
    """Of one step, on all GPUs together."""

    weights: int
    launches: float
    submissions: float  # Calls that queue work, where a CUDA graph is one.
    copies_to_the_host: float
    peak_bytes: int  # In the first GPU's allocator.


_FLOAT32, _INT8 = Case("Fused", {}, True), Case("Fused, int8", {"state_dtype": "int8"}, True)
# Keras's comes first. It has no XLA with several replicas.
_TABLES = {
    "one": (Setting(1, 768, 12), [Case("Keras", None, True), _FLOAT32, _INT8]),
    "mirrored": (
        Setting(2, 512, 4),
        [Case("Keras", None, False), Case("Fused", {}, False), _FLOAT32, _INT8],
    ),
}


def compiled_decoder(setting: Setting, case: Case) -> keras.Model:
    """Under the present strategy."""
    keras.config.set_dtype_policy("mixed_bfloat16")
    model = decoder.decoder(setting.width, setting.blocks)
    if case.options is None:
        optimizer = keras.optimizers.AdamW(global_clipnorm=1.0)
    else:
        optimizer = fo.FusedAdamW(global_clipnorm=1.0, implementation="native", **case.options)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(optimizer, loss, jit_compile=case.jit_compile)
    return model


def count_steps(model: keras.Model, steps: int) -> softgpu.Counts:
    """Of `fit`, once XLA has compiled the step and captured its graphs."""
    with contextlib.ExitStack() as stack:
        counts = []

        class Counting(keras.callbacks.Callback):
            def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
                if batch == _WARM_UP:
                    tf.config.experimental.reset_memory_stats("GPU:0")
                    counts.append(stack.enter_context(softgpu.counting()))
                elif batch == _WARM_UP + steps:
                    stack.close()

        x, y = decoder.sentences(_BATCH_SIZE * (_WARM_UP + steps + 1))
        model.fit(x, y, _BATCH_SIZE, callbacks=[Counting()], shuffle=False, verbose=0)
    return counts[0]


def _measure(setting: Setting, case: Case) -> Result:
    """In a process of its own, whose allocator holds nothing else."""
    softgpu.skip_above(_ONE_BLOCK)
    is_mirrored = setting.gpus > 1
    strategy = tf.distribute.MirroredStrategy() if is_mirrored else tf.distribute.get_strategy()
    # The self-check would compare what skipped kernels have left in memory.
    with mock.patch("tf_fusedopt._backends.self_check.quick_check", return_value=None):
        with strategy.scope():
            model = compiled_decoder(setting, case)
        totals = count_steps(model, _STEPS).totals
    if model.jit_compile != case.jit_compile:
        raise RuntimeError(f"{case.title} has run without XLA.")
    return Result(
        weights=model.count_params(),
        launches=totals["launches"] / _STEPS,
        submissions=totals["submissions"] / _STEPS,
        copies_to_the_host=totals["device_to_host"] / _STEPS,
        peak_bytes=tf.config.experimental.get_memory_info("GPU:0")["peak"],
    )


def _rows(setting: Setting, cases: list[Case]) -> list[list[str]]:
    os.environ |= {"SOFTGPU_DEVICES": str(setting.gpus), "SOFTGPU_MEMORY_GB": "80"}
    # TensorFlow's default. An allocator that grows hands out larger chunks than it is asked for.
    os.environ["TF_FORCE_GPU_ALLOW_GROWTH"] = "false"
    context, rows = multiprocessing.get_context("spawn"), []
    with ProcessPoolExecutor(1, context, max_tasks_per_child=1) as processes:
        results = [processes.submit(_measure, setting, case).result() for case in cases]
    for case, result in zip(cases, results, strict=True):
        labels = [
            str(setting.gpus),
            f"{result.weights / 1e6:.0f}M",
            case.title,
            "on" if case.jit_compile else "off",
        ]
        counts = result.launches, result.submissions, result.copies_to_the_host
        numbers = [f"{each:,.0f}" for each in (*counts, result.peak_bytes / 1e6)]
        rows.append([*labels, *numbers, f"{result.peak_bytes / results[0].peak_bytes:.3f}"])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu_counts", description=__doc__)
    parser.add_argument("--tables", nargs="+", choices=_TABLES, default=list(_TABLES))
    names = parser.parse_args().tables
    os.environ |= environment()  # For the processes that count.
    os.environ.pop("CUDA_VISIBLE_DEVICES", None)  # It would hide the software GPUs too.
    header = ["GPUs", "Weights", "Optimizer", "XLA", "Launches", "Calls that queue work"]
    header += ["Copies to the host", "Peak MB", "Peak over Keras"]
    print_table(header, [row for name in names for row in _rows(*_TABLES[name])], labels=4)


if __name__ == "__main__":
    main()
