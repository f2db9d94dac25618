"""Traces a step with every feature, as it would be traced for GPUs."""

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests.gpu_placement import place
from tf_fusedopt._optimizer.base import FusedOptimizer

OPTIMIZERS = [
    cls
    for cls in map(vars(fo).get, fo.__all__)
    if isinstance(cls, type)
    and issubclass(cls, FusedOptimizer)
    and cls is not fo.ElementwiseOptimizer
]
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


def placement_of(make, sparse, strategy=None):
    """`make` gives the optimizer. The variables have every kind of gradient and of stage."""
    with strategy.scope() if strategy else tf.device("CPU:1"):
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
    traced = tf.function(run, autograph=False)
    placement = place(traced.get_concrete_function(tf.TensorSpec([None], tf.int64)).graph)
    assert placement.without_kernel == [], placement.without_kernel
    return placement
