"""Layer regularizers run inside the kernel, and decay happens exactly once."""

import logging

import keras
import numpy as np
import pytest
import tensorflow as tf
from keras import regularizers

import tf_fusedopt as fo
from tests.helpers import (
    assert_close,
    compile_options,
    fit,
    in_mode,
    native_in_each_mode_and_portable,
    operations,
    regression_data,
    small_model,
    stepper,
)


class Cubic(regularizers.Regularizer):
    def __call__(self, x):
        return 0.05 * tf.reduce_sum(tf.abs(x) ** 3)


class Doubled(regularizers.L2):
    def __call__(self, x):
        return 2 * super().__call__(x)


def group_lasso(x):
    return 0.05 * tf.reduce_sum(tf.sqrt(tf.reduce_sum(tf.square(x), axis=0)))


FUSED = {
    "l1": regularizers.L1(0.02),
    "l2": regularizers.L2(0.1),
    "l1l2": regularizers.L1L2(0.02, 0.1),
}
ON_THE_TAPE = {"cubic": Cubic(), "subclass": Doubled(0.1), "group_lasso": group_lasso}


def fate_of(optimizer, name):
    return next(line for line in optimizer.summary(None).splitlines() if name in line)


def regularized(value, regularizer):
    variable = keras.Variable(value, name="weight")
    variable.regularizer = regularizer
    return variable


def train_on_penalty(optimizer, weight, mode):
    def step():
        with tf.GradientTape() as tape:
            loss = weight.regularizer(weight) + 0 * tf.reduce_sum(weight)
        optimizer.apply(tape.gradient(loss, [weight]), [weight])

    in_mode(mode, step)()


@pytest.mark.sweep(2)
@pytest.mark.parametrize("kind", [*FUSED, *ON_THE_TAPE])
@native_in_each_mode_and_portable
def test_a_layer_regularizer_acts_as_in_stock_keras(kind, implementation, mode):
    """It replaces both kinds of our decay, so the stock optimizer has none."""
    if kind == "group_lasso" and keras.__version__.startswith("3.12."):
        pytest.skip("Keras 3.12 takes no plain function as a regularizer.")
    regularizer = {**FUSED, **ON_THE_TAPE}[kind]
    ours, stock = small_model(regularizer), small_model(regularizer)
    optimizer = fo.FusedAdamW(
        0.01, 0.5, regularizer="l2", clipnorm=0.3, implementation=implementation
    )
    optimizer.exclude_from_weight_decay(var_names=["bias", "head/"])
    history = fit(ours, optimizer, mode, validation_split=0.25)
    expected = fit(stock, keras.optimizers.Adam(0.01, clipnorm=0.3), mode, validation_split=0.25)
    assert_close(ours.weights, stock.weights)
    assert_close(list(history.values()), list(expected.values()))
    assert ("fused" in fate_of(optimizer, "hidden/kernel")) == (kind in FUSED and mode != "eager")
    assert ours.layers[0].kernel.regularizer is regularizer


@pytest.mark.sweep(1)
def test_decay_regularized_stacks_them_as_stock_keras_does(implementation, mode):
    ours, stock = small_model(FUSED["l1l2"]), small_model(FUSED["l1l2"])
    fit(ours, fo.FusedAdamW(0.01, 0.5, decay_regularized=True, implementation=implementation), mode)
    fit(stock, keras.optimizers.AdamW(0.01, 0.5), mode)
    assert_close(ours.weights, stock.weights)


@pytest.mark.parametrize("policy", ["float32", "mixed_bfloat16", "mixed_float16"])
def test_the_regularizers_gradient_ops_no_longer_run(policy):
    def ops_with(optimizer):
        model = small_model(FUSED["l1l2"])
        model.compile(optimizer, "mse", auto_scale_loss=False)
        return operations(tf.function(model.train_step), regression_data())

    keras.config.set_dtype_policy(policy)
    fused = fo.FusedSGD(implementation="native")
    ours = ops_with(fo.LossScaleOptimizer(fused) if policy == "mixed_float16" else fused)
    stock = ops_with(keras.optimizers.SGD())
    assert (stock.count("Sign"), ours.count("Sign")) == (1, 0)
    assert stock.count("Tile") - ours.count("Tile") == 2
    assert ours.count("FusedOptUpdate") == 1
    assert (stock.count("Square") - ours.count("Square"), ours.count("L2Loss")) == (1, 1)


def test_a_gradient_through_a_whole_step_still_sees_the_regularizer():
    weight, optimizer = regularized([1.0, 2.0], regularizers.L2(0.25)), fo.FusedSGD(0.0)

    @tf.function
    def step():
        with tf.GradientTape(persistent=True) as tape:
            loss = weight.regularizer(weight)
        optimizer.apply(tape.gradient(loss, [weight]), [weight])
        return loss, tape.gradient(loss, weight), tf.gradients(loss, weight.value)[0]

    assert_close(step(), [1.25, [0.5, 1], [0.5, 1]])
    assert "L2Loss" in operations(step)


