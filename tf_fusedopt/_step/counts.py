"""Weighs each micro-batch of a window by its count: what its loss was averaged over.

A weight is the count over the unit: the size of the window's first count that is not 0. So with
equal counts an accumulator holds the plain sum, as stock Keras's does. The state is the unit, and
the excess of the weights' sum over their number. Both are 0 between windows, and for micro-steps
with no count.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, TypeAlias

import numpy as np
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._ops.interface import Step


class Counted(NamedTuple):
    """One replica's count. A sum of sample weights may be negative."""

    count: tf.Tensor
    is_weighed: bool = False  # Whether its gradients have their share of the batch already.


Given: TypeAlias = Counted | None
# Takes the count that `apply` was given, if any.
CountSource = Callable[[tf.Tensor | None], Given]

# By optimizer and replica. Not by thread: Keras's loss scaling calls `apply` on new ones.
_sources: dict[tuple[int, int], CountSource] = {}


class Count(NamedTuple):
    own: tf.Tensor  # Times the number of replicas that share the batch, as each loss is over it.
    whole: tf.Tensor  # Of that batch.


class Weights(NamedTuple):
    divisor: tf.Tensor  # Of this micro-step's gradient.
    mean: tf.Tensor  # Of the window's weights, once it closes.


@contextlib.contextmanager
def offered(optimizers: Sequence[Any], source: CountSource) -> Iterator[None]:
    """Brings the calling replica's count to `apply`, past wrappers that do not pass one on."""
    keys = [_key(each) for each in optimizers]
    before = {key: _sources.get(key) for key in keys}
    _sources.update(dict.fromkeys(keys, source))
    try:
        yield
    finally:
        for key, outer in before.items():
            del _sources[key]
            if outer is not None:
                _sources[key] = outer


def offered_to(optimizer: Any, given: Any) -> Given:
    if isinstance(given, Counted):  # A deferred call brings it back.
        return given
    source = _sources.get(_key(optimizer)) if _sources else None
    count = None if given is None else checked(given)
    if source:
        return source(count)
    return None if count is None else Counted(count)


def _key(optimizer: Any) -> tuple[int, int]:
    context = tf.distribute.get_replica_context()
    with tf.init_scope():
        return id(optimizer), int(context.replica_id_in_sync_group) if context else 0


@_compat.unchecked_numerics()
def checked(given: Any) -> tf.Tensor:
    """As float64. A traced one that turns out negative gives NaN, as XLA drops assertions."""
    is_number = tf.is_tensor(given) or np.asarray(given).dtype.kind in "iuf"
    count = tf.convert_to_tensor(given) if is_number else None
    if count is None or count.shape.rank not in (0, None) or not count.dtype.is_numeric:
        raise ValueError(f"`count` must be one number. Received: count={given!r}")
    if (value := tf.get_static_value(count)) is not None and not 0 <= value < math.inf:
        raise ValueError(f"`count` must be finite, and not negative. Received: count={value}")
    count = tf.cast(tf.reshape(count, []), tf.float64)
    return tf.where(count >= 0, count, math.nan)


def advance(state: tf.Variable, step: Step, count: Count | None) -> Weights:
    window, closes = step.settings.window, step.closes_window()
    zero = tf.zeros([], tf.float64)
    unit, excess = tf.unstack(tf.where(tf.equal(step.micro_step % window, 0), zero, state))
    divisor = tf.ones([], tf.float64)
    if count is not None:
        unit = tf.where(unit > 0, unit, tf.abs(count.whole))
        excess += tf.math.divide_no_nan(count.whole, unit) - 1
        # A window that is all masked still has its regularizers, which the last micro-step brings.
        is_empty = closes & tf.equal(unit, 0) & tf.equal(excess, -window)
        excess += tf.cast(is_empty, tf.float64)
        divisor = tf.where(is_empty, divisor, tf.where(unit > 0, unit / count.own, math.inf))
    state.assign(tf.where(closes, zero, tf.stack([unit, excess])), read_value=False)
    mean = 1 + excess / window
    # Sample weights may cancel, and Keras's loss is then 0.
    return Weights(
        divisor, tf.where(closes & tf.equal(mean, 0), tf.constant(math.inf, tf.float64), mean)
    )
