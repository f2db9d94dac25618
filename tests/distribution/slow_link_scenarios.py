"""What `Quantized` and `LocalUpdates` must do in `fit`, on every kind of distribution."""

import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.distribution.exchange_scenario import cases, check_exchange
from tests.distribution.scenarios import compiled, on_one_device
from tests.helpers import (
    as_array,
    assert_close,
    assert_same_bits,
    copies,
    on_replicas,
    regression_data,
    snapshot,
)
from tf_fusedopt._keras.checkpoint.collective import restore_checkpoint, save_checkpoint

ON_SLOW_LINKS = []
PAIRS = cases(["adam", "own"])
KINDS = {"quantized": fo.Quantized(), "local": fo.LocalUpdates(3, 0.9)}


def scenario(*names):
    def register(function):
        for name in names or [None]:
            bound = (lambda world, n=name: function(world, n)) if names else function
            label = "-".join(filter(None, [function.__name__, name]))
            ON_SLOW_LINKS.append(pytest.param(bound, id=label))

    return register


def wide_model(**options):
    keras.utils.set_random_seed(0)
    hidden = keras.layers.Dense(700, "tanh", kernel_regularizer="l2", **options)
    return keras.Sequential([keras.Input((6,)), hidden, keras.layers.Dense(2)])


def everything(model):
    state = [
        copy for entry in model.optimizer._engine.state.tensors.values() for copy in entry.copies
    ]
    kept = [each for each in state if each.shape.rank]  # Not the statistics.
    return [*(copy for each in model.weights for copy in copies(each)), *snapshot(kept)]


@scenario(*PAIRS)
def matches_numpy(world, name):
    check_exchange(world, PAIRS[name])


class Anchored(fo.ElementwiseOptimizer):
    slots = {"copy": fo.Slot(narrow=False, holds_weight=True)}

    @staticmethod
    def formula(step):
        start = tf.where(step.number == 1, step.weight, step.slots["copy"])
        step.slots["copy"] = start - step.rate * step.gradient
        return step.slots["copy"]


class OwnSGD(fo.ElementwiseOptimizer):
    @staticmethod
    def formula(step):
        return step.weight - step.rate * step.gradient


@scenario("kernel", "own_rule")
def a_round_of_one_update_is_the_dense_step(world, name):
    """With a layer's regularizer, which must count once."""
    exchange, data = fo.LocalUpdates(1, 0.0, 1.0, 0.0), regression_data(24)
    rule = fo.FusedSGD if name == "kernel" else OwnSGD
    model = compiled(world, lambda: rule(0.01, exchange=exchange), build=wide_model)
    world.fit(model, data, 12)
    expected, _ = on_one_device(lambda: fo.FusedSGD(0.01), data, 12, build=wide_model)
    assert_close(model.weights, expected.weights)


@scenario()
def what_quantizing_holds_back_is_in_the_residuals(world):
    data = regression_data(12)
    model = compiled(world, lambda: fo.FusedSGD(0.5, exchange=fo.Quantized(2)), build=wide_model)
    world.fit(model, data, 12)
    expected, _ = on_one_device(lambda: fo.FusedSGD(0.5), data, 12, build=wide_model)
    replicas = model.optimizer._engine.state.replicas
    own = [each.parameters[0].exchange_state["gradient_residual"].numpy() for each in replicas]
    held_back = np.concatenate(world.of_each_process(np.array(own))).mean(0)
    assert np.abs(held_back).max() > 1e-3
    assert_close([model.weights[0] - 0.5 * held_back], expected.weights[:1])
    assert_close(model.weights[1::2], expected.weights[1::2])


def _own_step(world, optimizer, weights):
    """`step(gradients)` takes a list for each of all replicas, whose mean the optimizer gets."""
    share = 1 / world.size if world.splits_global_batch else 1

    def apply(gradients):
        optimizer.apply([each * share for each in gradients], weights)

    strategy = world.strategy
    traced = tf.function((lambda g: strategy.run(apply, (g,))) if strategy else apply)

    def step(gradients):
        fed = [[tf.constant(each, tf.float32) for each in replica] for replica in gradients]
        traced(on_replicas(strategy, fed) if strategy else fed[world.process])

    return step


_LIMITS = {"global_clipnorm": 1.0, "clipnorm": 1.0, "clipvalue": 0.05}


