"""Every pair of the features for Horovod's scripts meets, and equals one process on all batches."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from examples.ademamix import AdEMAMix
from tests.helpers import assert_close, in_mode, regression_data
from tests.horovod.on_rank import RANK, SIZE, assert_alike_on_all_ranks
from tests.horovod.on_ranks_xla import NOTICE
from tests.pairwise import pairwise_cases

pytestmark = pytest.mark.ranks(2, 3)
OPTIMIZERS = {
    "stock": lambda **options: keras.optimizers.SGD(0.1, 0.9, **options),
    "fused": lambda **options: fo.FusedSGD(0.1, 0.9, **options),
    "clipped": lambda **options: fo.FusedSGD(0.1, 0.9, global_clipnorm=0.5, **options),
    "own": lambda **options: AdEMAMix(0.02, epsilon=0.1, **options),
    "sharded": lambda **options: fo.FusedSGD(0.1, 0.9, shard_state=True, **options),
}
FACTORS = {
    "optimizer": list(OPTIMIZERS),
    "reducer": ["wrapper", "tape"],
    "norm": ["nonorm", "syncnorm"],
    "head": ["shared", "local"],
    "batches": ["even", "uneven"],
    "window": ["nowindow", "window"],
    "scale": ["unscaled", "scaled"],
    "mode": ["eager", "graph", "xla"],
}


def exists(case):
    """on_ranks_local.py has the errors of local variables."""
    tape_and_local = case.get("reducer") == "tape", case.get("head") == "local"
    if case.get("optimizer") == "sharded":
        return not any(tape_and_local)
    return not (case.get("optimizer") == "clipped" and all(tape_and_local))


def dense(units, seed, **options):
    return keras.layers.Dense(
        units, kernel_initializer=keras.initializers.GlorotNormal(seed), **options
    )


def trunk_with(norm, case, seed):
    middle = [norm(momentum=0.5)] if case["norm"] == "syncnorm" else []
    first = dense(5, seed, activation="tanh", kernel_regularizer="l2", name="first")
    return keras.Sequential([keras.Input((6,)), first, *middle])


def head_of(seed):
    head = dense(2, 100 + seed, name=f"head{seed}")
    head.build((None, 5))
    return head


def optimizer_for(case, kind):
    window = {"gradient_accumulation_steps": 2} if case["window"] == "window" else {}
    optimizer = OPTIMIZERS[kind](**window)
    return fo.LossScaleOptimizer(optimizer, 8) if case["scale"] == "scaled" else optimizer


def batches_of(case):
    """For each step, every rank's."""
    sizes = [4 + 3 * rank * (case["batches"] == "uneven") for rank in range(SIZE)]
    x, y = (np.split(each, 4) for each in regression_data(4 * sum(sizes)))
    ends = np.cumsum(sizes)[:-1]
    return [(np.split(xs, ends), np.split(ys, ends)) for xs, ys in zip(x, y, strict=True)]


def in_one_process(case):
    trunk, is_local = trunk_with(keras.layers.BatchNormalization, case, 0), case["head"] == "local"
    heads = [head_of(rank) for rank in range(SIZE)] if is_local else [head_of(0)] * SIZE
    weights = [w for layer in (trunk, *dict.fromkeys(heads)) for w in layer.trainable_weights]
    optimizer = optimizer_for(case, case["optimizer"].replace("sharded", "fused"))
    for xs, ys in batches_of(case):
        with tf.GradientTape() as tape:
            features = tf.split(trunk(np.concatenate(xs), training=True), list(map(len, xs)))
            outputs = tf.concat([head(x) for head, x in zip(heads, features, strict=True)], 0)
            loss = tf.reduce_mean((outputs - np.concatenate(ys)) ** 2) + sum(trunk.losses)
            loss = optimizer.scale_loss(loss)
        optimizer.apply(tape.gradient(loss, weights), weights)
    return [*trunk.weights, *heads[RANK].weights]


@pytest.mark.sweep(3)
@pytest.mark.parametrize(
    "case", pairwise_cases(FACTORS, exists), ids=lambda case: "-".join(case.values())
)
def test_equals_one_process(case, caplog):
    trunk, head = trunk_with(hvd.SyncBatchNormalization, case, RANK), head_of(RANK)
    weights = [*trunk.trainable_weights, *head.trainable_weights]
    local = {"local_layers": [head] if case["head"] == "local" else []}
    optimizer = optimizer_for(case, case["optimizer"])
    if case["reducer"] == "wrapper":
        optimizer = hvd.PartialDistributedOptimizer(optimizer, **local)
    else:
        hvd.PartialDistributedGradientTape(tf.GradientTape(), **local)
    hvd.broadcast_variables([*trunk.weights, *head.weights], 0)

    def step(x, y):
        own = tf.cast(tf.shape(x)[0], tf.float32)
        share = own / hvd.allreduce(own) if case["batches"] == "uneven" else 1.0
        with tf.GradientTape() as tape:
            error = tf.reduce_mean((head(trunk(x, training=True)) - y) ** 2)
            loss = optimizer.scale_loss(share * error + sum(trunk.losses))
        if case["reducer"] == "tape":
            tape = hvd.PartialDistributedGradientTape(tape, **local)
        optimizer.apply(tape.gradient(loss, weights), weights)

    step = hvd.jit_compile(step) if case["mode"] == "xla" else in_mode(case["mode"], step)
    for xs, ys in batches_of(case):
        step(tf.constant(xs[RANK]), tf.constant(ys[RANK]))
    assert_close([*trunk.weights, *head.weights], in_one_process(case))
    assert_alike_on_all_ranks(trunk.weights)
    assert NOTICE not in caplog.text
