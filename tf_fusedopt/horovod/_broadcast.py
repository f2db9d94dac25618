"""Gives every rank the root's variables."""

from __future__ import annotations

import warnings
import weakref
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import Any, NoReturn

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._distribution import agreement, local_variables
from tf_fusedopt._distribution.exchange.rounds import ANCHOR, ROUND
from tf_fusedopt._distribution.optimizers import (
    communicator_of,
    derived_state,
    entries_of,
    parts_of,
    settle,
    sharding_of,
    shards_following_weights,
    start_afresh,
    take_own_values,
    with_own_weights,
)
from tf_fusedopt._state.table import Entry, Placement
from tf_fusedopt._state.variables import backing
from tf_fusedopt.horovod import _collectives
from tf_fusedopt.horovod._communicator import HorovodCommunicator, Options

# So that `broadcast_variables` can tell whose variables it has been given.
distributed_optimizers: weakref.WeakSet[keras.optimizers.Optimizer] = weakref.WeakSet()

# Horovod lacks these types. They travel as another of their size.
_STAND_INS = {tf.bfloat16: tf.float16, tf.uint32: tf.float32, tf.uint64: tf.int64}


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    inplace: bool = False,
) -> None:
    """Assigns the root's values to Keras or TensorFlow variables, eagerly or in a `tf.function`.

    Given a distributed optimizer's `variables`, it also sends the master weights and exclusions,
    and leaves each rank its own accumulators, residuals and local updates. Local variables are
    left out.

    Args:
        variables: The same list on every rank.
        root_rank: The rank whose values count.
        process_set: The ranks that take part.
        inplace: Has no effect.
    """
    given = [backing(variable) for variable in variables]
    broadcast_state(given, optimizers_among(given), root_rank, process_set)


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: hvd.ProcessSet = hvd.global_process_set,
) -> list[tf.Tensor]:
    """`broadcast_variables`, which also returns their new values. `name` has no effect."""
    given = list(variables)
    broadcast_variables(given, root_rank, process_set)
    return [tf.convert_to_tensor(each) for each in given]


def optimizers_among(variables: Sequence[tf.Variable]) -> list[keras.optimizers.Optimizer]:
    """The distributed ones whose `variables` are in the list, or whose round its weights are in."""
    owners = {id(backing(_compat.micro_step_of(each))): each for each in distributed_optimizers}
    for each in (each for each in with_own_weights(*distributed_optimizers) if each.built):
        owners |= {id(backing(w)): each for w in _compat.trained_variables(each)}
    found = (owners[key] for key in map(id, variables) if key in owners)
    return list({id(each): each for each in found}.values())


def broadcast_global_variables(root_rank: int) -> NoReturn:
    raise RuntimeError(
        "TensorFlow 2 has no global variables. Use `hvd.broadcast_variables`, or "
        "`hvd.callbacks.BroadcastGlobalVariablesCallback`."
    )


@_compat.unchecked_numerics()
def broadcast_state(
    variables: Sequence[tf.Variable],
    optimizers: Sequence[keras.optimizers.Optimizer],
    root_rank: int,
    process_set: hvd.ProcessSet,
) -> None:
    if root_rank not in process_set.ranks:
        raise ValueError(f"`root_rank` is {root_rank!r}, but the ranks are {process_set.ranks}.")
    if not process_set.included():
        return
    parts = list(dict.fromkeys(part for each in optimizers for part in parts_of(each)))
    for part in parts:
        settle(part)
        if tf.executing_eagerly():
            _restart_unless_all_have_shards(part, process_set)
    tables = [entries_of(optimizer).values() for optimizer in optimizers]
    placed = {id(entry.variable): entry.row.placement for table in tables for entry in table}
    placed |= dict.fromkeys(local_variables.ids_with_state(optimizers), Placement.REPLICA)
    held = {id(each): each for each in (*variables, *(e.variable for t in tables for e in t))}
    shared = [each for key, each in held.items() if placed.get(key) in (None, Placement.SHARED)]
    # Not while tracing, which one rank may do more often than another.
    if tf.executing_eagerly():
        diverging = [each for key, each in held.items() if placed.get(key) is Placement.DIVERGING]
        _require_same_list([*shared, *diverging], process_set)
    else:
        _collectives.turn().assign(True, read_value=False)
        shared += [each for part in parts for each in derived_state(part)]

    kept = {k: v for part in parts for k, v in _own_in_round(part, root_rank, process_set).items()}
    state = {id(entry.variable) for table in tables for entry in table}
    with shards_following_weights(optimizers):
        for variable in (each for each in shared if id(each) not in state):
            _take_roots(variable, kept.get(id(variable)), root_rank, process_set)
    for variable in (each for each in shared if id(each) in state):
        _take_roots(variable, kept.get(id(variable)), root_rank, process_set)
    for part in parts:
        table = list(entries_of(part).values())
        flags = {entry.row.role: entry.variable for entry in table if entry.row.index is None}
        for row, variable in ((each.row, each.variable) for each in table):
            if row.placement is Placement.DIVERGING:
                is_own = flags[row.diverged][row.index] if row.diverged else kept[id(variable)]
                _take_roots(variable, is_own, root_rank, process_set)
        _copy_shards_between_groups(part, table, root_rank)
        if tf.executing_eagerly():
            take_own_values(part)


