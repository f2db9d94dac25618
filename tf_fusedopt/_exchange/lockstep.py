"""Notices at each update whether replicas in different processes have come apart.

A few values that must be alike everywhere ride in the gradients' sum, byte by byte, so that their
sum is exact in float32. It must then be this replica's bytes, times the number of replicas. One
byte is a 1 that counts those, as a rank that has called Horovod's `join` sends only zeros.
"""

from __future__ import annotations

import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._ops.interface import Buffers

# Reading a table that sparse ops have touched copies it.
_LARGEST_SAMPLED = 1 << 20
_BYTES = 4
_PRIME = 2**24 - 3

_PATTERN = (
    "The ranks disagree on which variables have a gradient, or a sparse one. Give all of them the "
    "same, with zeros in place of None."
)
_STATE = (
    "The ranks differ in their {}, so they would drift apart. Use "
    "`hvd.callbacks.BroadcastGlobalVariablesCallback(0)`, or `hvd.broadcast_variables` on the "
    "model's and the optimizer's variables. Whatever changes these must run on every rank, and "
    "after `MetricAverageCallback` if it reads metrics."
)


class Check(NamedTuple):
    holds: tf.Tensor  # bool [messages]
    messages: Sequence[str]


class Fingerprint(NamedTuple):
    digits: tf.Tensor
    subjects: Sequence[str]


class Lockstep:
    def __init__(self, samples_weights: bool = True) -> None:
        self._samples_weights = samples_weights
        with tf.init_scope():
            # Custom loops often broadcast just after their first step.
            self._has_updated = tf.Variable(False, trainable=False)
        # The weight to sample, if one is known to have differed at the start.
        self.suspect: tf.Variable | None = None
        # What the first step summed. The replicas have compared that step, and no later one.
        self.agreed: dict[Hashable, tf.TensorSpec] | None = None

    def fingerprint(
        self, pattern: object, buffers: Sequence[Buffers], facts: dict[str, tf.Tensor]
    ) -> Fingerprint:
        weight = _small_matrix(buffers) if self.suspect is None else self.suspect
        facts = {**facts, "weights": sample_of(weight if self._samples_weights else None)}
        checksum = b"\1" + zlib.crc32(repr(pattern).encode()).to_bytes(_BYTES, "little")[1:]
        values = tf.stack([tf.cast(fact, tf.float32) for fact in facts.values()])
        own = tf.cast(tf.reshape(tf.bitcast(values, tf.uint8), [-1]), tf.float32)
        return Fingerprint(tf.concat([list(map(float, checksum)), own], 0), list(facts))

    def compare(self, own: Fingerprint, total: tf.Tensor) -> Check:
        agrees = tf.reduce_all(tf.reshape(total == own.digits * total[0], [-1, _BYTES]), axis=1)
        agrees |= tf.constant([False] + [True] * len(own.subjects)) & ~self._has_updated
        self._has_updated.assign(True, read_value=False)
        return Check(agrees, [_PATTERN, *map(_STATE.format, own.subjects)])


def digest_of(*tensors: tf.Tensor) -> tf.Tensor:
    """One number for many, small enough for float32 to hold exactly."""
    values = tf.concat([tf.reshape(tf.cast(each, tf.float64), [-1]) for each in tensors], 0)
    places = tf.cast(tf.range(1, values.shape[0] + 1), tf.int64)
    return tf.reduce_sum(tf.bitcast(values, tf.int64) % _PRIME * places % _PRIME) % _PRIME


def sample_of(weight: tf.Variable | None) -> tf.Tensor:
    is_empty = weight is None or weight.shape.num_elements() == 0
    return tf.zeros([]) if is_empty else tf.cast(tf.reshape(weight, [-1])[0], tf.float32)


def _small_matrix(buffers: Sequence[Buffers]) -> tf.Variable | None:
    weights = (own.weight for own in buffers)
    small = [each for each in weights if 0 < each.shape.num_elements() <= _LARGEST_SAMPLED]
    return min(small, key=lambda w: (w.shape.rank < 2, w.shape.num_elements()), default=None)
