"""Times Muon's step alone, beside `torch.optim.Muon` on the same matrices."""

from __future__ import annotations

import argparse
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
import torch

import tf_fusedopt as fo
from benchmarks.muon.contenders import torch_muon
from benchmarks.output import print_table, three_digits
from benchmarks.timing import Step, race

Shapes = Sequence[tuple[int, int]]
_NS_STEPS = 5


def _transformer(width: int, blocks: int) -> Shapes:
    return [*[(width, width)] * 4, (width, 4 * width), (4 * width, width)] * blocks


def _resnet() -> Shapes:
    weights = keras.applications.ResNet50(weights=None).trainable_weights
    return [(int(np.prod(w.shape[:3])), w.shape[3]) for w in weights if len(w.shape) == 4]


_CASES: dict[str, Callable[[], Shapes]] = {
    "Transformer, width 64, 2 blocks": lambda: _transformer(64, 2),
    "Transformer, width 128, 4 blocks": lambda: _transformer(128, 4),
    "Transformer, width 256, 4 blocks": lambda: _transformer(256, 4),
    "Transformer, width 768, 4 blocks": lambda: _transformer(768, 4),
    "ResNet-50": _resnet,
}


def _contestants(shapes: Shapes) -> dict[str, Step]:
    random = np.random.default_rng(0)
    values = [random.standard_normal(shape, np.float32) for shape in shapes]

    def ours(jit_compile: bool) -> Step:
        variables, gradients = list(map(tf.Variable, values)), list(map(tf.constant, values))
        optimizer = fo.Muon(implementation="native")
        step = tf.function(lambda given: optimizer.apply(given, variables), jit_compile=jit_compile)
        return lambda: step(gradients)

    tensors = list(map(torch.tensor, values))
    for tensor in tensors:
        tensor.grad = tensor.clone()
    wide = [(0.001 * torch.ones(sorted(shape))).bfloat16() for shape in shapes]

    def products() -> None:
        for x in wide * _NS_STEPS:
            gram = x @ x.T
            gram @ gram @ x

    return {
        "fo.Muon": ours(False),
        "fo.Muon, XLA": ours(True),
        "PyTorch": torch_muon(tensors).step,
        "Products": products,
    }


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.muon.step", description=__doc__)
    parser.add_argument("--rounds", type=int, default=11)
    rounds, rows = parser.parse_args().rounds, []
    tf.config.set_visible_devices([], "GPU")
    for title, shapes in _CASES.items():
        plain, compiled, peer, products = race(_contestants(shapes()), rounds).values()
        speeds = f"{peer / plain:.2f} / {peer / compiled:.2f}"
        times = map(three_digits, (plain, compiled, peer))
        rows.append([title, *times, speeds, f"{products / peer:.0%}"])
    header = ["Matrices of", "fo.Muon, ms", "Under XLA, ms", "PyTorch, ms", "Speed over PyTorch"]
    print_table([*header, "Products' share"], rows)


if __name__ == "__main__":
    main()
