"""A random run, saved at a random step by each route, goes on as if it had never stopped.

A changed script decides the structure, and no variable gets another's state.
horovod/on_ranks_elastic.py has the same for an elastic commit.
"""

import contextlib
import itertools
import re
import warnings

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.drawn_runs import DATA, NAMES, STEPS, built, compiled, kind_of, stop_of, train
from tests.helpers import assert_same_bits, snapshot
from tf_fusedopt._core.any_optimizer import innermost

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Gradients do not exist")
SEEDS = range(len(NAMES))


@pytest.fixture(autouse=True)
def _small_variables_take_bytes(monkeypatch):
    monkeypatch.setattr("tf_fusedopt._state.layout.MIN_ELEMENTS_FOR_INT8", 3)


def checkpoint_of(model):
    return tf.train.Checkpoint(model=model, optimizer=model.optimizer)


def by_files(model, seed, folder):
    model.save(folder / "model.keras")
    yield keras.saving.load_model(folder / "model.keras")

    model.save_weights(folder / "model.weights.h5")
    fresh = built(compiled(seed))
    fresh.load_weights(folder / "model.weights.h5")
    yield fresh

    fresh = compiled(seed)
    fresh.load_weights(folder / "model.weights.h5")
    fresh.save_weights(folder / "again.weights.h5")
    fresh = compiled(seed)
    fresh.load_weights(folder / "again.weights.h5")
    fresh.fit(*DATA, initial_epoch=1, epochs=0, verbose=0)
    yield fresh

    backup = keras.callbacks.BackupAndRestore(folder / "backup")
    backup.set_model(model)
    backup.on_epoch_end(0)
    fresh = compiled(seed)
    fresh.fit(*DATA, epochs=0, verbose=0, callbacks=[backup])
    yield fresh


def by_objects(model, seed, folder):
    saved = checkpoint_of(model).write(str(folder / "tf"))
    fresh = built(compiled(seed))
    checkpoint_of(fresh).read(saved).assert_consumed()
    yield fresh

    fresh = compiled(seed)
    checkpoint_of(fresh).read(saved)
    saved = checkpoint_of(fresh).write(str(folder / "again"))
    fresh = compiled(seed)
    status = checkpoint_of(fresh).read(saved)
    yield built(fresh)
    status.assert_consumed()

    if kind_of(seed) != "towers":  # A tree takes no path twice.
        keras.backend.clear_session(free_memory=False)
        fresh = built(compiled(seed))
        fresh.set_state_tree(model.get_state_tree())
        yield fresh


@pytest.mark.sweep(1)
@pytest.mark.parametrize("seed", SEEDS)
def test_every_route_equals_the_run_that_was_never_stopped(seed, tmp_path):
    keras.utils.set_random_seed(seed)
    model, stop = compiled(seed), stop_of(seed)
    start = model.get_weights()
    train(model, seed, range(stop))
    resumed = list(by_objects(model, seed, tmp_path))
    if kind_of(seed) == "lora":
        with pytest.warns(UserWarning, match="LoRA.*`tf.train.Checkpoint` resumes it"):
            next(by_files(model, seed, tmp_path))
    else:
        resumed += by_files(model, seed, tmp_path)
    never_stopped = compiled(seed)
    never_stopped.set_weights(start)
    expected = train(never_stopped, seed, range(STEPS))
    for each in (model, *resumed):
        assert_same_bits(train(each, seed, range(stop, STEPS)), expected)


def slots_of(model):
    """For each of the model's weights that trains, by its position."""
    optimizer = innermost(model.optimizer)
    (replica,), positions = optimizer._engine.state.replicas, list(map(id, model.weights))
    return {
        positions.index(id(weight)): snapshot(own.slots.values())
        for weight, own in zip(
            model.trainable_weights, replica.shards or replica.parameters, strict=True
        )
    }


def structure_of(model):
    """Each variable's formats, decay and groups."""
    lines = innermost(model.optimizer).summary(None).splitlines()[2:]
    lines = [re.sub(r"weight_decay [\d.]+", "weight_decay", line) for line in lines]  # It is state.
    return [line.replace("rate x0.25", "rate x1").split() for line in lines]


CHANGES = {
    "another frozen layer": {"frozen": (2,)},
    "one more frozen layer": {"frozen": (0, 2)},
    "other groups": {"grouped": (1, 2)},
    "another format": {"state_dtype": "float32", "master_weights": "float32"},
    "a new head": {"outputs": 5},
}


@pytest.mark.sweep(2)
@pytest.mark.parametrize("seed", SEEDS)
def test_a_changed_script_decides_and_no_variable_gets_anothers_state(seed, tmp_path):
    model = compiled(seed)
    train(model, seed, range(STEPS))
    model.optimizer.groups[0].learning_rate_scale = 0.25
    model.save_weights(tmp_path / "model.weights.h5")
    checkpoint, saved = checkpoint_of(model).write(str(tmp_path / "tf")), slots_of(model)
    for number, (name, change) in enumerate(CHANGES.items()):
        changed, fits = (
            built(compiled(seed, **change)),
            name not in ("another frozen layer", "a new head"),
        )
        fresh, structure = slots_of(changed), structure_of(changed)
        before = snapshot(changed.weights)
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            if (seed + number) % 2:
                changed.load_weights(tmp_path / "model.weights.h5", skip_mismatch=not fits)
            else:
                with (
                    contextlib.nullcontext()
                    if fits
                    else pytest.raises(ValueError, match="has nothing")
                ):
                    checkpoint_of(changed).read(checkpoint).expect_partial()
        if not fits and (seed + number) % 2:
            assert any("it has nothing for" in str(each.message) for each in said)
            # A slot that holds a weight starts again at the weight, where the load replaced that.
            of_rule = innermost(changed.optimizer)._rule().slots.values()
            holding = [index for index, slot in enumerate(of_rule) if slot.holds_weight]
            after = snapshot(changed.weights)
            for position, index in itertools.product(fresh, holding):
                if not np.array_equal(after[position], before[position]):
                    shape = fresh[position][index].shape
                    fresh[position][index] = np.float32(after[position]).reshape(shape)
        for position, slots in slots_of(changed).items():
            for actual, own in zip(slots, (saved if fits else fresh)[position], strict=True):
                # A layer that joins the group takes its format, and 8 bits keep a mantissa of 3.
                rounding = 2**-4 if name == "other groups" else 0
                np.testing.assert_allclose(
                    actual, own, rounding, rounding * 2**-12 * np.abs(own).max()
                )
        assert int(changed.optimizer.iterations) == int(model.optimizer.iterations) * fits
        scale = 0.25 if fits and name != "other groups" else 1
        assert changed.optimizer.groups[0].learning_rate_scale == scale
        assert structure_of(changed) == structure
        assert np.isfinite(np.float32(train(changed, seed, range(1))[0])).all()
