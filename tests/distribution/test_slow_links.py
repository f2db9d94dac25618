"""`Quantized` and `LocalUpdates` alone, and under `MirroredStrategy`."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.distribution.exchange_scenario import cases, check_exchange
from tests.distribution.slow_link_scenarios import (
    KINDS,
    ON_SLOW_LINKS,
    Anchored,
    Saving,
    check_spike,
    everything,
    wide_model,
)
from tests.distribution.worlds import Alone, Mirrored
from tests.helpers import (
    assert_close,
    assert_same_bits,
    copies,
    fit,
    on_replicas,
    regression_data,
    snapshot,
    stepper,
)
from tests.scenario import RULES
from tf_fusedopt._graph.index import Index
from tf_fusedopt._keras.checkpoint.collective import restore_checkpoint

EVERY_RULE = cases(RULES, implementation=["auto"], mode=["eager"])
_PLAIN = {"mode": ["xla"], "clip": ["noclip"], "groups": ["ungrouped"], "state": ["wide"]}
UNDER_XLA = cases(["adam"], **_PLAIN, implementation=["auto"])
UNDER_XLA |= cases(["adam"], **_PLAIN, implementation=["portable"], exchange=["bits4"])


@pytest.mark.sweep(5)
@pytest.mark.parametrize("scenario", ON_SLOW_LINKS)
def test_mirrored(scenario, mirrored, tmp_path):
    scenario(Mirrored(mirrored, tmp_path))


@pytest.mark.sweep(5)
@pytest.mark.parametrize("name", EVERY_RULE)
def test_every_rule_meets_every_feature(name, mirrored, monkeypatch):
    monkeypatch.setattr("tf_fusedopt._state.layout.MIN_ELEMENTS_FOR_INT8", 30)
    check_exchange(Mirrored(mirrored, None), EVERY_RULE[name])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", UNDER_XLA)
def test_a_world_of_one_under_xla(name):
    check_exchange(Alone(), UNDER_XLA[name])


@pytest.mark.long
@pytest.mark.parametrize("name", UNDER_XLA)
def test_replicas_under_xla(name, mirrored, caplog):
    check_exchange(Mirrored(mirrored, None), UNDER_XLA[name])
    assert "Switching XLA off" not in caplog.text


@pytest.mark.parametrize("rule", [fo.FusedAdam, Anchored])
@pytest.mark.parametrize(
    ("name", "stages"),
    [("quantized", ["Quantize", "Dequantize"]), ("local", ["Select", "Scatter"])],
)
def test_the_exchange_runs_its_kernels_also_for_a_rule_without_one(rule, name, stages):
    weight, optimizer = tf.Variable(tf.zeros([40, 40])), rule(exchange=KINDS[name])
    step = tf.function(lambda: optimizer.apply([tf.ones([40, 40])], [weight]))
    assert {f"FusedOpt{each}" for each in stages} <= Index(
        step.get_concrete_function().graph
    ).types()


@pytest.mark.sweep(2)
@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_a_traced_step_keeps_what_is_not_finite_out_of_the_residual(bad, implementation):
    """Grappler rewrites comparisons, and a NaN may pass the new one."""
    good = np.float32(np.random.default_rng(0).normal(size=(40, 40)))
    spoiled = good.copy()
    spoiled[3, 5] = bad
    results = []
    for gradients in ([good, good], [good, spoiled, good]):
        weight = tf.Variable(tf.zeros([40, 40]))
        optimizer = fo.FusedSGD(1.0, exchange=fo.Quantized(), implementation=implementation)
        step = stepper(optimizer, [weight], "graph")
        for gradient in gradients:
            step(gradient)
        assert int(optimizer.skipped_steps) == len(gradients) - 2
        results.append(weight)
    assert_same_bits(results[:1], results[1:])


def test_quantized_gradients_train_after_the_first_loss_scales_overflow():
    keras.config.set_dtype_policy("mixed_float16")
    (x, y), updates = regression_data(), []
    for exchange in (None, fo.Quantized()):
        model = wide_model()
        model.compile(fo.FusedAdam(exchange=exchange), "mse", jit_compile=False)
        model.fit(x, y * 100, 8, epochs=5, verbose=0, shuffle=False)
        updates.append(int(model.optimizer.iterations))
    assert 0 < updates[0] == updates[1] < 20


@pytest.mark.sweep(3)
@pytest.mark.parametrize("clip", ["global_clipnorm", "clipnorm", "clipvalue"])
@pytest.mark.parametrize(("bits", "implementation"), [(8, "portable"), (8, "auto"), (2, "auto")])
def test_a_clipped_spike_costs_one_update(clip, bits, implementation):
    check_spike(Alone(), clip, bits, implementation)


def _error_of_the_lightest(exchange, scales):
    """Adam fits a linear map. It hardly sees each weight's factor on its gradient."""
    random = np.random.default_rng(0)
    true = np.float32(random.normal(size=(32, 32)) / 6)
    inputs, noise = np.float32(random.normal(size=(2, 600, 32, 32)))
    weight, optimizer = tf.Variable(tf.zeros([32, 32])), fo.FusedAdam(3e-3, exchange=exchange)
    optimizer.build([weight])

    @tf.function
    def train(inputs, noise):
        for number in tf.range(len(inputs)):
            x = inputs[number]
            errors = x @ (weight - true) + 0.3 * noise[number]
            optimizer.apply([tf.matmul(x, errors, transpose_a=True) * scales / 16], [weight])

    train(tf.constant(inputs), tf.constant(noise))
    is_light = np.broadcast_to(scales == 1, true.shape)
    return np.linalg.norm((weight - true)[is_light]) / np.linalg.norm(true[is_light])


