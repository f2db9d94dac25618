"""Saving, loading and the overflow check for an optimizer that wraps fused ones.

Such a wrapper is a `LossScaleOptimizer`, ours or Keras's, or a `MultiOptimizer`. Here it saves only
its own variables. Keras's code would write the inner optimizers' state again in float32, and load
it by position, unchecked. An engine is the object inside a fused optimizer that holds its state.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._backends import nonfinite
from tf_fusedopt._compat import keras_internals, saving_internals, tf_internals
from tf_fusedopt._core.any_optimizer import communicator_of, engines_in
from tf_fusedopt._core.deferred_restore import assign_own_variables
from tf_fusedopt._distributed import world
from tf_fusedopt._saving.header import FORMAT_VERSION, require_known_version
from tf_fusedopt._state.layout import SQUARE_SUMS
from tf_fusedopt._state.variables import value_of

_VERSION = "format_version"
_BASE_VARIABLE_COUNT = 2  # Every optimizer's variables begin with the step count and learning rate.
_SCALE_INDEX = 3  # A loss-scale wrapper goes on with its growth counter, and then the scale.


def file_methods_for(saveable: Any) -> dict[str, Any]:
    """Methods that save and load one of Keras's wrappers around a fused optimizer, by name."""
    is_wrapper = isinstance(saveable, keras.optimizers.Optimizer) and keras_internals.wrapped_by(
        saveable
    )
    if not is_wrapper or not engines_in(saveable):
        return {}
    if type(saveable).save_own_variables is not keras.optimizers.Optimizer.save_own_variables:
        return {}
    return {
        "save_own_variables": functools.partial(save, saveable),
        "load_own_variables": functools.partial(load, saveable),
    }


@tf_internals.unchecked_numerics()
def check_finite(wrapper: keras.optimizers.Optimizer, grads: Sequence[Any]) -> tf.Tensor:
    """Whether all replicas' gradients are finite. If not, counts a skipped step.

    It replaces Keras's check, which sees only one replica.
    """
    communicator = communicator_of(wrapper) or world.communicator_under(
        tf.distribute.get_strategy()
    )
    # A replica that skipped alone would leave the others waiting.
    overflows = tf.cast(~tf.stack(list(map(_is_finite, grads))), tf.float32)
    is_finite = tf.equal(communicator.total(overflows), 0)
    all_finite, variables = tf.reduce_all(is_finite), keras_internals.trained_variables(wrapper)
    for engine in engines_in(wrapper):
        if engine.built is None:
            continue
        state = engine.state.replicas[communicator.position()]
        state["skipped_steps"].assign_add(tf.cast(~all_finite, tf.int64), read_value=False)
        if len(variables) == len(grads):
            # Add a NaN that encodes the overflowing variable's index, so that it can be reported.
            indices = [
                engine.built.index_of.get(engine.base.key_of(weight)) for weight in variables
            ]
            marks = [0.0 if index is None else nonfinite.nan_for(index) for index in indices]
            sums = tf.where(is_finite, tf.zeros([], tf.float64), np.array(marks))
            state[SQUARE_SUMS.role].assign_add(tf.reduce_sum(sums), read_value=False)
    return all_finite


def _is_finite(gradient: Any) -> tf.Tensor:
    if gradient is None:
        return tf.constant(True)
    is_sparse = isinstance(gradient, tf.IndexedSlices | tf.SparseTensor)
    return tf.reduce_all(keras.ops.isfinite(gradient.values if is_sparse else gradient))


def save(wrapper: keras.optimizers.Optimizer, store: Any) -> None:
    values = dict(enumerate(map(value_of, keras_internals.own_variables(wrapper))))
    for engine in engines_in(wrapper):
        values |= engine.restore.of_wrappers.get(wrapper, {})
    entry = saving_internals.entry_to_write(store)
    entry[_VERSION] = np.array(FORMAT_VERSION)
    for position, value in values.items():
        entry[str(position)] = np.asarray(value)


def load(wrapper: keras.optimizers.Optimizer, store: Any) -> None:
    entries, is_loss_scale = saving_internals.Entries(store), hasattr(wrapper, "inner_optimizer")
    if is_loss_scale and not entries.is_of_wrapper():
        return
    # Prefer our own HDF5 group, which lies beside Keras's.
    readers = entries.readers(beside=True) or entries.readers(beside=False)
    if _VERSION in readers:
        require_known_version(int(readers[_VERSION]()))
    # Keras's wrapper has no scale until it is built. Saved before that, it has an inner optimizer's
    # variable at the scale's index, and nothing after it.
    has_scale = is_loss_scale and (_VERSION in readers or len(readers) > _SCALE_INDEX + 1)
    wanted = [
        str(position) for position in range(_SCALE_INDEX + 1 if has_scale else _BASE_VARIABLE_COUNT)
    ]
    values = {int(key): np.asarray(readers[key]()) for key in wanted if key in readers}
    values = {position: value for position, value in values.items() if value.shape == ()}
    if _SCALE_INDEX in values:
        values[_SCALE_INDEX] = np.maximum(values[_SCALE_INDEX], getattr(wrapper, "min_scale", 0))
    # A fused optimizer assigns these values only if it also uses its own saved state.
    for engine in engines_in(wrapper):
        engine.restore.of_wrappers[wrapper] = values
    if not engines_in(wrapper):
        assign_own_variables(wrapper, values)
