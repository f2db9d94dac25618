"""The cases that every backend runs: a GPU, its emulation, the CPU kernels and the XLA handlers."""

from dataclasses import dataclass, field, replace

import numpy as np

from tests.gpu_check.abi import BFLOAT16, SLOTS, STATE

CHUNK = 8192  # The elements that one block takes.


@dataclass(frozen=True)
class Variable:
    """`gradients` is gone through in turn, one word for each micro-step:

    dense, sparse   as named
    empty           sparse, with no entries
    stray           sparse, with rows out of range and padding as well
    padded          sparse, with thousands of entries on one row, and dozens on some others
    zero            no array: the regularizers alone
    none            no gradient
    inactive        dense, but switched off on the device
    """

    shape: tuple
    gradients: tuple = ("dense",)
    dtype: type = np.float32
    gradient_dtype: type | None = None
    penalty: tuple | None = None
    decays: bool = True
    adapts: bool = True
    shifted: tuple = ()
    scale: float = 1.0
    scales: tuple = (1, 1)  # Of the rate and of the decay.
    accumulator_dtype: type = np.float32
    exact: bool = False  # Whether its gradients are eighths, whose sums no type or order rounds.


@dataclass(frozen=True)
class Case:
    """`options` are the oracle's. `poison` is (micro-step, variable, value)."""

    name: str
    options: dict
    variables: list
    micro_steps: int = 3
    loss_scale: float = 1.0
    poison: tuple | None = None
    calls: int = field(default=1, kw_only=True)  # Above 1, they share a given_square_sum.


# A large epsilon keeps Adam well conditioned where a gradient is near zero, and a large rate keeps
# a step far above the tolerance.
RULES = {
    "sgd": {"rule": "sgd"},
    "momentum": {"rule": "sgd", "momentum": 0.9},
    "nesterov": {"rule": "sgd", "momentum": 0.8, "nesterov": True},
    "heavy_ball": {"rule": "heavy_ball", "momentum": 0.8, "nesterov": True},
    "direction": {"rule": "direction", "momentum": 0.8, "nesterov": True},
    "adam": {"rule": "adam", "epsilon": 1e-2},
    "amsgrad": {"rule": "adam", "epsilon": 1e-2, "amsgrad": True, "beta_2": 0.6},
    "lamb": {"rule": "lamb", "epsilon": 1e-2},
    "keras_lamb": {"rule": "lamb", "epsilon": 1e-2, "decay_in_trust_ratio": False},
    "lars": {"rule": "lars", "momentum": 0.9, "trust_coefficient": 0.5, "epsilon": 0.0},
    "lion": {"rule": "lion", "beta_2": 0.7},
    "rmsprop": {"rule": "rmsprop", "epsilon": 1e-2},
    "full_rmsprop": {"rule": "rmsprop", "epsilon": 1e-2, "momentum": 0.5, "centered": True},
    "adadelta": {"rule": "adadelta", "epsilon": 1e-2, "learning_rate": 0.8},
    "adagrad": {"rule": "adagrad", "epsilon": 1e-2},
    "adamax": {"rule": "adamax", "epsilon": 1e-2, "beta_2": 0.6},
    "ftrl": {"rule": "ftrl", "l1_regularization_strength": 0.5, "l2_regularization_strength": 0.3},
    "powered_ftrl": {
        "rule": "ftrl",
        "learning_rate_power": -0.3,
        "l2_shrinkage_regularization_strength": 0.2,
        "beta": 0.1,
    },
    "nadam": {"rule": "nadam", "epsilon": 1e-2},
    "schedule_free": {"rule": "schedule_free_adamw", "epsilon": 1e-2, "warmup_steps": 2},
    "muon": {"rule": "muon", "epsilon": 1e-2, "adam_lr_ratio": 0.5, "adam_weight_decay": 0.2},
    "adafactor": {"rule": "adafactor", "epsilon_1": 1e-2, "clip_threshold": 0.9},
}
EMA = {"use_ema": True, "ema_momentum": 0.7}
DECAYS = {"weight_decay": 0.1, "regularizer": (0.01, 0.02)}
EVERY_ARRAY = (*STATE, "gradient")

