"""Updates a replica's shards of the variables, in plain TensorFlow ops.

Norms are those of whole variables, so the work has three passes, between which the replicas add up
their squared norms. `ShardUpdater` in interface.py describes the passes. `square_sum` is the
squared norm of all gradients together.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tf_fusedopt._backends import nonfinite, portable
from tf_fusedopt._backends.interface import Parameter, Step
from tf_fusedopt._backends.rule import square_sum_of, square_sums_of
from tf_fusedopt._backends.views import ShardView


def measure_shards(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    sums = []
    for parameter in parameters:
        square_sum = square_sum_of(
            portable.unclipped_gradient(step, parameter, ShardView(parameter))
        )
        active = step.is_active(parameter.index)
        sums.append(square_sum if active is None else tf.where(active, square_sum, 0))
    indices = [parameter.index for parameter in parameters]
    return tf.pad(nonfinite.marked(sums, indices)[:, None], [[0, 0], [0, 1]])


def probe_shards(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    pairs = zip(parameters, tf.unstack(sums), strict=True)
    return tf.stack(
        [_probe(step, parameter, square_sum, measured[0]) for parameter, measured in pairs]
    )


def _probe(
    step: Step, parameter: Parameter, square_sum: tf.Tensor, variable_square_sum: tf.Tensor
) -> tf.Tensor:
    """Runs the optimizer's formula only for the squared norms in its trust ratio, as in LAMB.

    `apply_shards` runs the formula again with the whole variable's norms, and stores the result.
    """
    probed = []

    def record(weight: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
        if step.settings.rounded_norm:
            weight = tf.cast(weight, parameter.weight.dtype)
        probed.append(square_sums_of(weight, direction))
        return probed[0]

    update = portable.read_update(
        step, parameter, ShardView(parameter), square_sum, variable_square_sum
    )
    step.settings.rule.run(replace(update, square_sums=record), step.hyperparameters)
    return probed[0]


def apply_shards(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    for parameter, variable_sums in zip(parameters, tf.unstack(sums, axis=1), strict=True):
        view = ShardView(parameter, step.takes_part(parameter, square_sum))
        update = portable.read_update(
            step, parameter, view, square_sum, own_sum=variable_sums[0, 0]
        )
        with_whole_norms = replace(update, square_sums=lambda *_, probed=variable_sums[1]: probed)
        portable.write_update(step, parameter, view, with_whole_norms)
    return square_sum
