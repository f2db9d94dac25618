"""Computes each replica's value of a saved tensor, at a load.

The run that saved it may have had another number of replicas, other shards or another storage
format. `target` is the tensor of optimizer state that is being loaded. Its `spec.merge` says how
the saved replicas' values are combined if the number of replicas has changed. A shard range is the
(begin, end) of a ZeRO-1 shard in the flattened variable.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.formats import Format
from tf_fusedopt._backends.low_precision import LowPrecision, Packed, unpacked
from tf_fusedopt._saving.state_dict import SavedTensor
from tf_fusedopt._state.specs import Merge, ShardRange, StateTensor
from tf_fusedopt._state.variables import assign_copies, copies_of


class SavedCopy(NamedTuple):
    """What one replica has saved of a tensor."""

    tensor: SavedTensor
    shard_range: ShardRange | None = None


class Recipient(NamedTuple):
    """The replica that is being loaded."""

    position: int  # Its index among this process's replicas.
    rank: int  # Its index among all replicas that load the state.
    ranks: int  # The number of replicas that load the state.
    sums: bool  # Whether the replicas' gradients are summed, and not averaged.


def covers(saved: Sequence[SavedCopy], wanted: ShardRange) -> bool:
    """Whether the saved shards together hold every element of the `wanted` range."""
    reached, end = wanted
    for first, last in sorted(copy.shard_range for copy in saved if copy.shard_range):
        reached = max(reached, last) if first <= reached else reached
    return reached >= end


def sources(target: StateTensor, saved: Sequence[SavedCopy], to: Recipient) -> list[SavedCopy]:
    """The saved copies that the recipient's value is made of."""
    merge = target.spec.merge
    wanted = target.shard_ranges[to.position] if target.shard_ranges else None
    if wanted or saved[0].shard_range:
        begin, end = wanted or (0, target.variable.shape.num_elements())
        # With several shard groups, each group saved the same shards. Keep one copy of each shard.
        shards = {copy.shard_range or (0, end): copy for copy in saved}
        return [
            copy for (first, last), copy in shards.items() if max(begin, first) < min(end, last)
        ]
    if to.ranks == len(saved):
        return [saved[to.rank]]
    return {Merge.FIRST: list(saved[:1]), Merge.KEEP: []}.get(merge, list(saved))


def restore(
    target: StateTensor,
    saved: Sequence[SavedCopy],
    to: Recipient,
    weight: tf.Variable | None = None,
) -> None:
    """Assigns the recipient's value of `target`.

    A master weight that is stored as its low 16 bits needs `weight`, which must have its saved
    value by now.
    """
    spec = target.spec
    variable = target.copies[to.position] if spec.per_replica else target.variable
    wanted = target.shard_ranges[to.position] if target.shard_ranges else None

    def decode(copy: SavedCopy) -> np.ndarray:
        if copy.tensor.format is Format.FLOAT32:
            return copy.tensor.read()
        high_bits = weight
        if copy.shard_range and copy.tensor.format is Format.REMAINDER:
            high_bits = tf.reshape(weight, [-1])[slice(*copy.shard_range)]
        full_shape = variable.shape if wanted is None else weight.shape  # type: ignore[union-attr]
        shape = [copy.shard_range[1] - copy.shard_range[0]] if copy.shard_range else full_shape
        return unpacked(Packed(copy.tensor.format, copy.tensor.read()), shape, high_bits).numpy()

    if not (chosen := sources(target, saved, to)):
        return
    first = chosen[0]
    if first.shard_range != wanted or (wanted and len(chosen) > 1):
        flat = _assemble(
            wanted or (0, variable.shape.num_elements()), chosen, decode, variable.dtype
        )
        assign_copies(variable, flat.reshape(variable.shape))
    elif spec.merge is Merge.MAX and len(chosen) > 1:
        assign_copies(variable, np.max(list(map(decode, chosen)), axis=0))
    elif spec.merge in (Merge.TOTAL, Merge.MEAN) and to.ranks != len(saved):
        total = sum(decode(copy).astype(np.float64) for copy in chosen)
        divisor = to.ranks if spec.merge is Merge.TOTAL and to.sums else len(saved)
        assign_copies(variable, np.asarray(total / divisor))
    elif spec.load:
        spec.load(first.tensor.read())
    elif all(_is_stored_as(local, first.tensor.format) for local in copies_of(variable)):
        stored = first.tensor.read()
        for copy in copies_of(variable):
            copy.assign_stored(stored)
    else:
        assign_copies(variable, decode(first))


def _is_stored_as(variable: tf.Variable, format: Format) -> bool:
    return isinstance(variable, LowPrecision) and variable.format is format


def _assemble(
    wanted: ShardRange,
    saved: Sequence[SavedCopy],
    decode: Callable[[SavedCopy], np.ndarray],
    dtype: tf.DType,
) -> np.ndarray:
    """Gathers the `wanted` range of the flattened tensor from the saved copies that overlap it."""
    begin, end = wanted
    elements = np.zeros(end - begin, dtype.as_numpy_dtype)
    for copy in saved:
        first, last = copy.shard_range or (0, end)
        low, high = max(begin, first), min(end, last)
        elements[low - begin : high - begin] = decode(copy).ravel()[low - first : high - first]
    return elements
