"""The size, the peak memory and the time of saving and loading, and of an elastic commit."""

from __future__ import annotations

import argparse
import functools
import multiprocessing
import os
import tempfile
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt as fo
from benchmarks.output import print_table, three_digits
from benchmarks.recipe import BLOCKS, WIDTH, Recipe
from benchmarks.timing import race
from tf_fusedopt._commands import memory

_RECIPES = [
    Recipe("Keras", None),
    Recipe("Fused", {}),
    Recipe("Fused, int8", {"state_dtype": "int8"}),
]
_ROUTES = (".weights.h5", "checkpoint")
_LAYERS = (50, 500)


def _trained(recipe: Recipe) -> tuple[keras.Model, Callable[[], object]]:
    model, batch = recipe.prepare(WIDTH, BLOCKS, jit_compile=False)
    step = functools.partial(model.train_on_batch, *batch)
    step()
    return model, step


def _save_and_load(model: keras.Model, route: str, folder: str) -> int:
    """Returns the size on disk."""
    with tempfile.TemporaryDirectory(dir=folder) as own:
        path = f"{own}/model{route}"
        if route == "checkpoint":
            checkpoint = tf.train.Checkpoint(model=model)
            checkpoint.read(checkpoint.write(path))
        else:
            model.save_weights(path)
            model.load_weights(path)
        return sum(each.stat().st_size for each in Path(own).iterdir())


def _elastic_state(model: keras.Model) -> Any:
    import tf_fusedopt.horovod as hvd

    hvd.init()
    return hvd.elastic.KerasState(model)


def _bytes_a_weight(recipe: Recipe, folder: str) -> dict[str, tuple[float, float]]:
    """For each route the size, and the peak over training's. For a commit, what it holds."""
    tf.zeros([])  # TensorFlow's own start is no part of the model.
    start = memory.reset_peak()
    model, step = _trained(recipe)
    training, weights, found = memory.peak() - start, model.count_params(), {}
    for route in _ROUTES:
        memory.reset_peak()
        size = _save_and_load(model, route, folder)
        found[route] = size / weights, (memory.peak() - start) / training
    import tf_fusedopt.horovod  # noqa: F401  Its library is no part of a commit.

    before, state = memory.reset_peak(), _elastic_state(model)
    for action in (step, state.save, step):
        action()
    return found | {"commit": ((memory.reset_peak() - before) / weights, 0)}


def _measured_apart(folder: str) -> list[dict[str, tuple[float, float]]]:
    # So that freed tensors go back to the system. That is slow, so this process is the one timed.
    settings = {"MALLOC_MMAP_THRESHOLD_": "65536", "TF_ENABLE_ONEDNN_OPTS": "0"}
    before, found = dict(os.environ), []
    os.environ.update(settings)
    for recipe in _RECIPES:
        with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
            found.append(process.submit(_bytes_a_weight, recipe, folder).result())
    os.environ.clear()
    os.environ.update(before)
    return found


def _of_the_decoder(folder: str, rounds: int) -> None:
    sizes, rows = _measured_apart(folder), []
    models = {recipe.title: _trained(recipe)[0] for recipe in _RECIPES}
    for route in _ROUTES:
        steps = {n: functools.partial(_save_and_load, m, route, folder) for n, m in models.items()}
        times = race(steps, rounds)
        for (name, time), own in zip(times.items(), sizes, strict=True):
            rows.append(
                [route, name, *map(three_digits, (*own[route], time, time / times["Keras"]))]
            )
    header = [
        "File, bytes per parameter",
        "Peak over training's",
        "Save and load, ms",
        "Over Keras's",
    ]
    print_table(["Route", "Optimizer", *header], rows, labels=2)

    times = race({name: _elastic_state(model).save for name, model in models.items()}, 10 * rounds)
    rows = [
        [name, *map(three_digits, (own["commit"][0], time, time / times["Fused"]))]
        for (name, time), own in zip(times.items(), sizes, strict=True)
    ]
    print_table(["Elastic commit", "Bytes per parameter", "ms", "Over fused float32"], rows)


def _of_many_variables(folder: str, rounds: int) -> None:
    def stack(layers: int) -> keras.Model:
        model = keras.Sequential(
            [keras.Input((64,)), *(keras.layers.Dense(64) for _ in range(layers))]
        )
        model.compile(fo.FusedAdamW(state_dtype="int8"))
        model.optimizer.build(model.weights)
        return model

    models, rows = {str(2 * layers): stack(layers) for layers in _LAYERS}, []
    for route in _ROUTES:
        steps = {n: functools.partial(_save_and_load, m, route, folder) for n, m in models.items()}
        few, many = race(steps, rounds).values()
        rows.append([route, *map(three_digits, (few, many, many / few))])
    print_table(["int8 state, ms", *(f"{count} variables" for count in models), "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.saving", description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    rounds = parser.parse_args().rounds
    tf.config.set_visible_devices([], "GPU")
    with tempfile.TemporaryDirectory() as folder:
        _of_the_decoder(folder, rounds)
        _of_many_variables(folder, rounds)


if __name__ == "__main__":
    main()
