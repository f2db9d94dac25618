"""LAMB on pieces of variables, in plain TensorFlow ops."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._ops import portable
from tf_fusedopt._ops.interface import Operand, Step
from tf_fusedopt._ops.moments import advance_moments, lamb_direction
from tf_fusedopt._ops.rule import square_sum_of
from tf_fusedopt._ops.views import Span


def measure_pieces(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    sums = []
    for operand in operands:
        own = square_sum_of(portable.unclipped_gradient(step, operand, Span(operand.buffers)))
        active = step.is_active(operand.gradient.index)
        sums.append(own if active is None else tf.where(active, own, 0))
    return tf.pad(tf.stack(sums)[:, None], [[0, 0], [0, 1]])


def probe_pieces(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    hyperparameters, probed = step.hyperparameters.of(step.settings.rule), []
    for operand, measured in zip(operands, tf.unstack(sums), strict=True):
        view = Span(operand.buffers, step.takes_part(operand, square_sum))
        update = portable.read_update(step, operand, view, square_sum, own_sum=measured[0])
        advance_moments(update, hyperparameters["beta_1"], hyperparameters["beta_2"])
        weight, direction = lamb_direction(update, **hyperparameters)
        if step.settings.rounded_norm:
            weight = tf.cast(weight, operand.buffers.weight.dtype)
        view.write_slots(update.slots, step.seed_of(operand))
        probed.append(tf.stack([square_sum_of(weight), square_sum_of(direction)]))
    return tf.stack(probed)


def apply_pieces(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    for operand, probed in zip(operands, tf.unstack(sums), strict=True):
        view = Span(operand.buffers, step.takes_part(operand, square_sum))
        update = portable.read_update(step, operand, view, square_sum)
        weight, direction = lamb_direction(update, **step.hyperparameters.of(step.settings.rule))
        moved = weight - direction * (update.trust(probed[0], probed[1]) * update.rate)
        view.write_weight(moved, seed=step.seed_of(operand))
    return square_sum
