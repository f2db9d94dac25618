"""Updates the variables of a rule on matrices, a bucket at a time.

An update has two stages, `propose` and `commit`, which `MatrixUpdater` describes. Between them,
replicas can share their proposals: `_distributed/exchanges/owners.py` does that.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import cast

import tensorflow as tf

from tf_fusedopt._backends import portable, portable_matrices
from tf_fusedopt._backends.basic_rules import GRADIENT_DESCENT
from tf_fusedopt._backends.interface import MatrixUpdater, Parameter, Source, Step
from tf_fusedopt._state import owners

# A bucket's temporary tensors are freed before the next begins. This many elements keep the
# products large enough for a GPU, and a large model gets larger buckets and not more of them.
BUCKET_ELEMENTS = 1 << 22
_MAX_BUCKETS = 32


def updater_of(parameter: Parameter) -> MatrixUpdater:
    implementation = parameter.implementation
    return cast(MatrixUpdater, portable_matrices if implementation is portable else implementation)


def buckets_of(parameters: Sequence[Parameter], replicas: int) -> list[list[list[Parameter]]]:
    """Returns buckets, each with the matrices that every replica owns in it."""
    by_index = {parameter.index: parameter for parameter in parameters}
    work = [
        owners.Work(index, parameter.weight.shape.num_elements(), parameter.require_matrix().cost)
        for index, parameter in by_index.items()
    ]
    capacity = max(BUCKET_ELEMENTS, sum(item.size for item in work) / _MAX_BUCKETS)
    return [
        [[by_index[index] for index in owned] for owned in bucket]
        for bucket in owners.deal(work, replicas, capacity)
    ]


def update(step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor | None) -> tf.Tensor:
    """As `Implementation.update`, on a replica that computes every matrix itself."""
    implementation, updater = parameters[0].implementation, updater_of(parameters[0])
    present = [parameter for parameter in parameters if parameter.gradient.source != Source.ABSENT]
    absent = [parameter for parameter in parameters if parameter.gradient.source == Source.ABSENT]
    if square_sum is None:
        is_needed = step.settings.measures and present
        square_sum = implementation.measure(step, present) if is_needed else tf.zeros([], "float64")
    done = square_sum
    for (bucket,) in buckets_of(present, replicas=1):
        proposals = updater.propose(step, [bucket], square_sum, owner=0)
        done = updater.commit(step, bucket, square_sum, proposals)
        step = dataclasses.replace(step, waits=[done])
    if absent:  # Only their moving averages advance.
        done = implementation.update(step.with_rule(GRADIENT_DESCENT), absent, square_sum)
    return done
