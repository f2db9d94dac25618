"""Chooses the format of each slot, accumulator and master. docs/memory.md gives the reasons."""

from __future__ import annotations

import math
from typing import Any

import tensorflow as tf

from tf_fusedopt._ops.formats import Format
from tf_fusedopt._ops.views import compute_dtype
from tf_fusedopt._state.variables import backing, is_overwritten

STATE_DTYPES = ("float32", "bfloat16", "int8")
ACCUMULATOR_DTYPES = ("float32", "bfloat16")
MASTER_WEIGHTS = ("float32", "remainder", "none")
MIN_ELEMENTS_IN_BYTES = 4096


def slot_format(state_dtype: str, is_signed: bool, variable: Any) -> Format:
    if state_dtype == "float32" or compute_dtype(backing(variable)) != tf.float32:
        return Format.FLOAT32
    if state_dtype == "bfloat16":
        return Format.BFLOAT16
    if math.prod(variable.shape) < MIN_ELEMENTS_IN_BYTES:
        return Format.FLOAT32
    return Format.SIGNED_BYTES if is_signed else Format.UNSIGNED_BYTES


def accumulator_format(accumulator_dtype: str, variable: Any) -> Format:
    narrows = compute_dtype(backing(variable)) == tf.float32 and not is_overwritten(variable)
    return Format.BFLOAT16 if narrows and accumulator_dtype == "bfloat16" else Format.FLOAT32


def master_format(master_weights: str, variable: Any) -> Format | None:
    """None where there is no master."""
    dtype = backing(variable).dtype
    if dtype.size != 2 or master_weights == "none":
        return None
    is_remainder = master_weights == "remainder" and dtype == tf.bfloat16
    return Format.REMAINDER if is_remainder else Format.FLOAT32
