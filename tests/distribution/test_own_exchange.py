"""A new exchange is one class. This one sends signs with error feedback (arXiv 1901.09847)."""

from dataclasses import dataclass

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_close, assert_same_bits, copies, in_mode, on_replicas, snapshot
from tf_fusedopt._distributed.exchanges.compressed import CompressedAllReduce

SHAPE = 32, 64
_BITS = 2 ** np.arange(16)  # A float32 holds so many exactly.


@keras.saving.register_keras_serializable("tests")
@dataclass(frozen=True)
class Signs(CompressedAllReduce):
    def sum(self, bucket, peers):
        sums = []
        for error in bucket.errors:
            scale, feedback = bucket.scale_of(error), error.weight
            gradient = 0.0 if error.gradient.values is None else error.gradient.values
            wanted = feedback + scale * tf.cast(gradient, tf.float32)
            size, is_positive = tf.reduce_mean(tf.abs(wanted)), tf.cast(wanted >= 0, tf.float32)
            left = wanted - size * (2 * is_positive - 1)
            if (takes_part := bucket.takes_part(error)) is not None:
                left = tf.where(takes_part, left, feedback)
            feedback.assign(left)

            packed = tf.linalg.matvec(tf.reshape(is_positive, [-1, 16]), np.float32(_BITS))
            gathered = yield from peers.all_gather(tf.concat([[size], packed], axis=0))
            gathered = tf.reshape(gathered, [peers.size, -1])
            bits = tf.cast(gathered[:, 1:, None], tf.int64) // _BITS % 2
            values = gathered[:, :1, None] * tf.cast(2 * bits - 1, tf.float32)
            sums.append(tf.reshape(tf.reduce_sum(values, axis=0), feedback.shape) / scale)
        return sums


def job(strategy):
    with strategy.scope():
        variables = [keras.Variable(np.zeros(shape, "float32")) for shape in (SHAPE, (3,))]
        optimizer = fo.FusedSGD(0.5, momentum=0.5, exchange=Signs(), loss_scale_factor=4.0)
        optimizer.build(variables)
    return variables, optimizer


def step_of(strategy, variables, optimizer, mode):
    def apply(gradients):
        optimizer.apply(gradients, variables)

    step = in_mode(mode, lambda fed: strategy.run(apply, [fed]))
    return lambda fed: step(
        on_replicas(strategy, [[tf.constant(4 * g) for g in own] for own in fed])
    )


def gradients_of(seed):
    random = np.random.default_rng(seed)
    return [[random.normal(size=shape).astype("float32") for shape in (SHAPE, (3,))] for _ in "ab"]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_it_follows_the_paper_and_skips_an_overflow(mirrored, mode):
    variables, optimizer = job(mirrored)
    step = step_of(mirrored, variables, optimizer, mode)
    feedback = np.zeros((2, *SHAPE))
    weights, momenta = [np.zeros(SHAPE), np.zeros(3)], [0, 0]
    for seed in range(4):
        fed = gradients_of(seed)
        if seed == 2:
            fed[1][0][0, 0] = np.inf
            step(fed)
            continue
        step(fed)
        feedback += [own[0] for own in fed]
        sent = np.abs(feedback).mean((1, 2), keepdims=True) * np.sign(feedback)
        feedback -= sent
        for index, total in enumerate([sent.sum(0), fed[0][1] + fed[1][1]]):
            momenta[index] = 0.5 * momenta[index] - 0.5 * total
            weights[index] += momenta[index]
    assert_close(variables, weights)
    assert_same_bits(*zip(*map(copies, variables), strict=True))
    assert int(optimizer.skipped_steps) == 1
    assert int(optimizer.bytes_sent) < 4 * np.prod(SHAPE) / 12


def test_its_error_feedback_is_saved(mirrored):
    (variables, optimizer), (others, resumed), store = job(mirrored), job(mirrored), {}
    step = step_of(mirrored, variables, optimizer, "eager")
    step(gradients_of(0))
    optimizer.save_own_variables(store)
    for other, value in zip(others, snapshot(variables), strict=True):
        other.assign(value)
    resumed.load_own_variables(store)
    step(gradients_of(1))
    step_of(mirrored, others, resumed, "eager")(gradients_of(1))
    assert_same_bits(others, variables)
    assert fo.FusedSGD.from_config(optimizer.get_config()).exchange == Signs()
