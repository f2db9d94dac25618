"""The records and protocols between an optimizer step and the code that does its arithmetic.

That code is an "implementation": the native kernels, or plain TensorFlow ops. A "rule" is an
optimizer's formula, and its "slots" are its state for each variable, such as momentum. An
"exchange" is the way in which replicas share gradients or weights. A "micro-step" handles one
micro-batch of a gradient accumulation. `square_sum` is the gradients' squared norm. A "master" is
the float32 copy of a 16-bit weight.

`Clip` and `Source` mirror custom_ops/abi.h.
"""

from __future__ import annotations

import enum
import operator
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_fusedopt._backends import formats
from tf_fusedopt._backends.low_precision import stored_of
from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._backends.rule import Rule


class Clip(enum.IntEnum):
    NONE = 0
    VALUE = 1
    NORM = 2
    GLOBAL_NORM = 3


class Source(enum.IntEnum):
    """Where a variable's gradient comes from."""

    ABSENT = 0  # No update: only the moving average advances.
    ZERO = 1  # The gradient is zero, apart from the regularizers' terms.
    DENSE = 2
    SPARSE = 3
    ACCUMULATED = 4


class Monitoring(enum.IntEnum):
    """Which statistics a step keeps for `GradientMonitor`. Each level includes those before it."""

    OFF = 0
    TOTALS = 1
    PER_VARIABLE = 2


class Penalty(NamedTuple):
    """The factors of a regularizer's gradient, `l1 * sign(w) + l2 * 2w`. None stands for zero."""

    l1: tf.Tensor | None
    l2: tf.Tensor | None


@dataclass(frozen=True, slots=True, eq=False)
class Gradient:
    index: int  # The variable's index in the optimizer.
    source: Source
    values: tf.Tensor | None = None
    rows: tf.Tensor | None = None  # A sparse gradient's int64 indices. The valid ones are sorted.
    penalty: Penalty | None = None


class Choice(NamedTuple):
    """Which implementation updates a variable."""

    implementation: Implementation
    description: str
    is_native: bool = False
    overwrites: bool = False  # Whether the "gradient" is the variable's next value.


class Treatment(NamedTuple):
    """A variable's options for a step, from the optimizer's arguments and its own attributes."""

    choice: Choice | None = None
    # What runs the exchange's arithmetic. It can be native even if the rule has no native kernel.
    exchange_choice: Choice | None = None
    rule: Rule | None = None  # Set if it differs from the step's rule.
    constraint: Callable[[tf.Tensor], tf.Tensor] | None = None
    decayed: bool = False  # Whether `weight_decay` applies, unless `Step.exclusions` forbids it.
    regularized: bool = False  # The same for the optimizer's `regularizer`.
    lazy: bool = False  # Whether only the rows that have a gradient are updated.


