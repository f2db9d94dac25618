"""An optimizer's state as a whole, and each replica's view of it.

A tensor's "role" is the kind of state that it holds, such as `master` for a master weight. "Slots"
are the update rule's own state, such as momentum. An "exchange" is the way in which replicas share
gradients or weights. A `Parameter` is one variable on one replica, with its state. `micro_step`
counts the calls of `apply`, including those that only accumulate gradients.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.interface import Parameter
from tf_fusedopt._backends.low_precision import format_of
from tf_fusedopt._state import shards
from tf_fusedopt._state.allocator import allocate
from tf_fusedopt._state.layout import ACCUMULATOR, SHARD_RANGES, Layout
from tf_fusedopt._state.shards import Bucket
from tf_fusedopt._state.specs import Placement, Saved, ShardRange, StateSpec, StateTensor, name_of
from tf_fusedopt._state.variables import (
    assign_copies,
    backing,
    copies_of,
    is_overwritten,
    path_of,
    value_of,
)

# Maps a role to the field of `Parameter` that holds it. Other roles are slots, or an exchange's.
# With `lazy=True`, "marks" flags the rows that have an accumulated gradient.
_FIELDS = {"master": "master", "average": "average", ACCUMULATOR: "accumulator", "marks": "marks"}


@dataclass(frozen=True, eq=False)
class ReplicaState:
    position: int  # The replica's index among this process's replicas.
    device: str
    by_role: Mapping[str, tf.Variable]  # The tensors that belong to no one variable.
    parameters: Sequence[Parameter]
    # With sharding, this has the replica's shard of each variable, with its slots and its master
    # weight. Most shards are empty, as most variables lie wholly on other replicas.
    shards: Sequence[Parameter]
    buckets: Sequence[Bucket]

    def __getitem__(self, role: str) -> tf.Variable:
        return self.by_role[role]


@dataclass(frozen=True, eq=False)
class State:
    tensors: Mapping[str, StateTensor]  # By name.
    replicas: Sequence[ReplicaState] = ()  # Empty before the build.
    # While the model holds a schedule-free optimizer's averaged weights, this keeps the exact
    # training weights, by variable index.
    training_weights: dict[int, np.ndarray] = field(default_factory=dict)

    @classmethod
    def before_build(cls, specs: Sequence[StateSpec]) -> State:
        return cls({tensor.spec.name: tensor for tensor in allocate(specs)})

    def __getitem__(self, name: str) -> tf.Variable:
        return self.tensors[name].variable

    def by_key(self, *kinds: Saved) -> dict[str, tf.Variable]:
        chosen = (tensor.by_key() for tensor in self.tensors.values() if tensor.spec.saved in kinds)
        return {key: variable for by_key in chosen for key, variable in by_key.items()}

    def reload_in_place(self) -> None:
        """Call it after the state's variables were overwritten one by one, as by a broadcast."""
        self.training_weights.clear()
        for tensor in self.tensors.values():
            if tensor.spec.load and tensor.listed:
                tensor.spec.load(value_of(tensor.variable))

    def with_8_bit_slots(self) -> set[int]:
        """The indices of the variables with 8-bit slots, whose blocks rule out updates by row."""
        return {
            parameter.index
            for parameter in self.replicas[0].parameters
            if any(format_of(slot).has_blocks for slot in parameter.slots.values())
        }

    def of_each_variable(self, role: str) -> list[keras.Variable | None]:
        """Each variable's state for `role`, as Keras's built-in optimizers list their slots."""
        names = (name_of(role, parameter.index) for parameter in self.replicas[0].parameters)
        return [self.tensors[name].listed[0] if name in self.tensors else None for name in names]


