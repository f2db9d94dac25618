"""DGC on ResNet-50's shapes: what it sends, and what it saves on a slow link."""

from __future__ import annotations

import argparse
import contextlib
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from benchmarks import cases
from benchmarks.network import enter_own_network, limited_links
from benchmarks.output import print_table, three_digits
from benchmarks.ranks import init_with_horovods_fusion, report, reports_of, run_ranks
from benchmarks.timing import Step, race


def _step(optimizer: keras.optimizers.Optimizer, seed: int = 1) -> Step:
    make = cases.dense_step(cases.shapes_of("ResNet50"), seed)
    return tf.function(make(optimizer), autograph=False)


def _optimizers() -> dict[str, Any]:
    return {
        "FusedSGD": fo.FusedSGD(1e-3, 0.9, implementation="native"),
        "DGC": fo.DGCMomentum(1e-3, implementation="native"),
        "DGC, min_size=512": fo.DGCMomentum(1e-3, min_size=512, implementation="native"),
    }


def _horovods_own_step() -> Step:
    """What a custom loop on plain Horovod does: an all-reduce for each gradient."""
    import horovod.tensorflow as plain

    class Reducing(fo.FusedSGD):
        def apply(self, grads: Any, trainable_variables: Any = None) -> None:
            # Through a variable, so that TensorFlow cannot fold the all-reduce of a constant.
            one = tf.cast(self.iterations >= 0, tf.int32)
            opaque = [tf.reshape(g, tf.shape(g) * one) for g in grads]
            reduced = [plain.allreduce(g, name=f"gradient_{i}") for i, g in enumerate(opaque)]
            super().apply(reduced, trainable_variables)

    return _step(Reducing(1e-3, 0.9), hvd.rank())


def _on_rank(rounds: int) -> None:
    init_with_horovods_fusion()
    optimizers = {name: hvd.DistributedOptimizer(each) for name, each in _optimizers().items()}
    steps = {name: _step(each, hvd.rank()) for name, each in optimizers.items()}
    times = race({**steps, "plain Horovod": _horovods_own_step()}, rounds, lambda: hvd.allreduce(0))
    dense_bytes = int(optimizers["FusedSGD"].bytes_sent)
    dense_time = min(times["FusedSGD"], times["plain Horovod"])
    for name, time in times.items():
        sent = int(optimizers[name].bytes_sent) if name in optimizers else dense_bytes
        figures = dense_bytes / sent, time, dense_time / time
        report([name, f"{sent:,}", *map(three_digits, figures)])


def _two_ranks(rounds: int, megabits: int | None) -> None:
    if megabits:
        enter_own_network()
    with limited_links(2, megabits) if megabits else contextlib.nullcontext() as network:
        outcomes = run_ranks(2, ["-m", "benchmarks.dgc", "rank", "--rounds", rounds], 1800, network)
    title = f"Two ranks on {f'a link of {megabits} Mbit/s' if megabits else 'loopback'}"
    columns = "Bytes sent", "Times fewer", "Exchange and update, ms", "Speed-up over the best dense"
    print_table([title, *columns], reports_of(outcomes))


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dgc", description=__doc__)
    parser.add_argument("part", choices=["exchange", "rank"], help="exchange starts ranks")
    parser.add_argument("--rate", type=int, help="in Mbit/s; needs root. The default is loopback.")
    parser.add_argument("--rounds", type=int, default=15)
    options = parser.parse_args()
    tf.config.set_visible_devices([], "GPU")
    if options.part == "rank":
        _on_rank(options.rounds)
    else:
        _two_ranks(options.rounds, options.rate)


if __name__ == "__main__":
    main()
