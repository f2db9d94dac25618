"""The callbacks that let `fit` go on after a process was killed."""

from __future__ import annotations

import contextlib
import os
from pathlib import Path
from typing import Any

import keras

from tf_fusedopt._compat import (
    keras_internals,
)
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.checkpoint import collective
from tf_fusedopt._keras.fit import Fit
from tf_fusedopt._keras.replicated import DistributedCallback


class Checkpoint(DistributedCallback):
    """Saves every replica after each epoch. If there is a checkpoint, `fit` goes on from its epoch.

    Give it to every process. Other callbacks' state is not saved. The files stay when `fit` ends.

    Example:
        model.fit(x, y, epochs=10, callbacks=[hvd.callbacks.Checkpoint("checkpoints")])

    Args:
        directory: Where to save. The processes may share one directory, or each have their own.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        self.directory = Path(directory)
        # An earlier callback that swaps the moving averages in at the end of each epoch.
        self._swap: keras.callbacks.SwapEMAWeights | None = None

    def prepare(self, fit: Fit) -> None:
        callbacks = fit.callbacks.callbacks
        earlier = callbacks[: callbacks.index(self)]
        swaps = (
            callback for callback in earlier if isinstance(callback, keras.callbacks.SwapEMAWeights)
        )
        self._swap = next((swap for swap in swaps if swap.swap_on_epoch), None)
        if self._swap:
            # After the last epoch, that callback would discard the training weights before we save
            # them. So it is told of no last epoch, and `on_epoch_end` does that work after saving.
            fit.on_exit.callback(self._swap.set_params, self._swap.params)
            self._swap.set_params({**self._swap.params, "epochs": 0})

    def on_train_begin(self, logs: Any = None) -> None:
        keras_internals.set_first_epoch(self.model, self._restore())

    def _restore(self) -> int | None:
        if not collective.has_checkpoint(self.model, self.directory):
            return None
        extra = collective.restore_checkpoint(self.model, self.directory)
        return extra.get("epochs") if isinstance(extra, dict) else None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # `fit` has read the restored epoch by now. Left set, it would apply to the next `fit` too.
        keras_internals.set_first_epoch(self.model, None)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        with contextlib.ExitStack() as stack:
            if self._swap:
                stack.enter_context(
                    keras_internals.unswapped(self._swap, epoch + 1 == self.params["epochs"])
                )
            collective.save_checkpoint(self.model, self.directory, {"epochs": epoch + 1})

    def on_train_end(self, logs: Any = None) -> None:
        keras_internals.set_first_epoch(self.model, None)


class MultiWorkerBackup(Checkpoint):
    """Saves every worker after each epoch, and resumes from the last epoch that all have saved.

    With Keras's `BackupAndRestore`, a kill during a save leaves the workers at different epochs.

    Example:
        model.fit(x, y, epochs=10, callbacks=[fo.MultiWorkerBackup("backup")])

    Args:
        directory: Where to save. The workers may share one directory, or each have their own.
    """

    def _restore(self) -> int | None:
        return super()._restore() or self._restore_weights_files()

    def _restore_weights_files(self) -> int | None:
        """Restores a backup of release 0.2, which wrote a weights file per worker and epoch."""
        workers = model_optimizers.world_of(self.model)
        prefix = f"worker-{workers.process}-of-{workers.processes}-epoch-"
        paths = {
            path.name.partition(".")[0]: path for path in self.directory.glob("worker-*-epoch-*")
        }
        local_epochs = [int(name.removeprefix(prefix)) for name in paths if name.startswith(prefix)]
        has_other_world_size = any(f"-of-{workers.processes}-" not in name for name in paths)
        saved, mismatches = zip(
            *workers.all_gather_json([local_epochs, has_other_world_size]), strict=True
        )
        epoch, latest = (
            max(set(local_epochs).intersection(*saved), default=0),
            [max(epochs, default=0) for epochs in saved],
        )
        # A kill during the very first save leaves no common epoch either. Training then restarts.
        if any(mismatches) or (max(latest) > 1 and not epoch):
            raise ValueError(
                f"Cannot resume from the backup in '{self.directory}': it was written by another "
                f"number of workers, or has no epoch that all {len(saved)} workers have saved. "
                f"Their last saved epochs are {latest}. Resume with the same workers, each with "
                "its own files."
            )
        if epoch:
            self.model.load_weights(paths[f"{prefix}{epoch}"])
        return epoch or None