def build_state(
    existing: State,
    layout: Layout,
    specs: Sequence[StateSpec],
    variables: Sequence[Any],
    *,
    optimizer_name: str,
    native: Collection[int],
    micro_step: keras.Variable,
) -> State:
    """Returns a new state: the tensors of `existing`, which is unchanged, and those of `specs`.

    `native` has the indices of the variables that the native kernels update. Call this function in
    `tf.init_scope()`, and in the strategy's scope.
    """
    counters, tensors = copies_of(micro_step), list(existing.tensors.values())
    buckets: Sequence[Bucket] = ()
    ranges: list[list[ShardRange]] = []  # By local replica and variable.
    if sharding := layout.sharding:
        weights = {
            index: backing(variable)
            for index, variable in enumerate(variables)
            if not is_overwritten(variable)
        }
        costs = {
            index: matrix.cost if (matrix := layout.matrices[index]) else math.prod(weight.shape)
            for index, weight in weights.items()
            if layout.variable_rules[index].needs_whole_variables
        }
        buckets = shards.lay_out(weights, sharding, costs)
        local_shards = map(sharding.shard_of, range(len(counters)))
        ranges = [shards.ranges_in(buckets, shard, len(variables)) for shard in local_shards]
        tensors += allocate([replace(SHARD_RANGES, shape=(len(variables), 2))])
        for copy, table in zip(tensors[-1].copies, ranges, strict=True):
            assign_copies(copy, tf.reshape(tf.constant(table, tf.int64), copy.shape))
    tensors += allocate(specs, optimizer_name, variables, native, list(zip(*ranges, strict=True)))
    by_name = {tensor.spec.name: tensor for tensor in tensors}
    _hook_assignments(by_name, counters[0])

    replicas = []
    for position, counter in enumerate(counters):
        parameters = _parameters(layout, variables, position)
        sharded = _parameters(layout, variables, position) if ranges else []
        for shard in sharded:
            if not layout.variable_rules[shard.index].needs_whole_variables:
                shard.shard_range = ranges[position][shard.index]
        by_role = {"micro_step": counter}
        for tensor in tensors:
            spec, copy = tensor.spec, tensor.copies[position]
            if spec.index is None:
                by_role[spec.role] = copy
            else:
                _fill_in((sharded if spec.is_sharded else parameters)[spec.index], spec, copy)
        replicas.append(
            ReplicaState(position, counter.device, by_role, parameters, sharded, buckets)
        )
    return State(by_name, replicas)


def _parameters(layout: Layout, variables: Sequence[Any], position: int) -> list[Parameter]:
    parameters = []
    for index, variable in enumerate(variables):
        weight = copies_of(variable)[position]
        # Without a master weight, each update of a 16-bit weight is rounded stochastically.
        rounds = layout.master_weights == "none" and weight.dtype.size == 2
        parameter = Parameter(path_of(variable), weight, index, weight.device)
        parameters.append(parameter.replace(rounds_weight=rounds, matrix=layout.matrices[index]))
    return parameters


def _fill_in(parameter: Parameter, spec: StateSpec, variable: tf.Variable) -> None:
    if spec.slot:
        parameter.slots = {**parameter.slots, spec.slot: variable}
    elif spec.role in _FIELDS:
        setattr(parameter, _FIELDS[spec.role], variable)
    else:
        parameter.exchange_state = {**parameter.exchange_state, spec.role: variable}


def _hook_assignments(tensors: Mapping[str, StateTensor], micro_step: tf.Variable) -> None:
    """Makes an assignment to `optimizer.variables` also update the state that the list omits."""
    for tensor in tensors.values():
        spec = tensor.spec
        if spec.saved is not Saved.AS_IN_KERAS:
            continue
        if spec.placement is Placement.DIVERGING:
            tensor.listed[0].before_assign.append(functools.partial(_spread_to_replicas, tensor))
        for listed in tensor.listed:
            if spec.initial != 0:
                listed.after_assign.append(functools.partial(_restart_zeros, tensor, micro_step))
            if spec.role == ACCUMULATOR:
                marks = tensors.get(name_of("marks", spec.index))
                hook = functools.partial(_note_gradients, tensor, marks, tensors["active"])
                listed.after_assign.append(hook)


def _spread_to_replicas(slot: StateTensor, value: tf.Tensor) -> None:
    """Gives `value`, the first replica's new value, to each replica that still equals the first."""
    for copy in slot.copies[1:]:
        copy.assign(tf.where(tf.reduce_all(copy == slot.variable), value, copy))


def _restart_zeros(slot: StateTensor, micro_step: tf.Variable) -> None:
    """Restores a slot's initial value if it is zeroed at step 0.

    Programs reset an optimizer by zeroing all its variables, but this slot does not start at 0.
    """
    for copy in slot.copies:
        value = copy.read_value()
        is_reset = tf.equal(micro_step, 0) & tf.reduce_all(tf.equal(value, 0))
        copy.assign(tf.where(is_reset, tf.cast(np.asarray(slot.spec.initial), value.dtype), value))


def _note_gradients(
    accumulator: StateTensor, marks: StateTensor | None, active: StateTensor
) -> None:
    """Infers from an assigned accumulator whether its variable, and which rows, had a gradient."""
    touched = [tf.not_equal(copy, 0) for copy in accumulator.copies]
    had_gradient = functools.reduce(tf.logical_or, map(tf.reduce_any, touched))
    for flags in active.copies:
        flags.assign(tf.tensor_scatter_nd_update(flags, [[accumulator.spec.index]], [had_gradient]))
    for elements, rows in zip(touched, marks.copies if marks else (), strict=False):
        rows.assign(rows | tf.reduce_any(elements, list(range(1, elements.shape.rank))))
