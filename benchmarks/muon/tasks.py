"""Four models on real data, one of them at two batch sizes.

Muon's defaults were tuned on the transformer and the CNN only.
"""

from __future__ import annotations

import functools
import os
import sysconfig
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
from keras import layers

from examples.fashion_mnist import read_split

Samples = tuple[Any, np.ndarray]  # Inputs and labels.

# Debian's dataset-fashion-mnist and opencv-doc put the data there.
_FASHION = os.environ.get("FASHION_MNIST", "/usr/share/datasets/fashion-mnist")
_LETTERS = os.environ.get(
    "UCI_LETTERS", "/usr/share/doc/opencv-doc/examples/data/letter-recognition.data"
)
_CONTEXT = 64


class Task(NamedTuple):
    title: str
    model: Callable[[], keras.Model]
    samples: Callable[[int, np.random.Generator], Samples]  # Draws so many training samples.
    held_out: Callable[[], Samples]
    batch_size: int
    steps: int  # Of AdamW's run.
    first_rate: float  # Where the search for a learning rate begins.
    global_clipnorm: float | None = None


def _transformer() -> keras.Model:
    width, heads = 64, 2
    tokens, positions = (keras.Input((_CONTEXT,), dtype="int32") for _ in range(2))
    x = layers.Embedding(256, width)(tokens) + layers.Embedding(_CONTEXT, width)(positions)
    for _ in range(2):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(heads, width // heads)(normal, normal, use_causal_mask=True)
        hidden = layers.Dense(4 * width, "relu")(layers.LayerNormalization()(x))
        x += layers.Dense(width)(hidden)
    return keras.Model((tokens, positions), layers.Dense(256)(layers.LayerNormalization()(x)))


def _lstm() -> keras.Model:
    tokens, positions = (keras.Input((_CONTEXT,), dtype="int32") for _ in range(2))
    x = layers.LSTM(128, return_sequences=True)(layers.Embedding(256, 32)(tokens))
    return keras.Model((tokens, positions), layers.Dense(256)(x))


def _cnn() -> keras.Model:
    x = inputs = keras.Input((28, 28, 1))
    for filters, stride in ((16, 2), (32, 1), (64, 2), (64, 1)):
        x = layers.Conv2D(filters, 3, stride, padding="same", use_bias=False)(x)
        x = layers.ReLU()(layers.BatchNormalization(momentum=0.9)(x))
    return keras.Model(inputs, layers.Dense(10)(layers.GlobalAveragePooling2D()(x)))


def _mlp() -> keras.Model:
    hidden = [layers.Dense(256, "relu") for _ in range(3)]
    return keras.Sequential([keras.Input((16,)), *hidden, layers.Dense(26)])


@functools.cache
def _text() -> tuple[np.ndarray, np.ndarray]:
    """The bytes of Python's standard library. Every tenth module is held out."""
    modules = [
        path.read_bytes() for path in sorted(Path(sysconfig.get_path("stdlib")).glob("*.py"))
    ]
    training = b"".join(text for number, text in enumerate(modules) if number % 10)
    return np.frombuffer(training, np.uint8), np.frombuffer(b"".join(modules[::10]), np.uint8)


def _excerpts(count: int, random: np.random.Generator, part: int = 0) -> Samples:
    text, offsets = _text()[part], np.arange(_CONTEXT + 1, dtype=np.int32)
    excerpts = text[random.integers(len(text) - _CONTEXT, size=(count, 1)) + offsets].astype(
        "int32"
    )
    return (excerpts[:, :-1], np.tile(offsets[:-1], (count, 1))), excerpts[:, 1:]


def _held_out_excerpts() -> Samples:
    return _excerpts(1024, np.random.default_rng(0), part=1)


@functools.cache
def _images(split: str) -> Samples:
    return read_split(Path(_FASHION), split, None)


@functools.cache
def _letters(split: str) -> Samples:
    """UCI's Letter Recognition (Frey and Slate, 1991), with its usual split."""
    table = np.loadtxt(_LETTERS, str, delimiter=",")
    features, labels = (
        table[:, 1:].astype("float32"),
        np.unique(table[:, 0], return_inverse=True)[1],
    )
    features = (features - features[:16000].mean(0)) / features[:16000].std(0)
    rows = slice(16000) if split == "train" else slice(16000, None)
    return features[rows], labels[rows]


def _in_epochs(read: Callable[[str], Samples], count: int, random: np.random.Generator) -> Samples:
    inputs, labels = read("train")
    epochs = [random.permutation(len(labels)) for _ in range(count // len(labels) + 1)]
    order = np.concatenate(epochs)[:count]
    return inputs[order], labels[order]


TASKS = {
    "transformer": Task(
        "Transformer", _transformer, _excerpts, _held_out_excerpts, 64, 800, 0.008, 1.0
    ),
    "cnn": Task(
        "CNN",
        _cnn,
        functools.partial(_in_epochs, _images),
        functools.partial(_images, "t10k"),
        128,
        800,
        0.032,
    ),
    "lstm": Task("LSTM", _lstm, _excerpts, _held_out_excerpts, 32, 800, 0.016, 1.0),
    "mlp": Task(
        "Tabular MLP",
        _mlp,
        functools.partial(_in_epochs, _letters),
        functools.partial(_letters, "test"),
        256,
        800,
        0.008,
    ),
    "small": Task(
        "Transformer, batch of 4", _transformer, _excerpts, _held_out_excerpts, 4, 2000, 0.004, 1.0
    ),
}
