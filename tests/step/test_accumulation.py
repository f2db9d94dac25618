import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    assert_close,
    fit,
    in_mode,
    native_in_each_mode_and_portable,
    on_replicas,
    operations,
    small_model,
    stepper,
)


class Recomputed(keras.layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return keras.remat(self.inner)(x)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("cls", [fo.FusedAdamW, fo.FusedLAMB, fo.FusedLARS])
def test_a_window_gives_the_large_batch(cls, mode):
    small, large = (small_model(keras.regularizers.L1L2(0.01, 0.1)) for _ in range(2))
    options = {"weight_decay": 0.1, "global_clipnorm": 0.5}
    fit(small, fo.LossScaleOptimizer(cls(gradient_accumulation_steps=4, **options)), mode, 3, 4)
    fit(large, cls(**options), mode, 3, 16)
    assert int(small.optimizer.iterations) == 6
    assert_close(small.weights, large.weights)


def test_a_variable_without_a_gradient_in_the_window_is_not_constrained(mode):
    weights = [tf.Variable(4.0, constraint=lambda value: value / 2) for _ in range(2)]
    step = stepper(fo.FusedSGD(1.0, gradient_accumulation_steps=2), weights, mode)
    step(2.0, None)
    step(2.0, None)
    assert [float(weight) for weight in weights] == [1, 4]


def test_a_saved_window_knows_which_variables_had_a_gradient(tmp_path):
    def run():
        weights = [keras.Variable(1.0) for _ in range(3)]
        optimizer = fo.FusedSGD(1.0, weight_decay=0.5, gradient_accumulation_steps=2)
        optimizer.build(weights)
        return weights, stepper(optimizer, weights), tf.train.Checkpoint(optimizer=optimizer)

    _, step, checkpoint = run()
    step(0.0, 0.0, None)
    saved = checkpoint.write(str(tmp_path / "window"))
    weights, step, checkpoint = run()
    checkpoint.read(saved)
    step(0.0, None, None)
    assert [float(weight) for weight in weights] == [0.5, 0.5, 1]


@pytest.mark.sweep(1)
def test_with_recomputation(mode):
    plain, inner = (small_model(keras.regularizers.L2(0.1)) for _ in range(2))
    recomputed = keras.Sequential([keras.Input((6,)), Recomputed(inner)])
    fit(recomputed, fo.FusedLAMB(0.01, gradient_accumulation_steps=2), mode)
    fit(plain, fo.FusedLAMB(0.01), mode, batch_size=16)
    assert_close(inner.weights, plain.weights)


def test_a_micro_step_is_one_op_for_all_variables():
    weights = [tf.Variable(tf.ones(3)) for _ in range(9)]
    optimizer = fo.FusedAdam(gradient_accumulation_steps=3)
    ops = operations(tf.function(optimizer.apply), [tf.ones(3)] * 9, weights)
    assert ops.count("FusedOptAccumulate") == ops.count("FusedOptUpdate") == 1
    assert "If" not in ops


_IDS, _MASKS = np.array([[0, 1], [1, 2], [2, 0]]), np.float32([[1, 1], [0, 0], [1, 0]])


def _masked_mean(kernel, table, ids, mask):
    values = tf.reduce_sum(tf.gather(table, ids) * kernel, axis=1)
    return tf.reduce_sum(tf.square(values) * mask) / tf.reduce_sum(mask)


def _kernel_and_table():
    kernel = keras.Variable([1.0, -2.0])
    kernel.regularizer = keras.regularizers.L2(0.25)
    return [kernel, keras.Variable(np.arange(6, dtype="float32").reshape(3, 2))]


def _gradients(weights, ids, mask, replicas=1):
    with tf.GradientTape() as tape:
        loss = _masked_mean(*(each.value for each in weights), ids, mask)
        loss = (loss + weights[0].regularizer(weights[0])) / replicas
    return tape.gradient(loss, weights)


def _after_the_large_batch():
    weights = _kernel_and_table()
    keras.optimizers.SGD(0.1).apply(_gradients(weights, _IDS.ravel(), _MASKS.ravel()), weights)
    return weights


@pytest.mark.sweep(4)
@native_in_each_mode_and_portable
@pytest.mark.parametrize("order", [(0, 1, 2), (1, 0, 2), (0, 2, 1)], ids=str)
def test_a_mean_over_nothing_adds_nothing_to_its_window(order, implementation, mode):
    weights = _kernel_and_table()
    optimizer = fo.FusedSGD(0.1, gradient_accumulation_steps=3, implementation=implementation)

    def step(ids, mask):
        optimizer.apply(_gradients(weights, ids, mask), weights, count=tf.reduce_sum(mask))

    step = in_mode(mode, step)
    for each in order:
        step(tf.constant(_IDS[each]), tf.constant(_MASKS[each]))
    assert_close(weights, _after_the_large_batch())


def test_a_mean_over_nothing_on_one_replica_adds_nothing(mirrored):
    with mirrored.scope():
        weights, optimizer = _kernel_and_table(), fo.FusedSGD(0.1, gradient_accumulation_steps=2)

    def step(ids, mask):
        optimizer.apply(_gradients(weights, ids, mask, 2), weights, count=tf.reduce_sum(mask))

    for batch in ([0, 1], [1, 2]):
        parts = (on_replicas(mirrored, list(map(tf.constant, a[batch]))) for a in (_IDS, _MASKS))
        mirrored.run(step, tuple(parts))
    assert_close(weights, _after_the_large_batch())


def test_a_mean_over_nothing_leaves_an_overwritten_variable_its_largest_value():
    largest, optimizer = keras.Variable([0.0, 0.0]), fo.FusedSGD(gradient_accumulation_steps=2)
    largest.overwrite_with_gradient = True
    optimizer.apply([tf.constant([1.0, 2.0])], [largest], count=1)
    optimizer.apply([tf.constant([np.nan, 3.0])], [largest], count=0)
    assert_close([largest], [[1, 3]])
