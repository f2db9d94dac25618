"""`Quantized` and `LocalUpdates` on any world of worlds.py, beside NumPy.

NumPy does the exchange. The rule's updates come from an optimizer that trains alone, which
test_combinations.py holds to its own oracle. The gradients are such that their sums are exact.
"""

import math

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests.gpu_check import codes
from tests.helpers import assert_close, assert_same_bits, in_mode, on_replicas, snapshot
from tests.pairwise import pairwise_cases
from tests.scenario import RULES
from tests.test_combinations import CLIPS, LAZY_RULES, MASTERS, REFUSED, STATES
from tf_fusedopt._backends.views import View

EXCHANGES = {
    **{f"bits{bits}": fo.Quantized(bits) for bits in (2, 4, 8)},
    "toplocal": fo.LocalUpdates(2, 0.9, 0.75, 0.5),
    "denselocal": fo.LocalUpdates(2, 0.0),
}
FACTORS = {
    "exchange": list(EXCHANGES),
    "clip": ["noclip", "clipnorm", "globalclip"],
    "window": ["nowindow", "window"],
    "scale": ["unscaled", "scaled"],
    "groups": ["ungrouped", "grouped"],
    "dtype": ["float32", "bfloat16"],
    "state": list(STATES),
    "master": list(MASTERS),
    "rows": ["dense", "sparse", "lazy"],
    "mode": ["eager", "graph"],
    "implementation": ["auto", "portable"],
}
# Two matrices, a table, a vector, and a small matrix.
_SHAPES, _TABLE, _FROZEN = [(47, 23), (32, 32), (130, 8), (40,), (3, 4)], 2, 1
_SCALE, _UPDATES, _OVERFLOW = 16.0, 6, 3


def cases(rules, **factors):
    def exists(case):
        is_lazy = case.get("rows") == "lazy"
        is_refused = (case.get("rule"), case.get("state")) in REFUSED
        # XLA fuses plain ops by their surroundings, so the other optimizer would round apart.
        if "local" in case.get("exchange", "") and _is_fused_by_xla(case):
            return False
        return not (is_refused or (is_lazy and case.get("rule", "sgd") not in LAZY_RULES))

    found = pairwise_cases({"rule": list(rules), **FACTORS, **factors}, exists)
    return {"-".join(case.values()): case for case in found}


def _is_fused_by_xla(case):
    path = case.get("mode"), case.get("implementation")
    return path == ("xla", "portable") or (
        case.get("rule", "").startswith("own") and path == ("graph", "auto")
    )


def _build(case, **more):
    random = np.random.default_rng(0)
    dtypes = [case["dtype"], "float32", case["dtype"], case["dtype"], "float32"]
    variables = [
        keras.Variable(random.normal(size=shape), dtype=dtype, name=f"kernel{index}")
        for index, (shape, dtype) in enumerate(zip(_SHAPES, dtypes, strict=True))
    ]
    cls, _, options = RULES[case["rule"]]
    options = {"weight_decay": 0.1, **options, **CLIPS[case["clip"]], **STATES[case["state"]]}
    options |= MASTERS[case["master"]] | ({"lazy": True} if case["rows"] == "lazy" else {})
    options["gradient_accumulation_steps"] = 2 if case["window"] == "window" else None
    optimizer = cls(0.125, **options, implementation=case["implementation"], **more)
    if case["groups"] == "grouped":
        optimizer.add_group(variables[:1], learning_rate_scale=0.5, weight_decay_scale=2.0)
        optimizer.add_group([variables[_FROZEN]], learning_rate_scale=0.0)
    return variables, optimizer


def _feed(case, micro_step, rank):
    """Each gradient's values, and its rows or None."""
    random, fed = np.random.default_rng([micro_step, rank]), []
    for index, shape in enumerate(_SHAPES):
        is_sparse = index == _TABLE and case["rows"] != "dense"
        rows = random.integers(0, 20, 6) if is_sparse else None
        values = random.integers(-100, 100, (6, *shape[1:]) if is_sparse else shape) / 64
        fed.append((np.float32(values), rows))
    return fed


