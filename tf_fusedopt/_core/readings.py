"""Reads a monitored optimizer's statistics, for which the host must wait for a GPU.

An `Engine` is the object inside a fused optimizer that holds its state. The figures are those of
this process's first replica. Updates are numbered from 1, and skipped ones count.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.interface import Clip, Monitoring, Parameter
from tf_fusedopt._backends.views import View
from tf_fusedopt._compat import tf_internals
from tf_fusedopt._core import planning
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._state.variables import assign_copies, value_of
from tf_fusedopt._step.statistics import BY_VARIABLE, TOTALS, Totals


class Record(NamedTuple):
    """One update. Each array has an entry for each of the optimizer's variables."""

    update: int
    grad_norm: np.ndarray
    weight_norm: np.ndarray  # Before the update.
    update_ratio: np.ndarray


class _Snapshot(NamedTuple):
    weights: list[tf.Tensor]
    totals: Totals


class Reader:
    """Switches one optimizer's statistics on, and reads them.

    Attributes:
        scale: The wrapper that holds the optimizer's dynamic loss scale, if any.
        first_weight_norms: Each variable's norm before the first step that was watched.
    """

    def __init__(self, engine: Engine, scale: Any) -> None:
        self.engine, self.scale = engine, scale
        self._earlier_totals = Totals()
        self.first_weight_norms: np.ndarray | None = None
        self._monitoring = Monitoring.OFF
        self._steps: int | None = None  # The host's count of the calls of `apply`.
        self._update_at_start = 0
        self._snapshot: _Snapshot | None = None

    def start(self, monitoring: Monitoring) -> None:
        self.engine.monitoring = self._monitoring = monitoring
        self._steps = None
        if self.engine.built:
            self._update_at_start = self.update_number()
            self._take_totals()

    def update_number(self) -> int:
        return self._count_steps() // self.engine.config.accumulation_steps

    def all_totals(self) -> Totals:
        """Those of all watched updates, even if an error has ended the training."""
        unread = value_of(self.engine.state[TOTALS]) if self.engine.built else 0
        return Totals(*np.add(self._earlier_totals, unread).tolist())

    def read(self) -> dict[str, float]:
        """The logs of the updates since the last call."""
        engine, optimizer = self.engine, self.engine.optimizer
        if engine.built is None:
            return {}
        self._require_monitored_step()
        self._steps = None  # A checkpoint may be loaded before the next step.
        self._earlier_totals = self.all_totals()
        new = self._take_totals()
        logs = {
            "grad_norm": new.norms / new.finite if new.finite else math.nan,
            "learning_rate": float(tf.convert_to_tensor(optimizer.learning_rate)),
            "skipped_steps": int(value_of(engine.state["skipped_steps"])),
        }
        if self.scale is not None:
            logs["loss_scale"] = float(value_of(self.scale.dynamic_scale))
        elif optimizer.loss_scale_factor:
            logs["loss_scale"] = float(optimizer.loss_scale_factor)
        if planning.clip_of(engine.config) in (Clip.NORM, Clip.GLOBAL_NORM):
            logs["clipped"] = new.clipped / new.finite if new.finite else math.nan
        return logs

    @tf_internals.unchecked_numerics()
    def before_steps(self, steps: int, every: int) -> None:
        """Keeps the weights if the next `steps` steps reach a multiple of `every` updates."""
        self._snapshot = None
        if self.engine.built is None:
            self.engine.after_build = lambda: self.before_steps(steps, every)
            return
        if self.first_weight_norms is None:
            # A weight that the step's trace has created gets its value only afterwards.
            parameters = self.engine.state.replicas[0].parameters
            if not all(parameter.weight.is_initialized() for parameter in parameters):
                return
            self.first_weight_norms = self._weights.compare(self._weights.copy())[0].numpy()
        if self._steps is None:
            self._steps = self._count_steps()
        period = every * self.engine.config.accumulation_steps
        if (self._steps + steps) // period > self._steps // period:
            self._snapshot = _Snapshot(self._weights.copy(), self.all_totals())
        self._steps += steps

    @tf_internals.unchecked_numerics()
    def after_steps(self) -> Record | None:
        snapshot, self._snapshot, self.engine.after_build = self._snapshot, None, None
        if snapshot is None:
            return None
        self._require_monitored_step()
        self._steps = self._count_steps()
        updates = self.all_totals().updates - snapshot.totals.updates
        if updates == 0:  # The training step, or a wrapper, has left this optimizer out.
            return None
        weight_norms, changes = self._weights.compare(snapshot.weights).numpy()
        changes /= updates
        with np.errstate(divide="ignore", invalid="ignore"):
            ratios = np.where(changes == 0, 0, changes / weight_norms)
        grad_norms = np.sqrt(value_of(self.engine.state[BY_VARIABLE]))
        update = self._steps // self.engine.config.accumulation_steps
        return Record(update, grad_norms, weight_norms, ratios)

    @functools.cached_property
    def _weights(self) -> _Weights:
        return _Weights(self.engine.state.replicas[0].parameters)

    def _count_steps(self) -> int:
        engine = self.engine
        steps = int(value_of(engine.base.micro_step))
        if engine.require_built().skips_alone:  # Then a skip advances the step count too.
            return steps
        skipped = int(value_of(engine.state["skipped_steps"]))
        return steps + skipped * engine.config.accumulation_steps

    def _take_totals(self) -> Totals:
        variable = self.engine.state[TOTALS]
        totals = Totals(*value_of(variable).tolist())
        assign_copies(variable, np.zeros(len(totals)))
        return totals

    def _require_monitored_step(self) -> None:
        settings = self.engine.require_built().settings
        is_monitored = settings is None or settings.monitoring >= self._monitoring
        if not is_monitored and self.update_number() > self._update_at_start:
            raise RuntimeError(
                f"The step of optimizer '{self.engine.optimizer.name}' was traced without this "
                "GradientMonitor, so it records nothing. Attach the monitor before the first call "
                "of the `tf.function` that calls `apply`, or create that function anew."
            )


class _Weights:
    """Copies one replica's weights, and measures how far they have moved since."""

    @tf_internals.unchecked_numerics()
    def __init__(self, parameters: Sequence[Parameter]) -> None:
        self._parameters = parameters
        self.copy = tf.function(self._read, autograph=False).get_concrete_function()
        specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in self.copy.outputs]
        self.compare = tf.function(self._compare, autograph=False).get_concrete_function(specs)

    def _read(self) -> list[tf.Tensor]:
        weights = []
        for parameter in self._parameters:
            with tf.device(parameter.device):
                weights.append(View(parameter).read_weight())
        return weights

    def _compare(self, earlier: Sequence[tf.Tensor]) -> tf.Tensor:
        """Returns the norms of the earlier weights, and those of their changes."""
        norms = []
        for before, now in zip(earlier, self._read(), strict=True):
            with tf.device(now.device):
                norms.append(tf.stack([_norm(before), _norm(now - before)]))
        return tf.stack(norms, axis=1)


def _norm(values: tf.Tensor) -> tf.Tensor:
    real = tf.abs(values) if values.dtype.is_complex else values
    # Unlike `tf.norm`, this op needs no temporary tensor.
    return tf.sqrt(2 * tf.cast(tf.nn.l2_loss(real), tf.float64))
