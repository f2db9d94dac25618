"""Broadcasts, metrics and learning rates."""

import contextlib
import io
import re

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import (
    assert_close,
    assert_same_bits,
    in_mode,
    regression_data,
    rows,
    small_model,
    snapshot,
)
from tests.horovod.on_rank import (
    BATCH,
    RANK,
    assert_alike_on_all_ranks,
    fit_shard,
    fit_whole,
    randomize,
)


class Unbuilt(keras.Model):
    def __init__(self, seed):
        super().__init__()
        self.head = keras.layers.Dense(2, kernel_initializer=keras.initializers.GlorotNormal(seed))

    def call(self, x):
        return self.head(x)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("built_on_root", [False, True])
def test_an_unbuilt_model_is_broadcast_before_its_first_update(built_on_root):
    expected, model = Unbuilt(0), Unbuilt(RANK)
    if built_on_root and RANK == 0:
        model(np.ones((1, 6)))
    fit_whole(expected, fo.FusedSGD(0.1))
    fit_shard(model, hvd.DistributedOptimizer(fo.FusedSGD(0.1)))
    assert_close(model.weights, expected.weights)


def test_a_broadcast_leaves_each_rank_its_residuals_and_accumulators():
    model = randomize(small_model())
    inner = fo.DGCMomentum(sparsity=0.8, min_size=20, gradient_accumulation_steps=3)
    fit_shard(model, hvd.DistributedOptimizer(inner))
    before = snapshot(inner.variables)
    assert hvd.allgather_object(before[2].tobytes()).count(before[2].tobytes()) == 1
    fit_shard(model, epochs=0)
    hvd.broadcast_variables(inner.variables, 0)
    assert_same_bits(inner.variables, before)


@pytest.mark.long
@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_custom_loop_that_broadcasts_after_its_first_step(mode):
    model = randomize(small_model(dtype="bfloat16"))
    model.add(keras.layers.Dropout(0.1))
    optimizer = hvd.DistributedOptimizer(fo.FusedAdamW(0.01 * (RANK + 1), weight_decay=0.5))

    def train(is_first):
        with tf.GradientTape() as tape:
            loss = tf.reduce_sum(model(tf.fill([1, 6], RANK + 1.0)) ** 2)
        optimizer.apply_gradients(
            zip(tape.gradient(loss, model.weights), model.weights, strict=True)
        )
        if is_first:
            hvd.broadcast_variables(model.variables, root_rank=0)
            hvd.broadcast_variables(optimizer.variables, root_rank=0)

    step = in_mode(mode, train)
    for number in range(3):
        step(number == 0)
    assert_alike_on_all_ranks(
        [*model.variables, *optimizer.variables, *optimizer._engine.live_state().by_key().values()]
    )


def test_lists_that_differ_are_refused():
    with pytest.raises(ValueError, match="number of variables to broadcast"):
        hvd.broadcast_variables([tf.Variable(1.0) for _ in range(RANK + 1)], 0)
    with pytest.raises(ValueError, match="`root_rank` is 2"):
        hvd.broadcast_variables([], 2)


def test_an_optimizer_that_is_not_distributed_gets_a_warning():
    with pytest.warns(UserWarning, match="ranks will drift apart"):
        fit_shard(small_model(), fo.FusedSGD(), epochs=0)


def test_metrics_are_averaged():
    expected = fit_whole(small_model(), fo.FusedSGD(), epochs=2)
    extra = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda _, logs: logs.update({f"only{RANK}": 3})
    )
    callbacks = [extra, hvd.callbacks.MetricAverageCallback()]
    history = fit_shard(
        small_model(), hvd.DistributedOptimizer(fo.FusedSGD()), callbacks=callbacks, epochs=2
    )
    assert_close([history["loss"], history[f"only{RANK}"]], [expected["loss"], [3, 3]])


