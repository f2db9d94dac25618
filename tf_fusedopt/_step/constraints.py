"""Applies a variable's Keras constraint, such as `NonNeg`, after an update.

Some optimizers compute the weight from their state, which must then obey the constraint too.
"""

from __future__ import annotations

from collections.abc import Callable

import tensorflow as tf

from tf_fusedopt._backends.interface import Step
from tf_fusedopt._backends.low_precision import Remainder
from tf_fusedopt._backends.views import View

Constraint = Callable[[tf.Tensor], tf.Tensor]


def constrain(view: View, constraint: Constraint | None) -> None:
    if constraint is None:
        return
    weight, master = view.parameter.weight, view.parameter.master
    before = weight.read_value()
    value = tf.cast(constraint(before), weight.dtype)
    # A `Remainder` stores only the lower 16 bits of the float32 master weight. Clear those where
    # the constraint changes the weight, as a later read could not tell that they are stale.
    if isinstance(master, Remainder):
        view.write(master.stored, tf.zeros([], tf.int16), tf.not_equal(value, before))
    view.write(weight, value)


def amend_update(step: Step, index: int, view: View, change: tf.Tensor) -> None:
    """Corrects the weight and its moving average, as if the update had also added `change`."""
    # A variable whose learning rate is scaled by 0 is frozen.
    change *= tf.cast(step.scales[index, 0] != 0, change.dtype)
    if (average := view.parameter.average) is not None:
        number, frequency = step.update_number(), step.settings.ema_overwrite_frequency
        newest_share = tf.where(
            tf.equal(number, 1), tf.ones([], tf.float64), 1 - step.hyperparameters["ema_momentum"]
        )
        average_change = change * tf.cast(newest_share, change.dtype)
        view.write(average, view.read(average) + average_change)
        if frequency:  # Every `frequency` updates, the average overwrites the weight.
            change = tf.where(tf.equal(number % frequency, 0), average_change, change)
    view.write_weight(view.read_weight() + change, seed=step.seed_for(index))


def constrained(value: tf.Tensor, dtype: tf.DType, constraint: Constraint | None) -> tf.Tensor:
    """Constrains `value` in the weight's `dtype`. Unchanged elements keep their full precision."""
    if constraint is None:
        return value
    rounded = tf.cast(value, dtype)
    result = tf.cast(constraint(rounded), dtype)
    if dtype == value.dtype:
        return result
    return tf.where(tf.equal(result, rounded), value, tf.cast(result, value.dtype))