def _gradients(fed, factor=1.0):
    return [
        values * factor if rows is None else tf.IndexedSlices(values * factor, rows)
        for values, rows in fed
    ]


def _dense(shape, values, rows):
    total = np.zeros(shape, np.float32)
    np.add.at(total, slice(None) if rows is None else rows, values)
    return total


def _weights(optimizer, position=0):
    return [
        View(own).read_weight().numpy()
        for own in optimizer._engine.state.replicas[position].parameters
    ]


class _Run:
    def __init__(self, world, case):
        self.world, self.case, self.exchange = world, case, EXCHANGES[case["exchange"]]
        local = world.size // world.processes
        self.ranks = range(world.process * local, (world.process + 1) * local)
        with world.scope():
            self.variables, self.ours = _build(case, exchange=self.exchange)
            self.is_scaled = case["scale"] == "scaled"
            scaled = fo.LossScaleOptimizer(self.ours, _SCALE) if self.is_scaled else self.ours
            self.optimizer = world.distributed(scaled)
        self.window = self.ours.gradient_accumulation_steps or 1
        # A strategy sums, and Horovod averages.
        self._share, strategy = 1 / world.size if world.splits_global_batch else 1.0, world.strategy

        def step(fed):
            factor = self.optimizer.scale_loss(tf.constant(self._share))
            self.optimizer.apply(_gradients(fed, factor), self.variables)

        whole = (lambda fed: strategy.run(step, (fed,))) if strategy else step
        is_split = case["mode"] == "xla" and world.size > 1
        self._step = fo.jit_compile(whole) if is_split else in_mode(case["mode"], whole)

    def windows(self):
        """Takes each, and then yields every rank's micro-steps."""
        for number in range(_UPDATES + 1):
            steps = range(number * self.window, (number + 1) * self.window)
            fed = [[_feed(self.case, s, rank) for s in steps] for rank in range(self.world.size)]
            if overflows := number == _OVERFLOW:
                fed[-1][0][0][0][0, 0] = math.inf if self.is_scaled else math.nan
            for micro_step in range(self.window):
                now = [each[micro_step] for each in fed]
                now = tf.nest.map_structure(lambda a: a if a is None else tf.constant(a), now)
                strategy = self.world.strategy
                self._step(on_replicas(strategy, now) if strategy else now[self.world.process])
            yield fed, overflows

    def rows(self, role, position):
        buffers = self.ours._engine.state.replicas[position].parameters
        return {
            i: b.exchange_state[role].numpy()
            for i, b in enumerate(buffers)
            if role in b.exchange_state
        }

    def of_all_ranks(self, own):
        """`own` has a float32 array for each local replica."""
        return np.concatenate(self.world.of_each_process(np.float32(own)))

    def require_path(self):
        summary = self.ours.summary(None)
        is_native = self.case["implementation"] == "auto"
        choices = [of_exchange for _, of_exchange in self.ours._engine.built.choices]
        assert all(choice.is_native for choice in choices) == is_native
        assert ("portable" not in summary) == is_native


def check_exchange(world, case):
    run = _Run(world, case)
    (_check_quantized if isinstance(run.exchange, fo.Quantized) else _check_local_updates)(run)
    assert int(run.ours.skipped_steps) == 1
    world.assert_alike(run.variables)
    run.require_path()


