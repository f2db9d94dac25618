"""Creates the variables that hold an optimizer's state, from their descriptions (`StateSpec`).

Each is a variable of its own, or a slice of a flat buffer that many small ones share.

A spec's `role` is the kind of state, such as `momentum`, and its `weight` is the model's variable
that the state belongs to. A "copy" is one replica's variable.
"""

from __future__ import annotations

import math
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends import flat_buffer
from tf_fusedopt._backends.formats import Format
from tf_fusedopt._backends.low_precision import (
    LowPrecision,
    LowPrecisionSlot,
    MirroredLowPrecision,
    Remainder,
)
from tf_fusedopt._backends.views import compute_dtype
from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._state.keras_variables import ListedVariable
from tf_fusedopt._state.specs import Placement, Saved, ShardRange, StateSpec, StateTensor
from tf_fusedopt._state.variables import backing, copies_of, path_of


def allocate(
    specs: Sequence[StateSpec],
    optimizer_name: str = "",
    variables: Sequence[Any] = (),
    native: Collection[int] = (),
    shard_ranges: Sequence[Sequence[ShardRange]] = (),
) -> list[StateTensor]:
    """Creates the state for `specs`. Call it in `tf.init_scope()` and the strategy's scope.

    `native` has the indices of the variables that the native kernels update. Only their state may
    share a flat buffer, as plain ops on one buffer would run one after another.
    `shard_ranges` has each variable's shard on each local replica, if the state is sharded.
    """
    weights = {
        spec: None if spec.index is None else backing(variables[spec.index]) for spec in specs
    }
    slices = _slices_for(
        {
            spec: weight
            for spec, weight in weights.items()
            if spec.index in native and _fits_flat_buffer(spec, weight)
        }
    )
    tensors = []
    for spec, weight in weights.items():
        ranges, not_owned = None, []
        if spec.index is not None and spec.placement is Placement.SHARDED:
            ranges = shard_ranges[spec.index]
            weight_shards = zip(copies_of(weight), ranges, strict=True)
            copies = [
                _create_copy(spec, copy, [end - begin]) for copy, (begin, end) in weight_shards
            ]
        elif spec.index is not None and spec.placement is Placement.OWNED:
            own_ranges = enumerate(shard_ranges[spec.index])
            not_owned = [position for position, (begin, end) in own_ranges if begin == end]
            copies = [
                _create_copy(spec, copy, [0] if position in not_owned else spec.shape)
                for position, copy in enumerate(copies_of(weight))
            ]
        elif spec not in slices and spec.format is not Format.FLOAT32:
            copies = [_create_copy(spec, copy, spec.shape) for copy in copies_of(weight)]
        else:
            variable = slices[spec] if spec in slices else _create(spec, weight, spec.shape)
            copies = list(copies_of(variable))
        if spec.format is not Format.FLOAT32:
            copies = _in_low_precision(spec, weight, copies, ranges, not_owned)
            variable = copies[0] if len(copies) == 1 else MirroredLowPrecision(copies)
        # Only the first copy of a mirrored variable is saved, so per-replica state is not mirrored.
        variable = copies[0] if spec.per_replica else variable
        weight_path = "" if spec.index is None else path_of(variables[spec.index])
        tensors.append(
            _with_keras_variables(
                StateTensor(spec, variable, copies, ranges, not_owned), optimizer_name, weight_path
            )
        )
    return tensors


def settle_formats(
    tensors: Sequence[StateTensor],
    variables: Sequence[Any],
    tables: Collection[int],
    seen: Collection[int],
) -> None:
    """With `lazy=True`, chooses between bfloat16 and 8 bits for each slot, before the first step.

    `seen` has the indices of the variables that have a gradient, and `tables` of those whose
    gradient is sparse. Their lazy update writes single rows, which bfloat16 allows and blocks of
    8 bits do not. A variable without a gradient keeps the format of its current values.
    """
    for tensor in tensors:
        spec = tensor.spec
        # A slot "is open" until its format has been chosen.
        slots = [
            copy for copy in tensor.copies if isinstance(copy, LowPrecisionSlot) and copy.is_open
        ]
        if not slots or spec.index is None or spec.dense_format is None:
            continue
        needs_bfloat16 = spec.index in tables if spec.index in seen else slots[0].holds_bfloat16
        format = Format.BFLOAT16 if needs_bfloat16 else spec.dense_format
        if format is not slots[0].format:
            for slot, weight in zip(slots, copies_of(variables[spec.index]), strict=True):
                slot.move_to(_create_copy(replace(spec, format=format), weight, spec.shape), format)
        for slot in slots:
            slot.settle()


