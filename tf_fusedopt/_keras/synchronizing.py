"""Synchronizes the replicas' weights before `fit` validates, ends an epoch, or raises.

With `LocalUpdates`, each replica trains by itself for a few steps, called a round, and their
weights differ until it ends. An `Engine` is the object inside a fused optimizer that holds its
state.
"""

from __future__ import annotations

from typing import Any

import keras

from tf_fusedopt._core import stepping
from tf_fusedopt._core.any_optimizer import with_replica_weights
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.adapter import Plugin
from tf_fusedopt._keras.fit import Fit


class Synchronizing(Plugin):
    def on_fit_begin(self, fit: Fit) -> None:
        """Always adds the callback, as the first step may yet create a local-updates optimizer."""
        fit.add_first(_Synchronize())
        fit.on_exit.callback(end_rounds_of_this_process, self.model)


def end_rounds_of_this_process(model: keras.Model) -> None:
    """Ends the rounds whose replicas are all in this process.

    A round across processes stays open, as the other processes might not join the collective.
    """
    for engine in _engines_of(model):
        if engine.communicator.local_replicas > 1 and engine.communicator.processes == 1:
            stepping.synchronize(engine)


def _engines_of(model: keras.Model) -> list[Engine]:
    return with_replica_weights(*model_optimizers.optimizers_of(model).values())


class _Synchronize(keras.callbacks.Callback):
    """Runs before the other callbacks, so that they see the synchronized weights."""

    def on_test_begin(self, logs: Any = None) -> None:
        for engine in _engines_of(self.model):
            stepping.synchronize(engine)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()
