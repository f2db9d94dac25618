"""Two basic update rules: SGD without momentum, and with it ("heavy ball").

Other optimizers build on them, as do the exchanges (the ways in which replicas communicate).
"""

from __future__ import annotations

import tensorflow as tf

from tf_fusedopt._backends.rule import Rule, Slot, Update
from tf_fusedopt._backends.scalar import Scalar


def _gradient_descent(step: Update) -> tf.Tensor:
    return step.weight - step.gradient * step.rate


def advance_momentum(step: Update, momentum: Scalar, nesterov: bool) -> tf.Tensor:
    """Updates the momentum, and returns the step's direction. The learning rate comes later."""
    velocity = step.slots["momentum"] = step.slots["momentum"] * momentum + step.gradient
    return step.gradient + velocity * momentum if nesterov else velocity


def _heavy_ball(step: Update, momentum: Scalar, nesterov: bool) -> tf.Tensor:
    return step.weight - advance_momentum(step, momentum, nesterov) * step.rate


GRADIENT_DESCENT = Rule("sgd", _gradient_descent, {}, kernel="sgd", ignores_zero_gradients=True)
HEAVY_BALL = Rule("heavy_ball", _heavy_ball, {"momentum": Slot()}, kernel="heavy_ball")
