"""Runs that the releases saved midway. tests/data/release_*.tar.xz hold their files.

0.2 wrote them through `save` and `finish`, and 0.3 through `write`. They are never written again.
Gradients are drawn, so that no result depends on a CPU's matrix products.
"""

import collections
import contextlib
import functools
import shutil
from pathlib import Path
from typing import NamedTuple

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tf_fusedopt._core.any_optimizer import keras_state_of
from tf_fusedopt._keras.checkpoint.collective import restore_checkpoint, save_checkpoint

BEFORE, AFTER = range(5), range(5, 8)
ROUTES = ("keras", "weights.h5", "checkpoint", "list", "tree")
OF_ALL = "all_replicas"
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
    routes: tuple = (*ROUTES, OF_ALL)
    table: bool = False  # The first layer is one, and has sparse gradients.
    overflow: int = -1  # The step whose gradients are infinite.
    attribute: object = None  # Makes a second optimizer, which trains the head.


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


def quantized(**options):
    return lambda model: fo.FusedSGD(
        0.01, 0.9, exchange=fo.Quantized(8), name="optimizer", **options
    )


def multi(model):
    body, head = adamw(**WINDOW)(model), fo.FusedSGD(0.02, 0.9, name="of_head")
    routing = keras.optimizers.OptimizerMap(body, {".*head.*": head})
    return keras.optimizers.MultiOptimizer(routing, name="multi")


@keras.saving.register_keras_serializable("released")
class Anchored(fo.ElementwiseOptimizer):
    slots = {"square": fo.Slot(signed=False), "slow": fo.Slot(narrow=False, holds_weight=True)}
    defaults = {"pull": 0.25}

    @staticmethod
    def formula(step, pull):
        square = step.slots["square"] = step.slots["square"] + step.gradient**2
        slow = step.slots["slow"] = step.slots["slow"] + pull * (step.weight - step.slots["slow"])
        return step.weight - step.rate * (step.gradient / tf.sqrt(square + 1) + step.weight - slow)


# Release 0.2 sent float32 values. This is the rate times half a bfloat16 unit of one below 8.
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
# The errors of 8-bit codes are sent later, so only the last is missing from the sum. It is below
# 2**-7, in each of two releases and two replicas, and three steps of momentum count it 2.71 times.
_CODE_ROUNDING = 0.01 * 2.71 * 4 * 2**-7
# Release 0.3 added no 1e-7 to a norm above 1. Five iterations, each with a slope below 3.45, carry
# that into three steps, which Muon scales by less than 0.35 here.
_NORM_ROUNDING = 3 * 0.01 * 0.35 * 3.45**5 * 1e-7
RUNS_0_3 = {
    # It drew today's random bits, and sent today's entries.
    **{name: run._replace(rounding=0) for name, run in RUNS.items()},
    "Muon": Run(twin("Muon"), rounding=_NORM_ROUNDING),
    "skipped": Run(adamw(skip_nonfinite=True), overflow=2),
    "narrow_window": Run(adamw(accumulator_dtype="bfloat16", **WINDOW)),
    "lazy_window": Run(adamw(lazy=True, **WINDOW), 8, table=True),
    "quantized": Run(quantized(), 32, replicas=2, rounding=_CODE_ROUNDING),
    # Its table had no residual in 0.3.
    "lazy_quantized": Run(quantized(lazy=True), 32, replicas=2, table=True),
    "local": Run(adamw(exchange=fo.LocalUpdates(every=3)), 32, replicas=2),
    "sharded_int8": Run(adamw(shard_state=True, state_dtype="int8"), 64, replicas=2),
    "own_rule": Run(lambda model: Anchored(0.01, pull=0.5, name="optimizer")),
    "multi": Run(multi, routes=(OF_ALL,)),
    "attribute": Run(adamw(), routes=(OF_ALL,), attribute=twin("Nadam")),
}
# Ranks would save these as they do AdamW.
NOT_ON_RANKS = set(TWINS) - {"AdamW", "Muon", "ScheduleFreeAdamW"}
RELEASES = {
    "0.2": {name: run._replace(routes=ROUTES) for name, run in RUNS.items()},
    "0.3": RUNS_0_3,
}


def cases(*releases, without=()):
    is_old = not hasattr(keras.optimizers, "MultiOptimizer")
    marks = {"multi": pytest.mark.skipif(is_old, reason="Keras is too old")}
    return [
        pytest.param(release, name, marks=marks.get(name, ()))
        for release in releases
        for name in RELEASES[release]
        if name not in without
    ]


def routes_of(name, run):
    # Keras's wrapper does not hand the list on.
    return [route for route in run.routes if (name, route) != ("keras_scale", "list")]


def unpacked(folder, release="0.2"):
    archive = f"data/release_{release.replace('.', '_')}.tar.xz"
    shutil.unpack_archive(Path(__file__).parent / archive, folder)
    return folder


def scope_of(strategy):
    return strategy.scope() if strategy else contextlib.nullcontext()


