"""State trees and `set_weights` carry what the files carry."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    regression_data,
    rows,
    small_model,
    snapshot,
)
from tf_fusedopt._core.any_optimizer import keras_state_of
from tf_fusedopt._core.optimizer import checks_of

TWINS = {
    cls: stock
    for cls in OPTIMIZERS
    if (stock := getattr(keras.optimizers, cls.__name__[5:].replace("LAMB", "Lamb"), None))
}


def built(cls, **options):
    keras.backend.clear_session(free_memory=False)  # The same paths each time.
    model = small_model()
    model.compile(cls(name="optimizer", **options), "mse")
    model.optimizer.build(model.weights)
    return model


def step(model):
    model.optimizer.apply([tf.cos(each) for each in model.weights], model.weights)
    return model


# Keras's Adafactor gives several slots one path, and so has no tree.
@pytest.mark.sweep(9)
@pytest.mark.parametrize("cls", [cls for cls in TWINS if cls is not fo.FusedAdafactor])
def test_a_stock_tree_loads_into_the_twin(cls):
    options = {"use_ema": True} | ({"momentum": 0.9} if "momentum" in checks_of(cls) else {})
    stock, ours = step(built(TWINS[cls], **options)), built(cls, **options)
    ours.set_state_tree(stock.get_state_tree())
    assert_same_bits(keras_state_of(ours.optimizer), stock.optimizer.variables)


def test_a_tree_of_format_version_1_loads():
    """Its slots lie beside the optimizer's key."""
    source, target = step(built(fo.FusedAdam)), built(fo.FusedAdam)
    tree = source.get_state_tree()
    slots = tree["optimizer_variables"]["optimizer"]
    head = {name: slots.pop(name) for name in ("iteration", "learning_rate")}
    assert "sequential_hidden_kernel_momentum" in slots
    target.set_state_tree(tree | {"optimizer_variables": {"optimizer": head, **slots}})
    assert_same_bits(target.optimizer.variables, source.optimizer.variables)


def by_tree(source, target):
    target.set_state_tree(source.get_state_tree())


def by_list(source, target):
    target.set_weights(source.get_weights())
    target.optimizer.set_weights(snapshot(source.optimizer.variables))


def table_model(optimizer, dtype="float32", initializer="zeros"):
    keras.backend.clear_session(free_memory=False)
    table = keras.layers.Embedding(3, 1, initializer, dtype=dtype)
    model = keras.Sequential([keras.Input((1,), dtype="int32"), table])
    model.compile(optimizer())
    model.optimizer.build(model.weights)
    return model


@pytest.mark.parametrize("copy", [by_tree, by_list])
@pytest.mark.parametrize("wrap", [lambda inner: inner, lambda o: fo.LossScaleOptimizer(o, 1.0)])
def test_a_lazy_window_keeps_its_rows(copy, wrap):
    def optimizer():
        return wrap(fo.FusedSGD(1.0, lazy=True, gradient_accumulation_steps=2))

    source, target = table_model(optimizer), table_model(optimizer)
    source.optimizer.apply([rows([0, 2], [[1.0], [1.0]])], source.weights)
    copy(source, target)
    target.optimizer.apply([rows([1, 2], [[1.0], [1.0]])], target.weights)
    assert_close(target.weights, [[[-0.5], [-0.5], [-1]]])


@pytest.mark.parametrize("copy", [by_tree, by_list])
def test_a_lazy_window_keeps_a_row_whose_gradient_is_zero(copy):
    def optimizer():
        return fo.FusedSGD(1.0, weight_decay=0.5, lazy=True, gradient_accumulation_steps=2)

    source, target = (table_model(optimizer, initializer="ones") for _ in range(2))
    source.optimizer.apply([rows([0], [[0.0]])], source.weights)
    copy(source, target)
    target.optimizer.apply([rows([1], [[0.0]])], target.weights)
    assert_close(target.weights, [[[0.5], [0.5], [1]]])


@pytest.mark.parametrize("copy", [by_tree, by_list])
def test_masters_keep_what_bfloat16_cannot_hold(copy):
    source, target = (table_model(lambda: fo.FusedSGD(1.0), "bfloat16", "ones") for _ in range(2))
    gradient = tf.fill([3, 1], 2.0**-9)
    source.optimizer.apply([gradient], source.weights)
    assert np.all(source.get_weights()[0] == 1)
    copy(source, target)
    target.optimizer.apply([gradient], target.weights)
    assert np.all(target.get_weights()[0] == 1 - 2.0**-8)


def test_a_list_of_other_shapes_changes_nothing():
    model = step(built(fo.FusedAdam))
    before = snapshot(model.optimizer.variables)
    with pytest.raises(ValueError, match=r"has shape .* 'velocity' of variable '.*head/bias'"):
        model.optimizer.set_weights([*map(np.zeros_like, before[:-1]), np.zeros(5)])
    assert_same_bits(model.optimizer.variables, before)


def _trained_model():
    model = small_model()
    model.compile(fo.FusedAdam(name="adam"), "mse", run_eagerly=True)
    model.fit(*regression_data(8), verbose=0)
    return model


def test_a_tree_is_refused_by_a_model_without_weights():
    model = keras.Sequential([keras.layers.Dense(2)])
    model.compile(fo.FusedAdam(name="adam"), "mse")
    with pytest.raises(ValueError, match="needs a built model"):
        model.set_state_tree(_trained_model().get_state_tree())
    assert not model.optimizer.built


def test_a_tree_that_is_refused_leaves_restored_state(tmp_path):
    saved, model = _trained_model(), small_model()
    model.compile(fo.FusedAdam(name="adam"), "mse")
    path = tf.train.Checkpoint(model=saved).write(str(tmp_path / "saved"))
    tf.train.Checkpoint(model=model).read(path).expect_partial()
    tree = saved.get_state_tree("numpy_array")
    tree["optimizer_variables"] = tf.nest.map_structure(
        lambda _: np.ones(9), tree["optimizer_variables"]
    )
    with pytest.raises(ValueError, match="has shape"):
        model.set_state_tree(tree)
    assert_same_bits(model.optimizer.variables, saved.optimizer.variables)
