"""Sends many tensors across replicas in a few collectives."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._backends import interface
from tf_fusedopt._backends.widening import joined
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._graph import overlap
from tf_fusedopt._state.buckets import fill_buckets

# Packing tensors into a bucket copies them. A tensor of a quarter of this size or more gains
# nothing from that, and is sent alone.
_BUCKET_BYTES = 4 << 20
_GPU_BUCKET_BYTES = 32 << 20
# We set Horovod's fusion threshold to this, so that it does not fuse two buckets of one dtype.
UNFUSED_BYTES = _BUCKET_BYTES // 4
# The place values of a length's four base-256 digits.
_BYTE_MULTIPLIERS = [1 << 8 * byte for byte in range(4)]

ByReplica = Sequence[Sequence[tf.Tensor]]


def byte_size(tensor: tf.Tensor) -> int:
    return tensor.shape.num_elements() * tensor.dtype.size


class Sums(NamedTuple):
    tensors: list[tf.Tensor]
    buckets: list[tf.Tensor]  # What the collectives returned.


def packed_sum(
    communicator: Communicator,
    devices: Sequence[str],
    tensors: ByReplica,
    at_once: bool = False,
    natively: bool = False,
) -> list[Sums]:
    """Sums like `Communicator.sum`, in buckets. Shapes must be static and alike on all replicas.

    `at_once` makes one bucket for each dtype. `natively` lets our custom ops pack the buckets.
    """
    capacity = _BUCKET_BYTES if interface.is_host(devices[0]) else _GPU_BUCKET_BYTES
    buckets = _fill_buckets(tensors[0], math.inf if at_once else capacity)
    packed = []
    for device, local in zip(devices, tensors, strict=True):
        with tf.device(device):
            vectors = (joined([local[i] for i in bucket], natively) for bucket in buckets)
            packed.append(list(map(communicator.staged, vectors)))
        overlap.send_early(packed[-1])

    results = [
        Sums(list(inputs), sums)
        for inputs, sums in zip(tensors, communicator.sum(packed), strict=True)
    ]
    for device, (local, sums) in zip(devices, results, strict=True):
        with tf.device(device):
            for bucket, total in zip(buckets, sums, strict=True):
                sizes = [local[i].shape.num_elements() for i in bucket]
                for i, part in zip(bucket, tf.split(total, sizes), strict=True):
                    local[i] = tf.reshape(part, local[i].shape)
    return results


def _fill_buckets(tensors: Sequence[tf.Tensor], capacity: float) -> list[list[int]]:
    """Fills buckets from the last tensor to the first, as the backward pass makes them.

    It uses the order of the variables, as that of the graph may differ between processes.
    """
    sizes = reversed(list(enumerate(map(byte_size, tensors))))
    # A tensor that goes alone does not end the bucket of the small ones around it.
    buckets = fill_buckets(
        (i, (tensors[i].dtype, i if n >= capacity / 4 else None), n, capacity) for i, n in sizes
    )
    return sorted(buckets, key=min, reverse=True)


def gather_each(communicator: Communicator, tensors: ByReplica) -> list[list[tf.Tensor]]:
    """Calls `Communicator.gather` on each position of the lists."""
    by_position = [communicator.gather(column) for column in zip(*tensors, strict=True)]
    return [[gathered[replica] for gathered in by_position] for replica in range(len(tensors))]


def own_lengths(tensors: Sequence[tf.Tensor], rank: int, ranks: int) -> tf.Tensor:
    """Returns a table of all replicas' tensor lengths, with only this replica's row filled in.

    Each length is split into base-256 digits, so that a float32 all-reduce of the tables is exact.
    """
    words = tf.stack([tf.size(tensor, tf.int64) * (tensor.dtype.size // 4) for tensor in tensors])
    digits = words[:, None] // tf.constant(_BYTE_MULTIPLIERS, tf.int64) % 256
    return tf.pad(tf.cast(digits, tf.float32)[None], [[rank, ranks - rank - 1], [0, 0], [0, 0]])


def all_lengths(total: tf.Tensor) -> tf.Tensor:
    """Decodes the table of lengths from the sum of the replicas' `own_lengths`."""
    return tf.reshape(tf.reduce_sum(tf.cast(total, tf.int64) * _BYTE_MULTIPLIERS, axis=2), [-1])


def gather_at_once(
    communicator: Communicator, devices: Sequence[str], tensors: ByReplica, lengths: ByReplica
) -> list[list[tf.Tensor]]:
    """Gathers like `gather_each`, but in one collective.

    The tensors are bitcast to float32 words, as TensorFlow would keep int32 ones on the host.
    """
    messages, results, count = [], [], len(tensors[0])
    for device, replica_tensors in zip(devices, tensors, strict=True):
        with tf.device(device):
            words = [tf.reshape(tf.bitcast(tensor, tf.float32), [-1]) for tensor in replica_tensors]
            messages.append(tf.concat(words, axis=0))
    for device, sizes, received in zip(
        devices, lengths, communicator.gather(messages), strict=True
    ):
        with tf.device(device):
            parts = tf.split(received, sizes, num=communicator.size * count)
            results.append([_joined(parts[i::count], like) for i, like in enumerate(tensors[0])])
    return results


def _joined(parts: Sequence[tf.Tensor], like: tf.Tensor) -> tf.Tensor:
    """Concatenates the replicas' words, and restores the dtype and the row shape of `like`."""
    words = tf.concat(parts, axis=0)
    wide = like.dtype.size > tf.float32.size
    values = tf.bitcast(tf.reshape(words, [-1, 2]) if wide else words, like.dtype)
    return tf.reshape(values, [-1, *like.shape[1:]])
