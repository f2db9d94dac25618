"""A rule on matrices: SOAP (Vyas et al., arXiv 2409.11321), on handwritten digits."""

from __future__ import annotations

import argparse
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt as fo


def _square(side: int, **options: Any) -> fo.Slot:
    return fo.Slot(shape=lambda shape: (shape[side], shape[side]), **options)


def _eigenvectors(matrix: Any) -> Any:
    """They are its columns, with the largest eigenvalue first."""
    return tf.reverse(tf.linalg.eigh(matrix)[1], [-1])


@keras.saving.register_keras_serializable()
class SOAP(fo.MatrixOptimizer):
    """Adam in the eigenbases of Shampoo's two preconditioners: the paper's Algorithms 3 and 4.

    As in the authors' code, the first gradient only gives the bases. One power iteration then
    refines them after every `frequency` steps.
    """

    slots = {
        "first": fo.Slot(),
        "second": fo.Slot(signed=False),
        "left": _square(0),
        "right": _square(1),
        "left_basis": _square(0, initial=lambda weight: tf.eye(weight.shape[0])),
        "right_basis": _square(1, initial=lambda weight: tf.eye(weight.shape[1])),
    }
    defaults = {"beta_1": 0.95, "beta_2": 0.95, "epsilon": 1e-8, "frequency": 10}

    @staticmethod
    def formula(step: Any, beta_1: Any, beta_2: Any, epsilon: Any, frequency: Any) -> Any:
        slots, g = step.slots, step.gradient
        left, right = slots["left_basis"], slots["right_basis"]

        def rotated(matrix: Any) -> Any:
            return tf.transpose(left) @ matrix @ right

        is_first = step.number == 1
        for_adam, t = tf.where(is_first, tf.zeros_like(g), g), tf.maximum(step.number - 1, 1)
        slots["first"] = beta_1 * slots["first"] + (1 - beta_1) * for_adam
        slots["second"] = beta_2 * slots["second"] + (1 - beta_2) * rotated(for_adam) ** 2
        root = tf.sqrt(slots["second"] / (1 - beta_2**t))
        direction = rotated(slots["first"]) / (1 - beta_1**t) / (root + epsilon)

        slots["left"] = beta_2 * slots["left"] + (1 - beta_2) * (g @ tf.transpose(g))
        slots["right"] = beta_2 * slots["right"] + (1 - beta_2) * (tf.transpose(g) @ g)

        def next_basis(preconditioner: Any, basis: Any) -> Any:
            def refined() -> Any:
                is_due = (step.number - 1) % frequency == 0
                return tf.cond(
                    is_due, lambda: tf.linalg.qr(preconditioner @ basis).q, lambda: basis
                )

            return tf.cond(is_first, lambda: _eigenvectors(preconditioner), refined)

        slots["left_basis"] = next_basis(slots["left"], left)
        slots["right_basis"] = next_basis(slots["right"], right)
        return step.weight - step.rate * (left @ direction @ tf.transpose(right))


def main() -> None:
    from sklearn.datasets import load_digits  # So that the rule can be imported without it.

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    epochs = parser.parse_args().epochs
    images, labels = load_digits(return_X_y=True)
    keras.utils.set_random_seed(0)
    hidden = [keras.layers.Dense(64, "relu") for _ in range(2)]
    model = keras.Sequential([keras.Input((64,)), *hidden, keras.layers.Dense(10, "softmax")])

    optimizer = SOAP(5e-3, weight_decay=0.1)
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    history = model.fit(images / 16, labels, 32, epochs, validation_split=0.2, verbose=2).history
    optimizer.summary()
    print(f"test accuracy {history['val_accuracy'][-1]:.2%}")


if __name__ == "__main__":
    main()
