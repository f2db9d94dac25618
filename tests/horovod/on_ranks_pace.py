"""All ranks take the same steps of `fit`, whichever of them stops or runs out of data."""

import keras
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_close, assert_same_bits, regression_data, small_model, snapshot
from tests.horovod.on_rank import (
    BATCH,
    FOLDER,
    RANK,
    SIZE,
    assert_alike_on_all_ranks,
    barrier,
    fit_shard,
    fit_whole,
)
from tf_fusedopt._keras import uneven_inputs

pytestmark = pytest.mark.ranks(2, 3)


class StopsOnRank1(keras.callbacks.Callback):
    def __init__(self, event, updates):
        super().__init__()
        self.updates = updates
        setattr(self, event, self.stop)

    def stop(self, *_, **__):
        if RANK == 1 and int(self.model.optimizer.iterations) >= self.updates:
            self.model.stop_training = True


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("event", "updates"),
    [("on_train_batch_end", 6), ("on_train_batch_end", 8), ("on_epoch_end", 8)],
)
def test_one_rank_stops_all_at_the_same_step(event, updates):
    model = small_model()
    callbacks = [StopsOnRank1(event, updates), hvd.callbacks.MetricAverageCallback()]
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD())
    history = fit_shard(model, optimizer, callbacks=callbacks, epochs=5)
    assert (int(optimizer.iterations), len(history["loss"])) == (updates, 2)
    assert_alike_on_all_ranks(model.weights)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("logs_each_step", [False, True])
def test_all_ranks_or_none_vote_while_the_step_before_runs(logs_each_step, monkeypatch):
    votes, cast, seen = [], uneven_inputs.UnevenInputs._start_all_reduce, []
    monkeypatch.setattr(
        uneven_inputs.UnevenInputs,
        "_start_all_reduce",
        lambda *given: votes.append(cast(*given)) or votes[-1],
    )

    class Watching(keras.Sequential):
        def train_step(self, data):
            votes[-1].result(60)
            seen.append(len(votes))
            hvd.allreduce(tf.constant([1, 2, 3, 4]), op=hvd.Max)  # It must not be taken for a vote.
            return super().train_step(data)

    model = Watching(small_model().layers)
    logger = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: None)
    callbacks = [logger] * (logs_each_step and RANK == 0)
    fit_shard(model, hvd.DistributedOptimizer(fo.FusedSGD()), "eager", callbacks=callbacks)
    assert seen == ([1, 2, 3, 4] if logs_each_step else [2, 3, 4, 5])
    assert_alike_on_all_ranks(model.weights)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("stopped_in", "updates"), [(2, 3), (4, 4)])
def test_a_rank_that_is_stopped_from_outside_takes_the_step_that_it_voted_for(stopped_in, updates):
    class Signalled(keras.Sequential):
        def train_step(self, data):
            logs = super().train_step(data)
            self.stop_training |= RANK == 1 and int(self.optimizer.iterations) == stopped_in
            return logs

    model, optimizer = Signalled(small_model().layers), hvd.DistributedOptimizer(fo.FusedSGD())
    warm_up = hvd.callbacks.LearningRateWarmupCallback(0.1, 2, steps_per_epoch=4)
    history = fit_shard(model, optimizer, "eager", callbacks=[warm_up], epochs=3)
    assert (int(optimizer.iterations), len(history["loss"])) == (updates, 1)
    assert_alike_on_all_ranks(model.weights)


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:Some ranks have fewer batches")
def test_the_rank_with_more_steps_goes_on_through_its_data():
    class Watching(keras.Sequential):
        def train_step(self, data):
            seen.append(int(data[0][0, 0]))
            return super().train_step(data)

    seen, model = [], Watching(small_model().layers)
    model.compile(hvd.DistributedOptimizer(fo.FusedSGD(0.0)), "mse", run_eagerly=True)
    endless = tf.data.Dataset.counter().map(lambda i: (tf.fill([1, 6], i), tf.zeros([1, 2])))
    model.fit(endless, epochs=3, steps_per_epoch=4 + RANK, verbose=0)
    assert seen == list(range(12))


@pytest.mark.sweep(1)
@pytest.mark.filterwarnings("ignore:Your input ran out of data")
@pytest.mark.parametrize(("kind", "steps_per_execution"), [("arrays", 1), ("unknown length", 2)])
def test_the_epoch_ends_when_the_first_rank_runs_out(kind, steps_per_execution):
    expected, model, (x, y) = small_model(), small_model(), regression_data(5 * BATCH)
    fit_whole(expected, fo.FusedSGD(0.1), (x[: 3 * BATCH], y[: 3 * BATCH]), epochs=2)
    own = slice(RANK, (3 if RANK == 1 else 5) * BATCH, SIZE)
    data = x[own], y[own], BATCH // SIZE
    if kind != "arrays":
        batches = tf.data.Dataset.from_tensor_slices(data[:2]).batch(data[2])
        data = (batches.filter(lambda *_: True),)
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD(0.1))
    model.compile(optimizer, "mse", steps_per_execution=steps_per_execution)
    with pytest.warns(UserWarning, match="fewer batches than others"):
        model.fit(*data, epochs=2, shuffle=False, verbose=0)
    assert int(optimizer.iterations) == 6
    assert_close(model.weights, expected.weights)


@pytest.mark.sweep(1)
def test_the_best_model_is_kept():
    model, best, by_epoch = small_model(), hvd.callbacks.BestModelCheckpoint("score"), []

    def score(epoch, logs):
        logs["score"] = [2.0, 1.0 - RANK, 0.75][epoch]
        by_epoch.append(snapshot(model.weights))

    with pytest.raises(ValueError, match="Set the `filepath`"):
        best.on_train_begin()
    best = hvd.callbacks.BestModelCheckpoint("score", mode="min")
    best.filepath = FOLDER / "best.keras"
    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=score)]
    callbacks += [hvd.callbacks.MetricAverageCallback(), *[best][RANK:]]
    fit_shard(model, hvd.DistributedOptimizer(fo.FusedSGD()), "eager", None, callbacks, 3)
    barrier()
    assert_same_bits(keras.saving.load_model(best.filepath).weights, by_epoch[1])