def check_spike(world, clip, bits, implementation="auto"):
    """The last replica has it, in one of two matrices. The updates after it are as without it."""
    random = np.random.default_rng(0)
    healthy = random.normal(size=(4, world.size, 2, 32, 32)) / 64 + 1 / 64
    spiked = healthy.copy()
    spiked[0, -1, 0] = random.normal(size=(32, 32)) * 1e4 / 32
    options = {clip: _LIMITS[clip], "implementation": implementation}
    with world.scope():
        weights = [tf.Variable(tf.zeros([32, 32])) for _ in range(2)]
        optimizer = world.distributed(fo.FusedSGD(1.0, **options, exchange=fo.Quantized(bits)))
    step = _own_step(world, optimizer, weights)
    for number, gradients in enumerate(spiked):
        before = np.array(snapshot(weights))
        step(gradients)
        if number > 0:
            mean = gradients.mean(0)
            if clip == "clipvalue":
                expected = np.clip(mean, -_LIMITS[clip], _LIMITS[clip])
            else:
                axes = (1, 2) if clip == "clipnorm" else None
                expected = mean / np.maximum(np.sqrt(np.sum(mean**2, axes, keepdims=True)), 1)
            error = np.linalg.norm(before - snapshot(weights) - expected)
            # Two roundings, of which each is off by up to about 2 / 2**bits of the gradient.
            assert error < 4 / 2**bits * np.linalg.norm(expected)
    world.assert_alike(weights)


@scenario(*_LIMITS)
def a_clipped_spike_costs_one_update(world, clip):
    check_spike(world, clip, 4)


@scenario("adam", "schedule_free")
def fit_validates_and_ends_an_epoch_with_common_weights(world, name):
    rule = fo.FusedAdam if name == "adam" else fo.FusedScheduleFreeAdamW
    model = compiled(
        world,
        lambda: rule(0.01, exchange=KINDS["local"]),
        build=lambda: wide_model(kernel_constraint="non_neg"),
    )
    seen = []

    def look(*_):
        seen.append(as_array(model.optimizer.iterations))
        world.assert_alike(model.weights)

    looking = keras.callbacks.LambdaCallback(on_epoch_end=look, on_test_begin=look)
    data = regression_data(48)
    world.fit(model, data, 12, 2, [looking], validation_data=data, validation_freq=2)
    assert seen == [4, 8, 8]
    assert name != "adam" or np.min(model.weights[0]) >= 0


class Saving(keras.callbacks.Callback):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def on_train_batch_end(self, batch, logs=None):
        save_checkpoint(self.model, self.folder / str(batch + 1))


@scenario(*KINDS)
def a_checkpoint_resumes_exactly_at_any_step(world, name):
    """Inside a window and a round, with narrow state, and across the broadcast of `fit`."""
    options = {"gradient_accumulation_steps": 2, "state_dtype": "int8", "exchange": KINDS[name]}
    model, resumed = (
        compiled(world, lambda: fo.FusedAdamW(0.01, **options), build=wide_model) for _ in range(2)
    )
    (x, y), steps, folder = regression_data(12 * 8), 8, world.folder / name
    world.fit(model, (x, y), 12, callbacks=[Saving(folder)])
    for done in range(1, steps):
        restore_checkpoint(resumed, folder / str(done))
        world.fit(resumed, (x[12 * done :], y[12 * done :]), 12)
        assert_same_bits(everything(resumed), everything(model))


@scenario()
def a_weights_file_warns_if_it_lacks_other_processes_part_of_a_round(world):
    model = compiled(world, lambda: fo.FusedSGD(exchange=fo.LocalUpdates(2)))
    warned = []

    def save(batch, logs):
        with warnings.catch_warnings(record=True) as caught:
            warnings.simplefilter("always")
            model.save_weights(world.folder / f"in_round_{world.process}.weights.h5")
        warned.append(any("inside a round" in str(each.message) for each in caught))

    saving = keras.callbacks.LambdaCallback(on_train_batch_end=save)
    world.fit(model, regression_data(24), 12, callbacks=[saving])
    assert warned == [world.processes > 1, False]


@scenario()
def a_variable_without_gradients_stays(world):
    """Though it has a residual and an outer momentum."""
    with world.scope():
        weights = [tf.Variable(tf.zeros([40, 40])) for _ in range(2)]
        optimizer = world.distributed(fo.FusedSGD(exchange=fo.LocalUpdates(1)))

    def step(count):
        optimizer.apply([tf.ones([40, 40])] * count, weights[:count])

    run = (lambda count: world.strategy.run(step, (count,))) if world.strategy else step
    run(2)
    before = snapshot(weights)
    run(1)
    assert before[1].any() and not np.array_equal(weights[0], before[0])
    assert_same_bits(weights[1:], before[1:])
