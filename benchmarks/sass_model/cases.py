"""The calls that are modelled. Each has one tensor, well into training, with a global clip."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import ml_dtypes
import numpy as np

from benchmarks.sass_model.warp import Lanes
from tests.gpu_check import abi

# FoStep::settings: the weight decay, the clip, l1, l2 and the EMA's momentum, and then the rule's.
_SETTINGS = (0.01, 1, 0, 0, 0.99)
_HYPERPARAMETERS = {
    "adam": (0.9, 0.999, 1e-7),
    "momentum": (0.9, 0),
    "lion": (0.9, 0.99),
    "lamb": (0.9, 0.999, 1e-7, 1),
    abi.NO_RULE: (),
}
_MICRO_STEP = 10_000
_SQUARE_SUM = 4.0
_ROW_SIZE = 1024
_ROWS_PER_ENTRY = 8
_ELEMENTS_PER_ENTRY = 1024
_BLOCK, _SEGMENT = 16, 1 << 16  # FO_BLOCK and FO_SEGMENT


@dataclass(frozen=True)
class Case:
    """One call.

    Attributes:
        gradient: A float type, as is `accumulator`. An update with an accumulator reads that.
        state: A float type, or "int8".
        master: What bfloat16 weights have: "whole", "remainder" or "none". None for float32 ones.
        sparse: Whether the gradient is every eighth row of a table.
    """

    name: str
    rule: str = "adam"
    stage: int = abi.UPDATE
    gradient: str = "bfloat16"
    state: str = "float32"
    master: str | None = None
    accumulator: str | None = None
    ema: bool = False
    sparse: bool = False

    def call(self, size: int) -> abi.Call:
        window = 2 if self.accumulator else 1
        micro_step = _MICRO_STEP + (window - 1 if self.stage == abi.UPDATE else 0)
        inputs = {
            "micro_step": np.array([micro_step], np.int64),
            "learning_rate": np.array([1e-3], np.float32),
            "divisor": np.ones(1, np.float32),
            "settings": np.array([*_SETTINGS, *_HYPERPARAMETERS[self.rule]], np.float64),
            "exclusions": np.zeros(2, np.uint8),
            "scales": np.ones(2),
        }
        if self.stage == abi.UPDATE:  # The norm's pass is a case of its own.
            inputs["given_square_sum"] = np.array([_SQUARE_SUM])
        tensor, clip = self._tensor(size), abi.CLIPS.index("global_clipnorm")
        call = abi.Call(self.stage, self.rule, inputs, [tensor], clip, True, window)
        if self.stage == abi.SELECT:
            call.packed = np.zeros((1, tensor.keep + (size - 1) // _SEGMENT), np.float32)
        return call

    def _tensor(self, size: int) -> abi.Tensor:
        random = np.random.default_rng(0)
        weight = random.normal(0, 0.05, size).astype(np.float32)
        gradient = random.normal(0, 1e-3, size)
        tensor = abi.Tensor(abi.DENSE, abi.DECAYED, {"weight": weight})
        arrays = tensor.arrays
        self._add_slots(tensor, random, size)
        if self.master:
            _narrow_weight(tensor, self.master)
        if self.ema:
            arrays["average"] = weight * np.float32(0.9)
        if self.accumulator:
            arrays["accumulator"] = _stored(gradient, self.accumulator)

        if self.stage == abi.SELECT:
            tensor.source, tensor.keep = abi.ZERO, size // _ELEMENTS_PER_ENTRY
            arrays["weight"] = arrays["slot_0"].copy()  # The error feedback.
        elif self.stage == abi.UPDATE and self.accumulator:
            tensor.source = abi.ACCUMULATED
        elif self.sparse:
            tensor.source = abi.SPARSE
            arrays["weight"] = arrays["weight"].reshape(-1, _ROW_SIZE)
            rows = arrays["rows"] = np.arange(0, size // _ROW_SIZE, _ROWS_PER_ENTRY)
            arrays["gradient"] = _stored(gradient[: rows.size * _ROW_SIZE], self.gradient)
        else:
            arrays["gradient"] = _stored(gradient, self.gradient)
        return tensor

    def _add_slots(self, tensor: abi.Tensor, random: np.random.Generator, size: int) -> None:
        moments = [random.normal(0, 1e-3, size), random.uniform(1e-7, 1e-6, size)]
        if self.state == "int8":  # Codes and scales for moments of about those sizes.
            signed = random.integers(90, 120, size) | random.integers(0, 2, size) << 7
            slots = [_with_scales(signed, 104), _with_scales(random.integers(220, 245, size), 77)]
            formats = (abi.SIGNED_BYTES, abi.UNSIGNED_BYTES)
        else:
            slots = [_stored(moment, self.state) for moment in moments]
            formats = (abi.FLOATS,) * 2 if self.state == "float32" else (abi.HALVES,) * 2
        count = 1 if self.rule in ("momentum", "lion") or self.stage == abi.SELECT else 2
        tensor.arrays.update(zip(abi.SLOTS, slots[:count], strict=False))
        tensor.slot_formats = formats[:count]


def _stored(values: Lanes, type_name: str) -> Lanes:
    if type_name == "bfloat16":
        return values.astype(ml_dtypes.bfloat16).view(abi.BFLOAT16)
    return values.astype(type_name)


def _with_scales(codes: Lanes, scale: int) -> Lanes:
    return np.concatenate([codes, np.full(codes.size // _BLOCK, scale)]).astype(np.uint8)


def _narrow_weight(tensor: abi.Tensor, master: str) -> None:
    exact = tensor.arrays["weight"]
    bits = exact.view(np.uint32)
    rounded = bits + 0x8000 >> 16
    tensor.arrays["weight"] = rounded.astype(abi.BFLOAT16)
    if master == "whole":
        tensor.arrays["master"] = exact
    elif master == "remainder":
        tensor.arrays["master"] = (bits - (rounded << 16)).astype(np.uint16)
        tensor.master_format = abi.REMAINDER
    else:
        tensor.master_format = abi.NO_MASTER


_RULES = {"AdamW": "adam", "SGD": "momentum", "Lion": "lion", "LAMB": "lamb"}
_FORMATS: dict[str, dict[str, Any]] = {
    "float32 state": {},
    "bfloat16 state": {"state": "bfloat16"},
    "int8 state": {"state": "int8"},
    "int8 state, a remainder": {"state": "int8", "master": "remainder"},
}
# Gradients are bfloat16 where a name does not say.
CASES = (
    *(
        Case(f"{title}, {name}", rule, **options)
        for title, rule in _RULES.items()
        for name, options in _FORMATS.items()
    ),
    Case("AdamW, float32 state, whole masters", master="whole"),
    Case("AdamW, int8 state, no masters", state="int8", master="none"),
    Case("AdamW, float32 state, float32 gradients", gradient="float32"),
    Case("AdamW, float32 state, float16 gradients", gradient="float16"),
    Case("AdamW, int8 state, float32 gradients", state="int8", gradient="float32"),
    Case("AdamW, int8 state, float16 gradients", state="int8", gradient="float16"),
    Case("AdamW, float32 state, EMA", ema=True),
    Case("AdamW, int8 state, EMA", state="int8", ema=True),
    Case("AdamW, float32 state, from a float32 accumulator", accumulator="float32"),
    Case("AdamW, int8 state, from a bfloat16 accumulator", state="int8", accumulator="bfloat16"),
    Case("AdamW, float32 state, a table", gradient="float32", sparse=True),
    Case("AdamW, int8 state, a table", gradient="float32", state="int8", sparse=True),
    Case("Accumulating in float32", stage=abi.ACCUMULATE, accumulator="float32"),
    Case("Accumulating in bfloat16", stage=abi.ACCUMULATE, accumulator="bfloat16"),
    Case("The norm of float32 gradients", stage=abi.MEASURE, gradient="float32"),
    Case("The norm of float16 gradients", stage=abi.MEASURE, gradient="float16"),
    Case("The norm of bfloat16 gradients", stage=abi.MEASURE),
    Case("DGC's top-k", abi.NO_RULE, abi.SELECT),
)
