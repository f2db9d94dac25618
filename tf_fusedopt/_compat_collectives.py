"""The private names of TensorFlow's collectives."""

from __future__ import annotations

import itertools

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
