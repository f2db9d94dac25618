import keras
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_close, fit, operations, small_model, stepper


class Recomputed(keras.layers.Layer):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def call(self, x):
        return keras.remat(self.inner)(x)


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