_SOME = np.float32(np.where(np.arange(32) % 4, 1, 1e3))
_ONE = np.float32(np.where(np.arange(32), 1, 1e6))


@pytest.mark.sweep(4)
@pytest.mark.parametrize(
    ("scales", "bits"),
    [(_SOME, 4), (_SOME[:, None], 4), (_SOME[:, None] * _SOME, 2), (_ONE, 4), (_ONE[:, None], 8)],
    ids=["columns", "rows", "both", "one_column", "one_row"],
)
def test_weights_train_beside_rows_and_columns_with_far_larger_gradients(scales, bits):
    dense, quantized = (_error_of_the_lightest(e, scales) for e in (None, fo.Quantized(bits)))
    assert dense < 0.1 and quantized < 2 * dense


@pytest.mark.parametrize("is_tied", [True, False])
def test_a_lazy_table_is_rounded_if_its_gradient_is_dense(is_tied, mirrored):
    with mirrored.scope():
        table = keras.Variable(tf.ones([512, 128]), name="embeddings")
        optimizer = fo.FusedAdam(lazy=True, exchange=fo.Quantized())

    def step():
        with tf.GradientTape() as tape:
            vectors = tf.gather(table.value, [1, 2])
            loss = tf.reduce_sum(vectors @ tf.transpose(table) if is_tied else vectors)
        optimizer.apply(tape.gradient(loss, [table]), [table])

    tf.function(lambda: mirrored.run(step))()
    assert ("in 4 bits" in optimizer.summary(None)) == is_tied
    assert int(optimizer.bytes_sent) < 512 * 128 * (4 / 7.5 if is_tied else 0.02)
    assert np.count_nonzero(np.any(table.numpy() != 1, axis=1)) == (512 if is_tied else 2)


def test_entries_of_a_variable_with_several_segments(implementation):
    weight, gradient = tf.Variable(tf.zeros([4, 2**16 - 1])), np.zeros((4, 2**16 - 1), np.float32)
    gradient.flat[[0, 2**16 - 1, 2**16, 3 * 2**16, gradient.size - 1]] = 1, 2, 3, 4, 5
    exchange = fo.LocalUpdates(1, 1 - 5 / gradient.size, outer_momentum=0)
    fo.FusedSGD(1.0, exchange=exchange, implementation=implementation).apply([gradient], [weight])
    np.testing.assert_array_equal(weight, -gradient)


@pytest.mark.parametrize(
    "rule",
    [
        Anchored,
        lambda **o: fo.FusedScheduleFreeAdamW(beta_1=0.0, **o),
        lambda **o: fo.FusedFtrl(l1_regularization_strength=0.01, beta=0.5, **o),
    ],
    ids=["own", "schedule_free", "ftrl"],
)
def test_a_rule_whose_slots_hold_the_weight_goes_on_from_the_common_one(rule, mirrored):
    with mirrored.scope():
        weight = tf.Variable(tf.ones([40, 40]))
        optimizer = rule(learning_rate=0.5, exchange=fo.LocalUpdates(2, 0.5, outer_momentum=0))
    gradients = np.float32(np.random.default_rng(0).normal(size=(2, 40, 40)))
    for own in (gradients, gradients):
        mirrored.run(lambda g: optimizer.apply([g], [weight]), (on_replicas(mirrored, own),))
    common = weight.numpy()
    mirrored.run(lambda: optimizer.apply([tf.zeros([40, 40])], [weight]))
    assert_close(copies(weight), [common, common])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", KINDS)
def test_a_saved_model_keeps_its_exchange_and_each_replicas_state(name, mirrored, tmp_path):
    with mirrored.scope():
        model = wide_model()
        fit(model, fo.FusedAdagrad(0.01, exchange=KINDS[name]), epochs=1)
        model.save(tmp_path / "model.keras")
        loaded = keras.saving.load_model(tmp_path / "model.keras")
        copied = wide_model()
        copied.compile(fo.FusedAdagrad(0.01, exchange=KINDS[name]))
        copied.optimizer.build(copied.weights)
    copied.set_weights(model.get_weights())
    copied.optimizer.set_weights(snapshot(model.optimizer.variables))
    assert loaded.optimizer.exchange == KINDS[name]
    assert_same_bits(everything(loaded), everything(model))
    assert_same_bits(everything(copied), everything(model))
    sent = {"quantized": "in 4 bits", "local": "top 10% of its change, every 3 updates"}
    assert loaded.optimizer.summary(None).count(sent[name]) == 2

    plain = wide_model()
    fit(plain, fo.FusedAdagrad(), epochs=1)
    with pytest.warns(UserWarning, match="saved with another `exchange`"):
        plain.load_weights(tmp_path / "model.keras")


