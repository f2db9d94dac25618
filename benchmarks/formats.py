"""The step of AdamW alone in each format of its state, beside torchao's 8-bit AdamW."""

from __future__ import annotations

import argparse

import tensorflow as tf
from torchao.optim import AdamW8bit

import tf_fusedopt as fo
from benchmarks import cases
from benchmarks.output import print_table, three_digits
from benchmarks.timing import race


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.formats", description=__doc__)
    parser.add_argument("--model", default="ResNet50", help="from keras.applications")
    parser.add_argument("--rounds", type=int, default=51)
    parser.add_argument("--no-torchao", action="store_true", help="it is slow to compile")
    options = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")
    shapes = cases.shapes_of(options.model)
    steps = {
        name + ", XLA" * jit_compile: tf.function(
            cases.dense_step(shapes)(fo.FusedAdamW(state_dtype=name, implementation="native")),
            jit_compile=jit_compile,
            autograph=False,
        )
        for jit_compile in (False, True)
        for name in ("float32", "bfloat16", "int8")
    }
    if not options.no_torchao:
        steps["torchao, 8 bits"] = cases.torch_step(shapes, AdamW8bit, weight_decay=0.004)
    times = race(steps, options.rounds)
    rows = (
        [name, *map(three_digits, (own, times["float32" + ", XLA" * ("XLA" in name)] / own))]
        for name, own in times.items()
    )
    print_table(["State", "Median, ms", "Speed over float32"], rows)


if __name__ == "__main__":
    main()