def test_under_xla_too():
    def hlo_with(optimizer):
        model = small_model(FUSED["l1"])
        model.compile(optimizer, "mse")
        step = tf.function(model.train_step, jit_compile=True)
        return step.experimental_get_compiler_ir(regression_data())(stage="optimized_hlo")

    assert " sign(" in hlo_with(keras.optimizers.SGD())
    assert " sign(" not in hlo_with(fo.FusedSGD())


@pytest.mark.parametrize(
    ("own", "options", "expected"),
    [
        (regularizers.L2(0.0), {}, 1.0),
        (regularizers.L1(0.5), {}, 0.95),
        (regularizers.L2(0.5), {}, 0.9),
        (regularizers.L2(0.5), {"decay_regularized": True}, 1 - 0.1 * (1 + 2 + 3)),
    ],
)
def test_a_regularizer_of_its_own_replaces_both_decays(own, options, expected, mode):
    weight = regularized([1.0], own)
    optimizer = fo.FusedSGD(0.1, weight_decay=2, regularizer=regularizers.L2(1.5), **options)
    train_on_penalty(optimizer, weight, mode)
    assert_close([weight], [[expected]])


def test_an_exclusion_leaves_the_layers_regularizer(mode):
    weight = regularized([1.0], regularizers.L2(0.5))
    optimizer = fo.FusedSGD(0.1, weight_decay=2, regularizer="l2", decay_regularized=True)
    optimizer.exclude_from_weight_decay([weight])
    train_on_penalty(optimizer, weight, mode)
    assert_close([weight], [[0.9]])


def test_a_regularizer_that_is_not_in_the_loss_is_not_applied(mode):
    weight = regularized([1.0], regularizers.L2(0.5))
    stepper(fo.FusedSGD(0.1), [weight], mode)([1.0])
    assert_close([weight], [[0.9]])


def test_the_optimizers_regularizer_equals_the_layers_but_is_not_in_the_loss():
    ours, stock = small_model(), small_model(FUSED["l1l2"])
    optimizer = fo.FusedAdam(0.01, regularizer=FUSED["l1l2"], global_clipnorm=0.5)
    optimizer.exclude_from_weight_decay(var_names="bias")
    optimizer.exclude_from_weight_decay(ours.layers[1].weights)
    loss = fit(ours, optimizer)["loss"]
    assert loss < fit(stock, keras.optimizers.Adam(0.01, global_clipnorm=0.5))["loss"]
    assert_close(ours.weights, stock.weights)


def test_the_replacement_is_logged_once(caplog):
    with caplog.at_level(logging.INFO, "tf_fusedopt"):
        fit(small_model(FUSED["l2"]), fo.FusedAdamW(), "eager")
        fit(small_model(FUSED["l2"]), fo.FusedAdam())
    (record,) = (record for record in caplog.records if record.name == "tf_fusedopt")
    assert "hidden/kernel" in record.getMessage()


class Unusual(keras.Model):
    """Has a shared, a frozen, an unused and a LoRA layer, and a second penalty on one weight."""

    def __init__(self):
        super().__init__()
        keras.utils.set_random_seed(0)
        self.shared, self.frozen, self.unused, self.adapted = (
            keras.layers.Dense(6, "tanh", kernel_regularizer="L1L2", bias_regularizer="l2")
            for _ in range(4)
        )
        for layer in self.layers:
            layer.kernel_regularizer = FUSED["l1l2"]
            layer.build((None, 6))
        self.frozen.trainable = False
        self.adapted.enable_lora(2)

    def call(self, x):
        self.add_loss(0.3 * tf.reduce_sum(tf.square(self.shared.kernel)))
        return self.adapted(self.frozen(self.shared(self.shared(x))))[:, :2]


@pytest.mark.sweep(1)
def test_shared_frozen_unused_and_lora_layers_match_stock_keras(mode):
    ours, stock = Unusual(), Unusual()
    unused_before = ours.unused.kernel.numpy()
    fit(ours, fo.FusedSGD(0.05, 0.9), mode)
    fit(stock, keras.optimizers.SGD(0.05, 0.9), mode)
    assert_close(ours.weights, stock.weights)
    assert np.linalg.norm(ours.unused.kernel) < np.linalg.norm(unused_before)
    assert ours.optimizer.summary(None).count("fused") == (0 if mode == "eager" else 7)


def test_the_model_is_unharmed_for_the_next_optimizer():
    ours, stock = small_model(FUSED["l2"]), small_model(FUSED["l2"])
    fit(ours, fo.FusedSGD(0.1))
    fit(stock, keras.optimizers.SGD(0.1))
    for model in (ours, stock):
        fit(model, keras.optimizers.SGD(0.1))
    assert_close(ours.weights, stock.weights)


