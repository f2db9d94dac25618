"""Shares the products of a rule on matrices between replicas that have the same gradients.

Every replica advances every matrix's slots, but only a matrix's owner computes its step. All then
apply the owner's bits, so they stay identical even if their devices multiply differently.
"""

from __future__ import annotations

import dataclasses
import itertools
from collections import Counter
from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._backends.interface import Gradient, Parameter, Step
from tf_fusedopt._distributed.exchanges.collectives import Peers, Program
from tf_fusedopt._step import calls, matrices
from tf_fusedopt._step.replica import Replica

_WORD_BYTES = 4  # `all_gather` sends float32.


def shared_matrices(replica: Replica, peers: Peers) -> dict[int, tuple[int, ...]]:
    """The fan-in axes of each variable that has an owner. They decide `update`'s collectives."""
    if peers.size == 1 or not replica.plan.settings.rule.has_owners:
        return {}
    return {
        parameter.index: parameter.matrix.fan_in_axes
        for parameter in replica.parameters
        if parameter.matrix and not peers.communicator.is_local(parameter.weight)
    }


def update(
    replica: Replica,
    peers: Peers,
    step: Step,
    gradients: Sequence[Gradient],
    square_sum: tf.Tensor | None,
) -> Program[tf.Tensor]:
    """As `Replica.update`, for gradients that have been summed over the replicas."""
    times_listed = Counter(gradient.index for gradient in gradients)
    owned = {index for index in shared_matrices(replica, peers) if times_listed[index] == 1}
    with_owner = [gradient for gradient in gradients if gradient.index in owned]
    rest = [gradient for gradient in gradients if gradient.index not in owned]
    if not with_owner:
        return replica.update(step, gradients, square_sum)
    if square_sum is None:
        square_sum = replica.measure(step, gradients if step.settings.measures else [])
    done: list[tf.Tensor] = []
    with_owner.sort(key=lambda gradient: gradient.index)
    for call in calls.sort(step, replica.parameters, with_owner, averages=False):
        for bucket in matrices.buckets_of(call.parameters, peers.size):
            # A bucket's products overlap with the sending of the bucket before it.
            waiting = dataclasses.replace(call.step, waits=done[-2:-1])
            done.append((yield from _update_bucket(peers, waiting, bucket, square_sum)))
    with tf.control_dependencies(done):
        # This also advances the matrices' moving averages.
        return tf.identity(replica.update(step, rest, square_sum))


def _update_bucket(
    peers: Peers, step: Step, by_owner: Sequence[Sequence[Parameter]], square_sum: tf.Tensor
) -> Program[tf.Tensor]:
    parameters, owned = list(itertools.chain(*by_owner)), by_owner[peers.rank]
    updater, device = matrices.updater_of(parameters[0]), parameters[0].device
    dtypes = {p.index: updater.proposal_dtype(step, p) for p in parameters}
    word_counts = {p.index: _word_count(p, dtypes[p.index]) for p in parameters}
    with tf.device(device):
        proposals = updater.propose(step, by_owner, square_sum, peers.rank)
        words = tf.concat([tf.zeros([0]), *(_as_words(proposals[p.index]) for p in owned)], 0)
    lengths = [sum(word_counts[p.index] for p in group) for group in by_owner]
    gathered = yield from peers.all_gather(words, lengths)
    with tf.device(device):
        parts = tf.split(gathered, list(word_counts.values()))
        proposals = {
            parameter.index: _from_words(part, parameter, dtypes[parameter.index])
            for parameter, part in zip(parameters, parts, strict=True)
        }
        return updater.commit(step, parameters, square_sum, proposals)


def _word_count(parameter: Parameter, dtype: tf.DType) -> int:
    return -(-parameter.weight.shape.num_elements() * dtype.size // _WORD_BYTES)


def _as_words(values: tf.Tensor) -> tf.Tensor:
    values = tf.reshape(values, [-1])
    if values.dtype.size == 2:
        if values.shape[0] % 2:
            values = tf.concat([values, tf.zeros([1], values.dtype)], 0)
        values = tf.reshape(values, [-1, 2])
    return tf.reshape(tf.bitcast(values, tf.float32), [-1])


def _from_words(words: tf.Tensor, parameter: Parameter, dtype: tf.DType) -> tf.Tensor:
    if dtype.size == 8:
        words = tf.reshape(words, [-1, 2])
    values, shape = tf.reshape(tf.bitcast(words, dtype), [-1]), parameter.weight.shape
    return tf.reshape(values[: shape.num_elements()], shape)
