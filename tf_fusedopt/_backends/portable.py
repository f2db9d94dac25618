"""The "portable" implementation: an optimizer step in plain TensorFlow ops.

It goes variable by variable, and runs on any device and in any dtype, unlike the native kernels. A
"micro-step" handles one micro-batch of a gradient accumulation, `square_sum` is the gradients'
squared norm, and a `View` is the part of a variable that is read and written. A "rule" is the
optimizer's formula, and its "slots" are its state for each variable, such as momentum.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_fusedopt._backends import interface, nonfinite
from tf_fusedopt._backends.interface import Clip, Gradient, Parameter, Source, Step
from tf_fusedopt._backends.low_precision import stored_of
from tf_fusedopt._backends.rule import Update, square_sum_of
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._backends.views import GivenRows, View, view_of


def accumulate(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    for parameter in parameters:
        gradient = parameter.gradient
        only_rows = gradient.source == Source.SPARSE and gradient.penalty is None
        view = GivenRows(parameter, gradient.rows) if only_rows else View(parameter)
        # A fully masked micro-batch has a factor of 0, which must also remove its gradient's NaN.
        factor = tf.cast(1 / step.divisor, view.dtype)
        weighted = tf.math.multiply_no_nan(_gradient_with_penalty(parameter, view), factor)
        total = view.read_accumulator() + weighted
        view.write_accumulator(total, step.accumulation_seed_of(parameter))
        if parameter.marks is not None:
            # Record which rows had a gradient, as a lazy update changes only those.
            marks = tf.ones(parameter.marks.shape, tf.bool)
            if only_rows:  # A GPU cannot scatter bool.
                ones = tf.ones_like(gradient.rows, tf.float32)
                counts = tf.math.unsorted_segment_sum(ones, gradient.rows, marks.shape[0])
                marks = (counts > 0) | parameter.marks
            parameter.marks.assign(marks, read_value=False)
    return _zero()


def measure(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    present = [parameter for parameter in parameters if parameter.gradient.source != Source.ABSENT]
    if not present:
        return _zero()
    return _on_last_micro_step(step, present, lambda: tf.reduce_sum(measure_each(step, present)))


def measure_each(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    sums = []
    for parameter in parameters:
        view = view_of(parameter)
        square_sum = square_sum_of(view.counted_once(unclipped_gradient(step, parameter, view)))
        active = step.is_active(parameter.index)
        sums.append(square_sum if active is None else tf.where(active, square_sum, 0))
    return nonfinite.marked(sums, [parameter.index for parameter in parameters])


def update(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor | None = None
) -> tf.Tensor:
    if square_sum is None:
        square_sum = measure(step, parameters) if step.settings.measures else _zero()

    def update_all() -> tf.Tensor:
        applies = step.applies(square_sum)
        for parameter in parameters:
            if parameter.gradient.source != Source.ABSENT:
                takes_part = interface.both(applies, step.is_active(parameter.index))
                view = view_of(parameter, takes_part)
                write_update(step, parameter, view, read_update(step, parameter, view, square_sum))
            if parameter.averaged:
                update_moving_average(step, parameter, View(parameter, applies))
        clear_accumulated(step, parameters)
        return square_sum

    return _on_last_micro_step(step, parameters, update_all)


def _on_last_micro_step(
    step: Step, parameters: Sequence[Parameter], action: Callable[[], tf.Tensor]
) -> tf.Tensor:
    """Returns `action()` on the last micro-step of an accumulation, and 0 on the others.

    On a GPU `action` always runs, so it must make its own writes conditional.
    """
    is_last = step.is_last_micro_step()
    if is_last is None:
        return action()
    if interface.is_host(parameters[0].device):
        return tf.cond(is_last, action, _zero)
    return tf.where(is_last, action(), 0)


def clipped_gradient(step: Step, parameter: Parameter, square_sum: tf.Tensor) -> Gradient:
    """The gradient that `update` would hand to the rule. It stays sparse where it can."""
    gradient = parameter.gradient
    sparse = (
        gradient.source == Source.SPARSE
        and gradient.penalty is None
        and not parameter.treatment.regularized
    )
    view = GivenRows(parameter, gradient.rows) if sparse else View(parameter)
    values = view.counted_once(
        clipped(step, view, unclipped_gradient(step, parameter, view), square_sum)
    )
    if sparse:
        return Gradient(gradient.index, Source.SPARSE, values, gradient.rows)
    return Gradient(gradient.index, Source.DENSE, values)


def clear_accumulated(step: Step, parameters: Sequence[Parameter]) -> None:
    for parameter in (p for p in parameters if p.gradient.source == Source.ACCUMULATED):
        is_due = interface.both(step.is_last_micro_step(), step.is_active(parameter.index))
        for variable in (stored_of(parameter.accumulator), parameter.marks):
            if variable is not None:
                zeros = tf.zeros(variable.shape, variable.dtype)
                View(parameter).write(variable, zeros, is_due)


def _zero() -> tf.Tensor:
    return tf.constant(0, tf.float64)


def _gradient_with_penalty(parameter: Parameter, view: View) -> tf.Tensor:
    """Returns the gradient plus the terms of the variable's own L1 or L2 regularizer."""
    g = view.read_gradient(parameter)
    l1, l2 = parameter.gradient.penalty or (None, None)
    if l2 is not None:
        g += view.read_weight() * (2 * tf.cast(l2, view.dtype))
    if l1 is not None:
        g += tf.sign(view.read_weight()) * tf.cast(l1, view.dtype)
    return g


