"""Makes an existing optimizer distributed, or makes it accumulate gradients.

A built optimizer cannot always be changed in place. A clone with its state is then returned. A
communicator runs the collectives between replicas, like a process group.
"""

from __future__ import annotations

import dataclasses
from typing import Any

from tf_fusedopt._compat import keras_internals
from tf_fusedopt._compat.keras_internals import Optimizer
from tf_fusedopt._core.any_optimizer import is_fused, live_state_of, set_communicator, sharding_of
from tf_fusedopt._core.hyperparameters import is_dynamic
from tf_fusedopt._core.optimizer import engine_of
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._saving import file_format, loading
from tf_fusedopt._state.layout import ACCUMULATOR


def require_shardable(optimizer: Optimizer, communicator: Communicator) -> None:
    """Raises if `with_communicator` could not shard the optimizer's state."""
    if optimizer.built and sharding_of(optimizer):
        engine_of(optimizer).layout(communicator=communicator)


def with_communicator(optimizer: Optimizer, communicator: Communicator) -> Optimizer:
    if not (optimizer.built and sharding_of(optimizer)):
        set_communicator(optimizer, communicator)
        return optimizer
    # It was built for a single process. The clone keeps only this rank's shard of that state.
    clone = _clone_of(optimizer)
    set_communicator(clone, communicator)
    clone.build(keras_internals.trained_variables(optimizer))
    engine_of(clone).restore.load_state_dict(engine_of(optimizer).restore.state_dict())
    return clone


def with_accumulation(optimizer: Optimizer, steps: int, sums: bool) -> Optimizer:
    """The optimizer, or a clone, that accumulates `steps` gradients: their sum, or their mean."""
    arguments: dict[str, Any] = {"gradient_accumulation_steps": steps}
    if is_fused(optimizer):
        arguments["accumulation_reduction"] = "sum" if sums else "mean"
    source = live_state_of(optimizer)
    has_accumulators = any(tensor.spec.role == ACCUMULATOR for tensor in source.tensors.values())
    if not optimizer.built or has_accumulators:
        for name, value in arguments.items():
            setattr(optimizer, name, value)
        return optimizer

    # Accumulators lie in the middle of `optimizer.variables`, so a built optimizer cannot add them.
    clone = _clone_of(optimizer, **arguments)
    clone.build(source.trained)
    tensors = live_state_of(clone).saved_tensors
    targets = {name: tensor for name, tensor in tensors.items() if tensor.spec.role != ACCUMULATOR}
    # Match the old state to the clone's by position in Keras's order, leaving out the accumulators.
    saved = source.state_dict()
    positions = {name: str(i) for i, name in enumerate(source.keras_order)}
    numbered = {positions.get(key, key): tensor for key, tensor in saved.tensors.items()}
    order = [name for name in live_state_of(clone).keras_order if name in targets]
    saved = file_format.named_in_order(dataclasses.replace(saved, tensors=numbered), order)
    loading.plan_load(targets.values(), saved, loading.VariableMatch.in_order(source.trained)).run()
    keras_internals.micro_step_of(clone).assign(optimizer.iterations * steps)
    return clone


def _clone_of(optimizer: Optimizer, **changes: Any) -> Optimizer:
    """An unbuilt clone that shares the parameter groups and the hyperparameters' variables."""
    config = optimizer.get_config()
    values = engine_of(optimizer).config.values if is_fused(optimizer) else vars(optimizer)
    variables_and_callables = {
        name: values[name] for name in config if is_dynamic(values.get(name))
    }
    clone = type(optimizer).from_config(config | variables_and_callables | changes)
    if is_fused(optimizer):
        engine_of(clone).groups = engine_of(optimizer).groups
        engine_of(clone).model = engine_of(optimizer).model
    else:
        keras_internals.copy_exclusions(optimizer, clone)
    return clone
