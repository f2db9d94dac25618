"""The three stages for pieces on any backend, with each variable cut in two as if by two shards."""

from dataclasses import dataclass

import numpy as np

from tests.gpu_check import abi
from tests.gpu_check.cases import CHUNK
from tests.gpu_check.compare import TOLERANCE, MismatchError, narrowed, widened
from tests.oracle import Oracle, Weight

# The size, where it is cut, and the dtype.
_VARIABLES = [(3 * CHUNK + 7, CHUNK + 1, np.float32), (90, 64, np.float16), (5, 1, abi.BFLOAT16)]
_SCALES = [(1, 1), (0.5, 3), (2, 0)]


@dataclass(frozen=True)
class Case:
    name: str
    clip: str | None
    overflows: bool = False
    rule: str = "lamb"


CASES = [Case(str(clip), clip) for clip in abi.CLIPS[::-1]] + [Case("skipped", None, True)]
CASES += [Case(rule, "clipnorm", rule=rule) for rule in ("adam", "lars")]


def check(case, backend):
    random = np.random.default_rng(0)
    wholes = [narrowed(random.normal(size=size), dtype) for size, _, dtype in _VARIABLES]
    gradients = [np.float32(random.normal(size=size)) for size, _, _ in _VARIABLES]
    gradients[0][-1] = np.inf if case.overflows else 1
    options = {"epsilon": 0.01, "weight_decay": 0.1, **({case.clip: 0.5} if case.clip else {})}
    if case.rule == "lars":
        options |= {"momentum": 0.9, "trust_coefficient": 0.5}
    weights = [Weight(widened(whole)) for whole in wholes]
    for weight, scales in zip(weights, _SCALES, strict=True):
        weight.rate_scale, weight.decay_scale = scales
    oracle = Oracle(case.rule, weights, 0.25, skip_nonfinite=True, **options)
    oracle.apply(gradients)
    settings = vars(oracle) | {"clip_limit": 0.5}
    del settings["rule"]

    slots = abi.SLOTS[: backend.library.rule(case.rule).slots]
    shards = [
        [
            _piece(w[part], g[part], slots)
            for w, g, part in zip(wholes, gradients, parts, strict=True)
        ]
        for parts in zip(*((slice(at), slice(at, None)) for _, at, _ in _VARIABLES), strict=True)
    ]

    def run(stage, **given):
        inputs = {
            "micro_step": np.array(0, np.int64),
            "learning_rate": np.array(0.25, np.float32),
            "divisor": np.array(1, np.float32),
            "settings": backend.library.settings(case.rule, **settings),
            "scales": np.array(_SCALES, np.float64),
            **given,
        }
        tables = [None if stage == abi.APPLY_SHARDS else np.ones((3, 2)) for _ in shards]
        for tensors, sums in zip(shards, tables, strict=True):
            clip = abi.CLIPS.index(case.clip)
            backend.run(abi.Call(stage, case.rule, inputs, tensors, clip, True, sums=sums))
        return None if stage == abi.APPLY_SHARDS else sum(tables)

    measured = run(abi.MEASURE_SHARDS)
    total = np.array(measured.sum())
    probed = run(abi.PROBE_SHARDS, given_square_sum=total, given_sums=measured)
    run(abi.APPLY_SHARDS, given_square_sum=total, given_sums=np.stack([measured, probed]))
    for i, weight in enumerate(weights):
        full = "weight" if wholes[i].dtype == np.float32 else "master"
        for name, wanted in zip((full, *slots), (weight.value, *weight.slots), strict=False):
            actual = np.concatenate([shard[i].arrays[name] for shard in shards])
            if not np.max(np.abs(actual - wanted)) <= TOLERANCE * np.max(np.abs(wanted)):
                raise MismatchError(f"{case.name}: {name} of variable {i} differs from the oracle")


def _piece(weight, gradient, slots):
    arrays = {"weight": weight.copy(), "gradient": gradient.copy()}
    arrays |= {name: np.zeros(len(weight), np.float32) for name in slots}
    if weight.dtype != np.float32:
        arrays["master"] = np.float32(widened(weight))
    return abi.Tensor(abi.DENSE, abi.DECAYED, arrays)
