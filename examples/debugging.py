"""Plants three faults in a healthy run, one at a time, and lets `GradientMonitor` find each."""

from __future__ import annotations

import argparse
from pathlib import Path

import keras
import numpy as np
from sklearn.datasets import load_digits

import tf_fusedopt as fo

FAULTS = ("none", "nan_column", "dead_layer", "high_rate")


def make_model(has_dead_layer: bool) -> keras.Model:
    pixels = keras.Input((64,))
    # No input can overcome this bias, so every unit of the ReLU stays at 0.
    bias = keras.initializers.Constant(-100 if has_dead_layer else 0)
    left = keras.layers.Dense(64, "relu", bias_initializer=bias, name="left")(pixels)
    right = keras.layers.Dense(64, "relu", name="right")(pixels)
    hidden = keras.layers.Dense(64, "relu", name="hidden")(left + right)
    return keras.Model(pixels, keras.layers.Dense(10, name="head")(hidden))


def train(fault: str, log_dir: Path | None) -> None:
    images, labels = load_digits(return_X_y=True)
    images /= 16
    if fault == "nan_column":
        images[::200, 20] = np.nan  # As a few missing values in a table.
    keras.utils.set_random_seed(0)
    model = make_model(has_dead_layer=fault == "dead_layer")
    optimizer = fo.FusedAdamW(0.3 if fault == "high_rate" else 0.003, global_clipnorm=1.0)
    model.compile(optimizer, keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    monitor = fo.GradientMonitor(per_variable=True, log_dir=log_dir and log_dir / fault)
    print(f"\nFault: {fault}")
    model.fit(images, labels, epochs=2, verbose=2, callbacks=[monitor])
    monitor.report()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--log-dir", type=Path, help="a folder for TensorBoard's files")
    log_dir = parser.parse_args().log_dir
    for fault in FAULTS:
        train(fault, log_dir)


if __name__ == "__main__":
    main()
