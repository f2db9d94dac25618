"""What every kind of distribution must do. Each scenario takes a world of worlds.py.

The reference is one device on the whole batch. Horovod's `Average` gives each rank the same weight,
so where the parts differ in size, its reference is the mean of one device's steps on each part.
"""

import functools

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from examples.ademamix import AdEMAMix
from tests.helpers import assert_close, assert_same_bits, regression_data, small_model, snapshot
from tests.own_rules import RowScaled

EVERYWHERE, WITH_SHARED_BATCHES, BETWEEN_PROCESSES = [], [], []


def scenario(group, *cases):
    def register(function):
        for case in cases or [None]:
            bound = function if case is None else functools.partial(function, case=case)
            group.append(pytest.param(bound, id="-".join(filter(None, [function.__name__, case]))))

    return register


def compiled(world, optimizer, loss="mse", build=small_model, **options):
    with world.scope():
        model = build()
        model.compile(world.distributed(optimizer()), loss, **options)
    return model


def on_one_device(optimizer, data, batch, loss="mse", build=small_model, epochs=1):
    model = build()
    model.compile(optimizer(), loss, run_eagerly=True)
    options = {"verbose": 0, "shuffle": False, "sample_weight": [*data, None][2]}
    return model, model.fit(*data[:2], batch, epochs, **options).history["loss"]


OPTIMIZERS = {
    "clip": lambda **more: fo.FusedLAMB(0.01, weight_decay=0.1, global_clipnorm=0.5, **more),
    "stock_clip": lambda: keras.optimizers.SGD(0.1, 0.9, global_clipnorm=0.1),
    "own_rule": lambda shards=True: AdEMAMix(0.01, epsilon=0.01, shard_state=shards, clipnorm=0.5),
    "owners": lambda: fo.Muon(0.01, epsilon=0.01, ns_dtype="float32", global_clipnorm=0.5),
    "own_owners": lambda shards=True: RowScaled(0.01, epsilon=0.01, shard_state=shards),
}


@scenario(EVERYWHERE, *OPTIMIZERS)
def fit_matches_one_device(world, case):
    build, data = functools.partial(small_model, "l2"), regression_data(24)
    model = compiled(world, OPTIMIZERS[case], build=build)
    history = world.fit(model, data, 8, 2).history
    whole = functools.partial(OPTIMIZERS[case], *[False] * case.startswith("own_"))
    expected, losses = on_one_device(whole, data, 8, build=build, epochs=2)
    assert_close([*model.weights, history["loss"]], [*expected.weights, losses])
    world.assert_alike(model.weights)


MONITORED = {
    "all_reduce": lambda: fo.FusedAdam(0.01, epsilon=0.01, global_clipnorm=0.5),
    "owners": OPTIMIZERS["owners"],
    "sharded": functools.partial(fo.FusedLAMB, 0.01, clipnorm=0.5, shard_state=True),
    "sharded_owners": functools.partial(fo.Muon, 0.01, ns_dtype="float32", shard_state=True),
    "sharded_unmeasured": functools.partial(fo.FusedSGD, skip_nonfinite=False, shard_state=True),
    "quantized": functools.partial(fo.FusedSGD, exchange=fo.Quantized(), clipnorm=0.5),
}
# These clip or update before they communicate, so the monitor has one replica's own gradients.
MONITORED_ALONE = {
    "local": lambda: fo.FusedSGD(global_clipnorm=0.01, exchange=fo.LocalUpdates(2)),
    "dgc": lambda: fo.DGCMomentum(0.01, sparsity=[0.5], min_size=10, global_clipnorm=0.01),
    "clips_first": lambda: fo.DistributedFusedLAMB(
        global_clipnorm=0.01, clip_after_allreduce=False
    ),
}


