"""The base of variables that are stored inside another variable, at an offset or encoded."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._compat import (
    tf_internals,
)


class VirtualVariable(tf_internals.VariableWithoutHandle):
    """Acts as a variable, but keeps its data in another one, `holder`.

    Subclasses define reads and writes, which TensorFlow orders as accesses to `holder`.
    """

    def __init__(self, holder: tf.Variable, shape: Sequence[int], dtype: tf.DType) -> None:
        self.holder, self._shape, self._dtype = holder, tf.TensorShape(shape), dtype

    def read_value(self) -> tf.Tensor:
        raise NotImplementedError

    def _write(self, value: tf.Tensor) -> None:
        raise NotImplementedError

    def _write_rows(self, rows: tf.Tensor, values: tf.Tensor) -> None:
        self._write(tf.tensor_scatter_nd_update(self.read_value(), rows[:, None], values))

    def _handle_in_steps(self) -> tf.Tensor:
        """Returns the resource handle of the real variable that holds the data."""
        return holder_of(self).handle

    @property
    def shape(self) -> tf.TensorShape:
        return self._shape

    @property
    def dtype(self) -> tf.DType:
        return self._dtype

    @property
    def device(self) -> str:
        return self.holder.device

    @property
    def name(self) -> str:
        return self.holder.name

    @property
    def trainable(self) -> bool:
        return False

    @property
    def aggregation(self) -> tf.VariableAggregation:
        return self.holder.aggregation

    @property
    def graph(self) -> tf.Graph:
        return self.holder.graph

    def __repr__(self) -> str:
        return f"<{type(self).__name__} in '{self.name}', shape={self.shape}>"

    def value(self) -> tf.Tensor:
        return self.read_value()

    def numpy(self) -> np.ndarray:
        return self.read_value().numpy()

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> np.ndarray:
        return np.asarray(self.numpy(), dtype)

    def __float__(self) -> float:
        return float(self.numpy())

    def __tf_tracing_type__(self, context: Any) -> _IdentityTraceType:
        return _IdentityTraceType(self)

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> tf.Tensor:
        return tf.convert_to_tensor(self.read_value(), dtype, name=name)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        return tf.gather(self.read_value(), indices, name=name)

    def assign(
        self, value: Any, use_locking: bool = False, name: Any = None, read_value: bool = True
    ) -> VirtualVariable | None:
        value = tf.convert_to_tensor(value, self.dtype)
        if not self.shape.is_compatible_with(value.shape):
            raise ValueError(
                f"Cannot assign a value of shape {value.shape} to variable '{self.name}' of "
                f"shape {self.shape}."
            )
        self._write(value if value.shape == self.shape else tf.ensure_shape(value, self.shape))
        return self if read_value else None

    def scatter_update(self, sparse_delta: tf.IndexedSlices, *_: Any, **__: Any) -> VirtualVariable:
        self._write_rows(sparse_delta.indices, sparse_delta.values)
        return self

    def assign_add(
        self, delta: Any, use_locking: bool = False, name: Any = None, read_value: bool = True
    ) -> VirtualVariable | None:
        return self.assign(self.read_value() + delta, read_value=read_value)

    def assign_sub(
        self, delta: Any, use_locking: bool = False, name: Any = None, read_value: bool = True
    ) -> VirtualVariable | None:
        return self.assign(self.read_value() - delta, read_value=read_value)


def holder_of(variable: tf.Variable) -> tf.Variable:
    """Returns the real variable in which the bytes of `variable` lie."""
    return holder_of(variable.holder) if isinstance(variable, VirtualVariable) else variable


class _IdentityTraceType(tf.types.experimental.TraceType):
    """Makes a `tf.function` receive a virtual variable itself, and not a snapshot of its value."""

    def __init__(self, variable: VirtualVariable) -> None:
        self._variable = variable

    def __eq__(self, other: object) -> bool:
        return isinstance(other, _IdentityTraceType) and other._variable is self._variable

    def __hash__(self) -> int:
        return id(self._variable)

    def is_subtype_of(self, other: object) -> bool:
        return self == other

    def most_specific_common_supertype(self, others: Sequence[object]) -> _IdentityTraceType | None:
        return self if all(self == other for other in others) else None

    def placeholder_value(self, placeholder_context: Any) -> VirtualVariable:
        return self._variable

    def cast(self, value: Any, cast_context: Any) -> VirtualVariable:
        return self._variable
