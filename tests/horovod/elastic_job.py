"""What test_elastic.py runs under `horovodrun`: two ranks, then one, and then three."""

import json
import os
import signal
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.helpers import regression_data, small_model

BATCH, STEPS, EPOCHS, STEPS_PER_COMMIT = 12, 6, 3, 2
# Counted in updates. Both lie in the middle of an epoch, and between two commits.
DEATH, ARRIVAL = 3, 9
OPTIMIZERS = {"fit": lambda: fo.FusedSGD(0.1, 0.9), "loop": lambda: keras.optimizers.SGD(0.1, 0.9)}


def shard():
    return [each[hvd.rank() :: hvd.size()] for each in regression_data(STEPS * BATCH)]


def with_fit(model, optimizer, after_step):
    model.compile(hvd.DistributedOptimizer(optimizer), "mse", jit_compile=True)
    state = hvd.elastic.KerasState(model, epoch=0, batch=0)
    callbacks = [
        hvd.elastic.CommitStateCallback(state, STEPS_PER_COMMIT),
        hvd.elastic.UpdateBatchStateCallback(state),
        hvd.elastic.UpdateEpochStateCallback(state),
        keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: after_step(state)),
    ]

    def train(state):
        options = {"initial_epoch": state.epoch, "shuffle": False, "verbose": 0}
        model.fit(*shard(), BATCH // hvd.size(), EPOCHS, callbacks=callbacks, **options)

    return train, state


def with_a_loop(model, optimizer, after_step):
    @tf.function
    def step(x, y):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((model(x) - y) ** 2)
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_weights)
        optimizer.apply(gradients, model.trainable_weights)

    def batch(number):
        return [tf.constant(np.split(each, STEPS)[number % STEPS]) for each in shard()]

    traced_for_two = []

    def train(state):
        if hvd.size() == 2:
            traced_for_two.extend([step.get_concrete_function(*batch(0)), *batch(0)])
        if hvd.size() == 1:
            with pytest.raises(tf.errors.InvalidArgumentError, match="another number of ranks"):
                traced_for_two[0](*traced_for_two[1:])
            state.restore()
        while state.step < EPOCHS * STEPS:
            step(*batch(state.step))
            state.step += 1
            after_step(state)
            if state.step % STEPS_PER_COMMIT == 0:
                state.commit()

    return train, hvd.elastic.KerasState(model, optimizer, step=0)


def main(kind, victim, folder):
    hvd.init()
    model, optimizer, steps, resets = small_model(), OPTIMIZERS[kind](), [], []
    if hvd.rank() > 0:
        model.set_weights([np.ones(weight.shape) for weight in model.weights])

    def after_step(state):
        steps.append([int(optimizer.iterations), hvd.size()])
        if steps[-1] == [DEATH, 2] and hvd.rank() == victim:
            os.kill(os.getpid(), signal.SIGKILL)
        if steps[-1] == [ARRIVAL, 1]:
            with (folder / "hosts").open("a") as hosts:
                hosts.write("127.1:2\n")
            while state._host_messages.empty():  # So that the next commit hears of them.
                time.sleep(0.1)

    train, state = {"fit": with_fit, "loop": with_a_loop}[kind](model, optimizer, after_step)
    state.register_reset_callbacks([lambda: resets.append(hvd.size())])
    hvd.elastic.run(train)(state)
    weights = [each.numpy().tolist() for each in (*model.weights, *optimizer.variables)]
    report = {"steps": steps, "resets": resets, "weights": weights}
    (folder / f"rank{hvd.rank()}.json").write_text(json.dumps(report))


if __name__ == "__main__":
    main(sys.argv[1], int(sys.argv[2]), Path(sys.argv[3]))
