"""Saves and restores on all processes together. What fails in one of them raises in all."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import keras

from tf_fusedopt import _compat, _keras_2
from tf_fusedopt._distribution import held
from tf_fusedopt._distribution.checkpoint import files
from tf_fusedopt._distribution.checkpoint import model as saved_model
from tf_fusedopt._distribution.checkpoint.inventory import Inventory
from tf_fusedopt._distribution.optimizers import forget_waiting_state

Result = TypeVar("Result")
_ERRORS = {kind.__name__: kind for kind in (FileNotFoundError, OSError, ValueError, TypeError)}


class _Team:
    def __init__(self, model: keras.Model, failure: str) -> None:
        _keras_2.refuse(model)
        self.communicator, self._failure = held.team_of(model), failure
        self.share, first = self.communicator.share, self.communicator.rank
        self.ranks = range(first, first + self.communicator.local_replicas)

    @_compat.unchecked_numerics()
    def each(self, action: Callable[[], Result]) -> Result:
        try:
            result, report = action(), None
        except Exception as error:
            kind = next((name for name, each in _ERRORS.items() if isinstance(error, each)), "")
            cause, report = error, (kind, str(error) if kind else repr(error))
        for number, theirs in enumerate(self.share(report)):
            if theirs is not None:
                error_type = _ERRORS.get(theirs[0], RuntimeError)
                raise error_type(
                    f"{self._failure}, on {self.communicator.noun} {number}: {theirs[1]}"
                ) from (cause if report else None)
        return result

    def gather(self, action: Callable[[], Any]) -> list[Any]:
        return self.share(self.each(action))

    def latest(self, root: Path) -> int | None:
        """The last checkpoint that is complete for every process."""
        self.share(None)  # One of them may still be putting it in place.
        complete = self.gather(lambda: files.complete(root))
        common = set(complete[0]).intersection(*complete)
        if any(complete) and not common:
            raise FileNotFoundError(
                f"{self._failure}: the {self.communicator.noun}s have none in common, but "
                f"the numbers {complete}. Give each its files, or empty all to start afresh."
            )
        return max(common, default=None)


def save_checkpoint(
    model: keras.Model, directory: str | os.PathLike[str], extra: Any = None
) -> None:
    """Saves the weights, and every rank's state of each optimizer. Call it on all ranks.

    The save is atomic. The earlier checkpoint in `directory` is removed once this one is complete.
    A failure raises on every rank, and leaves that one in place.

    Args:
        model: Built and compiled. Optimizers that it or its layers hold as attributes count too.
        directory: One that all ranks see, or each one's own.
        extra: Anything that JSON can hold, such as the position in the data. Rank 0's is kept.
    """
    team, root = _Team(model, f"Cannot save a checkpoint in {directory}"), Path(directory)
    inventory, record = team.each(lambda: saved_model.describe(model))
    team.each(lambda: json.dumps(extra))
    folder = files.folder_of(root, max(team.gather(lambda: files.make_room(root))))
    # One process looks after each directory. Where all see the same, that is the first.
    owns = team.each(lambda: team.ranks[0] == 0 and files.claim(folder))
    owns |= team.each(lambda: files.claim(folder))
    is_apart = sum(team.share(owns)) > 1
    try:
        sizes, digests = zip(*_write(team, inventory, folder, is_apart), strict=True)
        manifest = {"sizes": sizes, "digests": digests, "apart": is_apart * len(team.ranks)}
        manifest |= record | {"extra": team.share(extra)[0]}
        team.each(lambda: files.commit(folder, manifest) if owns else None)
    except Exception:
        if owns and not files.is_complete(folder):
            files.discard(folder)
        raise
    team.each(lambda: files.discard_others(folder) if owns else None)


def _write(team: _Team, inventory: Inventory, folder: Path, is_apart: bool) -> list[Any]:
    """Returns the size and the digest of each replica's file."""

    def digests_of(position: int) -> dict[str, str]:
        return {
            n: files.digest_of(inventory.stored(n, position)) for n in inventory.names(position)
        }

    digests = team.each(lambda: list(map(digests_of, range(len(team.ranks)))))
    first_rank = team.ranks[0] if is_apart else 0
    of_first = digests[0] if is_apart else team.share(team.ranks[0] == 0 and digests[0])[0]

    def write(position: int, rank: int) -> tuple[int, str]:
        own = (
            n for n, d in digests[position].items() if rank == first_rank or d != of_first.get(n)
        )
        return files.write_arrays(folder, rank, ((n, inventory.stored(n, position)) for n in own))

    written = team.gather(lambda: [write(*each) for each in enumerate(team.ranks)])
    return [each for own in written for each in own]


def has_checkpoint(model: keras.Model, directory: Path) -> bool:
    return (
        _Team(model, f"Cannot restore a checkpoint from {directory}").latest(directory) is not None
    )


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
    if (number := team.latest(root)) is None:
        raise FileNotFoundError(f"There is no complete checkpoint in {directory}.")

    size = team.communicator.size
    with contextlib.ExitStack() as stack:

        def check() -> tuple[list[Callable[[], None]], Any]:
            reader = stack.enter_context(
                files.Reader(files.folder_of(root, number), team.ranks, size)
            )
            fitted = saved_model.prepare(model, reader.manifest)
            return fitted.restoring(reader, team.ranks, size), reader.manifest["extra"]

        actions, extra = team.each(check)
        team.each(lambda: [action() for action in actions])
    for optimizer in held.optimizers_of(model).values():
        forget_waiting_state(optimizer)
    return extra
