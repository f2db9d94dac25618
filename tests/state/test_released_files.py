"""What release 0.2 saved opens whole, by each route, and goes on as it would have."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests import released
from tests.helpers import assert_same_bits
from tf_fusedopt._distribution.optimizers import positional_state

pytestmark = pytest.mark.filterwarnings("error::UserWarning")


@pytest.fixture(scope="module")
def files(tmp_path_factory):
    return released.unpacked(tmp_path_factory.mktemp("released"))


def nested(flat):
    tree = {}
    for path, value in flat.items():
        *scopes, name = path.split("|")
        level = tree
        for scope in scopes:
            level = level.setdefault(scope, {})
        level[name] = value
    return tree


def loaded(folder, route, run, strategy):
    if route == "keras":
        with released.scope_of(strategy):
            return keras.saving.load_model(folder / "saved.keras")
    model = released.compiled(run, strategy)
    if route == "weights.h5":
        model.load_weights(folder / "saved.weights.h5")
    elif route == "checkpoint":
        checkpoint = tf.train.Checkpoint(model=model, optimizer=model.optimizer)
        checkpoint.read(str(folder / "saved")).assert_consumed()
    elif route == "tree":
        model.set_state_tree(nested(np.load(folder / "tree.npz")))
    else:
        model.set_weights(released.arrays_in(folder / "weights.npz"))
        model.optimizer.set_weights(released.arrays_in(folder / "list.npz"))
    if run.change is released.assign and route != "keras":
        run.change(model.optimizer)  # Of that release's files, only the config has these.
    return model


@pytest.mark.parametrize("name", released.RUNS)
def test_it_resumes(name, files, mirrored):
    run, folder = released.RUNS[name], files / name
    for route in released.ROUTES:
        if (name, route) == ("keras_scale", "list"):
            continue  # Keras's wrapper does not hand the list on.
        model = loaded(folder, route, run, mirrored if run.replicas == 2 else None)
        state = positional_state(model.optimizer)
        assert_same_bits(state, released.arrays_in(folder / "list.npz")[: len(state)])
        released.assert_goes_on(model, run, folder)