@scenario(EVERYWHERE, *MONITORED, *MONITORED_ALONE)
def a_monitor_in_one_process_changes_no_bit(world, case):
    data, monitor = regression_data(24), fo.GradientMonitor(per_variable=True)
    plain, watched = (compiled(world, (MONITORED | MONITORED_ALONE)[case]) for _ in range(2))
    world.fit(plain, data, 8, 2)
    logs = world.fit(watched, data, 8, 2, [monitor] * (world.process == 0)).history
    assert_same_bits(watched.weights, plain.weights)
    if world.process > 0:
        return
    norms = np.array([series["grad_norm"] for series in monitor.history.values()])
    assert_close([logs["grad_norm"]], [np.linalg.norm(norms, axis=0).reshape(2, 3).mean(axis=1)])
    samples = 8 if case in MONITORED else 8 // world.size
    model = small_model()
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(data[0][:samples]) - data[1][:samples]) ** 2)
    assert_close(norms[:, 0], list(map(tf.norm, tape.gradient(loss, model.weights))))
    assert case in MONITORED or logs["clipped"] == [1, 1]


@scenario(BETWEEN_PROCESSES)
def a_monitor_may_join_one_process_later(world):
    data, monitor = regression_data(24), fo.GradientMonitor()
    model = compiled(world, MONITORED["all_reduce"])
    world.fit(model, data, 8)
    logs = world.fit(model, data, 8, 1, [monitor] * (world.process == 0)).history
    assert ("grad_norm" in logs) == (world.process == 0)
    world.assert_alike(model.weights)


class Added(keras.layers.Layer):
    def call(self, x):
        self.add_loss(keras.ops.mean(x**2))
        return x


def two_heads():
    model = small_model()
    return keras.Model(model.inputs[0], [model.outputs[0], model.outputs[0] * 2])


def with_a_mask():
    keras.utils.set_random_seed(0)
    table = keras.layers.Embedding(5, 2, mask_zero=True)
    return keras.Sequential([keras.Input((3,), dtype="int32"), table])


def across_the_batch(y_true, y_pred):
    return tf.reduce_sum(tf.nn.softmax(y_true[:, 0]) * tf.nn.log_softmax(y_pred[:, 0]))


def case_of_loss(case):
    (x, y), mse = regression_data(3), keras.losses.MeanSquaredError
    tokens = np.array([[1, 2, 3], [4, 0, 0], [2, 2, 2]]), np.ones((3, 3, 2), "float32")
    return {
        "mean": ("mse", small_model, (x, y)),
        "scalar_root": (lambda a, b: tf.sqrt(mse()(a, b)), small_model, (x, y)),
        "scalar_mean": (lambda a, b: tf.reduce_mean(abs(a - b)) + mse()(a, b), small_model, (x, y)),
        "scalar_sum": (lambda a, b: tf.reduce_sum((a - b) ** 2) / 3, small_model, (x, y)),
        "scalar_across": (across_the_batch, small_model, (x, y)),
        "scalar_weights": (lambda a, b: mse()(a, b), small_model, (x, y, np.float32([1, 2, 9]))),
        "scalar_mask": (lambda a, b: mse()(a, b), with_a_mask, tokens),
        "mean_and_sum": ([mse(), mse("sum")], two_heads, (x, [y, y])),
        "mask": ("mse", with_a_mask, tokens),
        "weights": (mse("mean_with_sample_weight"), small_model, (x, y, np.float32([1, 2, 9]))),
        "added": ("mse", lambda: keras.Sequential([*small_model("l2").layers, Added()]), (x, y)),
    }[case]


@scenario(
    EVERYWHERE,
    "mean",
    "scalar_mean",
    "scalar_sum",
    "scalar_root",
    "mean_and_sum",
    "mask",
    "weights",
)
def a_batch_is_split_2_and_1(world, case):
    (loss, build, data), sgd = case_of_loss(case), functools.partial(fo.FusedSGD, 0.5)
    model = compiled(world, sgd, loss, build)
    logged = world.fit(model, data, 4).history["loss"]
    parts = [slice(3)] if world.splits_global_batch else [slice(2), slice(2, 3)]
    results = []
    for part in parts:
        own = [tf.nest.map_structure(lambda array, part=part: array[part], each) for each in data]
        alone, losses = on_one_device(sgd, own, 4, loss, build)
        results.append([*alone.get_weights(), losses])
    assert_close(
        [*model.weights, logged], [np.mean(each, 0) for each in zip(*results, strict=True)]
    )


@scenario(WITH_SHARED_BATCHES, "scalar_across", "scalar_weights", "scalar_mask")
def a_scalar_loss_sees_the_whole_batch(world, case):
    (loss, build, data), sgd = case_of_loss(case), functools.partial(fo.FusedSGD, 0.5)
    model = compiled(world, sgd, loss, build)
    logged = world.fit(model, data, 4).history["loss"]
    expected, losses = on_one_device(sgd, data, 4, loss, build)
    assert_close([*model.weights, logged], [*expected.weights, losses])


