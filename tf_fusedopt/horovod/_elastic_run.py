"""The loop of elastic training, and the callbacks that keep its state in `fit`.

In elastic training, ranks may fail or join. A "commit" is an in-memory snapshot of the state, to
which all ranks go back after a failure.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf
from horovod.common.elastic import State, notification_manager
from horovod.common.exceptions import HorovodInternalError, HostsUpdatedInterrupt

from tf_fusedopt import _arguments
from tf_fusedopt._compat import (
    keras_internals,
)
from tf_fusedopt._keras.fit import Fit
from tf_fusedopt.horovod import _collectives
from tf_fusedopt.horovod._callbacks import HorovodCallback
from tf_fusedopt.horovod._communicator import has_stepped, reset_after_restart


def run(func: Callable[..., Any]) -> Callable[..., Any]:
    """Decorates `func(state, ...)`, which is called again whenever ranks have come or gone.

    After a failure the state goes back to its last commit. Then all ranks get rank 0's state, and
    every `tf.function` traces again, for the new number of ranks.

    Example:
        @hvd.elastic.run
        def train(state):
            model.fit(x, y, epochs=10, callbacks=[hvd.elastic.CommitStateCallback(state)])

        train(hvd.elastic.KerasState(model))
    """

    # Horovod's own loop is not used, as it swallows an `UnknownError` that is not Horovod's, and
    # does not recover from a failure during `sync`.
    @functools.wraps(func)
    def elastic(state: State, *arguments: Any, **options: Any) -> Any:
        _refuse_earlier_steps()
        with _listening(state):
            while True:
                try:
                    state.sync()
                    return func(state, *arguments, **options)
                except HostsUpdatedInterrupt:
                    pass
                except (HorovodInternalError, tf.errors.UnknownError) as error:
                    if not (_collectives.is_elastic() and _is_horovods(error)):
                        raise
                    state.restore()
                hvd.shutdown()
                _collectives.init()
                reset_after_restart()
                state.on_reset()

    return elastic


@functools.cache  # Only the first `run` is checked: steps within it may precede a second `run`.
def _refuse_earlier_steps() -> None:
    if _collectives.is_elastic() and has_stepped():
        raise ValueError(
            "A distributed optimizer or tape has taken a step before `hvd.elastic.run`. A rank "
            "that joins later would wait forever in that step. Remove the step: "
            "`hvd.elastic.KerasState` builds the optimizer itself."
        )


@contextlib.contextmanager
def _listening(state: State) -> Iterator[None]:
    """Subscribes `state` to the notices of `horovodrun` that hosts have come or gone."""
    if _collectives.is_elastic():
        notification_manager.init()
    notification_manager.register_listener(state)
    try:
        yield
    finally:
        notification_manager.remove_listener(state)


def _is_horovods(error: Exception) -> bool:
    """Whether a collective has failed. TensorFlow's `UnknownError` shows that only in its text."""
    marks = "Horovod has been shut down", "/gloo/", "nccl", "NCCL", "[Op:Horovod", "_Horovod"
    return isinstance(error, HorovodInternalError) or any(mark in str(error) for mark in marks)


class _StateCallback(HorovodCallback):
    def __init__(self, state: State, attribute: str | None = None) -> None:
        super().__init__()
        if attribute and not hasattr(state, attribute):
            raise ValueError(
                f"{type(self).__name__} needs a state made with `{attribute}=0`, as in "
                f"`hvd.elastic.KerasState(model, {attribute}=0)`."
            )
        self.state = state


class CommitStateCallback(_StateCallback):
    """Commits every `batches_per_commit` batches, and after each epoch.

    It runs after the other callbacks, wherever it is in the list, and so saves what they changed.

    Example:
        state = hvd.elastic.KerasState(model)
        model.fit(x, y, callbacks=[hvd.elastic.CommitStateCallback(state, batches_per_commit=10)])
    """

    def __init__(self, state: State, batches_per_commit: int = 1) -> None:
        super().__init__(state)
        self.batches_per_commit = _arguments.whole_number(
            "batches_per_commit", batches_per_commit, 1
        )

    def prepare(self, fit: Fit) -> None:
        # Moves this callback to the end.
        fit.callbacks.callbacks.sort(key=lambda callback: callback is self)

    def on_train_begin(self, logs: Any = None) -> None:
        self._uncommitted = 0

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self._uncommitted += self.model.steps_per_execution
        if self._uncommitted >= self.batches_per_commit:
            self.commit()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.commit()

    def commit(self) -> None:
        self._uncommitted = 0
        self.state.commit()


class UpdateBatchStateCallback(_StateCallback):
    """Counts the epoch's batches in `state.batch`. A resumed epoch skips that many.

    Example:
        state = hvd.elastic.KerasState(model, batch=0)
        model.fit(x, y, callbacks=[hvd.elastic.UpdateBatchStateCallback(state)])
    """

    def __init__(self, state: State) -> None:
        super().__init__(state, "batch")

    def prepare(self, fit: Fit) -> None:
        fit.epochs.filter(self._remaining)

    def _remaining(
        self, executions: Iterator[keras_internals.Execution]
    ) -> Iterator[keras_internals.Execution]:
        """Reads and drops the batches that this epoch has trained on already.

        An "execution" is one call of the training function, on the batches `first` to `last`.
        """
        done = self.state.batch
        for first, last, data in executions:
            if first >= done:
                yield first, last, data
            elif not list(itertools.islice(data, last - first + 1)):
                return

    def on_train_batch_end(self, batch: int, logs: Any = None) -> None:
        self.state.batch = batch + 1

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.batch = 0


class UpdateEpochStateCallback(_StateCallback):
    """Counts the finished epochs in `state.epoch`, over all calls of `fit`.

    Example:
        state = hvd.elastic.KerasState(model, epoch=0)
        callbacks = [hvd.elastic.UpdateEpochStateCallback(state)]
        model.fit(x, y, initial_epoch=state.epoch, epochs=10, callbacks=callbacks)
    """

    def __init__(self, state: State) -> None:
        super().__init__(state, "epoch")

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.state.epoch += 1
