"""Describes an update rule, such as Adam's, to the rest of the package.

A rule is a formula and its "slots": the state that it keeps for each variable, such as momentum. An
"exchange" is the way in which replicas share gradients or weights.
"""

from __future__ import annotations

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, NamedTuple, Protocol

import tensorflow as tf

from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._backends.scalar import Scalar

STATE_DTYPES = ("float32", "bfloat16", "int8")

Shape = tuple[int, ...]
Slots = Mapping[str, tf.Tensor]


class Values(Protocol):
    """A step's hyperparameters."""

    def __getitem__(self, name: str, /) -> Any: ...


class SlotForm(NamedTuple):
    """A slot's shape and allowed precision for one variable."""

    shape: Shape | None = None  # None means the variable's own shape.
    may_have_low_precision: bool = True


@dataclass(frozen=True)
class Slot:
    """State that a rule keeps for each variable. By default it has the variable's shape.

    Example:
        slots = {"m": fo.Slot(), "v": fo.Slot(signed=False)}

    Args:
        signed: False promises that it is never negative, which widens its range in 8 bits.
        initial: Where it starts: a number, or the name of the hyperparameter that gives it. In a
            `TensorOptimizer` it may be a function of the weight, which each step traces.
        narrow: Whether `state_dtype` may store it in low precision. Pass False for a slot that
            sums many small steps, as a weight does.
        holds_rate: Whether it is a sum of steps with the learning rate in them, which Horovod's
            `momentum_correction` then scales along with the learning rate.
        holds_weight: Whether it is a version of the weight, such as a slow copy. It then starts
            at the weight, is reset when that is replaced, and moves with it when replicas
            exchange weights. It is never stored in low precision.
        shape: In a `TensorOptimizer`, a function from the weight's shape, a tuple, to the slot's.
            Such a slot is never stored in low precision.
    """

    __module__ = "tf_fusedopt"

    signed: bool = True
    initial: float | str | Callable[[tf.Tensor], tf.Tensor] = 0.0
    narrow: bool = True
    holds_rate: bool = False
    holds_weight: bool = False
    shape: Callable[[Shape], Sequence[int]] | None = None

    def __post_init__(self) -> None:
        is_number = isinstance(self.initial, numbers.Real) and math.isfinite(self.initial)
        if not (is_number or isinstance(self.initial, str) or callable(self.initial)):
            raise ValueError(
                "A `Slot`'s `initial` must be a finite number or the name of a hyperparameter, or "
                f"else a function of the weight. Received: initial={self.initial!r}"
            )
        if not (self.shape is None or callable(self.shape)):
            raise ValueError(
                "A `Slot`'s `shape` must be a function of the weight's shape, such as "
                f"`lambda shape: shape[:1]`. Received: shape={self.shape!r}"
            )
        if self.holds_weight and (self.shape or callable(self.initial)):
            raise ValueError(
                "A `Slot` with `holds_weight=True` has the weight's shape and starts at its value. "
                "Leave out `shape` and `initial`."
            )
        if isinstance(self.initial, float | int) and not self.signed and self.initial < 0:
            raise ValueError(
                "A `Slot` with `signed=False` cannot start at a negative value. Pass "
                f"`signed=True`, or an `initial` of 0 or more. Received: initial={self.initial}"
            )

    def form_for(self, weight_shape: Shape) -> SlotForm:
        if self.shape is None:
            return SlotForm(None, self.narrow and not self.holds_weight)
        shape = tf.TensorShape(self.shape(weight_shape))
        return SlotForm(tuple(shape.as_list()), may_have_low_precision=False)

    def initial_for(self, weight: tf.Tensor, matrix: Matrix | None) -> tf.Tensor:
        """The value of a slot that starts from its weight, in the shape in which it is stored."""
        if not callable(self.initial):
            return weight
        seen = matrix.of(weight) if matrix else weight
        shape = self.form_for(tuple(seen.shape)).shape
        value = tf.cast(self.initial(seen), weight.dtype)
        value = tf.broadcast_to(value, seen.shape if shape is None else shape)
        return matrix.to_variable(value) if matrix and shape is None else value

    @property
    def starts_from_weight(self) -> bool:
        return self.holds_weight or callable(self.initial)


