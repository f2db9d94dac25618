"""Restores the optimizer of a model that was saved in Keras's legacy `.h5` format."""

from __future__ import annotations

import warnings
from typing import Any

import h5py  # type: ignore[import-untyped]
import keras
import numpy as np

from tf_fusedopt._core.any_optimizer import exchange_with_replica_state

_ADVICE = "To resume exactly, save with `hvd.save_checkpoint`."


def optimizer_in(path: Any, model: keras.Model, custom_objects: dict[str, Any]) -> Any:
    """Rebuilds the model's optimizer with the file's state.

    The optimizer that Keras loads cannot train, as it is built without the layers' variables.
    """

    def unbuilt() -> Any:
        return keras.optimizers.deserialize(
            keras.optimizers.serialize(model.optimizer), custom_objects
        )

    optimizer = unbuilt()
    with h5py.File(path, "r") as file:
        group = file.get("optimizer_weights")
        values = [] if group is None else [np.asarray(group[name]) for name in _names_in(group)]
        # Keras 2 saves these values in another order, and without the learning rate.
        is_of_keras_3 = not _text(file.attrs.get("keras_version", "2")).startswith("2")
    if is_of_keras_3 and len(values) in (0, len(optimizer.variables)):
        return optimizer  # The file has no state beyond that of an unbuilt optimizer.
    if is_of_keras_3 and _try_to_load(optimizer, model, values):
        if exchange_with_replica_state(optimizer):
            warnings.warn(
                f"{path} holds the error feedback of one rank only. {_ADVICE}", stacklevel=3
            )
        return optimizer
    warnings.warn(
        f"The optimizer starts afresh: its state in {path} was saved by Keras 2, is only one "
        f"rank's shard, or belongs to other variables. {_ADVICE}",
        stacklevel=3,
    )
    return unbuilt()


def _try_to_load(optimizer: Any, model: keras.Model, values: list[np.ndarray]) -> bool:
    optimizer.build(model.trainable_weights)
    try:
        optimizer.set_weights(values)
    except ValueError:
        return False
    return True


def _names_in(group: h5py.Group) -> list[str]:
    """Returns the saved weights' names. Keras cuts a long list into numbered attributes."""
    keys = sorted(
        (key for key in group.attrs if key.startswith("weight_names")), key=_in_numeric_order
    )
    return [_text(name) for key in keys for name in group.attrs[key]]


def _in_numeric_order(key: str) -> tuple[int, str]:
    return len(key), key


def _text(value: str | bytes) -> str:
    return value.decode() if isinstance(value, bytes) else value