# Around each boundary: a pack, one round of a block, four rounds, and a chunk.
EDGES = [
    Variable(shape)
    for shape in [(), (3,), (4,), (5, 7), (1023,), (1028,), (4095,), (4099,), (CHUNK,)]
] + [Variable((2 * CHUNK + 5,)), Variable((9,), scale=1e-2)]

# Every flag. Most end within a pack, and so take the general form of a kernel: see _whole.
MIXED = [
    Variable((CHUNK + 3,)),
    Variable((0, 4)),
    Variable((33, 5), penalty=(0.02, 0.03)),
    Variable((70,), decays=False),
    Variable((71,), adapts=False),
    Variable((1030,), dtype=np.float16),
    Variable((1029,), dtype=BFLOAT16, penalty=(0.0, 0.03)),
    Variable((131,), shifted=EVERY_ARRAY),
    Variable((40, 6), ("sparse",)),
    Variable((12,), ("none",)),
    Variable((13,), ("zero",), penalty=(0.01, 0.0)),
    Variable((34,), scales=(0.3, 2)),
    Variable((7, 5), penalty=(0.02, 0.03), scales=(2, 0)),
    Variable((36,), scales=(0, 1)),
    Variable((6, 3), dtype=BFLOAT16, scales=(0, 1)),
]

TABLES = [
    Variable((300, 32), ("sparse",)),
    Variable((2900, 3), ("sparse", "empty")),  # Packs and chunks straddle its rows.
    Variable((50,), ("sparse",)),
    Variable((5, 2051), ("sparse",)),
    Variable((3, CHUNK + 4), ("sparse",)),
    Variable((30, 8), ("sparse",), penalty=(0.01, 0.02)),
    Variable((31, 10), ("sparse",), dtype=BFLOAT16),
    Variable((32, 4), ("sparse",), dtype=np.float16, shifted=("gradient",)),
    Variable((20, 5), ("stray",)),
    Variable((21, 4), ("empty",)),
    Variable((4, 0), ("sparse",)),
    Variable((19,)),
]

# For Adafactor: around a pack, a warp, a band and a chunk, and with more axes.
MATRICES = [
    *(Variable(shape) for shape in [(1, 1), (1, 9), (70, 1), (3, 2, 37, 1), (2, 3, 17, 5)]),
    *(Variable(shape) for shape in [(33, 131), (300, 29), (2, CHUNK + 3), (3, 0, 2)]),
    Variable((18, 20), dtype=np.float16, shifted=EVERY_ARRAY),
    Variable((19, 4), ("dense", "inactive")),
    Variable((20, 3), ("none",)),
]

WINDOWED = [
    *MIXED,
    Variable((14,), ("dense", "none", "none")),
    Variable((15,), ("dense", "dense", "dense", "none", "none", "none")),
    Variable((25, 3), ("sparse", "dense", "none", "sparse", "empty", "stray")),
    Variable((CHUNK + 100, 1), ("sparse",)),
]


def _case(name, rule, variables, options=None, **more):
    options = {"learning_rate": 0.05, **RULES[rule], **(options or {})}
    return Case(f"{name}/{rule}", options, variables, **more)


def _rules():
    for rule in RULES:
        yield _case("edges", rule, EDGES, {"weight_decay": 0.1})
        yield _case("mixed", rule, MIXED, DECAYS | EMA, loss_scale=8.0)


def _clips():
    for rule in ("momentum", "adam", "lamb", "lars"):
        for clip in ("clipvalue", "clipnorm", "global_clipnorm"):
            yield _case(clip, rule, [*MIXED, TABLES[9], EDGES[-1]], DECAYS | {clip: 0.5})
    yield _case("edges_clipped", "sgd", EDGES, {"global_clipnorm": 30.0})
    for clip in ("clipvalue", "clipnorm", "global_clipnorm"):
        for limit in (0.0, np.inf):
            variables = [Variable((9,)), Variable((6,))]
            yield _case(
                f"{clip}_at_{limit}", "sgd", variables, {clip: limit}, poison=(2, 1, np.nan)
            )
    yield _case("unclipped", "sgd", MIXED, {"global_clipnorm": 1e6})
    for clip in ("clipnorm", "global_clipnorm"):
        yield _case(f"huge_{clip}", "sgd", [Variable((999,), scale=1e37)], {clip: 2.0})
    # Around the ends of float32's squares, and of the scales at which a GPU sums them.
    for scale in (1e-30, 1e-19, 5e-10, 5e14, 1e19):
        variables = [Variable((2051,), scale=scale)]
        yield _case(f"norm_at_{scale}", "sgd", variables, {"global_clipnorm": 1.0}, micro_steps=1)
    for rule in ("adam", "lamb"):
        options = {"global_clipnorm": 3.0, "skip_nonfinite": True}
        yield _case("given_square_sum", rule, MIXED, options, calls=2, poison=(1, 0, np.inf))


