"""How a variable is seen as a matrix, for a rule that updates matrices."""

from __future__ import annotations

import math
from collections.abc import Hashable
from dataclasses import dataclass

import numpy as np
import tensorflow as tf


@dataclass(frozen=True)
class Matrix:
    """A variable as `[fan_in, fan_out]`: the axes that its layer sums over, against the others."""

    variable_shape: tuple[int, ...]
    fan_in_axes: tuple[int, ...]  # Ascending, and not negative.

    @property
    def shape(self) -> tuple[int, int]:
        sizes = [self.variable_shape[axis] for axis in self._order]
        return math.prod(sizes[: len(self.fan_in_axes)]), math.prod(sizes[len(self.fan_in_axes) :])

    @property
    def cost(self) -> int:
        """The multiplications in one product of the matrix with its transpose."""
        return math.prod(self.shape) * min(self.shape)

    @property
    def layout(self) -> Hashable:
        """Equal for variables whose flattened values become matrices in the same way."""
        return self.shape if self._is_in_order else self

    def of(self, values: tf.Tensor) -> tf.Tensor:
        """The matrix of a tensor that has the variable's shape."""
        return tf.reshape(self.stack_of(values, 1), self.shape)

    def stack_of(self, values: tf.Tensor, count: int) -> tf.Tensor:
        """Makes `[count, fan_in, fan_out]` of the values of `count` variables with this layout."""
        if not self._is_in_order:
            variables = tf.reshape(values, [count, *self.variable_shape])
            values = tf.transpose(variables, [0, *(axis + 1 for axis in self._order)])
        return tf.reshape(values, [count, *self.shape])

    def to_variable(self, matrix: tf.Tensor) -> tf.Tensor:
        """The inverse of `of`."""
        values = tf.reshape(matrix, [self.variable_shape[axis] for axis in self._order])
        return values if self._is_in_order else tf.transpose(values, np.argsort(self._order))

    @property
    def _order(self) -> list[int]:
        """The variable's axes, with those of the fan-in first."""
        axes = range(len(self.variable_shape))
        return [*self.fan_in_axes, *(axis for axis in axes if axis not in self.fan_in_axes)]

    @property
    def _is_in_order(self) -> bool:
        return self._order == sorted(self._order)
