"""An optimizer's entry in a `.keras` or `.weights.h5` file."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._state import origin
from tf_fusedopt._state.allocator import initial_value, piece_of
from tf_fusedopt._state.header import FORMAT_VERSION, Header
from tf_fusedopt._state.layout import SPANS
from tf_fusedopt._state.merging import SavedCopy, fit
from tf_fusedopt._state.state import State
from tf_fusedopt._state.table import Entry, Merge, Row
from tf_fusedopt._state.variables import assign_copies, backing, copies_of

Arrays = dict[str, np.ndarray]
Positional = Sequence[keras.Variable]
_TO_RESUME = "To resume that run at its own rate, call `optimizer.build(variables)` before loading"
_TO_START = "To start afresh, load the weights before `compile`"


class _MismatchError(Exception):
    """The saved state is of other variables."""


class WeightsFile:
    """Saves and loads. State that arrives before the optimizer is built waits here."""

    def __init__(
        self,
        name: str,
        describe: Callable[[], Header],
        own: origin.Origin,
        scheduled_rate: Callable[[np.ndarray], float | None],
    ) -> None:
        self._name, self._describe = name, describe
        self._origin, self._scheduled_rate = own, scheduled_rate
        self._waiting: Arrays | None = None
        self._before_waiting: list[np.ndarray] = []

    def save(self, store: Any, state: State, positional: Positional) -> None:
        # Never exactly four keys: Keras's loss-scale wrapper would take the entry for its own.
        named = self._waiting or {
            "format_version": np.array(FORMAT_VERSION),
            "header": np.frombuffer(self._describe().to_json().encode(), np.uint8),
            "exclusions": np.zeros((0, 2), bool),
            "active": np.zeros(0, bool),
            origin.KEY: self._origin.to_array(),
            **state.named,
        }
        for key, value in {**named, **{str(i): each for i, each in enumerate(positional)}}.items():
            store[key] = value if isinstance(value, np.ndarray) else copies_of(value)[0].numpy()

    def load(self, store: Any, state: State, positional: Positional) -> None:
        wrapped = _compat.is_inner_entry(store)
        store = _compat.open_innermost(store)
        arrays = {key: np.asarray(store[key]) for key in list(store.keys())}
        saved, current = _header_of(arrays), self._describe()
        self._waiting = None
        if saved and not saved.conflict_with(current) and not saved.lacks_other_workers(current):
            saved.warn_if_partial(current)
        if saved and (conflict := saved.conflict_with(current)):
            if wrapped:
                # Keras's wrapper has loaded its inner optimizer's variables already, unchecked.
                _start_afresh(state, positional)
            self._refuse(conflict)
        elif not current.built:
            self._load_before_build(arrays, positional)
        elif saved and not saved.built:
            _start_afresh(state, positional)
            head = [variable for variable in positional if len(variable.shape) == 0]
            _assign_head(arrays, head[: _positional_count(arrays)])
        else:
            self._load_built(arrays, state, positional)

    def finish_loading(self, state: State, positional: Positional) -> None:
        """Call it once the optimizer is built."""
        if (arrays := self._waiting) is None:
            return
        head = positional[: len(self._before_waiting)]
        # The user may have set a new rate since loading.
        now = {str(i): copies_of(variable)[0].numpy() for i, variable in enumerate(head)}
        if self._load_built({**arrays, **now}, state, positional):
            self._warn_of_schedule(arrays)
        else:
            for i, (variable, before) in enumerate(zip(head, self._before_waiting, strict=True)):
                if now[str(i)] == arrays[str(i)]:
                    assign_copies(variable, before)
        self._waiting = None

    def _load_before_build(self, arrays: Arrays, head: Positional) -> None:
        saved, count = _header_of(arrays), _positional_count(arrays)
        if count < len(head) or any(arrays[str(i)].shape != () for i in range(len(head))):
            self._refuse("one of the two has a schedule, and the other a number for its rate")
            return
        if (fitted := self._with_the_rate_that_holds(arrays, head)) is None:
            return
        arrays = fitted
        if saved.built if saved else count > len(head):
            self._waiting = arrays
            self._before_waiting = [copies_of(variable)[0].numpy() for variable in head]
        _assign_head(arrays, head)

    def _with_the_rate_that_holds(self, arrays: Arrays, head: Positional) -> Arrays | None:
        """None where the state is of another run, which is not to be resumed."""
        scheduled = self._scheduled_rate(arrays["0"])
        rate = arrays["1"] if len(head) > 1 else scheduled
        if origin.KEY in arrays:
            verdict, difference = self._origin.compare(arrays)
            if verdict is origin.Verdict.OTHER:
                self._refuse(f"{difference}, which holds. {_TO_RESUME}")
                return None
            if verdict is origin.Verdict.PERHAPS_SAME or (rate == 0 and arrays["0"] > 0):
                self._warn(f"resumes the saved run, whose rate holds: {rate}. {_TO_START}")
        elif len(head) > 1 and rate != (compiled := copies_of(head[1])[0].numpy()):
            self._warn(
                f"keeps the rate that it was compiled with, {compiled:g}, and takes the rest of "
                f"the saved state. The saved run had reached {rate:g}. {_TO_RESUME}"
            )
            return arrays | {"1": compiled}
        elif scheduled == 0 and arrays["0"] > 0:
            self._refuse("the schedule has ended by its step, and so starts from the top")
            return None
        return arrays

    def _warn_of_schedule(self, arrays: Arrays) -> None:
        if origin.KEY not in arrays and (rate := self._scheduled_rate(arrays["0"])) is not None:
            self._warn(
                f"goes on from the saved step {arrays['0']}, where its schedule gives the rate "
                f"{rate:g}. {_TO_START}"
            )

    def _warn(self, text: str) -> None:
        warnings.warn(f"Optimizer '{self._name}' {text}.", stacklevel=2)

    def _load_built(self, arrays: Arrays, state: State, positional: Positional) -> bool:
        try:
            values = list(_fitted(arrays, state, positional))
        except _MismatchError as mismatch:
            self._refuse(str(mismatch))
            return False
        saved = _header_of(arrays)
        if saved and np.any(state.replicas[0]["exclusions"].numpy() & ~arrays["exclusions"]):
            self._warn(
                "now has the exclusions that were saved with its state, which lack some that it "
                "was given"
            )
        if "group_scales" in arrays and "group_scales" not in state.named:
            self._warn("loads state that was saved with groups, which it lacks")
        for variable, value in values:
            assign_copies(variable, value)
        self._settle_window(arrays, state)
        self._origin.inherit(arrays)
        return True

    def _settle_window(self, arrays: Arrays, state: State) -> None:
        saved, current = _header_of(arrays), self._describe()
        if saved and saved.lacks_other_workers(current):
            warnings.warn(
                f"The state of optimizer '{self._name}' was saved in the middle of a window by "
                f"{saved.worker or 'one process'}, and lacks the other workers' gradients. That "
                "window starts again. To resume inside it, let each worker save and load a file.",
                stacklevel=2,
            )
            for replica in state.replicas:
                replica["micro_step"].assign_sub(replica["micro_step"] % current.window)
                for buffers in replica.buffers:
                    buffers.clear_window()
        elif current.mid_window:
            # State saved without `lazy` has no marks, and stands for every row.
            for entry in state.entries:
                if entry.row.role == "marks" and entry.row.name_on(0) not in arrays:
                    for copy in entry.copies:
                        assign_copies(copy, np.ones(copy.shape))

    def _refuse(self, reason: str) -> None:
        warnings.warn(
            f"Skipping the saved state of optimizer '{self._name}': {reason}.", stacklevel=2
        )


def _fitted(
    arrays: Arrays, state: State, positional: Positional
) -> Iterator[tuple[tf.Variable, np.ndarray]]:
    """Each variable of this process with its value, whichever replicas saved the state."""
    if _positional_count(arrays) != len(positional):
        raise _MismatchError(
            f"it has {_positional_count(arrays)} variables, and not {len(positional)}"
        )
    for key, entry in _keyed(state, positional):
        row, targets = entry.row, entry.copies if entry.row.per_replica else [entry.variable]
        saved = _saved_copies(arrays, key, entry, state)
        for position, target in enumerate(targets):
            if saved:
                value = fit(entry, saved, position, position, len(targets), sums=True)
            else:
                value = None if row.configured else np.full(target.shape, row.initial)
            if value is not None:
                yield target, value


def _keyed(state: State, positional: Positional) -> Iterable[tuple[str, Entry]]:
    """The entries that a file holds, each with its first replica's key."""
    ours = {id(each.positional): each for each in state.entries}
    for position, each in enumerate(positional):
        kerass_own = Entry(Row(each.path), backing(each), copies_of(each))
        yield str(position), ours.get(id(each), kerass_own)
    for entry in state.entries:
        if entry.row.is_named and entry.row.merge is not Merge.LAYOUT:
            yield entry.row.name_on(0) or "", entry


