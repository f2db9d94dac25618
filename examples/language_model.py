"""Trains a small transformer on the bytes of Python's manual, with sharded LAMB and checkpoints.

Interrupt it at any moment, and run it again, on the same number of ranks or another:

horovodrun -np 2 python examples/language_model.py --checkpoints run --interrupt-in-epoch 3
horovodrun -np 2 python examples/language_model.py --checkpoints run
"""

from __future__ import annotations

import argparse
import os
import signal
from collections.abc import Iterator
from pydoc_data.topics import topics
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd

CONTEXT, WIDTH, HEADS, BLOCKS, BATCH_SIZE = 48, 64, 4, 2, 16
TEXT = np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)


def build_model() -> keras.Model:
    layers = keras.layers
    tokens, positions = (keras.Input((CONTEXT,), dtype="int32") for _ in range(2))
    x = layers.Embedding(256, WIDTH)(tokens) + layers.Embedding(CONTEXT, WIDTH)(positions)
    for _ in range(BLOCKS):
        normal = layers.LayerNormalization()(x)
        x += layers.MultiHeadAttention(HEADS, WIDTH // HEADS)(normal, normal, use_causal_mask=True)
        x += layers.Dense(WIDTH)(layers.Dense(4 * WIDTH, "gelu")(layers.LayerNormalization()(x)))
    return keras.Model((tokens, positions), layers.Dense(256)(layers.LayerNormalization()(x)))


def build_optimizer(steps: int, **formats: Any) -> fo.DistributedFusedLAMB:
    rate = keras.optimizers.schedules.CosineDecay(0.02, steps)
    optimizer = fo.DistributedFusedLAMB(rate, weight_decay=0.01, global_clipnorm=1.0, **formats)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    optimizer.exclude_from_layer_adaptation(var_names=["bias", "gamma", "beta"])
    return optimizer


def batches() -> Iterator[tuple[tuple[np.ndarray, np.ndarray], np.ndarray]]:
    """Random excerpts, so that there is no position in the data to restore."""
    random, offsets = np.random.default_rng(), np.arange(CONTEXT + 1, dtype=np.int32)
    while True:
        windows = TEXT[random.integers(len(TEXT) - CONTEXT, size=(BATCH_SIZE, 1)) + offsets]
        yield (windows[:, :-1], np.tile(offsets[:-1], (BATCH_SIZE, 1))), windows[:, 1:]


class Interrupt(keras.callbacks.Callback):
    """Kills the last rank in the middle of an epoch, as a lost machine would."""

    def __init__(self, epoch: int | None) -> None:
        super().__init__()
        self.epoch, self.is_due = epoch, False

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self.is_due = epoch + 1 == self.epoch and hvd.rank() == hvd.size() - 1

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        if self.is_due and batch == self.params["steps"] // 2:
            os.kill(os.getpid(), signal.SIGKILL)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--checkpoints", required=True, help="a directory that all ranks see")
    parser.add_argument("--epochs", type=int, default=6)
    parser.add_argument("--steps", type=int, default=100, help="in an epoch")
    parser.add_argument("--interrupt-in-epoch", type=int)
    parser.add_argument("--state-dtype", default="float32", help="or bfloat16, or int8")
    options = parser.parse_args()

    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

    model = build_model()
    optimizer = build_optimizer(options.epochs * options.steps, state_dtype=options.state_dtype)
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    model.compile(hvd.DistributedOptimizer(optimizer), loss)
    model.fit(
        batches(),
        epochs=options.epochs,
        steps_per_epoch=options.steps,
        shuffle=False,
        verbose=2 if hvd.rank() == 0 else 0,
        callbacks=[
            hvd.callbacks.BroadcastGlobalVariablesCallback(0),
            hvd.callbacks.MetricAverageCallback(),
            hvd.callbacks.Checkpoint(options.checkpoints),
            Interrupt(options.interrupt_in_epoch),
        ],
    )
    if hvd.rank() == 0:
        held = sum(np.prod(each.shape, dtype=int) for each in model.optimizer.variables)
        print(f"{int(model.optimizer.iterations)} updates of {model.count_params():,} weights")
        print(f"{held:,} numbers of optimizer state on rank 0")


if __name__ == "__main__":
    main()
