"""A random run, saved at a random step by each route, goes on as if it had never stopped."""

import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_same_bits, snapshot
from tests.scenario import RULES
from tests.test_combinations import AVERAGES, CLIPS, LAZY_RULES, MASTERS, REFUSED, STATES, WINDOWS

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Gradients do not exist")
STEPS = 8
RUNS = [*RULES, "dgc", "sharded"]
OTHERS = {
    "dgc": (fo.DGCMomentum, None, {"min_size": 4, "sparsity": 0.6, "rampup_begin_step": 1}),
    "sharded": (fo.DistributedFusedLAMB, None, {}),
}


def random_model(seed):
    keras.backend.clear_session(free_memory=False)
    chance, rule = random.Random(seed), RUNS[seed % len(RUNS)]
    layers = [keras.Input((2,), dtype="int32"), keras.layers.Embedding(9, 2, name="table")]
    for _ in range(chance.randint(1, 2)):
        dtype = chance.choice(["float32", "float16", "bfloat16"])
        layers.append(keras.layers.Dense(chance.randint(1, 5), dtype=dtype))
    cls, _, options = (RULES | OTHERS)[rule]
    for table in (CLIPS, WINDOWS, AVERAGES):
        options = options | chance.choice(list(table.values()))
    options |= STATES[chance.choice([each for each in STATES if (rule, each) not in REFUSED])]
    options |= chance.choice(list(MASTERS.values()))
    if rule in LAZY_RULES:
        options["lazy"] = chance.random() < 0.7
    options["weight_decay"] = chance.choice([0.0, 0.1])
    rate = chance.choice([0.05, keras.optimizers.schedules.CosineDecay(0.05, 2 * STEPS)])
    optimizer = cls(rate, skip_nonfinite=True, **options)
    optimizer.exclude_from_weight_decay(var_names=chance.choice(["bias", "table/"]))
    if chance.random() < 0.5:
        optimizer.add_group(var_names="kernel", weight_decay_scale=0.5)
    if chance.random() < 0.5:
        optimizer = fo.LossScaleOptimizer(optimizer, 4.0, dynamic_growth_steps=2)
    model = keras.Sequential(layers)
    model.compile(optimizer, "mse")
    return model


def train(model, seed, steps):
    """Gradients are drawn, so that nothing is traced. Some are missing, and some overflow."""
    for step in steps:
        chance = np.random.default_rng([seed, step])
        table, *others = (chance.normal(size=each.shape) for each in model.weights)
        others = [
            tf.constant(each, tf.float32) if chance.random() < 0.8 else None for each in others
        ]
        values = tf.constant(table[:3] * (np.inf if chance.random() < 0.1 else 1), tf.float32)
        table = tf.IndexedSlices(values, tf.constant(chance.integers(0, 9, 3)))
        model.optimizer.apply([table, *others], model.weights)
        for group in model.optimizer.groups:
            group.learning_rate_scale *= 0.75
    return snapshot(model.weights, model.optimizer.variables)


def resumed_by_each_route(model, seed, folder):
    model.save(folder / "model.keras")
    yield keras.saving.load_model(folder / "model.keras")

    model.save_weights(folder / "model.weights.h5")
    fresh = random_model(seed)
    fresh.load_weights(folder / "model.weights.h5")
    yield fresh

    saved = tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(folder / "tf"))
    fresh = random_model(seed)
    tf.train.Checkpoint(model=fresh, optimizer=fresh.optimizer).read(saved)
    fresh.optimizer.build(fresh.weights)
    yield fresh

    fresh = random_model(seed)
    fresh.optimizer.build(fresh.weights)
    fresh.set_state_tree(model.get_state_tree())
    yield fresh

    fresh = random_model(seed)
    fresh.optimizer.build(fresh.weights)
    fresh.set_weights(model.get_weights())
    fresh.optimizer.set_weights(snapshot(model.optimizer.variables))
    yield fresh


@pytest.mark.parametrize("seed", range(len(RUNS)))
def test_every_route_equals_the_run_that_was_never_stopped(seed, tmp_path, monkeypatch):
    monkeypatch.setattr("tf_fusedopt._state.precision.MIN_ELEMENTS_IN_BYTES", 3)
    model, stop = random_model(seed), random.Random(-seed).randrange(1, STEPS)
    train(model, seed, range(stop))
    resumed = list(resumed_by_each_route(model, seed, tmp_path))
    expected = train(model, seed, range(stop, STEPS))
    for each in resumed:
        assert_same_bits(train(each, seed, range(stop, STEPS)), expected)
