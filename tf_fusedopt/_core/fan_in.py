"""Saves which variables an optimizer updates as matrices, and along which axes.

That choice decides which state exists. It comes from the model, which a later run may not show to
the optimizer in time. So the config and the state both record it, and a build follows them.
"""

from __future__ import annotations

import contextlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._saving.loading import MismatchError, match_variables
from tf_fusedopt._saving.state_dict import StateDict
from tf_fusedopt._state.specs import StateSpec

ROLE = "fan_in_axes"  # A number for each variable, with a bit for each of its fan-in axes.


def spec_for(matrices: Sequence[Matrix | None]) -> StateSpec:
    return StateSpec(
        ROLE,
        shape=(len(matrices),),
        dtype=tf.int64,
        initial=np.array(list(map(_bits_of, matrices)), np.int64),
        has_row_per_variable=True,
        if_different="has another rule or other `fan_in_axes` for variable '{}'. Use the same "
        "parameter groups as the saved run, and load before the optimizer is built",
    )


def to_config(variables: Sequence[Any], matrices: Sequence[Matrix | None]) -> dict[str, Any]:
    shapes = [list(variable.shape) for variable in variables]
    return {"shapes": shapes, ROLE: list(map(_bits_of, matrices))}


def in_config(config: Any, variables: Sequence[Any]) -> list[tuple[int, ...]] | None:
    """The axes in a result of `to_config`, if that was for variables of these shapes."""
    shapes = [list(variable.shape) for variable in variables]
    fits = isinstance(config, dict) and config.get("shapes") == shapes
    return _axes_in(config.get(ROLE, ()), variables) if fits else None


def in_state(saved: StateDict, variables: Sequence[Any]) -> list[tuple[int, ...]] | None:
    """The axes in saved state, if it has them for each variable. The load reports any mismatch."""
    with contextlib.suppress(MismatchError):
        _, indices, count = match_variables(saved, variables)
        if ROLE in saved.tensors and saved.tensors[ROLE].shape == (count,):
            return _axes_in(saved.tensors[ROLE].read()[list(indices)], variables)
    return None


def _bits_of(matrix: Matrix | None) -> int:
    return sum(1 << axis for axis in matrix.fan_in_axes) if matrix else 0


def _axes_in(numbers: Any, variables: Sequence[Any]) -> list[tuple[int, ...]] | None:
    if len(numbers) != len(variables):
        return None
    return [
        tuple(axis for axis in range(len(variable.shape)) if int(bits) >> axis & 1)
        for bits, variable in zip(numbers, variables, strict=True)
    ]