def _skips():
    options = EMA | {"skip_nonfinite": True}
    for rule, variable, value in (("adam", 0, np.inf), ("lamb", 5, np.nan), ("lars", 8, -np.inf)):
        yield _case("skip", rule, MIXED, options, loss_scale=4.0, poison=(1, variable, value))
    yield _case("skip_first", "sgd", MIXED, options | {"clipvalue": 1.0}, poison=(0, 7, np.inf))


def _averages():
    idle = [*MIXED, Variable((1027,), ("dense", "inactive")), Variable((9, 2), ("inactive",))]
    for rule in ("momentum", "lamb"):
        options = EMA | {"ema_overwrite_frequency": 2, "global_clipnorm": 9.0}
        yield _case("overwrite", rule, idle, options, micro_steps=4)


def _types():
    variables = [
        Variable((size,), dtype=dtype, gradient_dtype=gradient_dtype, shifted=shifted)
        for dtype in (np.float32, np.float16, BFLOAT16)
        for gradient_dtype in (np.float32, np.float16, BFLOAT16)
        for size, shifted in ((1027, ()), (1026, EVERY_ARRAY))
    ]
    yield _case("types", "adam", variables, EMA)
    yield _case("types", "lamb", variables, {"clipnorm": 1.0})


def _alignment():
    # One array at a time, so that the test of each pointer counts.
    variables = [
        Variable((36,), dtype=dtype, shifted=(name,))
        for dtype in (np.float32, BFLOAT16)
        for name in ("weight", "master", *SLOTS, "average", "accumulator", "gradient")
    ]
    yield _case("one_shifted", "amsgrad", variables, EMA)
    options = EMA | {"gradient_accumulation_steps": 2}
    yield _case("one_shifted_window", "amsgrad", variables, options, micro_steps=4)
    shifted = [replace(variable, shifted=EVERY_ARRAY) for variable in EDGES]
    yield _case("all_shifted", "lamb", shifted, {"global_clipnorm": 5.0})


def _sparse():
    for rule in ("momentum", "adam", "lamb", "lars"):
        yield _case("sparse", rule, TABLES, {"clipnorm": 2.0})
        yield _case("lazy", rule, TABLES, DECAYS | EMA | {"lazy": True, "global_clipnorm": 9.0})
    yield _case("sparse_regularized", "sgd", TABLES, DECAYS | {"global_clipnorm": 9.0})
    yield _case("lazy", "ftrl", TABLES[2:], DECAYS | {"lazy": True})
    yield _case("lazy_unclipped", "amsgrad", TABLES, DECAYS | {"lazy": True})


def _padding():
    tables = [
        Variable(shape, ("padded",), gradient_dtype=dtype, exact=True)
        for shape, dtype in (((9, 8), np.float32), ((7, 3), BFLOAT16), ((5,), np.float16))
    ]
    yield _case("padded", "adam", [*tables, TABLES[0]], micro_steps=2)
    options = {"lazy": True, "global_clipnorm": 9.0}
    yield _case("padded_lazy", "lamb", tables, options, micro_steps=1)
    yield _case("padded_window", "sgd", tables, {"gradient_accumulation_steps": 2}, micro_steps=2)


