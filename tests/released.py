"""Runs that release 0.2 saved midway. tests/data/release_0_2.tar.xz holds its files.

That release wrote them through `save`, and they are never written again. Gradients are drawn, so
that no result depends on a CPU's matrix products.
"""

import contextlib
import functools
import shutil
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo

BEFORE, AFTER = range(5), range(5, 8)
ROUTES = ("keras", "weights.h5", "checkpoint", "list", "tree")
TWINS = (
    *("Adadelta", "Adafactor", "Adagrad", "Adam", "AdamW", "Adamax", "Ftrl", "LAMB", "LARS"),
    *("Lion", "Muon", "Nadam", "RMSprop", "SGD", "ScheduleFreeAdamW"),
)


class Run(NamedTuple):
    optimizer: object  # A function of the model.
    width: int = 3
    dtype: str = "float32"
    replicas: int = 1
    change: object = lambda optimizer: None  # After the second step.
    rounding: float = 0  # How far other random bits can move a weight in the last steps.


def adamw(**options):
    return lambda model: fo.FusedAdamW(0.01, 0.1, name="optimizer", **options)


def twin(name):
    options = {"momentum": 0.9} if name == "SGD" else {}
    return lambda model: getattr(fo, f"Fused{name}")(0.01, name="optimizer", **options)


def grouped(model, **options):
    optimizer = adamw(**options)(model)
    optimizer.add_group(model.layers[0].weights, learning_rate_scale=0.5)
    optimizer.add_group(var_names="bias", weight_decay_scale=0.25)
    optimizer.exclude_from_weight_decay([model.layers[1].kernel])
    return optimizer


def thaw(optimizer):
    optimizer.groups[0].learning_rate_scale = 2.0


def assign(optimizer):
    optimizer.weight_decay, optimizer.beta_1 = 0.5, 0.8


def dgc(model):
    return fo.DGCMomentum(0.01, sparsity=0.6, min_size=4, name="optimizer")


# That release sent float32 values. This is the rate times half a bfloat16 unit of one below 8.
_ENTRY_ROUNDING = 0.01 * 2**-6
WINDOW = {"gradient_accumulation_steps": 2}
RUNS = {
    **{name: Run(twin(name)) for name in TWINS},
    "groups": Run(grouped, change=thaw),
    "assigned": Run(adamw(), change=assign),
    "bfloat16": Run(adamw(state_dtype="bfloat16"), rounding=3e-4),
    "int8": Run(adamw(state_dtype="int8"), 64, rounding=6e-3),
    "master": Run(adamw(), dtype="bfloat16"),
    "remainder": Run(adamw(master_weights="remainder"), dtype="bfloat16"),
    "no_master": Run(adamw(master_weights="none"), dtype="bfloat16", rounding=3 * 2**-7),
    "window": Run(adamw(use_ema=True, **WINDOW)),
    "our_scale": Run(lambda model: fo.LossScaleOptimizer(adamw()(model), 4.0, 2, name="scale")),
    "keras_scale": Run(
        lambda model: keras.optimizers.LossScaleOptimizer(adamw()(model), 4.0, 2, name="scale")
    ),
    "sharded": Run(adamw(shard_state=True), 40, "bfloat16", 2),
    "sharded_lamb": Run(lambda model: fo.DistributedFusedLAMB(0.01, name="lamb"), 40, replicas=2),
    "dgc": Run(dgc, replicas=2, rounding=_ENTRY_ROUNDING),
}
# One file for each of two workers, or one checkpoint of two ranks.
SPREAD = {
    "window": Run(functools.partial(grouped, **WINDOW), change=thaw),
    "sharded": Run(adamw(shard_state=True, master_weights="remainder"), 40, "bfloat16"),
    "dgc": Run(dgc, rounding=_ENTRY_ROUNDING),
}


def unpacked(folder):
    shutil.unpack_archive(Path(__file__).parent / "data/release_0_2.tar.xz", folder)
    return folder


def scope_of(strategy):
    return strategy.scope() if strategy else contextlib.nullcontext()


def compiled(run, strategy=None, wrap=lambda optimizer: optimizer):
    with scope_of(strategy):
        layers = [keras.layers.Dense(run.width, dtype=run.dtype, name="hidden")]
        layers.append(keras.layers.Dense(2, name="head"))
        model = keras.Sequential([keras.Input((run.width,)), *layers], name="model")
        model.compile(wrap(run.optimizer(model)), "mse")
        model.optimizer.build(model.weights)
    return model


def train(model, run, steps, rank=0):
    def step(number):
        replica = rank + tf.distribute.get_replica_context().replica_id_in_sync_group
        drawn = [
            tf.random.stateless_uniform(each.shape, [number, replica * 9 + i], -1, 1)
            for i, each in enumerate(model.weights)
        ]
        model.optimizer.apply(list(map(model.optimizer.scale_loss, drawn)), model.weights)

    strategy = model.distribute_strategy
    function = functools.partial(strategy.run, step)
    function = function if strategy.num_replicas_in_sync == 1 else tf.function(function)
    for number in steps:
        function((tf.constant(number),))
        if number == 1:
            run.change(model.optimizer)
    return values_of(model.weights)


def values_of(variables):
    return [np.asarray(each.numpy(), np.float32) for each in variables]


def flat(tree, prefix=""):
    if not isinstance(tree, dict):
        return {prefix[1:]: np.asarray(tree, np.float32 if tree.dtype == "bfloat16" else None)}
    return {k: v for key, own in tree.items() for k, v in flat(own, f"{prefix}|{key}").items()}


def save(model, run, folder, rank=0):
    folder.mkdir(parents=True)
    train(model, run, BEFORE, rank)
    model.save(folder / "saved.keras")
    model.save_weights(folder / "saved.weights.h5")
    tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(folder / "saved"))
    np.savez(folder / "weights.npz", *values_of(model.weights))
    np.savez(folder / "list.npz", *(each.numpy() for each in model.optimizer.variables))
    np.savez(folder / "tree.npz", **flat(model.get_state_tree("numpy_array")))


def finish(model, run, folder, rank=0):
    np.savez(folder / "expected.npz", *train(model, run, AFTER, rank))


def arrays_in(path):
    return list(np.load(path).values())


def assert_goes_on(model, run, folder, rank=0):
    actual = train(model, run, AFTER, rank)
    for one, other in zip(actual, arrays_in(folder / "expected.npz"), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6, atol=run.rounding or 1e-7)