def _saved_copies(arrays: Arrays, key: str, entry: Entry, state: State) -> list[SavedCopy]:
    row, header = entry.row, _header_of(arrays)
    others = range(1, header.local_replicas if header and row.per_replica else 1)
    keys = [key, *(row.name_on(position) or "" for position in others)]
    spans: list[Any] = [None] * len(keys)
    if row.index is not None and entry.spans is not None:
        size = state.replicas[0].buffers[row.index].weight.shape.num_elements()
        if header and header.sharding:
            tables = [arrays[SPANS.name_on(position) or ""] for position in range(len(keys))]
            if len(tables[0]) != len(state.replicas[0].buffers):
                raise _MismatchError("its shards are of other variables")
            spans = [tuple(table[row.index]) for table in tables]
        else:
            keys, spans = [key.removesuffix("_replica_0")], [(0, size)]
    found = [(each, span) for each, span in zip(keys, spans, strict=True) if each in arrays]
    for each, span in found:
        array, shape = arrays[each], entry.variable.shape
        if (span[1] > size or array.size != span[1] - span[0]) if span else array.shape != shape:
            name = entry.positional.path if entry.positional is not None else row.role
            raise _MismatchError(f"'{name}' has shape {array.shape}, and not {shape}")
    return [SavedCopy(functools.partial(arrays.__getitem__, each), span) for each, span in found]


def _start_afresh(state: State, positional: Positional) -> None:
    assign_copies(positional[0], 0)
    for entry in state.entries:
        row = entry.row
        if row.index is not None or row.role == "skipped_steps" or entry.positional is not None:
            for replica, copy in enumerate(entry.copies):
                weight = (
                    None if row.index is None else state.replicas[replica].buffers[row.index].weight
                )
                own = piece_of(row, *entry.spans[replica]) if entry.spans else row
                assign_copies(copy, initial_value(own, weight, copy.shape))


def _header_of(arrays: Arrays) -> Header | None:
    """None for state that stock Keras saved."""
    return _parse(arrays["header"].tobytes()) if "header" in arrays else None


_parse = functools.lru_cache(1)(Header.from_json)


def _positional_count(arrays: Arrays) -> int:
    return sum(key.isdigit() for key in arrays)


def _assign_head(arrays: Arrays, variables: Positional) -> None:
    for i, variable in enumerate(variables):
        assign_copies(variable, arrays[str(i)])
