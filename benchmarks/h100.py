"""Counts the bytes that a transformer's step moves and holds, as XLA compiles it for an H100.

It needs no GPU. It also writes the steps that `make gpu-check` times.
"""

from __future__ import annotations

import argparse
import os
import re
import subprocess
import tempfile
from pathlib import Path
from typing import Any
from unittest import mock

import keras
import tensorflow as tf

import tf_fusedopt as fo
from benchmarks import hlo
from benchmarks.output import print_table, three_digits
from benchmarks.recipe import Recipe
from custom_ops.builder.cuda import require_toolkit
from tests.gpu_check import exported
from tf_fusedopt import _contexts

_WIDTH, _BLOCKS = 1024, 3
# That of the smallest matrix. With one sentence in the batch, no activation is as large.
_WEIGHT_SIZED = _WIDTH * _WIDTH
_SCRATCH_BYTES = 1 << 20  # A CPU needs none, so TensorFlow asks for none here.
_TIMED = {
    f"{policy}-{name}": Recipe(title, options, policy=policy)
    for policy in ("mixed_bfloat16", "mixed_float16")
    for name, title, options in (
        ("keras", "Keras", None),
        ("fused", "Fused", {}),
        ("int8", "Fused, int8 state", {"state_dtype": "int8"}),
    )
}
_SMALLEST = {"state_dtype": "int8", "master_weights": "remainder"}
_LEAST = {"state_dtype": "int8", "master_weights": "none", "global_clipnorm": None}
RECIPES = _TIMED | {
    "remainder": Recipe("Fused, int8 state, remainder", _SMALLEST, None, "bfloat16"),
    "least": Recipe("Fused, int8 state, no masters, no clip", _LEAST, None, "bfloat16"),
    "muon": Recipe("Muon", {}, None, "mixed_bfloat16", fo.Muon),
    "muon-int8": Recipe(
        "Muon, int8 state", {"state_dtype": "int8"}, None, "mixed_bfloat16", fo.Muon
    ),
    "muon-least": Recipe(
        "Muon, int8 state, no masters, no clip", _LEAST, None, "bfloat16", fo.Muon
    ),
}


def export(recipe: Recipe) -> tuple[dict[str, Any], int]:
    """The step of `fit`, in the form that it has on a GPU, and the number of weights."""
    keras.backend.clear_session()
    model, batch = recipe.prepare(_WIDTH, _BLOCKS, jit_compile=True)
    batch = tuple(map(tf.constant, batch))
    with _contexts.overridden(model, _make_function=lambda step: step):
        model.make_train_function()
    function = tf.function(model.train_function, jit_compile=True, autograph=False)
    with mock.patch("tf_fusedopt._backends.interface.is_host", return_value=False):
        concrete = function.get_concrete_function(batch)
        text = function.experimental_get_compiler_ir(batch)(stage="hlo")
    # StableHLO has no copy, and XLA puts back those that it needs.
    text = text.replace(" copy(", " reshape(").replace("u8[0]", f"u8[{_SCRATCH_BYTES}]")
    text = re.sub(r", metadata=\{[^}]*\}", "", text[text.index("HloModule") :])

    inputs = [*batch, *concrete.captured_inputs]
    places = {id(each.value.handle): place for place, each in enumerate(model.weights)}
    parameters = [exported.describe(_value_of(each), places.get(id(each))) for each in inputs]
    loss_total = list(map(id, inputs)).index(id(model.metrics[0].total.value.handle))
    return {"hlo": text, "parameters": parameters, "loss_total": loss_total}, model.count_params()


def _value_of(tensor: tf.Tensor) -> Any:
    if tensor.dtype != tf.resource:
        return tensor.numpy()
    dtype = tensor._handle_data.shape_and_type[0].dtype
    return tf.raw_ops.ReadVariableOp(resource=tensor, dtype=dtype).numpy()


def _moved_and_held(text: str, python: Path) -> tuple[int, int]:
    toolkit = Path(require_toolkit("9.0").nvcc).resolve().parents[1]
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        (folder / "step.hlo").write_text(text)
        flags = f"--xla_dump_to={name} --xla_gpu_autotune_level=0 --xla_gpu_cuda_data_dir={toolkit}"
        subprocess.run(
            [str(python), "-m", "benchmarks.h100_compiler", str(folder / "step.hlo")],
            env=os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags},
            check=True,
        )
        (program,) = folder.glob("*gpu_after_optimizations.txt")
        (report,) = folder.glob("*memory-usage-report.txt")
        held = re.findall(r"Total bytes[^:]*: (\d+)", report.read_text())[0]
        return hlo.bytes_moved(program.read_text(), _WEIGHT_SIZED), int(held)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks.h100", description=__doc__)
    parser.add_argument(
        "--python", type=Path, default=".venv-h100/bin/python", help="with requirements/h100.txt"
    )
    python = parser.parse_args().python
    if not python.exists():
        parser.error(f"{python} is missing. `make .venv-h100/.ready` creates it.")
    tf.config.set_visible_devices([], "GPU")
    counts, rows = {}, []
    for name, recipe in RECIPES.items():
        step, weights = export(recipe)
        if name in _TIMED:
            exported.write(name, step)
        own = counts[name] = [each / weights for each in _moved_and_held(step["hlo"], python)]
        stock = counts.get(f"{recipe.policy}-keras", counts["mixed_bfloat16-keras"])
        ratios = (one / other for one, other in zip(own, stock, strict=True))
        rows.append([recipe.title, recipe.policy, *map(three_digits, (*own, *ratios))])
    header = [
        "Bytes moved per parameter",
        "Peak bytes per parameter",
        "Moved over Keras",
        "Peak over Keras",
    ]
    print_table(["Optimizer", "Policy", *header], rows, labels=2)


if __name__ == "__main__":
    main()