def _check_quantized(run):
    case, size, bits = run.case, run.world.size, run.exchange.bits
    variables, alone = _build(case, loss_scale_factor=float(size))
    rounded = [0, 1] + [_TABLE] * (case["rows"] != "lazy")
    residuals = [{i: np.zeros(_SHAPES[i], np.float32) for i in rounded} for _ in range(size)]
    for fed, overflows in run.windows():
        if not overflows:
            means = [
                [
                    sum(_dense(s, *each[i]) for each in own) / run.window
                    for i, s in enumerate(_SHAPES)
                ]
                for own in fed
            ]
            in_parts = size > 2 and not run.world.splits_global_batch
            sums = [sum(each) for each in zip(*means, strict=True)]
            factors = _residual_factors(case["clip"], means)
            given = [{i: own[i] for i in rounded} for own in means]
            for i, total in _summed(given, factors, residuals, bits, in_parts).items():
                sums[i] = total * (1 / factors[i])
            if _TABLE not in rounded:
                rows = np.unique([each[_TABLE][1] for own in fed for each in own])
                sums[_TABLE] = tf.IndexedSlices(sums[_TABLE][rows], rows)
            for _ in range(run.window):
                alone.apply(sums, variables)
        for position, rank in enumerate(run.ranks):
            own = run.rows("gradient_residual", position)
            for i in rounded:
                np.testing.assert_array_equal(own[i], residuals[rank][i])
            assert_close(_weights(run.ours, position), _weights(alone))
    assert residuals[0][0].any()


def _residual_factors(clip, gradients):
    """For each variable: the clip's factor at the replicas' root mean square norm."""
    squares = np.mean([[np.sum(np.float64(each) ** 2) for each in own] for own in gradients], 0)
    if clip == "globalclip":
        squares[:] = squares.sum()
    limit = next(iter(CLIPS[clip].values()), math.inf)
    factors = np.minimum(limit / np.sqrt(squares), 1)
    return np.float32(factors.astype(tf.bfloat16.as_numpy_dtype))


def _summed(gradients, factors, residuals, bits, in_parts):
    """What the ranks receive. It leaves the rest in `residuals`."""
    ranks = range(len(gradients))
    sums = {i: np.zeros_like(each) for i, each in gradients[0].items()}
    cuts = {i: codes.tiles_of(each.shape) for i, each in sums.items()}
    tiles = [(i, tile, sides) for i, (own, sides) in cuts.items() for tile in own]
    owners = [None] * len(tiles)
    if in_parts and len(tiles) >= len(ranks):
        words = [len(codes.rounded(sums[i][tile], sides, bits).words) for i, tile, sides in tiles]
        owners = _owners(words, len(ranks))

    def send(rank, i, tile, sides, others=0):
        left = residuals[rank][i][tile]
        # The others' sum is decoded at the gradient's scale, so it is scaled back with it.
        left += (others * (1 / factors[i]) + gradients[rank][i][tile]) * factors[i]
        sent = codes.rounded(left, sides, bits).values
        left -= sent
        return sent

    for (i, tile, sides), owner in zip(tiles, owners, strict=True):
        total = sum(send(rank, i, tile, sides) for rank in ranks if rank != owner)
        sums[i][tile] = total if owner is None else send(owner, i, tile, sides, total)
    return sums


def _owners(words, ranks):
    """A rank takes tiles until it has reached its share, or the later ranks need the rest."""
    owners = [0]
    for tile in range(1, len(words)):
        rank = owners[-1]
        has_enough = sum(words[:tile]) >= sum(words) * (rank + 1) // ranks
        owners.append(rank + 1 if has_enough or len(words) - tile < ranks - rank else rank)
    return owners


