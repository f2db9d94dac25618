"""Measures one row of the `compare` command's table.

A trial trains a workload (a model and its data) with one optimizer, by plain `compile` and `fit`.
"""

from __future__ import annotations

import math
import re
import statistics
import sys
import time
from typing import Any, Literal, NamedTuple

import keras
import tensorflow as tf

import tf_fusedopt as fo
from tf_fusedopt._commands import memory
from tf_fusedopt._commands.workloads import Samples, Workload
from tf_fusedopt._compat import keras_internals

BASELINE = "Keras's AdamW"
# Each row's class, and the arguments that only it gets. Keras decays regularized weights too.
OPTIMIZERS: dict[str, tuple[type, dict[str, Any]]] = {
    BASELINE: (keras.optimizers.AdamW, {}),
    "FusedAdamW": (fo.FusedAdamW, {"decay_regularized": True}),
    "FusedAdamW, int8 state": (fo.FusedAdamW, {"decay_regularized": True, "state_dtype": "int8"}),
    "fo.Muon": (fo.Muon, {"decay_regularized": True}),
    "fo.Muon, int8 state": (fo.Muon, {"decay_regularized": True, "state_dtype": "int8"}),
}
_MOST_ROUNDS = 20
_WARM_UP = 0.2  # The share of the rounds in which the learning rate rises.
_OVERTIME = 1.5  # A trial that is short of the target loss goes on to this multiple of the rounds.


class Trial(NamedTuple):
    optimizer: str  # A key of `OPTIMIZERS`.
    jit_compile: bool | Literal["auto"]

    def __str__(self) -> str:
        xla = {True: ", with XLA", False: ", without XLA", "auto": ""}[self.jit_compile]
        return self.optimizer + xla


class Training(NamedTuple):
    """What all trials share. Each round of steps is timed, and ends with a held-out loss."""

    workload: Workload
    gpus: int
    mirrored: bool
    batch_size: int  # Over all GPUs.
    least_steps: int
    learning_rate: float
    target_loss: float | None = None

    @property
    def steps_in_a_round(self) -> int:
        return math.ceil(self.least_steps / _MOST_ROUNDS)

    @property
    def rounds(self) -> int:
        """At least two, as the first one compiles."""
        return max(math.ceil(self.least_steps / self.steps_in_a_round), 2)

    @property
    def steps(self) -> int:
        return self.rounds * self.steps_in_a_round

    def warmed_up_rate(self, round_index: int) -> float:
        return self.learning_rate * min((round_index + 1) / (_WARM_UP * self.rounds), 1)


class Result(NamedTuple):
    compile_seconds: float
    milliseconds: float  # For one step.
    state_bytes: int
    peak_bytes: int | None
    losses: dict[int, float]  # On held-out data, by the number of steps. NaN is given as inf.
    held_out_samples: int
    jit_compile: bool
    weights: int  # The model's parameter count.
    policies: list[str]  # The layers' dtype policies.
    caveats: list[str]  # Notes to print under the table.


class _Meter(keras.callbacks.Callback):
    """Times each round. A round is one epoch, as Keras waits for the device at an epoch's end."""

    def __init__(self, training: Training, peak: memory.GpuPeak | memory.HostPeak) -> None:
        super().__init__()
        self._training, self._peak = training, peak
        self.seconds: list[float] = []
        self.losses: dict[int, float] = {}

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch == 1:  # Compiling and autotuning have peaks of their own.
            self._peak.reset()
        self._start = time.perf_counter()

    def on_test_begin(self, logs: Any = None) -> None:
        self.seconds.append(time.perf_counter() - self._start)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        steps, target = self._training.steps, self._training.target_loss
        done = (epoch + 1) * self._training.steps_in_a_round
        self.note_loss(done, logs["val_loss"])
        progress = f"of {steps}" if done <= steps else "and on, to reach the loss"
        print(f"\r      step {done} {progress}", end="", file=sys.stderr, flush=True)
        if done >= steps and (target is None or min(self.losses.values()) <= target):
            self.model.stop_training = True

    def note_loss(self, steps: int, loss: float) -> None:
        self.losses[steps] = math.inf if math.isnan(loss) else loss


