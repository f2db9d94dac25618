"""Writes and reads an optimizer's part of a `tf.train.Checkpoint` or a SavedModel.

The optimizer has three children in a checkpoint. `POSITIONAL` holds the state that Keras's built-in
optimizer has too, under numbers. `NAMED` holds the other state and a JSON header. `TRAINED` holds
the model's variables that the optimizer trains. docs/saving.md has the format.

A `Run` is a fused optimizer's present state. The "owners" of saved state are the present variables
that correspond to the saved run's variables.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
from collections.abc import Callable, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.low_precision import as_stored
from tf_fusedopt._compat.saving_internals import NAMED, POSITIONAL, TRAINED, Leaf, Restoration
from tf_fusedopt._saving import file_format, resuming
from tf_fusedopt._saving.header import Header
from tf_fusedopt._saving.resuming import Run
from tf_fusedopt._saving.state_dict import GONE, SavedTensor, StateDict
from tf_fusedopt._state.specs import Saved
from tf_fusedopt._state.variables import backing, copies_of

_HEADER = "header"
Describe = Callable[[], Header | None]  # Returns the header at the moment of saving.


class _HeaderState(tf.train.experimental.PythonState):
    def __init__(self, describe: Describe) -> None:
        self._describe = describe

    def serialize(self) -> str:
        header = self._describe()
        return header.to_json() if header else ""

    def deserialize(self, string_value: str | bytes) -> None:
        """Does nothing: this module's `read` parses the header."""


class Tree:
    """The objects that TensorFlow saves in place of the optimizer's lists of variables."""

    def __init__(self, leaves: Mapping[str, Any], describe: Describe) -> None:
        """`leaves` maps each key in the file to the object that is saved under it."""
        self.leaves = {**leaves, _HEADER: _HeaderState(describe)}
        self.children = {
            POSITIONAL: _node({key: leaf for key, leaf in self.leaves.items() if key.isdigit()}),
            NAMED: _node({key: leaf for key, leaf in self.leaves.items() if not key.isdigit()}),
        }

    @classmethod
    def of_run(cls, run: Run, describe: Describe) -> Tree:
        variables = _variables_of(run, Saved.IN_TF_CHECKPOINTS)
        return cls({key: _leaf_for(variable) for key, variable in variables.items()}, describe)

    @classmethod
    def of_state_dict(
        cls, saved: StateDict, replacements: Mapping[str, keras.Variable], describe: Describe
    ) -> Tree:
        """Saves `saved` again, but with the variables in `replacements` under their keys."""
        numbers = file_format.numbers_in(saved.header)
        leaves = {key: Leaf(tensor.read) for key, tensor in saved.tensors.items()} | {
            **replacements
        }
        tree = cls({numbers.get(key, key): leaf for key, leaf in leaves.items()}, describe)
        # An empty module stands in for an unknown variable, so that the later indices stay right.
        owners = [
            tf.Module() if owner is None or owner is GONE else owner for owner in saved.owners()
        ]
        tree.children[TRAINED] = _node({str(index): owner for index, owner in enumerate(owners)})
        return tree


def exported(run: Run, used: Mapping[str, tf.Variable]) -> dict[str, Any]:
    """The objects for a SavedModel: all state as float32, and the other variables in `used`."""
    header = dataclasses.replace(resuming.state_dict_of(run).header or run.header, formats={})
    leaves = {**_variables_of(run, Saved.IN_TF_CHECKPOINTS, Saved.NEVER), **used}
    return {NAMED: Tree(leaves, lambda: header).children[NAMED]}


def read(restoration: Restoration, model: Callable[[], keras.Layer | None]) -> StateDict:
    readers = restoration.readers(POSITIONAL) | restoration.readers(NAMED)
    text = readers.pop(_HEADER, bytes)()
    header = Header.from_json(text) if text else None
    arrays = {key: SavedTensor.checked(np.asarray(read()), read) for key, read in readers.items()}

    def owners() -> list[Any]:
        # TensorFlow does not match the variables of layers that a model keeps in a list, as the
        # checkpoint holds them only under the optimizer. Find those by their paths in the model.
        by_path = file_format.owners_in(model(), header)
        pairs = itertools.zip_longest(restoration.trained(), by_path)
        return [restored if _is_variable(restored) else at_path for restored, at_path in pairs]

    return file_format.from_file(header, arrays, owners)


def restore_weights(restoration: Restoration, owners: Mapping[int, Any]) -> None:
    """Restores the weights that the checkpoint holds only under the optimizer, by saved index."""
    variables = {index: owner for index, owner in owners.items() if _is_variable(owner)}
    restoration.restore_trained(variables)


def _variables_of(run: Run, *more: Saved) -> dict[str, Any]:
    """The variables to save, by their keys in the file."""
    order = run.live.keras_order
    named = {key: variable for key, variable in run.live.by_key(*more).items() if key not in order}
    numbered = {str(number): variable for number, variable in enumerate(order.values())}
    return numbered | named | resuming.other_weights(run)


def _leaf_for(variable: Any) -> Any:
    # Some of our state holds NaN on purpose. A `Leaf` saves a value as it is stored, and does not
    # trigger `tf.debugging.enable_check_numerics`.
    if isinstance(variable, keras.Variable) and not as_stored(backing(variable)).format:
        return variable
    return Leaf(functools.partial(_stored_value, variable))


def _stored_value(variable: Any) -> Any:
    return as_stored(copies_of(variable)[0]).stored


def _is_variable(value: Any) -> bool:
    return isinstance(value, keras.Variable | tf.Variable)


def _node(children: Mapping[str, Any]) -> tf.Module:
    node = tf.Module()
    for name, child in children.items():
        setattr(node, name, child)
    return node
