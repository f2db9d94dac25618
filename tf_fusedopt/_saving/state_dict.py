"""The state dict: tensors by name. It is the only way in which state is saved, loaded or copied.

A tensor's name is its role (what it holds), and its variable's index if it has one: `momentum_3`.
Where replicas have copies of their own, the key of each ends with its number:
`momentum_3_replica_1`. The first replica's key may leave that out.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.formats import Format
from tf_fusedopt._backends.low_precision import as_stored
from tf_fusedopt._saving.header import Header
from tf_fusedopt._state.specs import Saved, StateSpec, StateTensor, replica_key
from tf_fusedopt._state.variables import backing, copies_of

STEP_COUNT, LEARNING_RATE = "iteration", "learning_rate"
GONE = object()  # Stands for a saved variable that the model no longer has.
_IN_EVERY_FILE = (Saved.AS_IN_KERAS, Saved.IN_LISTS, Saved.IN_TREES, Saved.IN_FILES)
_SMALL_BYTES = 1 << 14  # An array up to this size is cheaper to keep than to read again.


class SavedTensor:
    """An array as it is stored. It is read on demand, so that few are in memory at a time."""

    def __init__(
        self,
        read: Callable[[], np.ndarray],
        format: Format = Format.FLOAT32,
        form: tuple[tuple[int, ...], np.dtype] | None = None,
    ) -> None:
        """Unless `form` gives the array's shape and dtype, `read` is called to find them."""
        self.read, self.format, self._form = read, format, form

    @classmethod
    def holding(cls, value: Any, format: Format = Format.FLOAT32) -> SavedTensor:
        array = np.asarray(value)
        return cls(lambda: array, format, (array.shape, array.dtype))

    @classmethod
    def checked(cls, value: np.ndarray, read: Callable[[], np.ndarray]) -> SavedTensor:
        """Wraps an array that was just read to check it for damage. Only a small one is kept."""
        if value.nbytes <= _SMALL_BYTES:
            return cls.holding(value)
        return cls(read, form=(value.shape, value.dtype))

    @classmethod
    def of_variable(cls, variable: Any) -> SavedTensor:
        format, stored = as_stored(copies_of(variable)[0])
        form = tuple(stored.shape), np.dtype(stored.dtype.as_numpy_dtype)
        return cls(lambda: np.asarray(stored.numpy()), format, form)

    def in_format(self, format: Format) -> SavedTensor:
        return SavedTensor(self.read, format, self._form)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._known_form()[0]

    @property
    def dtype(self) -> np.dtype:
        return self._known_form()[1]

    def _known_form(self) -> tuple[tuple[int, ...], np.dtype]:
        if self._form is None:
            value = self.read()
            self._form = value.shape, value.dtype
        return self._form


@dataclasses.dataclass(frozen=True, eq=False)
class StateDict:
    """An optimizer's state, outside the optimizer.

    Attributes:
        tensors: The tensors by key. If a file does not name its tensors, the keys are numbers until
            `file_format.named_in_order` has been applied.
        replicas: The number of replicas whose copies are among the tensors.
        header: The setup of the optimizer that saved it. Keras's built-in optimizers have none.
        owners: Returns, for each variable that the saved run trained, its counterpart in the
            present model. An entry is `GONE` if there is none, and None if that is unknown.
    """

    tensors: Mapping[str, SavedTensor]
    replicas: int = 1
    header: Header | None = None
    owners: Callable[[], Sequence[Any]] = tuple

    def keys_of(self, name: str) -> dict[int, str]:
        """The keys of a tensor's copies, by replica."""
        keys = {replica: replica_key(name, replica) for replica in range(self.replicas)}
        if keys[0] not in self.tensors:
            keys[0] = name
        return {replica: key for replica, key in keys.items() if key in self.tensors}

    def in_memory(self) -> StateDict:
        """A copy with all tensors read, which outlasts the file."""
        tensors = {
            key: SavedTensor.holding(tensor.read(), tensor.format)
            for key, tensor in self.tensors.items()
        }
        return dataclasses.replace(self, tensors=tensors)


@dataclasses.dataclass(frozen=True, eq=False)
class LiveState:
    """The variables of one optimizer, fused or not, under the names that a state dict has for them.

    Attributes:
        tensors: The state by name. A wrapped optimizer's state is in a `LiveState` of its own.
        keras_order: The variables that Keras's base class lists, by their tensors' names.
        trained: The variables that the optimizer was built for.
    """

    tensors: Mapping[str, StateTensor]
    keras_order: Mapping[str, keras.Variable]
    trained: Sequence[Any]

    @classmethod
    def of(
        cls,
        keras_variables: Sequence[keras.Variable],
        known: Sequence[StateTensor],
        trained: Sequence[Any],
    ) -> LiveState:
        """Collects an optimizer's variables.

        `known` are the tensors that this package has created. Keras, or a subclass, has created the
        rest.
        """
        by_variable = {id(tensor.variable): tensor for tensor in known}
        tensors, keras_order = {}, {}
        for position, variable in enumerate(keras_variables):
            if (tensor := by_variable.get(id(backing(variable)))) is None:
                role = _role_of(variable, position)
                tensor = StateTensor.around(variable, StateSpec(role, saved=Saved.AS_IN_KERAS))
            tensors[tensor.spec.name], keras_order[tensor.spec.name] = tensor, variable
        return cls(tensors | {tensor.spec.name: tensor for tensor in known}, keras_order, trained)

    @functools.cached_property
    def saved_tensors(self) -> dict[str, StateTensor]:
        """The tensors that every kind of file holds."""
        return {
            name: tensor
            for name, tensor in self.tensors.items()
            if tensor.spec.saved in _IN_EVERY_FILE
        }

    @property
    def step_and_rate(self) -> dict[str, keras.Variable]:
        """The step count, and the learning rate unless it is a schedule. Neither needs a build."""
        names = [name for name in (STEP_COUNT, LEARNING_RATE) if name in self.keras_order]
        return {name: self.keras_order[name] for name in names}

    def by_key(self, *more: Saved) -> dict[str, tf.Variable]:
        """The variables that every file holds, and those whose `spec.saved` is in `more`."""
        chosen = (
            tensor
            for tensor in self.tensors.values()
            if tensor.spec.saved in (*_IN_EVERY_FILE, *more)
        )
        return {key: variable for tensor in chosen for key, variable in tensor.by_key().items()}

    def state_dict(self) -> StateDict:
        """Returns a state dict that reads each variable only when its value is asked for."""
        tensors = {
            key: SavedTensor.of_variable(variable) for key, variable in self.by_key().items()
        }
        replicas = max(len(tensor.copies) for tensor in self.tensors.values())
        return StateDict(tensors, replicas, owners=lambda: self.trained)


def _role_of(variable: keras.Variable, position: int) -> str:
    """Keras lists the step count first, and then the learning rate unless that is a schedule."""
    if position == 0:
        return STEP_COUNT
    if position == 1 and variable.name == LEARNING_RATE:
        return LEARNING_RATE
    return f"variable_{position}"
