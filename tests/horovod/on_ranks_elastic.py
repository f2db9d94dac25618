"""The state of elastic training. test_elastic.py changes the ranks."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests import drawn_runs
from tests.helpers import assert_same_bits, small_model, snapshot
from tests.horovod.on_rank import RANK, assert_alike_on_all_ranks, randomize
from tf_fusedopt._core.any_optimizer import state_tensors_in
from tf_fusedopt.horovod import _elastic_run

pytestmark = pytest.mark.ranks(2, 3)
WINDOW = {"gradient_accumulation_steps": 2}


def compiled(optimizer):
    model = keras.Sequential(
        [keras.Input((6,)), randomize(small_model()), keras.layers.Dropout(0.5)]
    )
    model.compile(hvd.DistributedOptimizer(optimizer), "mse", run_eagerly=True)
    return model


def train(model, steps):
    for _ in range(steps):
        model.train_on_batch(np.full((4, 6), RANK + 1.0), np.ones((4, 2)))


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "optimizer",
    [
        lambda: fo.LossScaleOptimizer(fo.FusedAdam(state_dtype="bfloat16", **WINDOW), 8, 2),
        lambda: fo.DGCMomentum(sparsity=0.8, min_size=20, **WINDOW),
        lambda: keras.optimizers.Adam(**WINDOW),
    ],
)
def test_training_goes_on_from_a_commit_inside_a_window(optimizer):
    model = compiled(optimizer())
    state = hvd.elastic.KerasState(model, epoch=RANK)
    state.sync()
    train(model, 3)
    state.commit()
    state.epoch += 1
    train(model, 3)
    expected = snapshot(model.weights, model.optimizer.variables)
    state.restore()
    state.sync()
    assert state.epoch == 0
    train(model, 3)
    assert_same_bits([*model.weights, *model.optimizer.variables], expected)
    assert_alike_on_all_ranks(model.weights)


@pytest.mark.sweep(1)
@pytest.mark.ranks(2)
@pytest.mark.filterwarnings("ignore:Gradients do not exist")
@pytest.mark.parametrize("seed", range(len(drawn_runs.NAMES) - 1))  # The last one is sharded.
def test_a_random_run_goes_on_from_a_commit(seed, monkeypatch):
    monkeypatch.setattr("tf_fusedopt._state.layout.MIN_ELEMENTS_FOR_INT8", 3)
    model = drawn_runs.compiled(seed, wrap=hvd.DistributedOptimizer)
    state, stop = hvd.elastic.KerasState(model), drawn_runs.stop_of(seed)
    drawn_runs.train(model, seed, range(drawn_runs.STEPS))
    state.restore()  # To before the first step, which may have changed a table's format.
    drawn_runs.train(model, seed, range(stop))
    state.commit()
    expected = drawn_runs.train(model, seed, range(stop, drawn_runs.STEPS))
    state.restore()
    state.sync()
    assert_same_bits(drawn_runs.train(model, seed, range(stop, drawn_runs.STEPS)), expected)


@pytest.mark.sweep(1)
@pytest.mark.ranks(2)
@pytest.mark.parametrize("route", ["sync", "eager", "traced"])
def test_all_ranks_get_what_the_root_has_assigned(route):
    optimizer = fo.FusedAdamW(0.1)
    group = optimizer.add_group(var_names="bias")
    model = compiled(optimizer)
    state = hvd.elastic.KerasState(model)
    state.sync()
    train(model, 1)
    if RANK == 0:
        optimizer.weight_decay, group.learning_rate_scale = 0.5, 0.25
    else:
        optimizer.beta_1 = 0.5
    broadcast = functools.partial(hvd.broadcast_variables, optimizer.variables, 0)
    {"sync": state.sync, "eager": broadcast, "traced": tf.function(lambda: broadcast())}[route]()
    train(model, 2)
    assert_alike_on_all_ranks(model.weights)
    assert group.learning_rate_scale == 0.25
    assert route == "traced" or (optimizer.weight_decay, optimizer.beta_1) == (0.5, 0.9)


@pytest.mark.sweep(1)
def test_a_lost_ranks_residual_is_dropped_with_a_warning(recwarn):
    model = compiled(fo.DGCMomentum(sparsity=0.8, min_size=20))
    state = hvd.elastic.KerasState(model)
    state.sync()
    train(model, 2)
    state.commit()
    if RANK == 1:  # It plays a new process.
        state = hvd.elastic.KerasState(model)
    state.sync()
    residuals = [e.variable for e in state_tensors_in(model.optimizer) if e.spec.role == "residual"]
    assert any(map(np.any, residuals)) == (RANK != 1)
    assert any("error feedback of 1 lost rank" in str(each.message) for each in recwarn) == (
        RANK != 1
    )


@pytest.mark.sweep(1)
def test_a_state_of_plain_variables():
    variable = tf.Variable(RANK + 1.0)
    state = hvd.elastic.TensorFlowState([variable], step=RANK)
    assert hvd.elastic.run(lambda state, by: variable.assign_add(by) + state.step)(state, 2) == 3
    state.restore()
    assert variable == 1


@pytest.mark.sweep(1)
def test_an_error_of_the_script_is_not_taken_for_a_lost_rank():
    def fail(state):
        raise tf.errors.UnknownError(None, None, "a broken dataset")

    with pytest.raises(tf.errors.UnknownError, match="a broken dataset"):
        hvd.elastic.run(fail)(hvd.elastic.TensorFlowState([], step=0))


@pytest.mark.sweep(1)
def test_what_is_refused_at_the_start():
    with pytest.raises(ValueError, match="cannot use sharded state"):
        hvd.elastic.KerasState(compiled(fo.FusedAdam(shard_state=True)))
    with pytest.raises(ValueError, match="must be built first"):
        hvd.elastic.KerasState(keras.Sequential([keras.layers.Dense(1)]))
    with pytest.raises(ValueError, match="made with `batch=0`"):
        hvd.elastic.UpdateBatchStateCallback(hvd.elastic.KerasState(compiled(fo.FusedSGD())))


@pytest.mark.sweep(1)
def test_a_step_before_the_run_is_refused(monkeypatch):
    model = compiled(fo.FusedSGD())
    train(model, 1)
    monkeypatch.setenv("HOROVOD_ELASTIC", "1")
    _elastic_run._refuse_earlier_steps.cache_clear()
    with pytest.raises(ValueError, match=r"taken a step before `hvd\.elastic\.run`"):
        hvd.elastic.run(lambda state: None)(hvd.elastic.KerasState(model))


@pytest.mark.sweep(1)
def test_nccls_reports_of_a_dead_peer_are_recognized():
    """They are those of Horovod's nccl_operations.cc."""
    texts = "NCCL async error: remote process exited", "ncclAllReduce failed: system error", "other"
    errors = [tf.errors.UnknownError(None, None, text) for text in texts]
    assert list(map(_elastic_run._is_horovods, errors)) == [True, True, False]
