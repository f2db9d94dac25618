"""`fit` says so when it skips updates, or makes none."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_same_bits, compile_options, regression_data, small_model, snapshot

SKIPPED = "has skipped an update, as the gradient of '.*{}' was not finite"


class TwoInputs(keras.Model):
    """Each input reaches the gradient of one weight alone, and a NaN leaves the loss finite."""

    def __init__(self, **options):
        super().__init__(autocast=False, **options)
        self.first, self.second = (
            self.add_weight((32, 32), "ones", autocast=False, name=name)
            for name in ("first", "second")
        )
        self.built = True

    def call(self, x):
        first, second = tf.reduce_mean(self.first), tf.reduce_mean(self.second)
        y = x[:, :1] * first + x[:, 1:] * second
        return tf.where(tf.math.is_finite(y), y, 0.0)


def trained(optimizer, steps, bad, value=np.nan, mode="graph", **options):
    """`bad` are the steps whose last sample has `value` in its second input."""
    model, x = TwoInputs(**options), np.ones((steps, 2, 2), "float32")
    x[bad, 1, 1] = value
    model.compile(optimizer, lambda _, y: y[:, 0], **compile_options(mode))
    x = x.reshape(-1, 2)
    model.fit(x, x, 2, shuffle=False, verbose=0)
    return model


def multi():
    parts = keras.optimizers.OptimizerMap(fo.FusedSGD(), {".*second": fo.FusedSGD()})
    return keras.optimizers.MultiOptimizer(parts)


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("implementation", "mode", "value"),
    [("native", "graph", np.nan), ("native", "xla", np.inf), ("portable", "graph", np.inf)],
)
def test_the_first_skip_under_a_global_clip_names_its_variable(implementation, mode, value):
    optimizer = fo.FusedAdam(global_clipnorm=1.0, implementation=implementation)
    with pytest.warns(UserWarning, match=SKIPPED.format("second")) as said:
        model = trained(optimizer, 60, [3, 40], value, mode)
    assert len([each for each in said if "skipped" in str(each.message)]) == 1
    assert (int(optimizer.iterations), int(optimizer.skipped_steps)) == (58, 2)
    assert np.isfinite(model.second.numpy()).all()


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "new",
    [
        pytest.param(fo.FusedSGD, id="dense"),
        pytest.param(lambda: fo.FusedSGD(gradient_accumulation_steps=2), id="window"),
        pytest.param(lambda: fo.FusedSGD(shard_state=True), id="sharded"),
        pytest.param(lambda: fo.FusedSGD(exchange=fo.Quantized()), id="quantized"),
        pytest.param(lambda: fo.FusedSGD(exchange=fo.LocalUpdates(3)), id="local"),
        pytest.param(
            lambda: fo.FusedSGD(exchange=fo.LocalUpdates(3), skip_nonfinite=True), id="together"
        ),
        pytest.param(lambda: fo.DGCMomentum(min_size=4), id="dgc"),
    ],
)
def test_a_skip_on_the_second_replica_names_its_variable(new, mirrored):
    with mirrored.scope(), pytest.warns(UserWarning, match=SKIPPED.format("second")):
        trained(new(), 6, [3])


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    ("new", "policy"),
    [
        pytest.param(lambda: fo.FusedSGD(skip_nonfinite=True), "float32", id="plain"),
        pytest.param(fo.FusedSGD, "mixed_float16", id="scaled"),
        pytest.param(multi, "mixed_float16", id="multi"),
        pytest.param(lambda: fo.FusedSGD(exchange=fo.LocalUpdates(5)), "float32", id="local"),
    ],
)
def test_a_hundred_skips_in_a_row_raise(new, policy):
    with (
        pytest.warns(UserWarning, match="has skipped an update"),
        pytest.raises(FloatingPointError, match=r"skipped 1[012]\d updates in a row"),
    ):
        trained(new(), 170, slice(10, None), dtype=policy)


def test_as_many_skips_that_are_not_in_a_row_do_not():
    optimizer, bad = fo.FusedSGD(skip_nonfinite=True), np.arange(260) % 80 > 0
    with pytest.warns(UserWarning, match=SKIPPED.format("second")):
        trained(optimizer, 260, bad)
    assert int(optimizer.skipped_steps) == 256


def test_the_overflows_of_a_loss_scale_pass_without_a_word():
    with warnings.catch_warnings(action="error", category=UserWarning):
        model = trained(fo.FusedSGD(), 30, slice(15), np.inf, dtype="mixed_float16")
    assert (int(model.optimizer.skipped_steps), float(model.optimizer.dynamic_scale)) == (15, 1)


def test_a_fit_that_is_shorter_than_one_accumulation():
    model, (x, y) = small_model(), regression_data()
    model.compile(fo.FusedSGD(gradient_accumulation_steps=6), "mse")
    before = snapshot(model.weights)
    with pytest.warns(UserWarning, match="made no update.*accumulated the 6 steps"):
        model.fit(x, y, 8, verbose=0)
    assert_same_bits(model.weights, before)
    with warnings.catch_warnings(action="error", category=UserWarning):
        model.fit(x, y, 8, verbose=0)
    assert int(model.optimizer.iterations) == 1


@pytest.fixture
def checked_numerics():
    tf.debugging.enable_check_numerics()
    yield
    tf.debugging.disable_check_numerics()


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("options", "replicas"),
    [
        ({"global_clipnorm": 1.0, "gradient_accumulation_steps": 2}, 1),
        ({"implementation": "portable", "clipnorm": np.inf, "skip_nonfinite": True}, 1),
        ({"exchange": fo.Quantized(), "gradient_accumulation_steps": 2}, 2),
        ({"exchange": fo.LocalUpdates(3), "skip_nonfinite": True}, 2),
    ],
)
@pytest.mark.usefixtures("checked_numerics")
def test_check_numerics_lets_a_healthy_run_train(options, replicas, mirrored, tmp_path):
    with (mirrored if replicas == 2 else tf.distribute.get_strategy()).scope():
        optimizer = fo.FusedAdam(**options)
        group = optimizer.add_group(var_names="first", weight_decay_scale=0.5)
        model = trained(optimizer, 4, [])
    optimizer.weight_decay, group.learning_rate_scale = None, 0.5
    model.save_weights(tmp_path / "a.weights.h5")
    model.load_weights(tmp_path / "a.weights.h5")
    checkpoint = tf.train.Checkpoint(model=model)
    checkpoint.read(checkpoint.write(str(tmp_path / "a")))
    x = np.ones((2, 2), "float32")
    model.fit(x, x, verbose=0, callbacks=[fo.MultiWorkerBackup(tmp_path / "backup")])
    assert int(tf.convert_to_tensor(optimizer.iterations)) >= 2


def test_check_numerics_still_finds_the_models_op(checked_numerics):
    with pytest.raises(tf.errors.InvalidArgumentError, match="Detected Infinity or NaN"):
        trained(fo.FusedAdam(global_clipnorm=1.0), 4, [1])
