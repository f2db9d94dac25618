import gc
import os
import re
from pathlib import Path

os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
# Only LLVM's share of compiling is cut. XLA's own passes, which decide on copies, all run.
os.environ["XLA_FLAGS"] = f"--xla_backend_optimization_level=0 {os.environ.get('XLA_FLAGS', '')}"
# At the default of 1 ms, an idle rank takes a third of a core.
os.environ.setdefault("HOROVOD_CYCLE_TIME", "5")
os.environ["PYTHONPATH"] = f"{Path(__file__).parents[1]}:{Path(__file__).parent / 'startup'}"

import keras
import pytest
import tensorflow as tf

from tests import softgpu

# Before TensorFlow starts: the strategies need two devices, and a third plays their host.
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)

# Tracing makes many objects, and each collection would walk all of TensorFlow's modules again.
gc.freeze()
gc.set_threshold(50_000)


def pytest_configure(config):
    config.pluginmanager.import_plugin("tests.jobs.plugin")


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    lines = Path(__file__).with_name("long_tests.txt").read_text().splitlines()
    as_regex = str.maketrans({"*": ".*", "{": "(", ",": "|", "}": ")", "[": r"\[", ".": r"\."})
    long = re.compile("|".join(line.translate(as_regex) for line in lines if line[0] != "#"))
    for item in items:
        if long.search(item.nodeid):
            item.add_marker(pytest.mark.long)
        if item.get_closest_marker("softgpu") and not softgpu.is_in_use():
            item.add_marker(pytest.mark.skip(reason="It reads the software GPU's counters."))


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
    # One for all tests: a second strategy would use the first one's collective keys again.
    kind = "GPU" if len(tf.config.list_logical_devices("GPU")) > 1 else "CPU"
    return tf.distribute.MirroredStrategy([f"{kind}:0", f"{kind}:1"])


@pytest.fixture
def as_on_a_gpu(monkeypatch):
    """Steps take the form that they have where the host must not wait for the device."""
    monkeypatch.setattr("tf_fusedopt._ops.interface.is_host", lambda device: False)


@pytest.fixture
def small_buckets(monkeypatch):
    """Of 64 float32 elements."""
    monkeypatch.setattr("tf_fusedopt._distribution.exchange.packing._BUCKET_BYTES", 256)
    monkeypatch.setattr("tf_fusedopt._state.shards._CPU_BUCKET_ELEMENTS", 64)