def test_fewer_replicas_resume_inside_a_round_from_the_mean(mirrored, tmp_path):
    with mirrored.scope():
        model = wide_model()
        model.compile(fo.FusedAdam(exchange=KINDS["local"]), "mse")
    model.fit(*regression_data(), 32, verbose=0, callbacks=[Saving(tmp_path), seen := Weights()])
    alone = wide_model()
    alone.compile(fo.FusedAdam(exchange=KINDS["local"]), "mse")
    restore_checkpoint(alone, tmp_path / "1")
    assert not np.array_equal(*seen.copies[0])
    assert_close(alone.weights, [np.mean(each, axis=0) for each in seen.copies])


class Weights(keras.callbacks.Callback):
    def on_train_batch_end(self, batch, logs=None):
        self.copies = list(map(copies, self.model.weights))


def test_an_overwritten_variable_takes_the_largest_value_at_an_exchange(mirrored):
    with mirrored.scope():
        scale, optimizer = keras.Variable([0.0, 0.0]), fo.FusedSGD(exchange=fo.LocalUpdates())
    scale.overwrite_with_gradient = True

    @tf.function
    def step(gradient):
        mirrored.run(
            lambda g: (optimizer.apply([g], [scale]), optimizer.synchronize()), (gradient,)
        )

    step(on_replicas(mirrored, [tf.constant([1.0, 4.0]), tf.constant([3.0, 2.0])]))
    assert_close(copies(scale), [[3, 4], [3, 4]])


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: fo.Quantized(3), "`bits` must be 8, 4 or 2"),
        (lambda: fo.Quantized(4.0), "`bits` must be 8, 4 or 2"),
        (lambda: fo.LocalUpdates(0), "`every` must be"),
        (lambda: fo.LocalUpdates(sparsity=97), "`sparsity` must be"),
        (lambda: fo.LocalUpdates(outer_learning_rate=0), "`outer_learning_rate` must be"),
        (lambda: fo.LocalUpdates(outer_momentum=1), "`outer_momentum` must be"),
        (lambda: fo.FusedAdam(exchange="quantized"), "`exchange` must be None"),
        (lambda: fo.FusedAdam(exchange=fo.Quantized), "`exchange` must be None"),
        (lambda: fo.DGCMomentum(exchange=fo.Quantized()), "an exchange of its own"),
        (lambda: fo.DistributedFusedLAMB(exchange=fo.Quantized()), "`Quantized`.* sharded state"),
        (lambda: fo.FusedAdam(use_ema=True, exchange=fo.LocalUpdates()), "with `use_ema`"),
    ],
)
def test_what_cannot_work_is_refused_by_name(make, message):
    with pytest.raises(ValueError, match=message):
        make()


def test_the_exchange_cannot_change_once_it_has_state():
    weight, optimizer = tf.Variable([1.0]), fo.FusedSGD(exchange=fo.Quantized())
    tf.function(lambda: optimizer.apply([tf.ones(1)], [weight]))()
    for other in (None, fo.Quantized(8), fo.LocalUpdates()):
        with pytest.raises(ValueError, match="`exchange` cannot change"):
            optimizer.exchange = other


@pytest.mark.parametrize("name", KINDS)
def test_more_variables_bring_few_more_ops_and_no_more_state_to_capture(name):
    """Those decide how long a model with thousands of variables waits for its first step."""

    def size_of_step(count):
        weights = [tf.Variable(tf.zeros([32] * (1 + i % 2))) for i in range(count)]
        optimizer = fo.FusedAdam(exchange=KINDS[name])
        step = tf.function(lambda gradients: optimizer.apply(gradients, weights), autograph=False)
        traced = step.get_concrete_function([tf.ones(each.shape) for each in weights])
        graph = traced.graph.as_graph_def()
        ops = len(graph.node) + sum(len(each.node_def) for each in graph.library.function)
        return np.array([ops, len(traced.captured_inputs)])

    ops, captured = (size_of_step(30) - size_of_step(10)) / 20
    assert ops <= 4 and captured == 1


def test_a_checkpoint_that_lacks_a_residual_resumes_with_an_empty_one(tmp_path):
    """Release 0.3 kept none for a lazy table."""

    def trained(exchange, epochs):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((1,)), keras.layers.Embedding(64, 16)])
        model.compile(fo.FusedAdam(lazy=True, exchange=exchange), "mse")
        backup, rows = fo.MultiWorkerBackup(tmp_path), np.arange(4)[:, None]
        model.fit(rows, np.ones((4, 1, 16)), epochs=epochs, verbose=0, callbacks=[backup])
        return model

    trained(None, 2)
    assert int(trained(fo.Quantized(), 3).optimizer.iterations) == 3
