"""`fit` on one worker of `fo.MultiWorkerMirroredStrategy`. The first also trains on one device."""

import os
import runpy
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import released, worker
from tests.helpers import assert_close, assert_same_bits, regression_data, small_model

EPOCHS = 3


def compiled(optimizer, loss="mse", build=lambda: small_model("l2"), **options):
    model = build()
    model.compile(optimizer(), loss, metrics=["mae"], **options)
    return model


def lamb(**options):
    return fo.FusedLAMB(0.01, weight_decay=0.1, global_clipnorm=0.5, **options)


def assert_alike_on_all_workers(strategy, model):
    own = np.concatenate([each.ravel() for each in model.get_weights()])[None]
    values = strategy.experimental_distribute_values_from_function(lambda _: tf.constant(own))
    assert_same_bits(*np.split(strategy.gather(values, 0).numpy(), 2))


def both(strategy, *arguments, **options):
    with strategy.scope():
        model = compiled(*arguments, **options)
    is_first = strategy.cluster_resolver.task_id == 0
    return [model, compiled(*arguments, **options)] if is_first else [model]


def matches_one_device(strategy):
    """The last batches are shared out as 3 and 2, and as 1 and 0."""
    (x, y), models, results = regression_data(30), both(strategy, lamb), []
    for model in models:
        callbacks = [
            keras.callbacks.LearningRateScheduler(lambda epoch: 0.02 / (epoch + 1)),
            keras.callbacks.EarlyStopping("val_loss", min_delta=9, patience=1),
        ]
        options = {"validation_data": (x[21:], y[21:]), "callbacks": callbacks, "verbose": 0}
        history = model.fit(x[:21], y[:21], 8, 5, **options).history
        assert len(history["loss"]) == 2
        last = model.fit(tf.data.Dataset.from_tensor_slices((x, y)).take(9).batch(8), verbose=0)
        logs = [*history.values(), *last.history.values(), model.evaluate(x, y, 7, verbose=0)]
        results.append([*model.weights, *logs, model.predict(x[:15], 7, verbose=0)])
    assert_close(results[0], results[-1])
    assert "fused  " in models[0].optimizer.summary(None)
    assert "compute_loss" not in vars(models[0])
    assert_alike_on_all_workers(strategy, models[0])


def a_window_matches_the_large_batch(strategy):
    """Its second micro-batch is shared out as 3 and 2."""
    with strategy.scope():
        model = compiled(lambda: lamb(gradient_accumulation_steps=2))
    expected = compiled(lamb, run_eagerly=True)
    for each, batch_size in ((model, 8), (expected, 13)):
        each.fit(*regression_data(13), batch_size, verbose=0, shuffle=False)
    assert_close(model.weights, expected.weights)


def a_stock_optimizer_and_a_summed_loss(strategy):
    """With 15 samples one worker alone traces again. With 1, the other starts with none."""
    x, y = regression_data(15)
    summed = keras.losses.MeanSquaredError("sum")
    for loss, samples, eager in (("mse", 1, False), (summed, 15, False), ("mse", 11, True)):
        models = both(strategy, lambda: keras.optimizers.SGD(0.01, 0.9), loss, run_eagerly=eager)
        for model in models:
            model.fit(x[:samples], y[:samples], 8, verbose=0)
        assert_close(models[0].weights, models[-1].weights)


def normalized(synchronized):
    keras.utils.set_random_seed(0)
    layer = keras.layers.BatchNormalization(synchronized=synchronized)
    return keras.Sequential([keras.layers.Dense(2, use_bias=False), layer])


def synchronized_statistics_in_an_unbuilt_model(strategy):
    models = both(strategy, fo.FusedSGD, build=lambda: normalized(True))
    for model in models:
        keras.utils.set_random_seed(0)
        model.fit(*regression_data(9), 8, verbose=0, shuffle=False)
    assert_close(models[0].weights, models[-1].weights)


