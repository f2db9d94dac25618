"""Sharded state alone and under a strategy. tests/horovod has it on real ranks."""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.distribution.sharding_scenario import OPTIONS, check_sharded
from tests.helpers import (
    assert_close,
    assert_same_bits,
    copies,
    fit,
    on_replicas,
    regression_data,
    rows,
    small_model,
    snapshot,
    stepper,
)
from tests.oracle import Oracle, Weight
from tests.resuming import scope_of
from tests.scenario import RULES, Spec, path_for
from tf_fusedopt._state import shards


@pytest.mark.parametrize(("name", "mode"), [("global", "eager"), ("window", "xla")])
def test_a_world_of_one_matches_fused_lamb(name, mode):
    check_sharded(OPTIONS[name], mode)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("name", "mode", "more"),
    [
        ("global", "graph", {}),
        ("window", "graph", {"shard_group_size": 1, "hierarchical_allreduce": True}),
        ("keras", "eager", {}),
        ("window", "eager", {"implementation": "portable"}),
    ],
)
def test_two_replicas_match_fused_lamb(name, mode, more, mirrored, monkeypatch):
    monkeypatch.setattr(shards, "_CPU_BUCKET_ELEMENTS", 500)
    monkeypatch.setattr(shards, "_GPU_BUCKET_ELEMENTS", 500)
    optimizer = check_sharded(OPTIONS[name] | more, mode, mirrored)
    assert len(optimizer._engine.state.replicas[0].buckets) == 4
    assert optimizer.summary(None).count(more.get("implementation", "native")) == 6


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("rule", "implementation"),
    [(rule, "native") for rule in RULES if rule != "adafactor"]
    + [(rule, "portable") for rule in ("lars", "nadam", "schedulefree", "layer_muon")],
)
def test_every_rule_matches_its_whole_self(rule, implementation, mirrored):
    # Each set of options meets several rules. LARS needs both of its sums with `clipnorm`.
    name = "window" if rule == "lars" else list(OPTIONS)[list(RULES).index(rule) % 2]
    options = OPTIONS[name] | {"implementation": path_for(RULES[rule][0], implementation)}
    check_sharded(options, "eager", mirrored, rule=rule)


@pytest.mark.parametrize("cls", [fo.FusedAdagrad, fo.FusedLAMB])
def test_narrow_shards_stay_near_the_whole_state_and_resume(cls, mirrored, tmp_path):
    def compiled(**options):
        with mirrored.scope():
            keras.utils.set_random_seed(0)
            model = keras.Sequential([keras.Input((70,)), keras.layers.Dense(61, dtype="bfloat16")])
            model.compile(cls(0.01, **options))
        return model

    def train(model, steps):
        for step in steps:
            values = [np.random.default_rng(step).normal(size=w.shape) for w in model.weights]
            gradients = [tf.constant(each, tf.float32) for each in values]
            mirrored.run(model.optimizer.apply, (gradients, model.weights))
        return snapshot(model.weights)

    options = {"shard_state": True, "state_dtype": "int8", "master_weights": "remainder"}
    model, resumed, whole = compiled(**options), compiled(**options), compiled()
    train(model, range(2))
    model.save_weights(tmp_path / "shards.weights.h5")
    resumed.optimizer.build(resumed.weights)
    resumed.load_weights(tmp_path / "shards.weights.h5")
    assert_same_bits(train(resumed, range(2, 4)), train(model, range(2, 4)))
    moved = [np.float32(each[0]) for each in (snapshot(model.weights), train(whole, range(4)))]
    np.testing.assert_allclose(*moved, rtol=2**-7, atol=2e-3)
    assert "int8, remainder master" in model.optimizer.summary(None)


@pytest.mark.parametrize(
    "make",
    [fo.FusedAdafactor, fo.DGCMomentum, functools.partial(fo.FusedAdam, lazy=True)],
)
def test_what_cannot_be_sharded_is_refused_by_name(make):
    with pytest.raises(ValueError, match=r"\w+ cannot take `shard_state=True`: "):
        make(shard_state=True).build([tf.Variable(1.0)])


