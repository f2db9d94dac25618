"""Inputs on which stock Keras goes wrong, with their right values. docs/migrating.md lists them.

Those about arguments are in test_bad_input.py, and those about saving in test_saving.py.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    assert_close,
    assert_same_bits,
    compile_options,
    copies,
    fit,
    on_replicas,
    rows,
    small_model,
    snapshot,
    stepper,
)
from tf_fusedopt._core.any_optimizer import keras_state_of

WRAPPERS = [fo.LossScaleOptimizer, keras.optimizers.LossScaleOptimizer]


def replica_stepper(strategy, optimizer, weight):
    @tf.function
    def step(gradients):
        strategy.run(lambda gradient: optimizer.apply([gradient], [weight]), (gradients,))

    return lambda *values: step(on_replicas(strategy, [tf.constant(value) for value in values]))


@pytest.mark.sweep(5)
@pytest.mark.parametrize("clip", ["clipvalue", "clipnorm", "global_clipnorm"])
def test_the_sum_over_replicas_is_what_is_clipped(clip, implementation, mirrored):
    with mirrored.scope():
        weight = keras.Variable(0.0)
        optimizer = fo.FusedSGD(1.0, implementation=implementation, **{clip: 1.0})
    step = replica_stepper(mirrored, optimizer, weight)
    step(3.0, 3.0)
    assert_close(copies(weight), [-1, -1])
    step(10.0, -2.0)
    assert_close(copies(weight), [-2, -2])


@pytest.mark.sweep(1)
def test_accumulation_on_replicas_gives_the_large_batch(implementation, mirrored):
    expected = small_model(keras.regularizers.L2(0.1))
    fit(expected, keras.optimizers.Adam(0.01), batch_size=16)
    with mirrored.scope():
        model = small_model(keras.regularizers.L2(0.1))
        fit(model, fo.FusedAdam(0.01, gradient_accumulation_steps=2, implementation=implementation))
    assert_close(model.weights, expected.weights)


@pytest.mark.parametrize(
    ("wrapper", "inner"),
    [*((wrapper, fo.FusedSGD) for wrapper in WRAPPERS), (WRAPPERS[0], keras.optimizers.SGD)],
)
def test_an_overflow_on_the_second_replica_skips_all(wrapper, inner, mirrored):
    with mirrored.scope():
        weight, optimizer = keras.Variable(0.0), wrapper(inner(1.0), initial_scale=4.0)
        optimizer.build([weight])
    step = replica_stepper(mirrored, optimizer, weight)
    step(4.0, 4.0)
    step(4.0, np.inf)
    assert copies(weight) == [-2, -2]
    assert copies(optimizer.dynamic_scale) == [2, 2]


@pytest.mark.sweep(3)
def test_a_repeated_row_is_summed_first(implementation, mode):
    gradient = rows([1] * 100, np.ones((100, 1)))
    for optimizer, expected in (
        (fo.FusedAdam(0.01, implementation=implementation), -0.01),
        (fo.FusedSGD(1.0, clipnorm=1.0, implementation=implementation), -1),
        (fo.FusedSGD(1.0, global_clipnorm=1.0, implementation=implementation), -1),
    ):
        table = keras.Variable(np.zeros((3, 1), "float32"))
        stepper(optimizer, [table], mode)(gradient)
        assert_close([table], [[[0], [expected], [0]]])


def test_a_static_loss_scale_works_with_an_embedding(mode):
    results = []
    for optimizer in (fo.FusedSGD(0.1, loss_scale_factor=128.0), keras.optimizers.SGD(0.1)):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(9, 2)])
        model.compile(optimizer, "mse", **compile_options(mode))
        model.train_on_batch(np.array([1, 1, 5]), np.ones((3, 2)))
        results.append(model.weights)
    assert_close(*results)


@pytest.mark.parametrize("cls", [fo.FusedAdam, fo.FusedLAMB])
def test_bfloat16_weights_train_as_float32_does(cls, implementation):
    narrow, wide = (keras.Variable([1.0, -2.0], dtype=dtype) for dtype in ("bfloat16", "float32"))
    for weight in (narrow, wide):
        step = stepper(cls(implementation=implementation), [weight], "graph")
        for _ in range(100):
            step(tf.constant([0.5, 0.25], weight.dtype))
    assert float(wide[0]) < 0.91
    assert_same_bits([narrow], [tf.cast(wide, tf.bfloat16)])


def test_a_float16_weight_with_a_small_gradient(implementation, mode):
    weight = keras.Variable(1.0, dtype="float16")
    step = stepper(fo.FusedAdam(0.01, implementation=implementation), [weight], mode)
    for _ in range(20):
        step(tf.constant(1e-3, tf.float16))
    assert round(float(weight), 2) == 0.80


def test_our_wrapper_passes_exclusions_on():
    kept, decayed = keras.Variable(1.0, name="kept"), keras.Variable(1.0)
    optimizer = fo.LossScaleOptimizer(fo.FusedSGD(0.5, weight_decay=1.0))
    optimizer.exclude_from_weight_decay(var_names=["kept"])
    stepper(optimizer, [kept, decayed])(0.0, 0.0)
    assert (float(kept), float(decayed)) == (1, 0.5)


def test_ema_and_constraints_run_once_per_update(implementation, mode):
    weight = tf.Variable(16.0, constraint=lambda value: value / 2)
    optimizer = fo.FusedSGD(
        1.0,
        gradient_accumulation_steps=2,
        use_ema=True,
        ema_momentum=0.5,
        implementation=implementation,
    )
    step, seen = stepper(optimizer, [weight], mode), []
    for _ in range(4):
        step(2.0)
        seen.append(float(weight))
    optimizer.finalize_variable_values([weight])
    assert seen == [16, 7, 7, 2.5]
    assert float(weight) == (14 + 5) / 2 / 2  # The average obeys the constraint too.


@pytest.mark.sweep(5)
def test_none_on_a_windows_last_micro_step_loses_nothing(implementation, mode):
    weights = [keras.Variable(1.0) for _ in range(3)]
    optimizer = fo.FusedSGD(
        0.5, weight_decay=1.0, gradient_accumulation_steps=2, implementation=implementation
    )
    step = stepper(optimizer, weights, mode)
    step(4.0, 4.0, None)
    step(None, 4.0, None)
    assert [float(weight) for weight in weights] == [-0.5, -1.5, 1]


@pytest.mark.parametrize("callbacks", [[], [fo.SwapEMAWeights(swap_on_epoch=True)]])
def test_ema_with_every_step_skipped_leaves_the_weights(callbacks):
    model = small_model()
    before = snapshot(model.weights)
    model.compile(fo.FusedAdam(use_ema=True, skip_nonfinite=True), "mse")
    model.fit(np.ones((4, 6)), np.full((4, 2), np.nan), 2, 2, verbose=0, callbacks=callbacks)
    assert int(model.optimizer.skipped_steps) == 4
    assert_same_bits(model.weights, before)


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_two_hundred_overflows_in_a_row(wrapper):
    weight, optimizer = keras.Variable(1.0), wrapper(fo.FusedSGD(0.5))

    @tf.function
    def step(slope):
        with tf.GradientTape() as tape:
            loss = optimizer.scale_loss(weight * slope)
        optimizer.apply(tape.gradient(loss, [weight]), [weight])

    for slope in [np.inf] * 200 + [1.0]:
        step(tf.constant(slope))
    # Keras's scale has fallen to zero, and with it the gradient.
    expected = (1, 0.5) if wrapper is fo.LossScaleOptimizer else (0, 1)
    assert (float(optimizer.dynamic_scale), float(weight)) == expected


@pytest.mark.sweep(12)
@pytest.mark.parametrize("size", [1e20, 3e38])
@pytest.mark.parametrize("clip", ["clipnorm", "global_clipnorm"])
def test_a_huge_finite_gradient_is_clipped(clip, size, implementation, mode):
    weight = keras.Variable(np.zeros(100, "float32"))
    optimizer = fo.FusedSGD(1.0, skip_nonfinite=True, implementation=implementation, **{clip: 1.0})
    stepper(optimizer, [weight], mode)(np.full(100, size))
    assert_close([weight], [np.full(100, -0.1)])


@pytest.mark.sweep(4)
@pytest.mark.parametrize("window", [None, 2])
def test_float8_scales_are_overwritten_as_in_keras(window, mode):
    results = []
    for cls in (fo.FusedAdam, keras.optimizers.Adam):
        weight, scale = keras.Variable([1.0]), keras.Variable([1.0, 1.0])
        scale.overwrite_with_gradient = True
        optimizer = cls(
            0.1, clipnorm=0.1, loss_scale_factor=2.0, gradient_accumulation_steps=window
        )
        step = stepper(optimizer, [weight, scale], mode)
        step([1.0], [5.0, 2.0])
        step([2.0], [3.0, 4.0])
        results.append([weight, scale, *keras_state_of(optimizer)])
    assert_close(*results, tolerance=1e-4)


def test_a_non_finite_float8_scale_skips_the_step(mode):
    weight, scale = keras.Variable(1.0), keras.Variable(1.0)
    scale.overwrite_with_gradient = True
    optimizer = fo.FusedSGD(skip_nonfinite=True, use_ema=True)
    stepper(optimizer, [weight, scale], mode)(1.0, np.nan)
    assert (float(weight), float(scale), int(optimizer.skipped_steps)) == (1, 1, 1)
