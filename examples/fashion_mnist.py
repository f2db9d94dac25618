"""Trains a regularized CNN on Fashion-MNIST, with FusedSGD and with Keras's SGD.

The data set is by Xiao, Rasul and Vollgraf (2017).
The folder holds the four original .gz files. `apt-get install dataset-fashion-mnist` brings them.
"""

from __future__ import annotations

import argparse
import gzip
from pathlib import Path

import keras
import numpy as np

import tf_fusedopt as fo

BATCH_SIZE = 128


def read_split(folder: Path, split: str, limit: int | None) -> tuple[np.ndarray, np.ndarray]:
    def read(name: str, header_bytes: int) -> np.ndarray:
        data = gzip.decompress((folder / f"{split}-{name}-ubyte.gz").read_bytes())
        return np.frombuffer(data, np.uint8, offset=header_bytes)

    images = read("images-idx3", 16).reshape(-1, 28, 28, 1)
    return images[:limit].astype("float32") / 255, read("labels-idx1", 8)[:limit]


def build_model() -> keras.Model:
    keras.utils.set_random_seed(0)
    l2 = keras.regularizers.L2(1e-4)
    return keras.Sequential(
        [
            keras.Input((28, 28, 1)),
            keras.layers.Conv2D(16, 3, activation="relu", kernel_regularizer=l2),
            keras.layers.MaxPooling2D(),
            keras.layers.Conv2D(32, 3, activation="relu", kernel_regularizer=l2),
            keras.layers.MaxPooling2D(),
            keras.layers.Flatten(),
            keras.layers.Dense(128, "relu", kernel_regularizer=keras.regularizers.L1L2(1e-6, 1e-4)),
            keras.layers.Dense(10, "softmax"),
        ]
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--limit", type=int, help="use only this many images")
    parser.add_argument("--xla", action="store_true", help="compile the step on a CPU too")
    options = parser.parse_args()
    try:
        x, y = read_split(options.data, "train", options.limit)
        test = read_split(options.data, "t10k", options.limit)
    except (OSError, EOFError, ValueError) as error:
        parser.error(f"cannot read Fashion-MNIST from {options.data}: {error}")

    rate = keras.optimizers.schedules.CosineDecay(0.05, options.epochs * len(x) // BATCH_SIZE)
    for cls in (fo.FusedSGD, keras.optimizers.SGD):
        model = build_model()
        optimizer = cls(rate, momentum=0.9, nesterov=True, global_clipnorm=5.0)
        loss, jit_compile = "sparse_categorical_crossentropy", options.xla or "auto"
        model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=jit_compile)
        model.fit(x, y, BATCH_SIZE, options.epochs, verbose=2)
        if cls is fo.FusedSGD:
            optimizer.summary()
        print(f"{cls.__name__} test accuracy {model.evaluate(*test, verbose=0)[1]:.2%}")


if __name__ == "__main__":
    main()