def what_cannot_work_is_refused(strategy):
    with strategy.scope():
        model = compiled(fo.FusedSGD)
    model.optimizer.iterations.assign(strategy.cluster_resolver.task_id)
    with pytest.raises(ValueError, match=r"different numbers of updates, \[0, 1\]"):
        model.fit(*regression_data(), verbose=0)
    model.steps_per_execution, model.train_function = 2, None
    with pytest.raises(ValueError, match="Leave `steps_per_execution` at 1"):
        model.fit(*regression_data(), verbose=0)


def train(strategy, *callbacks):
    """An epoch ends inside a window."""
    with strategy.scope():
        model = compiled(lambda: lamb(gradient_accumulation_steps=2))
    options = {"verbose": 0, "shuffle": False, "callbacks": list(callbacks)}
    return model, model.fit(*regression_data(21), 8, EPOCHS, **options).epoch


def until_killed(strategy, folder):
    """Worker 1 dies in its second save, which worker 0 completes."""

    def die(epoch, logs):
        if epoch == 1 and strategy.cluster_resolver.task_id == 1:
            os.fsync = wait_and_die

    def wait_and_die(_):
        while not list(folder.glob("backup/worker-0-*-epoch-2.*")):
            time.sleep(0.05)
        os.kill(os.getpid(), 9)

    killer = keras.callbacks.LambdaCallback(on_epoch_begin=die)
    train(strategy, killer, fo.MultiWorkerBackup(folder / "backup"))


def resumes(strategy, folder):
    model, epochs = train(strategy, fo.MultiWorkerBackup(folder / "backup"))
    assert epochs == [1, 2]
    assert_same_bits(model.weights, train(strategy)[0].weights)
    rank = strategy.cluster_resolver.task_id
    (own,) = folder.glob(f"backup/worker-{rank}-*")
    if rank == 1:
        own.unlink()
    with pytest.raises(ValueError, match=r"no epoch that all 2 workers have saved.*\[3, 0\]"):
        model.fit(*regression_data(), callbacks=[fo.MultiWorkerBackup(folder / "backup")])


def resumes_what_release_0_2_saved(strategy, folder):
    rank = strategy.cluster_resolver.task_id
    for name, run in released.SPREAD.items():
        run = run._replace(dtype="float32")  # This strategy cannot create a bfloat16 variable.
        own = released.unpacked(folder / f"released{rank}") / f"workers/{name}/{rank}"
        model = released.compiled(run, strategy)
        model.load_weights(own / "saved.weights.h5")
        released.assert_goes_on(model, run, own)
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(own / "saved"))
        released.assert_goes_on(model, run, own)


def sharded_averages_match_one_device(strategy):
    models = both(strategy, lambda: fo.FusedScheduleFreeAdamW(0.05, shard_state=True))
    for model in models:
        model.fit(*regression_data(16), 8, 2, verbose=0, shuffle=False)
    assert_close(models[0].weights, models[-1].weights)
    assert_alike_on_all_workers(strategy, models[0])


def the_example(strategy):
    """A process can have one such strategy."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(fo, "MultiWorkerMirroredStrategy", lambda: strategy)
        patch.setattr(sys, "argv", ["multi_worker.py", "--epochs", "2"])
        runpy.run_path("examples/multi_worker.py", run_name="__main__")


def a_replica_without_statistics(strategy):
    """It ends both workers."""
    with strategy.scope():
        model = compiled(fo.FusedSGD, build=lambda: normalized(False))
    model.fit(*regression_data(1), 8, verbose=0)


def first_job(strategy, folder):
    worker.custom_loops(strategy, folder)
    matches_one_device(strategy)
    a_window_matches_the_large_batch(strategy)
    a_stock_optimizer_and_a_summed_loss(strategy)
    synchronized_statistics_in_an_unbuilt_model(strategy)
    what_cannot_work_is_refused(strategy)
    until_killed(strategy, folder)


def second_job(strategy, folder):
    resumes(strategy, folder)
    resumes_what_release_0_2_saved(strategy, folder)
    sharded_averages_match_one_device(strategy)
    the_example(strategy)
    a_replica_without_statistics(strategy)


def main():
    globals()[sys.argv[1]](fo.MultiWorkerMirroredStrategy(), Path(sys.argv[2]))