@scenario(WITH_SHARED_BATCHES, "added", "scalar_root", "mean_and_sum", "mask")
def a_replica_gets_no_sample(world, case):
    (loss, build, data), sgd = case_of_loss(case), functools.partial(fo.FusedSGD, 0.1)
    model = compiled(world, sgd, loss, build, run_eagerly=case == "mean_and_sum")
    logged = world.fit(model, data, 2).history["loss"]
    expected, losses = on_one_device(sgd, data, 2, loss, build)
    assert_close([*model.weights, logged], [*expected.weights, losses])
    assert_close(*([each.evaluate(*data, 2, verbose=0)] for each in (model, expected)))


@scenario(WITH_SHARED_BATCHES)
def a_window_with_uneven_parts_matches_the_large_batch(world):
    """Its second micro-batch is shared out as 3 and 2."""
    lamb, data = OPTIMIZERS["clip"], regression_data(13)
    model = compiled(world, lambda: lamb(gradient_accumulation_steps=2))
    world.fit(model, data, 8)
    assert_close(model.weights, on_one_device(lamb, data, 13)[0].weights)


@scenario(WITH_SHARED_BATCHES)
def a_loss_may_be_computed_in_an_inner_function(world):
    class Compiling(keras.Sequential):
        def train_step(self, data):
            @tf.function(jit_compile=True)
            def gradients(x, y):
                with tf.GradientTape() as tape:
                    loss = self.compute_loss(x, y, self(x))
                return tape.gradient(loss, self.weights)

            self.optimizer.apply(gradients(*data), self.weights)
            return {}

    loss, data = case_of_loss("scalar_mean")[0], regression_data(8)
    model = compiled(world, fo.FusedSGD, loss, lambda: Compiling(small_model().layers))
    world.fit(model, data, 8)
    assert_close(model.weights, on_one_device(fo.FusedSGD, data, 8, loss)[0].weights)


def normalized(synchronized=True):
    keras.utils.set_random_seed(0)
    layer = keras.layers.BatchNormalization(synchronized=synchronized)
    return keras.Sequential([keras.Input((6,)), keras.layers.Dense(2, "tanh"), layer])


@scenario(EVERYWHERE)
def synchronized_layers_see_the_whole_batch(world):
    model = compiled(world, fo.FusedSGD, build=normalized)
    world.fit(model, regression_data(16), 8)
    expected, _ = on_one_device(fo.FusedSGD, regression_data(16), 8, build=normalized)
    assert_close(model.weights, expected.weights)
    world.assert_alike(model.weights)


@scenario(WITH_SHARED_BATCHES)
def a_replica_without_samples_leaves_its_statistics(world):
    model = compiled(world, fo.FusedSGD, build=lambda: normalized(False))
    world.fit(model, regression_data(1), 8)
    assert all(np.isfinite(each).all() for each in model.get_weights())
    assert snapshot([model.optimizer.iterations, model.optimizer.skipped_steps]) == [1, 0]


@scenario(EVERYWHERE, "fused", "stock")
def all_skip_an_overflow_on_one(world, case):
    keras.config.set_dtype_policy("mixed_float16")
    x, y = regression_data(24)
    x, y = x / 10, y / 100
    x[15] = np.inf
    optimizer = fo.FusedAdam if case == "fused" else keras.optimizers.Adam
    model = compiled(world, optimizer)
    world.fit(model, (x, y), 8)
    assert type(model.optimizer) is fo.LossScaleOptimizer
    assert snapshot([model.optimizer.iterations, model.optimizer.dynamic_scale]) == [2, 2**14]
    assert all(np.isfinite(weight).all() for weight in model.get_weights())
    world.assert_alike(model.weights)


@scenario(EVERYWHERE)
def a_step_that_never_scales_its_loss_is_refused(world):
    class Forgetful(keras.Sequential):
        def train_step(self, data):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(self(data[0]))
            self.optimizer.apply(tape.gradient(loss, self.weights), self.weights)

    keras.config.set_dtype_policy("mixed_float16")
    model = compiled(world, fo.FusedAdam, build=lambda: Forgetful(small_model().layers))
    with pytest.raises(ValueError, match=r"never called `optimizer\.scale_loss"):
        world.fit(model, regression_data(8), 8)


