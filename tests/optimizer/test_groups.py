"""Groups of variables with their own scales. test_combinations.py pairs them with the rest."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    copies,
    fit,
    operations,
    regression_data,
    small_model,
    snapshot,
    stepper,
)
from tf_fusedopt._core.optimizer import checks_of


def named(*names):
    return [keras.Variable(1.0, name=name) for name in names]


def test_the_later_group_wins_for_each_option_that_it_gives(implementation, mode):
    weights = named("a", "b", "c", "d")
    optimizer = fo.FusedSGD(0.5, weight_decay=0.5, implementation=implementation)
    first = optimizer.add_group(weights[:3], learning_rate_scale=0.5, weight_decay_scale=2.0)
    second = optimizer.add_group(var_names="[bc]", learning_rate_scale=1.0)
    third = optimizer.add_group(weights[2:3], weight_decay_scale=0.0)
    assert optimizer.groups == (first, second, third)
    step = stepper(optimizer, weights, mode)
    step(*[1.0] * 4)
    assert [float(each) for each in weights] == [0.5, 0, 0.5, 0.25]
    first.weight_decay_scale, third.learning_rate_scale = 0, 0.25
    step(*[1.0] * 4)
    assert [float(each) for each in weights] == [0.25, -0.5, 0.375, -0.3125]
    assert (first.weight_decay_scale, second.weight_decay_scale) == (0, 1)
    assert optimizer.summary(None).splitlines()[4].endswith("0, 1, 2: rate x0.25, decay x0")


def test_the_decay_scale_spares_the_layers_regularizer(implementation):
    own, other = named("own", "other")
    own.regularizer = keras.regularizers.L2(0.25)
    options = {"decay_regularized": True, "implementation": implementation}
    optimizer = fo.FusedSGD(0.5, regularizer=keras.regularizers.L1L2(0.25, 0.125), **options)
    optimizer.add_group([own, other], weight_decay_scale=0.5)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = own.regularizer(own) + 0 * other
        optimizer.apply(tape.gradient(loss, [own, other]), [own, other])

    step()
    assert (float(own), float(other)) == (0.625, 0.875)


@pytest.mark.sweep(10)
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_a_scale_of_zero_holds_the_weights_while_the_slots_advance(cls, implementation):
    more = {"momentum": 0.9} if "momentum" in checks_of(cls) else {}
    more |= {"min_size": 0, "sparsity": 0.5} if cls is fo.DGCMomentum else {}
    weight = keras.Variable([[1.0, 2.0], [3.0, 5.0]], name="kernel")
    optimizer = cls(0.01, weight_decay=0.1, implementation=implementation, **more)
    group, step = optimizer.add_group([weight]), stepper(optimizer, [weight], "graph")
    step([[1, -2], [3, 4]])
    group.learning_rate_scale = 0
    weights, slots = snapshot([weight]), snapshot(optimizer.variables[2:])
    step([[4, 3], [2, 7]])
    assert_same_bits([weight], weights)
    after = snapshot(optimizer.variables[2:])
    assert all(np.isfinite(each).all() for each in after[:-1])
    assert not all(map(np.array_equal, after[:-1], slots[:-1]))
    group.learning_rate_scale = 1
    step([[4, 3], [2, 7]])
    assert not np.array_equal(weight, weights[0])


def test_groups_match_one_optimizer_for_each_but_share_the_clip(mirrored):
    expected = small_model("l2")
    for layer, rate in zip(expected.layers, (0.01, 0.1), strict=True):
        layer.optimizer = keras.optimizers.SGD(rate, 0.9, weight_decay=0.2 * rate)
    x, y = regression_data()
    for start in range(0, 32, 8):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((expected(x[start : start + 8]) - y[start : start + 8]) ** 2)
            loss += sum(expected.losses)
        clipped, _ = tf.clip_by_global_norm(tape.gradient(loss, expected.weights), 0.5)
        for i, layer in enumerate(expected.layers):
            layer.optimizer.apply(clipped[2 * i : 2 * i + 2], layer.weights)
    with mirrored.scope():
        model = small_model("l2")
        options = {"weight_decay": 0.02, "global_clipnorm": 0.5, "decay_regularized": True}
        optimizer = fo.LossScaleOptimizer(fo.FusedSGD(0.1, 0.9, **options))
        group = optimizer.add_group(var_names="hidden/", weight_decay_scale=0.1)
        model.compile(optimizer, "mse")
        optimizer.build(model.weights)
    group.learning_rate_scale = 0.1
    model.fit(x, y, 8, verbose=0, shuffle=False)
    assert optimizer.groups == (group,)
    assert_close([copies(each)[1] for each in model.weights], expected.weights)


def test_groups_add_no_op():
    def ops_with(count):
        weights, optimizer = named(*"abcde"), fo.FusedAdamW(global_clipnorm=1.0)
        for weight in weights[:count]:
            optimizer.add_group([weight], learning_rate_scale=0.5)
        optimizer.build(weights)
        return sorted(operations(tf.function(optimizer.apply), [tf.ones([])] * 5))

    assert ops_with(5) == ops_with(0)


@pytest.mark.parametrize("route", ["keras", "weights", "checkpoint", "tree"])
def test_groups_and_their_present_scales_are_saved(route, tmp_path):
    def compiled():
        model, optimizer = small_model(), fo.FusedAdam(0.01, name="adam")
        optimizer.add_group(model.layers[0].weights, weight_decay_scale=0.5)
        model.compile(optimizer, "mse")
        return model

    source = compiled()
    keras.backend.clear_session(free_memory=False)
    target = compiled()
    source.train_on_batch(*regression_data())
    source.optimizer.groups[0].learning_rate_scale = 0.125
    if route == "keras":
        source.save(tmp_path / "model.keras")
        target = keras.saving.load_model(tmp_path / "model.keras")
    elif route == "weights":
        source.save_weights(tmp_path / "model.weights.h5")
        target.optimizer.build(target.weights)
        target.load_weights(tmp_path / "model.weights.h5")
    elif route == "checkpoint":
        path = tf.train.Checkpoint(source, optimizer=source.optimizer).write(str(tmp_path / "tf"))
        tf.train.Checkpoint(target, optimizer=target.optimizer).read(path)
    else:
        target.optimizer.build(target.weights)
        target.set_state_tree(source.get_state_tree())
    for model in (source, target):
        model.train_on_batch(*regression_data())
    assert_same_bits(target.weights, source.weights)
    (group,) = target.optimizer.groups
    assert (group.learning_rate_scale, group.weight_decay_scale) == (0.125, 0.5)


def test_state_with_groups_says_so_to_an_optimizer_without(tmp_path):
    source, optimizer, target = small_model(), fo.FusedAdam(), small_model()
    optimizer.add_group(var_names="bias", learning_rate_scale=2)
    fit(source, optimizer, epochs=1)
    fit(target, fo.FusedAdam(), epochs=1)
    source.save_weights(tmp_path / "model.weights.h5")
    with pytest.warns(UserWarning, match="saved with parameter groups, which the optimizer lacks"):
        target.load_weights(tmp_path / "model.weights.h5")


def test_a_bad_group_is_named_and_changes_nothing():
    weights, optimizer = named("a"), fo.FusedSGD(0.5)
    good = optimizer.add_group(weights, learning_rate_scale=0.5)
    for bad, message in (
        ({"var_names": "a", "learning_rate_scale": -1}, "`learning_rate_scale` must be"),
        ({"var_names": "a", "weight_decay_scale": np.nan}, "`weight_decay_scale` must be"),
        ({"learning_rate_scale": 2}, "needs variables"),
        ({"var_list": ["a"]}, "Pass names as `var_names`"),
    ):
        with pytest.raises(ValueError, match=message):
            optimizer.add_group(**bad)
    optimizer.add_group(var_names="backbone/")
    with pytest.raises(ValueError, match=r"group of \['backbone/'\] holds none"):
        optimizer.apply([1.0], weights)
    assert (optimizer.built, float(weights[0]), optimizer.groups) == (False, 1, (good,))
    optimizer.apply([1.0], weights)
    with pytest.raises(ValueError, match="before the optimizer is built"):
        optimizer.add_group(weights)
    with pytest.raises(ValueError, match="`learning_rate_scale` must be"):
        good.learning_rate_scale = -0.5
    with pytest.raises(AttributeError, match="learning_rate"):
        good.learning_rate = 0.1
    optimizer.apply([1.0], weights)
    assert float(weights[0]) == 0.5


@pytest.mark.parametrize(
    ("argument", "value", "message"),
    [
        ("exclusions", {"var_names": ["bias"]}, "key 'var_names'.*`exclude_from_weight_decay`"),
        ("exclusions", {"adaptation": {"names": []}}, "key 'names'.*`exclude_from_layer_ad"),
        ("exclusions", {"decay": {"patterns": "bias"}}, "a list for 'patterns'"),
        ("exclusions", ["bias"], "needs a dict"),
        ("groups", [{"patterns": ["bias"], "lr": 0.1}], "key 'lr'.*`add_group`"),
        ("groups", {"patterns": ["bias"]}, "needs a list"),
    ],
)
def test_a_config_that_would_be_ignored_is_refused(argument, value, message):
    with pytest.raises(ValueError, match=f"`{argument}` .*{message}"):
        fo.FusedLAMB(**{argument: value})
