"""A rule of your own: AdEMAMix (Pagliardini et al., arXiv 2409.03137), on handwritten digits."""

from __future__ import annotations

import argparse
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt as fo


@keras.saving.register_keras_serializable()
class AdEMAMix(fo.ElementwiseOptimizer):
    """Adam with a second, slow momentum. For the paper's warm-ups, pass schedules."""

    slots = {"fast": fo.Slot(), "slow": fo.Slot(), "second": fo.Slot(signed=False)}
    defaults = {"beta_1": 0.9, "beta_2": 0.999, "beta_3": 0.9999, "alpha": 5.0, "epsilon": 1e-8}

    @staticmethod
    def formula(step: Any, beta_1: Any, beta_2: Any, beta_3: Any, alpha: Any, epsilon: Any) -> Any:
        slots, g = step.slots, step.gradient
        slots["fast"] = beta_1 * slots["fast"] + (1 - beta_1) * g
        slots["slow"] = beta_3 * slots["slow"] + (1 - beta_3) * g
        slots["second"] = beta_2 * slots["second"] + (1 - beta_2) * g * g
        mixed = slots["fast"] / (1 - beta_1**step.number) + alpha * slots["slow"]
        root = tf.sqrt(slots["second"] / (1 - beta_2**step.number))
        return step.weight - step.rate * mixed / (root + epsilon)


def main() -> None:
    from sklearn.datasets import load_digits  # So that the rule can be imported without it.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    images, labels = load_digits(return_X_y=True)
    keras.utils.set_random_seed(0)
    layers = keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")
    model = keras.Sequential(layers)

    alpha = keras.optimizers.schedules.PolynomialDecay(0.0, decay_steps=200, end_learning_rate=5.0)
    optimizer = AdEMAMix(5e-3, beta_3=0.999, alpha=alpha, weight_decay=0.1, state_dtype="int8")
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(images / 16, labels, 32, epochs, validation_split=0.2, verbose=2).history
    optimizer.summary()
    print(f"test accuracy {history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
