"""What a step asks of an implementation. The enums mirror custom_ops/abi.h."""

from __future__ import annotations

import enum
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_fusedopt._ops import formats
from tf_fusedopt._ops.narrow import stored_of
from tf_fusedopt._ops.rule import Rule


class Clip(enum.IntEnum):
    NONE = 0
    VALUE = 1
    NORM = 2
    GLOBAL_NORM = 3


class Source(enum.IntEnum):
    ABSENT = 0  # No update: only the moving average advances.
    ZERO = 1  # All zero, but for the regularizers.
    DENSE = 2
    SPARSE = 3
    ACCUMULATED = 4


class Penalty(NamedTuple):
    """The scalars of a gradient `l1 * sign(w) + l2 * 2w`. None stands for zero."""

    l1: tf.Tensor | None
    l2: tf.Tensor | None


@dataclass(frozen=True, slots=True, eq=False)
class Buffers:
    """One variable and its state, on one replica."""

    name: str
    device: str
    weight: tf.Variable
    # Each of the rest is None, or empty, where the optimizer has no use for it.
    master: tf.Variable = None
    slots: Mapping[str, tf.Variable] = field(default_factory=dict)
    average: tf.Variable = None
    accumulator: tf.Variable = None
    marks: tf.Variable = None  # For `lazy`: the rows present in this window.
    # For a piece: its part of the flattened weight, which the master and the slots hold.
    span: tuple[int, int] | None = None
    rounds_weight: bool = False  # Stochastically, for want of a master on any replica.
    of_exchange: Mapping[str, tf.Variable] = field(default_factory=dict)  # Its own rows, by role.

    def get(self, role: str) -> tf.Variable:
        return self.slots[role] if role in self.slots else getattr(self, role)

    def clear_window(self) -> None:
        for variable in (stored_of(self.accumulator), self.marks):
            if variable is not None:
                variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)


@dataclass(frozen=True, slots=True, eq=False)
class Gradient:
    index: int  # Of its variable, among the optimizer's.
    source: Source
    values: tf.Tensor | None = None
    rows: tf.Tensor | None = None  # int64, perhaps with repeats. Those in range ascend.
    penalty: Penalty | None = None


@dataclass(slots=True, eq=False)
class Operand:
    buffers: Buffers
    gradient: Gradient
    decayed: bool = False  # By `weight_decay`, unless excluded.
    regularized: bool = False  # By the optimizer's `regularizer`, unless excluded.
    lazy: bool = False
    averaged: bool = False


class Hyperparameters:
    """A step's real numbers by name, as one float64 vector on the device.

    Every step has `weight_decay`, `clip_limit`, `l1`, `l2` and `ema_momentum`. The rest are the
    rule's. Flags are in the vector too, but a formula gets them from `flags`.
    """

    def __init__(self, names: Sequence[str], vector: tf.Tensor, flags: Mapping[str, int]) -> None:
        self.names, self.vector, self._flags = list(names), vector, flags
        self._values = dict(zip(names, tf.unstack(vector), strict=True)) | dict(flags)

    def __getitem__(self, name: str) -> Any:
        return self._values[name]

    def in_order(self, names: Iterable[str]) -> tf.Tensor:
        return tf.gather(self.vector, tf.constant(list(map(self.names.index, names)), tf.int64))

    def replace(self, **values: Any) -> Hyperparameters:
        merged = self._values | values
        scalars = [tf.cast(value, tf.float64) for value in merged.values()]
        return Hyperparameters(list(merged), tf.stack(scalars), self._flags)


@dataclass(frozen=True)
class Settings:
    """What is fixed once a step has been traced."""

    rule: Rule
    clip: Clip = Clip.NONE
    skip_nonfinite: bool = False
    window: int = 1
    ema_overwrite_frequency: int = 0
    rounded_norm: bool = False  # Whether a trust ratio sees a 16-bit weight, and not its master.

    @property
    def needs_global_norm(self) -> bool:
        return self.skip_nonfinite or self.clip == Clip.GLOBAL_NORM

    @property
    def measures(self) -> bool:
        return self.needs_global_norm or self.clip == Clip.NORM


