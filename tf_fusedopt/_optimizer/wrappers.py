"""What an optimizer that wraps fused ones needs, whether it is ours or Keras's.

It saves its own variables, and not theirs a second time. Keras's wrappers would write all state
again in float32, and load it by position, unchecked. A loss scale decides once for all replicas.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt import _compat, _compat_saving
from tf_fusedopt._distribution import world
from tf_fusedopt._distribution.loss_scaling import decides_alone, finite_everywhere
from tf_fusedopt._distribution.optimizers import communicator_of, fused_in
from tf_fusedopt._ops import nonfinite
from tf_fusedopt._optimizer.keeper import assign_own
from tf_fusedopt._state.header import FORMAT_VERSION, require_known_version
from tf_fusedopt._state.layout import SQUARE_SUMS
from tf_fusedopt._state.variables import value_of

_VERSION = "format_version"
_SCALE = 3  # A loss scale's variables are the step count and the rate, its counter, and this.


def notice(inner: Any) -> None:
    """Fits those of Keras's wrappers that are just taking `inner` in."""
    for wrapper in _compat.wrappers_at_work("__init__", "build"):
        if isinstance(wrapper, keras.optimizers.LossScaleOptimizer):
            inner._is_scaled_by_keras = decides_alone(wrapper)
            if type(wrapper).check_finite is keras.optimizers.LossScaleOptimizer.check_finite:
                vars(wrapper)["check_finite"] = functools.partial(check_finite, wrapper)
        if type(wrapper).save_own_variables is keras.optimizers.Optimizer.save_own_variables:
            ours = {"save_own_variables": save, "load_own_variables": load}
            vars(wrapper).update({n: functools.partial(each, wrapper) for n, each in ours.items()})


@_compat.unchecked_numerics()
def check_finite(wrapper: keras.optimizers.Optimizer, grads: Sequence[Any]) -> tf.Tensor:
    """For a loss scale that skips by itself. Keras's asks one replica, and tells no optimizer."""
    strategy = tf.distribute.get_strategy()
    communicator = communicator_of(wrapper) or world.communicator_under(strategy)
    is_finite = finite_everywhere(communicator, tf.stack(list(map(_is_finite, grads))))
    all_finite, variables = tf.reduce_all(is_finite), _compat.trained_variables(wrapper)
    for inner in (each for each in fused_in(wrapper) if each.built):
        state = inner._state.replicas[communicator.position()]
        state["skipped_steps"].assign_add(tf.cast(~all_finite, tf.int64), read_value=False)
        if len(variables) == len(grads):
            indices = [inner._built.index_of.get(inner._key(each)) for each in variables]
            marks = [0.0 if each is None else nonfinite.nan_for(each) for each in indices]
            sums = tf.where(is_finite, tf.zeros([], tf.float64), np.array(marks))
            state[SQUARE_SUMS.role].assign_add(tf.reduce_sum(sums), read_value=False)
    return all_finite


def _is_finite(gradient: Any) -> tf.Tensor:
    if gradient is None:
        return tf.constant(True)
    is_sparse = isinstance(gradient, tf.IndexedSlices | tf.SparseTensor)
    return tf.reduce_all(keras.ops.isfinite(gradient.values if is_sparse else gradient))


def save(wrapper: keras.optimizers.Optimizer, store: Any) -> None:
    values = dict(enumerate(map(value_of, _compat_saving.own_variables(wrapper))))
    for inner in fused_in(wrapper):
        values |= inner._keeper.of_wrappers.get(wrapper, {})
    entry = _compat_saving.entry_to_write(store)
    entry[_VERSION] = np.array(FORMAT_VERSION)
    for position, value in values.items():
        entry[str(position)] = np.asarray(value)


def load(wrapper: keras.optimizers.Optimizer, store: Any) -> None:
    entries, scales = _compat_saving.Entries(store), hasattr(wrapper, "inner_optimizer")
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
    for inner in fused_in(wrapper):
        inner._keeper.of_wrappers[wrapper] = values
    if not fused_in(wrapper):
        assign_own(wrapper, values)
