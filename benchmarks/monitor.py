"""What `GradientMonitor` adds to a training step, on the transformer of benchmarks/recipe.py."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

import tf_fusedopt as fo
from benchmarks import recipe
from benchmarks.output import print_table, three_digits
from benchmarks.timing import race

_MONITORS: dict[str, dict[str, Any] | None] = {
    "None": None,
    "Defaults": {},
    "`per_variable=True, every=100`": {"per_variable": True, "every": 100},
    "`per_variable=True`": {"per_variable": True},
}


def _stepper(options: dict[str, Any] | None, width: int, blocks: int) -> Callable[[], None]:
    """Takes one step as `fit` does within an epoch."""
    model, batch = recipe.Recipe("", {}).prepare(width, blocks, jit_compile=True)
    batches = iter(tf.data.Dataset.from_tensors(batch).repeat())
    monitor = fo.GradientMonitor(**options or {})
    if options is not None:
        monitor.attach(model.optimizer)
    model.make_train_function()

    def step() -> None:
        if options is None:
            model.train_function(batches)
            return
        with monitor.step():
            model.train_function(batches)

    return step


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.monitor", description=__doc__)
    parser.add_argument("--rounds", type=int, default=60)
    rounds = parser.parse_args().rounds
    columns = []
    for width, blocks in ((recipe.WIDTH, recipe.BLOCKS), (64, 2)):
        make = functools.partial(_stepper, width=width, blocks=blocks)
        times = race({name: make(options) for name, options in _MONITORS.items()}, rounds)
        columns.append([three_digits(time) for time in times.values()])
        columns.append([f"{time / times['None'] - 1:+.1%}" for time in times.values()])
    header = ["Monitor", "Large model, ms", "Added", "Small model, ms", "Added"]
    print_table(header, list(map(list, zip(_MONITORS, *columns, strict=True))), labels=1)


if __name__ == "__main__":
    main()
