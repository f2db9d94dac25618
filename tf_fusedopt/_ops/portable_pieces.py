"""A rule on pieces of variables, in plain TensorFlow ops."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tf_fusedopt._ops import nonfinite, portable
from tf_fusedopt._ops.interface import Operand, Step
from tf_fusedopt._ops.rule import square_sum_of, square_sums_of
from tf_fusedopt._ops.views import Span


def measure_pieces(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    sums = []
    for operand in operands:
        own = square_sum_of(portable.unclipped_gradient(step, operand, Span(operand.buffers)))
        active = step.is_active(operand.gradient.index)
        sums.append(own if active is None else tf.where(active, own, 0))
    indices = [operand.gradient.index for operand in operands]
    return tf.pad(nonfinite.marked(sums, indices)[:, None], [[0, 0], [0, 1]])


def probe_pieces(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    pairs = zip(operands, tf.unstack(sums), strict=True)
    return tf.stack([_probe(step, operand, square_sum, own[0]) for operand, own in pairs])


def _probe(step: Step, operand: Operand, square_sum: tf.Tensor, own_sum: tf.Tensor) -> tf.Tensor:
    """Runs the formula for its norms alone. `apply_pieces` runs it again, and writes."""
    probed = []

    def record(weight: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        if step.settings.rounded_norm:
            weight = tf.cast(weight, operand.buffers.weight.dtype)
        probed.append(square_sums_of(weight, direction))
        return probed[0]

    update = portable.read_update(step, operand, Span(operand.buffers), square_sum, own_sum)
    step.settings.rule.run(replace(update, square_sums=record), step.hyperparameters)
    return probed[0]


def apply_pieces(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    for operand, own in zip(operands, tf.unstack(sums, axis=1), strict=True):
        view = Span(operand.buffers, step.takes_part(operand, square_sum))
        update = portable.read_update(step, operand, view, square_sum, own_sum=own[0, 0])
        whole = replace(update, square_sums=lambda *_, probed=own[1]: probed)
        portable.write_update(step, operand, view, whole)
    return square_sum
