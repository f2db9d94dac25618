"""Horovod's `momentum_correction`: rescales momentum buffers when the learning rate changes."""

from __future__ import annotations

import functools

import tensorflow as tf

from tf_fusedopt._backends import formats
from tf_fusedopt._backends.interface import Parameter
from tf_fusedopt._backends.low_precision import LowPrecisionSlot
from tf_fusedopt._backends.views import View
from tf_fusedopt._compat import (
    keras_internals,
)
from tf_fusedopt._core.any_optimizer import Optimizer, slots_that_hold_the_learning_rate


class MomentumScaler:
    """Scales the slots (the optimizer's state tensors) that have the learning rate folded in.

    Horovod instead changes `momentum` for one step, which a traced step would miss. Low-precision
    slots are rounded stochastically, or a ratio near 1 would not change them.
    """

    def __init__(self, optimizer: Optimizer) -> None:
        self._optimizer = optimizer
        self._traced = tf.function(self._scale, autograph=False)

    @functools.cached_property
    def _slots(self) -> list[tf.Variable]:
        return slots_that_hold_the_learning_rate(self._optimizer)

    def scale(self, ratio: float) -> None:
        """Multiplies the slots by `ratio`. The optimizer must be built."""
        # A slot is "open" until the first step with `lazy=True` chooses its storage format. A trace
        # would freeze the present format, so such a slot is scaled eagerly.
        if any(isinstance(slot, LowPrecisionSlot) and slot.is_open for slot in self._slots):
            self._scale(tf.constant(ratio, tf.float64))
        elif self._slots:
            self._traced(tf.constant(ratio, tf.float64))

    def _scale(self, ratio: tf.Tensor) -> None:
        # The rounding is seeded by the step plus the bits of `ratio`. That is the same on all ranks
        # and in a run that resumes, and far from the step numbers that seed the updates.
        step = tf.cast(keras_internals.micro_step_of(self._optimizer), tf.int64)
        seed_base = step + tf.cast(tf.bitcast(tf.cast(ratio, tf.float32), tf.int32), tf.int64)
        for key, slot in enumerate(self._slots):
            # Only Keras's built-in optimizers have plain 16-bit slots, for 16-bit variables.
            is_16_bit = slot.dtype.size == 2
            # `View` rounds stochastically. To use it, the slot is both a weight and its only slot.
            view = View(
                Parameter(
                    slot.name, slot, key, slot.device, slots={"": slot}, rounds_weight=is_16_bit
                )
            )
            seed = functools.partial(formats.seed_of, seed_base, key)
            with tf.device(slot.device):
                scaled = view.read_weight() * tf.cast(ratio, view.dtype)
                if is_16_bit:
                    view.write_weight(scaled, seed=seed)
                else:
                    view.write_slots({"": scaled}, seed)