class Transform(NamedTuple):
    """The products of a rule on matrices, which come between two native kernels."""

    # Takes a stack of directions, the hyperparameters and the device. Returns the stack of steps.
    function: Callable[[tf.Tensor, Values, str], tf.Tensor]
    dtype: Callable[[Values], tf.DType]  # That of the steps, whatever the device.


class ScalarState(NamedTuple):
    """A number that a rule keeps for the whole optimizer. Its formula gets it by name."""

    # Takes the hyperparameters and the update's number, and gives the state's next value.
    advance: Callable[[Values, tf.Tensor], tf.Tensor]
    initial: float = 0
    keras_has_it: bool = False  # Whether Keras's built-in optimizer saves it too.
    on_new_weight: float | None = None  # The value it is reset to when a weight is replaced.


# Takes the hyperparameters, the learning rate, the slots, and a weight before and after something
# else has moved it. Returns the slots that must change for the rule to go on from there.
FollowWeight = Callable[[Values, tf.Tensor, Slots, tf.Tensor, tf.Tensor], Slots]
# Takes the hyperparameters, the slots and the variable's constraint. Returns the slots that
# the constraint changes, and the change of the weight that follows from them.
ConstrainSlots = Callable[
    [Values, Slots, Callable[[tf.Tensor], tf.Tensor]], tuple[Slots, tf.Tensor]
]


@dataclass(frozen=True, eq=False)
class Rule:
    """How one variable is updated.

    Attributes:
        name: Saved state names its rule, so this must not change.
        formula: `formula(update, *hyperparameters) -> the new weight`, in plain TensorFlow ops. It
            gets each hyperparameter that it names as a `Scalar`, or as a Python value if that is
            no real number, such as a flag.
        slots: The state of each variable.
        kernel: The functor in custom_ops/rules/ that computes the formula, if there is one. It has
            the same names for its slots and hyperparameters.
        label: What `summary()` calls it, if not by its name.
        decay: The name of the optimizer's argument that holds the decoupled weight decay.
        scalars: The state of the whole optimizer.
        derived: More hyperparameters, each a function of those before it, the update's number and
            the learning rate.
        needs_whole_variables: Whether the formula mixes elements. Sharding then gives each of its
            variables to one replica.
        takes_matrices: Whether the formula sees each variable as its `Parameter.matrix`.
        has_owners: Whether replicas with whole state share the work on such matrices.
        transform: For such a rule with a kernel, which then only gives a direction: what turns
            that into the step.
        has_trust_ratio: Whether the formula calls `Update.trust`.
        ignores_zero_gradients: Whether a gradient of 0 changes neither the weight nor any state.
        state_dtypes: The values of `state_dtype` that are precise enough for the rule.
        cannot_shard: Why its state cannot be sharded, if it cannot.
        follow_weight: Adjusts the slots after an exchange has moved the weight, so that they do not
            pull it back. By default, slots with `holds_weight` move by the same amount.
        constrain_slots: Applies the weight's constraint to the slots, for a rule that computes the
            weight from them.
        keras_slot_order: The order in which Keras's built-in optimizer creates the slots. Each
            item names those that one loop over the variables creates. The default is one loop.
        keras_pads_slots: Whether Keras saves an unused scalar for each slot that a variable lacks.
        keras_names: What Keras calls a slot or a scalar, where that differs.
        accepts: Whether the rule can take a weight of that shape.
        sample: Hyperparameter values for self_check.py, for those that need a particular value.
    """

    name: str
    formula: Callable[..., tf.Tensor]
    slots: Mapping[str, Slot]
    _: KW_ONLY
    kernel: str | None
    label: str | None = None
    decay: str = "weight_decay"
    scalars: Mapping[str, ScalarState] = field(default_factory=dict)
    derived: Mapping[str, Callable[..., tf.Tensor]] = field(default_factory=dict)
    needs_whole_variables: bool = False
    takes_matrices: bool = False
    has_owners: bool = False
    transform: Transform | None = None
    has_trust_ratio: bool = False
    ignores_zero_gradients: bool = False
    state_dtypes: Sequence[str] = STATE_DTYPES
    cannot_shard: str | None = None
    follow_weight: FollowWeight | None = None
    constrain_slots: ConstrainSlots | None = None
    keras_slot_order: Sequence[Sequence[str]] | None = None
    keras_pads_slots: bool = False
    keras_names: Mapping[str, str] = field(default_factory=dict)
    accepts: Callable[[Shape], bool] = lambda shape: True
    sample: Mapping[str, Any] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if self.kernel is not None:
            RULES_WITH_KERNELS.setdefault(self.name, self)

    @functools.cached_property
    def hyperparameters(self) -> tuple[str, ...]:
        return tuple(inspect.signature(self.formula).parameters)[1:]

    @property
    def arguments(self) -> list[str]:
        """The names of the optimizer's arguments that the rule reads."""
        computed = {*self.scalars, *self.derived}
        return [*(name for name in self.hyperparameters if name not in computed), self.decay]

    @functools.cached_property
    def weight_slots(self) -> tuple[str, ...]:
        return tuple(name for name, slot in self.slots.items() if slot.holds_weight)

    def run(self, update: Update, values: Values) -> tf.Tensor:
        """Gives the new weight, and replaces items of `update.slots`."""
        arguments = {name: values[name] for name in self.hyperparameters}
        for name, value in arguments.items():
            if tf.is_tensor(value):
                arguments[name] = Scalar(value, update.rate.dtype)
        update.weight  # noqa: B018 (It is cached at its first use, which must not be in a branch.)
        return self.formula(update, **arguments)

    def slot_shapes(self, weight_shape: Iterable[int]) -> dict[str, Shape]:
        shape = tuple(weight_shape)
        forms = {name: slot.form_for(shape) for name, slot in self.slots.items()}
        return {name: shape if form.shape is None else form.shape for name, form in forms.items()}


