"""Represents a running call of `fit`, whose arguments Keras hides from optimizers and callbacks.

Plugins, which each hook one feature into a model (see adapter.py), receive this object.
"""

from __future__ import annotations

import contextlib
from typing import Any

import keras

from tf_fusedopt._compat import keras_internals


class Fit:
    """Lets plugins add callbacks to a call of `fit`, and clean-ups that run however it ends.

    Attributes:
        on_train_end: An `ExitStack`, whose clean-ups run before any of the user's callbacks sees
            `on_train_end`.
        on_exit: An `ExitStack`, whose clean-ups run when `fit` returns or raises.
    """

    epochs: keras_internals.Epochs  # Keras's iterator over the training data. Set by `begin`.

    def __init__(self, model: keras.Model, arguments: dict[str, Any]) -> None:
        """`arguments` are those of Keras's `fit`, by name."""
        self.model, self._arguments = model, arguments
        self.callbacks = arguments["callbacks"]
        if not isinstance(self.callbacks, keras.callbacks.CallbackList):
            self.callbacks = keras.callbacks.CallbackList(
                self.callbacks, add_history=True, add_progbar=arguments["verbose"] != 0
            )
        self.has_begun = False
        self.on_exit = contextlib.ExitStack()
        self.on_train_end = self.on_exit.enter_context(contextlib.ExitStack())

    @property
    def first_epoch(self) -> int:
        """`initial_epoch`, unless a callback has restored a backup and set another epoch."""
        return keras_internals.restored_epoch(self.model) or self._arguments["initial_epoch"]

    @property
    def validation(self) -> tuple[Any, Any] | None:
        """`validation_freq` and `validation_steps`, or None if this `fit` does not validate."""
        arguments = self._arguments
        if arguments["validation_data"] is None and not arguments["validation_split"]:
            return None
        return arguments["validation_freq"], arguments["validation_steps"]

    def begin(self, epochs: keras_internals.Epochs) -> None:
        """Called once Keras has its data iterator, before any callback's `on_train_begin`."""
        self.has_begun, self.epochs = True, epochs
        arguments, callbacks = self._arguments, self.callbacks
        if callbacks is arguments["callbacks"]:
            # The user may reuse this `CallbackList`, so our callbacks are removed from it on exit.
            self.on_exit.callback(setattr, callbacks, "callbacks", list(callbacks.callbacks))
        else:
            epoch_count = min(arguments["epochs"], keras.config.max_epochs() or arguments["epochs"])
            callbacks.set_model(self.model)
            callbacks.set_params(
                {"verbose": arguments["verbose"], "epochs": epoch_count, "steps": epochs.steps}
            )
        self.add_first(
            keras.callbacks.LambdaCallback(on_train_end=lambda _: self.on_train_end.close())
        )

    def add_first(self, callback: keras.callbacks.Callback) -> None:
        self.callbacks.callbacks.insert(0, self._prepared(callback))

    def add_last(self, callback: keras.callbacks.Callback) -> None:
        self.callbacks.callbacks.append(self._prepared(callback))

    def _prepared(self, callback: keras.callbacks.Callback) -> keras.callbacks.Callback:
        callback.set_model(self.model)
        callback.set_params(self.callbacks.params)
        return callback
