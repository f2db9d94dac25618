"""Every pair of features meets in some case, and every case matches the oracle."""

import math
import random
from inspect import signature

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.devices import SECOND
from tests.pairwise import pairwise_cases
from tests.scenario import RULES, Scenario, Spec

CLIPS = {
    "noclip": {},
    "clipvalue": {"clipvalue": 0.3},
    "clipnorm": {"clipnorm": 1.5},
    "globalclip": {"global_clipnorm": 2.0},
}
DECAYS = {
    "nodecay": {},
    "decoupled": {"weight_decay": 0.2},
    "optimizerl1l2": {"regularizer": (0.02, 0.1)},
    "layer": {"weight_decay": 0.2, "regularizer": (0.02, 0.1)},
    "stacked": {"weight_decay": 0.2, "regularizer": (0.02, 0.1), "decay_regularized": True},
}
WINDOWS = {
    "nowindow": {},
    "mean2": {"gradient_accumulation_steps": 2},
    "counted2": {"gradient_accumulation_steps": 2},
    "sum3": {"gradient_accumulation_steps": 3, "accumulation_reduction": "sum"},
}
AVERAGES = {
    "noema": {},
    "ema": {"use_ema": True, "ema_momentum": 0.7},
    "emaoverwrite": {"use_ema": True, "ema_momentum": 0.7, "ema_overwrite_frequency": 2},
}
STATES = {"wide": {}, "halves": {"state_dtype": "bfloat16"}, "bytes": {"state_dtype": "int8"}}
MASTERS = {"whole": {}, **{name: {"master_weights": name} for name in ("remainder", "none")}}
FAULTS = {"nan": math.nan, "overflow": math.inf, "spike": 256.0}
# test_narrow_state.py has their errors.
REFUSED = {
    ("full_rmsprop", "halves"),
    *((r, "bytes") for r in ("full_rmsprop", "ftrl", "adafactor")),
}
LAZY_RULES = {name for name, (cls, *_) in RULES.items() if "lazy" in signature(cls).parameters}
FACTORS = {
    "clip": list(CLIPS),
    "decay": list(DECAYS),
    "window": list(WINDOWS),
    "average": list(AVERAGES),
    "groups": ["ungrouped", "grouped"],
    "changes": ["fixed", "assigned", "scheduled"],
    "scale": ["unscaled", "static", "dynamic"],
    "dtype": ["float32", "float16", "bfloat16", "mixed_float16", "mixed_bfloat16"],
    "accumulator": ["widesums", "halfsums"],
    "state": ["wide", "halves", "bytes"],
    "master": ["whole", "remainder", "none"],
    "calls": ["onecall", "early"],
    "rows": ["dense", "sparse", "lazy"],
    "constraint": ["free", "constrained"],
    "fault": list(FAULTS),
    "weights": ["kept", "replaced"],
    "monitor": ["unmonitored", "monitored"],
    "mode": ["eager", "graph", "xla"],
    "strategy": ["alone", "onedevice", "mirrored"],
}


def non_negative(weight):
    return (weight + abs(weight)) / 2


def pruned(weight):
    return weight * [float(column % 3 > 0) for column in range(weight.shape[-1])]


def unit(weight):
    squares = tf.reduce_sum(weight**2, 0) if tf.is_tensor(weight) else np.sum(weight**2, 0)
    return weight / (squares + 1e-12) ** 0.5  # FTRL can clear a whole column.


def exists(case):
    if (case.get("rule"), case.get("state")) in REFUSED:
        return False
    # The oracle cannot follow a rounding that the update then clears. test_narrow_state.py has it.
    if case.get("accumulator") == "halfsums" and case.get("decay") in ("layer", "stacked"):
        return False
    return case.get("rows") != "lazy" or case.get("rule", "sgd") in LAZY_RULES


# The portable path is slow to trace, and its stages do not know the rule. test_rules.py has each.
CASES = [
    pytest.param(case, implementation, id="-".join([implementation, *case.values()]))
    for implementation, rules in (
        ("native", RULES),
        ("portable", ["amsgrad", "lamb", "lars", "layer_muon"]),
    )
    for case in pairwise_cases({"rule": list(rules), **FACTORS}, exists)
]


@pytest.mark.sweep(22)
@pytest.mark.filterwarnings("ignore:`lazy=True` does not apply")
@pytest.mark.parametrize(("case", "implementation"), CASES)
def test_matches_the_oracle(case, implementation, mirrored, monkeypatch):
    monkeypatch.setattr("tf_fusedopt._state.layout.MIN_ELEMENTS_FOR_INT8", 30)
    if case["calls"] == "early":
        monkeypatch.setattr("tf_fusedopt._graph.optimizer_in_backward.BUCKET_BYTES", 1)
    options = {
        **STATES[case["state"]],
        **MASTERS[case["master"]],
        **CLIPS[case["clip"]],
        **DECAYS[case["decay"]],
        **WINDOWS[case["window"]],
        **AVERAGES[case["average"]],
        **({"accumulator_dtype": "bfloat16"} if case["accumulator"] == "halfsums" else {}),
        **({"lazy": True} if case["rows"] == "lazy" else {}),
        **({"loss_scale_factor": 8.0} if case["scale"] == "static" else {}),
    }
    window, policy = options.get("gradient_accumulation_steps", 1), keras.DTypePolicy(case["dtype"])
    dtype = policy.variable_dtype
    sparse, regularized = case["rows"] != "dense", case["decay"] in ("layer", "stacked")
    specs = [
        # On the tape, as in eager mode, a 16-bit regularizer is rounded to 16 bits.
        Spec((7, 5), dtype if case["mode"] != "eager" else "float32", regularized=regularized),
        Spec((23, 19), dtype, sparse=sparse),
        Spec((11, 3), sparse=sparse, decays=False, missing=(3 * window - 1,)),
        Spec((), dtype, adapts=False),
    ]
    for spec in specs if policy.compute_dtype != dtype else ():
        spec.used_as = policy.compute_dtype
    if case["groups"] == "grouped":
        specs[0].scales, specs[1].scales, specs[2].scales = (0.5, 2.0), (1.5, 0.25), (0.0, 0.5)
    strategies = {"mirrored": mirrored, "onedevice": tf.distribute.OneDeviceStrategy(SECOND)}
    if case["constraint"] == "constrained":
        specs[0].constraint, specs[1].constraint, specs[2].constraint = non_negative, pruned, unit
    skips = case["scale"] != "unscaled" or case["strategy"] == "mirrored"
    if not (skips or case["clip"] == "globalclip" or case["fault"] == "spike"):
        options["skip_nonfinite"] = True
    chance = random.Random("-".join(case.values()))
    Scenario(
        case["rule"],
        specs,
        options,
        implementation,
        case["mode"],
        strategies.get(case["strategy"]),
        dynamic_scale=case["scale"] == "dynamic",
        overflows=(chance.randrange(3 * window),),
        fault=FAULTS[case["fault"]],
        replaced_at=window * chance.randrange(2, 5) if case["weights"] == "replaced" else None,
        changes=case["changes"],
        counts=(3, 6) if case["window"] == "counted2" else (None,),
        steps=5 * window + 1,
        monitored=case["monitor"] == "monitored",
    ).check()
