"""`fit` with XLA on a world of worlds.py, beside the same run without it."""

import functools
from unittest import mock

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests.distribution.scenarios import case_of_loss, compiled, normalized, scenario
from tests.helpers import assert_close, copies, regression_data, small_model, snapshot
from tf_fusedopt._distributed import xla

UNDER_A_STRATEGY = []


class OnlyUnderXla(keras.layers.Layer):
    """Both of its passes read past an end. XLA clamps, where a CPU raises and a GPU gives zeros."""

    def __init__(self, **options):
        super().__init__(**options)
        self.supports_masking = True

    def call(self, x):
        def same(value):
            return tf.gather(value[None], 1)

        return tf.custom_gradient(lambda value: (same(value), same))(x)

    def compute_output_shape(self, shape):
        return shape


def ending_in(cls, build):
    model = build()
    inputs = model.inputs[0] if model.built else keras.Input((6,))
    outputs = [cls(name=f"end{i}")(each) for i, each in enumerate(tf.nest.flatten(model(inputs)))]
    return keras.Model(inputs, outputs if len(outputs) > 1 else outputs[0])


def only_under_xla(model):
    return ending_in(OnlyUnderXla, lambda: model)


def check_fit(
    world, optimizer, loss, build, data, batch, in_clusters=False, tolerance=1e-5, **options
):
    """Returns both models. The compiled one would fail without XLA."""
    models, results = [], []
    clusters = mock.patch.object(xla, "_run_in_clusters", wraps=xla._run_in_clusters)
    with clusters as run_in_clusters:
        for jit_compile in (False, True):
            last = OnlyUnderXla if jit_compile else keras.layers.Identity
            own = functools.partial(ending_in, last, build)
            model = compiled(world, optimizer, loss, own, jit_compile=jit_compile, **options)
            history = world.fit(model, data, batch).history
            weights = [copy for each in model.weights for copy in copies(each)]
            models.append(model)
            logs = np.nan_to_num([history[name] for name in sorted(history)], posinf=0)
            results.append([*weights, logs, model.optimizer.iterations])
    assert_close(results[1], results[0], tolerance)
    assert model.jit_compile
    assert run_in_clusters.called == in_clusters
    world.assert_alike(model.trainable_weights)
    return models


def with_random_layers():
    keras.utils.set_random_seed(0)
    layers = keras.layers
    hidden = layers.Dense(7, "tanh", kernel_regularizer="l2")
    noisy = layers.Dropout(0.4), layers.GaussianNoise(0.3), layers.BatchNormalization()
    return keras.Sequential([keras.Input((6,)), hidden, *noisy, layers.Dense(2)])


@scenario(UNDER_A_STRATEGY)
def a_model_with_state_and_metrics(world):
    """The last batch leaves a replica without a sample."""
    data = regression_data(17)
    optimizer = functools.partial(fo.FusedSGD, 0.1, 0.9, global_clipnorm=0.5)
    models = check_fit(world, optimizer, "mse", with_random_layers, data, 8, metrics=["mae"])
    assert "fused  " in models[1].optimizer.summary(None)
    x, y = data[0][:7], data[1][:7]
    assert_close(*([*m.evaluate(x, y, 8, verbose=0), m.predict(x, 8, verbose=0)] for m in models))


def with_a_mask_that_has_the_outputs_shape():
    keras.utils.set_random_seed(0)
    tokens = keras.Input((3,), dtype="int32")
    x = keras.layers.Embedding(5, 2, mask_zero=True)(tokens)
    branch = keras.layers.Dropout(0.2)(keras.layers.Dense(2)(x))
    return keras.Model(tokens, keras.layers.Add()([x, branch]))


@scenario(UNDER_A_STRATEGY)
def masks_tables_and_a_window_with_an_overflow(world):
    random = np.random.default_rng(0)
    x, y = random.integers(0, 5, (30, 3)), np.float32(random.normal(size=(30, 3, 2)))
    x[5], y[5] = 1, np.inf

    def optimizer():
        return fo.LossScaleOptimizer(fo.FusedSGD(0.1, gradient_accumulation_steps=2), 8)

    _, model = check_fit(world, optimizer, "mse", with_a_mask_that_has_the_outputs_shape, (x, y), 5)
    assert snapshot([model.optimizer.iterations, model.optimizer.dynamic_scale]) == [2, 4]


