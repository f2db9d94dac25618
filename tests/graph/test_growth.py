import keras
import pytest
import tensorflow as tf
from keras import ops

from tf_fusedopt._graph.growth import is_summed

LOSSES = {
    "mean": (lambda y: ops.mean(y), False),
    "sum": (lambda y: ops.sum(y), True),
    "mean_of_rows": (lambda y: ops.mean(ops.sum(y, 1)), False),
    "sum_of_rows": (lambda y: ops.sum(ops.mean(y, 1)), True),
    "sum_of_column_means": (lambda y: ops.sum(ops.mean(y, 0)), False),
    "over_the_batch": (lambda y: ops.sum(y) / ops.cast(ops.shape(y)[0], "float32"), False),
    "each_over_the_batch": (lambda y: ops.sum(y / ops.cast(tf.size(y), "float32")), False),
    "over_the_width": (lambda y: ops.sum(y) / ops.cast(tf.shape(y)[1], "float32"), True),
    "over_the_global_batch": (lambda y: tf.nn.compute_average_loss(y, global_batch_size=8), True),
    "masked": (
        lambda y: ops.sum(y * y) / ops.maximum(ops.sum(ops.cast(y > 0, "float32")), 1),
        False,
    ),
    "root": (lambda y: ops.sqrt(ops.mean(y)), False),
    "dice": (lambda y: keras.losses.dice(y, y), False),
    "kerass_own": (lambda y: keras.losses.MeanSquaredError()(y, 2 * y), False),
    "kerass_sum": (lambda y: keras.losses.MeanSquaredError("sum")(y, 2 * y), True),
    "eager_only": (lambda y: y.numpy().mean(), False),
}


@pytest.mark.parametrize("name", LOSSES)
def test_a_scalar_loss_is_told_to_be_a_sum_or_a_mean(name):
    loss, expected = LOSSES[name]
    assert is_summed(loss, tf.ones([4, 3])) == expected
