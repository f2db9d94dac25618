"""Local variables are neither reduced nor broadcast, and checkpoints keep each rank's."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_close, assert_same_bits, small_model, snapshot
from tests.horovod.on_rank import FOLDER, RANK, SIZE, assert_alike_on_all_ranks, fit_shard

pytestmark = pytest.mark.ranks(2, 3)


def model_with_own_head(seed):
    """The local layers even differ in shape."""
    keras.utils.set_random_seed(seed)
    head = keras.Sequential([keras.layers.Dense(3 + RANK, "tanh"), keras.layers.Dense(2)])
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(4, "tanh"), head])


def trained(cls, seed, epochs):
    model = model_with_own_head(seed)
    optimizer = hvd.PartialDistributedOptimizer(cls(0.01), local_layers=model.layers[1])
    fit_shard(model, optimizer, "eager", epochs=epochs)
    return model


@pytest.mark.long
@pytest.mark.parametrize("cls", [fo.FusedAdam, keras.optimizers.Adam])
def test_a_checkpoint_and_a_later_broadcast_leave_each_rank_its_own(cls):
    model, folder = trained(cls, RANK, 1), FOLDER / f"local_{cls.__name__}_{SIZE}"
    assert_alike_on_all_ranks(model.layers[0].weights)
    assert len(set(hvd.allgather_object(float(model.weights[-1][0])))) == SIZE
    saved = snapshot(model.weights, model.optimizer.variables)
    hvd.save_checkpoint(model, folder)
    resumed = trained(cls, 10 + RANK, 0)
    hvd.restore_checkpoint(resumed, folder)
    fit_shard(resumed, epochs=0)
    assert_same_bits([*resumed.weights, *resumed.optimizer.variables], saved)


@pytest.mark.long
@pytest.mark.ranks(3)
@pytest.mark.after(
    "on_ranks_local.py::test_a_checkpoint_and_a_later_broadcast_leave_each_rank_its_own[on2-FusedAdam]"
)
def test_a_checkpoint_of_other_ranks_is_refused_by_three_ranks():
    with pytest.raises(ValueError, match="local variables of 2 ranks"):
        hvd.restore_checkpoint(trained(fo.FusedAdam, 0, 0), FOLDER / "local_FusedAdam_2")


@pytest.mark.sweep(4)
@pytest.mark.parametrize("cls", [fo.FusedSGD, keras.optimizers.SGD])
@pytest.mark.parametrize("scales", [False, True])
def test_register_local_var(cls, scales):
    shared, local = keras.Variable([0.0], name="shared"), keras.Variable([[0.0]] * 2, name="table")
    optimizer = hvd.DistributedOptimizer(cls(1.0), op=hvd.Sum, scale_local_gradients=scales)
    optimizer.register_local_var(local)
    own = tf.IndexedSlices(tf.constant([[RANK + 1.0]]), tf.constant([1]), tf.constant([2, 1]))
    optimizer.apply([tf.ones(1), own], [shared, local])
    assert_close([shared, local], [[-SIZE], [[0], [-(RANK + 1) / (SIZE if scales else 1)]]])
    with pytest.raises(ValueError, match="before the optimizer's first step"):
        optimizer.register_local_var(shared)


@pytest.mark.sweep(1)
def test_the_callbacks_local_variables():
    model = small_model()
    bias = model.get_layer("head").bias
    bias.assign(np.full(2, 100.0 * RANK))
    model.compile(hvd.DistributedOptimizer(fo.FusedSGD(1e-6)), "mse", run_eagerly=True)
    callback = hvd.callbacks.BroadcastGlobalVariablesCallback(0, local_variables=[bias])
    model.fit(np.ones((4, 6)), np.ones((4, 2)), 1, callbacks=[callback], verbose=0)
    assert np.round(bias.numpy()).tolist() == [100 * RANK] * 2
    assert_alike_on_all_ranks(model.weights[:-1])


@pytest.mark.sweep(1)
def test_a_global_clip_after_a_tape_cannot_drift_unnoticed():
    shared, local = keras.Variable([1.0, 1.0], name="shared"), keras.Variable(1.0, name="own")
    optimizer = keras.optimizers.SGD(1.0, global_clipnorm=1.0)

    def step():
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            loss = tf.reduce_sum(shared) + 9 * RANK * local
        tape.register_local_source(local)
        optimizer.apply(tape.gradient(loss, [shared, local]), [shared, local])

    step()
    with pytest.raises(tf.errors.InvalidArgumentError, match="their weights"):
        step()


@pytest.mark.sweep(1)
def test_an_overflow_in_one_ranks_local_gradient_skips_the_step_on_all():
    for inner in (fo.FusedSGD(1.0), keras.optimizers.SGD(1.0)):
        shared, local = keras.Variable([0.0], name="shared"), keras.Variable([0.0], name="own")
        optimizer = hvd.DistributedOptimizer(fo.LossScaleOptimizer(inner, 8))
        optimizer.register_local_var(local)
        optimizer.apply([tf.ones(1), tf.constant([np.inf if RANK else 1.0])], [shared, local])
        assert_close([shared, local, optimizer.dynamic_scale], [[0], [0], 4])


@pytest.mark.long
@pytest.mark.parametrize(
    ("optimizer", "message"),
    [
        (fo.DGCMomentum, "DGCMomentum cannot"),
        (lambda: fo.FusedAdam(shard_state=True), "Sharded state cannot"),
        (lambda: keras.optimizers.SGD(global_clipnorm=1.0), "Use its fused replacement"),
    ],
)
def test_what_cannot_have_local_variables(optimizer, message):
    with pytest.raises(ValueError, match=message):
        hvd.PartialDistributedOptimizer(optimizer(), local_layers=keras.layers.Dense(1))
    with pytest.raises(ValueError, match=message):
        hvd.DistributedOptimizer(optimizer()).register_local_var(keras.Variable(1.0))


def test_a_tape_reduces_twice_before_the_first_broadcast():
    shared, own = tf.Variable([[float(RANK)] * 7]), tf.Variable(1.0)
    for _ in range(2):
        with hvd.DistributedGradientTape(tf.GradientTape()) as tape:
            tape.register_local_source(own)
            loss = tf.reduce_sum(shared) * own * RANK
        assert_close(tape.gradient(loss, [shared, own])[:1], [[[(SIZE - 1) / 2] * 7]])


@pytest.mark.long
def test_a_local_matrix_has_no_owner():
    """One rank's local kernel is even too thin for Muon's step."""
    model = trained(fo.Muon, RANK, 1)
    assert_alike_on_all_ranks(model.layers[0].weights)
    assert len(set(hvd.allgather_object(float(model.weights[2][0, 0])))) == SIZE
