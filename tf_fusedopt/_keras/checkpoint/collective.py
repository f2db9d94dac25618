"""Saves and restores on all processes together. What fails in one of them raises in all."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import keras

from tf_fusedopt._compat import (
    keras_2,
    tf_internals,
)
from tf_fusedopt._core.any_optimizer import engines_in
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.checkpoint import files
from tf_fusedopt._keras.checkpoint import model as saved_model
from tf_fusedopt._keras.checkpoint.inventory import Inventory
from tf_fusedopt._saving.loading import LoadPlan

Result = TypeVar("Result")
_ERRORS = {kind.__name__: kind for kind in (FileNotFoundError, OSError, ValueError, TypeError)}


class _Processes:
    """Runs an action on every process, and raises on all of them if it fails on any.

    `failure` begins the error message. `ranks` are the ranks of this process's replicas.
    """

    def __init__(self, model: keras.Model, failure: str) -> None:
        keras_2.refuse(model)
        self.communicator, self._failure = model_optimizers.world_of(model), failure
        self.all_gather_json, first = self.communicator.all_gather_json, self.communicator.rank
        self.ranks = range(first, first + self.communicator.local_replicas)

    @tf_internals.unchecked_numerics()
    def run(self, action: Callable[[], Result]) -> Result:
        try:
            result, report = action(), None
        except Exception as error:
            kind = next(
                (name for name, error_class in _ERRORS.items() if isinstance(error, error_class)),
                "",
            )
            cause, report = error, (kind, str(error) if kind else repr(error))
        for number, reported in enumerate(self.all_gather_json(report)):
            if reported is not None:
                error_type = _ERRORS.get(reported[0], RuntimeError)
                raise error_type(
                    f"{self._failure}, on {self.communicator.noun} {number}: {reported[1]}"
                ) from (cause if report else None)
        return result

    def gather(self, action: Callable[[], Any]) -> list[Any]:
        return self.all_gather_json(self.run(action))

    def latest(self, root: Path) -> int | None:
        """The last checkpoint that is complete for every process."""
        self.all_gather_json(None)  # A barrier: another process may still be finishing a save.
        complete = self.gather(lambda: files.complete(root))
        common = set(complete[0]).intersection(*complete)
        if any(complete) and not common:
            raise FileNotFoundError(
                f"{self._failure}: no checkpoint is complete on every {self.communicator.noun}. "
                f"The numbers of the complete checkpoints, by {self.communicator.noun}, are "
                f"{complete}. Put the missing files back, or empty every directory to start afresh."
            )
        return max(common, default=None)


def save_checkpoint(
    model: keras.Model, directory: str | os.PathLike[str], extra: Any = None
) -> None:
    """Saves the weights, and every rank's state of each optimizer. Call it on all ranks.

    The save is atomic. The earlier checkpoint in `directory` is removed once this one is complete.
    A failure raises on every rank, and leaves the earlier checkpoint in place.

    Example:
        hvd.save_checkpoint(model, "checkpoints", extra={"epoch": 3})

    Args:
        model: Built and compiled. Optimizers that it or its layers hold as attributes count too.
        directory: Where to save. The ranks may share one directory, or each have their own.
        extra: Anything that JSON can hold, such as the position in the data. Rank 0's is kept.
    """
    processes, root = _Processes(model, f"Cannot save a checkpoint in {directory}"), Path(directory)
    inventory, record = processes.run(lambda: saved_model.describe(model))
    processes.run(lambda: json.dumps(extra))  # Fails before anything is written.
    folder = files.folder_of(root, max(processes.gather(lambda: files.make_room(root))))
    # In each directory, the process that creates the folder also writes the manifest and cleans up.
    # Rank 0 tries first. If another process succeeds too, the directories are separate.
    owns_folder = processes.run(lambda: processes.ranks[0] == 0 and files.claim(folder))
    owns_folder |= processes.run(lambda: files.claim(folder))
    has_separate_dirs = sum(processes.all_gather_json(owns_folder)) > 1
    try:
        sizes, digests = zip(*_write(processes, inventory, folder, has_separate_dirs), strict=True)
        apart = len(processes.ranks) if has_separate_dirs else 0
        manifest = {"sizes": sizes, "digests": digests, "apart": apart}
        manifest |= record | {"extra": processes.all_gather_json(extra)[0]}
        processes.run(lambda: files.commit(folder, manifest) if owns_folder else None)
    except Exception:
        if owns_folder and not files.is_complete(folder):
            files.discard(folder)
        raise
    processes.run(lambda: files.discard_others(folder) if owns_folder else None)


def _write(
    processes: _Processes, inventory: Inventory, folder: Path, has_separate_dirs: bool
) -> list[Any]:
    """Writes a file for each replica, and returns the size and the digest of each.

    The first rank in a directory writes all its arrays. The others write only those that differ.
    """

    def digests_of(position: int) -> dict[str, str]:
        return {
            name: files.digest_of(inventory.stored(name, position))
            for name in inventory.names(position)
        }

    digests = processes.run(lambda: list(map(digests_of, range(len(processes.ranks)))))
    first_rank = processes.ranks[0] if has_separate_dirs else 0
    first_digests = (
        digests[0]
        if has_separate_dirs
        else processes.all_gather_json(processes.ranks[0] == 0 and digests[0])[0]
    )

    def write(position: int, rank: int) -> tuple[int, str]:
        names = (
            name
            for name, digest in digests[position].items()
            if rank == first_rank or digest != first_digests.get(name)
        )
        return files.write_arrays(
            folder, rank, ((name, inventory.stored(name, position)) for name in names)
        )

    written = processes.gather(
        lambda: [write(position, rank) for position, rank in enumerate(processes.ranks)]
    )
    return [file for process_files in written for file in process_files]


def has_checkpoint(model: keras.Model, directory: Path) -> bool:
    return (
        _Processes(model, f"Cannot restore a checkpoint from {directory}").latest(directory)
        is not None
    )


def restore_checkpoint(model: keras.Model, directory: str | os.PathLike[str]) -> Any:
    """Restores the last complete checkpoint, and returns its `extra`. Call it on all ranks.

    With the same number of ranks, training resumes bit for bit. With another, the state is
    resharded, and error feedback and accumulators keep their mean. A model or an optimizer that is
    not built yet is built first. A failure raises on every rank, and changes no variable.

    Example:
        extra = hvd.restore_checkpoint(model, "checkpoints")
        model.fit(x, y, initial_epoch=extra["epoch"], epochs=10)

    Raises:
        FileNotFoundError: There is no checkpoint, or one of its files is missing.
        OSError: A file is damaged, or belongs to another rank or save.
        ValueError: The checkpoint is of another model or optimizer, or of a later format.
    """
    processes, root = (
        _Processes(model, f"Cannot restore a checkpoint from {directory}"),
        Path(directory),
    )
    if (number := processes.latest(root)) is None:
        raise FileNotFoundError(f"There is no complete checkpoint in {directory}.")

    size = processes.communicator.size
    with contextlib.ExitStack() as stack:

        def check() -> tuple[LoadPlan, Any]:
            reader = stack.enter_context(
                files.Reader(files.folder_of(root, number), processes.ranks, size)
            )
            inventory = saved_model.prepare(model, reader.manifest)
            return inventory.plan_load(reader, processes.ranks, size), reader.manifest["extra"]

        plan, extra = processes.run(check)
        processes.run(plan.run)
    for engine in engines_in(*model_optimizers.optimizers_of(model).values()):
        engine.restore.forget()
    return extra
