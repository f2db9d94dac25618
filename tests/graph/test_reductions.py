import keras
import pytest
import tensorflow as tf
from keras import ops

from tf_fusedopt._graph.reductions import kind_of

LOSSES = {
    "MEAN": [
        lambda y: 0.5 * ops.mean(ops.sum(y, 1)) + ops.mean(y * y) + 1,
        lambda y: ops.sum(ops.mean(y, 0)),
        lambda y: ops.sum(y) / ops.cast(ops.shape(y)[0], "float32"),
        lambda y: keras.losses.MeanSquaredError()(y, 2 * y),
        lambda y: keras.losses.BinaryCrossentropy()(y, y),
        lambda y: keras.losses.CategoricalCrossentropy(label_smoothing=0.1)(y, y),
        lambda y: keras.losses.Huber()(y, 2 * y),
        lambda y: keras.losses.SparseCategoricalCrossentropy(True)(y[:, 0], y),
        lambda y: ops.mean(ops.softmax(y)[:, 1:] - y[..., :-1]) + ops.mean(ops.cumsum(y, 1)),
        lambda y: ops.mean(tf.reshape(y @ tf.ones([3, 4]), [-1, 2])),
        lambda y: ops.mean(tf.gather([1.0, 2.0, 3.0], tf.argmax(y, 1)) * y[:, 0]),
    ],
    "SUM": [
        lambda y: ops.sum(ops.mean(y, 1)) - ops.sum(y),
        lambda y: ops.sum(y) / ops.cast(tf.shape(y)[1], "float32"),
        lambda y: tf.nn.compute_average_loss(y, global_batch_size=8),
        lambda y: keras.losses.MeanSquaredError("sum")(y, 2 * y),
    ],
    "OTHER": [
        lambda y: ops.sum(y * y) / ops.sum(ops.cast(y > 0, "float32")),
        lambda y: ops.sqrt(ops.mean(y)),
        lambda y: 1 / ops.mean(y),
        lambda y: ops.sum(y) + 1,
        lambda y: ops.mean(y) + 1e-6 * ops.sum(y),
        lambda y: ops.mean((y - ops.mean(y, 0)) ** 2),
        lambda y: ops.mean(y @ ops.transpose(y)),
        lambda y: ops.mean(ops.cumsum(y, 0)),
        lambda y: ops.sum(y / ops.cast(tf.size(y), "float32")),
        lambda y: tf.einsum("bi,bi->", y, y),
        lambda y: ops.sum(ops.softmax(y[:, 0])),
        lambda y: ops.mean(y[1:] - y[:-1]),
        lambda y: ops.mean(y[:, 0][..., 1:]),
        lambda y: ops.mean(y * y[::-1]),
        lambda y: ops.mean(y[::2]),
        lambda y: ops.mean(y * tf.random.shuffle(y)),
        lambda y: ops.mean(y * tf.gather(y, tf.argmax(y, 1))),
        lambda y: ops.mean(ops.max(tf.reshape(y, [-1, 2]), 1)),
        lambda y: ops.mean(tf.concat([y, tf.ones([1, 3])], 0)),
        lambda y: ops.mean(y * y[:, 0]),
        lambda y: ops.mean(y[:, 0] * tf.cast(tf.range(tf.shape(y)[0]), "float32")),
        lambda y: ops.sum(y) / tf.cast(tf.shape(y)[0] - 1, "float32"),
        lambda y: ops.sum(y) / tf.cast(tf.shape(y)[-2] * tf.shape(y)[0], "float32"),
        lambda y: tf.cast(tf.cast(ops.sum(y), "int32"), "float32"),
        lambda y: ops.mean(tf.custom_gradient(lambda x: (x, lambda g: g[::-1]))(y)),
        lambda y: y.numpy().mean(),
        tf.function(lambda y: tf.reduce_sum(y), autograph=False),
    ],
}


@pytest.mark.parametrize("kind", LOSSES)
def test_only_a_plain_sum_or_mean_is_taken_for_one(kind):
    kinds = [kind_of(loss, tf.ones([4, 3])).name for loss in LOSSES[kind]]
    assert kinds == [kind] * len(kinds)
