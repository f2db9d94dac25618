"""All that `tf_fusedopt.horovod` knows of an optimizer, fused or stock."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._exchange.communicator import Communicator
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.hyperparameters import is_source
from tf_fusedopt._optimizers.wrappers import fused_in
from tf_fusedopt._state import loading
from tf_fusedopt._state.layout import ACCUMULATOR, COUNTS, accumulator_row
from tf_fusedopt._state.listing import listed_of
from tf_fusedopt._state.shards import Sharding
from tf_fusedopt._state.table import Entry, Row, Saved
from tf_fusedopt._state.variables import backing

Optimizer: TypeAlias = keras.optimizers.Optimizer


def innermost(optimizer: Optimizer) -> Optimizer:
    return getattr(optimizer, "inner_optimizer", optimizer)


def communicator_of(optimizer: Optimizer | None) -> Any:
    held = _compat.optimizers_in(optimizer) if optimizer else ()
    return next(filter(None, (getattr(each, "_communicator", None) for each in held)), None)


def connected(optimizer: Optimizer, communicator: Communicator) -> Optimizer:
    """`optimizer`, or one in its place, with the replicas of `communicator`."""
    if not (optimizer.built and sharding_of(optimizer)):
        optimizer._communicator = communicator
        return optimizer
    # It was built as a world of one, and keeps only this rank's shard of that.
    sharded = connected(_successor_of(optimizer), communicator)
    sharded.build(_compat.trained_variables(optimizer))
    sharded._keeper.load_now(optimizer._keeper.saved())
    return sharded


def sharding_of(optimizer: Optimizer) -> Sharding | None:
    inner = innermost(optimizer)
    return inner._layout().sharding if isinstance(inner, FusedOptimizer) else None


def entries_of(optimizer: Optimizer, prefix: str = "optimizer") -> dict[str, Entry]:
    """The state of an optimizer and of all that it wraps, by its names in a checkpoint."""
    known: dict[int, Entry] = {}
    named = {}
    for depth, each in enumerate(_compat.optimizers_in(optimizer)):
        if isinstance(each, FusedOptimizer):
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


def start_afresh(optimizer: Optimizer) -> None:
    for each in fused_in(optimizer):
        loading.start_afresh(each._held())


def entry_of(row: Row, variable: Any) -> Entry:
    return Entry(row, backing(variable), [backing(variable)])


def slots_that_hold_the_rate(optimizer: Optimizer) -> list[tf.Variable]:
    inner = innermost(optimizer)
    is_stock = isinstance(inner, keras.optimizers.SGD | keras.optimizers.RMSprop)
    if not getattr(inner, "_MOMENTUM_HOLDS_THE_RATE", is_stock):
        return []
    return [backing(slot) for slot in inner.variables if slot.name.endswith("_momentum")]


def with_window(optimizer: Optimizer, steps: int, sums: bool) -> Optimizer:
    """`optimizer`, or one in its place, accumulating so many micro-steps."""
    window: dict[str, Any] = {"gradient_accumulation_steps": steps}
    if isinstance(optimizer, FusedOptimizer):
        window["accumulation_reduction"] = "sum" if sums else "mean"
    if not optimizer.built or any(each.name.endswith(ACCUMULATOR) for each in optimizer.variables):
        for name, value in window.items():
            setattr(optimizer, name, value)
        return optimizer
    # Accumulators lie in the middle of the state, so a built optimizer cannot gain them.
    new = _successor_of(optimizer, **window)
    new.build(_compat.trained_variables(optimizer))
    for target, source in zip(_outside_windows(new), _outside_windows(optimizer), strict=True):
        target.variable.assign(source.variable)
    take_own_values(new)
    _compat.micro_step_of(new).assign(optimizer.iterations * steps)
    return new


def _successor_of(optimizer: Optimizer, **changes: Any) -> Optimizer:
    """An unbuilt copy, which the user's groups and hyperparameters' variables still steer."""
    config = optimizer.get_config()
    sources = {name: own for name in config if is_source(own := vars(optimizer).get(name))}
    new = type(optimizer).from_config(config | sources | changes)
    _compat.copy_stock_exclusions(optimizer, new)
    if isinstance(optimizer, FusedOptimizer):
        new._groups, new._exclusions = optimizer._groups, optimizer._exclusions
        new._keeper.model = optimizer._keeper.model
    return new


def _outside_windows(optimizer: Optimizer) -> Sequence[Entry]:
    entries = entries_of(optimizer).values()
    return [each for each in entries if each.row.role not in (ACCUMULATOR, COUNTS.role, "marks")]