@scenario(EVERYWHERE, "shared", "separate")
def a_backup_resumes_exactly(world, case):
    """With narrow, sharded state, inside a window, and after a swap of the averages."""

    def build():
        keras.utils.set_random_seed(0)
        layers = keras.layers.Dense(700, "tanh"), keras.layers.Dense(2)
        return keras.Sequential([keras.Input((6,)), *layers])

    def run(name, epochs):
        options = {"gradient_accumulation_steps": 2, "accumulator_dtype": "bfloat16"}
        options |= {"use_ema": True, "state_dtype": "int8", "shard_state": case == "separate"}
        if name not in models:
            models[name] = compiled(world, lambda: fo.FusedAdam(**options), build=build)
        folder = world.folder / f"{case}{world.process * (case == 'separate')}"
        callbacks = [fo.SwapEMAWeights(swap_on_epoch=True), slower, world.backup(folder)]
        history = world.fit(models[name], regression_data(24), 8, epochs, callbacks)
        assert callbacks[0].params["epochs"] == epochs  # The backup has undone its change.
        return history.epoch

    def halve(epoch, logs):
        slower.model.optimizer.learning_rate = slower.model.optimizer.learning_rate / 2

    models, slower = {}, keras.callbacks.LambdaCallback(on_epoch_end=halve)
    run("first", 1)
    assert run("resumed", 2) == [1]
    resumed = snapshot(models["resumed"].weights, models["resumed"].optimizer.variables)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(world, "backup", lambda folder: keras.callbacks.Callback())
        assert run("straight", 2) == [0, 1]
    assert_same_bits(
        resumed, snapshot(models["straight"].weights, models["straight"].optimizer.variables)
    )
    assert "int8" in models["resumed"].optimizer.summary(None)


@scenario(BETWEEN_PROCESSES)
def one_process_stops_all(world):
    model, stopping = compiled(world, fo.FusedSGD), keras.callbacks.EarlyStopping("loss", 99)
    assert world.fit(model, regression_data(8), 8, 5, [stopping][world.process :]).epoch == [0, 1]


MISMATCHES = {
    "rate": "differ in their learning rate",
    "weights": "differ in their weights",
    "argument": r"differ in `momentum`: \w+ 0 has 0.5, and \w+ 1 has 0.9",
    "steps": r"differ in the number of steps: \w+ 0 has \[2\], and \w+ 1 has \[3\]",
    "callbacks": "differ in `fit`'s callbacks that communicate",
    "epochs": "differ in `fit` having no epoch left",
    "keras_scale": "gradients alone",
}


@scenario(BETWEEN_PROCESSES, *MISMATCHES)
def a_mismatch_ends_in_an_error_that_names_it(world, case):
    differs = world.process == 1
    options = {"momentum": 0.9 if differs and case == "argument" else 0.5}
    if case == "keras_scale":
        keras.config.set_dtype_policy("mixed_float16")
        options["skip_nonfinite"] = False
    elif case == "steps":
        options["gradient_accumulation_steps"] = 2

    def change(epoch, logs):
        if differs and epoch == 1 and case == "rate":
            model.optimizer.learning_rate = 0.5
        elif differs and epoch == 1 and case == "weights":
            model.set_weights([each + 1 for each in model.get_weights()])
        elif differs and epoch == 1 and case == "steps":
            model.optimizer.variables[0].assign(3)

    callbacks = [keras.callbacks.LambdaCallback(on_epoch_begin=change)]
    callbacks += [world.backup(world.folder / "alone")] * (differs and case == "callbacks")
    with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=MISMATCHES[case]):
        if case == "keras_scale" and not world.splits_global_batch:
            model = small_model()
            model.compile(world.distributed(fo.FusedSGD(**options), auto_scale_loss=False), "mse")
        else:
            model = compiled(world, lambda: fo.FusedSGD(**options))
        first = 2 * (differs and case == "epochs")
        world.fit(model, regression_data(16), 8, 2, callbacks, initial_epoch=first)
    assert list(world.of_each_process(world.process)) == [0, 1]  # They are still in step.
