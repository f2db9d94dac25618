import gc
import os
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Only LLVM's share of compiling is cut. XLA's own passes, which decide on copies, all run.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
# At the default of 1 ms, an idle rank takes a third of a core.
os.environ.setdefault("HOROVOD_CYCLE_TIME", "5")
# The tests' processes share a GPU, and compare its products with a CPU's.
os.environ.setdefault("TF_FORCE_GPU_ALLOW_GROWTH", "true")
os.environ.setdefault("NVIDIA_TF32_OVERRIDE", "0")
os.environ["PYTHONPATH"] = f"{Path(__file__).parents[1]}:{Path(__file__).parent / 'startup'}"

import keras
import pytest
import tensorflow as tf

from tests import devices

devices.configure()

# Tracing makes many objects, and each collection would walk all of TensorFlow's modules again.
gc.freeze()
gc.set_threshold(50_000)


def pytest_configure(config):
    for plugin in ("tests.choosing", "tests.jobs.plugin", "tests.gpu.launches"):
        config.pluginmanager.import_plugin(plugin)


@pytest.fixture(autouse=True)
def _fresh_keras():
    keras.backend.clear_session(free_memory=False)
    # TensorFlow keeps much of what earlier tests traced, which no later collection need walk.
    gc.collect()
    gc.freeze()
    keras.config.set_dtype_policy("float32")
    keras.utils.set_random_seed(0)


@pytest.fixture(params=["eager", "graph", "xla"])
def mode(request):
    return request.param


@pytest.fixture(params=["native", "portable"])
def implementation(request):
    return request.param


@pytest.fixture(scope="session")
def mirrored():
    return tf.distribute.MirroredStrategy([devices.FIRST, devices.SECOND])


@pytest.fixture
def small_buckets(monkeypatch):
    """Of 64 float32 elements."""
    for name in ("_BUCKET_BYTES", "_GPU_BUCKET_BYTES"):
        monkeypatch.setattr(f"tf_fusedopt._distributed.exchanges.packing.{name}", 256)
    for name in ("_CPU_BUCKET_ELEMENTS", "_GPU_BUCKET_ELEMENTS"):
        monkeypatch.setattr(f"tf_fusedopt._state.shards.{name}", 64)
