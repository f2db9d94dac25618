"""DGC's three stages on any backend. They take no norm, so float32 NumPy gives their very bits."""

from dataclasses import dataclass, replace

import numpy as np

from tests.gpu_check import abi
from tests.gpu_check.cases import CHUNK
from tests.gpu_check.compare import MismatchError, narrowed, widened

_MOMENTUM, _RATE, _REPLICAS = np.float32(0.5), np.float32(0.3), 3
_KINDS = {
    "normal": lambda random, n: random.normal(size=n),
    "zeros": lambda random, n: np.zeros(n),
    "equal": lambda random, n: random.choice([-2.0, 2.0], n),
    "ties": lambda random, n: random.integers(-3, 4, n),
    "few": lambda random, n: random.normal(size=n) * (random.random(n) < 0.001),
    "ascending": lambda random, n: 1 + np.arange(n) * 2.0**-23,
    "wide": lambda random, n: random.normal(size=n) * 10.0 ** random.integers(-30, 30, n),
    # Large exactly where the CPU takes its sample, so that its threshold is too high.
    "sampled": lambda random, n: random.random(n) + 9 * np.isin(np.arange(n), _sampled(n)),
}


def _sampled(size):
    return [((i * 0x9E3779B97F4A7C15 % 2**64) >> 32) * size >> 32 for i in range(1024)]


@dataclass(frozen=True)
class Case:
    name: str
    tensors: list  # (kind, size, keep, dtype)
    masking: bool = True
    inactive: tuple = ()
    square_sum: float = 1.0
    rate_scales: tuple = ()


_MIXED = [
    ("normal", 2 * CHUNK + 5, 700, np.float32),
    ("ties", 1031, 500, np.float16),
    ("normal", 77, 77, abi.BFLOAT16),
    ("normal", 1, 1, np.float32),
]
CASES = [
    Case("mixed", _MIXED),
    Case("unmasked", _MIXED, masking=False, inactive=(1,)),
    Case("scaled", _MIXED, rate_scales=(0.7, 0, 3, 1)),
    Case("skipped", _MIXED, square_sum=np.nan),
    *(Case(kind, [(kind, 3 * CHUNK + 1, k, np.float32) for k in (1, 1500)]) for kind in _KINDS),
    Case("long", [("normal", 2**18 + 9, 9000, np.float32)]),
    Case("segments", [("ascending", n, 3, np.float32) for n in (2**16, 2**16 + 1, 3 * 2**16)]),
    Case("many", [("normal", 3 + i % 5, 2, np.float32) for i in range(230)]),
]


def check(case, backend):
    random = np.random.default_rng(0)
    states = [_new_state(random, *tensor) for tensor in case.tensors]
    expected = [{name: array.copy() for name, array in state.items()} for state in states]
    keep = [tensor[2] for tensor in case.tensors]
    takes = [np.isfinite(case.square_sum) and i not in case.inactive for i in range(len(keep))]

    def run(stage, tensors, packed=None):
        rule = "dgc" if stage == abi.UPDATE else abi.NO_RULE
        divisor = _REPLICAS if stage == abi.SCATTER else 1
        inputs = _inputs(case, backend.library.settings(rule, momentum=_MOMENTUM), divisor)
        backend.run(abi.Call(stage, rule, inputs, tensors, skip_nonfinite=True, packed=packed))

    updated = [abi.Tensor(abi.DENSE, 0, state) for state in states]
    selected = [to_select(t, k, case.masking) for t, k in zip(updated, keep, strict=True)]
    scattered = [to_scatter(t, k) for t, k in zip(updated, keep, strict=True)]

    own = [_select(*each, case.masking) for each in zip(expected, keep, takes, strict=True)]
    sizes = [tensor[1] for tensor in case.tensors]
    words = np.concatenate(
        [_words(*each, n) * took for each, n, took in zip(own, sizes, takes, strict=True)]
    )
    packed = np.ones((1, len(words)), np.float32)
    run(abi.UPDATE, updated)
    run(abi.SELECT, selected, packed)
    _require_equal(case, "what is sent", packed[0], words)

    # The other replicas' entries meet some of this one's.
    received = [
        [entries, *(_random_entries(random, state, k) for _ in range(_REPLICAS - 1))]
        for entries, state, k in zip(own, expected, keep, strict=True)
    ]
    by_tensor = [[_words(*e, n) for e in each] for each, n in zip(received, sizes, strict=True)]
    run(abi.SCATTER, scattered, np.concatenate(by_tensor, axis=1).view(np.float32))
    for i, (state, wanted) in enumerate(zip(states, expected, strict=True)):
        scale = case.rate_scales[i] if case.rate_scales else 1
        if takes[i] and scale:
            _scatter(wanted, received[i], np.float32(float(_RATE) * scale))
        for name, array in state.items():
            _require_equal(case, f"{name} of tensor {i}", array, wanted[name])


