"""What the `compare` command trains: our transformer or a user's model, with its data."""

from __future__ import annotations

import importlib
import sys
import sysconfig
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_fusedopt._commands import decoder
from tf_fusedopt._compat import keras_internals

Samples = tuple[Any, Any]  # Inputs and targets.

_HELD_OUT_BATCHES = 16
_RANDOM_BATCHES = 8  # How many batches of random data to make. Training cycles through them.
_UNKNOWN_LENGTH = 64  # The length of random inputs along an axis that the model leaves as None.


class WorkloadError(Exception):
    """The user's files or options cannot be trained with."""


class Loaded(NamedTuple):
    model: keras.Model
    loss: Any
    samples: Samples
    held_out: Samples


@dataclass(frozen=True)
class Transformer:
    """It predicts the next byte of Python's standard library, which is text that all users have."""

    width: int
    blocks: int
    policy: str
    has_real_data = True

    def __str__(self) -> str:
        return (
            f"a transformer of width {self.width} with {self.blocks} blocks, on excerpts of "
            f"{decoder.TOKENS} bytes of Python's standard library"
        )

    def load(self, batch_size: int, steps: int) -> Loaded:
        keras.config.set_dtype_policy(self.policy)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        modules = sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
        held_out = modules[::10]
        return Loaded(
            decoder.decoder(self.width, self.blocks, words=256),
            loss,
            _excerpts([path for path in modules if path not in held_out], steps * batch_size),
            _excerpts(held_out, _HELD_OUT_BATCHES * batch_size),
        )


@dataclass(frozen=True)
class SavedModel:
    """A user's `.keras` file. `modules` are imported first, to register its custom classes."""

    path: Path
    data: Path | None
    modules: tuple[str, ...]

    def __str__(self) -> str:
        return f"{self.path.name} on {self.data.name if self.data else 'made-up data'}"

    @property
    def has_real_data(self) -> bool:
        return self.data is not None

    def load(self, batch_size: int, steps: int) -> Loaded:
        model = self._model()
        if self.data is None:
            samples = _made_up_for(model, (_RANDOM_BATCHES + 1) * batch_size)
            return Loaded(model, "mse", *_split(samples, batch_size))
        if getattr(model, "loss", None) is None:
            raise WorkloadError(
                f"{self.path} has no loss to train on --data with. Compile the model with a loss "
                "before saving it, or leave out --data."
            )
        x, y = _read_data(self.data)
        held_out = min(_HELD_OUT_BATCHES * batch_size, max(len(x) // 5, 1))
        # The file may be sorted by class.
        order = np.random.default_rng(0).permutation(len(x))[: held_out + steps * batch_size]
        return Loaded(model, model.loss, *_split((x[order], y[order]), held_out))

    def _model(self) -> keras.Model:
        # The working directory goes last, so that a clone of this repository there does not hide
        # the installed package.
        sys.path.append("")
        try:
            for name in self.modules:
                importlib.import_module(name.removesuffix(".py"))
        except ImportError as error:
            raise WorkloadError(f"Cannot import {name}: {error}") from None
        try:
            return keras.saving.load_model(self.path, compile=self.data is not None)
        except Exception as error:  # Keras raises many kinds for a file that it cannot read.
            raise WorkloadError(
                f"Cannot load {self.path}: {str(error)[:300]}\nIf it has classes of your own, "
                "name the module that registers them with --import."
            ) from None


Workload = Transformer | SavedModel


def _excerpts(files: list[Path], count: int) -> Samples:
    """Bytes, and the next byte for each. No text comes twice until all of it has come."""
    text = np.frombuffer(b"".join(path.read_bytes() for path in files), np.uint8)
    length = decoder.TOKENS + 1
    excerpts = text[: len(text) // length * length].reshape(-1, length)
    chosen = excerpts[np.random.default_rng(0).permutation(len(excerpts))[:count]].astype("int32")
    return chosen[:, :-1], chosen[:, 1:]


def _split(samples: Samples, held_out: int) -> tuple[Samples, Samples]:
    return (
        keras.tree.map_structure(lambda values: values[held_out:], samples),
        keras.tree.map_structure(lambda values: values[:held_out], samples),
    )


def _read_data(path: Path) -> tuple[np.ndarray, np.ndarray]:
    try:
        with np.load(path) as arrays:
            x, y = arrays["x"], arrays["y"]
        if len(x) == len(y) > 1:
            return x, y
        cause = f"x has {len(x)} samples, and y has {len(y)}. They need as many, and 2 or more."
    except Exception as error:  # NumPy and zipfile raise many kinds too.
        cause = str(error)
    raise WorkloadError(f"{path} must be written by `np.savez(path, x=x, y=y)`: {cause}")


def _made_up_for(model: keras.Model, count: int) -> Samples:
    if not (inputs := getattr(model, "inputs", None)):
        raise WorkloadError(
            "This model does not declare its input shapes, so random inputs cannot be made. Pass "
            "real data with --data."
        )
    random = np.random.default_rng(0)
    embeddings = [
        layer
        for layer in keras_internals.all_layers(model)
        if isinstance(layer, keras.layers.Embedding)
    ]
    # Ids must be valid in every embedding. Without one, integer inputs are 0 or 1.
    id_count = min((layer.input_dim for layer in embeddings), default=2)

    def sample(tensor: keras.KerasTensor) -> np.ndarray:
        if tensor.dtype == "string":
            raise WorkloadError(
                "This model takes strings, and only numbers can be generated as random inputs. "
                "Pass real data with --data."
            )
        shape = count, *(length or _UNKNOWN_LENGTH for length in tensor.shape[1:])
        # `keras.Input` is float32 by default, so a sole float input may hold an embedding's ids.
        holds_ids = not keras.backend.is_float_dtype(tensor.dtype) or (
            embeddings and len(inputs) == 1
        )
        values = random.integers(0, id_count, shape) if holds_ids else random.random(shape)
        return values.astype(tensor.dtype)

    x = keras.tree.map_structure(sample, model.input if len(inputs) > 1 else inputs[0])
    outputs = model(keras.tree.map_structure(lambda values: values[:1], x))
    y = keras.tree.map_structure(
        lambda output: random.random((count, *output.shape[1:]), np.float32), outputs
    )
    return x, y
