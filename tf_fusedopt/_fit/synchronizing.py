"""Ends a round of local updates before `fit` validates, ends an epoch, or is left by an error."""

from __future__ import annotations

from typing import Any

import keras

from tf_fusedopt._distribution import held
from tf_fusedopt._distribution.optimizers import communicator_of, with_own_weights
from tf_fusedopt._fit.adapter import Fit


def begin(fit: Fit) -> None:
    """Whatever the optimizers, as the first step may yet bring one."""
    fit.add_first(_Synchronize())
    fit.on_exit.callback(end_rounds_of_this_process, fit.model)


def end_rounds_of_this_process(model: keras.Model) -> None:
    """Not those of several processes, as the others may not be here."""
    for optimizer in _optimizers_of(model):
        communicator = communicator_of(optimizer)
        if communicator and communicator.local_replicas > 1 and communicator.processes == 1:
            optimizer.synchronize()


def _optimizers_of(model: keras.Model) -> list[Any]:
    return with_own_weights(*held.optimizers_of(model).values())


class _Synchronize(keras.callbacks.Callback):
    """Comes first, so that the other callbacks see the common weights."""

    def on_test_begin(self, logs: Any = None) -> None:
        for each in _optimizers_of(self.model):
            each.synchronize()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.on_test_begin()
