"""Narrow state keeps the ranks alike, and goes through their checkpoints."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_same_bits, snapshot
from tests.horovod.on_rank import FOLDER, RANK, assert_alike_on_all_ranks, barrier


def compiled(cls, **formats):
    keras.utils.set_random_seed(RANK)
    model = keras.Sequential([keras.Input((70,)), keras.layers.Dense(61, dtype="bfloat16")])
    options = {"min_size": 99, "sparsity": 0.5} if cls is fo.DGCMomentum else {}
    model.compile(hvd.DistributedOptimizer(cls(0.01, **options, **formats)))
    model.optimizer.build(model.weights)
    hvd.broadcast_variables([*model.weights, *model.optimizer.variables], 0)
    return model


def train(model, steps):
    for step in steps:
        random = np.random.default_rng([RANK, step])
        gradients = [tf.constant(random.normal(size=w.shape), tf.float32) for w in model.weights]
        model.optimizer.apply(gradients, model.weights)
    assert_alike_on_all_ranks(model.weights)
    return snapshot(model.weights, model.optimizer.variables)


@pytest.mark.long
@pytest.mark.parametrize("master_weights", ["remainder", "none"])
@pytest.mark.parametrize("cls", [fo.FusedAdam, fo.DGCMomentum, fo.DistributedFusedLAMB])
def test_narrow_state_resumes_exactly_and_loads_into_float32(cls, master_weights):
    formats = {"state_dtype": "int8", "master_weights": master_weights}
    model, resumed, wide = compiled(cls, **formats), compiled(cls, **formats), compiled(cls)
    saved, directory = train(model, range(2)), FOLDER / f"{cls.__name__}_{master_weights}"
    assert "int8" in model.optimizer.summary(None)
    hvd.save_checkpoint(model, directory)
    for each in (resumed, wide):
        hvd.restore_checkpoint(each, directory)
    assert_same_bits(train(wide, [])[: len(saved)], saved)
    assert_same_bits(train(resumed, range(2, 4)), train(model, range(2, 4)))
    hvd.save_checkpoint(wide, directory)
    hvd.restore_checkpoint(resumed, directory)
    assert_same_bits(train(resumed, []), saved)
    barrier()


def test_ranks_that_would_store_a_variable_differently_are_refused():
    weight = tf.Variable(tf.ones((64, 64)))
    inner = fo.FusedAdam(state_dtype="int8", lazy=True, gradient_accumulation_steps=2)
    gradient = tf.IndexedSlices(tf.ones((1, 64)), tf.constant([0])) if RANK else tf.ones((64, 64))
    with pytest.raises(ValueError, match="8-bit slots"):
        hvd.DistributedOptimizer(inner).apply([gradient], [weight])
