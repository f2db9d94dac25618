"""The time and the peak memory of a transformer's training, with AdamW and a global clip."""

from __future__ import annotations

import argparse
import functools
import os
from typing import Any, NamedTuple

import keras

import tf_fusedopt as fo
from benchmarks import trainers
from benchmarks.output import print_table, three_digits
from tf_fusedopt._commands import decoder

WIDTH, BLOCKS = 768, 8


class Recipe(NamedTuple):
    title: str
    options: dict[str, Any] | None  # None for Keras's optimizer.
    window: int | None = None
    policy: str = "float32"
    cls: type = fo.FusedAdamW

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
            else self.cls(1e-4, implementation="native", **common | self.options)
        )
        model = decoder.decoder(width, blocks)
        loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
        model.compile(optimizer, loss, jit_compile=jit_compile)
        return model, decoder.sentences(1)


class _Race(NamedTuple):
    recipes: list[Recipe]  # Keras's comes first.
    jit_compile: bool
    has_onednn: bool  # TensorFlow switches it on for CPUs with VNNI or bfloat16 instructions.


def _in_windows(policy: str) -> list[Recipe]:
    small = {"state_dtype": "int8", "accumulator_dtype": "bfloat16"}
    recipes = [Recipe("Keras", None), Recipe("Fused", {}), Recipe("Fused, small state", small)]
    return [each._replace(window=2, policy=policy) for each in recipes]


_PLAIN = [Recipe("Keras", None), Recipe("Fused", {})]
_RACES = {
    "mixed": _Race(_in_windows("mixed_bfloat16"), True, True),
    "window": _Race(_in_windows("float32"), False, False),
    "plain": _Race(_PLAIN, False, True),
    "xla": _Race(_PLAIN, True, False),
    "onednn": _Race(_PLAIN, True, True),
}


def _rows(race: _Race, rounds: int) -> list[list[str]]:
    os.environ["TF_ENABLE_ONEDNN_OPTS"] = str(int(race.has_onednn))  # For the trainers' processes.
    prepare = {
        each.title: functools.partial(each.prepare, WIDTH, BLOCKS, race.jit_compile)
        for each in race.recipes
    }
    times = trainers.milliseconds(prepare, rounds)
    held = trainers.bytes_for_each_weight(prepare)
    switches = ["on" if each else "off" for each in (race.jit_compile, race.has_onednn)]
    rows = []
    for title, _, window, policy, _ in race.recipes:
        figures = times[title], times["Keras"] / times[title], held[title].peak
        rows.append([title, policy, str(window or 1), *switches, *map(three_digits, figures)])
    return rows


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.recipe", description=__doc__)
    parser.add_argument("names", nargs="*", default=list(_RACES), help=" ".join(_RACES))
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    if unknown := set(options.names) - set(_RACES):
        parser.error(f"unknown races: {', '.join(sorted(unknown))}")
    rows = [row for name in options.names for row in _rows(_RACES[name], options.rounds)]
    header = ["Update, ms", "Speed over Keras", "Peak bytes per parameter"]
    labels = ["Optimizer", "Policy", "Accumulation steps", "XLA", "oneDNN"]
    print_table([*labels, *header], rows, labels=len(labels))


if __name__ == "__main__":
    main()
