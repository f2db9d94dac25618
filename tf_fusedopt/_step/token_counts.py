"""Weighs each accumulated micro-batch by its token count: the denominator of its mean loss.

A micro-batch's weight is its count divided by the "unit", the first nonzero count of this
accumulation. So with equal counts an accumulator holds the plain sum, as Keras's does.

The state is two numbers: the unit, and the "excess", which is the sum of the weights minus their
number. Both are 0 after an update, and while no counts are given.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.interface import Step
from tf_fusedopt._compat import tf_internals


class TokenCount(NamedTuple):
    """One replica's token count. A sum of sample weights may be negative."""

    count: tf.Tensor
    is_weighed: bool = False  # Whether the loss is already weighted by its share of the batch.


class Share(NamedTuple):
    """One replica's part of a batch."""

    # The replica's token count, times the number of replicas, as each loss is divided by that
    # number. With `TokenCount.is_weighed` it equals `whole`.
    own: tf.Tensor
    whole: tf.Tensor  # The whole batch's token count.


class Weights(NamedTuple):
    divisor: tf.Tensor  # Divides this micro-batch's gradient. Infinity leaves the gradient out.
    mean: tf.Tensor  # The micro-batches' mean weight. It is valid at the last of them.


# Takes the count that `apply` was given, if any.
CountSource = Callable[[tf.Tensor | None], TokenCount | None]


class CountSources:
    """Brings each replica's count to an optimizer's `apply`, past wrappers that pass none on."""

    def __init__(self) -> None:
        # Keyed by replica, not by thread: Keras's loss scaling calls `apply` on new threads.
        self._by_replica: dict[int, CountSource] = {}

    @contextlib.contextmanager
    def offering(self, source: CountSource) -> Iterator[None]:
        replica = _current_replica()
        outer = self._by_replica.get(replica)
        self._by_replica[replica] = source
        try:
            yield
        finally:
            del self._by_replica[replica]
            if outer is not None:
                self._by_replica[replica] = outer

    def resolve(self, argument: Any) -> TokenCount | None:
        """Returns this replica's count, given the `count` argument of `apply`."""
        if isinstance(argument, TokenCount):  # Resolved before `apply` was deferred.
            return argument
        source = self._by_replica.get(_current_replica()) if self._by_replica else None
        count = None if argument is None else checked(argument)
        if source:
            return source(count)
        return None if count is None else TokenCount(count)


def _current_replica() -> int:
    context = tf.distribute.get_replica_context()
    with tf.init_scope():
        return int(context.replica_id_in_sync_group) if context else 0


@tf_internals.unchecked_numerics()
def checked(argument: Any) -> tf.Tensor:
    """The count as float64. A negative traced count gives NaN, as XLA drops assertions."""
    is_number = tf.is_tensor(argument) or np.asarray(argument).dtype.kind in "iuf"
    count = tf.convert_to_tensor(argument) if is_number else None
    if count is None or count.shape.rank not in (0, None) or not count.dtype.is_numeric:
        raise ValueError(f"`count` must be one number. Received: count={argument!r}")
    if (value := tf.get_static_value(count)) is not None and not 0 <= value < math.inf:
        raise ValueError(f"`count` must be finite, and not negative. Received: count={value}")
    count = tf.cast(tf.reshape(count, []), tf.float64)
    return tf.where(count >= 0, count, math.nan)


def advance(state: tf.Variable, step: Step, share: Share | None) -> Weights:
    """Adds this micro-batch to `state` (the unit and the excess), and returns its weights."""
    steps, is_last = step.settings.accumulation_steps, step.is_last_micro_step()
    zero = tf.zeros([], tf.float64)
    unit, excess = tf.unstack(tf.where(tf.equal(step.micro_step % steps, 0), zero, state))
    divisor = tf.ones([], tf.float64)
    if share is not None:
        unit = tf.where(unit > 0, unit, tf.abs(share.whole))
        excess += tf.math.divide_no_nan(share.whole, unit) - 1
        # If every micro-batch was fully masked, the last one gets a weight of 1, so that the
        # regularizers' gradients still apply.
        is_empty = is_last & tf.equal(unit, 0) & tf.equal(excess, -steps)
        excess += tf.cast(is_empty, tf.float64)
        divisor = tf.where(is_empty, divisor, tf.where(unit > 0, unit / share.own, math.inf))
    state.assign(tf.where(is_last, zero, tf.stack([unit, excess])), read_value=False)
    mean = 1 + excess / steps
    # Sample weights may sum to 0. Keras's loss is then 0, and dividing by infinity matches that.
    return Weights(
        divisor, tf.where(is_last & tf.equal(mean, 0), tf.constant(math.inf, tf.float64), mean)
    )
