"""Adam's moments, which several rules share."""

from __future__ import annotations

import tensorflow as tf

from tf_fusedopt._ops.rule import Update


def advance_moments(update: Update, beta_1: tf.Tensor, beta_2: tf.Tensor) -> None:
    slots, g = update.slots, update.g
    slots["momentum"] += (g - slots["momentum"]) * update.cast(1 - beta_1)
    slots["velocity"] += (tf.square(g) - slots["velocity"]) * update.cast(1 - beta_2)