RULES_WITH_KERNELS: dict[str, Rule] = {}  # By name, for the self-check.


def square_sum_of(values: tf.Tensor) -> tf.Tensor:
    real = tf.abs(values) if values.dtype.is_complex else values
    return tf.reduce_sum(tf.square(tf.cast(real, tf.float64)))


def square_sums_of(weight: tf.Tensor, direction: tf.Tensor) -> tf.Tensor:
    return tf.stack([square_sum_of(weight), square_sum_of(direction)])


@dataclass(eq=False)
class Update:
    """The inputs of a rule's formula for one variable, in the dtype of the arithmetic."""

    undecayed: tf.Tensor  # The weight before weight decay.
    gradient: tf.Tensor
    slots: dict[str, tf.Tensor]
    rate: tf.Tensor  # The learning rate.
    decay: tf.Tensor | None
    adapts: tf.Tensor  # Whether the trust ratio applies to this variable.
    number: Scalar  # The update's number, from 1.
    # Gives the squared norms of weight and direction: for a shard, those of the whole variable.
    square_sums: Callable[..., tf.Tensor] = square_sums_of

    @functools.cached_property
    def weight(self) -> tf.Tensor:
        """The weight after decoupled weight decay."""
        w = self.undecayed
        return w if self.decay is None else w - w * self.decay * self.rate

    def plus_decay(self, direction: tf.Tensor) -> tf.Tensor:
        return direction if self.decay is None else direction + self.undecayed * self.decay

    def trust(
        self,
        weight: tf.Tensor,
        direction: tf.Tensor,
        ratio: Callable[[tf.Tensor, tf.Tensor], tf.Tensor] = tf.divide,
    ) -> tf.Tensor:
        """Returns the trust ratio, as in LAMB: `ratio` of the two norms, or 1 if it is unused."""
        norms = tf.unstack(tf.sqrt(self.square_sums(weight, direction)))
        adapted = self.adapts & (norms[0] > 0) & (norms[1] > 0)
        return tf.cast(tf.where(adapted, ratio(*norms), 1), self.rate.dtype)
