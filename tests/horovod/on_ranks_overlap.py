"""Buckets leave during the backward pass, and no rank is left waiting for one."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_close, assert_same_bits, in_mode, rows, snapshot
from tests.horovod.on_rank import RANK, SIZE, assert_alike_on_all_ranks
from tests.overlap import assert_overlaps, batch, deep_model, step_of, traced

pytestmark = pytest.mark.usefixtures("small_buckets")


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("cls", "alone", "collective"),
    [
        (fo.FusedLAMB, fo.FusedLAMB, "HorovodAllreduce"),
        (keras.optimizers.SGD, keras.optimizers.SGD, "HorovodAllreduce"),
        (fo.DistributedFusedLAMB, fo.FusedLAMB, "HorovodReducescatter"),
    ],
)
def test_buckets_leave_during_the_backward_pass(cls, alone, collective):
    expected, model = deep_model(), deep_model()
    step = traced(step_of(model, hvd.DistributedOptimizer(cls(0.01))))
    assert_overlaps(step.graph, collective)
    whole = step_of(expected, alone(0.01))
    for number in range(3):
        step(batch([number, RANK]))
        whole(tf.concat([batch([number, rank]) for rank in range(SIZE)], 0))
    assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks(model.weights)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("cls", [fo.FusedSGD, keras.optimizers.SGD])
def test_gradients_that_come_and_go(cls):
    weights = [keras.Variable(np.zeros((40, 1), "float32")) for _ in range(3)]
    optimizer, one = hvd.DistributedOptimizer(cls(1.0)), tf.ones([40, 1])
    step = in_mode("graph", lambda gradients: optimizer.apply(gradients, weights))
    step([one, one, None])
    before = snapshot(weights)
    for others in ([one, None, None], [one, one, one], [one, rows([0], [[1]]), None]):
        with pytest.raises(tf.errors.InvalidArgumentError, match="which variables have a gradient"):
            step(others if RANK else [one, one, None])
    assert_same_bits(weights, before)
    step([None, one, one * (2 * RANK + 1)])
    assert_close(weights, [-one, -2 * one, -SIZE * one])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("cls", [fo.FusedLAMB, fo.DistributedFusedLAMB])
def test_an_overflow_in_one_bucket_of_one_rank(cls):
    model, optimizer = deep_model(), hvd.DistributedOptimizer(cls())
    before, weights = snapshot(model.weights), model.trainable_weights[-4:]

    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x))
        gradients = tape.gradient(loss, weights)
        gradients[-2] *= np.inf if RANK else 1
        optimizer.apply(gradients, weights)

    traced(step)(batch(RANK))
    assert int(optimizer.skipped_steps) == 1
    assert_same_bits(model.weights, before)
