"""The running means that several optimizers share."""

from __future__ import annotations

import tensorflow as tf

from tf_fusedopt._backends.rule import Slot, Update
from tf_fusedopt._backends.scalar import Scalar

# Adam's first and second moments, under the names that Keras gives those slots.
MOMENTS = {"momentum": Slot(), "velocity": Slot(signed=False)}


def advance_moments(step: Update, beta_1: Scalar, beta_2: Scalar) -> None:
    slots, g = step.slots, step.gradient
    slots["momentum"] += (g - slots["momentum"]) * (1 - beta_1)
    slots["velocity"] += (tf.square(g) - slots["velocity"]) * (1 - beta_2)


def blend(old: tf.Tensor, new: tf.Tensor, kept: Scalar) -> tf.Tensor:
    """The running mean that keeps the share `kept` of `old`."""
    return old * kept + new * (1 - kept)
