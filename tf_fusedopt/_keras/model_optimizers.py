"""Finds the optimizers that a model holds, and builds them or the model where needed.

An `Engine` is the object inside a fused optimizer that holds its state. A communicator runs the
collectives between replicas, like a process group.
"""

from __future__ import annotations

import functools
import operator
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras

from tf_fusedopt._compat import (
    keras_internals,
)
from tf_fusedopt._compat.keras_internals import Optimizer
from tf_fusedopt._core.any_optimizer import communicator_of, engines_in
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._distributed import world
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._state.variables import backing

COMPILED = "optimizer"  # The attribute that holds the optimizer given to `compile`.
_COMPILED_IN_ANY_LAYER = re.compile(rf"(layer_\d+\.)?{COMPILED}")


class Attribute(NamedTuple):
    """An optimizer that a model or layer holds, with a function that puts another in its place."""

    name: str  # Uses the layer's position, as the layer's own name may differ between processes.
    optimizer: Optimizer
    replace: Callable[[Optimizer], None]


def attributes_in(model: keras.Model) -> Iterator[Attribute]:
    """The optimizers in attributes of the model and its layers, also in lists, tuples and dicts."""
    for number, layer in enumerate(keras_internals.all_layers(model)):
        prefix = f"layer_{number}." if number else ""
        for name in sorted(vars(layer), key=lambda name: (name != COMPILED, name)):
            # Skips TensorFlow's `_self_*` bookkeeping, which also lists replaced optimizers.
            if not name.startswith("_self_"):
                replace = functools.partial(setattr, layer, name)
                yield from _attributes(prefix + name, vars(layer)[name], replace)


def _attributes(name: str, value: Any, replace: Callable[[Any], None]) -> Iterator[Attribute]:
    if isinstance(value, keras.optimizers.Optimizer):
        yield Attribute(name, value, replace)
    elif isinstance(value, tuple):
        items, rebuild = list(value), getattr(value, "_make", tuple)  # A namedtuple stays one.
        for item_name, optimizer, put in _attributes(name, items, replace):
            yield Attribute(item_name, optimizer, _and_then(put, lambda: replace(rebuild(items))))
    elif isinstance(value, list | dict):
        for key, item in list(value.items() if isinstance(value, dict) else enumerate(value)):
            if isinstance(item, keras.optimizers.Optimizer | list | tuple | dict):
                set_item = functools.partial(operator.setitem, value, key)
                yield from _attributes(f"{name}.{key}", item, set_item)


def _and_then(first: Callable[[Any], None], then: Callable[[], None]) -> Callable[[Any], None]:
    def both(value: Any) -> None:
        first(value)
        then()

    return both


def optimizers_of(model: keras.Model) -> dict[str, Optimizer]:
    """The model's optimizers by name: each once, and none that another of them wraps."""
    attributes = list(attributes_in(model))
    seen = {
        id(inner)
        for attribute in attributes
        for inner in keras_internals.optimizers_in(attribute.optimizer)[1:]
    }
    found = {}
    for name, optimizer, _ in attributes:
        if id(optimizer) not in seen:
            seen.add(id(optimizer))
            found[name] = optimizer
    return found


def stepped_by_fit(model: keras.Model) -> dict[str, Optimizer]:
    """The optimizers that `fit` steps, as far as that is known without running `train_step`."""
    present = optimizers_of(model)
    if type(model).train_step is keras.Model.train_step:
        return {name: optimizer for name, optimizer in present.items() if name == COMPILED}
    # An optimizer that `compile` has set may be Keras's unused default, or a pretrained layer's.
    stepped = {
        name: optimizer
        for name, optimizer in present.items()
        if _was_distributed(optimizer) or not _COMPILED_IN_ANY_LAYER.fullmatch(name)
    }
    return stepped or present


def trainers_of(model: keras.Model) -> list[Optimizer]:
    """`model.optimizer`, and the others that a `train_step` of the model's own may use."""
    compiled = getattr(model, COMPILED, None)
    trainers = [] if compiled is None else [compiled]
    if type(model).train_step is not keras.Model.train_step:
        trainers += (
            optimizer for optimizer in stepped_by_fit(model).values() if optimizer is not compiled
        )
    return trainers


def engines_of(model: keras.Model) -> list[Engine]:
    """The engines of the fused optimizers among and inside `trainers_of(model)`."""
    return engines_in(*trainers_of(model))


def _was_distributed(optimizer: Optimizer) -> bool:
    """Whether the user distributed this optimizer, as with `hvd.DistributedOptimizer`.

    A strategy, which alone splits the global batch, does not count: it distributes every optimizer.
    """
    communicator = communicator_of(optimizer)
    return communicator is not None and not communicator.splits_global_batch


def has_single_optimizer(model: keras.Model) -> bool:
    """Whether `model.optimizer` can be taken to train all the trainable weights."""
    return list(stepped_by_fit(model)) == [COMPILED]


def communicator_in(model: keras.Model) -> Communicator | None:
    """The communicator of the model's optimizers, if they have replicas."""
    return next(filter(None, map(communicator_of, stepped_by_fit(model).values())), None)


def world_of(model: keras.Model) -> Communicator:
    """The optimizers' communicator, or else that of the strategy or a launcher such as Horovod."""
    return communicator_in(model) or world.around(model.distribute_strategy)


def positions_of(variables: Sequence[Any], model: keras.Model) -> list[int | None]:
    """Each variable's position in `model.weights`, or None if it is not there."""
    positions = {id(backing(weight)): position for position, weight in enumerate(model.weights)}
    return [positions.get(id(backing(variable))) for variable in variables]


def trained_positions(optimizer: Optimizer, model: keras.Model) -> list[int | None] | None:
    return (
        positions_of(keras_internals.trained_variables(optimizer), model)
        if optimizer.built
        else None
    )


def build_at(optimizer: Optimizer, positions: Sequence[int | None], model: keras.Model) -> None:
    """Builds the optimizer for these positions in `model.weights`, unless one is missing."""
    weights = dict(enumerate(model.weights))
    chosen = [weights[position] for position in positions if position in weights]
    if len(chosen) == len(positions):
        build(optimizer, chosen)


def build(optimizer: Optimizer, variables: Sequence[Any]) -> None:
    if not optimizer.built:
        with keras_internals.in_strategy_of(optimizer):
            optimizer.build(variables)


def has_all_weights(model: keras.Model) -> bool:
    """Whether the model has created all its weights. Built optimizers are taken as proof."""
    stepped = stepped_by_fit(model).values()
    return (bool(stepped) and all(optimizer.built for optimizer in stepped)) or _is_complete(model)


def _is_complete(model: keras.Layer) -> bool:
    # Checks each layer that has its own `build`. The `built` flag of a model without one may be
    # set before its layers are built, or never.
    default_builds = keras.Layer.build, keras.Model.build
    return all(
        layer.built or type(layer).build in default_builds
        for layer in keras_internals.all_layers(model)
    )


def build_record(model: keras.Layer) -> dict[str, Any] | list[Any]:
    """The shapes that the model was built for, or its layers' if it is never called itself."""
    return model.get_build_config() or list(map(build_record, getattr(model, "layers", ())))


def build_from_record(model: keras.Layer, record: dict[str, Any] | list[Any]) -> None:
    if _is_complete(model):
        return
    if isinstance(record, dict):
        model.build_from_config(record)
    else:
        for layer, layer_record in zip(getattr(model, "layers", ()), record, strict=False):
            build_from_record(layer, layer_record)
