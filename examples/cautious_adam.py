"""A rule on whole tensors: cautious AdamW (Liang et al., arXiv 2411.16085), on digits."""

from __future__ import annotations

import argparse
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt as fo


@keras.saving.register_keras_serializable()
class CautiousAdamW(fo.TensorOptimizer):
    """AdamW that moves an element only where its step agrees with its gradient.

    The step is scaled up by the share of elements that were left out. That share belongs to the
    whole variable, so the rule is not elementwise.
    """

    slots = {"first": fo.Slot(), "second": fo.Slot(signed=False)}
    defaults = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-8}

    @staticmethod
    def formula(step: Any, beta_1: Any, beta_2: Any, epsilon: Any) -> Any:
        slots, g = step.slots, step.gradient
        slots["first"] = beta_1 * slots["first"] + (1 - beta_1) * g
        slots["second"] = beta_2 * slots["second"] + (1 - beta_2) * g * g
        root = tf.sqrt(slots["second"] / (1 - beta_2**step.number))
        direction = slots["first"] / (1 - beta_1**step.number) / (root + epsilon)
        agrees = tf.cast(direction * g > 0, g.dtype)
        rate = step.rate * g.shape.num_elements() / (tf.reduce_sum(agrees) + 1)
        return step.weight - rate * agrees * direction


def main() -> None:
    from sklearn.datasets import load_digits  # So that the rule can be imported without it.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    images, labels = load_digits(return_X_y=True)
    keras.utils.set_random_seed(0)
    layers = keras.Input((64,)), keras.layers.Dense(128, "relu"), keras.layers.Dense(10, "softmax")
    model = keras.Sequential(layers)

    optimizer = CautiousAdamW(5e-3, weight_decay=0.1)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(images / 16, labels, 32, epochs, validation_split=0.2, verbose=2).history
    print(f"test accuracy {history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
