"""Dynamic loss scaling: halves the scale on an overflow, and doubles it after enough good steps."""

from __future__ import annotations

from dataclasses import dataclass

import keras
import tensorflow as tf

from tf_fusedopt._state.variables import copies_of

# The kernels multiply by 1 / (scale * accumulation steps), which must stay a normal float32.
MAX_SCALE = 2.0**100


@dataclass(frozen=True, eq=False)
class DynamicLossScale:
    scale: keras.Variable
    good_steps: keras.Variable  # The updates since the last overflow or doubling.
    growth_steps: int  # The scale doubles when `good_steps` reaches this.
    min_scale: float

    def read(self, replica: int) -> tf.Tensor:
        return copies_of(self.scale)[replica].read_value()

    def adjust(
        self, replica: int, is_last_micro_step: tf.Tensor | None, skipped: tf.Tensor
    ) -> None:
        """`is_last_micro_step` tells if a gradient accumulation ends here. None means always."""
        scale, good = copies_of(self.scale)[replica], copies_of(self.good_steps)[replica]
        count = good + (
            1 if is_last_micro_step is None else tf.cast(is_last_micro_step, good.dtype)
        )
        grows = count >= self.growth_steps
        if is_last_micro_step is not None:
            grows &= is_last_micro_step
        factor = tf.where(skipped, 0.5, tf.where(grows, 2.0, 1.0))
        scale.assign(tf.clip_by_value(scale * factor, self.min_scale, MAX_SCALE), read_value=False)
        good.assign(tf.where(skipped | grows, tf.zeros_like(count), count), read_value=False)