def test_an_empty_shard_and_float64(mirrored):
    specs = [Spec((3,)), Spec((50,), "float64")]
    optimizer = check_sharded({"implementation": "auto"}, "graph", mirrored, specs=specs)
    assert [replica.shards[0].shard_range for replica in optimizer._engine.state.replicas] == [
        (0, 3),
        (0, 0),
    ]


def test_each_replica_holds_half_of_the_moments_and_masters(mirrored):
    with mirrored.scope():
        weights = [tf.Variable(tf.zeros(size, tf.bfloat16)) for size in (1000, 64, 3000)]
        optimizer = fo.DistributedFusedLAMB()
        optimizer.build(weights)
    for replica in optimizer._engine.state.replicas:
        held = [each for piece in replica.shards for each in (*piece.slots.values(), piece.master)]
        assert 3 * 2000 <= sum(each.shape[0] for each in held) <= 3 * 2048
        assert {each.device for each in held} == {replica.device}
        assert all(own.master is None and not own.slots for own in replica.parameters)


def test_clipping_before_the_reduction(mirrored):
    with mirrored.scope():
        weight = keras.Variable([1.0, -2.0])
        options = {"global_clipnorm": 1.0, "clip_after_allreduce": False, "alignment": 4}
        optimizer = fo.DistributedFusedLAMB(
            0.1, epsilon=1.0, regularizer=keras.regularizers.L2(0.125), **options
        )
    gradients = np.array([[3.0, 4.0], [0.0, 0.125]])
    mirrored.run(
        lambda g: optimizer.apply([g], [weight]),
        (on_replicas(mirrored, tf.unstack(np.float32(gradients))),),
    )
    own = 2 * gradients + 0.25 * np.array([1, -2])
    clipped = own / np.maximum(np.linalg.norm(own, axis=1, keepdims=True), 1)
    expected = Oracle("lamb", [Weight([1, -2])], 0.1, epsilon=1.0)
    expected.apply([clipped.mean(axis=0)])
    assert_close([weight, optimizer.grad_norm], [expected.weights[0].value, expected.grad_norm])


def test_the_norm_is_reported_when_a_world_of_one_clips_first():
    optimizer = fo.DistributedFusedLAMB(global_clipnorm=9.0, clip_after_allreduce=False)
    optimizer.apply([tf.constant([3.0, 4.0])], [tf.Variable([1.0, 1.0])])
    assert_close([optimizer.grad_norm], [5])


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_negative_row_is_refused(mode):
    table = tf.Variable(tf.ones([3, 2]))
    with pytest.raises(tf.errors.InvalidArgumentError, match=r"not in \[0, 3\)"):
        stepper(fo.DistributedFusedLAMB(), [table], mode)(rows([0, -1], np.ones((2, 2))))
    assert_same_bits([table], [tf.ones([3, 2])])


@pytest.mark.parametrize(("use_master", "norm"), [(True, 1.002), (False, 1.0)])
def test_the_norm_of_the_master_or_of_the_weight(use_master, norm, implementation):
    weight = tf.Variable([1.0], dtype=tf.bfloat16)
    optimizer = fo.DistributedFusedLAMB(
        0.5, use_master_param_norm=use_master, implementation=implementation
    )
    optimizer.build([weight])
    master = optimizer._engine.state.replicas[0].shards[0].master
    master.assign([1.002])
    optimizer.apply([tf.ones(1)], [weight])
    assert_close([master], [[1.002 - 0.5 * norm]])