def to_select(tensor, keep, masking=True):
    """What SELECT takes of a tensor that the rule "dgc" has updated."""
    arrays = {"weight": tensor.arrays["slot_1"]}
    if masking:
        arrays["slot_0"] = tensor.arrays["slot_0"]
    formats = tensor.slot_formats[:1] if masking else ()
    return abi.Tensor(abi.ZERO, 0, arrays, tensor.shifted, keep, formats)


def to_scatter(tensor, keep):
    arrays = {name: tensor.arrays[name] for name in ("weight", "master") if name in tensor.arrays}
    return replace(tensor, source=abi.ZERO, arrays=arrays, keep=keep, slot_formats=())


def _inputs(case, settings, divisor):
    scales = np.array([(scale, 1) for scale in case.rate_scales], np.float64)
    return {
        **({"scales": scales} if case.rate_scales else {}),
        "micro_step": np.array(0, np.int64),
        "learning_rate": np.array(_RATE),
        "divisor": np.array(divisor, np.float32),
        "settings": settings,
        "active": np.array([i not in case.inactive for i in range(len(case.tensors))]),
        "given_square_sum": np.array(case.square_sum),
    }


def _new_state(random, kind, size, keep, dtype):
    weight, values = random.normal(size=size), np.float32(_KINDS[kind](random, size))
    state = {"weight": narrowed(weight, dtype), "slot_0": values, "slot_1": 2 * values}
    if dtype != np.float32:  # Half of the masters are stale.
        state["master"] = np.float32(weight * (np.arange(size) % 2))
    return {**state, "gradient": values / 2}


def _pack(indices, values):
    return indices, narrowed(values, abi.BFLOAT16)


def _words(indices, halves, size):
    counts = np.searchsorted(indices, range(2**16, size, 2**16))
    return np.concatenate([indices % 2**16 << 16 | halves, counts]).astype(np.uint32)


def _select(state, k, takes, masking):
    if not takes:
        return _pack(np.arange(k), np.zeros(k))
    u, v = state["slot_0"], state["slot_1"]
    u[...] = u * _MOMENTUM + state["gradient"]
    v += u
    indices = np.sort(np.argsort(-np.abs(v), kind="stable")[:k])
    entries = _pack(indices, v[indices])
    v[indices] -= widened(entries[1])
    if masking:
        u[indices] = 0
    return entries


def _random_entries(random, state, k):
    indices = np.sort(random.choice(len(state["weight"]), k, replace=False))
    return _pack(indices, random.normal(size=k))


def _scatter(state, replicas, rate):
    weight = state["weight"]
    for at, halves in replicas:
        values = np.float32(widened(halves))
        full = state.get("master", weight)
        stale = narrowed(full[at], weight.dtype) != weight[at]
        full[at] = np.where(stale, widened(weight[at]), full[at])
        full[at] -= values * (rate / np.float32(_REPLICAS))
        weight[at] = narrowed(full[at], weight.dtype)


def _require_equal(case, what, actual, expected):
    if actual.tobytes() != expected.tobytes():
        raise MismatchError(f"{case.name}: {what} differs from NumPy's")