@dataclass(slots=True, eq=False)
class Parameter:
    """One variable on one replica: the record that passes through every part of a step.

    `build` fills in the variables. Each step works on a copy that has `treatment` set, and each
    call of an implementation on a copy that also has `gradient`.
    """

    name: str
    weight: tf.Variable
    index: int = 0  # The variable's index in the optimizer.
    device: str = ""
    # Each of these is None, or empty, where the optimizer has no use for it.
    master: tf.Variable = None
    slots: Mapping[str, tf.Variable] = field(default_factory=dict)
    average: tf.Variable = None  # The weight's exponential moving average.
    accumulator: tf.Variable = None
    marks: tf.Variable = None  # For `Treatment.lazy`: True for each row with accumulated gradient.
    exchange_state: Mapping[str, tf.Variable] = field(default_factory=dict)
    # For a shard: the part of the flattened weight that the master and the slots hold.
    shard_range: tuple[int, int] | None = None
    # Whether the 16-bit weight is rounded stochastically, as no replica has a master for it.
    rounds_weight: bool = False
    matrix: Matrix | None = None  # How its rule sees it, if that takes matrices.
    treatment: Treatment = field(default_factory=Treatment)
    gradient: Gradient = Gradient(-1, Source.ABSENT)
    averaged: bool = False  # Whether this call advances its moving average.

    def replace(self, **changes: Any) -> Parameter:
        """As `dataclasses.replace`, which is too slow for each variable of an eager step."""
        copy = Parameter(*_fields_of(self))
        for name, value in changes.items():
            setattr(copy, name, value)
        return copy

    def for_exchange(self, weight: tf.Variable | None = None, **fields: Any) -> Parameter:
        """A copy for an exchange's kernels, without the optimizer's weight decay and rule.

        If `weight` is given, it replaces the variable, and the copy has no optimizer state.
        """
        choice = self.treatment.exchange_choice
        fields = {"treatment": Treatment(choice, choice), **fields}
        if weight is None:
            return self.replace(**fields)
        return Parameter(self.name, weight, self.index, self.device, **fields)

    @property
    def implementation(self) -> Implementation:
        assert self.treatment.choice is not None
        return self.treatment.choice.implementation

    @property
    def is_native(self) -> bool:
        return self.treatment.choice is not None and self.treatment.choice.is_native

    @property
    def is_overwritten(self) -> bool:
        return self.treatment.choice is not None and self.treatment.choice.overwrites

    def require_matrix(self) -> Matrix:
        assert self.matrix is not None
        return self.matrix

    def get(self, role: str) -> tf.Variable:
        """Returns the slot or the field named `role`, such as `momentum` or `master`."""
        return self.slots[role] if role in self.slots else getattr(self, role)

    def clear_accumulator(self) -> None:
        for variable in (stored_of(self.accumulator), self.marks):
            if variable is not None:
                variable.assign(tf.zeros(variable.shape, variable.dtype), read_value=False)


_fields_of = operator.attrgetter(*Parameter.__slots__)


def stacks_of(parameters: Iterable[Parameter]) -> list[list[Parameter]]:
    """Groups the matrices that can be multiplied together."""
    stacks: dict[Hashable, list[Parameter]] = {}
    for parameter in parameters:
        key = parameter.require_matrix().layout, max(parameter.weight.dtype.size, 4)
        stacks.setdefault(key, []).append(parameter)
    return list(stacks.values())


class Hyperparameters:
    """A step's real numbers by name, as one float64 vector on the device.

    Every step has `weight_decay`, `clip_limit`, `l1`, `l2` and `ema_momentum`. The rest are the
    rule's. A formula gets the `flags` as Python values, though the vector has them too.
    """

    def __init__(self, names: Sequence[str], vector: tf.Tensor, flags: Mapping[str, Any]) -> None:
        self.names, self.vector, self._flags = list(names), vector, flags
        self._numbers = dict(zip(names, tf.unstack(vector), strict=True))

    def __getitem__(self, name: str) -> Any:
        return self._flags[name] if name in self._flags else self._numbers[name]

    def in_order(self, names: Iterable[str]) -> tf.Tensor:
        return tf.gather(self.vector, tf.constant(list(map(self.names.index, names)), tf.int64))

    def replace(self, **values: Any) -> Hyperparameters:
        merged = self._numbers | values
        scalars = [tf.cast(value, tf.float64) for value in merged.values()]
        return Hyperparameters(list(merged), tf.stack(scalars), self._flags)


