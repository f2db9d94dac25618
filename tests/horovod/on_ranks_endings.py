"""A test named `test_a_rank_...` ends its job. In `test_a_rank_dies...`, rank 1 is killed."""

import os

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_same_bits, regression_data, small_model, snapshot
from tests.horovod.on_rank import BATCH, FOLDER, RANK, fit_shard, without_input
from tests.overlap import batch, deep_model, step_of, traced


def run_that_is_killed(name, *callbacks):
    """A whole script. An epoch ends inside a window."""
    model = without_input(RANK)
    optimizer = fo.DistributedFusedLAMB(0.01, alignment=4, gradient_accumulation_steps=2)
    callbacks = [hvd.callbacks.Checkpoint(FOLDER / name), *callbacks]
    data = regression_data(BATCH)
    return model, fit_shard(model, hvd.DistributedOptimizer(optimizer), "eager", data, callbacks, 3)


def test_a_rank_dies_while_it_writes(monkeypatch):
    write = np.lib.format.write_array

    def write_and_die(file, *arguments, **options):
        write(file, *arguments, **options)
        os.kill(os.getpid(), 9)

    def in_the_second_epoch(epoch, logs):
        if RANK == 1 and epoch == 1:
            monkeypatch.setattr(np.lib.format, "write_array", write_and_die)

    run_that_is_killed("killed", keras.callbacks.LambdaCallback(on_epoch_begin=in_the_second_epoch))


@pytest.mark.after("on_ranks_endings.py::test_a_rank_dies_while_it_writes[on2]")
def test_the_run_that_was_killed_goes_on():
    """An earlier job was killed while it saved its second epoch."""
    (straight, _), (resumed, history) = run_that_is_killed("straight"), run_that_is_killed("killed")
    assert len(history["loss"]) == 2
    assert_same_bits(resumed.weights, straight.weights)
    assert_same_bits(resumed.optimizer.variables, straight.optimizer.variables)
    assert len(fit_shard(resumed, data=regression_data(BATCH), epochs=3)["loss"]) == 3


@pytest.mark.long
@pytest.mark.ranks(3)
def test_a_rank_dies_between_steps():
    weight, optimizer = tf.Variable([1.0]), hvd.DistributedOptimizer(fo.FusedSGD())
    step = tf.function(lambda: optimizer.apply([tf.ones(1)], [weight]), autograph=False)
    for number in range(1000):
        step()
        if number == 3 and RANK == 1:
            os.kill(os.getpid(), 9)


def rank_1_fails_in_the_backward_pass():
    """Some buckets have left by then. It shuts Horovod down, as the end of its process would."""
    model, optimizer = deep_model(), hvd.DistributedOptimizer(fo.FusedSGD())
    before = snapshot(model.weights)

    @tf.custom_gradient
    def fragile(x):
        return x, lambda dx: tf.debugging.check_numerics(dx / (1.0 - RANK), "in the middle")

    model.get_layer("layer1").activation = fragile
    with pytest.raises(tf.errors.OpError, match="in the middle" if RANK else "has been shut down"):
        traced(step_of(model, optimizer))(batch(RANK))
    hvd.shutdown()
    assert_same_bits(model.weights, before)


@pytest.mark.long
@pytest.mark.usefixtures("small_buckets")
@pytest.mark.filterwarnings("ignore:.*lacks the others'")
def test_a_rank_raises_and_models_are_saved_after_the_shutdown():
    models = []
    for cls in (fo.FusedAdam, fo.DGCMomentum, fo.DistributedFusedLAMB, keras.optimizers.SGD):
        models.append(small_model())
        fit_shard(models[-1], hvd.DistributedOptimizer(cls()), epochs=0)
    rank_1_fails_in_the_backward_pass()
    for model in models:
        path = FOLDER / f"after{RANK}.keras"
        model.save(path)
        tf.train.Checkpoint(optimizer=model.optimizer).write(path.with_suffix(""))
        with pytest.raises(ValueError, match=r"Call `hvd.init\(\)` first"):
            model.optimizer.apply([tf.ones(each.shape) for each in model.weights])
    assert "in 2 shards" in models[2].optimizer.summary(None)
    assert_same_bits(keras.saving.load_model(path).weights, model.weights)