def test_the_warm_up_and_a_schedule_after_it():
    model, rates = small_model(), []
    callbacks = [
        hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=1),
        hvd.callbacks.LearningRateScheduleCallback(0.08, 0.5, start_epoch=1, end_epoch=3),
        keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda *_, **__: rates.append(float(model.optimizer.learning_rate))
        ),
    ]
    history = fit_shard(
        model, hvd.DistributedOptimizer(fo.FusedAdam()), callbacks=callbacks, epochs=4
    )
    assert_close([rates], [[0.05, 0.06, 0.07] + [0.08] * 5 + [0.04] * 8])
    assert_close([history["lr"]], [[0.08, 0.08, 0.04, 0.04]])


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("callback", "rates"),
    [
        (hvd.callbacks.LearningRateWarmupCallback(0.08, warmup_epochs=1), [0.07, 0.08]),
        (
            hvd.callbacks.LearningRateScheduleCallback(0.08, lambda at: 1 - at, 0, 1, False),
            [0.04, 0.02],
        ),
    ],
)
def test_the_rate_arrives_with_several_steps_per_execution(callback, rates):
    model, seen = small_model(), []
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD())
    model.compile(optimizer, "mse", run_eagerly=False, steps_per_execution=3)
    watch = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: seen.append(float(optimizer.learning_rate))
    )
    fit_shard(model, callbacks=[callback, watch], epochs=2)
    assert_close([seen], [rates + rates[-1:] * 2])


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "make",
    [
        lambda: fo.FusedSGD(0.1, 0.9),
        lambda: keras.optimizers.SGD(0.1, 0.9),
        lambda: fo.FusedLARS(0.1, 0.9),
        # With these, RMSprop divides by 1.
        lambda: fo.FusedRMSprop(0.1, rho=1.0, momentum=0.9, epsilon=1.0, centered=True),
        lambda: keras.optimizers.RMSprop(0.1, rho=1.0, momentum=0.9, epsilon=1.0),
    ],
)
def test_momentum_correction_takes_the_rate_out_of_the_momentum(make):
    """DGC's dense updates keep the rate out to begin with."""
    results = []
    for optimizer in (make(), fo.DGCMomentum(0.1, 0.9, rampup_begin_step=99)):
        model = small_model()
        if isinstance(optimizer, fo.FusedLARS):
            optimizer.exclude_from_layer_adaptation(model.weights)
        schedule = hvd.callbacks.LearningRateScheduleCallback(0.1, 0.3, staircase=False)
        fit_shard(model, hvd.DistributedOptimizer(optimizer), callbacks=[schedule])
        results.append(model.weights)
    assert_close(*results)


@pytest.mark.sweep(1)
@pytest.mark.parametrize("epochs", [1.5, 2])
def test_a_verbose_warm_up_reports_its_end_once(epochs):
    warm_up = hvd.callbacks.LearningRateWarmupCallback(0.08, epochs, verbose=1)
    with contextlib.redirect_stdout(io.StringIO()) as output:
        optimizer = hvd.DistributedOptimizer(fo.FusedSGD())
        fit_shard(small_model(), optimizer, callbacks=[warm_up], epochs=3)
    reports = re.findall(r"Epoch (\d): the warm-up has ended", output.getvalue())
    assert reports == (["2"] if RANK == 0 else [])


def test_a_rate_callback_needs_a_rate_that_can_be_set():
    optimizer = hvd.DistributedOptimizer(
        fo.FusedSGD(keras.optimizers.schedules.CosineDecay(0.1, 9))
    )
    with pytest.raises(ValueError, match="whose learning rate is a number"):
        fit_shard(
            small_model(), optimizer, callbacks=[hvd.callbacks.LearningRateWarmupCallback(0.1)]
        )


def in_a_multi_optimizer(body, head):
    optimizer = keras.optimizers.MultiOptimizer(lambda v: head if "head" in v.path else body)
    return hvd.DistributedOptimizer(fo.LossScaleOptimizer(optimizer, 8.0))


class WithTwoOptimizers(keras.Sequential):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((self(data[0]) - data[1]) ** 2)
        weights = [layer.weights for layer in self.layers]
        for optimizer, *own in zip(self.both, tape.gradient(loss, weights), weights, strict=True):
            optimizer.apply(*own)
        return {"loss": loss}