def compiled(run, strategy=None, wrap=lambda optimizer: optimizer):
    with scope_of(strategy):
        table = functools.partial(keras.layers.Embedding, run.width)
        first = table if run.table else keras.layers.Dense
        layers = [first(run.width, dtype=run.dtype, name="hidden")]
        layers.append(keras.layers.Dense(2, name="head"))
        model = keras.Sequential([keras.Input((run.width,)), *layers], name="model")
        model.compile(wrap(run.optimizer(model)), "mse")
        if run.attribute:
            model.second = wrap(run.attribute(model))
        for optimizer, own in shares_of(model):
            optimizer.build(model.weights[own])
    return model


def shares_of(model):
    """Each optimizer, and the slice of the weights that it trains."""
    if hasattr(model, "second"):
        return [(model.optimizer, slice(-2)), (model.second, slice(-2, None))]
    return [(model.optimizer, slice(None))]


def train(model, run, steps, rank=0):
    def step(number):
        replica = rank + tf.distribute.get_replica_context().replica_id_in_sync_group
        drawn = [
            tf.random.stateless_uniform(each.shape, [number, replica * 9 + i], -1, 1)
            for i, each in enumerate(model.weights)
        ]
        factor = tf.where(number == run.overflow, np.inf, 1.0)
        drawn = [model.optimizer.scale_loss(each * factor) for each in drawn]
        if run.table:
            rows = (tf.range(3) + 2 * number + replica) % run.width
            drawn[0] = tf.IndexedSlices(drawn[0][:3], rows, tf.shape(drawn[0]))
        for optimizer, own in shares_of(model):
            optimizer.apply(drawn[own], model.weights[own])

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


def nested(flat):
    tree = {}
    for path, value in flat.items():
        *scopes, name = path.split("|")
        level = tree
        for scope in scopes:
            level = level.setdefault(scope, {})
        level[name] = value
    return tree


def state_of(model):
    """The bytes of each replica's weights, and of the optimizers' state, by name."""
    parts = model.distribute_strategy.experimental_local_results
    found = [("weight", part) for each in model.weights for part in parts(each.value)]
    for optimizer, _ in shares_of(model):
        found += [(each.name, each) for each in optimizer.variables]
        if (skipped := getattr(optimizer, "skipped_steps", None)) is not None:
            found.append(("skipped_steps", skipped))
    state, seen = {}, collections.Counter()
    for name, variable in found:
        seen[name] += 1
        state[f"{name}:{seen[name]}"] = np.frombuffer(variable.numpy().tobytes(), np.uint8)
    return state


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


def write(name, folder, strategy=None, wrap=lambda optimizer: optimizer, rank=None):
    """Saves, and notes for each route what the release holds after the load, and at the end.

    That load gave back all that was saved, except for what docs/saving.md of 0.3 says that a route
    leaves out or averages. Each run is in the folder of its name, and for two ranks under `ranks`.
    """
    run = RUNS_0_3[name]
    model = compiled(run, strategy, wrap)
    routes = routes_of(name, run) if rank is None else [OF_ALL]
    if routes == [OF_ALL]:
        train(model, run, BEFORE, rank or 0)
    else:
        save(model, run, folder)
    save_checkpoint(model, folder, {"step": BEFORE.stop})
    for route in routes:
        notes = folder / (route if rank is None else str(rank))
        notes.mkdir()
        again = loaded(folder, route, run, strategy, wrap)
        np.savez(notes / "state.npz", **state_of(again))
        finish(again, run, notes, rank or 0)


def loaded(folder, route, run, strategy=None, wrap=lambda optimizer: optimizer):
    if route == "keras":
        with scope_of(strategy):
            return keras.saving.load_model(folder / "saved.keras")
    model = compiled(run, strategy, wrap)
    if route == OF_ALL:
        assert restore_checkpoint(model, folder) == {"step": BEFORE.stop}
    elif route == "weights.h5":
        model.load_weights(folder / "saved.weights.h5")
    elif route == "checkpoint":
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.read(str(folder / "saved")).assert_consumed()
    elif route == "tree":
        model.set_state_tree(nested(np.load(folder / "tree.npz")))
    else:
        model.set_weights(arrays_in(folder / "weights.npz"))
        model.optimizer.set_weights(arrays_in(folder / "list.npz"))
    return model


def arrays_in(path):
    return list(np.load(path).values())


def assert_has_positional_state(model, folder):
    """All that can be compared for 0.2, whose list goes on with other variables."""
    state = keras_state_of(model.optimizer)
    for one, other in zip(state, arrays_in(folder / "list.npz")[: len(state)], strict=True):
        assert one.numpy().tobytes() == other.tobytes(), one.name


def assert_is_whole(model, folder):
    """Today's optimizers may have more state."""
    state = state_of(model)
    for name, saved in np.load(folder / "state.npz").items():
        np.testing.assert_array_equal(state[name], saved, f"{folder.name}: {name}")


def assert_goes_on(model, run, folder, rank=0):
    actual = train(model, run, AFTER, rank)
    bound = run.rounding or 1e-7
    for one, other in zip(actual, arrays_in(folder / "expected.npz"), strict=True):
        np.testing.assert_allclose(one, other, rtol=1e-6, atol=bound, err_msg=folder.name)
