"""Warns when `fit` skips updates for inf or NaN, or makes none. Raises if the skips go on.

An `Engine` is the object inside a fused optimizer that holds its state, including these counters.
"""

from __future__ import annotations

import math
import warnings
from typing import Any

import keras

from tf_fusedopt._core import skips
from tf_fusedopt._core.any_optimizer import engines_in
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.adapter import Plugin
from tf_fusedopt._keras.fit import Fit
from tf_fusedopt._state.variables import value_of

MAX_SKIPS_IN_A_ROW = 100
# Reading the counters makes the host wait for a GPU.
_STEPS_BETWEEN_READS = 25


class SkippedSteps(Plugin):
    def on_fit_begin(self, fit: Fit) -> None:
        watches: list[_Watch] = []
        for outer in model_optimizers.trainers_of(self.model):
            scale = outer if isinstance(outer, keras.optimizers.LossScaleOptimizer) else None
            watches += (_Watch(engine, scale) for engine in engines_in(outer))
        if watches:
            fit.add_first(_Progress(watches))


class _Progress(keras.callbacks.Callback):
    """Checks for skips every few steps. All processes count alike, so they raise together."""

    def __init__(self, watches: list[_Watch]) -> None:
        super().__init__()
        self._watches, self._steps = watches, 0

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._steps = 0

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self._steps == 0:  # By now the other callbacks have restored any state.
            for watch in self._watches:
                watch.start()
        elif self._steps >= _STEPS_BETWEEN_READS:
            self._steps = 0
            self._check()
        self._steps += self.model.steps_per_execution

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self._steps:
            self._check()

    def on_train_end(self, logs: Any = None) -> None:
        for watch in self._watches:
            watch.warn_unless_updated()

    def _check(self) -> None:
        for watch in self._watches:
            watch.check()


class _Watch:
    """Counts the skips of one fused optimizer, beyond those that its loss scale explains."""

    def __init__(self, engine: Engine, scale: Any) -> None:
        self._engine, self._scale = engine, scale
        self._has_warned = self._has_stepped = self._has_tried_an_update = False

    def start(self) -> None:
        self._read_counters()
        skips.take_culprit(self._engine)  # Forgets any variable that overflowed before now.

    def check(self) -> None:
        applied, skipped, halvings = self._applied, self._skipped, self._halvings_left
        culprit = skips.take_culprit(self._engine)
        self._read_counters()
        has_applied, skipped = self._applied > applied, self._skipped - skipped
        self._has_stepped = True
        self._has_tried_an_update |= has_applied or skipped > 0
        if has_applied:
            self._engine.skips_in_a_row = 0
        # A dynamic loss scale halves at each overflow, so skips are expected until its minimum.
        if self._halvings_left > 0 or skipped <= halvings:
            return
        cause = (
            f"the gradient of '{culprit}' was not finite"
            if culprit
            else "a gradient was not finite"
        )
        name = self._engine.optimizer.name
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Optimizer '{name}' has skipped an update, as {cause}. Look for NaN or inf in the "
                "data. `optimizer.skipped_steps` counts the skips.",
                stacklevel=1,
            )
        if not has_applied:
            self._engine.skips_in_a_row += skipped - halvings
        if self._engine.skips_in_a_row >= MAX_SKIPS_IN_A_ROW:
            count, self._engine.skips_in_a_row = self._engine.skips_in_a_row, 0
            raise FloatingPointError(
                f"Optimizer '{name}' has skipped {count:.0f} updates in a row, as {cause}. The "
                "weights are those of its last update. Look for NaN or inf in the data, or lower "
                "the learning rate. `tf.debugging.enable_check_numerics()` finds the op "
                "that first gives such a value."
            )

    def warn_unless_updated(self) -> None:
        optimizer = self._engine.optimizer
        if not (self._has_stepped and optimizer.built) or self._has_tried_an_update:
            return
        steps = optimizer.gradient_accumulation_steps
        if steps and value_of(self._engine.base.micro_step) % steps:
            warnings.warn(
                f"This `fit` has made no update: it ended before optimizer '{optimizer.name}' had "
                f"accumulated the {steps} steps that an update needs. The accumulated gradients "
                "carry over to the next `fit`.",
                stacklevel=1,
            )

    def _read_counters(self) -> None:
        self._applied, self._skipped = skips.applied_and_skipped(self._engine)
        self._halvings_left = self._present_halvings()

    def _present_halvings(self) -> int:
        """How many more times the loss scale can halve before it reaches its minimum."""
        if self._scale is None:
            return 0
        # Keras's `LossScaleOptimizer` has no `dynamic_scale` until it is built.
        scale = getattr(self._scale, "dynamic_scale", None)
        value = self._scale.initial_scale if scale is None else float(value_of(scale))
        floor = getattr(self._scale, "min_scale", 1.0)
        # The 1e-6 keeps a rounding error at an exact power of two from adding a halving.
        return math.ceil(math.log2(value / floor) - 1e-6) if value > floor else 0
