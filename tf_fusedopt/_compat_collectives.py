"""The private names of TensorFlow and Keras that a strategy's collectives need."""

from __future__ import annotations

import itertools
from collections.abc import Callable

import tensorflow as tf
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce

_FIRST_GROUP_KEY = 1 << 20  # TensorFlow counts its own from 1.
_group_keys = itertools.count(_FIRST_GROUP_KEY)


def give_own_group_keys(strategy: tf.distribute.Strategy) -> None:
    """For a strategy within one process. A second call changes nothing.

    Every strategy numbers its groups and collectives from the same start, and the process remembers
    the devices, dtype and shape of each number. So a second strategy fails where they differ.
    """
    for ops in vars(strategy.extended).values():
        if not isinstance(ops, CollectiveAllReduce):
            continue
        old = ops._launchers[0]._group_key
        if old >= _FIRST_GROUP_KEY:
            continue
        new, counters = next(_group_keys), ops._collective_keys._instance_key_table
        counters[new] = counters[old]  # Functions that were traced before still draw from it.
        for launcher in ops._launchers:
            launcher._group_key = new


def with_attached(change: Callable[[tf.Tensor], tf.Tensor], tensor: tf.Tensor) -> tf.Tensor:
    """Changes it, and likewise its mask and its logits, which Keras's losses look for."""
    changed = change(tensor)
    if (mask := getattr(tensor, "_keras_mask", None)) is not None:
        # No collective takes bool.
        changed._keras_mask = tf.cast(change(tf.cast(mask, tf.float32)), mask.dtype)
    if (logits := getattr(tensor, "_keras_logits", None)) is not None:
        changed._keras_logits = change(logits)
    return changed
