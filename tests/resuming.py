"""A training run that is saved inside a window. As a program, it resumes in every way."""

import contextlib
import sys
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests import devices
from tf_fusedopt._core.any_optimizer import keras_state_of

FORMATS = ("keras", "weights.h5", "checkpoint")
BEFORE, AFTER = range(5), range(5, 9)


def scope_of(strategy):
    return strategy.scope() if strategy else contextlib.nullcontext()


def compiled_model():
    """It has every kind of state: masters, marks, averages, exclusions, a scale and a skip."""
    model = keras.Sequential(
        [
            keras.Input((2,), dtype="int32"),
            keras.layers.Embedding(40, 3, name="table"),
            keras.layers.Flatten(),
            keras.layers.Dense(4, dtype="bfloat16", name="narrow"),
            keras.layers.Dense(1, kernel_regularizer="l2", name="head"),
        ]
    )
    schedule = keras.optimizers.schedules.CosineDecay(0.05, 20)
    inner = fo.FusedAdamW(
        schedule, 0.5, amsgrad=True, lazy=True, use_ema=True, gradient_accumulation_steps=2
    )
    model.compile(fo.LossScaleOptimizer(inner, 64.0, dynamic_growth_steps=2), "mse")
    return model


def train(model, steps):
    for step in steps:
        random = np.random.default_rng(step)
        y = np.full((8, 1), np.inf) if step == 1 else random.normal(size=(8, 1))
        batch = random.integers(0, 40, (8, 2), np.int32), y.astype("float32")
        dataset = tf.data.Dataset.from_tensors(batch)
        model.make_train_function()
        model.train_function(
            iter(model.distribute_strategy.experimental_distribute_dataset(dataset))
        )
    kept = [*model.weights, *keras_state_of(model.optimizer), model.optimizer.skipped_steps]
    return [np.asarray(value.numpy(), np.float64) for value in kept]


def save_midway(folder, strategy=None):
    """Returns the state at the end of the run."""
    with scope_of(strategy):
        model = compiled_model()
        model.optimizer.exclude_from_weight_decay(var_names=["narrow/"])
        model.optimizer.build(model.trainable_weights)
    train(model, BEFORE)
    model.save(folder / "saved.keras")
    model.save_weights(folder / "saved.weights.h5")
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(folder / "saved"))
    return train(model, AFTER)


def load(folder, kind, strategy=None):
    with scope_of(strategy), warnings.catch_warnings():
        warnings.simplefilter("error", UserWarning)
        if kind == "keras":
            return keras.saving.load_model(folder / "saved.keras")
        model = compiled_model()
        if kind == "weights.h5":
            model.optimizer.build(model.trainable_weights)
            model.load_weights(folder / "saved.weights.h5")
        else:
            tf.train.Checkpoint(model=model, optimizer=model.optimizer).read(str(folder / "saved"))
        return model


def main(folder, replicas, kinds):
    devices.configure()
    both = [devices.FIRST, devices.SECOND]
    strategy = tf.distribute.MirroredStrategy(both) if replicas == 2 else None
    for kind in kinds:
        np.savez(folder / f"{kind}.npz", *train(load(folder, kind, strategy), AFTER))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), sys.argv[3:])
