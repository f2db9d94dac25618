"""Keeps the state of many small variables in one flat buffer.

Entering a `tf.function` costs several microseconds for each variable that it uses, which is more
than a small tensor's update. So a step takes one flat buffer in place of hundreds of state
variables. Other code sees a `Slice`, which reads, writes and saves as the variable it stands for.
"""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends import interface
from tf_fusedopt._backends.virtual import VirtualVariable

# Larger state gets its own variable: reading a slice copies it, and reading a variable does not.
MAX_SLICE_ELEMENTS = 2**20 - 1
# The buffer is a matrix with rows this long. Slices begin on a row, which aligns them for kernels.
_ROW = 32


def allocate(
    shapes: Sequence[tf.TensorShape], name: str, dtype: tf.DType = tf.float32
) -> list[Slice]:
    """Returns zeroed slices of one new flat buffer on the current device."""
    edges = np.cumsum([0, *(-(-shape.num_elements() // _ROW) for shape in shapes)]).tolist()
    buffer = tf.Variable(lambda: tf.zeros([edges[-1], _ROW], dtype), trainable=False, name=name)
    return [Slice(buffer, edges[i], edges[i + 1], shape) for i, shape in enumerate(shapes)]


def read_all(variables: Sequence[tf.Variable]) -> list[tf.Tensor]:
    """Takes one gather per flat buffer, as reading a slice by itself takes several ops."""
    values = {
        id(source): source.read_value() for source in variables if not isinstance(source, Slice)
    }
    for slices in _by_buffer(variables):
        with tf.device(slices[0].device):
            rows = np.concatenate([np.arange(*member.rows) for member in slices])
            flat = tf.reshape(slices[0].holder.sparse_read(rows), [-1])
            sizes = [member.shape.num_elements() for member in slices]
            parts = tf.split(flat, [n for size in sizes for n in (size, -size % _ROW)])[::2]
            for variable, part in zip(slices, parts, strict=True):
                values[id(variable)] = (
                    part if variable.shape.rank == 1 else tf.reshape(part, variable.shape)
                )
    return [values[id(source)] for source in variables]


def _by_buffer(variables: Sequence[tf.Variable]) -> list[list[Slice]]:
    slices: dict[int, list[Slice]] = {}
    for variable in variables:
        if isinstance(variable, Slice):
            slices.setdefault(id(variable.holder), []).append(variable)
    return list(slices.values())


class Slice(VirtualVariable):
    """Whole rows of a flat buffer. TensorFlow's row ops neither touch nor copy the other rows."""

    def __init__(self, buffer: tf.Variable, first: int, end: int, shape: tf.TensorShape) -> None:
        super().__init__(buffer, shape, buffer.dtype)
        self.rows, self.offset = (first, end), first * _ROW

    def read_value(self) -> tf.Tensor:
        with tf.device(self.device):
            rows, size = self.holder.sparse_read(tf.range(*self.rows)), self.shape.num_elements()
            if size % _ROW:
                rows = tf.reshape(rows, [-1])[:size]
            return tf.reshape(rows, self.shape)

    def _write(self, value: tf.Tensor) -> None:
        with tf.device(self.device):
            if padding := -self.shape.num_elements() % _ROW:
                value = tf.concat([tf.reshape(value, [-1]), tf.zeros([padding], self.dtype)], 0)
            rows = tf.reshape(value, [-1, _ROW])
            if tf.executing_eagerly() and interface.is_host(self.device):
                # Loading a checkpoint comes here. A scatter is ten times as fast as the op below.
                tf.raw_ops.ResourceScatterUpdate(
                    resource=self.holder.handle, indices=tf.range(*self.rows), updates=rows
                )
                return
            # Assign to a range of rows. In deterministic mode, a scatter on a GPU would send the
            # whole buffer to the host.
            first, end, stride = ([index] for index in (*self.rows, 1))
            tf.raw_ops.ResourceStridedSliceAssign(
                ref=self.holder.handle, begin=first, end=end, strides=stride, value=rows
            )
