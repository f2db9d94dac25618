"""Adam as a user would write it, beside Keras's and our kernel. The step alone is timed."""

from __future__ import annotations

import argparse
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt as fo
from benchmarks import cases
from benchmarks.output import print_table, three_digits
from benchmarks.timing import race


class OwnAdam(fo.ElementwiseOptimizer):
    slots = {"m": fo.Slot(), "v": fo.Slot(signed=False)}
    defaults = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}

    @staticmethod
    def formula(step: Any, beta_1: Any, beta_2: Any, epsilon: Any) -> tf.Tensor:
        m = step.slots["m"] = beta_1 * step.slots["m"] + (1 - beta_1) * step.gradient
        v = step.slots["v"] = beta_2 * step.slots["v"] + (1 - beta_2) * step.gradient**2
        alpha = step.rate * tf.sqrt(1 - beta_2**step.number) / (1 - beta_1**step.number)
        return step.weight - alpha * m / (tf.sqrt(v) + epsilon)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.own_rule", description=__doc__)
    parser.add_argument("--model", default="ResNet50", help="from keras.applications")
    parser.add_argument("--rounds", type=int, default=61)
    options = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")
    make, rows = cases.dense_step(cases.shapes_of(options.model)), []
    for jit_compile in (False, True):
        optimizers = keras.optimizers.Adam(), OwnAdam(), fo.FusedAdam(implementation="native")
        steps = {
            each.name: tf.function(make(each), jit_compile=jit_compile, autograph=False)
            for each in optimizers
        }
        stock, own, native = race(steps, options.rounds).values()
        figures = map(three_digits, (stock, own, native, stock / own))
        rows.append(["With XLA" if jit_compile else "Without XLA", *figures])
    print_table(["Median, ms", "Keras", "Own rule", "`FusedAdam`", "Own rule's speed-up"], rows)


if __name__ == "__main__":
    main()
