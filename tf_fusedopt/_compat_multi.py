"""The private names of Keras's `MultiOptimizer` that we use."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import keras

from tf_fusedopt import _compat

Optimizer: TypeAlias = keras.optimizers.Optimizer


def replace_parts(multi: Optimizer, replacement_of: Callable[[Optimizer], Optimizer]) -> None:
    """Both those that it has, and those that its map gives it when it is built."""
    before = list(multi.optimizers)
    after = list(map(replacement_of, before))
    if after != before:
        vars(multi)["_inner_optimizers"] = after
        if isinstance(given := multi._optimizer_map, keras.optimizers.OptimizerMap):
            by_pattern = {pattern: replacement_of(part) for pattern, part in given.items()}
            default = replacement_of(given.default_optimizer)
            vars(multi)["_optimizer_map"] = keras.optimizers.OptimizerMap(default, by_pattern)

    def build(var_list: Sequence[Any]) -> None:
        part_of = multi._optimizer_map

        def replaced_part_of(variable: Any) -> Any:
            part = part_of(variable)
            is_valid = isinstance(part, keras.optimizers.Optimizer)  # Otherwise Keras raises.
            return replacement_of(part) if is_valid else part

        with _compat.overridden(multi, _optimizer_map=replaced_part_of):
            type(multi).build(multi, var_list)

    vars(multi)["build"] = build
