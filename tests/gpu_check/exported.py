"""Training steps that TensorFlow has exported, in a form that needs no TensorFlow.

`python -m benchmarks.h100` writes them. Each is xz-compressed JSON: the HLO as text, and for each
of its parameters a dtype, a shape and how it starts.
"""

import json
import lzma
import re
from pathlib import Path
from typing import Any

import numpy as np

FOLDER = Path(__file__).with_name("steps")


def read(name: str) -> dict[str, Any]:
    return json.loads(lzma.decompress((FOLDER / f"{name}.json.xz").read_bytes()))


def write(name: str, step: dict[str, Any]) -> None:
    (FOLDER / f"{name}.json.xz").write_bytes(lzma.compress(json.dumps(step).encode()))


def describe(array: np.ndarray, weight: int | None = None) -> dict[str, Any]:
    """`weight` is its place among the model's weights, so that all steps start from one model."""
    values = array.astype(np.float64)
    start: dict[str, Any]
    if np.all(values == values.flat[0]) or values.size == 1:
        start = {"values": values.flat[0]}
    elif weight is not None:
        start = {"seed": weight, "deviation": round(values.std(), 5)}
    else:
        start = {"values": values.tolist()}
    return {"dtype": array.dtype.name, "shape": array.shape, **start}


def initial_value(parameter: dict[str, Any]) -> np.ndarray:
    if "seed" not in parameter:
        return np.full(parameter["shape"], parameter["values"], parameter["dtype"])
    normal = np.random.default_rng(parameter["seed"]).standard_normal(parameter["shape"], "float32")
    return (normal * np.float32(parameter["deviation"])).astype(parameter["dtype"])


def aliases(hlo: str) -> dict[int, int]:
    """For each result that is a variable's next value, that variable's parameter."""
    header = hlo.partition("\n")[0]
    return {int(a): int(b) for a, b in re.findall(r"\{(\d+)\}: \((\d+), \{\}", header)}


def as_stablehlo(hlo: str) -> bytes:
    from jax.extend import mlir
    from jaxlib import xla_client

    module = xla_client.hlo.hlo_module_from_text(hlo)
    return mlir.hlo_to_stablehlo(module.as_serialized_hlo_module_proto())
