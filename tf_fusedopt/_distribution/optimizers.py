"""Treats the state of fused optimizers, of stock ones and of their wrappers alike."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._distribution.exchange.protocol import Exchange
from tf_fusedopt._state import loading
from tf_fusedopt._state.layout import accumulator_row
from tf_fusedopt._state.listing import listed_of
from tf_fusedopt._state.shards import Sharding
from tf_fusedopt._state.table import Entry, Row, Saved
from tf_fusedopt._state.variables import backing, copies_of

Optimizer: TypeAlias = keras.optimizers.Optimizer


def is_fused(optimizer: Any) -> bool:
    return isinstance(optimizer, _compat.KerasOptimizer)


def fused_in(optimizer: Any) -> list[Any]:
    return list(filter(is_fused, _compat.optimizers_in(optimizer)))


def may_hold_fused(optimizer: Any) -> bool:
    """A `MultiOptimizer` whose map is a function shows its parts only when it is built."""
    held = _compat.optimizers_in(optimizer)
    return any(is_fused(each) or getattr(each, "optimizers", None) == [] for each in held)


def innermost(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_multi(optimizer: Optimizer) -> bool:
    """Whether it is a `MultiOptimizer`, which older releases of Keras lack."""
    return hasattr(optimizer, "optimizers")


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """Those that update: the optimizer itself, or those inside its wrappers."""
    inner = innermost(optimizer)
    return list(inner.optimizers) if is_multi(inner) else [inner]


def trained_by_parts(optimizer: Optimizer) -> list[list[int]]:
    """For each part, where its variables are among the optimizer's."""
    trained = _compat.trained_variables(optimizer)
    positions = {id(backing(each)): position for position, each in enumerate(trained)}
    return [
        [positions.get(id(backing(each)), -1) for each in _compat.trained_variables(part)]
        for part in parts_of(optimizer)
    ]


def communicator_of(optimizer: Optimizer | None) -> Any:
    held = _compat.optimizers_in(optimizer) if optimizer else ()
    found = (getattr(each, "_communicator", None) for each in held)
    return next((each for each in found if each and not each.is_alone), None)


def exchanges_of(optimizer: Optimizer) -> list[Exchange]:
    return [each._exchange() for each in fused_in(optimizer)]


def with_own_state(optimizer: Optimizer) -> str | None:
    """The name of its exchange, if that keeps state which differs between replicas."""
    return next((each.name for each in exchanges_of(optimizer) if each.own_state), None)


def with_own_weights(*optimizers: Optimizer) -> list[Any]:
    """The fused ones among and inside them whose exchange lets the replicas' weights differ."""
    return [each for own in optimizers for each in fused_in(own) if each._exchange().own_weights]


def sharding_of(part: Optimizer) -> Sharding | None:
    return part._layout().sharding if is_fused(part) else None


def entries_of(optimizer: Optimizer, prefix: str = "optimizer") -> dict[str, Entry]:
    """The state of an optimizer and of all that it wraps, by its names in a checkpoint."""
    known: dict[int, Entry] = {}
    named = {}
    for depth, each in enumerate(_compat.optimizers_in(optimizer)):
        if is_fused(each):
            entries = each._state.entries if each.built else ()
        else:
            pairs = zip(
                _compat.trained_variables(each), _compat.stock_accumulators(each), strict=False
            )
            entries = [entry_of(accumulator_row(i, v), own) for i, (v, own) in enumerate(pairs)]
        known |= {id(entry.variable): entry for entry in entries}
        for entry in entries:
            if entry.row.is_named:
                named[f"{prefix}{depth}_{entry.row.name_on(0)}"] = entry
    positional = {
        f"{prefix}_{position}": known.get(id(backing(each))) or entry_of(Row(each.name), each)
        for position, each in enumerate(positional_state(optimizer))
    }
    return positional | named


def positional_state(optimizer: Optimizer) -> list[keras.Variable]:
    """Of the optimizer, and of all that it wraps."""
    states = (each._state for each in fused_in(optimizer))
    named = {id(each) for state in states for each in listed_of(state.entries)}
    return [each for each in optimizer.variables if id(each) not in named]


def derived_state(optimizer: Optimizer) -> list[tf.Variable]:
    """What a step reads of the assignments and the groups. `take_own_values` writes it anew."""
    states = (each._state for each in fused_in(optimizer))
    return [each for state in states for each in state.by_name(Saved.NEVER).values()]


def take_own_values(optimizer: Optimizer) -> None:
    """After its variables were overwritten one by one."""
    for each in fused_in(optimizer):
        each._state.take_own_values()


def settle(optimizer: Optimizer, resumes: bool | None = None) -> None:
    """Uses or drops the state that was loaded before the build."""
    for each in fused_in(optimizer):
        each._keeper.settle(resumes)


def forget_waiting_state(optimizer: Optimizer) -> None:
    for each in fused_in(optimizer):
        each._keeper.forget()


@contextlib.contextmanager
def shards_following_weights(optimizers: Iterable[Optimizer]) -> Iterator[None]:
    """Around a broadcast of the weights, which does not bring the shards that hold them."""
    sharded = [each for outer in optimizers for each in fused_in(outer) if each.shard_state]
    for each in sharded:
        each._follower.note()
    yield
    for each in sharded:
        each._follower.follow()


def start_afresh(optimizer: Optimizer) -> None:
    for each in fused_in(optimizer):
        loading.start_afresh(each._held())


def entry_of(row: Row, variable: Any) -> Entry:
    return Entry(row, backing(variable), copies_of(variable))


def slots_that_hold_the_rate(part: Optimizer) -> list[tf.Variable]:
    if is_fused(part):
        runs = part._layout().slot_runs
        names = {name for run in runs for name, slot in run.items() if slot.holds_rate}
        return [each.variable for each in part._state.entries if each.row.slot in names]
    if not isinstance(part, keras.optimizers.SGD | keras.optimizers.RMSprop):
        return []
    return [backing(slot) for slot in part.variables if slot.name.endswith("_momentum")]
