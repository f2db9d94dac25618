"""Treats fused optimizers, Keras's built-in ones and their wrappers alike.

An `Engine` is the object inside a fused optimizer that holds its state. A communicator runs the
collectives between replicas, like a process group. An exchange decides what they send. The "parts"
of an optimizer are those that update weights: itself, or the optimizers inside its wrappers.
"""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt._compat import keras_internals
from tf_fusedopt._compat.keras_internals import Optimizer
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._core.optimizer import FusedOptimizer, engine_of
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._saving.state_dict import LiveState
from tf_fusedopt._state.layout import accumulator_spec
from tf_fusedopt._state.shards import Sharding
from tf_fusedopt._state.specs import StateTensor
from tf_fusedopt._state.variables import backing

_COMMUNICATOR = "_communicator"  # The attribute that holds a built-in optimizer's communicator.


def is_fused(optimizer: Any) -> bool:
    return isinstance(optimizer, FusedOptimizer)


def engines_in(*optimizers: Optimizer | None) -> list[Engine]:
    """The engines of the fused optimizers among `optimizers`, and inside their wrappers."""
    nested = (inner for outer in optimizers for inner in keras_internals.optimizers_in(outer))
    return [engine_of(optimizer) for optimizer in nested if is_fused(optimizer)]


def may_hold_fused(optimizer: Any) -> bool:
    """Whether it is or wraps a fused optimizer, or may do so once it is built.

    A `MultiOptimizer` that picks optimizers with a function lists none until it is built.
    """
    nested = keras_internals.optimizers_in(optimizer)
    return any(is_fused(inner) or getattr(inner, "optimizers", None) == [] for inner in nested)


def innermost(optimizer: Optimizer) -> Optimizer:
    """The optimizer without its loss-scale wrapper."""
    return getattr(optimizer, "inner_optimizer", optimizer)


def is_multi(optimizer: Optimizer) -> bool:
    """Whether it is a `MultiOptimizer`, which older releases of Keras lack."""
    return hasattr(optimizer, "optimizers")


def parts_of(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizers that update weights: this one, or those inside its wrappers."""
    inner = innermost(optimizer)
    return list(inner.optimizers) if is_multi(inner) else [inner]


def trained_by_parts(optimizer: Optimizer) -> list[list[int]]:
    """For each part, the positions of its variables among the optimizer's, or -1 if absent."""
    trained = keras_internals.trained_variables(optimizer)
    positions = {id(backing(variable)): position for position, variable in enumerate(trained)}
    return [
        [
            positions.get(id(backing(variable)), -1)
            for variable in keras_internals.trained_variables(part)
        ]
        for part in parts_of(optimizer)
    ]


def communicator_of(optimizer: Optimizer | None) -> Communicator | None:
    """The communicator of the optimizer or of one that it wraps, if it is distributed."""
    for nested in keras_internals.optimizers_in(optimizer) if optimizer else ():
        found = (
            engine_of(nested).communicator if is_fused(nested) else vars(nested).get(_COMMUNICATOR)
        )
        if found and not found.is_alone:
            return found
    return None


def set_communicator(optimizer: Optimizer, communicator: Communicator) -> None:
    if is_fused(optimizer):
        engine_of(optimizer).communicator = communicator
    else:
        vars(optimizer)[_COMMUNICATOR] = communicator


def exchange_with_replica_state(optimizer: Optimizer) -> str | None:
    """The name of the optimizer's exchange, if that keeps per-replica state."""
    exchanges = (engine.algorithm.exchange() for engine in engines_in(optimizer))
    return next((exchange.name for exchange in exchanges if exchange.has_replica_state), None)


def with_replica_weights(*optimizers: Optimizer) -> list[Engine]:
    """The engines whose exchange lets the replicas' weights differ."""
    engines = engines_in(*optimizers)
    return [engine for engine in engines if engine.algorithm.exchange().has_replica_weights]


def sharding_of(part: Optimizer) -> Sharding | None:
    return engine_of(part).layout().sharding if is_fused(part) else None


def live_state_of(optimizer: Optimizer) -> LiveState:
    """The optimizer's own state, without that of any optimizer which it wraps."""
    if is_fused(optimizer):
        return engine_of(optimizer).live_state()
    trained = keras_internals.trained_variables(optimizer)
    accumulators = [
        StateTensor.around(accumulator, accumulator_spec(index, trained[index]))
        for index, accumulator in enumerate(keras_internals.accumulators_of(optimizer))
    ]
    return LiveState.of(keras_internals.own_variables(optimizer), accumulators, trained)


def state_tensors_in(optimizer: Optimizer) -> list[StateTensor]:
    """The saved tensors of the optimizer, and of the optimizers that it wraps."""
    states = map(live_state_of, keras_internals.optimizers_in(optimizer))
    return [tensor for state in states for tensor in state.saved_tensors.values()]


def keras_state_of(optimizer: Optimizer) -> list[keras.Variable]:
    """The part of `optimizer.variables` that Keras's built-in optimizers would have too."""
    states = map(live_state_of, keras_internals.optimizers_in(optimizer))
    keras_ids = {id(variable) for state in states for variable in state.keras_order.values()}
    return [variable for variable in optimizer.variables if id(variable) in keras_ids]


def slots_that_hold_the_learning_rate(part: Optimizer) -> list[tf.Variable]:
    """The slots that sum steps already multiplied by the learning rate, such as SGD's momentum."""
    if is_fused(part):
        tensors = engine_of(part).state.tensors.values()
        return [tensor.variable for tensor in tensors if tensor.spec.holds_rate]
    if not isinstance(part, keras.optimizers.SGD | keras.optimizers.RMSprop):
        return []
    return [backing(slot) for slot in part.variables if slot.name.endswith("_momentum")]
