"""Sharded LAMB beside a dense all-reduce and FusedLAMB, on two Horovod ranks."""

from __future__ import annotations

import argparse
import math
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from benchmarks import cases
from benchmarks.output import print_table, three_digits
from benchmarks.ranks import report, reports_of, run_ranks
from benchmarks.timing import Step, race
from tf_fusedopt._commands import memory

_OPTIMIZERS = {"Dense": fo.FusedLAMB, "Sharded": fo.DistributedFusedLAMB}


def _step(kind: str, model: str) -> tuple[Any, Step]:
    options: dict[str, Any] = {"global_clipnorm": 1.0, "implementation": "native"}
    optimizer = hvd.DistributedOptimizer(_OPTIMIZERS[kind](weight_decay=0.01, **options))
    shapes = cases.shapes_of(model)
    # Tensor by tensor, so that making them does not set the peak.
    weights = [keras.Variable(tf.random.stateless_normal(shape, [0, 0])) for shape in shapes]
    gradients = [tf.random.stateless_normal(shape, [1, hvd.rank()]) for shape in shapes]
    optimizer.build(weights)
    return optimizer, tf.function(lambda: optimizer.apply(gradients, weights), autograph=False)


def _collectives_alone(model: str) -> dict[str, Step]:
    """On as many bytes as the model has, in buckets of 4 MB."""
    buckets = sum(map(math.prod, cases.shapes_of(model))) >> 20
    bucket = tf.ones(1 << 20)

    def repeated(collective: Step) -> Step:
        return lambda: all(collective() is not None for _ in range(buckets))

    return {
        "Dense collectives": repeated(lambda: hvd.allreduce(bucket, op=hvd.Sum)),
        "Sharded collectives": repeated(
            lambda: hvd.allgather(hvd.reducescatter(bucket, op=hvd.Sum))
        ),
    }


def _on_rank(part: str, model: str, rounds: int) -> None:
    hvd.init()
    if part == "time":
        steps = {kind: _step(kind, model)[1] for kind in _OPTIMIZERS}
        times = race(steps | _collectives_alone(model), rounds, lambda: hvd.allreduce(0))
        report(times)
        return
    cases.shapes_of(model)
    before = memory.reset_peak()
    optimizer, step = _step(part, model)
    for _ in range(5):
        step()
    state = 4 * sum(math.prod(variable.shape) for variable in optimizer.variables[2:])
    report([max(hvd.allgather_object(each)) / 1e6 for each in (state, memory.peak() - before)])


def _on_two_ranks(part: str, model: str, rounds: int) -> Any:
    arguments = "-m", "benchmarks.sharded", model, "--rounds", rounds, "--on-rank", part
    return reports_of(run_ranks(2, arguments, 1800))[0]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.sharded", description=__doc__)
    parser.add_argument("models", nargs="*", default=["ResNet50", "BERT-base"])
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--on-rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")
    if options.on_rank:
        _on_rank(options.on_rank, options.models[0], options.rounds)
        return
    rows = []
    for model in options.models:
        times = _on_two_ranks("time", model, options.rounds)
        # A process has one peak, so each optimizer gets its own.
        for kind in _OPTIMIZERS:
            megabytes = _on_two_ranks(kind, model, options.rounds)
            figures = *megabytes, times[kind], times[f"{kind} collectives"]
            rows.append([model, kind, *map(three_digits, figures)])
    columns = "Moments, MB", "Peak memory, MB", "Step, ms", "Horovod's collectives alone, ms"
    print_table(["Shapes", "", *columns], rows, labels=2)


if __name__ == "__main__":
    main()
