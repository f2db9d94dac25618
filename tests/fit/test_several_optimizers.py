"""An optimizer in a `MultiOptimizer` or in an attribute is treated as `model.optimizer` is."""

import contextlib

import h5py
import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_same_bits, fit, regression_data, small_model, snapshot

DATA = regression_data()
QUIETLY = {"batch_size": 8, "shuffle": False, "verbose": 0}


class WithAttribute(keras.Model):
    def __init__(self):
        super().__init__()
        self.body, self.built = small_model(), True
        self.compile(loss="mse")
        self.trainer = fo.FusedAdam(0.08)

    def call(self, x):
        return self.body(x)

    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(*data, self(data[0]))
        self.trainer.apply(tape.gradient(loss, self.weights), self.weights)
        return {"loss": loss}


def with_parts(by_function=False):
    model, parts = small_model(), [fo.FusedAdam(0.08), fo.FusedAdam(0.08)]
    mapped = keras.optimizers.OptimizerMap(parts[0], {".*bias": parts[1]})
    given = (lambda variable: mapped(variable)) if by_function else mapped
    model.compile(keras.optimizers.MultiOptimizer(given), "mse")
    return model, parts


def held(kind):
    if kind == "multi":
        return with_parts()
    if kind == "attribute":
        return (model := WithAttribute()), [model.trainer]
    model = small_model()
    model.compile(fo.FusedAdam(0.08), "mse")
    return model, [model.optimizer]


def damage(path):
    with h5py.File(path, "r+") as file:
        found = []
        file.visititems(lambda name, each: found.append((name, each)))
        slots = [e for n, e in found if "layers" not in n and getattr(e, "shape", ()) == (6, 7)]
        slots[-1][0, 0] = 7


class Stop(keras.callbacks.Callback):
    def on_epoch_begin(self, epoch, logs=None):
        if epoch == 2:
            raise KeyboardInterrupt


@pytest.mark.parametrize("kind", ["multi", "attribute"])
def test_damaged_state_is_refused_before_any_change(kind, tmp_path):
    (saved, _), (model, _), path = held(kind), held(kind), tmp_path / "a.weights.h5"
    saved.fit(*DATA, **QUIETLY)
    saved.save_weights(path)
    damage(path)
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match=r"damaged.*Nothing was loaded"):
        model.load_weights(path)
    assert_same_bits(model.weights, before)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("kind", ["compiled", "attribute"])
def test_a_backup_falls_back_to_its_second_copy(kind, tmp_path):
    (whole, _), (stopped, _), (resumed, _) = held(kind), held(kind), held(kind)
    whole.fit(*DATA, epochs=3, **QUIETLY)

    def backup():
        return keras.callbacks.BackupAndRestore(str(tmp_path), double_checkpoint=True)

    with pytest.raises(KeyboardInterrupt):
        stopped.fit(*DATA, epochs=3, callbacks=[backup(), Stop()], **QUIETLY)
    damage(tmp_path / "latest.weights.h5")
    assert resumed.fit(*DATA, epochs=3, callbacks=[backup()], **QUIETLY).epoch == [1, 2]
    assert_same_bits(resumed.weights, whole.weights)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("replicas", [1, 2])
def test_an_attribute_resumes_at_a_later_epoch(replicas, mirrored, tmp_path):
    saved = WithAttribute()
    saved.fit(*DATA, **QUIETLY)
    saved.save_weights(tmp_path / "a.weights.h5")
    with mirrored.scope() if replicas == 2 else contextlib.nullcontext():
        model = WithAttribute()
    model.load_weights(tmp_path / "a.weights.h5")
    model.fit(*DATA, initial_epoch=1, epochs=2, **QUIETLY)
    assert int(model.trainer.iterations.numpy()) == 8


def test_another_models_fit_does_not_decide(tmp_path):
    (saved, _), (inner, _) = held("compiled"), held("compiled")
    saved.train_on_batch(*DATA)
    saved.save_weights(tmp_path / "a.weights.h5")

    def probe(epoch, logs):
        inner.load_weights(tmp_path / "a.weights.h5")
        inner.train_on_batch(*DATA)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_end=probe)]
    with pytest.warns(UserWarning, match="starts afresh"):
        fit(small_model(), fo.FusedSGD(), initial_epoch=1, callbacks=callbacks)
    assert int(inner.optimizer.iterations) == 1


def test_the_parts_resume_with_their_loss_scale(tmp_path):
    keras.config.set_dtype_policy("mixed_float16")
    (saved, _), (model, _), (x, y) = with_parts(), with_parts(), DATA
    saved.fit(x, y * 300, epochs=3, **QUIETLY)
    assert float(saved.optimizer.dynamic_scale) < 2**12
    saved.save_weights(tmp_path / "a.weights.h5")
    model.load_weights(tmp_path / "a.weights.h5")
    for each in (saved, model):
        each.fit(x, y * 300, initial_epoch=3, epochs=4, **QUIETLY)
    assert_same_bits(model.weights, saved.weights)
    assert_same_bits(model.optimizer.variables, saved.optimizer.variables)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("by_function", [False, True])
def test_the_scale_falls_when_one_replica_overflows(by_function, mirrored):
    keras.config.set_dtype_policy("mixed_float16")
    with mirrored.scope():
        model, parts = with_parts(by_function)
    x = DATA[0][:2]
    y = np.float32(model(x)) + np.array([[0], [20]])  # Only the second sample's gradient is large.
    model.fit(np.tile(x, (10, 1)), np.tile(y, (10, 1)), 2, shuffle=False, verbose=0)
    halvings = 15 - np.log2(model.optimizer.dynamic_scale.numpy())
    assert 0 < halvings < 10
    for part in parts:
        assert (int(part.skipped_steps), part.iterations.numpy()) == (halvings, 10 - halvings)


@pytest.mark.parametrize("kind", ["multi", "attribute"])
def test_keras_rate_callbacks_reach_each(kind):
    keras.config.set_dtype_policy("mixed_float16")
    model, optimizers = held(kind)
    callbacks = [
        keras.callbacks.ReduceLROnPlateau("loss", 0.5, 0, min_delta=1e9),
        keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.75),
    ]
    model.fit(*DATA, epochs=2, callbacks=callbacks, **QUIETLY)
    for each in optimizers:
        assert float(each.learning_rate) == pytest.approx(0.08 * 0.5 * 0.75**2)


def test_a_scheduled_rate_names_a_way_that_works():
    model, schedule = small_model(), keras.optimizers.schedules.CosineDecay(0.1, 100)
    plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, 0, min_delta=1e9)
    with pytest.raises(ValueError, match=r"CosineDecay.*add_group.*learning_rate_scale"):
        fit(model, fo.FusedSGD(schedule), callbacks=[plateau])

    optimizer, seen = fo.FusedSGD(schedule), []
    group = optimizer.add_group(model.trainable_weights)

    def stop_learning(epoch, logs):
        group.learning_rate_scale = 0.0
        seen.append(snapshot(model.weights))

    fit(model, optimizer, callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=stop_learning)])
    assert_same_bits(*seen)


def test_a_hyperparameter_that_cannot_hold_is_refused_before_any_change(tmp_path):
    (saved, _), (model, _), path = held("compiled"), held("compiled"), tmp_path / "a.weights.h5"
    saved.fit(*DATA, **QUIETLY)
    saved.optimizer._engine.config.values["beta_1"] = 7.0  # Past the check of an assignment.
    saved.optimizer._engine.begin_run().note("beta_1")
    saved.save_weights(path)
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match=r"damaged.*`beta_1` must be"):
        model.load_weights(path)
    assert_same_bits(model.weights, before)