@pytest.mark.parametrize(("use_master", "totals"), [(True, [257]), (False, [256, 258])])
def test_accumulation_in_32_or_16_bits(use_master, totals):
    weight = tf.Variable([1.0], dtype=tf.bfloat16)
    options = {
        "gradient_accumulation_steps": 2,
        "accumulation_reduction": "sum",
        "skip_nonfinite": True,
    }
    optimizer = fo.DistributedFusedLAMB(use_master_acc_grad=use_master, **options)
    for value in (256, 1):
        optimizer.apply([tf.constant([value], tf.bfloat16)], [weight])
    assert float(optimizer.grad_norm) in totals
    assert ("bfloat16 accumulator" in optimizer.summary(None)) != use_master


def test_fit_with_a_constraint_and_a_float8_scale(mirrored):
    options = {"regularizer": "l2", "kernel_constraint": keras.constraints.MaxNorm(0.9)}
    expected = small_model(**options)
    fit(expected, fo.FusedLAMB(0.01))
    with mirrored.scope():
        model, scale = small_model(**options), keras.Variable([1.0])
        fit(model, fo.DistributedFusedLAMB(0.01))
        optimizer = fo.DistributedFusedLAMB()
    assert_close(model.weights, expected.weights)
    assert "fused        dense, in 2 shards" in model.optimizer.summary(None)
    scale.overwrite_with_gradient = True
    values = on_replicas(mirrored, [tf.constant([3.0]), tf.constant([5.0])])
    mirrored.run(lambda value: optimizer.apply([value], [scale]), (values,))
    assert_close(copies(scale), [[5], [5]])


def test_swapping_averages_leaves_16_bit_training_as_it_was():
    model = small_model(dtype="bfloat16")
    model.compile(fo.DistributedFusedLAMB(use_ema=True), "mse")
    for _ in range(3):
        model.train_on_batch(*regression_data())
    before = snapshot(model.weights, model.optimizer.variables)
    model.evaluate(*regression_data(), verbose=0, callbacks=[fo.SwapEMAWeights()])
    assert_same_bits(snapshot(model.weights, model.optimizer.variables), before)


def test_saved_state_is_cut_anew(mirrored, tmp_path):
    def compiled(cls, strategy=None):
        with scope_of(strategy):
            model = small_model(dtype="float16")
            model.compile(cls(0.01), "mse")
            model.optimizer.build(model.weights)
        return model

    path, whole = tmp_path / "model.weights.h5", compiled(fo.FusedLAMB)
    whole.train_on_batch(*regression_data())
    two, one = compiled(fo.DistributedFusedLAMB, mirrored), compiled(fo.DistributedFusedLAMB)
    for source, target in ((whole, two), (two, one)):
        source.save_weights(path)
        target.load_weights(path)
    assert_same_bits(one.optimizer.variables, whole.optimizer.variables)
    assert_same_bits(
        [one.optimizer._engine.live_state().by_key()["master_0_replica_0"]],
        [whole.optimizer._engine.live_state().by_key()["master_0"]],
    )

    saved = tf.train.Checkpoint(optimizer=two.optimizer).write(str(tmp_path / "tf"))
    joined = compiled(fo.FusedLAMB)
    tf.train.Checkpoint(optimizer=joined.optimizer).read(saved).assert_consumed()
    assert_same_bits(joined.optimizer.variables, whole.optimizer.variables)
    again = compiled(fo.DistributedFusedLAMB, mirrored)
    tf.train.Checkpoint(optimizer=again.optimizer).read(saved).assert_consumed()
    assert_same_bits(
        again.optimizer._engine.live_state().by_key().values(),
        two.optimizer._engine.live_state().by_key().values(),
    )


def test_bad_arguments(mirrored):
    for bad in (
        {"alignment": 24},
        {"shard_state": False},
        {"shard_group_size": 0},
        {"clip_after_allreduce": False, "clipnorm": 1},
    ):
        with pytest.raises(ValueError, match=f"`{next(iter(bad))}"):
            fo.DistributedFusedLAMB(**bad)
    with mirrored.scope(), pytest.raises(ValueError, match="3, which does not divide 2 replicas"):
        fo.DistributedFusedLAMB(shard_group_size=3).build([tf.Variable(1.0)])
