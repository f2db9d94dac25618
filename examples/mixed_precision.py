"""Trains in float16 with LAMB, on batches of 128 that are accumulated from micro-batches of 32."""

from __future__ import annotations

import argparse

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_fusedopt as fo


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)

    keras.utils.set_random_seed(0)
    keras.mixed_precision.set_global_policy("mixed_float16")
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(128, "relu", kernel_regularizer=keras.regularizers.L2(1e-4)),
            keras.layers.Dense(10),
            keras.layers.Activation("softmax", dtype="float32"),
        ]
    )
    # The scale starts too high on purpose: the first updates overflow, and are skipped.
    optimizer = fo.LossScaleOptimizer(
        fo.FusedLAMB(0.05, global_clipnorm=1.0, gradient_accumulation_steps=4), initial_scale=2**21
    )
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    model.fit(x, y, batch_size=32, epochs=epochs, verbose=2)

    optimizer.summary()
    print(f"{int(optimizer.iterations)} updates, {int(optimizer.skipped_steps)} skipped")
    print(f"loss scale {float(optimizer.dynamic_scale):.0f}")
    print(f"test accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.2%}")


if __name__ == "__main__":
    main()
