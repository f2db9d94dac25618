"""Trains with `fit` while ranks come and go.

echo localhost:2 > hosts.txt
horovodrun -np 2 --min-np 1 --max-np 4 --host-discovery-script "cat hosts.txt" \\
    --network-interface lo python examples/horovod_elastic.py

Edit hosts.txt during the run. On several machines, give each a line, and leave the interface out.
"""

from __future__ import annotations

import argparse

import keras
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd

BATCH_SIZE = 16
RATE_OF_ONE_RANK = 0.002


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--epochs", type=int, default=100)
    options = parser.parse_args()

    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(images / 16, labels, random_state=0)

    keras.utils.set_random_seed(hvd.rank())
    model = keras.Sequential(
        [keras.Input((64,)), keras.layers.Dense(512, "relu"), keras.layers.Dense(10, "softmax")]
    )
    optimizer = hvd.DistributedOptimizer(fo.FusedAdamW())
    model.compile(optimizer, "sparse_categorical_crossentropy", metrics=["accuracy"])

    state = hvd.elastic.KerasState(model, epoch=0, batch=0)
    callbacks = [
        hvd.callbacks.MetricAverageCallback(),
        hvd.elastic.UpdateEpochStateCallback(state),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.CommitStateCallback(state, batches_per_commit=10),
    ]

    @hvd.elastic.run
    def train(state: hvd.elastic.KerasState) -> None:
        """Runs again after each change of the ranks, so all that depends on them is in here."""
        optimizer.learning_rate = RATE_OF_ONE_RANK * hvd.size()
        shard = tf.data.Dataset.from_tensor_slices((x, y)).shard(hvd.size(), hvd.rank())
        if hvd.rank() == 0:
            print(f"{hvd.size()} rank(s) begin at epoch {state.epoch + 1}, batch {state.batch}")
        model.fit(
            shard.repeat().shuffle(len(x)).batch(BATCH_SIZE),
            initial_epoch=state.epoch,
            epochs=options.epochs,
            steps_per_epoch=len(x) // (BATCH_SIZE * hvd.size()),
            shuffle=False,
            verbose=2 if hvd.rank() == 0 else 0,
            callbacks=callbacks,
        )

    train(state)
    if hvd.rank() == 0:
        print(f"test accuracy {model.evaluate(x_test, y_test, verbose=0)[1]:.2%}")


if __name__ == "__main__":
    main()
