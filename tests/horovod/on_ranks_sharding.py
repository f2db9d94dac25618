"""DistributedFusedLAMB matches one FusedLAMB on the total batch."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.distribution.sharding_scenario import OPTIONS, check_sharded
from tests.helpers import assert_close, assert_same_bits, regression_data, small_model
from tests.horovod.on_rank import (
    FOLDER,
    RANK,
    SIZE,
    assert_alike_on_all_ranks,
    barrier,
    fit_shard,
    fit_whole,
    randomize,
)
from tests.scenario import Spec
from tf_fusedopt._state import shards


def check(options, mode="graph", **more):
    optimizer = check_sharded(options, mode, horovod=hvd, **more)
    assert_alike_on_all_ranks(optimizer._engine.built.variables)
    return optimizer


@pytest.mark.sweep(1)
@pytest.mark.ranks(1, 2, 3)
def test_mixed_dtypes_and_an_overflow_in_any_world(monkeypatch):
    monkeypatch.setattr(shards, "_CPU_BUCKET_ELEMENTS", 500)
    monkeypatch.setattr(shards, "_GPU_BUCKET_ELEMENTS", 500)
    optimizer = check(OPTIONS["global"])
    straddlers = [
        p
        for p in optimizer._engine.state.replicas[0].shards
        if 0 < p.slots["momentum"].shape[0] < np.size(p.weight)
    ]
    assert SIZE == 1 or straddlers


@pytest.mark.sweep(1)
@pytest.mark.parametrize("mode", ["eager", "graph"])
@pytest.mark.ranks(1, 2, 3)
def test_an_empty_shard_in_any_world(mode):
    optimizer = check({}, mode, specs=[Spec((3,))])
    assert optimizer.variables[2].shape == (0 if RANK else 3,)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("rule", "mode"), [("adam", "graph"), ("lars", "eager")])
def test_other_rules(rule, mode):
    check(OPTIONS["global"], mode, rule=rule)


@pytest.mark.long
def test_accumulation_and_the_portable_path():
    check(OPTIONS["window"] | {"implementation": "portable"}, "eager")


@pytest.mark.long
@pytest.mark.parametrize(("size", "hierarchical"), [(2, False), (2, True), (4, False), (1, True)])
@pytest.mark.ranks(4)
def test_groups(size, hierarchical):
    options = {"shard_group_size": size, "hierarchical_allreduce": hierarchical}
    optimizer = check(OPTIONS["keras"] | options, "graph" if hierarchical else "eager")
    held = sum(
        piece.slots["momentum"].shape[0] for piece in optimizer._engine.state.replicas[0].shards
    )
    assert held <= 781 / size + 5  # For the padding.
    assert sum(hvd.allgather_object(held)) == 781 * SIZE // size


@pytest.mark.long
@pytest.mark.ranks(4)
def test_groups_that_do_not_divide_the_world():
    optimizer = hvd.DistributedOptimizer(fo.DistributedFusedLAMB(shard_group_size=3))
    with pytest.raises(ValueError, match="3, which does not divide 4"):
        optimizer.apply([tf.ones(1)], [tf.Variable([1.0])])


@pytest.mark.long
@pytest.mark.ranks(4)
def test_groups_stay_alike_when_rank_0_alone_has_state():
    model = randomize(small_model())
    optimizer = fo.DistributedFusedLAMB(shard_group_size=2)
    if RANK == 0:
        optimizer.build(model.weights)
        optimizer.set_weights([np.ones(each.shape, each.dtype) for each in optimizer.variables])
    with pytest.warns(UserWarning, match="starts afresh on all"):
        fit_shard(model, hvd.DistributedOptimizer(optimizer))
    assert_alike_on_all_ranks(model.weights)


@pytest.mark.long
def test_fit_goes_on_from_one_processs_file():
    expected, path = small_model("l2"), FOLDER / f"whole{RANK}.keras"
    fit_whole(expected, fo.FusedLAMB(0.01, weight_decay=0.1))
    expected.save_weights(path.with_suffix(".weights.h5"))
    model = small_model("l2")
    model.compile(hvd.DistributedOptimizer(fo.DistributedFusedLAMB(0.01, weight_decay=0.1)), "mse")
    model.load_weights(path.with_suffix(".weights.h5"))
    fit_whole(expected)
    fit_shard(model, initial_epoch=1, epochs=2)
    assert_close(model.weights, expected.weights)

    with pytest.warns(UserWarning, match="only this process's shard.*`hvd.callbacks.Checkpoint`"):
        model.save(path)
    assert_same_bits(hvd.load_model(path).optimizer.variables, model.optimizer.variables)
    with pytest.warns(UserWarning, match="lacks the shards of other processes"):
        assert_same_bits(keras.saving.load_model(path).weights, model.weights)
    barrier()


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:This file holds only", "ignore:Skipping the saved state")
def test_rank_0s_file_of_shards_never_resumes_without_the_others():
    def compiled():
        model = small_model()
        model.compile(hvd.DistributedOptimizer(fo.FusedAdam(0.01, shard_state=True)), "mse")
        return model

    path, first, second, fresh = FOLDER / "first.weights.h5", compiled(), compiled(), compiled()
    fit_shard(first)
    first.save_weights(path) if RANK == 0 else None
    barrier()
    second.load_weights(path)
    with pytest.warns(UserWarning, match="starts afresh on all"):
        fit_shard(second, initial_epoch=1, epochs=2)
    fresh.set_weights(first.get_weights())
    fit_shard(fresh)
    assert_same_bits(second.weights, fresh.weights)

    fresh = compiled()
    fresh.optimizer.build(fresh.weights)
    fresh.load_weights(path)
    with pytest.raises(ValueError, match="ranks differ in the number of steps"):
        fresh.train_on_batch(*regression_data())


@pytest.mark.long
def test_sharded_averages_match_one_process():
    model, expected = small_model(), small_model()
    fit_whole(expected, fo.FusedScheduleFreeAdamW(0.05), epochs=2)
    optimizer = hvd.DistributedOptimizer(fo.FusedScheduleFreeAdamW(0.05, shard_state=True))
    fit_shard(model, optimizer, epochs=2, validation_data=regression_data() if RANK == 0 else None)
    assert_close(model.weights, expected.weights)
    assert_alike_on_all_ranks(model.weights)


def test_the_collectives_do_not_grow_with_the_variables():
    counts = []
    for number in (2, 20):
        weights = [tf.Variable(tf.ones(50)) for _ in range(number)]
        optimizer = hvd.DistributedOptimizer(fo.DistributedFusedLAMB())
        step = tf.function(functools.partial(optimizer.apply, [tf.ones(50)] * number))
        optimizer.build(weights)
        kinds = [op.type for op in step.get_concrete_function().graph.get_operations()]
        counts.append(sorted(kind[7:] for kind in kinds if "Horovod" in kind))
    assert counts == [["Allgather", *["Allreduce"] * 3, "Reducescatter"]] * 2


def test_without_the_wrapper_it_is_refused():
    with pytest.raises(ValueError, match="would train alone"):
        fo.DistributedFusedLAMB().apply([tf.ones(1)], [tf.Variable([1.0])])


@pytest.mark.long
def test_all_shards_of_z_follow_weights_that_the_root_has_set():
    model, (x, y) = small_model(), regression_data()
    first = model.get_weights()
    optimizer = hvd.DistributedOptimizer(fo.FusedScheduleFreeAdamW(0.05, shard_state=True))
    model.compile(optimizer, "mse")
    model.fit(x, y, 8, verbose=0, shuffle=False)
    if hvd.rank() == 0:
        model.set_weights(first)
    optimizer.learning_rate = 0.0
    model.fit(x, y, 8, verbose=0, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
    assert_close(model.weights, first)
