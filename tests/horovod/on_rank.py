"""What the tests that run on each rank share."""

import os
from pathlib import Path

import keras
import numpy as np

import tf_fusedopt.horovod as hvd
from tests.helpers import as_array, compile_options, regression_data

# The process that only collects and reports the tests has none of these.
RANK, SIZE = int(os.environ.get("HOROVOD_RANK", 0)), int(os.environ.get("HOROVOD_SIZE", 2))
FOLDER = Path(os.environ.get("SHARED_FOLDER", "unused"))
BATCH = 12  # Of all ranks together.


def barrier():
    hvd.allgather_object(None)


def assert_alike_on_all_ranks(variables):
    bits = [as_array(variable).tobytes() for variable in variables]
    assert hvd.allgather_object(bits) == [bits] * SIZE


def randomize(model):
    """So that only a broadcast makes the ranks alike. Rank 0 keeps its weights."""
    if RANK > 0:
        model.set_weights([np.random.default_rng(RANK).normal(size=w.shape) for w in model.weights])
    return model


def without_input(seed, outputs=2):
    """It gets its weights in the first step."""
    start = keras.initializers.GlorotNormal(seed)
    return keras.Sequential(
        [keras.layers.Dense(n, "tanh", kernel_initializer=start) for n in (4, outputs)]
    )


def fit_shard(model, optimizer=None, mode="graph", data=None, callbacks=(), epochs=1, **options):
    if optimizer is not None:
        model.compile(optimizer, "mse", **compile_options(mode))
    x, y = data or regression_data(4 * BATCH)
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), *callbacks]
    options |= {"verbose": 0, "shuffle": False, "callbacks": callbacks}
    return model.fit(x[RANK::SIZE], y[RANK::SIZE], BATCH // SIZE, epochs, **options).history


def fit_whole(model, optimizer=None, data=None, batch=BATCH, epochs=1):
    if optimizer is not None:
        model.compile(optimizer, "mse")
    x, y = data or regression_data(4 * BATCH)
    return model.fit(x, y, batch, epochs, verbose=0, shuffle=False).history
