"""Makes all processes take the same steps of `fit`, whichever of them stops or runs out of data."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import keras
import numpy as np

from tf_fusedopt._compat import (
    keras_internals,
)
from tf_fusedopt._core.any_optimizer import communicator_of, innermost
from tf_fusedopt._distributed import first_step
from tf_fusedopt._distributed.batch_statistics import is_synchronized
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.fit import Fit
from tf_fusedopt._state.variables import value_of

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


class _GlobalStatus(NamedTuple):
    """The result of one all-reduce over the processes."""

    batches: int  # The fewest batches that any process has ready.
    is_uneven: bool  # Whether some process has more batches ready than that.
    stops: bool  # Whether any process stops training.
    may_stop: bool  # Whether a callback on any process may do so after a step.


class _Proposal(NamedTuple):
    """This process's next call of the train function, and the all-reduce that decides on it."""

    # The call's first step, last step and batches. None if this process has no more batches.
    execution: keras_internals.Execution | None
    result: Future[_GlobalStatus]


class UnevenInputs(keras.callbacks.Callback):
    """All-reduces a stop flag and the number of batches, before each execution and after an epoch.

    An execution is one call of the train function. The flag for execution n+1 is all-reduced while
    execution n runs, unless a callback may stop a process after any step. Either all processes
    overlap the two or none does, as a process that fails with an all-reduce open could not exit.

    The result is awaited before `on_train_batch_begin`. Otherwise a callback could change the
    learning rate there in some processes only.
    """

    def __init__(self, fit: Fit, communicator: Communicator, communicating: Sequence[str]) -> None:
        """`communicating` names the callbacks that have collectives."""
        super().__init__()
        self._callbacks, self._epochs, self._communicator = fit.callbacks, fit.epochs, communicator
        self._fit = fit
        facts: dict[str, Any] = {"`fit`'s callbacks that communicate": sorted(communicating)}
        layers = keras_internals.all_layers(fit.model)
        facts["the synchronized layers"] = sum(map(is_synchronized, layers))
        # Under a strategy, losses and validation communicate too.
        if communicator.splits_global_batch:
            facts |= {"`fit`'s validation": fit.validation, "`run_eagerly`": fit.model.run_eagerly}
        first_step.require_alike(communicator, facts)
        self._may_stop = any(map(_may_stop_after_a_step, fit.callbacks.callbacks))
        self._executor = ThreadPoolExecutor(1)
        self._ahead: _Proposal | None = None  # The next execution, if its all-reduce has started.
        # `_others_wait`: whether the other processes expect another all-reduce in this epoch.
        self._others_wait = self._has_warned = False
        fit.epochs.filter(self._agreed)
        fit.epochs.after_each(self._leave_epoch)

    def on_train_begin(self, logs: Any = None) -> None:
        """Checks that all processes have epochs left, or none, now that backups are restored."""
        is_done = self._fit.first_epoch >= (self.params or {}).get("epochs", np.inf)
        first_step.require_alike(self._communicator, {"`fit` having no epoch left": is_done})

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        """Checks that all processes are at the same step.

        The step count decides when accumulated gradients are sent, and a load may change it.
        """
        facts: dict[str, Any] = (
            {"`fit`'s epoch": epoch} if self._communicator.splits_global_batch else {}
        )
        if self._communicator.consistency:  # Set once the processes have compared their first step.
            optimizers = map(innermost, model_optimizers.stepped_by_fit(self.model).values())
            counters = (
                keras_internals.micro_step_of(optimizer)
                for optimizer in optimizers
                if communicator_of(optimizer)
            )
            facts[first_step.STEPS] = [int(value_of(counter)) for counter in counters]
        first_step.require_alike(self._communicator, facts)

    def _agreed(
        self, executions: Iterator[keras_internals.Execution]
    ) -> Iterator[keras_internals.Execution]:
        """Yields the epoch's executions for as long as every process has batches and none stops."""
        self._others_wait = True
        while execution := self._accepted(
            proposal := self._ahead or self._propose_next(executions)
        ):
            if not proposal.result.result().may_stop:
                self._ahead = self._propose_next(executions)
            yield execution

    def _propose_next(self, executions: Iterator[keras_internals.Execution]) -> _Proposal:
        for first, last, data in executions:
            batches = list(itertools.islice(data, last - first + 1))
            return _Proposal(
                (first, last, iter(batches)), self._start_all_reduce(len(batches), False)
            )
        return _Proposal(None, self._start_all_reduce(0, False))

    def _accepted(self, proposal: _Proposal) -> keras_internals.Execution | None:
        """Returns the execution, cut to the batches that all have, or None if the epoch ends."""
        self._ahead, result = None, self._wait_for(proposal.result)
        if proposal.execution and result.batches:
            first, last, batches = proposal.execution
            return first, last, itertools.islice(batches, result.batches)
        self._others_wait = False
        if result.stops:
            self.model.stop_training = True
        elif proposal.execution:
            self._epochs.end_early(unused=proposal.execution[2])
        return None

    def _leave_epoch(self) -> None:
        """Catches up with the others if this process left the epoch early, as after a signal.

        It runs the execution that it has agreed to already, and then sends its stop flag.
        """
        if self._ahead and (execution := self._accepted(self._ahead)):
            first, last, batches = execution
            self._callbacks.on_train_batch_begin(first)
            self._callbacks.on_train_batch_end(last, self.model.train_function(batches))
        if self._others_wait:
            self._others_wait = False
            self.model.stop_training = self._wait_for(
                self._start_all_reduce(0, self.model.stop_training)
            ).stops

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_last = epoch + 1 >= (self.params or {}).get("epochs", np.inf)
        if (
            self._wait_for(self._start_all_reduce(0, self.model.stop_training or is_last)).stops
            and not is_last
        ):
            self.model.stop_training = True

    def _start_all_reduce(self, batches: int, stops: bool) -> Future[_GlobalStatus]:
        """Casts this process's vote: all-reduces its batches and stop flag on another thread."""

        def all_reduce() -> _GlobalStatus:
            # The maximum of the negated counts gives their minimum.
            local = [-batches, batches, int(stops), int(self._may_stop)]
            fewest, most, any_stops, may_stop = self._communicator.maximum(local)
            return _GlobalStatus(
                batches=-fewest,
                is_uneven=-fewest != most,
                stops=bool(any_stops),
                may_stop=bool(may_stop),
            )

        return self._executor.submit(all_reduce)

    def _wait_for(self, pending: Future[_GlobalStatus]) -> _GlobalStatus:
        result = pending.result()
        if result.is_uneven and not result.stops and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"Some {self._communicator.noun}s have fewer batches than others. The epoch ends "
                "for all as soon as one runs out, so the others' last batches are not used.",
                stacklevel=1,
            )
        return result


def _may_stop_after_a_step(callback: keras.callbacks.Callback) -> bool:
    """Assumes so of any batch hook that comes from neither Keras nor this package."""
    modules = (getattr(getattr(callback, hook, None), "__module__", "") for hook in _BATCH_HOOKS)
    is_known = all(
        (module or "").partition(".")[0] in ("keras", "tf_fusedopt") for module in modules
    )
    return not is_known or isinstance(callback, keras.callbacks.TerminateOnNaN)