@scenario(UNDER_A_STRATEGY, "scalar_mean", "scalar_sum", "mean_and_sum", "weights", "added")
def a_loss_on_uneven_parts(world, case):
    check_fit(world, lambda: fo.FusedSGD(0.1), *case_of_loss(case), 2)


def with_a_mask_from_its_weights():
    keras.utils.set_random_seed(0)
    layers = keras.layers.Dense(1, "relu"), keras.layers.Masking(), keras.layers.Dense(2)
    return keras.Sequential([keras.Input((3, 2)), *layers])


def with_an_averaged_variable():
    class Averaging(keras.layers.Layer):
        def build(self, shape):
            self.level = self.add_weight((), "zeros", trainable=False, aggregation="mean")

        def call(self, x):
            self.level.assign(tf.reduce_mean(x))
            return x

    return keras.Sequential([keras.Input((6,)), *small_model().layers, Averaging()])


@scenario(UNDER_A_STRATEGY, "synchronized", "whole_batch", "late_mask", "averaged")
def collectives_inside_the_passes(world, case):
    """Its batches have one size, as TensorFlow compiles a cluster only for a size that recurs."""
    x, y = regression_data(14)
    loss, build, data = {
        "synchronized": ("mse", normalized, (x, y)),
        "whole_batch": case_of_loss("scalar_root"),
        "late_mask": ("mse", with_a_mask_from_its_weights, [x.reshape(-1, 3, 2)] * 2),
        "averaged": ("mse", with_an_averaged_variable, (x, y)),
    }[case]
    check_fit(world, fo.FusedSGD, loss, build, data, 7, in_clusters=True)


EXCHANGES = {
    "sharded": lambda: fo.FusedAdamW(0.01, epsilon=1e-3, shard_state=True),
    "lamb": lambda: fo.DistributedFusedLAMB(0.01, epsilon=1e-3),
    "dgc": lambda: fo.DGCMomentum(sparsity=0.8, min_size=20),
    "quantized": lambda: fo.FusedSGD(0.01, exchange=fo.Quantized(8)),
    "local": lambda: fo.FusedSGD(0.01, exchange=fo.LocalUpdates(2, 0.0)),
}


@scenario(UNDER_A_STRATEGY, *EXCHANGES)
def an_exchange(world, case):
    def build():
        keras.utils.set_random_seed(0)
        hidden = keras.layers.Dense(200, "tanh", kernel_regularizer="l2")
        return keras.Sequential([keras.Input((6,)), hidden, keras.layers.Dense(2)])

    check_fit(world, EXCHANGES[case], "mse", build, regression_data(24), 8)


@scenario(UNDER_A_STRATEGY)
def mixed_float16(world):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = regression_data(24)
    x[15] = np.inf
    data, optimizer = (x / 10, y / 100), functools.partial(fo.FusedSGD, 0.1)
    models = check_fit(world, optimizer, "mse", small_model, data, 8, tolerance=1e-3)
    assert snapshot([each.optimizer.dynamic_scale for each in models]) == [2**14] * 2


@scenario(UNDER_A_STRATEGY)
def the_first_process_alone_cannot_compile(world):
    """The others' collectives must still meet its own."""

    class Logging(keras.Sequential):
        def train_step(self, data):
            if world.process == 0:
                tf.py_function(lambda: None, [], [])
            return super().train_step(data)

    (loss, build, data), weights = case_of_loss("mask"), []
    for jit_compile in (False, True):
        model = compiled(
            world, fo.FusedSGD, loss, lambda: Logging(build().layers), jit_compile=jit_compile
        )
        world.fit(model, data, 4, epochs=2)
        weights.append(model.get_weights())
    assert_close(*weights)
    assert model.jit_compile == (world.process > 0)
