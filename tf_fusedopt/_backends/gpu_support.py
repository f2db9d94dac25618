"""Tells why TensorFlow or the native library cannot use a GPU, and which command fixes that."""

from __future__ import annotations

import ctypes
import re
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._backends.library import REINSTALL

# A CUDA release, such as (13, 0). An architecture is a number, such as 86 for sm_86.
_Release = tuple[int, int]

_DRIVER_LIBRARY = "libcuda.so.1"
_OLDEST_ARCHITECTURE = 70
# The oldest driver for each CUDA release. Minor releases share a driver, but kernels that are
# built with 12.1 or later take 32 KB of arguments, which needs a newer one.
_FIRST_DRIVERS = {(12, 0): 525, (12, 1): 530, (13, 0): 580}


class Diagnosis(NamedTuple):
    """Why a GPU cannot be used. It omits the device's name, so equal GPUs share one warning."""

    brief: str
    message: str


def diagnose(device: str, cuda_build: str | None) -> Diagnosis | None:
    """Why a library with this `Library.cuda_build` cannot run on a GPU, or None if it should."""
    architecture = _architecture_of(device)
    if architecture is not None and architecture < _OLDEST_ARCHITECTURE:
        return Diagnosis(
            "GPU too old",
            f"tf_fusedopt's kernels need sm_{_OLDEST_ARCHITECTURE} or later, but this GPU is "
            f"sm_{architecture}, so no build can run on it. Pass implementation='portable'.",
        )
    if cuda_build is None:
        return _fixed_by_rebuilding("built without CUDA", "tf_fusedopt was built without CUDA.")
    if architecture is None:
        return None  # It is not a local NVIDIA GPU, so self_check.py tries the kernels on it.

    # In "CUDA 13.0 for sm_80 sm_90 compute_75", sm_* is machine code and compute_* is PTX.
    major, minor, *built_for, ptx = map(int, re.findall(r"\d+", cuda_build))
    release, driver = (major, minor), _driver_release()
    built = f"tf_fusedopt was built with {cuda_build}"
    driver_limit = "this machine's driver supports only CUDA {}.{}".format(*driver)
    needed = max(first for first in _FIRST_DRIVERS if first <= release)
    if driver < needed:
        cause = (
            f"{built}, which needs driver {_FIRST_DRIVERS[needed]} or later, but {driver_limit}."
        )
        return _fixed_by_rebuilding("driver too old", cause)
    # Machine code also runs on the later GPUs of its major version.
    if any(target // 10 == architecture // 10 and target <= architecture for target in built_for):
        return None
    if architecture < ptx:
        cause = f"{built}, so it has neither machine code nor PTX for this sm_{architecture} GPU."
        return _fixed_by_rebuilding(f"not built for sm_{architecture}", cause)
    if driver < release:
        cause = (
            f"{built}, so it has only PTX for this sm_{architecture} GPU. "
            f"That PTX cannot be compiled, as {driver_limit}."
        )
        return _fixed_by_rebuilding("driver too old", cause)
    return None


def diagnose_tensorflow() -> str | None:
    """Why TensorFlow finds no GPU where NVIDIA's driver has one, or None if all is as it should be.

    The driver obeys CUDA_VISIBLE_DEVICES, and TensorFlow lists the GPUs that `set_visible_devices`
    hides, so neither way to hide a GPU counts as a fault.
    """
    if tf.config.list_physical_devices("GPU") or not _driver_has_a_gpu():
        return None
    install = f"pip install 'tensorflow[and-cuda]=={tf.__version__}'"
    oldest_release, oldest_driver = min(_FIRST_DRIVERS.items())
    if _driver_release() < oldest_release:
        cause = "the driver is too old for it"
        remedy = f"Install NVIDIA's driver {oldest_driver} or later"
    elif tf.test.is_built_with_cuda():
        cause = "it cannot load NVIDIA's CUDA libraries"
        remedy = f"Run `{install}`"
    else:
        cause = "it was built without CUDA"
        # The two distributions share their files, so pip cannot put one over the other.
        remedy = f"Run `pip uninstall -y tensorflow-cpu tensorflow && {install}`"
    return (
        f"This machine has an NVIDIA GPU, but TensorFlow runs on the CPU, as {cause}. {remedy}, "
        "or set CUDA_VISIBLE_DEVICES=-1 if you mean to use the CPU."
    )


def _fixed_by_rebuilding(brief: str, cause: str) -> Diagnosis:
    return Diagnosis(
        brief, f"{cause} {REINSTALL} The build chooses a CUDA version for this driver and GPU."
    )


def _architecture_of(device: str) -> int | None:
    # TensorFlow numbers the logical devices of the visible GPUs in the GPUs' physical order.
    visible = tf.config.get_visible_devices("GPU")
    gpus = [
        gpu
        for gpu in tf.config.list_physical_devices("GPU")
        if gpu in visible
        for _ in tf.config.get_logical_device_configuration(gpu) or [None]
    ]
    index = tf.DeviceSpec.from_string(device).device_index or 0
    return _architecture(gpus[index]) if index < len(gpus) else None


def _architecture(gpu: tf.config.PhysicalDevice) -> int | None:
    capability = tf.config.experimental.get_device_details(gpu).get("compute_capability")
    return 10 * capability[0] + capability[1] if capability else None


def _driver_has_a_gpu() -> bool:
    try:
        driver = ctypes.CDLL(_DRIVER_LIBRARY)
    except OSError:
        return False
    return driver.cuInit(0) == 0  # It fails if no GPU is visible, and takes no memory on any.


def _driver_release() -> _Release:
    """The latest CUDA the driver supports. Only a machine with a GPU may ask."""
    version = ctypes.c_int()
    ctypes.CDLL(_DRIVER_LIBRARY).cuDriverGetVersion(ctypes.byref(version))
    return version.value // 1000, version.value % 1000 // 10
