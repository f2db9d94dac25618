"""Accuracy against bytes sent, on Fashion-MNIST with two Horovod ranks. Draws a chart."""

from __future__ import annotations

import argparse
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from benchmarks.output import print_table
from benchmarks.ranks import report, reports_of, run_ranks
from examples.fashion_mnist import read_split

_RANKS, _BATCH_SIZE, _EPOCHS = 2, 64, 6
_WARM_UP = (0.75, 0.9375, 0.984375, 0.996, 0.999)
_OPTIONS: dict[str, dict[str, Any] | None] = {
    "Dense": None,
    "DGC": {},
    "DGC, min_size=512": {"min_size": 512},
}


class _Recorder(keras.callbacks.Callback):
    def __init__(self, test: tuple[np.ndarray, np.ndarray]) -> None:
        super().__init__()
        self.test, self.sent = test, 0
        self.curve: list[tuple[int, float]] = []

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.sent += int(self.model.optimizer.bytes_sent)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        images, labels = self.test
        self.curve.append((self.sent, float(np.mean(np.argmax(self.model(images), 1) == labels))))


def _train(folder: Path, options: dict[str, Any] | None, seed: int) -> list[tuple[int, float]]:
    x, y = (each[hvd.rank() :: _RANKS] for each in read_split(folder, "train", None))
    keras.utils.set_random_seed(seed)
    hidden = [keras.layers.Dense(width, "relu") for width in (256, 128)]
    head = keras.layers.Dense(10, "softmax")
    model = keras.Sequential([keras.Input((28, 28, 1)), keras.layers.Flatten(), *hidden, head])
    steps = -(-len(x) // _BATCH_SIZE)
    rate = keras.optimizers.schedules.CosineDecay(0.05, _EPOCHS * steps)
    optimizer = (
        fo.FusedSGD(rate, 0.9)
        if options is None
        else fo.DGCMomentum(rate, sparsity=_WARM_UP, rampup_steps=steps, **options)
    )
    model.compile(hvd.DistributedOptimizer(optimizer), "sparse_categorical_crossentropy")
    recorder = _Recorder(read_split(folder, "t10k", None))
    callbacks = [hvd.callbacks.BroadcastGlobalVariablesCallback(0), recorder]
    model.fit(x, y, _BATCH_SIZE, _EPOCHS, verbose=0, callbacks=callbacks)
    return recorder.curve


def _show(curves: dict[str, Any], chart: Path) -> None:
    figure = Figure(figsize=(6.4, 3.6), layout="constrained")
    axes, rows = figure.subplots(), []
    for name, runs in curves.items():
        sent, accuracy = np.array(runs)[0, :, 0] / 1e6, 100 * np.array(runs)[:, :, 1]
        axes.plot(sent, accuracy.mean(0), marker="o", label=name)
        axes.fill_between(sent, accuracy.min(0), accuracy.max(0), alpha=0.2)
        seeds = ", ".join(f"{each:.2f}" for each in accuracy[:, -1])
        rows.append([name, f"{accuracy[:, -1].mean():.2f}", seeds, f"{sent[-1]:,.0f}"])
    print_table(["", "Test accuracy, %", "Each seed's", "MB sent by each rank"], rows)
    axes.set(xscale="log", xlabel="MB sent by each rank", ylabel="Test accuracy, %")
    axes.set_title("Fashion-MNIST after each epoch: mean and range of the seeds", fontsize=10)
    axes.legend()
    figure.savefig(chart, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.dgc_accuracy", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=Path("docs/dgc-accuracy.png"))
    parser.add_argument("--on-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.on_rank:
        hvd.init()
        curves = {
            name: [_train(options.data, own, seed) for seed in range(options.seeds)]
            for name, own in _OPTIONS.items()
        }
        report(curves)
        return
    if not options.data.is_dir():
        parser.error(f"{options.data} is missing. Debian's dataset-fashion-mnist has it.")
    arguments = "-m", "benchmarks.dgc_accuracy", "--on-rank", *sys.argv[1:]
    (curves,) = reports_of(run_ranks(_RANKS, arguments, 3600))
    _show(curves, options.chart)


if __name__ == "__main__":
    main()
