"""Makes all ranks take the same steps of `fit`, whichever of them stops or runs out of data."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NamedTuple

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._exchange.communicator import running_horovod_ranks
from tf_fusedopt._optimizers.distribution import communicator_of
from tf_fusedopt.horovod import _collectives, _held
from tf_fusedopt.horovod._callbacks import HorovodCallback

_BATCH_HOOKS = ("on_batch_begin", "on_batch_end", "on_train_batch_begin", "on_train_batch_end")


class _Result(NamedTuple):
    batches: int  # The fewest that a rank has ready.
    is_uneven: bool
    stops: bool  # Whether any rank does.
    may_stop: bool  # Whether a callback on any rank may do so after a step.


class _Vote(NamedTuple):
    execution: _compat.Execution | None  # With this rank's batches. None once it has no more.
    result: Future[_Result]


class _Pace(keras.callbacks.Callback):
    """The ranks vote on each execution, and after all callbacks have seen an epoch end.

    Unless a callback may stop a rank after any step, they vote before the previous execution, which
    then hides the vote. All do so or none: a rank that fails must leave no vote open, or it could
    not exit. The result is awaited before `on_train_batch_begin`, which must not change the rate on
    some ranks only.
    """

    def __init__(
        self, callbacks: keras.callbacks.CallbackList, epochs: _compat.Epochs, ranks: hvd.ProcessSet
    ) -> None:
        super().__init__()
        self._callbacks, self._epochs = callbacks, epochs
        self._may_stop = any(map(_may_stop_after_a_step, callbacks.callbacks))
        self._voter, self._maximum = ThreadPoolExecutor(1), _maximum_over(ranks)
        self._ahead: _Vote | None = None
        self._others_wait = self._has_warned = False
        epochs.filter(self._agreed)
        epochs.after_each(self._leave_epoch)

    def _agreed(self, executions: Iterator[_compat.Execution]) -> Iterator[_compat.Execution]:
        self._others_wait = True
        while execution := self._accepted(vote := self._ahead or self._vote_on(executions)):
            if not vote.result.result().may_stop:
                self._ahead = self._vote_on(executions)
            yield execution

    def _vote_on(self, executions: Iterator[_compat.Execution]) -> _Vote:
        for first, last, data in executions:
            batches = list(itertools.islice(data, last - first + 1))
            return _Vote((first, last, iter(batches)), self._cast(len(batches), False))
        return _Vote(None, self._cast(0, False))

    def _accepted(self, vote: _Vote) -> _compat.Execution | None:
        self._ahead, result = None, self._counted(vote.result)
        if vote.execution and result.batches:
            first, last, batches = vote.execution
            return first, last, itertools.islice(batches, result.batches)
        self._others_wait = False
        if result.stops:
            self.model.stop_training = True
        elif vote.execution:
            self._epochs.run_out()
        return None

    def _leave_epoch(self) -> None:
        # Something else has stopped this rank, such as a signal. The others count on its vote.
        if self._ahead and (execution := self._accepted(self._ahead)):
            first, last, batches = execution
            self._callbacks.on_train_batch_begin(first)
            self._callbacks.on_train_batch_end(last, self.model.train_function(batches))
        if self._others_wait:
            self._others_wait = False
            self.model.stop_training = self._counted(self._cast(0, self.model.stop_training)).stops

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_last = epoch + 1 >= (self.params or {}).get("epochs", np.inf)
        if self._counted(self._cast(0, self.model.stop_training or is_last)).stops and not is_last:
            self.model.stop_training = True

    def _cast(self, batches: int, stops: bool) -> Future[_Result]:
        def vote() -> _Result:
            with tf.device("CPU:0"):
                own = tf.constant([-batches, batches, int(stops), int(self._may_stop)])
                fewest, most, *flags = self._maximum(own).numpy().tolist()
            return _Result(-fewest, -fewest != most, *map(bool, flags))

        return self._voter.submit(vote)

    def _counted(self, pending: Future[_Result]) -> _Result:
        result = pending.result()
        if result.is_uneven and not result.stops and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Some ranks have fewer batches than others. An epoch ends for all when the first "
                "runs out, so the others' last batches are not used.",
                stacklevel=1,
            )
        return result


def _maximum_over(ranks: hvd.ProcessSet) -> Callable[[tf.Tensor], tf.Tensor]:
    """Traced, for a name of its own: eager collectives all have one, and may run beside it."""

    def maximum(own: tf.Tensor) -> tf.Tensor:
        options = {"op": hvd.Max, "process_set": ranks}
        with tf.device("CPU:0"):
            return _collectives.call(hvd.allreduce, own, "tf_fusedopt_vote", **options)

    return tf.function(maximum, autograph=False).get_concrete_function(tf.TensorSpec([4], tf.int32))


def _may_stop_after_a_step(callback: keras.callbacks.Callback) -> bool:
    modules = (getattr(getattr(callback, hook, None), "__module__", "") for hook in _BATCH_HOOKS)
    is_known = all((each or "").partition(".")[0] in ("keras", "tf_fusedopt") for each in modules)
    return not is_known or isinstance(callback, keras.callbacks.TerminateOnNaN)


def _begin_fit(callbacks: keras.callbacks.CallbackList, epochs: _compat.Epochs) -> None:
    model, listed = callbacks.model, callbacks.callbacks
    listed[:] = (each for each in listed if not isinstance(each, _Pace))  # The list may be reused.
    ours = [each for each in listed if isinstance(each, HorovodCallback)]
    listed.sort(key=lambda each: isinstance(each, HorovodCallback) and each.runs_last)
    for each in ours:
        each.attach(epochs)
    if running_horovod_ranks() == 1:
        return
    # A step of the user's own may communicate in any way.
    is_custom = type(model).train_step is not keras.Model.train_step
    if any(map(communicator_of, _held.stepped_by_fit(model).values())) or (ours and is_custom):
        ranks = _held.process_set_of(model)
        if ranks.process_set_id is not None and ranks.included() and ranks.size() > 1:
            pace = _Pace(callbacks, epochs, ranks)
            pace.set_model(model)
            pace.set_params(callbacks.params)
            listed.append(pace)


_compat.hook_fit(_begin_fit)
