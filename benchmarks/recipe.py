"""The time and the peak memory of a transformer's training, with AdamW and a global clip."""

from __future__ import annotations

import argparse
import functools
from typing import Any, NamedTuple

import keras

import tf_fusedopt as fo
from benchmarks import trainers
from benchmarks.output import print_table, three_digits
from tf_fusedopt._commands import decoder

_WIDTH, _BLOCKS = 768, 8


class Recipe(NamedTuple):
    title: str
    options: dict[str, Any] | None  # None for Keras's optimizer.
    window: int | None = None
    policy: str = "float32"

    def prepare(self, width: int, blocks: int, jit_compile: bool) -> tuple[keras.Model, Any]:
        """The compiled model, and a batch of one sentence."""
        keras.config.set_dtype_policy(self.policy)
        keras.utils.set_random_seed(0)
        common: dict[str, Any] = {
            "global_clipnorm": 1.0,
            "gradient_accumulation_steps": self.window,
        }
        optimizer = (
            keras.optimizers.AdamW(1e-4, **common)
            if self.options is None
            else fo.FusedAdamW(1e-4, implementation="native", **common | self.options)
        )
        model = decoder.decoder(width, blocks)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, jit_compile=jit_compile)
        return model, decoder.sentences(1)


SMALLEST = {"state_dtype": "int8", "accumulator_dtype": "bfloat16"}
# The first of each is what the others are compared with.
_RACES = {
    "plain": [
        Recipe("Keras", None),
        Recipe("Fused", {}),
        Recipe("Fused, int8 state", {"state_dtype": "int8"}),
    ],
    "window": [
        Recipe("Keras", None, 2),
        Recipe("Fused", {}, 2),
        Recipe("Fused, int8 state, bfloat16 accumulator", SMALLEST, 2),
    ],
    "mixed": [
        Recipe("Keras", None, 2, "mixed_bfloat16"),
        Recipe("Fused", {}, 2, "mixed_bfloat16"),
        Recipe("Fused, int8 state, bfloat16 accumulator", SMALLEST, 2, "mixed_bfloat16"),
    ],
}


def _rows(recipes: list[Recipe], jit_compile: bool, rounds: int) -> list[list[str]]:
    prepare = {
        each.title: functools.partial(each.prepare, _WIDTH, _BLOCKS, jit_compile)
        for each in recipes
    }
    times = trainers.milliseconds(prepare, rounds)
    rows = []
    for title, _, window, policy in recipes:
        peak = trainers.bytes_for_each_weight(prepare[title]).peak
        figures = times[title], times["Keras"] / times[title], peak
        labels = title, policy, str(window or 1), "on" if jit_compile else "off"
        rows.append([*labels, *map(three_digits, figures)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipe", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(_RACES), help=" ".join(_RACES))
    parser.add_argument("--rounds", type=int, default=21)
    options = parser.parse_args()
    if unknown := set(options.names) - set(_RACES):
        parser.error(f"unknown races: {', '.join(sorted(unknown))}")
    rows = []
    for name in options.names:
        # Without XLA, a CPU that lacks bfloat16 products takes minutes for a step.
        for jit_compile in (True,) if name == "mixed" else (False, True):
            rows += _rows(_RACES[name], jit_compile, options.rounds)
    header = ["Update, ms", "Speed over Keras", "Peak bytes a weight"]
    print_table(["Optimizer", "Policy", "Window", "XLA", *header], rows, labels=4)


if __name__ == "__main__":
    main()
