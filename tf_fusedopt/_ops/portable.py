"""A step in plain TensorFlow ops, variable by variable. It runs on any device, in any dtype."""

from __future__ import annotations

from collections.abc import Callable, Sequence

import tensorflow as tf

from tf_fusedopt._ops import interface, nonfinite
from tf_fusedopt._ops.interface import Clip, Gradient, Operand, Source, Step
from tf_fusedopt._ops.narrow import stored_of
from tf_fusedopt._ops.rule import Update, square_sum_of
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._ops.views import GivenRows, View, view_of


def accumulate(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    for operand in operands:
        buffers, gradient = operand.buffers, operand.gradient
        only_rows = gradient.source == Source.SPARSE and gradient.penalty is None
        view = GivenRows(buffers, gradient.rows) if only_rows else View(buffers)
        # A factor of 0 removes also the NaN of a mean over nothing.
        factor = tf.cast(1 / step.divisor, view.dtype)
        weighted = tf.math.multiply_no_nan(_penalized(operand, view), factor)
        total = view.read_accumulator() + weighted
        view.write_accumulator(total, step.accumulation_seed_of(operand))
        if buffers.marks is not None:
            marks = tf.ones(buffers.marks.shape, tf.bool)
            if only_rows:  # A GPU cannot scatter bool.
                ones = tf.ones_like(gradient.rows, tf.float32)
                counts = tf.math.unsorted_segment_sum(ones, gradient.rows, marks.shape[0])
                marks = (counts > 0) | buffers.marks
            buffers.marks.assign(marks, read_value=False)
    return _zero()


def measure(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    def total() -> tf.Tensor:
        sums, indices = [], []
        for operand in operands:
            if operand.gradient.source != Source.ABSENT:
                view = view_of(operand)
                own = square_sum_of(view.counted_once(unclipped_gradient(step, operand, view)))
                active = step.is_active(operand.gradient.index)
                sums.append(own if active is None else tf.where(active, own, 0))
                indices.append(operand.gradient.index)
        return tf.reduce_sum(nonfinite.marked(sums, indices)) if sums else _zero()

    return _at_window_end(step, operands, total)


def update(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor | None = None
) -> tf.Tensor:
    if square_sum is None:
        square_sum = measure(step, operands) if step.settings.measures else _zero()

    def update_all() -> tf.Tensor:
        applies = step.applies(square_sum)
        for operand in operands:
            if operand.gradient.source != Source.ABSENT:
                takes_part = interface.both(applies, step.is_active(operand.gradient.index))
                view = view_of(operand, takes_part)
                write_update(step, operand, view, read_update(step, operand, view, square_sum))
            if operand.averaged:
                _average(step, operand, View(operand.buffers, applies))
        clear_accumulated(step, operands)
        return square_sum

    return _at_window_end(step, operands, update_all)


def _at_window_end(
    step: Step, operands: Sequence[Operand], action: Callable[[], tf.Tensor]
) -> tf.Tensor:
    """Inside a window it gives 0. `action` must gate its writes, as a GPU runs it there too."""
    closes = step.closes_window()
    if closes is None:
        return action()
    if interface.is_host(operands[0].buffers.device):
        return tf.cond(closes, action, _zero)
    return tf.where(closes, action(), 0)


def clipped_gradient(step: Step, operand: Operand, square_sum: tf.Tensor) -> Gradient:
    """The gradient that `update` would hand to the rule. It stays sparse where it can."""
    given = operand.gradient
    sparse = given.source == Source.SPARSE and given.penalty is None and not operand.regularized
    view = GivenRows(operand.buffers, given.rows) if sparse else View(operand.buffers)
    values = view.counted_once(
        clipped(step, view, unclipped_gradient(step, operand, view), square_sum)
    )
    if sparse:
        return Gradient(given.index, Source.SPARSE, values, given.rows)
    return Gradient(given.index, Source.DENSE, values)


def clear_accumulated(step: Step, operands: Sequence[Operand]) -> None:
    for operand in (each for each in operands if each.gradient.source == Source.ACCUMULATED):
        own = operand.buffers
        is_due = interface.both(step.closes_window(), step.is_active(operand.gradient.index))
        for variable in (stored_of(own.accumulator), own.marks):
            if variable is not None:
                zeros = tf.zeros(variable.shape, variable.dtype)
                View(own).write(variable, zeros, is_due)


def _zero() -> tf.Tensor:
    return tf.constant(0, tf.float64)


def _penalized(operand: Operand, view: View) -> tf.Tensor:
    g = view.read_gradient(operand)
    l1, l2 = operand.gradient.penalty or (None, None)
    if l2 is not None:
        g += view.read_weight() * (2 * tf.cast(l2, view.dtype))
    if l1 is not None:
        g += tf.sign(view.read_weight()) * tf.cast(l1, view.dtype)
    return g


def _decay_of(step: Step, operand: Operand, name: str, dtype: tf.DType) -> tf.Tensor:
    index = operand.gradient.index
    scaled = step.hyperparameters[name] * step.scales[index, 1]
    return tf.cast(tf.where(~step.exclusions[index, 0], scaled, 0), dtype)


def unclipped_gradient(step: Step, operand: Operand, view: View) -> tf.Tensor:
    """Unscaled and regularized."""
    g = _penalized(operand, view) / tf.cast(step.divisor, view.dtype)
    if operand.regularized:
        w = view.read_weight()
        g += w * (2 * _decay_of(step, operand, "l2", view.dtype))
        g += tf.sign(w) * _decay_of(step, operand, "l1", view.dtype)
    return g


def clip_factor(square_sum: tf.Tensor, limit: tf.Tensor) -> tf.Tensor:
    """As in Keras, an infinite norm gives NaN and not a quiet step of zero. 0 is no limit."""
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
    operand: Operand,
    view: View,
    square_sum: tf.Tensor,
    own_sum: tf.Tensor | None = None,
) -> Update:
    """`own_sum` is the square sum of the variable's gradient, if the view has only a piece."""
    g, index = unclipped_gradient(step, operand, view), operand.gradient.index
    rule, weight = step.settings.rule, view.read_weight()
    slots = {name: view.read(operand.buffers.slots[name]) for name in rule.slots}
    for name in rule.weight_copies:  # The weight may have got its value after the build.
        slots[name] = tf.where(tf.equal(step.update_number(), 1), weight, slots[name])
    return Update(
        undecayed=weight,
        gradient=clipped(step, view, g, square_sum, own_sum),
        slots=slots,
        rate=tf.cast(step.rate_of(index), view.dtype),
        decay=_decay_of(step, operand, rule.decay, view.dtype) if operand.decayed else None,
        adapts=~step.exclusions[index, 1],
        number=Scalar(tf.cast(step.update_number(), tf.float64), view.dtype),
    )


def write_update(step: Step, operand: Operand, view: View, update: Update) -> None:
    """Runs the rule, and stores what it gives."""
    rule = step.settings.rule
    weight = rule.run(update, step.hyperparameters)
    seed = step.seed_of(operand)
    view.write_weight(weight, tf.not_equal(step.scales[operand.gradient.index, 0], 0), seed)
    view.write_slots({name: update.slots[name] for name in rule.slots}, seed)


def _average(step: Step, operand: Operand, view: View) -> None:
    weight, t = view.read_weight(), step.update_number()
    momentum = step.hyperparameters["ema_momentum"]
    kept, gained = (tf.cast(share, view.dtype) for share in (momentum, 1 - momentum))
    blended = view.read(view.buffers.average) * kept + weight * gained
    average = tf.where(tf.equal(t, 1), weight, blended)
    view.write(view.buffers.average, average)
    if frequency := step.settings.ema_overwrite_frequency:
        view.write_weight(average, tf.equal(t % frequency, 0), step.seed_of(operand))
