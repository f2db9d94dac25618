"""Groups and changing hyperparameters under each exchange, and every rule under the wrapper."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import assert_close, assert_same_bits, snapshot
from tests.horovod.on_rank import FOLDER, RANK, SIZE, assert_alike_on_all_ranks, randomize

DECAY = keras.optimizers.schedules.PolynomialDecay(0.5, 4, 0.1)
# The optimizer, its real hyperparameter, and one that gives the same result alone.
EXCHANGES = {
    "dense": (fo.FusedLAMB, "beta_1", fo.FusedLAMB),
    "sharded": (
        lambda *rate, **more: fo.DistributedFusedLAMB(*rate, alignment=4, **more),
        "beta_1",
        fo.FusedLAMB,
    ),
    # It sends every entry, through the compressed exchange.
    "dgc": (
        lambda *rate, **more: fo.DGCMomentum(
            *rate, sparsity=0.0, min_size=5, momentum_masking=False, **more
        ),
        "momentum",
        None,
    ),
}
SHAPES = (3, 2), (5,), (2,)


def gradients_of(rank, shapes=SHAPES):
    random = np.random.default_rng(rank)
    return [tf.constant(random.normal(size=shape), tf.float32) for shape in shapes]


def mean_gradients(shapes=SHAPES):
    by_rank = (gradients_of(rank, shapes) for rank in range(SIZE))
    return [tf.add_n(each) / SIZE for each in zip(*by_rank, strict=True)]


def grouped(optimizer):
    weights = [tf.Variable(tf.ones(shape)) for shape in SHAPES]
    optimizer.add_group(weights[::2], learning_rate_scale=0.0, weight_decay_scale=0.5)
    return optimizer, weights


def heavy_ball(changes):
    weights, slots = [np.ones(shape) for shape in SHAPES], [0] * len(SHAPES)
    residuals, by_rank = [0] * len(SHAPES), list(map(gradients_of, range(SIZE)))
    for step, (scale, momentum) in enumerate(changes):
        for i, gradient in enumerate(map(np.array, zip(*by_rank, strict=True))):
            rate, decay = (0.1 * scale, 0.5) if i % 2 == 0 else (0.1, 1)
            slots[i] = momentum * slots[i] + gradient
            total = residuals[i] + slots[i]
            sent = np.float32(tf.cast(total, tf.bfloat16)) if weights[i].size >= 5 else total
            residuals[i] = total - sent
            weights[i] = weights[i] * (1 - rate * decay * float(DECAY(step))) - rate * sent.mean(0)
    return weights


@pytest.mark.sweep(1)
@pytest.mark.parametrize("exchange", EXCHANGES)
def test_groups_and_hyperparameters_change_alike_or_stop_the_ranks(exchange):
    make, name, alone = EXCHANGES[exchange]
    changes = (0.0, 0.9), (0.25, 0.9), (2.0, 0.5)

    def train(optimizer, step):
        for scale, value in changes:
            optimizer.groups[0].learning_rate_scale = scale
            setattr(optimizer, name, value)
            step()

    optimizer, weights = grouped(hvd.DistributedOptimizer(make(0.1, weight_decay=DECAY)))
    step = tf.function(lambda: optimizer.apply(gradients_of(RANK), weights), autograph=False)
    train(optimizer, step)
    if alone:
        single, expected = grouped(alone(0.1, weight_decay=DECAY))
        train(single, lambda: single.apply(mean_gradients(), expected))
    assert_close(weights, expected if alone else heavy_ball(changes))
    assert_alike_on_all_ranks(weights)

    group = optimizer.groups[0]
    for owner, attribute in (
        (group, "learning_rate_scale"),
        (group, "weight_decay_scale"),
        (optimizer, name),
    ):
        before, value = snapshot(weights), getattr(owner, attribute)
        setattr(owner, attribute, value + RANK * 1e-9)
        with pytest.raises(tf.errors.InvalidArgumentError, match="other hyperparameters"):
            step()
        assert_same_bits(weights, before)
        setattr(owner, attribute, value)
    step()
    assert_alike_on_all_ranks(weights)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    "name",
    ["Adadelta", "Adafactor", "Adagrad", "Adamax", "Ftrl", "Muon", "Nadam", "ScheduleFreeAdamW"],
)
def test_a_twin_is_broadcast_reduced_and_restored(name):
    def compiled(wrap):
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((3,)), keras.layers.Dense(2)])
        model.compile(wrap(getattr(fo, f"Fused{name}")(0.1)), "mse")
        return model

    def step(model, gradients):
        model.optimizer.apply(gradients, model.weights)
        return snapshot(model.weights, model.optimizer.variables)

    shapes = (3, 2), (2,)
    expected, model = compiled(lambda each: each), randomize(compiled(lambda each: each))
    for each in (expected, model)[: 2 - RANK]:  # Only rank 0 has state to begin with.
        step(each, gradients_of(9, shapes))
    model.compile(hvd.DistributedOptimizer(model.optimizer), "mse")
    broadcast = hvd.callbacks.BroadcastGlobalVariablesCallback(0)
    keras.callbacks.CallbackList([broadcast], model=model).on_train_begin()
    own = gradients_of(RANK, shapes)
    assert_close(step(model, own), step(expected, mean_gradients(shapes)))

    resumed = compiled(hvd.DistributedOptimizer)
    hvd.save_checkpoint(model, FOLDER / name)
    hvd.restore_checkpoint(resumed, FOLDER / name)
    assert_same_bits(step(resumed, own), step(model, own))
    assert_alike_on_all_ranks([*resumed.weights, *resumed.optimizer.variables])