def _in_low_precision(
    spec: StateSpec,
    weight: tf.Variable,
    stored: Sequence[tf.Variable],
    shard_ranges: Sequence[ShardRange] | None,
    not_owned: Collection[int],
) -> list[LowPrecision]:
    """Wraps each replica's stored bits in a variable that is read and written as float32."""
    wrapped: list[LowPrecision] = []
    for position, variable in enumerate(stored):
        shard_range = shard_ranges[position] if shard_ranges else None
        if position in not_owned:
            shard_range = 0, 0
        if spec.format is Format.REMAINDER:
            wrapped.append(Remainder(variable, copies_of(weight)[position], shard_range))
            continue
        shape = [shard_range[1] - shard_range[0]] if shard_range else _shape_of(spec, weight)
        wrapped.append(
            LowPrecisionSlot(variable, spec.format, shape, is_open=spec.dense_format is not None)
        )
        if spec.initial != 0:
            with tf.device("CPU:0"):
                wrapped[-1].assign(initial_value(spec, weight, shape), read_value=False)
    return wrapped


def _with_keras_variables(
    tensor: StateTensor, optimizer_name: str, weight_path: str
) -> StateTensor:
    """Wraps the tensor in Keras variables, if `spec.saved` says that Keras lists it."""
    spec = tensor.spec
    if spec.saved not in (Saved.AS_IN_KERAS, Saved.IN_LISTS, Saved.IN_TREES):
        return tensor
    names = list(tensor.by_key())
    if spec.saved is Saved.AS_IN_KERAS:
        names[0] = spec.keras_name or spec.role
    listed = [
        ListedVariable(variable, optimizer_name, f"{weight_path}_{name}" if weight_path else name)
        for name, variable in zip(names, tensor.by_key().values(), strict=True)
    ]
    listed[0].load = spec.load
    return replace(tensor, listed=listed)


def initial_value(spec: StateSpec, weight: tf.Variable, shape: Any) -> tf.Tensor:
    dtype = compute_dtype(weight) if spec.dtype is None else spec.dtype
    return tf.broadcast_to(
        tf.cast(np.asarray(spec.initial), dtype), weight.shape if shape is None else shape
    )


def _stored_value(spec: StateSpec, weight: tf.Variable | None, shape: Any) -> tf.Tensor:
    if spec.format is Format.FLOAT32:
        return initial_value(spec, weight, shape)
    value_shape = _shape_of(spec, weight) if shape is None else shape
    return tf.zeros(spec.format.stored_shape(value_shape), spec.format.dtype)


def _create_copy(spec: StateSpec, weight: tf.Variable, shape: Any) -> tf.Variable:
    """Creates one replica's copy, bypassing the strategy.

    The strategy would broadcast the first worker's value, and can do so only for some dtypes.
    """
    with tf.device(weight.device):
        value = _stored_value(spec, weight, shape)
        return tf_internals.UnmirroredVariable(value, trainable=False, name=spec.role)


def _create(spec: StateSpec, weight: tf.Variable | None, shape: Any) -> tf.Variable:
    def create() -> tf.Variable:
        return tf.Variable(
            lambda: _stored_value(spec, weight, shape), trainable=False, name=spec.role
        )

    if weight is None:
        return create()
    with tf.distribute.get_strategy().extended.colocate_vars_with(weight):
        return create()


def _shape_of(spec: StateSpec, weight: tf.Variable) -> Any:
    return weight.shape if spec.shape is None else spec.shape


def _fits_flat_buffer(spec: StateSpec, weight: tf.Variable) -> bool:
    """Whether the state may lie in a flat buffer."""
    # A strategy's `update` and `reduce` need its own kind of variable.
    is_plain = not isinstance(weight, tf.distribute.DistributedValues)
    is_small = 0 < math.prod(_shape_of(spec, weight)) <= flat_buffer.MAX_SLICE_ELEMENTS
    return spec.in_flat_buffer and is_plain and is_small and not spec.is_sharded


def _slices_for(weights: dict[StateSpec, tf.Variable]) -> dict[StateSpec, flat_buffer.Slice]:
    """Allocates one flat buffer for each role, format and device. Returns each spec's slice."""
    by_buffer: dict[tuple[str, Format, str], list[StateSpec]] = {}
    for spec, weight in weights.items():
        by_buffer.setdefault((spec.role, spec.format, weight.device), []).append(spec)
    slices: dict[StateSpec, flat_buffer.Slice] = {}
    for (role, format, _), specs in by_buffer.items():
        with tf.distribute.get_strategy().extended.colocate_vars_with(weights[specs[0]]):
            shapes = [
                tf.TensorShape(format.stored_shape(_shape_of(spec, weights[spec])))
                for spec in specs
            ]
            slices.update(zip(specs, flat_buffer.allocate(shapes, role, format.dtype), strict=True))
    for spec, buffer_slice in slices.items():
        if spec.initial != 0 and spec.format is Format.FLOAT32:
            buffer_slice.assign(
                initial_value(spec, weights[spec], buffer_slice.shape), read_value=False
            )
    return slices
