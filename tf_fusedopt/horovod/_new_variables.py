"""Lets the broadcast reach the variables that are created while the first step is traced."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf


def initialize_new_variables_at_once(model: keras.Model) -> None:
    """In the next training step. TensorFlow would wait for the end of the trace."""
    train_function = model.train_function

    def first_step(iterator: Any) -> Any:
        with initialized_at_once():
            logs = train_function(iterator)
        model.train_function = train_function
        return logs

    if train_function is not None:  # Outside `fit`, as in a custom loop that calls the callbacks.
        model.train_function = first_step


def initialized_at_once() -> contextlib.AbstractContextManager[None]:
    """Variables get their values even if the trace that creates them is not used."""
    return tf.variable_creator_scope(_outside_the_trace)


def _outside_the_trace(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
    # TypeError: the initial value is a tensor of the step, and so cannot be known yet.
    with contextlib.suppress(TypeError), tf.init_scope():
        # A `tf.function` that knows of a new variable traces twice. And if the first trace is
        # interrupted, it does nothing at all from then on.
        return create(**arguments | {"experimental_enable_variable_lifting": False})
    return create(**arguments)
