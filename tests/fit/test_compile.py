"""What plain `compile` gives a fused optimizer under `mixed_float16`."""

import inspect

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_same_bits, regression_data, small_model, snapshot
from tf_fusedopt._keras.patches import _keras_compile

OURS, KERAS = fo.LossScaleOptimizer, keras.optimizers.LossScaleOptimizer


@pytest.fixture(autouse=True)
def _mixed(_fresh_keras):
    keras.config.set_dtype_policy("mixed_float16")


def compiled(optimizer, *arguments, **options):
    model = small_model()
    model.compile(optimizer, *arguments, **options)
    return model


def test_who_gets_which_scale():
    assert type(compiled(fo.FusedAdam()).optimizer) is OURS
    assert type(compiled("FusedAdam").optimizer) is OURS
    assert type(compiled("adam").optimizer) is KERAS
    assert type(compiled(KERAS(fo.FusedAdam())).optimizer) is KERAS
    assert type(compiled(fo.FusedAdam(skip_nonfinite=False)).optimizer) is KERAS
    assert type(compiled(fo.FusedAdam(), auto_scale_loss=False).optimizer) is fo.FusedAdam
    by_position = "mse", None, None, None, False, 1, False, False
    assert type(compiled(fo.FusedAdam(), *by_position).optimizer) is fo.FusedAdam
    assert compiled(None).optimizer is None
    assert inspect.signature(keras.Model.compile) == inspect.signature(_keras_compile)
    keras.config.set_dtype_policy("mixed_bfloat16")
    assert type(compiled(fo.FusedAdam()).optimizer) is fo.FusedAdam


def test_a_saved_model_keeps_its_scale_under_another_global_policy(tmp_path):
    compiled(fo.FusedAdam(), "mse").save(tmp_path / "model.keras")
    keras.config.set_dtype_policy("float32")
    assert type(keras.saving.load_model(tmp_path / "model.keras").optimizer) is OURS


def test_an_overflow_on_one_replica_skips_on_all(mirrored):
    with mirrored.scope():
        model, inner = small_model(), fo.FusedSGD()
    model.compile(inner, "mse")
    before, (x, y) = snapshot(model.weights), regression_data(2)
    model.fit(x * [[0], [1]], y * [[0], [1e4]], 2, shuffle=False, verbose=0)
    assert_same_bits(model.weights, before)
    assert [float(each) for each in model.optimizer.dynamic_scale.value.values] == [2**14] * 2


def test_a_step_that_never_scales_its_loss_is_refused():
    model = compiled(fo.FusedSGD())
    before, weights = snapshot(model.weights), model.trainable_weights
    with pytest.raises(ValueError, match=r"scale_loss.*auto_scale_loss=False"):
        model.optimizer.apply(list(map(tf.ones_like, weights)), weights)
    assert_same_bits(model.weights, before)


def test_a_loaded_model_refuses_such_a_step_too(tmp_path):
    compiled(fo.FusedSGD(), "mse").save(tmp_path / "model.keras")
    model = keras.saving.load_model(tmp_path / "model.keras")
    with pytest.raises(ValueError, match="scale_loss"):
        model.optimizer.apply(list(map(tf.ones_like, model.weights)), model.weights)


def test_every_argument_reaches_the_inner_optimizer():
    values = {"learning_rate": 0.5, "amsgrad": True, "lazy": True, "use_ema": True}
    values |= {"weight_decay": 0.2, "clipnorm": 2.0, "clipvalue": None, "global_clipnorm": None}
    values |= {"beta_1": 0.5, "beta_2": 0.6, "epsilon": 0.1, "ema_momentum": 0.3}
    values |= {"ema_overwrite_frequency": 5, "gradient_accumulation_steps": 3, "shard_state": True}
    values |= {"regularizer": None, "decay_regularized": True, "accumulation_reduction": "sum"}
    values |= {"skip_nonfinite": True, "implementation": "portable", "state_dtype": "int8"}
    values |= {"master_weights": "none", "accumulator_dtype": "bfloat16", "loss_scale_factor": None}
    inner = fo.FusedAdamW()
    outer = compiled(inner).optimizer
    for name, value in values.items():
        setattr(outer, name, value)
        assert getattr(outer, name) is getattr(inner, name)
    assert inner.get_config() == values | {"name": inner.name}


@pytest.mark.parametrize(
    ("name", "value"), [("loss_scale_factor", 2.0), ("skip_nonfinite", False), ("use_ema", "no")]
)
def test_an_argument_that_cannot_hold_raises(name, value):
    with pytest.raises(ValueError, match=name):
        setattr(compiled(fo.FusedAdamW()).optimizer, name, value)


def test_our_wrapper_passes_a_stock_optimizers_arguments_on():
    outer = OURS(keras.optimizers.SGD())
    outer.momentum, outer.use_ema = 0.5, True
    outer.build([keras.Variable(1.0)])
    assert (outer.inner_optimizer.momentum, outer.inner_optimizer.use_ema) == (0.5, True)
    assert len(outer.variables) == len(outer.inner_optimizer.variables) + 4


@pytest.mark.filterwarnings("error:Skipping")
def test_what_was_saved_with_keras_wrapper_resumes(tmp_path):
    x, y = regression_data()
    saved = small_model()
    _keras_compile(saved, fo.FusedAdam(gradient_accumulation_steps=2), "mse", run_eagerly=True)
    saved.fit(x, y * 30, 3, shuffle=False, verbose=0)
    assert type(saved.optimizer) is KERAS
    assert float(saved.optimizer.dynamic_scale) < 2**15
    saved.save(tmp_path / "model.keras")
    saved.save_weights(tmp_path / "model.weights.h5")
    checkpoint = tf.train.Checkpoint(model=saved).write(str(tmp_path / "saved"))

    models = []
    for _ in range(3):
        keras.backend.clear_session(free_memory=False)  # A tree goes by names.
        keras.config.set_dtype_policy("mixed_float16")
        models.append(compiled(fo.FusedAdam(gradient_accumulation_steps=2), "mse"))
        models[-1].optimizer.build(models[-1].trainable_weights)
    models[0].load_weights(tmp_path / "model.weights.h5")
    tf.train.Checkpoint(model=models[1]).read(checkpoint)
    tree = saved.get_state_tree("numpy_array")
    models[2].set_state_tree({"optimizer_variables": tree["optimizer_variables"]})
    for model in (*models, keras.saving.load_model(tmp_path / "model.keras")):
        assert type(model.optimizer) is OURS
        assert_same_bits(model.optimizer.variables, saved.optimizer.variables)
    assert np.any(saved.optimizer.variables[-2].numpy())
