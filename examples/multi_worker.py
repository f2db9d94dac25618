"""Trains on several workers with `fit`, and resumes if it is started again after a kill.

On a cluster, run it on every machine with that machine's `TF_CONFIG`. Without `TF_CONFIG` it
starts two workers on this machine.
"""

from __future__ import annotations

import argparse
import json
import os
import socket
import subprocess
import sys

import keras
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_fusedopt as fo


def train(epochs: int, backup: str | None) -> None:
    strategy = fo.MultiWorkerMirroredStrategy()  # Before any other use of TensorFlow.
    is_first = strategy.cluster_resolver.task_id == 0
    # Every worker loads the same data, and takes its part of each batch.
    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)

    with strategy.scope():
        keras.utils.set_random_seed(0)
        model = keras.Sequential(
            [
                keras.Input((64,)),
                keras.layers.Dense(128, "relu", kernel_regularizer=keras.regularizers.L2(1e-4)),
                keras.layers.Dense(10, "softmax"),
            ]
        )
        optimizer = fo.FusedAdam(0.01, global_clipnorm=1.0)
        model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])
    callbacks = [fo.MultiWorkerBackup(backup)] if backup else []
    model.fit(x, y, 64, epochs, 2 * is_first, callbacks, validation_split=0.1)

    # `evaluate` and `predict` share the work out too, so every worker must call them.
    predicted = model.predict(x_test, 256, verbose=0).argmax(axis=1)
    if is_first:
        optimizer.summary()
        print(f"test accuracy {(predicted == y_test).mean():.2%}")


def start_two_workers() -> int:
    with socket.create_server(("127.0.0.1", 0)) as a, socket.create_server(("127.0.0.1", 0)) as b:
        cluster = {"worker": [f"127.0.0.1:{each.getsockname()[1]}" for each in (a, b)]}
    workers = []
    for index in range(2):
        config = json.dumps({"cluster": cluster, "task": {"type": "worker", "index": index}})
        # Both would otherwise take all of this machine's GPUs.
        environment = os.environ | {"TF_CONFIG": config, "CUDA_VISIBLE_DEVICES": ""}
        workers.append(subprocess.Popen([sys.executable, *sys.argv], env=environment))
    statuses = [worker.wait() for worker in workers]
    return int(any(statuses))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--backup", help="a directory to save into after each epoch")
    options = parser.parse_args()
    if "TF_CONFIG" not in os.environ:
        sys.exit(start_two_workers())
    train(options.epochs, options.backup)


if __name__ == "__main__":
    main()
