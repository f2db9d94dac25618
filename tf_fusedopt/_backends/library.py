"""Finds and loads the native library (the compiled C++ and CUDA ops), on first use.

It has two parts: the kernels, and the glue that makes them ops of one minor version of TensorFlow.
"""

from __future__ import annotations

import ctypes
import functools
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import tensorflow as tf

# The environment variable selects another build, such as the one for the tests' emulated GPU.
_FOLDER = Path(os.environ.get("TF_FUSEDOPT_LIBRARY_FOLDER") or Path(__file__).resolve().parents[1])
_KERNELS = "_fusedopt_kernels.so"
_GLUE_PREFIX = "_fusedopt_tf"
# `--no-cache-dir` keeps pip from reusing the wheel that it built before.
REINSTALL = (
    "To build it anew, run `pip install --force-reinstall --no-deps --no-cache-dir .` in a clone "
    "of tf_fusedopt, or with its git URL in place of the dot."
)


class LibraryError(RuntimeError):
    """The native library cannot be used."""


@dataclass(frozen=True)
class Library:
    path: Path  # Of the glue.
    ops: Any
    kernels: ctypes.CDLL
    instruction_set: str
    cuda_build: str | None


@functools.cache
def settings_of(rule: str) -> list[str]:
    """The hyperparameters that the ops take for an update rule, such as `adam`, in order."""
    return _names_from("fo_settings_of", rule, rule.encode())


@functools.cache
def variables_of(stage: int, rule: str, layout: int) -> list[str]:
    """Returns the names, such as `master`, of the variables that an op takes for one weight.

    `stage` numbers the op, and `layout` holds the weight's bit flags. native.py defines both.
    """
    arguments = ctypes.c_int64(stage), rule.encode(), ctypes.c_int64(layout)
    return _names_from("fo_variables_of", rule, *arguments)


def _names_from(function: str, rule: str, *arguments: Any) -> list[str]:
    text = _text_from(load().kernels, function, *arguments)
    if text is None:
        raise LibraryError(
            f"tf_fusedopt's native library cannot run the update rule '{rule}'. {REINSTALL}"
        )
    return text.split()


def load() -> Library:
    outcome = _load_once()
    if isinstance(outcome, str):
        raise LibraryError(outcome)
    return outcome


def find_glue(folder: Path, tensorflow_version: str) -> Path:
    """Returns the glue's path. Its name holds TensorFlow's minor version, which sets the ABI."""
    glues = {
        path.stem.removeprefix(_GLUE_PREFIX): path
        for path in sorted(folder.glob(f"{_GLUE_PREFIX}*.so"))
    }
    if not glues:
        raise LibraryError(f"tf_fusedopt's native library is not in {folder}. {REINSTALL}")
    running = ".".join(tensorflow_version.split(".")[:2])
    if running not in glues:
        raise LibraryError(
            f"tf_fusedopt's native library was built for TensorFlow {', '.join(glues)}, but "
            f"{tensorflow_version} is running. Run `pip install 'tensorflow=={max(glues)}.*'`, or "
            f"install a tf_fusedopt that was built for {running}."
        )
    return glues[running]


@functools.cache
def _load_once() -> Library | str:
    """Returns the library, or an error's text, as `functools.cache` does not keep exceptions."""
    try:
        glue = find_glue(_FOLDER, tf.__version__)
        # Before the glue, so that none of their symbols is bound to one of TensorFlow's.
        kernels = ctypes.CDLL(str(_FOLDER / _KERNELS))
        ops = tf.load_op_library(str(glue))
    except LibraryError as error:
        return str(error)
    except (tf.errors.OpError, OSError) as error:
        return f"tf_fusedopt's native library failed to load: {error}. {REINSTALL}"
    instruction_set = _text_from(kernels, "fo_cpu_instruction_set")
    if instruction_set is None:
        return "The environment variable TF_FUSEDOPT_MAX_ISA must be avx512, avx2 or baseline."
    return Library(glue, ops, kernels, instruction_set, _text_from(kernels, "fo_cuda_build"))


def _text_from(symbols: ctypes.CDLL, name: str, *arguments: Any) -> str | None:
    function = getattr(symbols, name, None)
    if function is None:
        return None
    function.restype = ctypes.c_char_p
    text = function(*arguments)
    return text.decode() if text else None