@pytest.mark.long
@pytest.mark.filterwarnings("ignore:The object being serialized includes a `lambda`")
@pytest.mark.parametrize("place", ["multi", "attributes"])
def test_several_rates_keep_their_ratio_also_through_zero(place):
    """DGC's dense updates keep the rate out of the momentum, as the correction does."""
    shares = [0.0, 0.5, 0.75, 1.0, 1.0, 1.0, 0.5, 0.5]
    expected, (x, y) = (
        WithTwoOptimizers([keras.Input((6,)), *small_model().layers]),
        regression_data(4 * BATCH),
    )
    expected.both = [fo.DGCMomentum(0.1, 0.9, rampup_begin_step=99) for _ in range(2)]
    expected.both = list(map(hvd.DistributedOptimizer, expected.both))
    for step, share in list(enumerate(shares))[1:]:  # A rate of 0 leaves no momentum.
        expected.both[0].learning_rate, expected.both[1].learning_rate = 0.02 * share, 0.08 * share
        batch = slice(step % 4 * BATCH, (step % 4 + 1) * BATCH)
        expected.train_step((x[batch], y[batch]))

    model, parts = small_model(), (fo.FusedSGD(0.01, 0.9), keras.optimizers.SGD(0.04, 0.9))
    if place == "multi":
        model.compile(in_a_multi_optimizer(*parts), "mse", run_eagerly=True)
    else:
        model = WithTwoOptimizers([keras.Input((6,)), *model.layers])
        model.both = list(map(hvd.DistributedOptimizer, parts))
        model.compile(run_eagerly=True)
    schedule = hvd.callbacks.LearningRateScheduleCallback(
        0.08, lambda at: shares[round(4 * at)], staircase=False
    )
    history = fit_shard(model, callbacks=[schedule], epochs=2)
    assert_close(model.weights, expected.weights)
    assert_close(
        [history["lr"], [each.learning_rate for each in parts]], [[0.08, 0.04], [0.01, 0.04]]
    )


def test_initial_lr_is_not_taken_for_a_smaller_rate_and_a_schedule_is_left_alone():
    warm_up = hvd.callbacks.LearningRateWarmupCallback(0.01)
    optimizer = in_a_multi_optimizer(fo.FusedSGD(0.01), fo.FusedSGD(0.1))
    with pytest.raises(ValueError, match=r"stands for the largest learning rate, 0\.1,"):
        fit_shard(small_model(), optimizer, callbacks=[warm_up])
    parts = fo.FusedSGD(0.5), fo.FusedSGD(keras.optimizers.schedules.CosineDecay(0.7, 9, 1.0))
    halved = hvd.callbacks.LearningRateScheduleCallback(0.5, lambda _: 0.5)
    fit_shard(small_model(), in_a_multi_optimizer(*parts), "eager", callbacks=[halved])
    assert_close([each.learning_rate for each in parts], [0.25, 0.7])


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("make", "dtype"),
    [
        (lambda: fo.FusedSGD(1.0, 0.9, state_dtype="bfloat16"), "float32"),
        (lambda: fo.FusedSGD(1.0, 0.9, state_dtype="int8"), "float32"),
        (lambda: keras.optimizers.SGD(1.0, 0.9), "bfloat16"),
    ],
)
def test_momentum_correction_reaches_narrow_state(make, dtype):
    """To nearest, each of these ratios would round away."""
    model = keras.Sequential(
        [keras.Input((256,)), keras.layers.Dense(256, None, False, dtype=dtype)]
    )
    optimizer = hvd.DistributedOptimizer(make())
    model.compile(optimizer, "mse")
    gradient = np.random.default_rng(0).uniform(1, 2, (256, 256))
    optimizer.apply([tf.constant(gradient, dtype)], model.weights)
    before = np.mean(snapshot(optimizer.momentums), dtype=np.float64)
    callback = hvd.callbacks.LearningRateScheduleCallback(1.0, 1.0015)
    callbacks = keras.callbacks.CallbackList([callback], model=model)
    callbacks.set_params({"steps": 1})
    callbacks.on_train_begin()
    for epoch in range(1, 21):
        callbacks.on_epoch_begin(epoch)
        callbacks.on_train_batch_begin(0)
        optimizer.iterations.assign_add(1)
    growth = np.mean(snapshot(optimizer.momentums), dtype=np.float64) / before
    assert growth - 1 == pytest.approx(1.0015**20 - 1, rel=0.05)
    assert_alike_on_all_ranks(optimizer.momentums)


def test_momentum_correction_leaves_the_first_lazy_step_its_choice_of_format(monkeypatch):
    monkeypatch.setattr("tf_fusedopt._state.layout.MIN_ELEMENTS_FOR_INT8", 3)
    model = keras.Sequential([keras.Input((6,)), keras.layers.Dense(16, use_bias=False)])
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD(1.0, 0.5, lazy=True, state_dtype="int8"))
    model.compile(optimizer, "mse")
    optimizer.build(model.weights)
    callback = hvd.callbacks.LearningRateScheduleCallback(1.0, 2.0)
    callbacks = keras.callbacks.CallbackList([callback], model=model, steps=1)
    callbacks.on_train_begin()
    for epoch in (1, 2):
        callbacks.on_epoch_begin(epoch)
        callbacks.on_train_batch_begin(0)
        optimizer.apply([rows([0], np.ones((1, 16)))], model.weights)
    assert_close([optimizer.momentums[0][0]], [np.full(16, -6.0)])