@dataclass(frozen=True)
class Settings:
    """The options that are fixed once a step has been traced."""

    rule: Rule
    clip: Clip = Clip.NONE
    skip_nonfinite: bool = False
    accumulation_steps: int = 1
    ema_overwrite_frequency: int = 0
    # Whether a trust ratio, as in LAMB, takes the norm of the 16-bit weight and not of its master.
    rounded_norm: bool = False
    monitoring: Monitoring = Monitoring.OFF

    @property
    def needs_global_norm(self) -> bool:
        return self.skip_nonfinite or self.clip == Clip.GLOBAL_NORM

    @property
    def needs_a_norm(self) -> bool:
        """Whether the update depends on a norm of the gradients."""
        return self.needs_global_norm or self.clip == Clip.NORM

    @property
    def measures(self) -> bool:
        """Whether the step computes the gradients' norm."""
        return self.needs_a_norm or self.monitoring != Monitoring.OFF

    def after_clipping(self) -> Settings:
        """For the rest of a step whose gradients have been monitored and clipped."""
        return replace(self, clip=Clip.NONE, monitoring=Monitoring.OFF)


@dataclass(frozen=True, eq=False)
class Step:
    """The settings and device tensors of one step. `Gradient.index` indexes a [variables] axis."""

    settings: Settings
    hyperparameters: Hyperparameters
    micro_step: tf.Tensor
    learning_rate: tf.Tensor
    divisor: tf.Tensor  # Divides the gradients, such as loss scale times accumulation steps.
    exclusions: tf.Tensor  # bool [variables, 2]: excluded from decay, and from the trust ratio.
    scales: tf.Tensor  # float64 [variables, 2]: multipliers of learning rate and weight decay.
    active: tf.Tensor | None = None  # bool [variables]: had a gradient since the last update.
    waits: Sequence[tf.Tensor] = ()  # A native op takes these only so that it runs after them.
    is_last: bool = False  # True in a branch that only the last accumulation step takes.

    def with_rule(self, rule: Rule | None) -> Step:
        return replace(self, settings=replace(self.settings, rule=rule or self.settings.rule))

    def is_last_micro_step(self) -> tf.Tensor | None:
        """Whether this micro-step ends an accumulation. Here and below, None means always true."""
        steps = self.settings.accumulation_steps
        if steps == 1 or self.is_last:
            return None
        return tf.equal(self.micro_step % steps, steps - 1)

    def update_number(self) -> tf.Tensor:
        return self.micro_step // self.settings.accumulation_steps + 1

    def seed_of(self, parameter: Parameter) -> Callable[[], tf.Tensor]:
        return self.seed_for(parameter.index)

    def seed_for(self, index: int) -> Callable[[], tf.Tensor]:
        """The seed for stochastic rounding. It is a function, as most steps never need it."""
        return lambda: formats.seed_of(self.update_number(), index)

    def accumulation_seed_of(self, parameter: Parameter) -> Callable[[], tf.Tensor]:
        """Counts down from 2**32 - 1, so that accumulation and updates use different seeds."""
        return lambda: formats.seed_of(0xFFFFFFFF - self.micro_step, parameter.index)

    def applies(self, square_sum: tf.Tensor) -> tf.Tensor | None:
        """Whether the update happens: the accumulation ends, and no inf or NaN skips it."""
        finite = tf.math.is_finite(square_sum) if self.settings.skip_nonfinite else None
        return both(self.is_last_micro_step(), finite)

    def is_active(self, index: int) -> tf.Tensor | None:
        return None if self.active is None else self.active[index]

    def rate_of(self, index: int) -> tf.Tensor:
        return tf.cast(self.learning_rate, tf.float64) * self.scales[index, 0]

    def takes_part(self, parameter: Parameter, square_sum: tf.Tensor) -> tf.Tensor | None:
        """Whether the update happens, and this variable had a gradient for it."""
        return both(self.applies(square_sum), self.is_active(parameter.index))


