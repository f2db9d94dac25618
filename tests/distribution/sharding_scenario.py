"""Trains a sharded optimizer beside a whole one: alone, under a strategy, or as one rank."""

import math

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import assert_close, assert_same_bits, copies, in_mode, on_replicas
from tests.resuming import scope_of
from tests.scenario import LAYER_PENALTY, RULES, Spec, add_groups
from tf_fusedopt._backends.views import ShardView, View
from tf_fusedopt._core.optimizer import checks_of

OPTIONS = {
    "global": {"global_clipnorm": 2.0, "weight_decay": 0.2, "use_ema": True},
    "window": {"gradient_accumulation_steps": 2, "clipnorm": 1.5, "regularizer": "l2"},
    "keras": {"clipvalue": 0.3, "weight_decay": 0.2, "decay_in_trust_ratio": False, "alignment": 4},
}
SPECS = [
    Spec((23, 19), regularized=True),
    Spec((0,)),
    Spec((9, 17), "bfloat16", adapts=False, scales=(0.5, 2.0)),
    Spec((40, 3), sparse=True, scales=(1.5, 0.5)),
    Spec((70,), "float16", decays=False),
    Spec((), missing=(0, 1)),
]
_OVERFLOW = 2


def _feed(specs, micro_step, rank, ranks):
    """Multiples of 1/32, whose sums stay exact in 16 bits."""
    random, fed = np.random.default_rng([micro_step, rank]), []
    for spec in specs:
        shape = (6, *spec.shape[1:]) if spec.sparse else spec.shape
        values = np.array(random.integers(-24, 25, shape) / 32)
        if micro_step == _OVERFLOW and rank == ranks - 1 and not fed:
            values.flat[-1] = math.inf
        indices = tf.constant(random.integers(0, 9, 6)) if spec.sparse else None
        fed.append((tf.cast(values, spec.dtype), indices))
    return fed


class _Job:
    def __init__(self, cls, specs, options, wrap=lambda optimizer: optimizer):
        random = np.random.default_rng(0)
        self.variables = [keras.Variable(random.normal(size=s.shape), dtype=s.dtype) for s in specs]
        pairs = list(zip(self.variables, specs, strict=True))
        for variable, spec in pairs:
            variable.regularizer = (
                keras.regularizers.L1L2(*LAYER_PENALTY) if spec.regularized else None
            )
        self.inner = cls(0.05, **options)
        self.inner.exclude_from_weight_decay([v for v, spec in pairs if not spec.decays])
        if isinstance(self.inner, fo.FusedLAMB | fo.FusedLARS):
            self.inner.exclude_from_layer_adaptation([v for v, spec in pairs if not spec.adapts])
        add_groups(self.inner, self.variables, specs)
        self.optimizer = wrap(fo.LossScaleOptimizer(self.inner, 16.0, dynamic_growth_steps=2))

    def step(self, feeds, missing):
        """The loss is the sum over `feeds`."""
        with tf.GradientTape() as tape:
            terms = [
                _loss(variable, *own)
                for fed in feeds
                for variable, own, absent in zip(self.variables, fed, missing, strict=True)
                if not absent
            ]
            loss = self.optimizer.scale_loss(tf.add_n(terms))
        self.optimizer.apply(tape.gradient(loss, self.variables), self.variables)
        return loss  # As `fit` does. TensorFlow prunes less from a function with no result.


def _loss(variable, values, indices):
    used = variable.value if indices is None else tf.gather(variable.value, indices)
    loss = tf.cast(tf.reduce_sum(used * values), tf.float32)
    return loss + variable.regularizer(variable) if variable.regularizer else loss


def check_sharded(options, mode="graph", strategy=None, horovod=None, specs=SPECS, rule=None):
    """Returns the sharded optimizer, whose replicas are summed. Without a `rule` it is LAMB."""
    ranks = strategy.num_replicas_in_sync if strategy else horovod.size() if horovod else 1
    cls, _, own = RULES[rule or "lamb"]
    options = {"implementation": "native", **own, **options}
    wrap = (lambda each: horovod.DistributedOptimizer(each, op=horovod.Sum),) if horovod else ()
    with scope_of(strategy):
        job = _Job(
            cls if rule else fo.DistributedFusedLAMB, specs, options | {"shard_state": True}, *wrap
        )
    own_arguments = set(checks_of(fo.DistributedFusedLAMB)) - set(checks_of(fo.FusedLAMB))
    whole = _Job(cls, specs, {k: v for k, v in options.items() if k not in own_arguments})
    step = in_mode(mode, (lambda *fed: strategy.run(job.step, fed)) if strategy else job.step)
    for micro_step in range(5 * options.get("gradient_accumulation_steps", 1)):
        if micro_step == 4 and hasattr(whole.inner, "beta_1"):
            job.inner.beta_1 = whole.inner.beta_1 = 0.75
        feeds = [_feed(specs, micro_step, rank, ranks) for rank in range(ranks)]
        missing = tuple(micro_step in spec.missing and mode == "eager" for spec in specs)
        own = [feeds[horovod.rank() if horovod else 0]]
        step(on_replicas(strategy, [[fed] for fed in feeds]) if strategy else own, missing)
        whole.step(feeds, missing)
    _compare(job, whole.inner)
    return job.inner


def _compare(job, whole):
    ours = job.inner
    assert (int(tf.convert_to_tensor(ours.iterations)), int(ours.skipped_steps)) == (4, 1)
    assert_close([ours.grad_norm], [whole.grad_norm])
    for index, expected in enumerate(whole._engine.state.replicas[0].parameters):
        full = np.ravel(View(expected).read_weight())
        # Masters that differ in their last bit may round to neighbours in 16 bits.
        spacing = 1e-5 if expected.master is None else 2.0**-7
        assert_close([np.ravel(copies(job.variables[index])[0])], [full], spacing)
        for replica in ours._engine.state.replicas:
            piece = replica.shards[index]
            wanted = [full, *(np.ravel(slot) for slot in expected.slots.values())]
            if piece.shard_range:
                held = [ShardView(piece).read_weight(), *piece.slots.values()]
                assert_close(held, [each[slice(*piece.shard_range)] for each in wanted])
            elif replica["spans"][index, 1] > 0:
                held = [View(piece).read_weight(), *piece.slots.values()]
                assert_close(list(map(np.ravel, held)), wanted)
            else:
                assert {slot.shape.num_elements() for slot in piece.slots.values()} == {0}
            assert_same_bits([piece.weight], copies(job.variables[index])[:1])
            if expected.average is not None:
                assert_close([replica.parameters[index].average], [expected.average], spacing)
