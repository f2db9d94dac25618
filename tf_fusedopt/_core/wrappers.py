"""Saving, loading and the overflow check for an optimizer that wraps fused ones.

Such a wrapper is a `LossScaleOptimizer`, ours or Keras's, or a `MultiOptimizer`. Here it saves only
its own variables. Keras's code would write the inner optimizers' state again in float32, and load
it by position, unchecked.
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
_SCALE = 3  # The loss scale's index, after step count, learning rate and growth counter.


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
    """Whether all replicas' gradients are finite. Keras's check sees one, and counts no skip."""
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
    entries, scales = saving_internals.Entries(store), hasattr(wrapper, "inner_optimizer")
    if scales and not entries.is_of_wrapper():
        return
    readers = entries.readers(beside=True) or entries.readers(beside=False)
    if _VERSION in readers:
        require_known_version(int(readers[_VERSION]()))
    # Keras's unbuilt wrapper has written the inner optimizer's variables in the scale's place.
    has_scale = scales and (_VERSION in readers or len(readers) > _SCALE + 1)
    wanted = [str(position) for position in range(_SCALE + 1 if has_scale else 2)]
    values = {int(key): np.asarray(readers[key]()) for key in wanted if key in readers}
    values = {position: value for position, value in values.items() if value.shape == ()}
    if _SCALE in values:
        values[_SCALE] = np.maximum(values[_SCALE], getattr(wrapper, "min_scale", 0))
    for engine in engines_in(wrapper):
        engine.restore.of_wrappers[wrapper] = values
    if not engines_in(wrapper):
        assign_own_variables(wrapper, values)
