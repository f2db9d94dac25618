"""Broadcasts weights and optimizer state from the root rank to all others.

An `Engine` holds a fused optimizer's state. Its "exchange" is how ranks communicate in an update.
Some exchanges, such as local updates (local SGD), let the ranks' values diverge, and a broadcast
may keep those. A "local" variable is one that each rank trains alone. It is never broadcast.
"""

from __future__ import annotations

import warnings
import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NoReturn

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from tf_fusedopt._compat import (
    keras_internals,
    tf_internals,
)
from tf_fusedopt._core import local_variables
from tf_fusedopt._core.any_optimizer import (
    engines_in,
    state_tensors_in,
    with_replica_weights,
)
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._distributed import first_step
from tf_fusedopt._saving import resuming
from tf_fusedopt._state.specs import Placement, Saved
from tf_fusedopt._state.variables import backing
from tf_fusedopt.horovod import _collectives
from tf_fusedopt.horovod._communicator import HorovodCommunicator, Options

# So that `broadcast_variables` can tell whose variables it has been given.
distributed_optimizers: weakref.WeakSet[keras.optimizers.Optimizer] = weakref.WeakSet()

# Horovod lacks these dtypes, so each is bitcast to another of the same size.
_WIRE_DTYPES = {tf.bfloat16: tf.float16, tf.uint32: tf.float32, tf.uint64: tf.int64}


def broadcast_variables(
    variables: Iterable[Any],
    root_rank: int,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    inplace: bool = False,
) -> None:
    """Assigns the root's values to Keras or TensorFlow variables, eagerly or in a `tf.function`.

    Given a distributed optimizer's `variables`, it also sends the master weights and the
    exclusions from weight decay. Each rank keeps its own gradient accumulators, error feedback and
    unsynchronized `LocalUpdates` steps, and any variables that it trains alone.

    Example:
        hvd.broadcast_variables(model.variables + model.optimizer.variables, root_rank=0)

    Args:
        variables: The same list on every rank.
        root_rank: The rank whose values count.
        process_set: The ranks that take part.
        inplace: Has no effect.
    """
    tf_variables = [backing(variable) for variable in variables]
    broadcast_state(tf_variables, optimizers_among(tf_variables), root_rank, process_set)


def broadcast_(
    variables: Iterable[Any],
    root_rank: int,
    name: str | None = None,
    process_set: hvd.ProcessSet = hvd.global_process_set,
) -> list[tf.Tensor]:
    """Calls `broadcast_variables`, and returns the new values. `name` has no effect.

    Example:
        values = hvd.broadcast_(model.weights, root_rank=0)
    """
    listed = list(variables)
    broadcast_variables(listed, root_rank, process_set)
    return [tf.convert_to_tensor(variable) for variable in listed]


def optimizers_among(variables: Sequence[tf.Variable]) -> list[keras.optimizers.Optimizer]:
    """The distributed optimizers whose `variables` are in the list.

    An optimizer with local updates is also found if the list has a weight that it trains.
    """
    # An optimizer is recognized by its step counter.
    owners = {
        id(backing(keras_internals.micro_step_of(optimizer))): optimizer
        for optimizer in distributed_optimizers
    }
    for engine in with_replica_weights(*distributed_optimizers):
        owners |= {id(backing(weight)): engine.optimizer for weight in engine.live_state().trained}
    found = (owners[key] for key in map(id, variables) if key in owners)
    return list({id(optimizer): optimizer for optimizer in found}.values())


def broadcast_global_variables(root_rank: int) -> NoReturn:
    """Always raises, as TensorFlow 2 has no global variables. Name the variables instead.

    Example:
        hvd.broadcast_variables(model.variables, root_rank=0)
    """
    raise RuntimeError(
        "TensorFlow 2 has no global variables. Use `hvd.broadcast_variables`, or "
        "`hvd.callbacks.BroadcastGlobalVariablesCallback`."
    )


