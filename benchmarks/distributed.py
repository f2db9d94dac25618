"""Whole training steps on two Horovod ranks over a limited link. Needs root, and iproute2.

Each rank has one core and one thread, and so has the single device that it is compared with.
"""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from typing import Any

import horovod.tensorflow as plain
import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from benchmarks.network import enter_own_network, limited_links, start_torch_group
from benchmarks.output import print_table, three_digits
from benchmarks.ranks import init_with_horovods_fusion, report, reports_of, run_ranks
from benchmarks.timing import Step, race

_LAYERS, _WIDTH, _BATCH = 12, 1024, 512
_SHAPES = [(_WIDTH, _WIDTH), (_WIDTH,)] * _LAYERS
_RATES = {"overlap": 2000, "dgc": 1000}  # Mbit/s


def _batch() -> np.ndarray:
    return np.random.default_rng(hvd.rank()).normal(size=(_BATCH, _WIDTH)).astype(np.float32)


def _keras_step(optimizer: keras.optimizers.Optimizer, xla: bool = False) -> Step:
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Dense(_WIDTH, "tanh") for _ in range(_LAYERS)]
    model, x = keras.Sequential([keras.Input((_WIDTH,)), *layers]), _batch()
    model.compile(optimizer, "mse", jit_compile=xla)
    return lambda: model.train_on_batch(x, x)


def _alone_and_on_ranks(name: str, make: Callable[[], Any], xla: bool = False) -> dict[str, Step]:
    distributed = _keras_step(hvd.DistributedOptimizer(make()), xla)
    return {f"{name} alone": _keras_step(make(), xla), name: distributed}


class _ReducingAdamW(keras.optimizers.AdamW):
    """What a script on plain Horovod does: an all-reduce for each gradient."""

    def apply(self, grads: Any, trainable_variables: Any = None) -> None:
        reduced = [plain.allreduce(g, name=f"gradient_{i}") for i, g in enumerate(grads)]
        super().apply(reduced, trainable_variables)


def _horovods_allreduce() -> Step:
    gradients = [tf.Variable(tf.ones(shape)) for shape in _SHAPES]
    return tf.function(
        lambda: [
            plain.allreduce(tf.identity(each), op=plain.Sum, name=f"alone_{i}")
            for i, each in enumerate(gradients)
        ],
        autograph=False,
    )


def _torch_steps() -> dict[str, Step]:
    import torch

    start_torch_group()
    x = torch.from_numpy(_batch())

    def step_of(wrap: Callable[[Any], Any]) -> Step:
        pairs = ((torch.nn.Linear(_WIDTH, _WIDTH), torch.nn.Tanh()) for _ in range(_LAYERS))
        model = wrap(torch.nn.Sequential(*(layer for pair in pairs for layer in pair)))
        optimizer = torch.optim.AdamW(model.parameters(), fused=True)

        def step() -> None:
            optimizer.zero_grad()
            torch.nn.functional.mse_loss(model(x), x).backward()
            optimizer.step()

        return step

    gradients = [torch.zeros(shape) for shape in _SHAPES]

    def allreduce() -> None:
        for work in [torch.distributed.all_reduce(each, async_op=True) for each in gradients]:
            work.wait()

    return {
        "DDP alone": step_of(lambda model: model),
        "DDP": step_of(torch.nn.parallel.DistributedDataParallel),
        "PyTorch's all-reduce": allreduce,
    }


def _overlap_steps() -> dict[str, Step]:
    return {
        **_alone_and_on_ranks("fused", fo.FusedAdamW),
        **_alone_and_on_ranks("XLA", fo.FusedAdamW, xla=True),
        "stock alone": _keras_step(keras.optimizers.AdamW()),
        "stock": _keras_step(_ReducingAdamW(name="adamw")),
        "all-reduce": _horovods_allreduce(),
        "LAMB": _keras_step(hvd.DistributedOptimizer(fo.FusedLAMB())),
        "sharded": _keras_step(hvd.DistributedOptimizer(fo.DistributedFusedLAMB())),
        **_torch_steps(),
    }


def _dgc_steps() -> dict[str, Step]:
    return {
        **_alone_and_on_ranks("SGD", lambda: fo.FusedSGD(1e-3, 0.9)),
        "DGC": _keras_step(hvd.DistributedOptimizer(fo.DGCMomentum(1e-3))),
    }


def _on_rank(part: str, rounds: int) -> None:
    cores = sorted(os.sched_getaffinity(0))
    os.sched_setaffinity(0, {cores[int(os.environ["HOROVOD_RANK"]) % len(cores)]})
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    init_with_horovods_fusion()
    steps = _overlap_steps() if part == "overlap" else _dgc_steps()
    report(race(steps, rounds, lambda: hvd.allreduce(0)))


def _times(part: str, rounds: int) -> dict[str, float]:
    arguments = "-m", "benchmarks.distributed", "--on-rank", part, "--rounds", rounds
    with limited_links(2, _RATES[part]) as network:
        return reports_of(run_ranks(2, arguments, 1800, network))[0]


def _print_overlap(times: dict[str, float]) -> None:
    rows = []
    for title, name, link in (
        ("`FusedAdamW`", "fused", "all-reduce"),
        ("Keras's `AdamW`, an all-reduce for each gradient", "stock", "all-reduce"),
        ("PyTorch's DDP, fused `AdamW`", "DDP", "PyTorch's all-reduce"),
    ):
        alone, step = times[f"{name} alone"], times[name]
        figures = map(three_digits, (alone, times[link], step, times["stock"] / step))
        rows.append([title, *figures, f"{1 - (step - alone) / times[link]:.0%}"])
    columns = "Alone, ms", "All-reduce, ms", "Step, ms", "Speed-up over Keras", "All-reduce hidden"
    print_table(["2 Gbit/s", *columns], rows)


def _print_pairs(fast: dict[str, float], slow: dict[str, float]) -> None:
    pairs = {
        "A rank under XLA less the all-reduce, against one device under XLA, 2 Gbit/s": (
            fast["XLA"] - fast["all-reduce"],
            fast["XLA alone"],
        ),
        "`DistributedFusedLAMB` against `FusedLAMB`, 2 Gbit/s": (fast["sharded"], fast["LAMB"]),
        "`DGCMomentum` against `FusedSGD`, 1 Gbit/s": (slow["DGC"], slow["SGD"]),
        "`DGCMomentum` against `FusedSGD` on one device, 1 Gbit/s": (
            slow["DGC"],
            slow["SGD alone"],
        ),
    }
    rows = ([name, *map(three_digits, (a, b, a / b))] for name, (a, b) in pairs.items())
    print_table(["Whole steps", "First, ms", "Second, ms", "Ratio"], rows)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.distributed", description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--on-rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.on_rank:
        tf.config.set_visible_devices([], "GPU")
        _on_rank(options.on_rank, options.rounds)
        return
    enter_own_network()
    fast, slow = (_times(part, options.rounds) for part in _RATES)
    _print_overlap(fast)
    _print_pairs(fast, slow)


if __name__ == "__main__":
    main()
