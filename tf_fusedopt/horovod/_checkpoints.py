"""Checkpoints that all ranks write and read together."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import horovod.tensorflow as hvd
import keras

from tf_fusedopt import _compat, _keras_2
from tf_fusedopt._optimizers import distribution
from tf_fusedopt._optimizers.swap_ema import swapped_models
from tf_fusedopt.horovod import _checkpoint_files as files
from tf_fusedopt.horovod import _checkpoint_model, _collectives, _held
from tf_fusedopt.horovod._callbacks import HorovodCallback

Result = TypeVar("Result")
_ERRORS = {kind.__name__: kind for kind in (FileNotFoundError, OSError, ValueError, TypeError)}


class _Team:
    """The ranks that train `model`. What fails on one of them raises on all."""

    def __init__(self, model: keras.Model, failure: str) -> None:
        _keras_2.refuse(model)
        self._set, self._failure = _held.process_set_of(model), failure
        if not self._set.included():
            raise ValueError(f"{failure}: rank {hvd.rank()} is not in the optimizer's process set.")
        self.rank, self.size = self._set.rank(), self._set.size()

    def each(self, action: Callable[[], Result]) -> Result:
        try:
            result, report = action(), None
        except Exception as error:
            kind = next((name for name, each in _ERRORS.items() if isinstance(error, each)), "")
            cause, report = error, (kind, str(error) if kind else repr(error))
        for rank, theirs in enumerate(self.share(report)):
            if theirs is not None:
                error_type = _ERRORS.get(theirs[0], RuntimeError)
                raise error_type(f"{self._failure}, on rank {rank}: {theirs[1]}") from (
                    cause if report else None
                )
        return result

    def first(self, action: Callable[[], Result]) -> Result:
        """Runs on rank 0. All get its result, through JSON."""
        result = self.each(lambda: action() if self.rank == 0 else None)
        return self.share(result)[0]

    def share(self, value: Any) -> list[Any]:
        return _collectives.share(value, self._set)


def save_checkpoint(
    model: keras.Model, directory: str | os.PathLike[str], extra: Any = None
) -> None:
    """Saves the weights, and every rank's state of each optimizer. Call it on all ranks.

    The save is atomic. The earlier checkpoint in `directory` is removed once this one is complete.
    A failure raises on every rank, and leaves that one in place.

    Args:
        model: Built and compiled. Optimizers that it or its layers hold as attributes count too.
        directory: One that all ranks see.
        extra: Anything that JSON can hold, such as the position in the data. Rank 0's is kept.
    """
    team, root = _Team(model, f"Cannot save a checkpoint in {directory}"), Path(directory)
    inventory, record = team.each(lambda: _checkpoint_model.describe(model))
    team.each(lambda: json.dumps(extra))
    variables = inventory.variables
    digests = team.each(lambda: {n: files.digest_of(inventory.stored(n)) for n in variables})
    of_first = team.first(lambda: digests)
    own = [name for name in variables if team.rank == 0 or digests[name] != of_first.get(name)]
    folder = root / team.first(lambda: files.start_folder(root))
    try:
        arrays = ((name, inventory.stored(name)) for name in own)
        written = team.share(team.each(lambda: files.write_arrays(folder, team.rank, arrays)))
        sizes, file_digests = zip(*written, strict=True)
        manifest = {"sizes": sizes, "digests": file_digests, **record, "extra": extra}
        team.first(lambda: files.commit(folder, manifest))
    except Exception:
        if team.rank == 0 and files.latest(root) != folder.name:
            files.discard(folder)
        raise


def restore_checkpoint(model: keras.Model, directory: str | os.PathLike[str]) -> Any:
    """Restores the last complete checkpoint, and returns its `extra`. Call it on all ranks.

    With the same number of ranks, training resumes bit for bit. With another, shards are cut anew,
    and residuals and accumulators keep their mean. A model or an optimizer that is not built yet is
    built first. A failure raises on every rank, and changes no variable.

    Raises:
        FileNotFoundError: There is no checkpoint, or one of its files is missing.
        OSError: A file is damaged, or belongs to another rank or save.
        ValueError: It is of another model or optimizer, or of a later format.
    """
    team, root = _Team(model, f"Cannot restore a checkpoint from {directory}"), Path(directory)
    name = team.first(lambda: files.latest(root))
    if name is None:
        raise FileNotFoundError(f"There is no complete checkpoint in {directory}.")

    with contextlib.ExitStack() as stack:

        def check() -> tuple[list[Callable[[], None]], Any]:
            reader = stack.enter_context(files.Reader(root / name))
            fitted = _checkpoint_model.prepare(model, reader.manifest)
            return fitted.restoring(reader, team.rank, team.size), reader.manifest["extra"]

        actions, extra = team.each(check)
        team.each(lambda: [action() for action in actions])
    for optimizer in _held.optimizers_of(model).values():
        distribution.forget_waiting_state(optimizer)
    return extra


class Checkpoint(HorovodCallback):
    """Saves at the end of each epoch. If there is a checkpoint, `fit` goes on from its epoch.

    Give it to every rank. Other callbacks' state is not saved. List it before any
    `SwapEMAWeights`.

    Args:
        directory: One that all ranks see.
    """

    def __init__(self, directory: str | os.PathLike[str]) -> None:
        super().__init__()
        self.directory = directory

    def on_train_begin(self, logs: Any = None) -> None:
        team = _Team(self.model, f"Cannot restore a checkpoint from {self.directory}")
        if team.first(lambda: files.latest(Path(self.directory))) is not None:
            extra = restore_checkpoint(self.model, self.directory)
            _compat.set_first_epoch(
                self.model, extra.get("epochs") if isinstance(extra, dict) else None
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        # It has been read by now, and would stay for the next `fit`.
        _compat.set_first_epoch(self.model, None)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if self.model in swapped_models:
            raise ValueError(
                "`SwapEMAWeights` has put the averages in the weights' place, so training would "
                "resume from those. List `Checkpoint` before it."
            )
        save_checkpoint(self.model, self.directory, {"epochs": epoch + 1})

    def on_train_end(self, logs: Any = None) -> None:
        _compat.set_first_epoch(self.model, None)
