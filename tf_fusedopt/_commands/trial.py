"""Measures one row of the `compare` command's table.

A trial trains a workload (a model and its data) with one optimizer, by plain `compile` and `fit`.
"""

from __future__ import annotations

import ctypes
import re
import statistics
import sys
import time
from typing import Any, NamedTuple

import keras
import tensorflow as tf

import tf_fusedopt as fo
from tf_fusedopt._commands import memory
from tf_fusedopt._commands.workloads import Workload
from tf_fusedopt._compat import (
    keras_internals,
)

# The arguments that every trial's optimizer gets.
RECIPE: dict[str, Any] = {
    "learning_rate": 1e-4,
    "global_clipnorm": 1.0,
    "gradient_accumulation_steps": 2,
}
# Steps are timed in rounds. This is a multiple of the accumulation steps, so that all rounds have
# equally many updates. The first round compiles, and is not timed.
STEPS_IN_A_ROUND = 4


class Trial(NamedTuple):
    state_dtype: Any  # None for Keras's optimizer.
    jit_compile: bool

    @property
    def optimizer_name(self) -> str:
        names = {None: "Keras's AdamW", "float32": "FusedAdamW"}
        return names.get(self.state_dtype, f"FusedAdamW, {self.state_dtype} state")


class Result(NamedTuple):
    milliseconds: float  # For one step.
    peak_bytes: int | None
    loss: float
    weights: int  # The model's parameter count.
    policies: list[str]  # The layers' dtype policies.
    caveats: list[str]  # Notes to print under the table.


class _GpuMemory:
    def reset_peak(self) -> None:
        tf.config.experimental.reset_memory_stats("GPU:0")

    def peak(self) -> int | None:
        return tf.config.experimental.get_memory_info("GPU:0")["peak"]


class _HostMemory:
    """Measures the growth of resident memory. The peak is None where a sandbox hides it."""

    def __init__(self) -> None:
        self._bytes_at_start = memory.reset_peak() if memory.is_measurable() else None

    def reset_peak(self) -> None:
        if self._bytes_at_start is not None:
            ctypes.CDLL(None).malloc_trim(0)  # Freed memory would still count as resident.
            memory.reset_peak()

    def peak(self) -> int | None:
        return None if self._bytes_at_start is None else memory.peak() - self._bytes_at_start


class _Meter(keras.callbacks.Callback):
    """Times each round. A round is one epoch, as Keras waits for the device at an epoch's end."""

    def __init__(self, device_memory: _GpuMemory | _HostMemory) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self.memory = device_memory

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch == 1:  # Compiling and autotuning have peaks of their own.
            self.memory.reset_peak()
        self._start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)
        done, steps = (epoch + 1) * STEPS_IN_A_ROUND, self.params["epochs"] * STEPS_IN_A_ROUND
        print(f"\r      step {done} of {steps}", end="", file=sys.stderr, flush=True)


def run(trial: Trial, workload: Workload, batch_size: int, rounds: int) -> Result:
    """Runs one trial. Call it in a new process, so that no other trial's memory counts."""
    gpus = tf.config.list_physical_devices("GPU")
    tf.config.set_visible_devices(gpus[:1], "GPU")
    tf.zeros([])  # Start TensorFlow now, so that its own memory is not counted.
    meter = _Meter(_GpuMemory() if gpus else _HostMemory())
    keras.utils.set_random_seed(0)
    model, loss, data = workload.load(batch_size)
    policies = {
        layer.dtype_policy.name for layer in keras_internals.all_layers(model) if _is_leaf(layer)
    }
    if trial.state_dtype is None:
        optimizer, wrapper = keras.optimizers.AdamW(**RECIPE), keras.optimizers.LossScaleOptimizer
    else:
        optimizer = fo.FusedAdamW(**RECIPE, state_dtype=trial.state_dtype, decay_regularized=True)
        wrapper = fo.LossScaleOptimizer
    # `compile` would add no loss scaling to a model that was loaded under another global policy.
    scaled = wrapper(optimizer) if "mixed_float16" in policies else optimizer
    model.compile(scaled, loss, jit_compile=trial.jit_compile)
    samples = tf.data.Dataset.from_tensor_slices(keras.tree.lists_to_tuples(data))
    history = model.fit(
        samples.repeat().batch(batch_size, drop_remainder=True),
        epochs=1 + rounds,
        steps_per_epoch=STEPS_IN_A_ROUND,
        callbacks=[meter],
        shuffle=False,
        verbose=0,
    ).history
    summary = optimizer.summary(None) if trial.state_dtype else ""
    # The summary says "portable (<reason>)" where plain ops ran in place of the native kernels.
    caveats = set(re.findall(r"portable \(.*?\)", summary))
    if trial.jit_compile and not model.jit_compile:
        caveats.add("Keras switched XLA off")
    return Result(
        1000 * statistics.median(meter.seconds[1:]) / STEPS_IN_A_ROUND,
        meter.memory.peak(),
        history["loss"][-1],
        model.count_params(),
        sorted(policies),
        sorted(caveats),
    )


def _is_leaf(layer: keras.Layer) -> bool:
    return bool(layer.weights) and len(keras_internals.all_layers(layer)) == 1
