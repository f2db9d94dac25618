"""Dense float32 updates, against the oracle and against stock Keras."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    STOCK,
    assert_close,
    assert_same_bits,
    fit,
    in_mode,
    native_in_each_mode_and_portable,
    small_model,
    snapshot,
    stepper,
)
from tests.scenario import RULES, Scenario, Spec

# Around a pack (16), around a chunk (16384), and empty at both ends and in between.
AWKWARD = [(0,), (), (1,), (15,), (16,), (17,), (3, 0), (16383,), (16385,), (3, 5, 7, 331), (0,)]
TWINS = [
    (fo.FusedSGD, {}),
    (fo.FusedSGD, {"momentum": 0.9, "nesterov": True, "weight_decay": 0.1, "clipvalue": 0.4}),
    (fo.FusedAdam, {"amsgrad": True, "clipnorm": 0.5, "loss_scale_factor": 4.0}),
    (fo.FusedAdamW, {"global_clipnorm": 0.5, "use_ema": True, "ema_overwrite_frequency": 3}),
    (fo.FusedLAMB, {"weight_decay": 0.1, "use_ema": True, "ema_momentum": 0.5}),
]


SIMPLE_TWINS = [
    (fo.FusedLion, {"weight_decay": 0.1}),
    *(
        (fo.FusedRMSprop, {"momentum": momentum, "centered": centered, "weight_decay": 0.1})
        for momentum in (0.0, 0.9)
        for centered in (False, True)
    ),
]


def twins(cls, options, implementation="native"):
    options = {"learning_rate": 0.01, **options}
    extra = {"decay_in_trust_ratio": False} if cls is fo.FusedLAMB else {}
    return cls(implementation=implementation, **options, **extra), STOCK[cls](**options)


def random_variables(shapes, kind=keras.Variable):
    random = np.random.default_rng(1)
    return [kind(np.float32(random.normal(size=shape))) for shape in shapes]


def random_gradients(variables, seed):
    random = np.random.default_rng(seed)
    return [tf.constant(random.normal(size=v.shape), tf.float32) for v in variables]


@pytest.mark.sweep(12)
@pytest.mark.parametrize("rule", RULES)
@native_in_each_mode_and_portable
def test_awkward_shapes(rule, implementation, mode):
    options = {"weight_decay": 0.1, "clipnorm": 20.0, "use_ema": True}
    Scenario(rule, [Spec(shape) for shape in AWKWARD], options, implementation, mode).check()


@pytest.mark.sweep(13)
@pytest.mark.parametrize("seed", range(20))
def test_random_shapes(seed):
    random = np.random.default_rng(seed)
    specs = [
        Spec(
            tuple(random.integers(0, 40, random.integers(0, 4)).tolist()),
            decays=random.random() < 0.7,
            adapts=random.random() < 0.7,
        )
        for _ in range(random.integers(1, 9))
    ]
    options = {"weight_decay": 0.1, "global_clipnorm": float(random.uniform(1, 100))}
    Scenario(random.choice(list(RULES)), specs, options, seed=seed).check()


@pytest.mark.long
def test_thousands_of_variables():
    specs = [Spec((index % 37,)) for index in range(2500)]
    Scenario("lamb", specs, {"global_clipnorm": 1.0}, steps=2).check()


def test_float64_is_exact_beside_native_variables(mode):
    specs = [Spec((5, 3), "float64"), Spec((40,))]
    options = {"global_clipnorm": 1.0, "skip_nonfinite": True, "weight_decay": 0.1}
    done = Scenario("adam", specs, options, "auto", mode, overflows=(1,)).check()
    assert_close([done.variables[0]], [done.oracle.weights[0].value], tolerance=1e-12)
    table = done.optimizer.summary(None).splitlines()
    assert "portable (float64)" in table[2]
    assert "native" in table[3]


def test_a_schedule_counts_micro_steps(implementation, mode):
    schedule = keras.optimizers.schedules.ExponentialDecay(0.1, 2, 0.5)
    options = {"learning_rate": schedule, "gradient_accumulation_steps": 2, "skip_nonfinite": True}
    Scenario(
        "momentum", [Spec((9,))], options, implementation, mode, overflows=(2,), steps=8
    ).check()


@pytest.mark.sweep(2)
@pytest.mark.parametrize(("cls", "options"), TWINS)
@native_in_each_mode_and_portable
def test_fit_matches_stock_keras(cls, options, implementation, mode):
    models = [small_model(kernel_constraint=keras.constraints.MaxNorm(0.9)) for _ in range(2)]
    pairs = zip(models, twins(cls, options, implementation), strict=True)
    ours, stock = (fit(model, optimizer, mode) for model, optimizer in pairs)
    assert_close([ours["loss"]], [stock["loss"]])
    if options.get("use_ema"):  # Keras leaves the constraint off the final average.
        kernel = models[1].weights[0]
        kernel.assign(kernel.constraint(kernel))
    assert_close(models[0].weights, models[1].weights)
    # The layout too: saved state is positional.
    assert_close(models[0].optimizer.variables, models[1].optimizer.variables, 1e-4)


@pytest.mark.sweep(11)
@pytest.mark.parametrize("kind", [keras.Variable, tf.Variable])
@pytest.mark.parametrize(("cls", "options"), TWINS + SIMPLE_TWINS)
def test_subsets_and_none_gradients_match_stock_keras(cls, options, kind, implementation):
    results = []
    for optimizer in twins(cls, options, implementation):
        variables = random_variables([(4, 3), (5,), ()], kind)
        optimizer.build(variables)
        for seed, chosen in enumerate([(0, 1), (2,), (2, 0), (1, 2, 0)]):
            subset = [variables[index] for index in chosen]
            gradients = random_gradients(subset, seed)
            optimizer.apply([None, *gradients[1:]] if seed == 3 else gradients, subset)
        optimizer.apply(random_gradients(variables, 9))
        optimizer.finalize_variable_values(variables)
        results.append([*variables, *optimizer.variables])
    assert_close(*results)


def test_lion_does_not_turn_nan_into_a_quiet_step(implementation, mode):
    weight = tf.Variable([1.0, 1.0])
    stepper(fo.FusedLion(0.5, implementation=implementation), [weight], mode)([np.nan, 0.0])
    np.testing.assert_array_equal(weight, [np.nan, 1])


@pytest.mark.sweep(4)
@pytest.mark.parametrize("cls", [fo.FusedSGD, fo.FusedAdam, fo.FusedLAMB])
def test_a_variable_listed_twice_is_updated_twice_as_in_keras(cls, implementation, mode):
    results = []
    for optimizer in twins(cls, {"global_clipnorm": 1.0, "use_ema": True}, implementation):
        first, second = random_variables([(20,), (3,)])
        optimizer.build([first, second])
        step = stepper(optimizer, [first, second, first], mode)
        for seed in range(3):
            step(*random_gradients([first, second, first], seed))
        results.append([first, second, *optimizer.variables])
    assert_close(*results, tolerance=1e-4)


def test_a_variable_listed_twice_decays_once(implementation):
    weight = keras.Variable(1.0)
    optimizer = fo.FusedSGD(0.5, weight_decay=1.0, implementation=implementation)
    stepper(optimizer, [weight, weight])(0.0, 0.0)
    assert float(weight) == 0.5


@pytest.mark.sweep(1)
def test_weights_shared_by_two_models(mode):
    results = []
    for adam, sgd in zip(
        twins(fo.FusedAdam, {}), twins(fo.FusedSGD, {"momentum": 0.9}), strict=True
    ):
        body = small_model(keras.regularizers.L2(0.1))
        other = keras.Sequential([body, keras.layers.Dense(2)])
        for _ in range(2):
            fit(body, adam, mode, epochs=1)
            fit(other, sgd, mode, epochs=1)
        results.append(other.weights)
    assert_close(*results)


@pytest.mark.sweep(1)
@pytest.mark.skipif(not hasattr(keras.optimizers, "MultiOptimizer"), reason="needs a newer Keras")
def test_multi_optimizer_matches_stock_keras(mode):
    results = []
    for adam, sgd in zip(
        twins(fo.FusedAdam, {}), twins(fo.FusedSGD, {"momentum": 0.9}), strict=True
    ):
        model = small_model(keras.regularizers.L2(0.1))
        routes = keras.optimizers.OptimizerMap(adam, {".*head.*": sgd})
        fit(model, keras.optimizers.MultiOptimizer(routes, loss_scale_factor=8.0), mode)
        results.append(model.weights)
    assert_close(*results)


@pytest.mark.sweep(1)
def test_rate_callbacks_and_several_steps_per_execution_match_stock_keras(mode):
    results = []
    for optimizer in twins(fo.FusedSGD, {"momentum": 0.9}):
        model = small_model(keras.regularizers.L2(0.1))
        steps = 1 if mode == "eager" else 2
        model.compile(optimizer, "mse", jit_compile=mode == "xla", steps_per_execution=steps)
        plateau = keras.callbacks.ReduceLROnPlateau("loss", 0.5, patience=1, min_delta=9.0)
        model.fit(np.ones((8, 6)), np.ones((8, 2)), 2, 4, verbose=0, callbacks=[plateau])
        assert float(optimizer.learning_rate) < 0.01
        results.append(model.weights)
    assert_close(*results)


def test_a_callable_rate_is_asked_at_each_step(mode):
    rate, weight = tf.Variable(1.0), tf.Variable(0.0)
    step = stepper(fo.FusedSGD(lambda: rate), [weight], mode)
    step(1.0)
    rate.assign(0.25)
    step(1.0)
    assert float(weight) == -1.25


def test_a_read_that_is_still_alive_keeps_its_value(mode):
    weight = tf.Variable(tf.ones(100))
    before = weight.value()
    stepper(fo.FusedSGD(1.0), [weight], mode)(tf.ones(100))
    assert_same_bits([before, weight], [np.ones(100, "float32"), np.zeros(100, "float32")])


def test_a_gradient_may_be_another_variable_of_the_same_step(mode):
    first, second = tf.Variable(tf.fill([50000], 1.0)), tf.Variable(tf.fill([50000], 4.0))
    optimizer = fo.FusedSGD(1.0)
    in_mode(mode, lambda: optimizer.apply([second.value(), first.value()], [first, second]))()
    assert set(first.numpy()) == {-3}
    assert set(second.numpy()) == {3}


def test_a_gradient_may_start_at_any_address():
    gradient = tf.range(40, dtype=tf.float32)
    weights = [tf.Variable(tf.zeros(40 - start)) for start in range(5)]
    fo.FusedSGD(1.0).apply([gradient[start:] for start in range(5)], weights)
    assert_close(weights, [-np.arange(start, 40) for start in range(5)])


def test_variables_on_two_devices_share_the_clip_and_the_skip():
    weights = []
    for device in ("CPU:0", "CPU:1"):
        with tf.device(device):
            weights.append(tf.Variable(0.0))
    optimizer = fo.FusedSGD(1.0, momentum=0.5, global_clipnorm=1.0, skip_nonfinite=True)
    step = stepper(optimizer, weights, "graph")
    step(3.0, 4.0)
    before = snapshot(weights, optimizer.variables)
    step(1.0, np.nan)
    assert_close(weights, [-0.6, -0.8])
    assert_same_bits(snapshot(weights, optimizer.variables), before)
    assert optimizer.variables[-1].value.device == weights[1].device
