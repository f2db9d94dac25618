"""Counts what the software GPU does in a step with every feature."""

import contextlib

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests import softgpu
from tf_fusedopt._core.optimizer import FusedOptimizer

_SCHEDULE = keras.optimizers.schedules.CosineDecay(0.1, 9)
FEATURES = {
    "plain": {},
    "global": {
        "global_clipnorm": 1.0,
        "weight_decay": 0.1,
        "regularizer": keras.regularizers.L1L2(0.1, 0.1),
        "use_ema": True,
        "ema_overwrite_frequency": 2,
    },
    "window": {"gradient_accumulation_steps": 2, "clipnorm": 1.0, "use_ema": True},
    "value": {"clipvalue": _SCHEDULE, "learning_rate": _SCHEDULE, "weight_decay": _SCHEDULE},
}


def counts_of(make, sparse, strategy=None, jit_compile=False):
    """Those of two steps in a row, which are a window if there is one.

    `make` gives the optimizer. The variables have every kind of gradient and of stage.
    """
    with strategy.scope() if strategy else contextlib.nullcontext():
        variables = [
            keras.Variable(np.ones((4, 3)), dtype=dtype)
            for dtype in ("float32", "bfloat16", "float32", "float32")
        ]
        variables[0].regularizer = keras.regularizers.L1L2(0.1, 0.1)
        variables[0].constraint = keras.constraints.MaxNorm()
        variables[3].overwrite_with_gradient = True
        optimizer = fo.LossScaleOptimizer(make())
        if isinstance(optimizer.inner_optimizer, FusedOptimizer):
            optimizer.add_group(variables[1:3], learning_rate_scale=0.5, weight_decay_scale=2.0)
        optimizer.build(variables)

    def step(rows):
        with tf.GradientTape() as tape:
            used = [tf.cast(each, tf.float32) for each in variables]
            used[2] = tf.gather(variables[2].value, rows) if sparse else used[2]
            loss = tf.add_n([tf.reduce_sum(each * each) for each in used])
            loss = optimizer.scale_loss(loss + variables[0].regularizer(variables[0]))
        optimizer.apply(tape.gradient(loss, variables), variables)

    run = (lambda rows: strategy.run(step, (rows,))) if strategy else step
    traced = tf.function(
        run, [tf.TensorSpec([None], tf.int64)], autograph=False, jit_compile=jit_compile
    )
    rows, counted = tf.constant([0, 3, 3], tf.int64), []
    for _ in range(4):
        with softgpu.counting() as counts:
            traced(rows)
        counted.append(counts)
    assert int(tf.convert_to_tensor(optimizer.iterations)) > 0
    return counted[2:]


def waits_in(counted):
    """For each step, how often the host waits for a GPU."""
    return [each.totals["device_to_host"] + each.totals["synchronizations"] for each in counted]
