"""Decides which range of each variable belongs to which replica's shard, for ZeRO-1.

Variables of one dtype are flattened and laid end to end in buckets, so that no buffer of a step is
much larger than a bucket. Each bucket is cut into equal shards, without regard to where its
variables end. A replica therefore holds at most one contiguous range of a variable.

Variables whose rule needs all of them have buckets of their own, in which each lies in one shard.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._backends import interface
from tf_fusedopt._backends.widening import joined
from tf_fusedopt._state import owners
from tf_fusedopt._state.buckets import fill_buckets
from tf_fusedopt._state.specs import ShardRange

# Gloo allocates several buffers for each reduce-scatter, and takes twice as long at 16 MB.
_CPU_BUCKET_ELEMENTS = 1 << 20
_GPU_BUCKET_ELEMENTS = 1 << 23


@dataclass(frozen=True)
class Sharding:
    group_size: int  # The number of replicas that share one full copy of the state.
    first_rank: int  # The rank of this process's first replica.
    alignment: int = 128  # Variables and shards begin at multiples of this many bytes in a bucket.

    def shard_of(self, position: int) -> int:
        """The shard that belongs to the replica with this index in its process."""
        return (self.first_rank + position) % self.group_size


class Placed(NamedTuple):
    """Where a whole variable lies in its bucket."""

    variable: int  # The variable's index.
    offset: int
    size: int


class Part(NamedTuple):
    """The range of a variable that falls in one shard."""

    variable: int  # The variable's index.
    begin: int  # `begin` and `end` are positions in the flattened variable.
    end: int
    offset: int  # Where the range begins in the shard.


@dataclass(frozen=True)
class Bucket:
    dtype: tf.DType
    members: tuple[Placed, ...]
    shard_size: int

    def parts_in(self, shard: int) -> list[Part]:
        start, parts = shard * self.shard_size, []
        for variable, offset, size in self.members:
            begin, end = max(start - offset, 0), min(start + self.shard_size - offset, size)
            if begin < end:
                parts.append(Part(variable, begin, end, offset + begin - start))
        return parts


def lay_out(
    weights: Mapping[int, tf.Variable], sharding: Sharding, costs: Mapping[int, int]
) -> tuple[Bucket, ...]:
    """`costs` has the work of updating each variable that must not be cut."""
    groups = fill_buckets(
        (index, weight.dtype, weight.shape.num_elements(), _capacity_on(weight.device))
        for index, weight in weights.items()
        if index not in costs
    )
    buckets = [_bucket({index: weights[index] for index in group}, sharding) for group in groups]
    by_dtype: dict[tf.DType, list[owners.Work]] = {}
    for index, cost in costs.items():
        if size := weights[index].shape.num_elements():
            by_dtype.setdefault(weights[index].dtype, []).append(owners.Work(index, size, cost))
    for dtype, work in by_dtype.items():
        capacity = _capacity_on(weights[work[0].variable].device)
        for by_owner in owners.deal(work, sharding.group_size, capacity):
            parts = [{index: weights[index] for index in owned} for owned in by_owner]
            buckets.append(_bucket_of_whole_variables(parts, dtype, sharding))
    return tuple(buckets)


def ranges_in(buckets: Sequence[Bucket], shard: int, variables: int) -> list[ShardRange]:
    """Each variable's (begin, end) in this shard, or (0, 0). `variables` is their number."""
    ranges = {p.variable: (p.begin, p.end) for bucket in buckets for p in bucket.parts_in(shard)}
    return [ranges.get(index, (0, 0)) for index in range(variables)]


def _capacity_on(device: str) -> int:
    return _CPU_BUCKET_ELEMENTS if interface.is_host(device) else _GPU_BUCKET_ELEMENTS


def _bucket(weights: Mapping[int, tf.Variable], sharding: Sharding) -> Bucket:
    dtype = next(iter(weights.values())).dtype
    unit = _unit_of(dtype, sharding)
    members, length = _end_to_end(weights, unit)
    shard_size = _round_up(length, unit * sharding.group_size) // sharding.group_size
    return Bucket(dtype, tuple(members), shard_size)


def _bucket_of_whole_variables(
    by_owner: Sequence[Mapping[int, tf.Variable]], dtype: tf.DType, sharding: Sharding
) -> Bucket:
    """Pads each owner's shard to the length of the longest."""
    shards = [_end_to_end(weights, _unit_of(dtype, sharding)) for weights in by_owner]
    shard_size = max(length for _, length in shards)
    members = (
        placed._replace(offset=owner * shard_size + placed.offset)
        for owner, (shard, _) in enumerate(shards)
        for placed in shard
    )
    return Bucket(dtype, tuple(members), shard_size)


def _unit_of(dtype: tf.DType, sharding: Sharding) -> int:
    return max(sharding.alignment // dtype.size, 1)


def _end_to_end(weights: Mapping[int, tf.Variable], unit: int) -> tuple[list[Placed], int]:
    """Places each variable at a multiple of `unit` elements. Also returns the total length."""
    members, length = [], 0
    for index, weight in weights.items():
        members.append(Placed(index, length, weight.shape.num_elements()))
        length = _round_up(length + members[-1].size, unit)
    return members, length


def _round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def join(
    parts: list[tuple[int, tf.Tensor]], length: int, dtype: tf.DType, natively: bool = False
) -> tf.Tensor:
    """A vector with each part at its offset, and zeros between them."""
    vectors, end = [], 0
    for offset, part in [*parts, (length, None)]:
        if offset > end:
            vectors.append(tf.zeros([offset - end], dtype))
        if part is not None:
            vectors.append(tf.cast(part, dtype))
            end = offset + part.shape.num_elements()
    return joined(vectors, natively)


def cut(vector: tf.Tensor, extents: list[tuple[int, int]]) -> list[tf.Tensor]:
    """The part at each (offset, size). Aligned parts share the vector's memory."""
    return [tf.slice(vector, [offset], [size]) for offset, size in extents]