WRITERS = {
    "assign": lambda weight: weight.assign_sub(0.5),
    "function": lambda weight: tf.function(lambda: weight.assign_sub(0.5))(),
    "cond": lambda weight: tf.cond(weight > 0, lambda: weight.assign_sub(0.5), lambda: 0.0),
    "loop": lambda weight: tf.while_loop(
        lambda i: i < 1, lambda i: [i + 1 + 0 * weight.assign_sub(0.5)], [0.0]
    ),
    "python": lambda weight: tf.py_function(lambda: weight.assign_sub(0.5), [], tf.float32),
    "python in a function": lambda weight: tf.function(lambda: WRITERS["python"](weight))(),
}


@pytest.mark.parametrize("writer", WRITERS)
def test_a_write_after_the_read_leaves_the_gradient_whole(writer):
    weight, optimizer = regularized(1.0, regularizers.L2(0.5)), fo.FusedSGD(0.1)

    @tf.function
    def sharpness_aware_step():
        with tf.GradientTape() as tape:
            loss = weight.regularizer(weight)
        gradients = tape.gradient(loss, [weight])
        with tf.control_dependencies(gradients):
            written = WRITERS[writer](weight.value)
        # TensorFlow orders a variable's reads and writes, but not those inside a Python call.
        with tf.control_dependencies([written] if writer == "python" else []):
            optimizer.apply(gradients, [weight])

    sharpness_aware_step()
    assert "tape" in fate_of(optimizer, "weight")
    assert_close([weight], [0.5 - 0.1 * 1.0])


def test_two_optimizers_on_one_weight_in_one_step(mode):
    weight, first, second = (
        regularized(1.0, regularizers.L2(0.5)),
        fo.FusedSGD(0.5),
        fo.FusedSGD(0.25),
    )

    def step():
        with tf.GradientTape() as tape:
            loss = weight.regularizer(weight)
        gradients = tape.gradient(loss, [weight])
        first.apply(gradients, [weight])
        second.apply(gradients, [weight])

    in_mode(mode, step)()
    assert float(weight) == 0.25


def test_a_penalty_on_another_variable_is_not_taken_for_its_own():
    weight, other = regularized([1.0], FUSED["l2"]), regularized([3.0], regularizers.L2(0.5))
    optimizer = fo.FusedSGD(0.1)

    @tf.function
    def step():
        with tf.GradientTape() as tape:
            loss = other.regularizer(other)
        optimizer.apply(tape.gradient(loss, [other]), [weight])

    step()
    assert_close([weight], [[0.7]])


def test_a_group_penalty_beside_the_regularizer_stays_on_the_tape():
    def trained(optimizer):
        weight = regularized([[1.0, 2.0], [3.0, -4.0]], FUSED["l2"])

        @tf.function
        def step():
            with tf.GradientTape() as tape:
                loss = weight.regularizer(weight) + group_lasso(weight)
            optimizer.apply(tape.gradient(loss, [weight]), [weight])

        step()
        return [weight]

    assert_close(trained(fo.FusedSGD(0.1)), trained(keras.optimizers.SGD(0.1)))


def test_a_recurrent_layer_is_fused():
    results = []
    for optimizer in (keras.optimizers.SGD(0.1), fo.FusedSGD(0.1)):
        keras.utils.set_random_seed(0)
        recurrent = keras.layers.GRU(2, recurrent_regularizer=FUSED["l2"])
        model = keras.Sequential([keras.Input((6,)), keras.layers.Reshape((3, 2)), recurrent])
        fit(model, optimizer)
        results.append(model.trainable_weights)
    assert_close(*results)
    assert "fused" in fate_of(optimizer, "recurrent_kernel")


def test_an_unbuilt_model_is_fused_in_its_first_step(mode):
    model = keras.Sequential([keras.layers.Dense(2, kernel_regularizer=FUSED["l2"])])
    model.compile(fo.FusedSGD(), "mse", **compile_options(mode))
    model.train_on_batch(*regression_data())
    assert ("fused" in fate_of(model.optimizer, "kernel")) == (mode != "eager")


def test_a_pattern_with_a_slash_searches_the_path_and_others_the_name():
    model, optimizer = small_model(), fo.FusedAdamW()
    optimizer.exclude_from_weight_decay(var_names=["head/k", "^bi", "hidden"])
    with pytest.warns(UserWarning, match="'hidden' matches no variable"):
        optimizer.build(model.weights)
    excluded = ["excluded" in line for line in optimizer.summary(None).splitlines()[2:-1]]
    assert excluded == [False, True, True, True]
    with pytest.raises(ValueError, match="before the optimizer is built"):
        optimizer.exclude_from_weight_decay(var_names=["kernel"])


def test_summary_prints_a_row_for_each_variable(capsys):
    model = small_model(FUSED["l2"])
    fit(model, fo.FusedAdamW())
    model.optimizer.summary()
    lines = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert lines[0] == "Variable Shape Path State Bytes Decay Regularizer Sent"
    assert lines[2].endswith("hidden/kernel (6, 7) native float32 336 layer L2 fused -")
    assert lines[3].endswith("hidden/bias (7,) native float32 56 weight_decay 0.004 - -")