class Implementation(Protocol):
    """Does the arithmetic of a step.

    Each call takes parameters of one device, no variable twice, and returns float64.

    `measure` and `update` do nothing until the last accumulation step. Then they return the
    gradients' square sum before clipping, or 0 if `update` has no need of it.
    """

    def accumulate(self, step: Step, parameters: Sequence[Parameter]) -> tf.Tensor: ...

    def measure(self, step: Step, parameters: Sequence[Parameter]) -> tf.Tensor: ...

    def measure_each(self, step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
        """Returns the terms of `measure`'s sum, as a vector."""

    def update(
        self, step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Pass the whole step's `square_sum` if its gradients are split over several calls."""


class MatrixUpdater(Protocol):
    """Updates the variables of a rule on matrices, in two stages. Each has a gradient.

    A "proposal" has a variable's shape, and decides its new weight. Whichever replica made it, all
    that commit it get the same weight. Proposals are keyed by the variable's index.
    """

    def proposal_dtype(self, step: Step, parameter: Parameter) -> tf.DType: ...

    def propose(
        self,
        step: Step,
        by_owner: Sequence[Sequence[Parameter]],
        square_sum: tf.Tensor,
        owner: int,
    ) -> dict[int, tf.Tensor]:
        """Advances all slots, after `step.waits`, and returns the proposals of one owner."""

    def commit(
        self,
        step: Step,
        parameters: Sequence[Parameter],
        square_sum: tf.Tensor,
        proposals: dict[int, tf.Tensor],
    ) -> tf.Tensor:
        """Writes the weights, and returns `square_sum` once it has."""


class Compressor(Protocol):
    """Compresses gradients to 32-bit words and back. compression.py calls each method.

    `select` packs each parameter's top-k values, with k from `counts`. `scatter` subtracts such
    values from the weights.
    """

    def select(
        self,
        step: Step,
        parameters: Sequence[Parameter],
        counts: Sequence[int],
        square_sum: tf.Tensor,
    ) -> tf.Tensor: ...

    def scatter(
        self,
        step: Step,
        parameters: Sequence[Parameter],
        counts: Sequence[int],
        square_sum: tf.Tensor,
        words: tf.Tensor,
    ) -> tf.Tensor: ...

    def quantize(
        self, step: Step, parameters: Sequence[Parameter], bits: int, square_sum: tf.Tensor
    ) -> tf.Tensor: ...

    def dequantize(
        self, step: Step, parameters: Sequence[Parameter], bits: int, words: tf.Tensor
    ) -> tf.Tensor: ...


class ShardUpdater(Protocol):
    """Updates shards (parameters with a `shard_range`) in up to three passes.

    Only a rule with a trust ratio, such as LAMB, needs `probe_shards`.

    Sums are squared norms, float64 [parameters, 2]. Between the calls, they are added up over the
    replicas that hold the variables' other shards.
    """

    def measure_shards(self, step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
        """Returns a row (the gradient's squared norm, 0) for each parameter."""

    def probe_shards(
        self, step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor, sums: tf.Tensor
    ) -> tf.Tensor:
        """Takes the measured sums. Returns the squared norms of weight and update direction."""

    def apply_shards(
        self, step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor, sums: tf.Tensor
    ) -> tf.Tensor:
        """Takes the measured and the probed sums, stacked. Updates, and returns `square_sum`."""


def both(first: tf.Tensor | None, second: tf.Tensor | None) -> tf.Tensor | None:
    """Logical and, where None stands for true."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def after(square_sum: tf.Tensor, value: tf.Tensor) -> tf.Tensor:
    """Returns `value`, made to depend on a non-negative sum, as XLA drops control dependencies."""
    return value + tf.cast(square_sum < 0, value.dtype)


# TensorFlow's graph optimizer takes a time that is quadratic in the number of an op's inputs.
MAX_PARAMETERS_IN_A_CALL = 1024


def is_host(device: str) -> bool:
    """Whether a step can read values on `device` freely. For a GPU the host would have to wait."""
    return "GPU" not in device


def host_of(device: str) -> str:
    """Returns the CPU on which to keep a `tf.cond`'s condition.

    If it were on a GPU, each device would copy it for itself.
    """
    if is_host(device):
        return device
    return tf.DeviceSpec.from_string(device).replace(device_type="CPU", device_index=0).to_string()
