"""One model's running call of `fit`, which Keras shows neither to optimizers nor to callbacks."""

from __future__ import annotations

import contextlib
from collections.abc import Callable
from typing import Any

import keras

from tf_fusedopt import _compat

_running: dict[int, Fit] = {}  # By the model's `id`.


def fit_of(model: keras.Model) -> Fit | None:
    return _running.get(id(model))


class Fit:
    """Features take part in it with callbacks, and with what is to happen however it is left."""

    epochs: _compat.Epochs

    def __init__(self, model: keras.Model, arguments: dict[str, Any]) -> None:
        """`arguments` are those of Keras's `fit`, by name."""
        self.model, self._arguments = model, arguments
        self.callbacks = arguments["callbacks"]
        if not isinstance(self.callbacks, keras.callbacks.CallbackList):
            self.callbacks = keras.callbacks.CallbackList(
                self.callbacks, add_history=True, add_progbar=arguments["verbose"] != 0
            )
        self.on_exit = contextlib.ExitStack()

    @property
    def first_epoch(self) -> int:
        """A callback that restores a backup may change it."""
        return _compat.restored_epoch(self.model) or self._arguments["initial_epoch"]

    @property
    def validation(self) -> tuple[Any, Any] | None:
        """How often it validates, and for how many steps."""
        given = self._arguments
        if given["validation_data"] is None and not given["validation_split"]:
            return None
        return given["validation_freq"], given["validation_steps"]

    def add_first(self, callback: keras.callbacks.Callback) -> None:
        self.callbacks.callbacks.insert(0, self._prepared(callback))

    def add_last(self, callback: keras.callbacks.Callback) -> None:
        self.callbacks.callbacks.append(self._prepared(callback))

    def _prepared(self, callback: keras.callbacks.Callback) -> keras.callbacks.Callback:
        callback.set_model(self.model)
        callback.set_params(self.callbacks.params)
        return callback

    def run(self, keras_fit: Callable[..., Any], begin: Callable[[Fit], None]) -> Any:
        """`begin` is called once there are batches, and before any callback's `on_train_begin`."""
        model, build = self.model, getattr(self.model, _compat.BUILD_ON_BATCH)

        def build_and_begin(iterator: Any) -> None:
            until_built.close()
            build(iterator=iterator)
            self.epochs = _compat.Epochs(iterator)
            self._connect_callbacks()
            begin(self)

        with self.on_exit, contextlib.ExitStack() as until_built:
            # A callback may call `fit` on the same model.
            self.on_exit.callback(_set_running, model, fit_of(model))
            _set_running(model, self)
            hook = {_compat.BUILD_ON_BATCH: build_and_begin}
            until_built.enter_context(_compat.overridden(model, **hook))
            return keras_fit(model, **self._arguments | {"callbacks": self.callbacks})

    def _connect_callbacks(self) -> None:
        given, callbacks = self._arguments, self.callbacks
        if callbacks is given["callbacks"]:  # The user's own list, which may be used again.
            self.on_exit.callback(setattr, callbacks, "callbacks", list(callbacks.callbacks))
            return
        epochs = min(given["epochs"], keras.config.max_epochs() or given["epochs"])
        callbacks.set_model(self.model)
        callbacks.set_params(
            {"verbose": given["verbose"], "epochs": epochs, "steps": self.epochs.steps}
        )


def _set_running(model: keras.Model, fit: Fit | None) -> None:
    if fit is None:
        del _running[id(model)]
    else:
        _running[id(model)] = fit
