"""What only `fo.MultiWorkerMirroredStrategy` has. A `test_a_rank_dies...` kills worker 1."""

import os
import runpy
import shutil
import sys
import time

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import released
from tests.distribution.scenarios import OPTIMIZERS, compiled, on_one_device
from tests.distribution.worlds import workers
from tests.helpers import assert_close, assert_same_bits, regression_data, small_model
from tf_fusedopt._keras.checkpoint import files

lamb = OPTIMIZERS["clip"]


@pytest.mark.long
def test_validation_datasets_and_predictions_match_one_device():
    """The last batches are shared out as 3 and 2, and as 1 and 0, so one worker alone retraces."""
    (x, y), results, alone = regression_data(30), [], small_model()
    alone.compile(lamb(), "mse", metrics=["mae"], run_eagerly=True)
    for model in (compiled(workers(), lamb, metrics=["mae"]), alone):
        schedule = keras.callbacks.LearningRateScheduler(lambda epoch: 0.02 / (epoch + 1))
        options = {"validation_data": (x[21:], y[21:]), "callbacks": [schedule], "verbose": 0}
        history = model.fit(x[:21], y[:21], 8, 2, **options).history
        last = model.fit(tf.data.Dataset.from_tensor_slices((x, y)).take(9).batch(8), verbose=0)
        logs = [*history.values(), *last.history.values(), model.evaluate(x, y, 7, verbose=0)]
        results.append([*model.weights, *logs, model.predict(x[:15], 7, verbose=0)])
    assert_close(*results)


def test_an_unbuilt_model_sees_each_shuffled_sample_once():
    def build():
        return keras.Sequential([keras.layers.Dense(1, use_bias=False, kernel_initializer="zeros")])

    model = compiled(workers(), lambda: keras.optimizers.SGD(1.0), lambda _, y: y[:, 0], build)
    keras.utils.set_random_seed(workers().process)
    model.fit(np.eye(16), np.zeros(16), 4, verbose=0, shuffle=True)
    assert_close(model.weights, [np.full((16, 1), -1 / 4)])


def test_what_cannot_work_is_refused():
    world, data = workers(), regression_data()
    model = compiled(world, fo.FusedSGD)
    with pytest.raises(ValueError, match="number of batches: worker 0 has 4, and worker 1 has 3"):
        world.fit(model, regression_data(32 - 8 * world.process), 8)
    with pytest.raises(ValueError, match="number of batches: worker 0 has 1, and worker 1 has 2"):
        model.evaluate(*regression_data(8 + world.process), 8, verbose=0)
    with pytest.raises(ValueError, match="differ in `fit`'s validation"):
        world.fit(model, data, 8, validation_data=data if world.process else None)
    model.optimizer.iterations.assign(world.process)
    with pytest.raises(ValueError, match="the number of steps: worker 0 has 0, and worker 1 has 1"):
        world.fit(model, data, 8)
    model.steps_per_execution, model.train_function = 2, None
    with pytest.raises(ValueError, match="Leave `steps_per_execution` at 1"):
        world.fit(model, data, 8)
    model = compiled(world, lambda: keras.optimizers.SGD(gradient_accumulation_steps=2))
    with pytest.raises(ValueError, match="SGD cannot take `gradient_accumulation_steps`"):
        world.fit(model, data, 8)


@pytest.mark.long
def test_sharded_averages_match_one_device():
    def optimizer():
        return fo.FusedScheduleFreeAdamW(0.05, shard_state=True)

    model = compiled(workers(), optimizer)
    workers().fit(model, regression_data(16), 8, 2)
    assert_close(
        model.weights, on_one_device(optimizer, regression_data(16), 8, epochs=2)[0].weights
    )
    workers().assert_alike(model.weights)


@pytest.mark.long
@pytest.mark.parametrize("name", released.SPREAD)
def test_resumes_what_release_0_2_saved(name, tmp_path):
    world = workers()
    run = released.SPREAD[name]._replace(dtype="float32")  # TensorFlow cannot broadcast bfloat16.
    own = released.unpacked(tmp_path) / f"workers/{name}/{world.process}"
    model, backup = released.compiled(run, world.strategy), fo.MultiWorkerBackup(tmp_path)
    shutil.copy(
        own / "saved.weights.h5", tmp_path / f"worker-{world.process}-of-2-epoch-3.weights.h5"
    )
    backup.set_model(model)
    assert backup._restore() == 3
    released.assert_goes_on(model, run, own)
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(own / "saved"))
    released.assert_goes_on(model, run, own)


@pytest.mark.long
def test_the_example(monkeypatch, capsys):
    for name in ("sklearn", "scipy", "pandas"):
        monkeypatch.delitem(sys.modules, name, raising=False)
    monkeypatch.setattr(fo, "MultiWorkerMirroredStrategy", lambda: workers().strategy)
    monkeypatch.setattr(sys, "argv", ["multi_worker.py", "--epochs", "2"])
    runpy.run_path("examples/multi_worker.py", run_name="__main__")
    if workers().process == 0:
        assert float(capsys.readouterr().out.rpartition("test accuracy ")[2].partition("%")[0]) > 85


def train(*callbacks):
    """Each worker has a directory of its own, and an epoch ends inside a window."""
    model = compiled(workers(), lambda: lamb(gradient_accumulation_steps=2))
    return model, workers().fit(model, regression_data(24), 8, 3, callbacks).epoch


def own_backup():
    return fo.MultiWorkerBackup(workers().folder / f"killed{workers().process}")


@pytest.mark.long
def test_a_rank_dies_before_it_commits(monkeypatch):
    def die(folder, manifest):
        # Worker 0 may still be receiving the last collective, which would then fail.
        while not files.is_complete(workers().folder / "killed0" / folder.name):
            time.sleep(0.01)
        os.kill(os.getpid(), 9)

    def in_the_second_epoch(epoch, logs):
        if epoch == 1 and workers().process == 1:
            monkeypatch.setattr(files, "commit", die)

    train(keras.callbacks.LambdaCallback(on_epoch_begin=in_the_second_epoch), own_backup())


@pytest.mark.long
@pytest.mark.after("on_workers_fit.py::test_a_rank_dies_before_it_commits[on2]")
def test_the_run_that_was_killed_goes_on():
    world, directory = workers(), own_backup().directory
    assert files.complete(directory) == [1, 2][: 2 - world.process]
    model, epochs = train(own_backup())
    assert epochs == [1, 2]
    assert_same_bits(model.weights, train()[0].weights)
    if world.process == 1:
        shutil.rmtree(directory)
    with pytest.raises(FileNotFoundError, match=r"complete on every worker.*\[\[4\], \[\]\]"):
        world.fit(model, regression_data(), 8, callbacks=[own_backup()])
