"""The rules that the exchanges run themselves."""

from __future__ import annotations

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._ops.scalar import Scalar


def _advance(step: Update, momentum: Scalar, nesterov: bool) -> tf.Tensor:
    velocity = step.slots["momentum"] = step.slots["momentum"] * momentum + step.gradient
    return step.gradient + velocity * momentum if nesterov else velocity


@rule("heavy_ball", "momentum")
def heavy_ball(step: Update, momentum: Scalar, nesterov: bool) -> tf.Tensor:
    return step.weight - _advance(step, momentum, nesterov) * step.rate


@rule("dgc", "momentum", "residual")
def dgc(step: Update, momentum: Scalar, nesterov: bool, momentum_masking: bool) -> tf.Tensor:
    step.slots["residual"] += _advance(step, momentum, nesterov)
    return step.weight


@rule("drift", "anchor", "residual")
def drift(step: Update) -> tf.Tensor:
    step.slots["residual"] += step.slots["anchor"] - step.undecayed
    return step.slots["anchor"]


# For a step whose scales are 0. Not among `RULES`, as the kernel is another rule's.
idle = Rule("idle", (), lambda step: step.undecayed, (), kernel="sgd")