def _restart_unless_all_have_shards(optimizer: Any, ranks: hvd.ProcessSet) -> None:
    """The root's step count with moments of 0 would give steps several times too long."""
    if (
        sharding_of(optimizer)
        and len(set(_collectives.share(int(optimizer.iterations), ranks))) > 1
    ):
        start_afresh(optimizer)
        warnings.warn(
            "Only some ranks have loaded their shard of the optimizer's state, so it starts afresh "
            "on all. To resume, use `hvd.callbacks.Checkpoint`, which saves every rank's.",
            stacklevel=2,
        )


def _take_roots(
    variable: tf.Variable, unless: tf.Tensor | None, root_rank: int, ranks: hvd.ProcessSet
) -> None:
    value = of_root(variable, root_rank, ranks)
    variable.assign(
        value if unless is None else tf.where(unless, variable, value), read_value=False
    )


def _own_in_round(optimizer: Any, root_rank: int, ranks: hvd.ProcessSet) -> dict[int, tf.Tensor]:
    """With local updates: whether each variable stays this rank's own, by its `id`.

    It does on a rank that is at the root's step, and that began the round with the root's weight.
    """

    def is_roots(variable: tf.Variable) -> tf.Tensor:
        return tf.reduce_all(variable == of_root(variable, root_rank, ranks))

    kept: dict[int, tf.Tensor] = {}
    for inner in (each for each in with_own_weights(optimizer) if each.built):
        rows: defaultdict[int | None, dict[str, Entry]] = defaultdict(dict)
        for entry in entries_of(inner).values():
            rows[entry.row.index][entry.row.role] = entry
        updates = rows[None][ROUND].variable
        in_step = is_roots(backing(_compat.micro_step_of(inner))) & is_roots(updates)
        for index, weight in enumerate(map(backing, _compat.trained_variables(inner))):
            began_alike = is_roots(weight)
            if anchor := rows[index].get(ANCHOR):
                began_alike = tf.where(updates > 0, is_roots(anchor.variable), began_alike)
            kept[id(weight)] = in_step & began_alike
            own = (e for e in rows[index].values() if e.row.placement is Placement.DIVERGING)
            kept |= {id(each.variable): kept[id(weight)] for each in own}
    return kept


def _copy_shards_between_groups(optimizer: Any, table: Sequence[Entry], root_rank: int) -> None:
    """Each group updates its own weights from its own copy of the state."""
    sharding, communicator = optimizer.built and sharding_of(optimizer), communicator_of(optimizer)
    if not sharding or not communicator or sharding.group_size == communicator.size:
        return
    _, across = communicator.groups_of(sharding.group_size)
    root = across.ranks[root_rank // sharding.group_size]
    for variable in (entry.variable for entry in table if entry.spans is not None):
        variable.assign(of_root(variable, root, across), read_value=False)


def of_root(variable: tf.Variable, root_rank: int, process_set: hvd.ProcessSet) -> tf.Tensor:
    sent = tf.reshape(variable, [-1])
    if variable.dtype in _STAND_INS:
        sent = tf.bitcast(sent, _STAND_INS[variable.dtype])
    if variable.shape.num_elements():
        options = {"root_rank": root_rank, "process_set": process_set}
        sent = _collectives.call(hvd.broadcast, sent, "tf_fusedopt_broadcast", **options)
    received = sent if sent.dtype == variable.dtype else tf.bitcast(sent, variable.dtype)
    return tf.reshape(received, variable.shape)


def _require_same_list(variables: Sequence[tf.Variable], process_set: hvd.ProcessSet) -> None:
    facts = {
        "the number of variables to broadcast": len(variables),
        **{f"variable {i}": f"{each.dtype.name} {each.shape}" for i, each in enumerate(variables)},
    }
    agreement.require_alike(HorovodCommunicator(Options(process_set)), facts)
