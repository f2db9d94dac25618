"""Handles the gradients of local variables, which each replica trains alone.

Their gradients are not sent. They do count in the global norm, on which the replicas must agree.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tf_fusedopt._backends.interface import Gradient, Parameter, Penalty, Step
from tf_fusedopt._backends.views import compute_dtype
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._step.replica import Replica

_SQUARES = "local squares"


def split(
    communicator: Communicator, gradients: Sequence[Gradient], parameters: Sequence[Parameter]
) -> tuple[list[Gradient], list[Gradient]]:
    """Returns the gradients to send, and the local ones, scaled to match a sum over replicas."""
    shared, local = [], []
    for gradient in gradients:
        if communicator.is_local(weight := parameters[gradient.index].weight):
            local.append(_scaled(gradient, communicator.local_factor, compute_dtype(weight)))
        else:
            shared.append(gradient)
    return shared, local


def _scaled(gradient: Gradient, factor: float, dtype: tf.DType) -> Gradient:
    def scale(values: tf.Tensor | None) -> tf.Tensor | None:
        return values if values is None or factor == 1 else tf.cast(values, dtype) * factor

    penalty = gradient.penalty and Penalty(*map(scale, gradient.penalty))
    return replace(gradient, values=scale(gradient.values), penalty=penalty)


def share_of_norm(
    communicator: Communicator, replica: Replica, gradients: Sequence[Gradient]
) -> dict[str, tf.Tensor]:
    """Returns the local gradients' squared norm, to be all-reduced and passed to `square_sum`."""
    parameters = replica.parameters
    has_local = any(communicator.is_local(parameter.weight) for parameter in parameters)
    if not (has_local and replica.step.settings.needs_global_norm):
        return {}
    _, local = split(communicator, gradients, parameters)
    return {_SQUARES: tf.cast(replica.measure(replica.step, local), tf.float32)}


def square_sum(
    communicator: Communicator,
    replica: Replica,
    step: Step,
    reduced: Sequence[Gradient],
    extras: dict[str, tf.Tensor],
) -> tf.Tensor | None:
    """The squared norm of the reduced gradients together with every replica's local ones.

    Returns None if `share_of_norm` sent nothing. The update then computes any norm that it needs.
    """
    if _SQUARES not in extras:
        return None
    parameters = replica.parameters
    shared = [g for g in reduced if not communicator.is_local(parameters[g.index].weight)]
    return replica.measure(step, shared) + tf.cast(extras[_SQUARES], tf.float64)