@tf_internals.unchecked_numerics()
def broadcast_state(
    variables: Sequence[tf.Variable],
    optimizers: Sequence[keras.optimizers.Optimizer],
    root_rank: int,
    process_set: hvd.ProcessSet,
) -> None:
    """Gives all ranks the root's `variables`, and the optimizers' state that ranks share."""
    if root_rank not in process_set.ranks:
        raise ValueError(
            f"`root_rank` is {root_rank!r}, but must be one of the ranks that take part: "
            f"{process_set.ranks}."
        )
    if not process_set.included():
        return
    engines = list(dict.fromkeys(engines_in(*optimizers)))
    for engine in engines:
        engine.restore.settle()  # Keeps or drops any loaded state that is still pending.
        if tf.executing_eagerly():
            _restart_unless_all_have_shards(engine, process_set)
    state = {
        id(tensor.variable): tensor
        for optimizer in optimizers
        for tensor in state_tensors_in(optimizer)
    }
    local_ids = local_variables.ids_with_state(optimizers)
    not_weights = state.keys() | local_ids
    weights = list(
        {
            id(variable): variable for variable in variables if id(variable) not in not_weights
        }.values()
    )

    def state_with(placement: Placement) -> list[tf.Variable]:
        tensors = (tensor for key, tensor in state.items() if key not in local_ids)
        return [tensor.variable for tensor in tensors if tensor.spec.placement is placement]

    shared, diverging = state_with(Placement.REPLICATED), state_with(Placement.DIVERGING)
    # The ranks compare their lists only eagerly, as one rank may trace more often than another.
    if tf.executing_eagerly():
        _require_same_list([*weights, *shared, *diverging], process_set)
    else:
        # This write puts the traced broadcast in order with other collectives.
        _collectives.ordering_variable().assign(True, read_value=False)
        shared += [variable for engine in engines for variable in _derived_state(engine)]

    def matches_root(variable: tf.Variable) -> tf.Tensor:
        return tf.reduce_all(variable == broadcast_from_root(variable, root_rank, process_set))

    def assign_from_root(chosen: Iterable[tf.Variable]) -> None:
        for variable in chosen:
            value = broadcast_from_root(variable, root_rank, process_set)
            if id(variable) in kept:
                value = tf.where(kept[id(variable)], variable, value)
            variable.assign(value, read_value=False)

    kept: dict[int, tf.Tensor] = {}
    for engine in engines:
        kept |= _kept_by(engine, matches_root)
    # Sharded state may hold copies of the weights, such as master weights, and is not broadcast.
    # The trackers reset those copies for each weight that the broadcast changes.
    trackers = [engine.weight_tracker for engine in engines if engine.layout().sharding]
    for tracker in trackers:
        tracker.note()
    assign_from_root(weights)
    for tracker in trackers:
        tracker.follow()
    assign_from_root([*shared, *diverging])
    for engine in engines:
        _copy_shards_between_groups(engine, root_rank)
        if tf.executing_eagerly():
            engine.state.reload_in_place()


def _derived_state(engine: Engine) -> list[tf.Variable]:
    """Returns the state that is never saved, as it is derived from the optimizer's settings.

    An eager broadcast computes it anew, so only a traced one sends it.
    """
    tensors = engine.state.tensors.values()
    return [tensor.variable for tensor in tensors if tensor.spec.saved is Saved.NEVER]


def _restart_unless_all_have_shards(engine: Engine, ranks: hvd.ProcessSet) -> None:
    """Resets a sharded optimizer on all ranks if only some have loaded their state.

    The root's step count with moments of 0 would give steps several times too long.
    """
    if not engine.layout().sharding:
        return
    if len(set(_collectives.all_gather_json(int(engine.optimizer.iterations), ranks))) > 1:
        resuming.start_afresh(engine.run())
        warnings.warn(
            "Only some ranks have loaded their shard of the optimizer's state, so the optimizer "
            "starts afresh on all ranks. To resume, use `hvd.callbacks.Checkpoint`, which saves "
            "every rank's shard.",
            stacklevel=2,
        )


def _kept_by(
    engine: Engine, matches_root: Callable[[tf.Variable], tf.Tensor]
) -> dict[int, tf.Tensor]:
    """Maps the `id` of each variable that may diverge to whether this rank keeps its own value."""
    if not engine.is_built:
        return {}
    exchange, replica = engine.algorithm.exchange(), engine.state.replicas[0]
    by_index = exchange.kept_in_broadcast(replica, matches_root)
    kept = {
        id(tensor.variable): by_index[tensor.spec.index]
        for tensor in engine.state.tensors.values()
        if tensor.spec.placement is Placement.DIVERGING and tensor.spec.index in by_index
    }
    if exchange.has_replica_weights:
        kept |= {id(replica.parameters[index].weight): keeps for index, keeps in by_index.items()}
    return kept


def _copy_shards_between_groups(engine: Engine, root_rank: int) -> None:
    """Sends the shards of the root's group of ranks to the other groups.

    With `shard_group_size`, each group of that many ranks holds one whole copy of the state.
    """
    sharding, communicator = engine.built and engine.built.layout.sharding, engine.communicator
    if not sharding or not isinstance(communicator, HorovodCommunicator):
        return
    if sharding.group_size == communicator.size:
        return
    _, same_shard = communicator.groups_of(sharding.group_size)
    root = same_shard.ranks[root_rank // sharding.group_size]
    for tensor in engine.state.tensors.values():
        if tensor.spec.is_sharded:
            tensor.variable.assign(
                broadcast_from_root(tensor.variable, root, same_shard), read_value=False
            )


def broadcast_from_root(
    variable: tf.Variable, root_rank: int, process_set: hvd.ProcessSet
) -> tf.Tensor:
    """Returns the root rank's value of `variable`. All ranks of the set must call it."""
    sent = tf.reshape(variable, [-1])
    if variable.dtype in _WIRE_DTYPES:
        sent = tf.bitcast(sent, _WIRE_DTYPES[variable.dtype])
    if variable.shape.num_elements():
        sent = _collectives.call(
            hvd.broadcast,
            sent,
            "tf_fusedopt_broadcast",
            root_rank=root_rank,
            process_set=process_set,
        )
    received = sent if sent.dtype == variable.dtype else tf.bitcast(sent, variable.dtype)
    return tf.reshape(received, variable.shape)


def _require_same_list(variables: Sequence[tf.Variable], process_set: hvd.ProcessSet) -> None:
    facts = {
        "the number of variables to broadcast": len(variables),
        **{
            f"variable {i}": f"{variable.dtype.name} {variable.shape}"
            for i, variable in enumerate(variables)
        },
    }
    first_step.require_alike(HorovodCommunicator(Options(process_set)), facts)
