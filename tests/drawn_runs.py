"""Draws a model, a rule, its options and groups, and what changes during the run."""

import random

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import snapshot
from tests.scenario import RULES
from tests.test_combinations import AVERAGES, CLIPS, LAZY_RULES, MASTERS, REFUSED, STATES, WINDOWS

STEPS, WIDTH = 8, 3
OTHERS = {
    "dgc": (fo.DGCMomentum, None, {"min_size": 4, "sparsity": 0.6, "rampup_begin_step": 1}),
    "sharded": (fo.DistributedFusedLAMB, None, {}),
}
NAMES = [*RULES, *OTHERS]
KINDS = ("sequential", "subclassed", "towers", "shared", "lora")
DATA = np.zeros((1, 2), "int32"), np.zeros((1, 2, 2), "float32")


def table():
    return keras.layers.Embedding(9, WIDTH)


@keras.saving.register_keras_serializable("tests")
class Subclassed(keras.Model):
    """Keras numbers its layers' names anew at each build, and loads `stack` after `optimizer`."""

    def __init__(self, dtypes, outputs, frozen, **options):
        super().__init__(**options)
        self.arguments = {"dtypes": dtypes, "outputs": outputs, "frozen": frozen}
        self.embed, self.head = table(), keras.layers.Dense(outputs)
        # A checkpoint lacks a frozen layer in a list, so each starts from the same values.
        start = keras.initializers.GlorotNormal(0)
        self.stack = [
            keras.layers.Dense(
                WIDTH, kernel_initializer=start, dtype=each, trainable=i not in frozen
            )
            for i, each in enumerate(dtypes)
        ]

    def build(self, shape):
        self.embed.build(shape)
        for layer in (*self.stack, self.head):
            layer.build((*shape, WIDTH))

    def call(self, x):
        x = self.embed(x)
        for layer in self.stack:
            x = layer(x)
        return self.head(x)

    def get_config(self):
        return super().get_config() | self.arguments


def model_of(kind, dtypes, outputs, frozen):
    """With its three hidden layers, whose shapes are all alike."""
    if kind == "subclassed":
        model = Subclassed(dtypes, outputs, frozen)
        model.build((None, 2))
        return model, list(model.stack)
    name = "alike" if kind == "towers" else None
    hidden = [keras.layers.Dense(WIDTH, dtype=each, name=name) for each in dtypes]
    layers = [keras.Sequential([each]) for each in hidden] if kind == "towers" else hidden
    inputs, head = keras.Input((2,), dtype="int32"), keras.layers.Dense(outputs)
    if kind == "sequential":
        return keras.Sequential([inputs, table(), *layers, head]), hidden
    x = table()(inputs)
    for layer in [*layers, layers[1]] if kind == "shared" else layers:
        x = layer(x)
    if kind == "lora":
        hidden[2].enable_lora(2)
    return keras.Model(inputs, head(x)), hidden


def compiled(seed, frozen=(0,), grouped=(1,), outputs=2, wrap=lambda each: each, **formats):
    """`frozen` and `grouped` are numbers of hidden layers."""
    chance, rule = random.Random(seed), NAMES[seed % len(NAMES)]
    dtypes = [chance.choice(["float32", "float16", "bfloat16"])] * 3
    model, hidden = model_of(kind_of(seed), dtypes, outputs, frozen)
    for number in frozen:
        hidden[number].trainable = False
    cls, _, options = (RULES | OTHERS)[rule]
    for choices in (CLIPS, WINDOWS, AVERAGES, MASTERS):
        options = options | chance.choice(list(choices.values()))
    states = [each for each in STATES if (rule, each) not in REFUSED]
    options |= STATES[chance.choice(states)]
    options["accumulator_dtype"] = chance.choice(["float32", "bfloat16"])
    if rule in LAZY_RULES:
        options["lazy"] = chance.random() < 0.7
    rate = chance.choice([0.05, keras.optimizers.schedules.CosineDecay(0.05, 2 * STEPS)])
    optimizer = cls(rate, skip_nonfinite=True, **options | {"weight_decay": 0.1} | formats)
    optimizer.exclude_from_weight_decay(
        **chance.choice([{"var_names": "bias"}, {"var_list": hidden[2].weights}])
    )
    members = [weight for number in grouped for weight in hidden[number].weights]
    own_format = STATES[chance.choice(states)].get("state_dtype", "float32")
    optimizer.add_group(
        members, weight_decay_scale=0.5, state_dtype=formats.get("state_dtype", own_format)
    )
    if isinstance(optimizer, fo.MatrixOptimizer):  # The kernels are too thin to be chosen.
        optimizer.add_group(var_names="kernel", rule="matrix")
    if chance.random() < 0.5:
        optimizer = fo.LossScaleOptimizer(optimizer, 4.0, dynamic_growth_steps=2)
    model.compile(wrap(optimizer), "mse")
    return model


def kind_of(seed):
    return KINDS[seed % len(KINDS)]


def stop_of(seed):
    return random.Random(-seed).randrange(1, STEPS)


def built(model):
    model.optimizer.build(model.trainable_weights)
    return model


def train(model, seed, steps):
    """Gradients are drawn, so that nothing is traced. Some are missing, and some overflow."""
    optimizer, weights = model.optimizer, model.trainable_weights
    for step in steps:
        chance = np.random.default_rng([seed, step])
        table, *others = (chance.normal(size=each.shape) for each in weights)
        others = [
            tf.constant(each, tf.float32) if chance.random() < 0.8 else None for each in others
        ]
        values = tf.constant(table[:3] * (np.inf if chance.random() < 0.1 else 1), tf.float32)
        table = tf.IndexedSlices(values, tf.constant(chance.integers(0, 9, 3)))
        optimizer.apply([table, *others], weights)
        if chance.random() < 0.4:
            optimizer.groups[0].learning_rate_scale *= 0.75
        if chance.random() < 0.4:
            optimizer.weight_decay += 0.125
    return [*snapshot(model.weights, optimizer.variables), np.float64(optimizer.weight_decay)]
