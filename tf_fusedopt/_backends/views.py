"""The part of a variable that an update reads and writes: all, some rows, or a shard.

Only the portable path (plain TensorFlow ops, without the native kernels) uses these views. A
"master" is the float32 copy of a 16-bit weight, and "slots" are state such as momentum.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping

import tensorflow as tf

from tf_fusedopt._backends import formats
from tf_fusedopt._backends.interface import Parameter, Source, both
from tf_fusedopt._backends.low_precision import LowPrecisionSlot, stored_of
from tf_fusedopt._compat import (
    tf_internals,
)

Seed = Callable[[], tf.Tensor]


def compute_dtype(weight: tf.Variable) -> tf.DType:
    return tf.float32 if weight.dtype.size == 2 else weight.dtype


def row_count(parameter: Parameter) -> int | tf.Tensor:
    count = parameter.weight.shape[0]
    return tf.shape(parameter.weight, tf.int64)[0] if count is None else count


def per_row(flags: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """Reshapes a vector with one item for each row, so that it broadcasts against `like`."""
    return tf.reshape(flags, [-1] + [1] * (like.shape.rank - 1))


def _flat_indices(shape: tf.TensorShape) -> tf.Tensor:
    """Each element's flat index. Built from two short ranges, as `tf.range` runs on the host."""
    size, width = shape.num_elements(), 1024
    rows, columns = (tf.cast(tf.range(n), tf.int64) for n in (-(-size // width), width))
    return tf.reshape(tf.reshape(rows[:, None] * width + columns, [-1])[:size], shape)


def _segment_ids(rows: tf.Tensor, is_first: tf.Tensor) -> tf.Tensor:
    """A segment ID, below `len(rows)`, for each of the sorted rows. Only equal rows share one."""
    if not tf_internals.is_under_xla():
        # Under XLA this would be slow, as XLA's `searchsorted` compares all pairs.
        return tf.searchsorted(rows, rows, out_type=tf.int64)
    # Before TensorFlow 2.22, XLA's `cumsum` is wrong or crashes if the length depends on data.
    firsts_so_far = tf.cumsum(tf_internals.at_greatest_length(tf.cast(is_first, tf.int64)))
    return tf.gather(firsts_so_far, tf.range(tf.size(rows))) - 1


class View:
    """The whole variable.

    `gate` is a boolean tensor: a write takes effect only where it is true, and None means
    everywhere. It is applied with `tf.where`, as a `tf.cond` would make the host wait for a GPU.
    """

    def __init__(self, parameter: Parameter, gate: tf.Tensor | None = None) -> None:
        self.parameter, self._gate = parameter, gate
        self.dtype = compute_dtype(parameter.weight)

    def read(self, variable: tf.Variable) -> tf.Tensor:
        return variable.read_value()

    def write(self, variable: tf.Variable, value: tf.Tensor, gate: tf.Tensor | None = None) -> None:
        gate = both(self._gate, gate)
        self._store(variable, value if gate is None else tf.where(gate, value, self.read(variable)))

    def _store(self, variable: tf.Variable, value: tf.Tensor) -> None:
        variable.assign(value, read_value=False)

    def counted_once(self, values: tf.Tensor) -> tf.Tensor:
        """`values`, with zeros for the elements that a norm must not count."""
        return values

    def read_weight(self) -> tf.Tensor:
        stored = self.read(self.parameter.weight)
        if self.parameter.master is None:
            return tf.cast(stored, self.dtype)
        # Where the two disagree, something else has assigned the variable, and the master follows.
        master = self.read(self.parameter.master)
        return tf.where(_rounds_to(master, stored), master, tf.cast(stored, tf.float32))

    def write_slots(self, values: Mapping[str, tf.Tensor], seed: Seed) -> None:
        """Writes state such as momentum. `values` must be in the order of `Rule.slots`."""
        for slot_index, (name, value) in enumerate(values.items()):
            slot = self.parameter.slots[name]
            if isinstance(slot, LowPrecisionSlot):
                value = slot.rounded(
                    value, formats.random_bits(self._element_indices(), seed(), slot_index)
                )
            self.write(slot, value)

    def read_accumulator(self) -> tf.Tensor:
        return tf.cast(self.read(stored_of(self.parameter.accumulator)), self.dtype)

    def write_accumulator(self, value: tf.Tensor, seed: Seed) -> None:
        stored = stored_of(self.parameter.accumulator)
        if stored.dtype != self.dtype:
            random = formats.random_bits(self._element_indices(), seed(), 0)
            value = tf.cast(formats.rounded_at_random(value, stored.dtype, random), stored.dtype)
        self.write(stored, value)

    def _element_indices(self) -> tf.Tensor:
        """Returns the flat index in the variable of each value that `read` gives."""
        return _flat_indices(self.parameter.weight.shape)

    def write_weight(
        self, value: tf.Tensor, gate: tf.Tensor | None = None, seed: Seed | None = None
    ) -> None:
        """Writes the weight and its master copy. Without a `seed` it rounds to nearest."""
        dtype = self.parameter.weight.dtype
        if seed is not None and self.parameter.rounds_weight:
            random = formats.random_bits(self._element_indices(), seed(), formats.WEIGHT_ARRAY)
            value = formats.rounded_at_random(value, dtype, random)
        self.write(self.parameter.weight, tf.cast(value, dtype), gate)
        if self.parameter.master is not None:
            self.write(self.parameter.master, value, gate)

    def read_gradient(self, parameter: Parameter) -> tf.Tensor:
        gradient, shape = parameter.gradient, self.parameter.weight.shape
        if not shape.is_fully_defined():
            shape = tf.shape(self.parameter.weight)
        if gradient.source == Source.ACCUMULATED:
            return self.read_accumulator()
        if gradient.source == Source.ZERO:
            return tf.zeros(shape, self.dtype)
        values = tf.cast(gradient.values, self.dtype)
        if gradient.source == Source.DENSE:
            return values
        return tf.math.unsorted_segment_sum(values, gradient.rows, shape[0])


class TouchedRows(View):
    """The rows that had a gradient since the last update. Reads the whole variable."""

    def __init__(self, parameter: Parameter, gate: tf.Tensor | None = None) -> None:
        self._marked = per_row(tf.convert_to_tensor(parameter.marks), parameter.weight)
        super().__init__(parameter, both(self._marked, gate))

    def counted_once(self, values: tf.Tensor) -> tf.Tensor:
        return tf.where(self._marked, values, tf.zeros([], values.dtype))


class GivenRows(View):
    """The rows of a sparse gradient.

    XLA wants shapes that do not depend on data, so duplicate row indices are not removed: each
    duplicate gets the sum of all gradients for its row, and so writes the same result.
    """

    def __init__(
        self, parameter: Parameter, rows: tf.Tensor, gate: tf.Tensor | None = None
    ) -> None:
        super().__init__(parameter, gate)
        self._rows = rows
        self._in_range = (rows >= 0) & (rows < row_count(parameter))
        self._is_first = tf.not_equal(rows, tf.concat([rows[:1] - 1, rows[:-1]], axis=0))

    def read(self, variable: tf.Variable) -> tf.Tensor:
        return variable.sparse_read(self._rows)

    def _store(self, variable: tf.Variable, value: tf.Tensor) -> None:
        variable.scatter_update(tf.IndexedSlices(value, self._rows))

    def _element_indices(self) -> tf.Tensor:
        row = self.parameter.weight.shape[1:]
        return per_row(self._rows, self.parameter.weight) * row.num_elements() + _flat_indices(row)

    def counted_once(self, values: tf.Tensor) -> tf.Tensor:
        counted = per_row(self._is_first & self._in_range, self.parameter.weight)
        return tf.where(counted, values, tf.zeros([], values.dtype))

    def read_gradient(self, parameter: Parameter) -> tf.Tensor:
        # The native sort leaves out-of-range rows unsorted at each end. Clipping orders them.
        rows = tf.clip_by_value(self._rows, -1, row_count(self.parameter))
        segments = _segment_ids(rows, self._is_first)
        values = tf.cast(parameter.gradient.values, self.dtype)
        sums = tf.math.unsorted_segment_sum(values, segments, tf.size(segments))
        return tf.gather(sums, segments)


class ShardView(View):
    """A shard: a range of the flattened weight, and the whole of the shard's state variables."""

    def __init__(self, parameter: Parameter, gate: tf.Tensor | None = None) -> None:
        super().__init__(parameter, gate)
        assert parameter.shard_range is not None
        self._begin, self._end = parameter.shard_range

    def read(self, variable: tf.Variable) -> tf.Tensor:
        value = super().read(variable)
        is_weight = variable is self.parameter.weight
        return tf.reshape(value, [-1])[self._begin : self._end] if is_weight else value

    def _store(self, variable: tf.Variable, value: tf.Tensor) -> None:
        if variable is self.parameter.weight:
            flat = tf.reshape(variable, [-1])
            value = tf.concat([flat[: self._begin], value, flat[self._end :]], axis=0)
        super()._store(variable, tf.reshape(value, variable.shape))

    def _element_indices(self) -> tf.Tensor:
        return _flat_indices(tf.TensorShape([self._end - self._begin]))


def view_of(parameter: Parameter, gate: tf.Tensor | None = None) -> View:
    if not parameter.treatment.lazy:
        return View(parameter, gate)
    if parameter.gradient.source == Source.SPARSE:
        return GivenRows(parameter, parameter.gradient.rows, gate)
    return TouchedRows(parameter, gate)


def _rounds_to(master: tf.Tensor, stored: tf.Tensor) -> tf.Tensor:
    # Compared as bits: XLA may keep the excess precision of a cast whose result stays a float.
    return tf.equal(
        tf.bitcast(tf.cast(master, stored.dtype), tf.int16), tf.bitcast(stored, tf.int16)
    )
