"""`check`: describes the installation, and tests it on every device.

The test compares the native kernels (our fused ops) with the portable path, which computes the same
update in plain TensorFlow ops. It also checks that training resumes after a save and a load.
"""

from __future__ import annotations

import platform
import re
import tempfile
import warnings
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tf_fusedopt._backends import gpu_support, library, self_check
from tf_fusedopt._backends.rule import RULES_WITH_KERNELS


def check() -> bool:
    print(versions())
    try:
        loaded = library.load()
    except library.LibraryError as error:
        print(error)
        return False
    print(f"Library: {loaded.path}")
    print(f"Instruction set: {loaded.instruction_set}")
    print(f"CUDA build: {loaded.cuda_build or 'none'}")
    physical = tf.config.list_physical_devices("GPU")
    names = [tf.config.experimental.get_device_details(gpu).get("device_name") for gpu in physical]
    print(f"GPUs: {', '.join(map(str, names)) or 'none'}", flush=True)
    if message := gpu_support.diagnose_tensorflow():
        print(message, flush=True)
        warnings.filterwarnings("ignore", re.escape(message))  # The optimizers would repeat it.

    passed = True
    for device in tf.config.list_logical_devices():
        is_gpu = device.device_type == "GPU"
        if is_gpu and (diagnosis := gpu_support.diagnose(device.name, loaded.cuda_build)):
            print(f"{device.name} takes the portable path. {diagnosis.message}")
        elif is_gpu or device.device_type == "CPU":
            passed &= _check_device(device.name)
        else:
            print(f"{device.name}: no kernels in this build, so it uses plain TensorFlow ops")
    return _check_saving() and passed


def versions() -> str:
    return (
        f"tf_fusedopt {fo.__version__}, TensorFlow {tf.__version__}, Keras {keras.__version__}, "
        f"Python {platform.python_version()}"
    )


def _check_device(device: str) -> bool:
    passed = True
    for jit_compile in (False, True):
        failures = [
            failure
            for rule in RULES_WITH_KERNELS
            for accumulation_steps in (1, 2)
            if (failure := self_check.compare(device, rule, jit_compile, accumulation_steps))
        ]
        verdict = f"FAILED: {'; '.join(failures)}" if failures else "native matches portable"
        print(f"{device}, {'with' if jit_compile else 'without'} XLA: {verdict}", flush=True)
        passed &= not failures
    return passed


def _check_saving() -> bool:
    try:
        with tf.device("CPU:0"):  # A GPU's matmuls may not be deterministic.
            failure = _resuming_failure()
    except Exception as error:  # A Keras that we have not seen may raise anything.
        failure = repr(error)
    print(f"Saving and loading: {f'FAILED: {failure}' if failure else 'training resumes exactly'}")
    return not failure


def _resuming_failure() -> str | None:
    x, y = np.random.default_rng(0).standard_normal((2, 8, 4), np.float32)

    def compiled() -> keras.Model:
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(4)])
        model.compile(fo.FusedAdam(0.1), "mse", jit_compile=False)
        model.optimizer.build(model.trainable_weights)
        return model

    def trained(model: keras.Model) -> list[bytes]:
        model.fit(x, y, batch_size=4, shuffle=False, verbose=0)
        return [weight.tobytes() for weight in model.get_weights()]

    original, from_weights = compiled(), compiled()
    trained(original)
    with tempfile.TemporaryDirectory() as folder:
        original.save(Path(folder, "model.keras"))
        original.save_weights(Path(folder, "model.weights.h5"))
        from_weights.load_weights(Path(folder, "model.weights.h5"))
        loaded = keras.saving.load_model(Path(folder, "model.keras"))
    expected = trained(original)
    for route, model in (("load_model", loaded), ("load_weights", from_weights)):
        if trained(model) != expected:
            return (
                f"training resumed after `{route}` gives other weights than uninterrupted training"
            )
    return None
