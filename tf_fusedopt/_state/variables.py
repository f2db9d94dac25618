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
    """Whether a step sets the variable to its gradient, as Keras does for float8 scales."""
    return getattr(variable, "overwrite_with_gradient", False)


def is_named_as_a_table(variable: Any) -> bool:
    """Guesses from Keras's names whether it is an embedding table, before any gradient shows it."""
    return variable.name == "embeddings"


def may_be_a_table(variable: Any) -> bool:
    """Whether it may be an embedding table: its name is not that of a usual dense weight."""
    return not variable.name.endswith(("kernel", "bias", "gamma", "beta"))


def backing(variable: Any) -> tf.Variable:
    """The `tf.Variable` inside a Keras variable. Any other variable is returned as it is."""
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
    """Returns the variable, or raises `ValueError` if its dtype cannot be trained."""
    dtype = backing(variable).dtype
    if dtype not in (tf.float16, tf.bfloat16, tf.float32, tf.float64) and not dtype.is_complex:
        raise ValueError(
            f"Variable '{path_of(variable)}' is {dtype.name}. Only float16, bfloat16, float32, "
            "float64 and complex variables can be trained."
        )
    return variable


def require_fixed_shapes(variables: Sequence[Any], with_state: Collection[int | None]) -> None:
    """`with_state` has the indices of the variables that the optimizer keeps state for."""
    for index, variable in enumerate(variables):
        shape = backing(variable).shape
        if not shape.is_fully_defined() and (index in with_state or shape.rank is None):
            raise ValueError(
                f"Variable '{path_of(variable)}' has no fixed shape: {shape}. Give it one. As in "
                "Keras, such a variable can be trained only if its rank is known and the optimizer "
                "keeps no state, such as momentum, for it."
            )


def require_sendable(variables: Sequence[Any]) -> None:
    """Raises unless each variable's gradient can be sent between replicas."""
    for variable in variables:
        weight = backing(variable)
        if weight.dtype.is_complex or not weight.shape.is_fully_defined():
            raise ValueError(
                f"Variable '{path_of(variable)}' is {weight.dtype.name} of shape {weight.shape}. "
                "Training on several replicas, gradient compression and `shard_state=True` need "
                "variables that have a fixed shape and are not complex."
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
    # A TypeError means that the initial value is a tensor of the traced function. Such a variable
    # has to be created inside the trace.
    with contextlib.suppress(TypeError), tf.init_scope():
        # Turning off lifting hides the variable from `tf.function`. Otherwise the function would be
        # traced twice, and would do nothing at all after an interrupted first trace.
        return create(**arguments | {"experimental_enable_variable_lifting": False})
    return create(**arguments)
