"""Keeps what `GradientMonitor` reports on the device, so that the host need not wait for it.

`square_sum` is the gradients' squared norm. Nothing here communicates, so a single process may have
a monitor.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._backends.interface import Clip, Gradient, Monitoring, Parameter, Step
from tf_fusedopt._state.specs import Placement, Saved, StateSpec
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._step import calls

TOTALS = "monitor_totals"  # Those of `Totals`, since the host last took them.
BY_VARIABLE = "monitor_square_sums"  # Each gradient's squared norm in the last update.


class Totals(NamedTuple):
    """Sums over some updates, whether they were applied or skipped."""

    updates: float = 0
    finite: float = 0  # The updates whose gradients were all finite.
    clipped: float = 0  # Of the finite ones, as is the next.
    norms: float = 0
    square_sums: float = 0  # A NaN names a variable: see `_backends/nonfinite.py`.


def specs_for(variable_count: int) -> list[StateSpec]:
    return [
        StateSpec(
            role, shape=(size,), dtype=tf.float64, placement=Placement.REPLICA, saved=Saved.NEVER
        )
        for role, size in ((TOTALS, len(Totals._fields)), (BY_VARIABLE, variable_count))
    ]


def _needs_each_norm(step: Step) -> bool:
    monitoring, clip = step.settings.monitoring, step.settings.clip
    return monitoring == Monitoring.PER_VARIABLE or (bool(monitoring) and clip == Clip.NORM)


def measure_each(
    state: ReplicaState, step: Step, parameters: Sequence[Parameter], gradients: Sequence[Gradient]
) -> Step:
    """Keeps each gradient's norm, and returns a step that updates only after they are measured."""
    if not _needs_each_norm(step):
        return step
    with tf.device(state.device):
        square_sums = calls.measure_each(step, parameters, gradients)
    keep_each(state, step, square_sums)
    # XLA would copy the weights if nothing told it that the update comes later.
    return dataclasses.replace(step, waits=(*step.waits, square_sums))


def keep_each(state: ReplicaState, step: Step, square_sums: tf.Tensor) -> None:
    if not _needs_each_norm(step):
        return
    with tf.device(state.device):
        if (is_last := step.is_last_micro_step()) is not None:
            square_sums = tf.where(is_last, square_sums, state[BY_VARIABLE])
        state[BY_VARIABLE].assign(square_sums, read_value=False)


def add_to_totals(state: ReplicaState, step: Step, square_sum: tf.Tensor) -> None:
    """Counts an update. `square_sum` is that of its gradients before `step` clips them."""
    if not step.settings.monitoring:
        return
    with tf.device(state.device):
        is_finite = tf.math.is_finite(square_sum)
        totals = Totals(
            updates=tf.ones([], tf.float64),
            finite=tf.cast(is_finite, tf.float64),
            clipped=tf.cast(is_finite & _is_clipped(state, step, square_sum), tf.float64),
            norms=tf.where(is_finite, tf.sqrt(square_sum), 0),
            square_sums=square_sum,
        )
        addend = tf.stack(totals)
        if (is_last := step.is_last_micro_step()) is not None:
            addend = tf.where(is_last, addend, 0)
        state[TOTALS].assign_add(addend, read_value=False)


def _is_clipped(state: ReplicaState, step: Step, square_sum: tf.Tensor) -> tf.Tensor:
    if step.settings.clip == Clip.NORM:
        square_sum = tf.reduce_max(state[BY_VARIABLE])
    elif step.settings.clip != Clip.GLOBAL_NORM:
        return tf.constant(False)
    limit = step.hyperparameters["clip_limit"]
    return (tf.sqrt(square_sum) > limit) & (limit > 0)
