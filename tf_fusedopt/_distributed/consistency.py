"""Notices at each update whether replicas in different processes have diverged.

Values that must be equal everywhere, such as the learning rate, are split into bits, which are
all-reduced with the gradients. Each bit's sum must be this replica's bit times the number of
replicas, so all replicas pass or all fail. If the values themselves were summed, a replica whose
value is the others' mean would pass.

The first bit is always 1, so its sum counts the replicas that still train. That can be less than
the world size, as a rank that has called Horovod's `join` sends only zeros.
"""

from __future__ import annotations

import enum
import zlib
from collections.abc import Hashable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.interface import Parameter
from tf_fusedopt._compat import (
    tf_internals,
)

# Larger weights are not sampled, as reading an embedding table after sparse ops copies it.
_LARGEST_SAMPLED = 1 << 20
_BYTES_PER_VALUE = 4  # Values are compared as float32.
_BIT_MASKS = np.uint8(1) << np.arange(8, dtype=np.uint8)
_PRIME = 2**24 - 3  # The largest prime below 2**24, up to which float32 holds every integer.

_GRADIENTS_DIFFER = (
    "The {}s disagree on which variables have a gradient, or on which gradients are sparse. Pass "
    "the same kinds of gradient everywhere, with zeros in place of None."
)


class Grace(enum.Enum):
    """For how long the replicas may differ in their state, as a broadcast may still follow."""

    NONE = enum.auto()
    FIRST_UPDATE = enum.auto()
    UNTIL_ALIKE = enum.auto()  # For a gradient tape, which cannot tell where an update ends.


class Check(NamedTuple):
    """Conditions that must be true, and the error message for each."""

    holds: tf.Tensor  # A bool vector, with one element for each message.
    messages: Sequence[str]


class Fingerprint(NamedTuple):
    """The bits that a replica sends, and the names of the values that they encode."""

    digits: tf.Tensor
    subjects: Sequence[str]


class ConsistencyCheck:
    """Makes a replica's fingerprint, and compares it with the sum over all replicas."""

    def __init__(self, noun: str, remedy: str, grace: Grace, suspect: tf.Variable | None) -> None:
        """`noun` ("rank" or "worker") and `remedy` go into the error messages.

        Only one element of one weight is compared. `suspect` is the weight to take, if one is known
        to have differed at the start.
        """
        self._noun, self._remedy, self._grace, self._suspect = noun, remedy, grace, suspect
        self.samples_weights = True
        self._grace_is_over: tf.Variable | None = None
        if grace is not Grace.NONE:
            with tf.init_scope():  # A function that traces again refuses a new `tf.Variable`.
                self._grace_is_over = tf_internals.UnmirroredVariable(False, trainable=False)
        # The tensors that the first step all-reduced. Only before that step do the processes check
        # that they will send the same tensors, so only these are known to be safe to send.
        self.agreed: dict[Hashable, tf.TensorSpec] | None = None

    def fingerprint(
        self, pattern: object, parameters: Sequence[Parameter], facts: dict[str, tf.Tensor]
    ) -> Fingerprint:
        """Encodes a checksum of `pattern`, the scalars in `facts`, and one element of a weight.

        `pattern` describes which gradients are sent, and in what form.
        """
        weight = _small_matrix(parameters) if self._suspect is None else self._suspect
        facts = {**facts, "weights": sample_of(weight if self.samples_weights else None)}
        # The leading 1 is the bit that counts the replicas.
        checksum = (
            b"\1" + zlib.crc32(repr(pattern).encode()).to_bytes(_BYTES_PER_VALUE, "little")[1:]
        )
        values = tf.stack([tf.cast(fact, tf.float32) for fact in facts.values()])
        fact_bits = tf.bitwise.bitwise_and(
            tf.expand_dims(tf.bitcast(values, tf.uint8), -1), _BIT_MASKS
        )
        checksum_bits = np.frombuffer(checksum, np.uint8)[:, np.newaxis] & _BIT_MASKS
        digits = [
            checksum_bits.astype(np.float32).ravel(),
            tf.cast(tf.reshape(fact_bits, [-1]), tf.float32),
        ]
        return Fingerprint(tf.concat(digits, 0), list(facts))

    def end_grace(self) -> None:
        """Ends the grace period after an update that may have run no comparison."""
        if self._grace_is_over is not None:
            self._grace_is_over.assign(True, read_value=False)

    def compare(self, fingerprint: Fingerprint, total: tf.Tensor) -> Check:
        """`total` is the sum of all replicas' `fingerprint.digits`."""
        is_alike = total == fingerprint.digits * total[0]
        agrees = tf.reduce_all(
            tf.reshape(is_alike, [-1, _BYTES_PER_VALUE * len(_BIT_MASKS)]), axis=1
        )
        if self._grace_is_over is not None:
            was_over = self._grace_is_over.read_value()
            is_over = self._grace is Grace.FIRST_UPDATE or was_over | tf.reduce_all(agrees)
            self._grace_is_over.assign(is_over, read_value=False)
            # The grace period excuses every difference but one in the first value, the checksum.
            agrees |= tf.constant([False] + [True] * len(fingerprint.subjects)) & ~was_over
        drift_messages = (
            f"The {self._noun}s differ in their {subject}, so they would drift apart. "
            f"{self._remedy}"
            for subject in fingerprint.subjects
        )
        return Check(agrees, [_GRADIENTS_DIFFER.format(self._noun), *drift_messages])


def digest_of(*tensors: tf.Tensor) -> tf.Tensor:
    """A checksum of the tensors, small enough for float32 to hold exactly."""
    values = tf.concat([tf.reshape(tf.cast(tensor, tf.float64), [-1]) for tensor in tensors], 0)
    positions = tf.cast(tf.range(1, values.shape[0] + 1), tf.int64)
    return tf.reduce_sum(tf.bitcast(values, tf.int64) % _PRIME * positions % _PRIME) % _PRIME


def sample_of(weight: tf.Variable | None) -> tf.Tensor:
    """The weight's first element as float32, or 0 if there is none."""
    is_empty = weight is None or weight.shape.num_elements() == 0
    return tf.zeros([]) if is_empty else tf.cast(tf.reshape(weight, [-1])[0], tf.float32)


def _small_matrix(parameters: Sequence[Parameter]) -> tf.Variable | None:
    """Picks the smallest weight. A matrix is preferred, as biases often start equal anyway."""
    weights = (parameter.weight for parameter in parameters)
    small = [weight for weight in weights if 0 < weight.shape.num_elements() <= _LARGEST_SAMPLED]
    return min(small, key=lambda w: (w.shape.rank < 2, w.shape.num_elements()), default=None)
