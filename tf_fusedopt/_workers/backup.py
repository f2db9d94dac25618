"""Lets `fit` on several workers go on after one of them was killed."""

from __future__ import annotations

import os
import warnings
from pathlib import Path
from typing import Any

import keras

from tf_fusedopt import _compat, _keras_2
from tf_fusedopt._optimizers.keeper import LACKS_SHARDS
from tf_fusedopt._workers.strategy import of_each_worker, worker_count

_SUFFIX = ".weights.h5"


class MultiWorkerBackup(keras.callbacks.Callback):
    """Saves every worker after each epoch, and resumes from the last epoch that all have saved.

    With Keras's `BackupAndRestore`, a kill during a save leaves the workers at different epochs.
    The files stay when training ends.

    Args:
        directory: It may be shared by the workers, or be each one's own.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        self.directory = Path(directory)

    def set_model(self, model: keras.Model) -> None:
        _keras_2.refuse(model)
        super().set_model(model)

    def on_train_begin(self, logs: Any = None) -> None:
        model, saved = self.model, self._saved()
        latest = of_each_worker(model.distribute_strategy, max(saved, default=0))
        epoch, workers = min(latest), worker_count(model.distribute_strategy)
        lacks = epoch not in saved if epoch else max(latest) > 1
        others = {each.name.split("-")[3] for each in self.directory.glob("worker-*-of-*")}
        lacks |= bool(others - {str(workers)})
        if any(of_each_worker(model.distribute_strategy, lacks)):
            raise ValueError(
                f"'{self.directory}' has no epoch that all {workers} workers have saved. Their "
                f"last ones are {latest}. Resume with the same workers, each with its files."
            )
        if epoch:
            model.load_weights(saved[epoch])
        _compat.set_first_epoch(model, epoch or None)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.directory.mkdir(parents=True, exist_ok=True)
        partial = self.directory / f"{self._prefix()}partial{_SUFFIX}"
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", LACKS_SHARDS)  # Each worker has a file of its own.
            self.model.save_weights(partial)
        with partial.open("rb") as file:
            os.fsync(file.fileno())
        partial.replace(self.directory / f"{self._prefix()}epoch-{epoch + 1}{_SUFFIX}")
        # The older files may go only once every worker has the new one.
        of_each_worker(self.model.distribute_strategy, epoch)
        for number, path in self._saved().items():
            if number <= epoch:
                path.unlink()

    def on_train_end(self, logs: Any = None) -> None:
        _compat.set_first_epoch(self.model, None)

    def _prefix(self) -> str:
        strategy = self.model.distribute_strategy
        replicas = strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group
        )
        first = int(strategy.experimental_local_results(replicas)[0])
        return (
            f"worker-{first // len(strategy.extended.worker_devices)}-of-{worker_count(strategy)}-"
        )

    def _saved(self) -> dict[int, Path]:
        """This worker's files, by the number of epochs that they have behind them."""
        paths = self.directory.glob(f"{self._prefix()}epoch-*{_SUFFIX}")
        return {int(path.name.removesuffix(_SUFFIX).rpartition("-")[2]): path for path in paths}
