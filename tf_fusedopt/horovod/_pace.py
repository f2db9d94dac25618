"""Makes all ranks take the same steps of `fit`, whichever of them stops or runs out of data."""

from __future__ import annotations

import itertools
import warnings
from collections.abc import Iterator
from typing import Any

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._exchange.communicator import running_horovod_ranks
from tf_fusedopt._optimizers.distribution import communicator_of
from tf_fusedopt.horovod import _held
from tf_fusedopt.horovod._callbacks import HorovodCallback


class _Pace(keras.callbacks.Callback):
    """The ranks vote before each execution, and after all callbacks have seen an epoch end.

    A vote comes before `on_train_batch_begin`, which must not change the rate on some ranks only.
    """

    def __init__(self, epochs: _compat.Epochs, ranks: hvd.ProcessSet) -> None:
        super().__init__()
        self._epochs, self._ranks = epochs, ranks
        self._others_wait = self._has_warned = False
        epochs.filter(self._agreed)
        epochs.after_each(self._leave_epoch)

    def _agreed(self, executions: Iterator[_compat.Execution]) -> Iterator[_compat.Execution]:
        self._others_wait = True
        for first, last, data in executions:
            batches = list(itertools.islice(data, last - first + 1))
            count, stops = self._vote(len(batches), False)
            if count == 0:
                self._others_wait = False
                if stops:
                    self.model.stop_training = True
                else:
                    self._epochs.run_out()
                return
            yield first, last, iter(batches[:count])

    def _leave_epoch(self) -> None:
        if self._others_wait:
            self._others_wait = False
            _, self.model.stop_training = self._vote(0, self.model.stop_training)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        is_last = epoch + 1 >= (self.params or {}).get("epochs", np.inf)
        _, stops = self._vote(0, self.model.stop_training or is_last)
        if stops and not is_last:
            self.model.stop_training = True

    def _vote(self, batches: int, stops: bool) -> tuple[int, bool]:
        """The fewest batches that a rank has ready, and whether any rank stops."""
        with tf.device("CPU:0"):
            own = tf.constant([-batches, batches, int(stops)])
            fewest, most, stops = hvd.allreduce(own, op=hvd.Max, process_set=self._ranks).numpy()
        if -fewest != most and not stops and not self._has_warned:
            self._has_warned = True
            warnings.warn(
                "Some ranks have fewer batches than others. An epoch ends for all when the first "
                "runs out, so the others' last batches are not used.",
                stacklevel=1,
            )
        return -int(fewest), bool(stops)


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
            pace = _Pace(epochs, ranks)
            pace.set_model(model)
            pace.set_params(callbacks.params)
            listed.append(pace)


_compat.hook_fit(_begin_fit)