def _windows():
    halves = [
        replace(each, accumulator_dtype=dtype, exact=True)
        for each in (MIXED[0], MIXED[5], MIXED[7], MIXED[8])
        for dtype in (BFLOAT16, np.float16)
    ]
    options = {"gradient_accumulation_steps": 2, "global_clipnorm": 9.0, "skip_nonfinite": True}
    yield _case("halves", "adam", halves, options, micro_steps=6, poison=(3, 0, np.inf))
    window = {"gradient_accumulation_steps": 3}
    yield _case("mean", "adam", WINDOWED, window | DECAYS | EMA, micro_steps=7, loss_scale=2.0)
    options = window | {"accumulation_reduction": "sum", "clipnorm": 4.0}
    yield _case("sum", "lars", WINDOWED, options, micro_steps=6)
    options = window | DECAYS | EMA | {"lazy": True, "skip_nonfinite": True}
    yield _case("marks", "lamb", WINDOWED, options, micro_steps=9, poison=(4, 0, np.nan))
    options = window | {"global_clipnorm": 3.0}
    yield _case("window_in_two_calls", "momentum", WINDOWED, options, micro_steps=3, calls=2)


def _whole():
    """Other groups' cases again, in sizes that take the fast forms of the kernels."""
    mixed = [case for case in _rules() if case.name.startswith("mixed")]
    for case in (*mixed, *_clips(), *_skips(), *_averages(), *_types(), *_windows()):
        variables = [_in_whole_packs(variable) for variable in case.variables]
        yield replace(case, name=f"whole_{case.name}", variables=variables)


def _in_whole_packs(variable):
    *others, last = variable.shape or (1,)
    return replace(variable, shape=(*others, -(-last // 4) * 4))


def _factors():
    yield _case("matrices", "adafactor", MATRICES, {"weight_decay": 0.1, "clipnorm": 3.0})
    # The cap on the rate, and the floor under the weights' size.
    options = {"learning_rate": 0.7, "epsilon_2": 1.5, "clip_threshold": 5.0}
    yield _case("capped", "adafactor", MATRICES[:5], options)
    yield _case("uncapped", "adafactor", MATRICES[:5], options | {"relative_step": False})
    options = EMA | {"gradient_accumulation_steps": 2, "skip_nonfinite": True}
    yield _case("window", "adafactor", MIXED[1:], options, micro_steps=6, poison=(2, 1, np.inf))
    # Rows with no gradient have a tiny velocity, and so a direction of 0.
    tables = [Variable((40, 6), ("sparse", "empty")), Variable((9, 3, 5), ("stray",))]
    yield _case("sparse", "adafactor", tables, {"epsilon_1": 1e-30, "clipvalue": 1.0})


def _powers():
    for power, scale in ((0.0, 1.0), (-0.1, 1e-12), (-0.7, 1e12), (-1.0, 1.0), (-2.5, 1e3)):
        variables = [Variable((99,), scale=scale), Variable((30, 2), ("sparse",), scale=scale)]
        options = {"learning_rate_power": power, "initial_accumulator_value": 0.0}
        yield _case(f"power_{power}", "ftrl", variables, options)


def _empty():
    empty, full = Variable((0,)), Variable((6,))
    options = EMA | {"clipnorm": 1.0, "skip_nonfinite": True}
    yield _case("among_others", "lamb", [empty, full, empty, empty, full, empty], options)
    yield _case("all_empty", "lamb", [empty, Variable((3, 0)), empty], options)


def _many():
    # More than two launches of a pass hold, and more than two of the per-tensor sums.
    variables = [
        Variable((i % 11,), dtype=np.float16 if i % 7 == 0 else np.float32, decays=i % 3 > 0)
        for i in range(1100)
    ]
    variables[700] = Variable((CHUNK + 1,))
    yield _case("many", "lamb", variables, {"clipnorm": 1.0, "weight_decay": 0.1}, micro_steps=2)
    # More partials than the threads that add them up.
    variables = [Variable((257 * CHUNK + 1,)), Variable((5,))]
    yield _case("many_chunks", "sgd", variables, {"clipnorm": 900.0}, micro_steps=1)


GROUPS = {
    make.__name__[1:]: list(make())
    for make in (
        *(_rules, _clips, _skips, _averages, _types),
        *(_alignment, _sparse, _padding, _windows, _whole, _factors, _powers, _empty, _many),
    )
}
CASES = {case.name: case for group in GROUPS.values() for case in group}

# A backend repeats this tensor to pass 2^31 elements. Its length is prime, so that an offset that
# wraps around lands on another value.
REPEATED = [
    _case(name, "lars", [Variable((8191,), shifted=shifted)], {"global_clipnorm": 8.0})
    for name, shifted in (("repeated", ()), ("repeated_shifted", EVERY_ARRAY))
]
