"""Optimizer state that is stored in fewer bits, and stands for a float32 variable.

The native kernels work on the encoded variable, `stored`, and checkpoints hold a `Packed`. Other
code reads and writes float32. That is exact: a value that was read is stored again unrounded.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from tf_fusedopt._backends import formats
from tf_fusedopt._backends.formats import Format
from tf_fusedopt._backends.virtual import VirtualVariable


class Packed(NamedTuple):
    """A value in the format in which it is stored."""

    format: Format
    stored: Any


class LowPrecision(VirtualVariable):
    def __init__(self, stored: tf.Variable, format: Format, shape: Sequence[int]) -> None:
        super().__init__(stored, shape, tf.float32)
        self.format = format

    @property
    def stored(self) -> tf.Variable:
        return self.holder

    def as_stored(self) -> Packed:
        return Packed(self.format, self.stored)

    def assign_stored(self, stored: Any) -> None:
        self.stored.assign(stored, read_value=False)

    def _converting(self) -> Any:
        """Returns the device scope for conversions. Eagerly it is the CPU, which has more room."""
        return tf.device("CPU:0" if tf.executing_eagerly() else self.device)


class LowPrecisionSlot(LowPrecision):
    """A slot (per-variable state, such as momentum) in bfloat16 or in blocks of 8-bit floats.

    While `is_open`, the format is undecided: the first step picks bfloat16 or 8 bits, and calls
    `settle`.
    """

    def __init__(
        self, stored: tf.Variable, format: Format, shape: Sequence[int], is_open: bool = False
    ) -> None:
        super().__init__(stored, format, shape)
        self.is_open = is_open
        # A value loaded before the first step that 8 bits would round. It is kept on the host.
        self._unrounded: tf.Tensor | None = None

    @property
    def holds_bfloat16(self) -> bool:
        return self._unrounded is not None or not self.format.has_blocks

    def as_stored(self) -> Packed:
        has_unrounded = self._unrounded is not None
        return Packed(Format.BFLOAT16, self._unrounded) if has_unrounded else super().as_stored()

    def assign_stored(self, stored: Any) -> None:
        self._unrounded = None
        super().assign_stored(stored)

    def settle(self) -> None:
        self.is_open, self._unrounded = False, None

    def move_to(self, stored: tf.Variable, format: Format) -> None:
        value = self.read_value()
        self.settle()
        self.holder, self.format = stored, format
        self.assign(value, read_value=False)

    def rounded(self, values: tf.Tensor, random: tf.Tensor) -> tf.Tensor:
        """Rounds stochastically to storable values. 8-bit formats need the whole slot's values."""
        if not self.format.has_blocks:
            return formats.rounded_at_random(values, tf.bfloat16, random)
        return self._decoded(self._encoded(values, random))

    def read_value(self) -> tf.Tensor:
        self._settle_in_a_trace()
        with self._converting():
            if self._unrounded is not None:
                return tf.cast(self._unrounded, tf.float32)
            return self._decoded(self.stored.read_value())

    def _write(self, value: tf.Tensor) -> None:
        self._settle_in_a_trace()
        with self._converting():
            encoded = self._encoded(value)
            self.stored.assign(encoded, read_value=False)
            if self.is_open and self.format.has_blocks:
                halves = tf.cast(value, tf.bfloat16)
                round_trips = (tf.cast(halves, tf.float32), self._decoded(encoded))
                fits_bfloat16, fits_8_bits = (
                    tf.reduce_all(decoded == value) for decoded in round_trips
                )
                self._unrounded = halves if fits_bfloat16 and not fits_8_bits else None

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if self.format.has_blocks:
            return super().sparse_read(indices, name)
        return self._decoded(self.stored.sparse_read(indices))

    def _write_rows(self, rows: tf.Tensor, values: tf.Tensor) -> None:
        if self.format.has_blocks:
            super()._write_rows(rows, values)
        else:
            self.stored.scatter_update(tf.IndexedSlices(self._encoded(values), rows))

    def _settle_in_a_trace(self) -> None:
        """Fixes the format, as the traced graph would keep using the current storage variable."""
        if not tf.executing_eagerly():
            self.settle()

    def _encoded(self, values: tf.Tensor, random: tf.Tensor | None = None) -> tf.Tensor:
        if not self.format.has_blocks:
            return tf.cast(values, tf.bfloat16)
        return formats.to_bytes(values, self.format is Format.SIGNED_BYTES, random)

    def _decoded(self, stored: tf.Tensor) -> tf.Tensor:
        if not self.format.has_blocks:
            return tf.cast(stored, tf.float32)
        return formats.from_bytes(stored, self.format is Format.SIGNED_BYTES, self.shape)


