"""Makes a class part of the public API."""

from __future__ import annotations

from typing import TypeVar

import keras

from tf_fusedopt._compat import keras_internals

Class = TypeVar("Class", bound=type)


def serializable(cls: Class) -> Class:
    """Lets Keras save and load the class and, if it is an optimizer, find it by its name."""
    # Saved models and pickles record the class's module, so it must not be a private one.
    cls.__module__ = "tf_fusedopt"
    is_name_taken = hasattr(keras.optimizers, cls.__name__)  # Such a name stays Keras's.
    if issubclass(cls, keras.optimizers.Optimizer) and not is_name_taken:
        keras_internals.register_name(cls)
    return keras.saving.register_keras_serializable(package="tf_fusedopt")(cls)