def _decay_of(step: Step, parameter: Parameter, name: str, dtype: tf.DType) -> tf.Tensor:
    """Returns hyperparameter `name` times the variable's decay scale, or 0 if it is excluded."""
    index = parameter.index
    scaled = step.hyperparameters[name] * step.scales[index, 1]
    return tf.cast(tf.where(~step.exclusions[index, 0], scaled, 0), dtype)


def unclipped_gradient(step: Step, parameter: Parameter, view: View) -> tf.Tensor:
    """The gradient after unscaling, with the regularizers added."""
    g = _gradient_with_penalty(parameter, view) / tf.cast(step.divisor, view.dtype)
    if parameter.treatment.regularized:
        w = view.read_weight()
        g += w * (2 * _decay_of(step, parameter, "l2", view.dtype))
        g += tf.sign(w) * _decay_of(step, parameter, "l1", view.dtype)
    return g


def clip_factor(square_sum: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    """Returns the factor that clips a norm to `limit`, where 0 means no limit.

    As in Keras, an infinite norm gives NaN and not a quiet step of zero.
    """
    norm = tf.sqrt(square_sum)
    is_within = (norm <= limit) | tf.equal(limit, 0)
    return tf.where(is_within, tf.ones([], norm.dtype), limit / norm + (norm - norm))


def clipped(
    step: Step, view: View, g: tf.Tensor, square_sum: tf.Tensor, own_sum: tf.Tensor | None = None
) -> tf.Tensor:
    clip, limit = step.settings.clip, step.hyperparameters["clip_limit"]
    if clip == Clip.NONE:
        return g
    if clip == Clip.VALUE:
        limit = tf.cast(limit, g.dtype.real_dtype)
        return tf.where((tf.abs(g) > limit) & (limit > 0), tf.sign(g) * tf.cast(limit, g.dtype), g)
    if clip == Clip.NORM:
        square_sum = square_sum_of(view.counted_once(g)) if own_sum is None else own_sum
    wide = tf.complex128 if g.dtype.is_complex else tf.float64
    return tf.cast(tf.cast(g, wide) * tf.cast(clip_factor(square_sum, limit), wide), g.dtype)


def read_update(
    step: Step,
    parameter: Parameter,
    view: View,
    square_sum: tf.Tensor,
    own_sum: tf.Tensor | None = None,
) -> Update:
    """Gathers the inputs of the optimizer's formula for one variable.

    If the view is a shard, `own_sum` is the squared norm of the variable's whole gradient.
    """
    g, index = unclipped_gradient(step, parameter, view), parameter.index
    rule, weight = step.settings.rule, view.read_weight()
    slots = {name: view.read(parameter.slots[name]) for name in rule.slots}
    # Slots that start from the weight take its value at the first update, as it may have been
    # assigned since the build. The formulas of rules with a kernel do that themselves.
    for name, slot in rule.slots.items():
        if slot.starts_from_weight and not rule.kernel:
            initial = slot.initial_for(weight, parameter.matrix)
            slots[name] = tf.where(tf.equal(step.update_number(), 1), initial, slots[name])
    return Update(
        undecayed=weight,
        gradient=clipped(step, view, g, square_sum, own_sum),
        slots=slots,
        rate=tf.cast(step.rate_of(index), view.dtype),
        decay=_decay_of(step, parameter, rule.decay, view.dtype)
        if parameter.treatment.decayed
        else None,
        adapts=~step.exclusions[index, 1],
        number=Scalar(tf.cast(step.update_number(), tf.float64), view.dtype),
    )


def write_update(step: Step, parameter: Parameter, view: View, update: Update) -> None:
    """Runs the rule, and stores what it gives."""
    rule = step.settings.rule
    write_weight(step, view, rule.run(update, step.hyperparameters))
    view.write_slots({name: update.slots[name] for name in rule.slots}, step.seed_of(parameter))


def write_weight(step: Step, view: View, weight: tf.Tensor) -> None:
    """Stores a rule's new weight, unless the variable's learning rate is scaled by 0."""
    moves = tf.not_equal(step.scales[view.parameter.index, 0], 0)
    view.write_weight(weight, moves, step.seed_of(view.parameter))


def update_moving_average(step: Step, parameter: Parameter, view: View) -> None:
    weight, t = view.read_weight(), step.update_number()
    momentum = step.hyperparameters["ema_momentum"]
    average_share, weight_share = (tf.cast(share, view.dtype) for share in (momentum, 1 - momentum))
    blended = view.read(view.parameter.average) * average_share + weight * weight_share
    average = tf.where(tf.equal(t, 1), weight, blended)
    view.write(view.parameter.average, average)
    if frequency := step.settings.ema_overwrite_frequency:
        view.write_weight(average, tf.equal(t % frequency, 0), step.seed_of(parameter))