@dataclass(frozen=True, eq=False)
class Step:
    """The settings, and what stays on the device. Tables have a row for each `Gradient.index`."""

    settings: Settings
    hyperparameters: Hyperparameters
    micro_step: tf.Tensor
    learning_rate: tf.Tensor
    divisor: tf.Tensor  # Of a gradient, such as the loss scale times the window.
    exclusions: tf.Tensor  # bool [variables, 2]: from decay, from layer adaptation.
    scales: tf.Tensor  # float64 [variables, 2]: of the rate, of the decay.
    active: tf.Tensor | None = None  # bool [variables]: had a gradient in this window.
    waits: Sequence[tf.Tensor] = ()  # A native call runs once these are known.
    is_closing: bool = False  # In a branch that only a window's last micro-step takes.

    def closes_window(self) -> tf.Tensor | None:
        """None, here and below, stands for always."""
        window = self.settings.window
        if window == 1 or self.is_closing:
            return None
        return tf.equal(self.micro_step % window, window - 1)

    def update_number(self) -> tf.Tensor:
        return self.micro_step // self.settings.window + 1

    def seed_of(self, operand: Operand) -> Callable[[], tf.Tensor]:
        return self.seed_for(operand.gradient.index)

    def seed_for(self, index: int) -> Callable[[], tf.Tensor]:
        """Of the random bits for rounding, which most steps never ask for."""
        return lambda: formats.seed_of(self.update_number(), index)

    def accumulation_seed_of(self, operand: Operand) -> Callable[[], tf.Tensor]:
        """Counted down from the top, so that no update has a micro-step's random bits."""
        return lambda: formats.seed_of(0xFFFFFFFF - self.micro_step, operand.gradient.index)

    def applies(self, square_sum: tf.Tensor) -> tf.Tensor | None:
        finite = tf.math.is_finite(square_sum) if self.settings.skip_nonfinite else None
        return both(self.closes_window(), finite)

    def is_active(self, index: int) -> tf.Tensor | None:
        return None if self.active is None else self.active[index]

    def rate_of(self, index: int) -> tf.Tensor:
        return tf.cast(self.learning_rate, tf.float64) * self.scales[index, 0]

    def takes_part(self, operand: Operand, square_sum: tf.Tensor) -> tf.Tensor | None:
        return both(self.applies(square_sum), self.is_active(operand.gradient.index))


class Implementation(Protocol):
    """Each call takes operands of one device, no variable twice, and returns a float64 scalar.

    `measure` and `update` do nothing until a window's last micro-step. Then they return the
    gradients' square sum before clipping, or 0 if `update` has no need of it.
    """

    def accumulate(self, step: Step, operands: Sequence[Operand]) -> tf.Tensor: ...

    def measure(self, step: Step, operands: Sequence[Operand]) -> tf.Tensor: ...

    def update(
        self, step: Step, operands: Sequence[Operand], square_sum: tf.Tensor | None = None
    ) -> tf.Tensor:
        """`square_sum` is the whole step's, if other calls hold a part of it."""


class Compressor(Protocol):
    """To words and back: see packed.py. `keep` is each operand's number of entries."""

    def select(
        self, step: Step, operands: Sequence[Operand], keep: Sequence[int], square_sum: tf.Tensor
    ) -> tf.Tensor:
        """Takes the largest residuals out, as [words]."""

    def scatter(
        self,
        step: Step,
        operands: Sequence[Operand],
        keep: Sequence[int],
        square_sum: tf.Tensor,
        words: tf.Tensor,
    ) -> tf.Tensor:
        """Applies [replicas, words] to the weights, at the rate over the divisor."""

    def quantize(
        self, step: Step, operands: Sequence[Operand], bits: int, square_sum: tf.Tensor
    ) -> tf.Tensor:
        """Each weight is a residual, and its span counts tiles. Those gain the gradient times the
        first of its `scales` over the divisor, and then lose their rounded value, as [words].
        """

    def dequantize(
        self, step: Step, operands: Sequence[Operand], bits: int, words: tf.Tensor
    ) -> tf.Tensor:
        """The sum of [replicas, words], at the gradients' scale again. Each operand takes its
        padded size, with zeros outside its span.
        """


class PieceUpdater(Protocol):
    """A rule's passes, on operands with a `span`. Only a trust ratio takes a probe.

    Sums are squared norms, float64 [operands, 2]. Between the calls, they are added up over the
    replicas that hold the variables' other pieces.
    """

    def measure_pieces(self, step: Step, operands: Sequence[Operand]) -> tf.Tensor:
        """Returns the sums (gradient, 0)."""

    def probe_pieces(
        self, step: Step, operands: Sequence[Operand], square_sum: tf.Tensor, sums: tf.Tensor
    ) -> tf.Tensor:
        """Takes the measured sums, and returns the sums (weight, direction)."""

    def apply_pieces(
        self, step: Step, operands: Sequence[Operand], square_sum: tf.Tensor, sums: tf.Tensor
    ) -> tf.Tensor:
        """Takes the measured and the probed sums, stacked. Updates, and returns `square_sum`."""


def both(first: tf.Tensor | None, second: tf.Tensor | None) -> tf.Tensor | None:
    if first is None or second is None:
        return second if first is None else first
    return first & second


def after(square_sum: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """`value`, once a sum that cannot be negative is known. XLA drops control dependencies."""
    return value + tf.cast(square_sum < 0, value.dtype)


def is_host(device: str) -> bool:
    """Whether a step may look at a value there. On a GPU the host would have to wait for it."""
    return "GPU" not in device


def host_of(device: str) -> str:
    """Where to compute a branch's condition. From a GPU, each device would copy it for itself."""
    if is_host(device):
        return device
    return tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string()
