"""The time and the peak memory of a whole step of AdamW, on 24 layers of Dense(2048)."""

from __future__ import annotations

import argparse
import functools
from typing import Any, NamedTuple

import keras
import numpy as np

import tf_fusedopt as fo
from benchmarks import trainers
from benchmarks.output import print_table, three_digits

_LAYERS, _WIDTH, _BATCH_SIZE = 24, 2048, 8


class _Contender(NamedTuple):
    title: str
    options: dict[str, Any] | None  # None for Keras's optimizer.
    dtype: str = "float32"


_CONTENDERS = {
    "keras": _Contender("Keras", None),
    "float32": _Contender("Fused", {}),
    "bfloat16": _Contender("Fused, bfloat16 state", {"state_dtype": "bfloat16"}),
    "int8": _Contender("Fused, int8 state", {"state_dtype": "int8"}),
    "remainder": _Contender(
        "Fused, int8 state, bfloat16 weights with a remainder",
        {"state_dtype": "int8", "master_weights": "remainder"},
        "bfloat16",
    ),
}


def _prepare(contender: _Contender, jit_compile: bool) -> tuple[keras.Model, Any]:
    layers = [keras.layers.Dense(_WIDTH, "tanh", dtype=contender.dtype) for _ in range(_LAYERS)]
    model = keras.Sequential([keras.Input((_WIDTH,)), *layers])
    optimizer = (
        keras.optimizers.AdamW()
        if contender.options is None
        else fo.FusedAdamW(implementation="native", **contender.options)
    )
    model.compile(optimizer, "mse", jit_compile=jit_compile)
    return model, np.random.default_rng(0).standard_normal((2, _BATCH_SIZE, _WIDTH), np.float32)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.whole_step", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(_CONTENDERS), help=" ".join(_CONTENDERS))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if unknown := set(options.names) - set(_CONTENDERS):
        parser.error(f"unknown contenders: {', '.join(sorted(unknown))}")
    names, rows = list(dict.fromkeys(["keras", *options.names])), []
    for jit_compile in (False, True):
        prepare = {n: functools.partial(_prepare, _CONTENDERS[n], jit_compile) for n in names}
        # Without XLA, a CPU that lacks bfloat16 products takes over a minute for a step.
        timed = [name for name in names if jit_compile or _CONTENDERS[name].dtype == "float32"]
        times = trainers.milliseconds({name: prepare[name] for name in timed}, options.rounds)
        held = trainers.bytes_for_each_weight(prepare)
        for name in names:
            speed = times["keras"] / times[name] if name in times else None
            figures = times.get(name), speed, *held[name]
            xla = "on" if jit_compile else "off"
            rows.append([_CONTENDERS[name].title, xla, *map(three_digits, figures)])
    header = ["Step, ms", "Speed over Keras", "Peak bytes a weight", "Optimizer's bytes a weight"]
    print_table(["Optimizer", "XLA", *header], rows, labels=2)


if __name__ == "__main__":
    main()
