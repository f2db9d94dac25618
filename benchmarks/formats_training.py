"""How well each format trains, on Fashion-MNIST and the language-model example. Draws a chart."""

from __future__ import annotations

import argparse
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import keras
import numpy as np
from matplotlib.figure import Figure

import tf_fusedopt as fo
from benchmarks.output import print_table
from examples import language_model
from examples.fashion_mnist import read_split

_EPOCHS, _IMAGES, _WINDOWS, _TEXT_STEPS = 6, 128, 32, 100
# The dtype policy, and the optimizer's arguments.
_FORMATS: dict[str, tuple[str, dict[str, str]]] = {
    "float32": ("float32", {}),
    "bfloat16 state": ("float32", {"state_dtype": "bfloat16"}),
    "int8 state": ("float32", {"state_dtype": "int8"}),
    "int8 state, bfloat16 weights, remainder": (
        "bfloat16",
        {"state_dtype": "int8", "master_weights": "remainder"},
    ),
    "int8 state, bfloat16 weights, no master": (
        "bfloat16",
        {"state_dtype": "int8", "master_weights": "none"},
    ),
}
_WINDOW = {"gradient_accumulation_steps": 4, "accumulator_dtype": "bfloat16"}
_RECIPES: dict[str, tuple[str, dict[str, Any]]] = {
    "float32": ("float32", {}),
    "int8 state, the table's too": ("float32", {"state_dtype": "int8"}),
    "A window of 4 in bfloat16": ("float32", _WINDOW),
    "Both, under `mixed_bfloat16`": ("mixed_bfloat16", _WINDOW | {"state_dtype": "int8"}),
}
Curve = list[float]


def _fit(model: keras.Model, optimizer: Any, train: Any, test: Any, batch_size: int) -> Any:
    """Under XLA: without it, a CPU that lacks bfloat16 products takes a hundred times as long."""
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True, dtype="float32")
    model.compile(optimizer, loss, metrics=["accuracy"], jit_compile=True)
    options = {"validation_data": test, "validation_batch_size": 500, "verbose": 0}
    window = optimizer.gradient_accumulation_steps or 1
    return model.fit(*train, batch_size // window, _EPOCHS, **options).history


def _accuracy(train: Any, test: Any, formats: dict[str, Any]) -> Curve:
    hidden = [keras.layers.Dense(width, "relu") for width in (256, 128)]
    layers = keras.Input((28, 28, 1)), keras.layers.Flatten(), *hidden, keras.layers.Dense(10)
    rate = keras.optimizers.schedules.CosineDecay(2e-3, _EPOCHS * len(train[0]) // _IMAGES)
    history = _fit(keras.Sequential(layers), fo.FusedAdamW(rate, **formats), train, test, _IMAGES)
    return [100 * each for each in history["val_accuracy"]]


def _windows(text: np.ndarray, count: int, seed: int) -> Any:
    offsets = np.arange(language_model.CONTEXT + 1, dtype=np.int32)
    starts = np.random.default_rng(seed).integers(len(text) - len(offsets), size=(count, 1))
    windows = text[starts + offsets]
    return (windows[:, :-1], np.tile(offsets[:-1], (count, 1))), windows[:, 1:]


def _loss(formats: dict[str, Any]) -> Curve:
    """The example's model and optimizer, on the batch that its two ranks take together."""
    train = _windows(language_model.TEXT, _WINDOWS * _TEXT_STEPS, seed=0)
    test = _windows(language_model.TEXT, 1000, seed=1)
    micro_steps = _EPOCHS * _TEXT_STEPS * formats.get("gradient_accumulation_steps", 1)
    optimizer = language_model.build_optimizer(micro_steps, **formats)
    return _fit(language_model.build_model(), optimizer, train, test, _WINDOWS)["val_loss"]


def _curves(
    task: Callable[[dict[str, str]], Curve],
    seeds: int,
    cases: dict[str, tuple[str, Any]] = _FORMATS,
) -> dict[str, np.ndarray]:
    def run(policy: str, formats: dict[str, str], seed: int) -> Curve:
        keras.backend.clear_session()
        keras.config.set_dtype_policy(policy)
        keras.utils.set_random_seed(seed)
        return task(formats)

    return {n: np.array([run(*own, seed) for seed in range(seeds)]) for n, own in cases.items()}


def _loss_cells(losses: dict[str, np.ndarray], name: str) -> list[str]:
    loss = losses[name][:, -1]
    return [
        f"{loss.mean():.3f} ({loss.min():.3f} to {loss.max():.3f})",
        f"{loss.mean() / losses['float32'][:, -1].mean() - 1:+.1%}",
    ]


def _show(accuracies: dict[str, np.ndarray], losses: dict[str, np.ndarray], chart: Path) -> None:
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    titles = "Fashion-MNIST: test accuracy, %", "Language model: loss on other windows"
    for axes, curves, title in zip(
        figure.subplots(1, 2), (accuracies, losses), titles, strict=True
    ):
        epochs = range(1, _EPOCHS + 1)
        for name, runs in curves.items():
            axes.plot(epochs, runs.mean(0), marker=".", label=name)
            axes.fill_between(epochs, runs.min(0), runs.max(0), alpha=0.12)
        axes.set_xlabel("Epoch (mean and range of the seeds)")
        axes.set_title(title, fontsize=10)
    axes.legend(fontsize=8)
    figure.savefig(chart, dpi=100)

    def row(name: str) -> list[str]:
        accuracy = accuracies[name][:, -1]
        return [
            name,
            f"{accuracy.mean():.2f} ({accuracy.min():.2f} to {accuracy.max():.2f})",
            f"{accuracy.mean() - accuracies['float32'][:, -1].mean():+.2f}",
            *_loss_cells(losses, name),
        ]

    header = ["Format", "Accuracy, %", "Beside float32", "Language model's loss", "Beside float32"]
    print_table(header, map(row, _FORMATS))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.formats_training", description=__doc__)
    parser.add_argument("--data", type=Path, default=Path("/usr/share/datasets/fashion-mnist"))
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--chart", type=Path, default=Path("formats.png"))
    parser.add_argument("--recipe", action="store_true", help="windows, on the language model")
    options = parser.parse_args()
    if options.recipe:
        losses = _curves(_loss, options.seeds, _RECIPES)
        rows = ([name, *_loss_cells(losses, name)] for name in losses)
        print_table(["Format", "Language model's loss", "Beside float32"], rows)
        return
    if not options.data.is_dir():
        parser.error(f"{options.data} is missing. Debian's dataset-fashion-mnist has it.")
    train, test = (read_split(options.data, split, None) for split in ("train", "t10k"))
    accuracies = _curves(functools.partial(_accuracy, train, test), options.seeds)
    _show(accuracies, _curves(_loss, options.seeds), options.chart)


if __name__ == "__main__":
    main()
