"""Times the fused steps beside those of another checkout, whose library must be built."""

from __future__ import annotations

import argparse
import functools
import subprocess
import sys
from pathlib import Path

from benchmarks.output import print_table, three_digits
from benchmarks.timing import race

_OPTIMIZERS = (
    "FusedSGD(momentum=0.9)",
    "FusedAdamW()",
    "FusedAdamW(global_clipnorm=1.0)",
    "FusedAdamW(state_dtype='int8')",
    "FusedLAMB(weight_decay=0.01)",
    "FusedLARS(weight_decay=1e-4)",
    "FusedLion()",
    "FusedRMSprop()",
)
# Takes a step for each line that it reads. It uses only what every checkout has.
_WORKER = """
import sys
import tensorflow as tf
import tf_fusedopt as fo
from benchmarks import cases

tf.config.set_visible_devices([], "GPU")
make, present = cases.dense_step(cases.shapes_of(sys.argv[1])), None
for line in sys.stdin:
    jit_compile, source = line.split(" ", 1)
    if source != present:
        optimizer = eval(f"fo.{source}")
        optimizer.implementation, present, step = "native", source, None
        step = make(optimizer)
        steps = {str(x): tf.function(step, jit_compile=x, autograph=False) for x in (False, True)}
    steps[jit_compile]()
    print(flush=True)
"""


def _ask(worker: subprocess.Popen[str], line: str) -> None:
    assert worker.stdin and worker.stdout
    print(line, file=worker.stdin, flush=True)
    if not worker.stdout.readline():
        raise RuntimeError("A checkout's process has ended.")


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.checkouts", description=__doc__)
    parser.add_argument("other", type=Path)
    parser.add_argument("--model", default="ResNet50", help="from keras.applications")
    parser.add_argument("--rounds", type=int, default=31)
    options = parser.parse_args()
    command, pipe = [sys.executable, "-c", _WORKER, options.model], subprocess.PIPE
    start = functools.partial(subprocess.Popen, command, stdin=pipe, stdout=pipe, text=True)
    rows = []
    with start(cwd=Path(__file__).parents[1]) as this, start(cwd=options.other) as other:
        for source in _OPTIMIZERS:
            steps = {
                f"{name} {jit_compile}": functools.partial(_ask, worker, f"{jit_compile} {source}")
                for jit_compile in (False, True)
                for name, worker in (("this", this), ("other", other))
            }
            a, b, c, d = race(steps, options.rounds).values()
            rows.append([source, *map(three_digits, (a, b, a / b, c, d, c / d))])
    columns = [name + xla for xla in ("", ", XLA") for name in ("This", "Other", "Ratio")]
    print_table(["Median, ms", *columns], rows)


if __name__ == "__main__":
    main()
