"""Updates variables with `overwrite_with_gradient`: float8 training's scales and maxima.

Their "gradient" is their next value. It is not scaled or clipped. Accumulation keeps the maximum.
"""

from __future__ import annotations

import math
from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._backends.interface import Parameter, Step, both
from tf_fusedopt._backends.portable import clear_accumulated
from tf_fusedopt._backends.views import View


def accumulate(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    for parameter in parameters:
        accumulator, value = parameter.accumulator, _next_value(parameter)
        # An infinite divisor marks a micro-batch with no unmasked tokens, whose mean may be NaN.
        is_left_out = tf.math.is_inf(step.divisor) & ~tf.math.is_finite(value)
        largest = tf.where(is_left_out, accumulator, tf.maximum(accumulator, value))
        accumulator.assign(largest, read_value=False)
    return tf.constant(0, tf.float64)


def measure(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    """Returns these variables' term of the squared gradient norm: 0, or NaN to skip the update."""
    if not step.settings.skip_nonfinite:
        return tf.constant(0, tf.float64)
    all_finite = tf.reduce_all(
        [tf.reduce_all(tf.math.is_finite(_next_value(parameter))) for parameter in parameters]
    )
    return tf.where(
        both(~all_finite, step.is_last_micro_step()), tf.constant(math.nan, tf.float64), 0
    )


def measure_each(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    return tf.stack([measure(step, [parameter]) for parameter in parameters])


def update(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor | None = None
) -> tf.Tensor:
    if square_sum is None:
        square_sum = measure(step, parameters)
    for parameter in parameters:
        view = View(parameter, step.takes_part(parameter, square_sum))
        view.write_weight(_next_value(parameter))
    clear_accumulated(step, parameters)
    return square_sum


def _next_value(parameter: Parameter) -> tf.Tensor:
    return View(parameter).read_gradient(parameter)
