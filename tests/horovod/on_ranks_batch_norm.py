"""`SyncBatchNormalization` is Keras's layer on the batches of all ranks."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_close, in_mode
from tests.horovod.on_rank import (
    FOLDER,
    RANK,
    SIZE,
    assert_alike_on_all_ranks,
    fit_shard,
    fit_whole,
)
from tests.horovod.on_ranks_xla import NOTICE, only_under_xla

pytestmark = pytest.mark.ranks(2, 3)


def passes(layer, x, mask, upstream):
    with tf.GradientTape() as tape:
        tape.watch(x)
        y = layer(x, training=True, mask=mask)
    return y, *tape.gradient(y, [x, *layer.trainable_weights], upstream)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("mode", "axis", "is_masked"), [("eager", 1, False), ("graph", -1, True), ("graph", -1, False)]
)
def test_both_passes_with_uneven_batches_of_which_one_is_empty(mode, axis, is_masked):
    random, ends = np.random.default_rng(0), np.cumsum([0, *(3 * rank for rank in range(SIZE))])
    x, upstream = tf.constant(random.normal(1, 2, (2, ends[-1], 4, 3)), tf.float32)
    mask, own = random.random(x.shape[:2]) < 0.7, slice(*ends[RANK : RANK + 2])
    whole, layer = keras.layers.BatchNormalization(axis), hvd.SyncBatchNormalization(axis=axis)
    y, dx, *of_weights = passes(whole, x, tf.constant(mask) if is_masked else None, upstream)
    layer.build(x.shape)
    own_mask = tf.constant(mask[own]) if is_masked else None
    results = in_mode(mode, passes)(layer, x[own], own_mask, upstream[own])
    assert_close(results[:2], [y[own], dx[own]])
    assert_close(hvd.grouped_allreduce(list(results[2:]), op=hvd.Sum), of_weights)
    assert_close(layer.weights, whole.weights)
    assert_alike_on_all_ranks(layer.weights)


@pytest.mark.sweep(1)
def test_a_large_mean_does_not_swallow_the_variance():
    layer = hvd.SyncBatchNormalization(momentum=0.0)
    layer(tf.constant([[9999.0], [10001.0]]), training=True)
    assert_close([layer.moving_mean, layer.moving_variance], [[10000.0], [1.0]])


def model_with(norm):
    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(5, "tanh"), norm(), keras.layers.Dense(5, "tanh"), norm()
    return keras.Sequential([keras.Input((6,)), *layers, keras.layers.Dense(2)])


@pytest.mark.long
@pytest.mark.parametrize(("mode", "cls"), [("graph", keras.optimizers.SGD), ("xla", fo.FusedSGD)])
def test_fit_and_then_inference_on_one_rank(mode, cls, caplog):
    expected, model = map(model_with, (keras.layers.BatchNormalization, hvd.SyncBatchNormalization))
    fit_whole(expected, cls(0.01))
    trained = only_under_xla(model) if mode == "xla" else model
    fit_shard(trained, hvd.DistributedOptimizer(cls(0.01)), mode)
    assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks(model.weights)
    assert NOTICE not in caplog.text
    if RANK == 0:
        model.save(FOLDER / "normalized.keras")
        loaded = keras.saving.load_model(FOLDER / "normalized.keras")
        assert isinstance(loaded.layers[1], hvd.SyncBatchNormalization)
        assert_close([loaded(np.ones((1, 6)))], [expected(np.ones((1, 6)))])


@pytest.mark.sweep(1)
def test_keras_synchronized_layer_in_a_custom_loop():
    layer = keras.layers.BatchNormalization(momentum=0.0, synchronized=True)
    layer(tf.fill([2, 1], float(RANK)), training=True)
    assert_close(
        [layer.moving_mean, layer.moving_variance], [[np.mean(range(SIZE))], [np.var(range(SIZE))]]
    )
