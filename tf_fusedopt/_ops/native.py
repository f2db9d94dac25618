"""The custom ops. custom_ops/binding/call.h describes their operands."""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._ops import library, packed
from tf_fusedopt._ops.arena import Slice
from tf_fusedopt._ops.formats import Format
from tf_fusedopt._ops.interface import Operand, Source, Step
from tf_fusedopt._ops.narrow import format_of, stored_of

_PENALIZED, _DECAYED, _REGULARIZED, _LAZY, _HAS_MASTER, _HAS_AVERAGE, _HAS_MARKS, _ROUNDED_NORM = (
    1 << bit for bit in range(3, 11)
)
_SLOT_FORMAT_SHIFT, _REMAINDER, _NO_MASTER, _KEY_SHIFT = 11, 1 << 17, 2 << 17, 32
_STAGES = ["accumulate", "measure", "update", "select", "scatter"]
_STAGES += ["measure_pieces", "probe_pieces", "apply_pieces", "quantize", "dequantize"]


def accumulate(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    return _call("accumulate", step, operands)


def measure(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    return _call("measure", step, operands)


def update(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor | None = None
) -> tf.Tensor:
    if (own := step.settings.rule.native_update) is not None:
        return own(step, operands, square_sum)
    return _call("update", step, operands, square_sum)


def select(
    step: Step, operands: Sequence[Operand], keep: Sequence[int], square_sum: tf.Tensor
) -> tf.Tensor:
    words = sum(packed.words_of_entries(o.buffers, k) for o, k in zip(operands, keep, strict=True))
    return _sized(_call("select", step, operands, square_sum, keep), words)


def scatter(
    step: Step,
    operands: Sequence[Operand],
    keep: Sequence[int],
    square_sum: tf.Tensor,
    words: tf.Tensor,
) -> tf.Tensor:
    return _call("scatter", step, operands, square_sum, keep, [words])


def quantize(
    step: Step, operands: Sequence[Operand], bits: int, square_sum: tf.Tensor
) -> tf.Tensor:
    words = _call("quantize", step, operands, square_sum, _cuts_of(operands, bits))
    return _sized(words, sum(packed.words_of_codes(each.buffers, bits) for each in operands))


def dequantize(step: Step, operands: Sequence[Operand], bits: int, words: tf.Tensor) -> tf.Tensor:
    values = _call("dequantize", step, operands, None, _cuts_of(operands, bits), [words])
    return _sized(values, sum(packed.padded_size(each.buffers) for each in operands))


def _cuts_of(operands: Sequence[Operand], bits: int) -> list[int]:
    all_tiles = (packed.tiles_of(each.buffers, bits) for each in operands)
    return [number for tiles in all_tiles for number in (bits, tiles.rows, tiles.columns)]


def _sized(vector: tf.Tensor, size: int) -> tf.Tensor:
    vector.set_shape([size])
    return vector


def measure_pieces(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    sums = _call("measure_pieces", step, operands)
    sums.set_shape([len(operands), 2])
    return sums


def probe_pieces(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    return _call("probe_pieces", step, operands, square_sum, last_inputs=[sums])


def apply_pieces(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    return _call("apply_pieces", step, operands, square_sum, last_inputs=[sums])


def join(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """One float32 vector. Shapes are static."""
    vector = library.load().ops.fused_opt_join(tf.constant(1.0), parts)
    return _sized(vector, sum(each.shape.num_elements() for each in parts))


def assign(vector: tf.Tensor, variables: Sequence[tf.Variable], offsets: Sequence[int]) -> None:
    handles = [variable.handle for variable in variables]
    library.load().ops.fused_opt_assign(vector, handles, offsets=offsets)


def sort_rows(rows: tf.Tensor, row_count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """The int64 rows of a table in order, and where each was. The sort is stable."""
    return library.load().ops.fused_opt_sort_rows(rows, row_count=row_count)


def _call(
    stage: str,
    step: Step,
    operands: Sequence[Operand],
    square_sum: tf.Tensor | None = None,
    keep: Sequence[int] = (),
    last_inputs: Sequence[tf.Tensor] = (),
) -> tf.Tensor:
    settings = step.settings
    inputs = [*_fixed_inputs(step, operands, square_sum), *step.waits]
    layout: list[int] = []
    variables: list[tf.Variable] = []
    for operand in operands:
        buffers, gradient = operand.buffers, operand.gradient
        word = _layout_of(stage, step, operand)
        roles = library.variables_of(_STAGES.index(stage), settings.rule.kernel, word)
        for position, slot in enumerate(role for role in roles if role in buffers.slots):
            word |= format_of(buffers.slots[slot]) << _SLOT_FORMAT_SHIFT + 2 * position
        layout.append(word | gradient.index << _KEY_SHIFT)
        variables += [stored_of(buffers.get(role)) for role in roles]
        inputs += [part for part in (gradient.values, gradient.rows) if part is not None]
    spans = (packed.span_of(each.buffers) if keep else each.buffers.span for each in operands)
    holders = (each.holder if isinstance(each, Slice) else each for each in variables)
    return getattr(library.load().ops, f"fused_opt_{stage}")(
        [*inputs, *last_inputs],
        list({id(holder): holder.handle for holder in holders}.values()),
        rule=settings.rule.kernel,
        layout=layout,
        keep=keep,
        spans=[edge for span in spans for edge in span or ()],
        offsets=[each.offset if isinstance(each, Slice) else -1 for each in variables],
        waits=len(step.waits),
        names=[operand.buffers.name for operand in operands],
        clip=int(settings.clip),
        skip_nonfinite=settings.skip_nonfinite,
        window=settings.window,
        ema_overwrite_frequency=settings.ema_overwrite_frequency,
    )


def _layout_of(stage: str, step: Step, operand: Operand) -> int:
    buffers, gradient = operand.buffers, operand.gradient
    uses_window = stage == "accumulate" or gradient.source == Source.ACCUMULATED
    return (
        gradient.source
        | _PENALIZED * (gradient.penalty is not None)
        | _DECAYED * operand.decayed
        | _REGULARIZED * operand.regularized
        | _LAZY * operand.lazy
        | _HAS_MASTER * (buffers.master is not None)
        | _REMAINDER * (format_of(buffers.master) is Format.REMAINDER)
        | _NO_MASTER * buffers.rounds_weight
        | _HAS_AVERAGE * (stage == "update" and operand.averaged)
        | _HAS_MARKS * (uses_window and buffers.marks is not None)
        | _ROUNDED_NORM * step.settings.rounded_norm
    )


def _fixed_inputs(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor | None
) -> list[tf.Tensor]:
    rule = step.settings.rule
    names = library.settings_of(rule.kernel)
    nothing = tf.constant([], tf.float32)
    indices = [operand.gradient.index for operand in operands]
    is_whole = indices == list(range(step.exclusions.shape[0]))

    def own_rows(table: tf.Tensor) -> tf.Tensor:
        return table if is_whole else tf.gather(table, tf.constant(indices, tf.int64))

    return [
        step.micro_step,
        tf.cast(step.learning_rate, tf.float32),
        tf.cast(step.divisor, tf.float32),
        step.hyperparameters.in_order(rule.decay if n == "weight_decay" else n for n in names),
        _penalties(operands) if any(each.gradient.penalty for each in operands) else nothing,
        own_rows(step.exclusions),
        nothing if step.active is None else own_rows(step.active),
        nothing if square_sum is None else square_sum,
        own_rows(step.scales),
    ]


def _penalties(operands: Sequence[Operand]) -> tf.Tensor:
    zero = tf.constant(0, tf.float32)
    scalars = [
        zero if scalar is None else tf.cast(scalar, tf.float32)
        for operand in operands
        for scalar in operand.gradient.penalty or (None, None)
    ]
    return tf.reshape(tf.stack(scalars), [-1, 2])
