"""A custom training loop with Horovod's tape and synchronized batch normalization.

horovodrun -np 4 python examples/horovod_tape.py
"""

from __future__ import annotations

import argparse

import keras
import numpy as np
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd

BATCH_SIZE = 16


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=300)
    options = parser.parse_args()

    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

    images, labels = load_digits(return_X_y=True)
    x, x_test, y, y_test = train_test_split(np.float32(images / 16), labels, random_state=0)
    shard = tf.data.Dataset.from_tensor_slices((x, y)).shard(hvd.size(), hvd.rank())

    keras.utils.set_random_seed(hvd.rank())
    model = keras.Sequential(
        [
            keras.Input((64,)),
            keras.layers.Dense(256, use_bias=False),
            hvd.SyncBatchNormalization(momentum=0.9),
            keras.layers.ReLU(),
            keras.layers.Dense(10),
        ]
    )
    hvd.broadcast_variables(model.weights, root_rank=0)
    loss_of = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    # The tape reduces the gradients, so the optimizer is not wrapped.
    optimizer = fo.FusedAdamW(0.001 * hvd.size())

    @hvd.jit_compile
    def train_step(x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        with tf.GradientTape() as tape:
            loss = loss_of(y, model(x, training=True))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_weights)
        optimizer.apply(gradients, model.trainable_weights)
        return hvd.allreduce(loss)

    batches = shard.repeat().shuffle(len(x)).batch(BATCH_SIZE).take(options.steps)
    for step, batch in enumerate(batches):
        loss = train_step(*batch)
        if step % 50 == 0 and hvd.rank() == 0:
            print(f"step {step}: loss {float(loss):.4f}")

    if hvd.rank() == 0:
        print(f"test accuracy {np.mean(np.argmax(model(x_test), axis=1) == y_test):.2%}")


if __name__ == "__main__":
    main()
