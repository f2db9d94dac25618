"""What is known of an optimizer's skipped updates, beside their number."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt._ops import nonfinite
from tf_fusedopt._state.variables import assign_copies, path_of, value_of


class Skips:
    def __init__(self) -> None:
        self.in_a_row = 0.0  # As far as `fit` has seen, and no loss scale explains.
        self._sums: Sequence[tf.Variable] = ()

    def bind(self, sums: Sequence[tf.Variable], variables: Sequence[Any]) -> None:
        """Each replica adds the squared norm of its gradients to its own of `sums`."""
        self._sums, self._variables = sums, variables

    def take_culprit(self) -> str | None:
        """The path of a variable whose gradient was not finite since the last call."""
        indices = []
        for total in self._sums:
            if not (value := float(value_of(total))) < float("inf"):
                indices.append(nonfinite.index_in(value))
                assign_copies(total, 0)
        known = (each for each in indices if each is not None and each < len(self._variables))
        return next((path_of(self._variables[index]) for index in known), None)
