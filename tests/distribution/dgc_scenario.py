"""Trains with DGCMomentum beside its oracle: alone, under a strategy, or as one rank of several."""

import contextlib
import math

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests import oracle
from tests.distribution.dgc_oracle import DgcOracle
from tests.helpers import assert_close, assert_same_bits, in_mode, on_replicas
from tests.scenario import LAYER_PENALTY, Spec, add_groups, scales_of
from tf_fusedopt._backends.views import View

OPTIONS = {
    "plain": {},
    "warmup": {"rampup_begin_step": 2, "rampup_steps": 3, "sparsity": (0.5, 0.8), "nesterov": True},
    "unmasked": {"momentum_masking": False, "weight_decay": 0.2, "clipvalue": 0.7, "use_ema": True},
    "window": {
        "gradient_accumulation_steps": 2,
        "global_clipnorm": 3.0,
        "regularizer": (0.02, 0.1),
    },
    "clipnorm": {"clipnorm": 1.5, "weight_decay": 0.1, "decay_regularized": True},
}
SPECS = [
    Spec((23, 19), regularized=True),
    Spec((9, 7), "bfloat16", missing=(1,), scales=(0.5, 2.0)),
    Spec((40, 3), sparse=True),
    Spec((40,), decays=False),
    Spec((3, 4), regularized=True),
    Spec((), scales=(1.5, 0.5)),
]
_ROWS, _OVERFLOW = 6, 3


def _feed(micro_step, rank, ranks):
    random, fed = np.random.default_rng([micro_step, rank]), []
    for spec in SPECS:
        shape = (_ROWS, *spec.shape[1:]) if spec.sparse else spec.shape
        values = random.normal(size=shape)
        if micro_step == _OVERFLOW and rank == ranks - 1 and not fed:
            values[0, 0] = math.inf
        indices = random.integers(0, 9, _ROWS) if spec.sparse else None
        fed.append((tf.cast(values, spec.dtype), indices))
    return fed


def _dense(spec, values, indices):
    values = values.numpy().astype(np.float64)
    return values if indices is None else oracle.Rows(indices, values).dense(spec.shape)


def check_dgc(options, implementation="native", mode="graph", strategy=None, horovod=None):
    """Returns the optimizer and its oracle."""
    ranks = strategy.num_replicas_in_sync if strategy else horovod.size() if horovod else 1
    own_ranks = [horovod.rank()] if horovod else range(ranks)
    options = {
        "learning_rate": 0.125,
        "momentum": 0.9,
        "sparsity": (0.9,),
        "min_size": 40,
        **options,
    }
    with strategy.scope() if strategy else contextlib.nullcontext():
        variables, inner = _build(options, implementation)
        optimizer = fo.LossScaleOptimizer(inner, 16.0, dynamic_growth_steps=2)
        optimizer = horovod.DistributedOptimizer(optimizer) if horovod else optimizer
    weights = [
        oracle.Weight(
            variable.numpy(),
            LAYER_PENALTY if spec.regularized else None,
            spec.decays,
            **scales_of(spec),
        )
        for variable, spec in zip(variables, SPECS, strict=True)
    ]
    expected = DgcOracle(
        "heavy_ball", weights, ranks=ranks, sparse=(2,), skip_nonfinite=True, **options
    )
    share = 1 / ranks if strategy else 1  # A strategy sums, and Horovod averages.

    def replica_step(fed, missing):
        with tf.GradientTape() as tape:
            terms = [
                _loss(variable, *own)
                for variable, own, absent in zip(variables, fed, missing, strict=True)
                if not absent
            ]
            loss = optimizer.scale_loss(tf.add_n(terms) * share)
        optimizer.apply(tape.gradient(loss, variables), variables)

    step = in_mode(
        mode, (lambda *fed: strategy.run(replica_step, fed)) if strategy else replica_step
    )
    for micro_step in range(7 * expected.window):
        if micro_step == 5 * expected.window:
            inner.momentum = expected.momentum = 0.75
        fed = [_feed(micro_step, rank, ranks) for rank in range(ranks)]
        missing = tuple(micro_step in spec.missing and mode == "eager" for spec in SPECS)
        own = [[(v, i if i is None else tf.constant(i)) for v, i in fed[r]] for r in own_ranks]
        step(on_replicas(strategy, own) if strategy else own[0], missing)
        expected.apply_ranks(
            [
                [
                    None if no else _dense(spec, *each)
                    for spec, each, no in zip(SPECS, row, missing, strict=True)
                ]
                for row in fed
            ]
        )
    resolver = strategy and strategy.cluster_resolver
    _compare(inner, expected, [resolver.task_id] if resolver else own_ranks)
    return inner, expected


def _build(options, implementation):
    random = np.random.default_rng(0)
    variables = [keras.Variable(random.normal(size=spec.shape), dtype=spec.dtype) for spec in SPECS]
    for variable, spec in zip(variables, SPECS, strict=True):
        variable.regularizer = keras.regularizers.L1L2(*LAYER_PENALTY) if spec.regularized else None
    penalty = options.get("regularizer")
    regularizer = penalty and keras.regularizers.L1L2(*penalty)
    optimizer = fo.DGCMomentum(
        **options | {"regularizer": regularizer}, implementation=implementation
    )
    optimizer.exclude_from_weight_decay(
        [v for v, s in zip(variables, SPECS, strict=True) if not s.decays]
    )
    add_groups(optimizer, variables, SPECS)
    return variables, optimizer


def _loss(variable, values, indices):
    used = variable.value if indices is None else tf.gather(variable.value, indices)
    loss = tf.cast(tf.reduce_sum(used * values), tf.float32)
    return loss + variable.regularizer(variable) if variable.regularizer else loss


def _compare(optimizer, expected, own_ranks):
    assert int(tf.convert_to_tensor(optimizer.iterations)) == expected.iterations == 6
    assert int(optimizer.skipped_steps) == 1
    assert set(expected.v) == {0, 1, 3}
    replicas = optimizer._engine.state.replicas
    for replica, rank in zip(replicas, own_ranks, strict=True):
        for i, (buffers, weight) in enumerate(
            zip(replica.parameters, expected.weights, strict=True)
        ):
            slots, actual = weight.slots[:2], [each.numpy() for each in buffers.slots.values()]
            if i in expected.v:
                slots = [
                    each[i][rank].reshape(weight.value.shape) for each in (expected.u, expected.v)
                ]
                # What is left of an entry is only as exact as the sum that it was taken from.
                sent = expected.sent[i][rank].reshape(weight.value.shape)
                slots[1], actual[1] = slots[1] + sent, actual[1] + sent
            assert_close([View(buffers).read_weight(), *actual], [weight.value, *slots])
            assert_same_bits([buffers.weight], [replicas[0].parameters[i].weight])
            if buffers.average is not None:
                assert_close([buffers.average], [weight.average])
