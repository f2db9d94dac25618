"""Loss scaling, 16-bit weights and moving averages."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_close, assert_same_bits, fit, small_model, snapshot, stepper


def test_the_scale_moves_only_between_windows(mode):
    weight = keras.Variable(0.0)
    inner = fo.FusedSGD(1.0, gradient_accumulation_steps=2)
    optimizer = fo.LossScaleOptimizer(inner, 8.0, dynamic_growth_steps=2, min_scale=6.0)
    step, scales = stepper(optimizer, [weight], mode), []
    for gradient in (8, 8, 8, 8, np.inf, 16, 8, 8, np.nan, 8):
        step(float(gradient))
        scales.append(float(optimizer.dynamic_scale))
    assert scales == [8, 8, 8, 16, 16, 8, 8, 8, 8, 6]
    assert (float(weight), int(optimizer.iterations), int(optimizer.skipped_steps)) == (-3, 3, 2)


def test_a_skip_changes_nothing(implementation, mode):
    weights = [tf.Variable([1.0, 2.0], constraint=lambda w: w / 2), tf.Variable(3.0)]
    optimizer = fo.FusedLAMB(use_ema=True, loss_scale_factor=2.0, implementation=implementation)
    step = stepper(optimizer, weights, mode)
    step([1.0, 1.0], 1.0)
    before = snapshot(weights, optimizer.variables)
    step([1.0, 1.0], -np.inf)
    assert_same_bits(snapshot(weights, optimizer.variables), before)
    assert int(optimizer.skipped_steps) == 1


def test_a_skip_leaves_nadams_momentum_product(mode):
    weight, optimizer = tf.Variable(1.0), fo.FusedNadam(skip_nonfinite=True)
    step = stepper(optimizer, [weight], mode)
    step(1.0)
    before = snapshot(optimizer.variables)
    step(np.inf)
    assert_same_bits(snapshot(optimizer.variables), before)


@pytest.mark.parametrize(
    "clip", [{}, {"clipvalue": 1.0}, {"global_clipnorm": 1.0, "skip_nonfinite": False}]
)
def test_without_a_reason_to_skip_nan_is_not_hidden(clip, implementation):
    weight, optimizer = tf.Variable(1.0), fo.FusedSGD(implementation=implementation, **clip)
    stepper(optimizer, [weight])(np.nan)
    assert np.isnan(weight.numpy())
    assert (optimizer.grad_norm is None) == ("global_clipnorm" not in clip)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("wrap", [keras.optimizers.LossScaleOptimizer, lambda inner: inner])
def test_mixed_float16_matches_stock_keras(wrap, mode):
    keras.config.set_dtype_policy("mixed_float16")
    ours, stock = (small_model(keras.regularizers.L2(0.1)) for _ in range(2))
    inner = fo.FusedSGD(0.05, 0.9)
    fit(ours, wrap(inner), mode, epochs=1)
    fit(stock, keras.optimizers.SGD(0.05, 0.9), mode, epochs=1)
    assert ours.optimizer.inner_optimizer is inner
    assert int(inner.iterations) == int(stock.optimizer.iterations) > 0
    assert_close(ours.weights, stock.weights)
    is_ours = isinstance(ours.optimizer, fo.LossScaleOptimizer)
    assert ("fused" in inner.summary(None)) == (is_ours and mode != "eager")


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_the_master_follows_an_assignment_element_by_element(dtype, implementation, mode):
    weight = keras.Variable([1.0, 1.0], dtype=dtype)
    optimizer = fo.FusedSGD(1.0, implementation=implementation)
    step = stepper(optimizer, [weight], mode)
    step([2**-13, 2**-13])
    weight.assign([1.0, 4.0])
    step([2**-13, 2**-13])
    master = optimizer._engine.state.replicas[0].parameters[0].master
    assert master.numpy().tolist() == [1 - 2**-12, 4 - 2**-13]


@pytest.mark.parametrize("dtype", [tf.float16, tf.bfloat16])
def test_every_16_bit_value_is_read_and_rounded_as_tensorflow_does(dtype):
    values = tf.cast(tf.bitcast(tf.cast(tf.range(2**16), tf.uint16), dtype), tf.float32).numpy()
    values = values[np.isfinite(values) & (np.abs(values) > 1e-30) & (np.abs(values) < 1e30)]
    ordered = np.sort(values)
    halfway = ordered[:-1] / 2 + ordered[1:] / 2
    targets = np.concatenate(
        [values, halfway, np.nextafter(halfway, 0), [7e4, -7e4]], dtype="float32"
    )
    rounded, read = tf.Variable(tf.zeros(len(targets), dtype)), tf.Variable(tf.zeros(len(values)))
    fo.FusedSGD(1.0).apply([tf.constant(-targets)], [rounded])
    with_itself = tf.Variable(tf.cast(values, dtype))
    optimizer = fo.FusedSGD(0.0, use_ema=True)
    optimizer.apply([tf.zeros_like(with_itself), tf.zeros_like(read)], [with_itself, read])
    np.testing.assert_array_equal(
        tf.cast(rounded, tf.float32), tf.cast(tf.cast(targets, dtype), tf.float32)
    )
    assert_same_bits([optimizer.variables[2]], [values])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("policy", ["float32", "bfloat16"])
@pytest.mark.parametrize("swap_on_epoch", [False, True])
def test_our_swap_leaves_training_exactly_as_it_was(policy, swap_on_epoch):
    keras.config.set_dtype_policy(policy)
    models = small_model(), small_model()
    histories = [
        fit(model, fo.FusedAdam(0.01, use_ema=True), validation_split=0.25, callbacks=callbacks)
        for model, callbacks in zip(models, ([fo.SwapEMAWeights(swap_on_epoch)], []), strict=True)
    ]
    assert_same_bits(models[0].weights, models[1].weights)
    assert histories[0]["loss"] == histories[1]["loss"]
    assert histories[0]["val_loss"] != histories[1]["val_loss"]


@pytest.mark.long
def test_both_swaps_work_on_both_kinds_of_optimizer():
    losses = [
        fit(small_model(), cls(0.05, use_ema=True), validation_split=0.25, callbacks=[swap()])
        for cls in (keras.optimizers.SGD, fo.FusedSGD)
        for swap in (keras.callbacks.SwapEMAWeights, fo.SwapEMAWeights)
    ]
    assert_close([each["val_loss"] for each in losses[1:]], [losses[0]["val_loss"]] * 3)
    with pytest.raises(ValueError, match="use_ema=True"):
        fit(small_model(), fo.FusedSGD(), validation_split=0.25, callbacks=[fo.SwapEMAWeights()])


@pytest.mark.parametrize(
    ("options", "name"),
    [
        ({"inner_optimizer": "adam"}, "inner_optimizer"),
        ({"inner_optimizer": fo.FusedSGD(skip_nonfinite=False)}, "skip_nonfinite"),
        ({"initial_scale": 0.5}, "min_scale"),
        ({"dynamic_growth_steps": 0}, "dynamic_growth_steps"),
    ],
)
def test_a_bad_argument_of_the_wrapper_is_named(options, name):
    with pytest.raises(ValueError, match=name):
        fo.LossScaleOptimizer(**{"inner_optimizer": fo.FusedSGD(), **options})
