"""Treats Keras's variables, TensorFlow's and a strategy's mirrored ones alike."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.low_precision import MirroredLowPrecision
from tf_fusedopt._compat import (
    tf_internals,
)


def path_of(variable: Any) -> str:
    return getattr(variable, "path", None) or variable.name


def is_overwritten(variable: Any) -> bool:
    return getattr(variable, "overwrite_with_gradient", False)


def is_named_as_a_table(variable: Any) -> bool:
    """Guesses from Keras's names whether it is an embedding table, before any gradient shows it."""
    return variable.name == "embeddings"


def may_be_a_table(variable: Any) -> bool:
    """Guesses more loosely: it rules out only the names of Keras's usual dense weights."""
    return not variable.name.endswith(("kernel", "bias", "gamma", "beta"))


def backing(variable: Any) -> tf.Variable:
    return variable.value if isinstance(variable, keras.Variable) else variable


def copies_of(variable: Any) -> tuple[tf.Variable, ...]:
    """The plain `tf.Variable` of each replica in this process."""
    variable = backing(variable)
    if isinstance(variable, tf.distribute.DistributedValues):
        return variable.distribute_strategy.experimental_local_results(variable)
    return variable.copies if isinstance(variable, MirroredLowPrecision) else (variable,)


@tf_internals.unchecked_numerics()
def value_of(variable: Any) -> np.ndarray:
    """The first replica's value, also while a function is being traced."""
    with tf.init_scope():
        return copies_of(variable)[0].numpy()


def checked(variable: Any) -> Any:
    dtype = backing(variable).dtype
    if dtype not in (tf.float16, tf.bfloat16, tf.float32, tf.float64) and not dtype.is_complex:
        raise ValueError(
            f"Variable '{path_of(variable)}' is {dtype.name}. Only float16, bfloat16, float32, "
            "float64 and complex variables can be trained."
        )
    return variable


def require_fixed_shapes(variables: Sequence[Any], with_state: Collection[int | None]) -> None:
    for index, variable in enumerate(variables):
        shape = backing(variable).shape
        if not shape.is_fully_defined() and (index in with_state or shape.rank is None):
            raise ValueError(
                f"Variable '{path_of(variable)}' has no fixed shape: {shape}. As in Keras, it "
                "needs a known rank, and an optimizer that keeps no state for it."
            )


def require_sendable(variables: Sequence[Any]) -> None:
    for variable in variables:
        weight = backing(variable)
        if weight.dtype.is_complex or not weight.shape.is_fully_defined():
            raise ValueError(
                f"Variable '{path_of(variable)}' is {weight.dtype.name} of shape {weight.shape}. "
                "Replicas, DGC and sharding take only real variables of a fixed shape."
            )


def require_mirrored(variables: Sequence[Any], strategy: tf.distribute.Strategy) -> None:
    """Raises unless each replica has its own copy of each variable to update."""
    replicas = strategy.num_replicas_in_sync
    for variable in variables:
        if (len(copies_of(variable)) > 1 and replicas == 1) or (
            replicas > 1 and not strategy.extended.variable_created_in_scope(backing(variable))
        ):
            raise ValueError(
                f"Variable '{path_of(variable)}' and its optimizer must be created inside the "
                "`scope()` of the same strategy."
            )


@tf_internals.unchecked_numerics()
def assign_copies(variable: Any, value: Any) -> None:
    """Assigns each replica's copy. Unlike a distributed `assign`, this works in any context."""
    for copy in copies_of(variable):
        with tf.device(copy.device):
            copy.assign(
                tf.cast(tf.convert_to_tensor(value, dtype_hint=copy.dtype), copy.dtype),
                read_value=False,
            )


def initialized_at_once() -> contextlib.AbstractContextManager[None]:
    """Returns a scope in which new variables get their values even if their trace is never run."""
    return tf.variable_creator_scope(_outside_the_trace)


def _outside_the_trace(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
    # TypeError: the initial value is a tensor of the step, and so cannot be known yet.
    with contextlib.suppress(TypeError), tf.init_scope():
        # A `tf.function` that knows of a new variable traces twice. And if the first trace is
        # interrupted, it does nothing at all from then on.
        return create(**arguments | {"experimental_enable_variable_lifting": False})
    return create(**arguments)
