"""Pretrains an encoder on unlabelled digits, then fine-tunes it, thawing one layer at a time."""

from __future__ import annotations

import argparse
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_fusedopt as fo

RATE_DECAY = 0.5  # Each layer gets this share of the learning rate of the layer above it.


class Thaw(keras.callbacks.Callback):
    """Trains only the head in the first epoch, and one more layer in each that follows."""

    def __init__(self, layers: Sequence[keras.Layer], optimizer: fo.FusedAdamW) -> None:
        super().__init__()
        self.layers, self.pretrained = layers, [layer.kernel.numpy() for layer in layers]
        # A scale of 0 freezes a layer. A change of `trainable` would need another `compile`.
        self.groups = [optimizer.add_group(each.weights, learning_rate_scale=0) for each in layers]

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if 1 <= epoch <= len(self.groups):
            self.groups[-epoch].learning_rate_scale = RATE_DECAY**epoch

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        moved = [
            f"{layer.name} {np.abs(layer.kernel.numpy() - start).max():.2g}"
            for layer, start in zip(self.layers, self.pretrained, strict=True)
        ]
        print(f"epoch {epoch + 1:2}  loss {logs['loss']:.4f}  moved: {', '.join(moved)}")


def pretrained_layers(images: np.ndarray, epochs: int) -> list[keras.Layer]:
    """They learn to restore the pixels that dropout takes from an image."""
    layers = [keras.layers.Dense(128, "relu", name=name) for name in ("bottom", "middle", "top")]
    restorer = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dropout(0.2), *layers, keras.layers.Dense(64)]
    )
    restorer.compile(fo.FusedAdamW(3e-3), "mse")
    loss = restorer.fit(images, images, 32, epochs, verbose=0).history["loss"][-1]
    print(f"pretrained to a loss of {loss:.4f}")
    return layers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10, help="of each of the two stages")
    epochs = parser.parse_args().epochs
    keras.utils.set_random_seed(0)
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)

    layers = pretrained_layers(x, epochs)
    model = keras.Sequential(
        [keras.Input((64,)), *layers, keras.layers.Dense(10, "softmax", name="head")]
    )
    optimizer = fo.FusedAdamW(1e-2, weight_decay=0.01, global_clipnorm=1.0)
    optimizer.add_group(var_names=["bias"], weight_decay_scale=0)
    thaw = Thaw(layers, optimizer)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, 32, epochs, verbose=0, callbacks=[thaw])

    optimizer.summary()
    print(f"test accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.2%}")


if __name__ == "__main__":
    main()
