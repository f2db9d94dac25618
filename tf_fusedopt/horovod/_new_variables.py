"""Lets the broadcast reach the variables that are created while the first step is traced."""

from __future__ import annotations

from typing import Any

import keras

from tf_fusedopt._state.variables import initialized_at_once


def initialize_new_variables_at_once(model: keras.Model) -> None:
    """Makes the next training step initialize each new variable as it is created.

    TensorFlow would wait for the end of the trace, which is after the broadcast.
    """
    train_function = model.train_function

    def first_step(iterator: Any) -> Any:
        with initialized_at_once():
            logs = train_function(iterator)
        model.train_function = train_function
        return logs

    # There may be no function outside `fit`, as in a custom loop that calls the callbacks.
    if train_function is not None:
        model.train_function = first_step
