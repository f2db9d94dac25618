"""Finds the communicator (the process group) for a strategy, or for Horovod's processes."""

from __future__ import annotations

import sys
from collections.abc import Callable

import tensorflow as tf

from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.mirrored import MirroredCommunicator
from tf_fusedopt._distributed.workers import WorkersCommunicator

# A launcher, such as `horovodrun`, starts several processes without a `tf.distribute` strategy.
# Each function here returns the communicator of one launcher's processes, or None if that launcher
# is not running. Importing `tf_fusedopt.horovod` adds Horovod's.
launchers: list[Callable[[], Communicator | None]] = []


def communicator_under(strategy: tf.distribute.Strategy) -> Communicator:
    """Returns a communicator for the strategy's replicas, whatever launcher is running."""
    if strategy.num_replicas_in_sync == 1:
        return Communicator()
    if strategy.num_replicas_in_sync > len(strategy.extended.worker_devices):
        return WorkersCommunicator(strategy)
    tf_internals.give_own_group_keys(strategy)
    return MirroredCommunicator(strategy)


def around(strategy: tf.distribute.Strategy) -> Communicator:
    """Returns the strategy's communicator, or else a launcher's, for work outside an optimizer."""
    communicator = communicator_under(strategy)
    return (
        next(filter(None, (launcher() for launcher in launchers)), communicator)
        if communicator.is_alone
        else communicator
    )


def horovod_ranks() -> int:
    """Horovod's world size, even if the program does not import `tf_fusedopt.horovod`."""
    horovod = sys.modules.get("horovod.tensorflow")
    return horovod.size() if horovod and horovod.is_initialized() else 1
