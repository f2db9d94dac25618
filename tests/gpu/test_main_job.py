"""The main job on the GPUs of one process."""

import keras
import numpy as np
import pytest

from tests import softgpu
from tests.distribution.worlds import Alone, Mirrored
from tests.gpu.main_job import BATCH, DATA, flat, train_beside_the_cpu
from tests.helpers import assert_same_bits, snapshot

pytestmark = pytest.mark.gpu


def test_two_gpus_train_under_xla_save_and_resume(mirrored, tmp_path):
    world = Mirrored(mirrored, tmp_path)
    model = train_beside_the_cpu(world)
    assert model.jit_compile  # Though nobody asked for it.

    model.save(tmp_path / "model.keras")
    with mirrored.scope():
        loaded = keras.saving.load_model(tmp_path / "model.keras")
    saved = flat(model)
    assert_same_bits(state_of(loaded), state_of(model))
    for each in (model, loaded):
        world.fit(each, DATA, BATCH)
    assert loaded.jit_compile
    world.assert_alike(loaded.weights)
    distance = np.linalg.norm(flat(loaded) - flat(model)) / np.linalg.norm(flat(model) - saved)
    # A real GPU adds an embedding's gradients in no fixed order.
    assert distance <= (0 if softgpu.is_in_use() else 0.02)


def state_of(model):
    return snapshot(model.weights, model.optimizer.variables)


@pytest.mark.long
def test_two_gpus_train_in_a_plain_graph(mirrored, tmp_path):
    train_beside_the_cpu(Mirrored(mirrored, tmp_path), jit_compile=False)


@pytest.mark.sweep("graph")
@pytest.mark.parametrize("mode", ["graph", "xla"])
def test_one_gpu(mode):
    model = train_beside_the_cpu(Alone(), jit_compile=mode == "xla")
    assert model.jit_compile == (mode == "xla")
