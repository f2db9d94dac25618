"""Each part of a `MultiOptimizer` is distributed as it would be alone."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_close, assert_same_bits, in_mode, regression_data, snapshot
from tests.horovod.on_rank import (
    BATCH,
    FOLDER,
    RANK,
    SIZE,
    assert_alike_on_all_ranks,
    barrier,
    fit_shard,
    fit_whole,
    randomize,
    without_input,
)

pytestmark = pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
PARTS = {
    "quantized": lambda: (fo.FusedAdam(0.01, exchange=fo.Quantized()), keras.optimizers.SGD(0.1)),
    "sharded": lambda: (
        fo.FusedAdam(0.01, shard_state=True),
        fo.DistributedFusedLAMB(0.02, alignment=4, shard_group_size=1),
    ),
    "own_state": lambda: (
        fo.FusedSGD(0.1, 0.9, exchange=fo.LocalUpdates(2)),
        fo.DGCMomentum(0.05, sparsity=0.8, min_size=20),
    ),
}


def net():
    """Its first matrix is large enough to be compressed."""
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(172, "tanh", name="hidden")
    return keras.Sequential([keras.Input((6,)), hidden, keras.layers.Dense(2, name="head")])


def multi(body, head, by="map"):
    if by == "callable":
        return keras.optimizers.MultiOptimizer(lambda each: head if "head" in each.path else body)
    return keras.optimizers.MultiOptimizer(keras.optimizers.OptimizerMap(body, {".*head.*": head}))


def compiled(optimizer, **options):
    model = net()
    model.compile(hvd.DistributedOptimizer(optimizer, **options), "mse", run_eagerly=True)
    return model


def train(model, steps):
    x, y = regression_data(8 * BATCH)
    for step in steps:
        batch = slice(BATCH * step + RANK, BATCH * (step + 1), SIZE)
        model.train_on_batch(x[batch], y[batch])
    return snapshot(model.weights, model.optimizer.variables)


def weights_after_a_loop(pairs_for, mode):
    model, (x, y) = net(), regression_data(BATCH)
    pairs = pairs_for(model)

    def loop():
        with tf.GradientTape(persistent=True) as tape:
            loss = tf.reduce_mean((model(x[RANK::SIZE]) - y[RANK::SIZE]) ** 2)
            losses = [optimizer.scale_loss(loss) for optimizer, _ in pairs]
        grads = [tape.gradient(own, pair[1]) for own, pair in zip(losses, pairs, strict=True)]
        for own, (optimizer, weights) in zip(grads, pairs, strict=True):
            optimizer.apply(own, weights)

    step = hvd.jit_compile(loop) if mode == "xla" else in_mode(mode, loop)
    for _ in range(4):
        step()
    return model.weights


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("kind", "by", "mode", "scaled", "passes"),
    [
        ("quantized", "map", "eager", False, 2),
        ("sharded", "callable", "graph", True, 1),
        ("own_state", "callable", "eager", False, 1),
        ("sharded", "map", "xla", False, 2),
        ("quantized", "callable", "xla", True, 1),
        ("own_state", "map", "graph", True, 2),
    ],
)
def test_the_parts_train_as_they_would_alone(kind, by, mode, scaled, passes):
    def wrap(optimizer):
        return hvd.DistributedOptimizer(optimizer, backward_passes_per_step=passes)

    def together(model):
        optimizer = multi(*PARTS[kind](), by)
        if scaled:
            optimizer = keras.optimizers.LossScaleOptimizer(optimizer, 8.0)
        return [(wrap(optimizer), model.weights)]

    def alone(model):
        return [(wrap(p), own.weights) for p, own in zip(PARTS[kind](), model.layers, strict=True)]

    weights = weights_after_a_loop(together, mode)
    assert_close(weights, weights_after_a_loop(alone, "eager"))
    assert_alike_on_all_ranks(weights)


def test_an_overflow_on_one_rank_skips_all_parts():
    weights = [keras.Variable(np.zeros(4, "float32"), name=name) for name in ("body", "head")]
    parts = multi(fo.FusedSGD(1.0, shard_state=True), keras.optimizers.SGD(1.0))
    optimizer = hvd.DistributedOptimizer(fo.LossScaleOptimizer(parts, 8.0))
    optimizer.apply([tf.ones(4), tf.fill([4], np.inf if RANK else 1.0)], weights)
    optimizer.apply([tf.fill([4], 4.0 * (RANK + 1))] * 2, weights)
    assert_close(weights, np.full((2, 4), -1.5))


@pytest.mark.long
def test_the_broadcast_reaches_parts_that_the_first_step_creates():
    def by_rank(vectors, matrices):
        return keras.optimizers.MultiOptimizer(lambda v: matrices if v.ndim > 1 else vectors)

    expected, model = without_input(0), without_input(RANK)
    fit_whole(expected, by_rank(keras.optimizers.SGD(0.1), keras.optimizers.SGD(0.2, 0.9)))
    parts = fo.FusedSGD(0.1 + RANK), fo.FusedSGD(0.2 + RANK, 0.9, shard_state=True)
    fit_shard(model, hvd.DistributedOptimizer(by_rank(*parts)))
    assert_close(model.weights, expected.weights)


def test_a_broadcast_leaves_each_part_its_own_state():
    model = compiled(multi(*(fo.DGCMomentum(sparsity=0.8, min_size=n) for n in (20, 10**6))))
    before = train(model, range(2))
    hvd.broadcast_variables(model.optimizer.variables, 0)
    assert_same_bits(train(model, ()), before)


def test_a_part_whose_shards_only_one_rank_has_loaded_starts_afresh():
    model = compiled(multi(keras.optimizers.SGD(), sharded := fo.FusedAdam(shard_state=True)))
    train(model, range(1))
    sharded.iterations.assign(5 if RANK == 0 else 0)
    with pytest.warns(UserWarning, match="starts afresh"):
        hvd.broadcast_variables(model.optimizer.variables, 0)
    assert int(sharded.iterations) == 0


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("kind", "by"), [("sharded", "callable"), ("own_state", "map")])
def test_a_checkpoint_resumes_bit_for_bit(kind, by):
    model, resumed = (compiled(multi(*PARTS[kind](), by)) for _ in range(2))
    train(model, range(3))
    hvd.save_checkpoint(model, FOLDER / "parts")
    hvd.restore_checkpoint(randomize(resumed), FOLDER / "parts")
    assert_same_bits(train(resumed, range(3, 5)), train(model, range(3, 5)))


@pytest.mark.long
def test_a_checkpoint_cuts_each_parts_shards_anew_and_refuses_another_map():
    def adams(**options):
        return [fo.FusedAdam(0.01, **options) for _ in range(2)]

    model, whole = compiled(multi(*adams(shard_state=True))), compiled(multi(*adams()))
    train(model, range(2))
    hvd.save_checkpoint(model, FOLDER / "cut")
    hvd.restore_checkpoint(whole, FOLDER / "cut")
    assert_close(train(whole, [2])[:4], train(model, [2])[:4])

    first, second = adams(shard_state=True)
    crossed = keras.optimizers.OptimizerMap(first, {".*hidden.*": second})
    with pytest.raises(ValueError, match="another variable's moments"):
        hvd.restore_checkpoint(compiled(keras.optimizers.MultiOptimizer(crossed)), FOLDER / "cut")


@pytest.mark.filterwarnings("ignore:This file holds only", "error:Skipping")
def test_load_model_brings_back_each_parts_shards_and_window():
    parts = fo.FusedAdam(0.01, shard_state=True), keras.optimizers.Adam(0.02)
    model, path = compiled(multi(*parts), backward_passes_per_step=2), FOLDER / f"parts{RANK}.keras"
    train(model, range(3))
    model.save(path)
    loaded = hvd.load_model(path)
    assert_same_bits(train(loaded, range(3, 6)), train(model, range(3, 6)))
    loaded.save(path)
    assert_same_bits(train(hvd.load_model(path), ()), train(model, ()))
    barrier()


def test_elastic_state_goes_back_in_each_part_and_refuses_shards():
    model = compiled(multi(*PARTS["own_state"](), "callable"))
    state = hvd.elastic.KerasState(model)
    train(model, range(1))
    state.commit()
    expected = train(model, range(1, 4))
    state.restore()
    state.sync()
    assert_same_bits(train(model, range(1, 4)), expected)
    with pytest.raises(ValueError, match="cannot use sharded state"):
        hvd.elastic.KerasState(compiled(multi(*PARTS["sharded"](), "callable")))


def test_a_local_variable_of_one_part():
    weights = [keras.Variable([0.0], name=name) for name in ("body", "head")]
    optimizer = hvd.DistributedOptimizer(multi(fo.FusedSGD(1.0), fo.FusedSGD(1.0), "callable"))
    optimizer.register_local_var(weights[1])
    optimizer.apply([tf.constant([RANK + 1.0])] * 2, weights)
    assert_close(weights, [[-1.5], [-(RANK + 1) / 2]])


def test_ranks_whose_maps_differ_are_refused():
    weights = [keras.Variable([0.0], name=name) for name in ("body", "head" if RANK else "other")]
    optimizer = hvd.DistributedOptimizer(multi(fo.FusedSGD(), fo.FusedSGD()))
    with pytest.raises(ValueError, match="differ in the variables of each optimizer"):
        optimizer.apply([tf.ones(1)] * 2, weights)


@pytest.mark.parametrize(
    ("make", "bad", "message"),
    [
        (fo.FusedSGD, {"auto_scale_loss": "no"}, "`auto_scale_loss` must"),
        (keras.optimizers.SGD, {"name": 3}, "`name` must"),
        (fo.FusedSGD, {"device_dense": "nowhere"}, "`device_dense` must"),
        (lambda rate: fo.FusedSGD(rate, skip_nonfinite=False), {"auto_scale_loss": True}, "skip"),
        (
            lambda rate: multi(fo.FusedSGD(rate, gradient_accumulation_steps=2), fo.FusedSGD()),
            {},
            "not both",
        ),
    ],
)
def test_a_call_that_raises_has_changed_nothing(make, bad, message):
    optimizer, weight = make(1.0), keras.Variable([0.0], name="body")
    config = optimizer.get_config()
    keras.config.set_dtype_policy("mixed_float16")
    try:
        with pytest.raises(ValueError, match=message):
            options = {"backward_passes_per_step": 3, "auto_scale_loss": False}
            hvd.DistributedOptimizer(optimizer, **options | bad)
    finally:
        keras.config.set_dtype_policy("float32")
    assert optimizer.get_config() == config
    retried = hvd.DistributedOptimizer(optimizer)
    for _ in range(2):
        retried.apply([tf.constant([RANK + 1.0])], [weight])
    assert_close([weight], [[-1.5 if hasattr(optimizer, "optimizers") else -3.0]])


def test_the_warm_up_reaches_the_parts_under_mixed_float16():
    keras.config.set_dtype_policy("mixed_float16")
    try:
        model, parts = net(), (fo.FusedSGD(0.01, shard_state=True), fo.FusedSGD(0.04))
        optimizer = hvd.DistributedOptimizer(multi(*parts))
        fit_shard(model, optimizer, callbacks=[hvd.callbacks.LearningRateWarmupCallback(0.04, 2)])
    finally:
        keras.config.set_dtype_policy("float32")
    assert isinstance(model.optimizer, fo.LossScaleOptimizer)
    assert_close([p.learning_rate for p in parts], [0.0075, 0.03])
    assert_alike_on_all_ranks(model.weights)


def test_fit_ends_the_round_of_a_part_that_a_callable_map_gives():
    model = net()
    parts = fo.FusedSGD(0.1, exchange=fo.LocalUpdates(30)), fo.FusedSGD(0.1)
    fit_shard(model, hvd.DistributedOptimizer(multi(*parts, "callable")))
    assert_alike_on_all_ranks(model.weights)
