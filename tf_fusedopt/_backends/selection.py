"""Chooses what updates each variable: the native kernels, or plain ("portable") TensorFlow ops."""

from __future__ import annotations

import functools
import warnings
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._backends import (
    compiled,
    gpu_support,
    library,
    native,
    overwrite,
    portable,
    self_check,
)
from tf_fusedopt._backends.interface import Choice

IMPLEMENTATIONS = ("auto", "native", "portable")
_NATIVE_DTYPES = (tf.float32, tf.float16, tf.bfloat16)
_USE_AUTO = "Pass implementation='auto' to fall back to plain TensorFlow ops."


NATIVE = Choice(native, "native", is_native=True)
COMPILED = Choice(compiled, "XLA (no kernel for this rule)")
OVERWRITE = Choice(overwrite, "portable (overwritten with its gradient)", overwrites=True)


class _Obstacle(NamedTuple):
    """Why the native kernels cannot be used."""

    brief: str  # A few words for `Choice.description`.
    message: str  # Whole sentences for an error or a warning.


def choose(
    requested: str, name: str, dtype: tf.DType, device: str, under_xla: bool = False
) -> Choice:
    _warn_if_tensorflow_misses_a_gpu()
    if requested == "portable":
        return Choice(portable, "portable (as requested)")
    if dtype in _NATIVE_DTYPES:
        obstacle = _obstacle_on(device) or (_obstacle_under_xla(device) if under_xla else None)
    else:
        obstacle = _Obstacle(dtype.name, f"There is no kernel for {dtype.name}.")
    if obstacle is None:
        return NATIVE
    if requested == "native":
        raise RuntimeError(
            f"implementation='native' cannot update variable '{name}'. {obstacle.message} "
            f"{_USE_AUTO}"
        )
    if dtype in _NATIVE_DTYPES:
        _warn_once(f"{obstacle.message} Taking the slower portable path (plain TensorFlow ops).")
    return Choice(portable, f"portable ({obstacle.brief})")


def without_shape(requested: str, name: str) -> Choice:
    """Chooses for a variable that has no fixed shape."""
    if requested == "native":
        raise RuntimeError(
            f"implementation='native' cannot update variable '{name}'. It has no fixed shape. "
            f"{_USE_AUTO}"
        )
    return Choice(portable, "portable (no fixed shape)")


def without_kernel(requested: str, rule: str, device: str) -> Choice:
    """Chooses for an update rule that has no native kernel."""
    _warn_if_tensorflow_misses_a_gpu()
    if requested == "native":
        raise RuntimeError(
            f"implementation='native' cannot run {rule}, which has no kernel. {_USE_AUTO}"
        )
    has_xla = tf.DeviceSpec.from_string(device).device_type in (None, "CPU", "GPU")
    return COMPILED if requested == "auto" and has_xla else Choice(portable, "portable (no XLA)")


@functools.cache
def _obstacle_on(device: str) -> _Obstacle | None:
    try:
        cuda_build = library.load().cuda_build
    except library.LibraryError as error:
        return _Obstacle("library not loaded", str(error))
    kind = tf.DeviceSpec.from_string(device).device_type or "CPU"
    if kind == "CPU":
        return None
    if kind != "GPU":
        return _Obstacle(f"no {kind} kernel", f"tf_fusedopt has no kernels for a {kind}.")
    if diagnosis := gpu_support.diagnose(device, cuda_build):
        return _Obstacle(*diagnosis)
    return _failed_check(device, jit_compile=False)


@functools.cache
def _obstacle_under_xla(device: str) -> _Obstacle | None:
    is_gpu = tf.DeviceSpec.from_string(device).device_type == "GPU"
    return _failed_check(device, jit_compile=True) if is_gpu else None


def _failed_check(device: str, jit_compile: bool) -> _Obstacle | None:
    if failure := self_check.quick_check(device, jit_compile):
        return _Obstacle(
            "self-check failed under XLA" if jit_compile else "self-check failed",
            f"tf_fusedopt's kernels failed their self-check on {device}: {failure}. "
            "Run `python -m tf_fusedopt check` for details.",
        )
    return None


@functools.cache
def _warn_if_tensorflow_misses_a_gpu() -> None:
    if message := gpu_support.diagnose_tensorflow():
        _warn_once(message)


@functools.cache
def _warn_once(message: str) -> None:
    warnings.warn(message, RuntimeWarning, stacklevel=2)
