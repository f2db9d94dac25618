"""Exposes the optimizer's state as Keras variables, for `optimizer.variables`."""

from __future__ import annotations

import re
from collections.abc import Callable
from typing import Any

import keras
import numpy as np
import tensorflow as tf


class ListedVariable(keras.Variable):
    """An entry of `optimizer.variables`. It wraps a `tf.Variable`, and makes no copy of it.

    Programs copy or reset an optimizer by assigning these one by one. The hooks `before_assign`
    and `after_assign` then update other state that depends on the assigned value.
    """

    def __init__(self, value: tf.Variable, optimizer_name: str, name: str) -> None:
        super().__init__(value, trainable=False, autocast=False, name=re.sub("[/:]", "_", name))
        assert self.value is value, (
            "Keras copied an optimizer variable instead of wrapping it, so it would save stale "
            "values. tf_fusedopt does not support this version of Keras."
        )
        scopes = super().path.removesuffix(self.name)
        # `model.get_state_tree` nests variables by their paths.
        self._path_in_tree = f"{scopes}{optimizer_name}/{self.name}"
        # If `load` is set, an eager `assign` calls it instead of writing the variable.
        self.load: Callable[[np.ndarray], None] | None = None
        self.before_assign: list[Callable[[tf.Tensor], None]] = []
        self.after_assign: list[Callable[[], None]] = []

    @property
    def path(self) -> str:
        return self._path_in_tree

    def assign(self, value: Any) -> Any:
        if self.load is not None and tf.executing_eagerly():
            self.load(np.asarray(value, np.float64))
            return self.value
        for hook in self.before_assign if self.shape == np.shape(value) else ():
            hook(tf.cast(value, self.value.dtype))
        result = super().assign(value)
        self.note_assignment()
        return result

    def note_assignment(self) -> None:
        for hook in self.after_assign:
            hook()
