"""A step with several buckets, and what its graph says of the order of its ops."""

import keras
import numpy as np
import tensorflow as tf

from tests.helpers import awaited_by

LAYERS = 4


def deep_model():
    """The check of the embedding's gradient is the last thing that the backward pass allows."""
    keras.utils.set_random_seed(0)
    dense = [
        keras.layers.Dense(8, "tanh", kernel_regularizer="l2", name=f"layer{i}")
        for i in range(LAYERS)
    ]
    return keras.Sequential(
        [keras.Input((), dtype="int32"), keras.layers.Embedding(9, 8, name="table"), *dense]
    )


def step_of(model, optimizer):
    def step(x):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(model(x) ** 2) + sum(model.losses)
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)

    return step


def batch(seed):
    return tf.constant(np.random.default_rng(seed).integers(0, 9, 4), tf.int32)


def traced(function):
    return tf.function(function, autograph=False).get_concrete_function(
        tf.TensorSpec([None], tf.int32)
    )


def assert_overlaps(graph, collective, replicas=1):
    """Each later layer's bucket is handed over before the first layer's gradients are computed."""
    operations = graph.get_operations()
    collectives = [op for op in operations if op.type == collective and "gradient" not in op.name]
    last = [
        op for op in operations if op.type == "MatMul" and "tape" in op.name and "layer0" in op.name
    ]
    assert len(last) == 2 * replicas
    for operation in last:
        awaited = awaited_by(operation)
        assert not awaited & set(collectives)
        early = [op for op in collectives if not awaited_by(op) & set(last)]
        handed_over = [op for op in early if any(_source(x) & awaited for x in op.inputs)]
        assert len(handed_over) >= LAYERS - 1


def _source(tensor):
    if not tensor.dtype.is_floating:
        return set()
    return {tensor.op} | (_source(tensor.op.inputs[0]) if tensor.op.type == "Identity" else set())