def run(trial: Trial, training: Training) -> Result:
    """Runs one trial. Call it in a new process, so that no other trial's memory counts."""
    tf.config.set_visible_devices(tf.config.list_physical_devices("GPU")[: training.gpus], "GPU")
    tf.zeros([])  # Start TensorFlow now, so that its own memory is not counted.
    peak = memory.GpuPeak(training.gpus) if training.gpus else memory.HostPeak()
    batch_size, most_rounds = training.batch_size, math.ceil(_OVERTIME * training.rounds)
    strategy = (
        tf.distribute.MirroredStrategy() if training.mirrored else tf.distribute.get_strategy()
    )
    with strategy.scope():
        keras.utils.set_random_seed(0)
        model, loss, samples, held_out = training.workload.load(
            batch_size, most_rounds * training.steps_in_a_round
        )
        optimizer = _compile(model, loss, trial, training.learning_rate)
    meter = _Meter(training, peak)
    validation = _dataset(held_out)
    held_out_samples, validation = len(validation), validation.batch(batch_size)
    meter.note_loss(0, model.evaluate(validation, verbose=0, return_dict=True)["loss"])
    model.fit(
        _dataset(samples).repeat().batch(batch_size, drop_remainder=True),
        epochs=most_rounds,
        steps_per_epoch=training.steps_in_a_round,
        validation_data=validation,
        callbacks=[keras.callbacks.LearningRateScheduler(training.warmed_up_rate), meter],
        shuffle=False,
        verbose=0,
    )
    summary = "" if trial.optimizer == BASELINE else optimizer.summary(None)
    round_seconds = statistics.median(meter.seconds[1:])
    return Result(
        compile_seconds=max(meter.seconds[0] - round_seconds, 0),
        milliseconds=1000 * round_seconds / training.steps_in_a_round,
        state_bytes=_state_bytes(optimizer, summary),
        peak_bytes=peak.bytes(),
        losses=meter.losses,
        held_out_samples=held_out_samples,
        jit_compile=model.jit_compile,
        weights=model.count_params(),
        policies=_policies(model),
        # The summary says "portable (<reason>)" where plain ops ran in place of the native kernels.
        caveats=sorted(set(re.findall(r"portable \(.*?\)", summary))),
    )


def _compile(model: keras.Model, loss: Any, trial: Trial, learning_rate: float) -> Any:
    """Returns the optimizer, without any wrapper."""
    cls, options = OPTIMIZERS[trial.optimizer]
    optimizer = scaled = cls(learning_rate, global_clipnorm=1.0, **options)
    # `compile` would add no loss scaling to a model that was loaded under another global policy.
    if "mixed_float16" in _policies(model):
        module = keras.optimizers if trial.optimizer == BASELINE else fo
        scaled = module.LossScaleOptimizer(optimizer)
    model.compile(scaled, loss, jit_compile=trial.jit_compile)
    return optimizer


def _dataset(samples: Samples) -> tf.data.Dataset:
    return tf.data.Dataset.from_tensor_slices(keras.tree.lists_to_tuples(samples))


def _state_bytes(optimizer: Any, summary: str) -> int:
    # Low-precision state reads as float32 in `variables`.
    if stored := re.search(r"State on one replica: ([\d,]+) bytes", summary):
        return int(stored[1].replace(",", ""))
    return sum(math.prod(v.shape) * tf.as_dtype(v.dtype).size for v in optimizer.variables)


def _policies(model: keras.Model) -> list[str]:
    layers = keras_internals.all_layers(model)
    return sorted({layer.dtype_policy.name for layer in layers if _is_leaf(layer)})


def _is_leaf(layer: keras.Layer) -> bool:
    return bool(layer.weights) and len(keras_internals.all_layers(layer)) == 1
