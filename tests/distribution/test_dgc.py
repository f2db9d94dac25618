"""DGCMomentum alone and under a strategy. tests/horovod has it on real ranks."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.distribution.dgc_scenario import OPTIONS, check_dgc
from tests.helpers import (
    assert_close,
    assert_same_bits,
    copies,
    fit,
    on_replicas,
    regression_data,
    rows,
    small_model,
    stepper,
)
from tests.resuming import scope_of


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("name", "mode"),
    [
        ("plain", "eager"),
        ("warmup", "xla"),
        ("unmasked", "graph"),
        ("window", "xla"),
        ("clipnorm", "eager"),
    ],
)
def test_a_world_of_one_matches_the_oracle(name, mode, implementation):
    optimizer, _ = check_dgc(OPTIONS[name], implementation, mode)
    assert optimizer.summary(None).count(implementation) == 6


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("name", "mode", "implementation"),
    [(name, "graph", "native") for name in OPTIONS]
    + [("window", "eager", "native"), ("clipnorm", "graph", "portable")],
)
def test_two_replicas_match_the_oracle(name, mode, implementation, mirrored):
    check_dgc(OPTIONS[name], implementation, mode, mirrored)


@pytest.mark.parametrize("value", [0.0, -2.0])
def test_a_tie_takes_the_lower_index(value, implementation):
    weight = tf.Variable(tf.zeros(50_000))
    optimizer = fo.DGCMomentum(1.0, 0.0, implementation=implementation)
    for _ in range(2):
        optimizer.apply([tf.fill([50_000], value)], [weight])
    assert_same_bits([weight], [np.float32([-value] * 50 + [-2 * value] * 50 + [0] * 49_900) + 0])


def test_no_sparsity_and_no_masking_is_ordinary_momentum_but_for_the_residual(mirrored):
    stock = small_model("l2")
    fit(stock, keras.optimizers.SGD(0.1, 0.9, nesterov=True), epochs=1, batch_size=32)
    with mirrored.scope():
        ours = small_model("l2")
        optimizer = fo.DGCMomentum(0.1, 0.9, True, 0.0, min_size=0, momentum_masking=False)
        fit(ours, optimizer, epochs=1, batch_size=32)
    by_replica = [
        [own.slots["residual"] for own in r.parameters] for r in optimizer._engine.state.replicas
    ]
    held_back = [(a + b) / 2 for a, b in zip(*by_replica, strict=True)]
    assert_close([w - 0.1 * e for w, e in zip(ours.weights, held_back, strict=True)], stock.weights)
    assert optimizer.summary(None).count("compressed, top 100%") == 4


def test_the_payload_and_the_number_of_collectives(mirrored):
    with mirrored.scope():
        weights = [tf.Variable(tf.zeros([size, 1])) for size in [1000, 5, 30, 3000, 7, 30] * 3]
        optimizer = fo.DGCMomentum(sparsity=0.99, min_size=20)
    gradients = [
        rows([2, 2], [[1], [1]]) if len(w.numpy()) == 30 else tf.ones(w.shape) for w in weights
    ]
    step = tf.function(lambda: mirrored.run(lambda: optimizer.apply(gradients, weights)))
    step()
    flags, small, sparse, entries = 2 * 4, 3 * 12 * 4, 6 * (8 + 4), 3 * 40 * 4
    assert int(optimizer.bytes_sent) == flags + small + sparse + entries
    kinds = [op.type for op in step.get_concrete_function().graph.get_operations()]
    assert [kinds.count(f"FusedOpt{name}") for name in ("Update", "Select", "Scatter")] == [4, 2, 2]
    assert_close([weights[2][2]], [[-0.04]])


def test_a_constraint_and_float64(implementation):
    clipped = tf.Variable([0.0, 0.0], constraint=lambda w: tf.maximum(w, -0.5))
    wide = tf.Variable([0.0, 0.0], dtype=tf.float64)
    requested = "auto" if implementation == "native" else implementation
    optimizer = fo.DGCMomentum(1.0, sparsity=0.5, min_size=0, implementation=requested)
    stepper(optimizer, [clipped, wide], "graph")([1, 3], [-4, 2])
    assert_close([clipped, wide], [[0, -0.5], [4, 0]])


def compiled(strategy, **options):
    with scope_of(strategy):
        model = small_model()
        model.compile(fo.DGCMomentum(0.05, **{"sparsity": 0.8, "min_size": 10, **options}), "mse")
    return model


def train(model):
    model.fit(*regression_data(), 8, verbose=0, shuffle=False)
    return model.get_weights()


@pytest.mark.long
def test_each_replicas_residuals_are_saved(mirrored, tmp_path):
    original, from_checkpoint = compiled(mirrored), compiled(mirrored)
    train(original)
    original.save(tmp_path / "model.keras")
    saved = tf.train.Checkpoint(original, optimizer=original.optimizer).write(str(tmp_path / "tf"))
    tf.train.Checkpoint(from_checkpoint, optimizer=from_checkpoint.optimizer).read(saved)
    with mirrored.scope():
        from_file = keras.saving.load_model(tmp_path / "model.keras")

    alone = keras.saving.load_model(tmp_path / "model.keras")
    residuals = [
        replica.parameters[0].slots["residual"].numpy()
        for replica in original.optimizer._engine.state.replicas
    ]
    assert not np.array_equal(*residuals)
    assert_close([alone.optimizer.variables[3]], [np.mean(residuals, axis=0)])
    alone.optimizer.variables[3].assign(residuals[0])
    tf.train.Checkpoint(optimizer=alone.optimizer).read(saved).expect_partial()
    assert_close([alone.optimizer.variables[3]], [np.mean(residuals, axis=0)])

    expected = train(original)
    assert_same_bits(train(from_file), expected)
    assert_same_bits(train(from_checkpoint), expected)


def test_set_weights_reaches_every_replica(mirrored):
    model = compiled(mirrored)
    train(model)
    model.optimizer.set_weights(
        [np.ones(each.shape, each.dtype) for each in model.optimizer.variables]
    )
    train(model)
    for weight in model.weights:
        assert_same_bits(copies(weight)[:1], copies(weight)[1:])


def test_a_compressed_variable_cannot_go_back_to_being_averaged(mirrored):
    with mirrored.scope():
        table, optimizer = tf.Variable(tf.zeros([4, 1])), fo.DGCMomentum(min_size=0)
    own = on_replicas(mirrored, [tf.ones([4, 1]), -tf.ones([4, 1])])
    mirrored.run(lambda gradient: optimizer.apply([gradient], [table]), (own,))
    with pytest.raises(tf.errors.InvalidArgumentError, match="would now average"):
        mirrored.run(lambda: optimizer.apply([rows([1], [[1.0]])], [table]))


@pytest.mark.parametrize(
    "bad",
    [
        {"sparsity": 1.0},
        {"sparsity": ()},
        {"sparsity": "0.9"},
        {"rampup_steps": 0},
        {"min_size": -1},
    ],
)
def test_a_bad_argument_is_named(bad):
    with pytest.raises(ValueError, match=f"`{next(iter(bad))}` must be"):
        fo.DGCMomentum(**bad)


def test_a_variable_listed_twice_is_refused():
    weight = tf.Variable([1.0], name="twice")
    with pytest.raises(ValueError, match="'twice:0' is listed twice"):
        fo.DGCMomentum(min_size=0).apply([[1.0], [1.0]], [weight, weight])


def test_a_large_min_size_gives_momentum_with_the_rate_outside():
    weight, optimizer = tf.Variable([0.0, 0.0]), fo.DGCMomentum(1.0, 0.5, min_size=3)
    optimizer.apply([tf.ones(2)], [weight])
    optimizer.learning_rate = 0.5
    optimizer.apply([tf.ones(2)], [weight])
    assert weight.numpy().tolist() == [-1.75, -1.75]
