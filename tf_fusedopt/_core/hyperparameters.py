"""Stores an optimizer's hyperparameters so that a traced step sees later changes.

Plain numbers lie in one variable, which each assignment rewrites. A hyperparameter that is a
variable, a callable or a schedule is called a "source": each step reads or calls it.
"""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.interface import Hyperparameters
from tf_fusedopt._state.specs import Saved, StateSpec

ROLE = "hyperparameters"  # The name of that variable in the optimizer's state.


def is_dynamic(value: Any) -> bool:
    return isinstance(value, keras.Variable | tf.Variable) or callable(value)


def is_set(value: Any) -> bool:
    return is_dynamic(value) or bool(value)


def flags_in(values: Mapping[str, Any]) -> dict[str, Any]:
    """The values that a traced step holds as constants. Real values are all floats."""
    return {name: value for name, value in values.items() if isinstance(value, int | str | tuple)}


def numbers_in(values: Mapping[str, Any], names: Sequence[str]) -> np.ndarray:
    """The values of `names` as an array, with 0 for each that is not a number."""
    ordered = map(values.get, names)
    return np.array([x if isinstance(x, int | float) else 0 for x in ordered], np.float64)


def spec_for(values: Mapping[str, Any]) -> StateSpec:
    initial = numbers_in(values, list(values))
    return StateSpec(
        ROLE, shape=initial.shape, dtype=tf.float64, initial=initial, saved=Saved.NEVER
    )


def read(
    values: Mapping[str, Any], names: Sequence[str], stored: tf.Variable, micro_step: Any
) -> Hyperparameters:
    numbers = Hyperparameters(names, stored.read_value(), flags_in(values))
    from_sources = {
        name: scalar_from(name, value, micro_step)
        for name, value in values.items()
        if is_dynamic(value)
    }
    return numbers.replace(**from_sources) if from_sources else numbers


def scalar_from(name: str, source: Any, micro_step: Any) -> tf.Tensor:
    """Evaluates a source. A schedule gets `micro_step`, Keras's count of calls of `apply`."""
    if isinstance(source, keras.optimizers.schedules.LearningRateSchedule):
        source = source(micro_step)
    elif callable(source):
        source = source()
    value = tf.convert_to_tensor(source, dtype_hint=tf.float64)
    if value.shape.num_elements() not in (1, None):
        raise ValueError(f"`{name}` must give a scalar, but gave shape {value.shape}.")
    return value if value.shape.rank == 0 else tf.reshape(value, [])


def serialize(value: Any) -> Any:
    """Serializes as Keras does a learning rate: a variable becomes its present number."""
    if callable(value):
        return keras.saving.serialize_keras_object(value)
    if not is_dynamic(value):
        return value
    with tf.init_scope():
        return float(np.reshape(value.numpy(), []))