class Remainder(LowPrecision):
    """A float32 master weight, of which only the 16 bits that its bfloat16 weight lacks are stored.

    Writing it leaves the bfloat16 weight alone.
    """

    def __init__(
        self, stored: tf.Variable, weight: tf.Variable, shard_range: tuple[int, int] | None
    ) -> None:
        super().__init__(stored, Format.REMAINDER, stored.shape)
        self._weight, self._shard_range = weight, shard_range

    def read_value(self) -> tf.Tensor:
        with self._converting():
            weight = self._weight.read_value()
            if self._shard_range is not None:
                weight = tf.reshape(weight, [-1])[slice(*self._shard_range)]
            return formats.with_remainder(weight, self.stored.read_value())

    def _write(self, value: tf.Tensor) -> None:
        with self._converting():
            self.stored.assign(formats.remainder_of(value), read_value=False)

    def sparse_read(self, indices: Any, name: str | None = None) -> tf.Tensor:
        if self._shard_range is not None:
            return super().sparse_read(indices, name)
        halves = (half.sparse_read(indices) for half in (self._weight, self.stored))
        return formats.with_remainder(*halves)

    def _write_rows(self, rows: tf.Tensor, values: tf.Tensor) -> None:
        self.stored.scatter_update(tf.IndexedSlices(formats.remainder_of(values), rows))


class MirroredLowPrecision(VirtualVariable):
    """Low-precision state with one copy per local replica. The copies hold the same values."""

    def __init__(self, copies: Sequence[LowPrecision]) -> None:
        super().__init__(copies[0], copies[0].shape, tf.float32)
        self.copies = tuple(copies)

    def read_value(self) -> tf.Tensor:
        return self.copies[0].read_value()

    def _write(self, value: tf.Tensor) -> None:
        for copy in self.copies:
            copy.assign(value, read_value=False)


def stored_of(variable: tf.Variable) -> tf.Variable:
    return variable.stored if isinstance(variable, LowPrecision) else variable


def format_of(variable: tf.Variable | None) -> Format:
    return variable.format if isinstance(variable, LowPrecision) else Format.FLOAT32


def as_stored(variable: tf.Variable) -> Packed:
    """The variable's format and storage, without reading its value."""
    first = variable.copies[0] if isinstance(variable, MirroredLowPrecision) else variable
    return first.as_stored() if isinstance(first, LowPrecision) else Packed(Format.FLOAT32, first)


def unpacked(value: Packed, shape: Sequence[int], weight: Any = None) -> tf.Tensor:
    """Decodes `value`. `Format.REMAINDER` needs `weight`, and `Format.FLOAT32` keeps any dtype."""
    with tf.device("CPU:0"):
        stored = tf.convert_to_tensor(value.stored)
        if value.format is Format.REMAINDER:
            return formats.with_remainder(weight, stored)
        if value.format.has_blocks:
            is_signed = value.format is Format.SIGNED_BYTES
            return formats.from_bytes(stored, is_signed, tf.TensorShape(shape))
        return tf.cast(stored, tf.float32) if value.format is Format.BFLOAT16 else stored
