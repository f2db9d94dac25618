"""Gives an optimizer replicas or a window after its construction, or makes one in its place."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from tf_fusedopt import _compat
from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.optimizers import Optimizer, entries_of, sharding_of, take_own_values
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._optimizer.hyperparameters import is_source
from tf_fusedopt._state.layout import ACCUMULATOR, COUNTS
from tf_fusedopt._state.table import Entry


def require_fit(optimizer: Optimizer, communicator: Communicator) -> None:
    """Raises if `connected` could not cut its shards."""
    if optimizer.built and sharding_of(optimizer):
        with _compat.overridden(optimizer, _communicator=communicator):
            sharding_of(optimizer)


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