def _check_local_updates(run):
    exchange, size = run.exchange, run.world.size
    alone = [_build(run.case, skip_nonfinite=True) for _ in run.ranks]
    for variables, optimizer in alone:
        optimizer.build(variables)
    common, updates = _weights(alone[0][1]), 0
    momenta = [np.zeros_like(each) for each in common]
    residuals = [np.zeros((size, each.size), np.float32) for each in common]

    def end_round():
        for i, anchor in enumerate(common):
            own = [np.ravel(anchor - _weights(optimizer)[i]) for _, optimizer in alone]
            residuals[i] += run.of_all_ranks(own)
            if i == _FROZEN and run.case["groups"] == "grouped":
                continue
            is_whole = exchange.sparsity == 0 or i > _TABLE
            sent = residuals[i].copy() if is_whole else _largest(residuals[i], exchange.sparsity)
            residuals[i] -= sent
            change = sent.sum(0).reshape(anchor.shape) / size
            momenta[i] = exchange.outer_momentum * momenta[i] + change
            step = change + exchange.outer_momentum * momenta[i]
            common[i] = anchor - exchange.outer_learning_rate * step
        _compare_and_follow(run, alone, common, momenta, residuals)

    for fed, overflows in run.windows():
        if not (overflows and run.is_scaled):
            updates += 1
            for rank, (variables, optimizer) in zip(run.ranks, alone, strict=True):
                _update_alone(optimizer, variables, fed[rank])
        if ends := updates == exchange.every:
            end_round()
            updates = 0
        for position, (_, optimizer) in enumerate(alone):
            assert_same_bits(_weights(run.ours, position), _weights(optimizer))
        flag = 4 * (run.is_scaled and size > 1)
        assert int(run.ours.bytes_sent) > flag if ends and size > 1 else run.ours.bytes_sent == flag
    assert updates == (0 if run.is_scaled else 1)
    run.optimizer.synchronize()
    if updates:
        end_round()


def _update_alone(optimizer, variables, micro_steps):
    """One that it leaves out still counts."""
    is_left_out = not np.isfinite(micro_steps[0][0][0]).all()
    scalars = [optimizer._engine.state[name] for name in optimizer._rule().scalars]
    if not is_left_out:
        for fed in micro_steps:
            optimizer.apply(_gradients(fed), variables)
        return
    counting = {id(optimizer.variables[0].value), *map(id, scalars)}
    kept = [each for each in (*variables, *optimizer.variables) if id(each.value) not in counting]
    before = snapshot(kept)
    for fed in micro_steps:
        optimizer.apply(_gradients([(np.zeros_like(v), rows) for v, rows in fed]), variables)
    for variable, value in zip(kept, before, strict=True):
        variable.assign(value)


def _largest(residuals, sparsity):
    sent, k = np.zeros_like(residuals), max(1, round(residuals.shape[1] * (1 - sparsity)))
    for own, left in zip(sent, residuals, strict=True):
        chosen = np.argsort(-np.abs(left), kind="stable")[:k]
        own[chosen] = left[chosen].astype(tf.bfloat16.as_numpy_dtype)
    return sent


def _compare_and_follow(run, alone, common, momenta, residuals):
    """The next round begins from our very bits, as a last place could change what is chosen."""
    for position, (rank, (_, optimizer)) in enumerate(zip(run.ranks, alone, strict=True)):
        left = run.rows("update_residual", position).values()
        for actual, expected in zip(left, residuals, strict=True):
            np.testing.assert_array_equal(np.ravel(actual), expected[rank])
        assert_close(list(run.rows("outer_momentum", position).values()), momenta)
        ours, theirs = (
            run.ours._engine.state.replicas[position],
            optimizer._engine.state.replicas[0],
        )
        for expected, own, other in zip(common, ours.parameters, theirs.parameters, strict=True):
            actual = View(own).read_weight()
            if own.rounds_weight:
                np.testing.assert_allclose(actual, expected, rtol=2.0**-7, atol=1e-6)
            else:
                assert_close([actual], [expected])
            other.weight.assign(own.weight)
            if own.master is not None:
                other.master.assign(own.master)
            for name, slot in own.slots.items():
                rule = run.ours._rule()
                if rule.follow_weight or rule.weight_slots:  # test_slow_links.py tests how.
                    other.slots[name].assign(slot)
                assert_same_bits([slot], [other.slots[name]])
    common[:] = _weights(run.ours)
    run.world.assert_alike(run.variables)
