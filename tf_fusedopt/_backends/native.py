"""Runs each stage of a step by calling one of this package's C++ and CUDA ops.

interface.py describes the stages, and custom_ops/binding/call.h the ops' arguments. The ops call a
shard a "piece". `square_sum` is the gradients' squared norm, and "words" are the 32-bit units of a
compressed gradient.
"""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tf_fusedopt._backends import interface, library, wire_format
from tf_fusedopt._backends.basic_rules import GRADIENT_DESCENT
from tf_fusedopt._backends.flat_buffer import Slice
from tf_fusedopt._backends.formats import Format
from tf_fusedopt._backends.interface import Gradient, Parameter, Source, Step
from tf_fusedopt._backends.low_precision import format_of, stored_of

# Each variable has a 64-bit "layout" that tells the op its inputs and options. These are its bits,
# as in `LayoutBits` of call.h. Bits 0 to 2 hold the gradient's `Source`.
_PENALIZED, _DECAYED, _REGULARIZED, _LAZY, _HAS_MASTER, _HAS_AVERAGE, _HAS_MARKS, _ROUNDED_NORM = (
    1 << bit for bit in range(3, 11)
)
_REMAINDER, _NO_MASTER = 1 << 17, 2 << 17  # Values of a 2-bit field: the master weight's format.
_HAS_MOMENTUM = 1 << 19
_SLOT_FORMAT_SHIFT = 11  # From here, two bits hold the `Format` of each slot, such as momentum.
_INDEX_SHIFT = 32  # The upper half holds the variable's index.
# In the order of `FoStage` in custom_ops/abi.h, and then `kAdvance` of call.h.
_STAGES = (
    *("accumulate", "measure", "update", "select", "scatter"),
    *("measure_pieces", "probe_pieces", "apply_pieces", "quantize", "dequantize", "advance"),
)
_STAGES_WITH_A_RULE = ("update", "probe_pieces", "apply_pieces", "advance")


def accumulate(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    return _call("accumulate", step, parameters)


def measure(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    return _call("measure", step, parameters)


def measure_each(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    return measure_shards(step, parameters)[:, 0]  # Without ranges, the op takes whole variables.


def update(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor | None = None
) -> tf.Tensor:
    # The kernel measures only a norm that the update needs.
    if square_sum is None and step.settings.measures and not step.settings.needs_a_norm:
        square_sum = measure(step, parameters)
    return _call("update", step, parameters, square_sum)


def proposal_dtype(step: Step, parameter: Parameter) -> tf.DType:
    assert step.settings.rule.transform is not None
    return step.settings.rule.transform.dtype(step.hyperparameters)


def propose(
    step: Step, by_owner: Sequence[Sequence[Parameter]], square_sum: tf.Tensor, owner: int
) -> dict[int, tf.Tensor]:
    """Proposes the steps. The kernel writes the directions end to end, so a stack is a slice."""
    stacks = interface.stacks_of(by_owner[owner])
    parameters = list(itertools.chain(*stacks, *by_owner[:owner], *by_owner[owner + 1 :]))
    without_decay = [
        parameter.replace(
            shard_range=(0, parameter.weight.shape.num_elements()),
            treatment=parameter.treatment._replace(decayed=False),
        )
        for parameter in parameters
    ]
    directions = _call("advance", step, without_decay, square_sum)
    _sized(directions, sum(parameter.weight.shape.num_elements() for parameter in parameters))
    transform, proposals, offset = step.settings.rule.transform, {}, 0
    assert transform is not None
    for stack in stacks:
        size = len(stack) * stack[0].weight.shape.num_elements()
        matrices = (
            stack[0].require_matrix().stack_of(directions[offset : offset + size], len(stack))
        )
        offset += size
        steps = transform.function(matrices, step.hyperparameters, stack[0].device)
        for parameter, matrix in zip(stack, tf.unstack(steps), strict=True):
            proposals[parameter.index] = parameter.require_matrix().to_variable(matrix)
    return proposals


def commit(
    step: Step,
    parameters: Sequence[Parameter],
    square_sum: tf.Tensor,
    proposals: dict[int, tf.Tensor],
) -> tf.Tensor:
    # `propose` has already unscaled, regularized and clipped the gradients.
    settings = replace(step.settings.after_clipping(), rule=GRADIENT_DESCENT)
    descent = replace(step, settings=settings, divisor=tf.ones([]), waits=())
    with_steps = [
        parameter.replace(
            gradient=Gradient(parameter.index, Source.DENSE, proposals[parameter.index]),
            treatment=parameter.treatment._replace(regularized=False),
        )
        for parameter in parameters
    ]
    return update(descent, with_steps, square_sum)


def select(
    step: Step, parameters: Sequence[Parameter], counts: Sequence[int], square_sum: tf.Tensor
) -> tf.Tensor:
    words = sum(
        wire_format.words_of_top_k(parameter, k)
        for parameter, k in zip(parameters, counts, strict=True)
    )
    return _sized(_call("select", step, parameters, square_sum, counts), words)


def scatter(
    step: Step,
    parameters: Sequence[Parameter],
    counts: Sequence[int],
    square_sum: tf.Tensor,
    words: tf.Tensor,
) -> tf.Tensor:
    return _call("scatter", step, parameters, square_sum, counts, [words])


def quantize(
    step: Step, parameters: Sequence[Parameter], bits: int, square_sum: tf.Tensor
) -> tf.Tensor:
    words = _call("quantize", step, parameters, square_sum, _tilings_of(parameters, bits))
    return _sized(
        words, sum(wire_format.words_of_codes(parameter, bits) for parameter in parameters)
    )


def dequantize(
    step: Step, parameters: Sequence[Parameter], bits: int, words: tf.Tensor
) -> tf.Tensor:
    values = _call("dequantize", step, parameters, None, _tilings_of(parameters, bits), [words])
    return _sized(values, sum(wire_format.padded_size(parameter) for parameter in parameters))


def _tilings_of(parameters: Sequence[Parameter], bits: int) -> list[int]:
    """Returns (bits, rows, columns) for each parameter, in one flat list."""
    all_tiles = (wire_format.tiles_of(parameter, bits) for parameter in parameters)
    return [number for tiles in all_tiles for number in (bits, tiles.rows, tiles.columns)]


def _sized(vector: tf.Tensor, size: int) -> tf.Tensor:
    vector.set_shape([size])
    return vector


def measure_shards(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    sums = _call("measure_pieces", step, parameters)
    sums.set_shape([len(parameters), 2])
    return sums


def probe_shards(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    return _call("probe_pieces", step, parameters, square_sum, last_inputs=[sums])


def apply_shards(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor, sums: tf.Tensor
) -> tf.Tensor:
    return _call("apply_pieces", step, parameters, square_sum, last_inputs=[sums])


def join(parts: Sequence[tf.Tensor]) -> tf.Tensor:
    """Concatenates tensors of static shapes into one float32 vector."""
    vector = library.load().ops.fused_opt_join(tf.constant(1.0), parts)
    return _sized(vector, sum(part.shape.num_elements() for part in parts))


def assign(vector: tf.Tensor, variables: Sequence[tf.Variable], offsets: Sequence[int]) -> None:
    handles = [variable.handle for variable in variables]
    library.load().ops.fused_opt_assign(vector, handles, offsets=offsets)


def sort_rows(rows: tf.Tensor, row_count: int) -> tuple[tf.Tensor, tf.Tensor]:
    """Stably sorts int64 row indices. Returns them and their original positions."""
    return library.load().ops.fused_opt_sort_rows(rows, row_count=row_count)


def _call(
    stage: str,
    step: Step,
    parameters: Sequence[Parameter],
    square_sum: tf.Tensor | None = None,
    counts: Sequence[int] = (),
    last_inputs: Sequence[tf.Tensor] = (),
) -> tf.Tensor:
    settings = step.settings
    kernel = settings.rule.kernel if stage in _STAGES_WITH_A_RULE else ""
    inputs = [*_fixed_inputs(step, kernel, parameters, square_sum), *step.waits]
    layout: list[int] = []
    variables: list[tf.Variable] = []
    for parameter in parameters:
        gradient = parameter.gradient
        layout_bits = _layout_of(stage, step, parameter)
        state_names = library.variables_of(_STAGES.index(stage), kernel, layout_bits)
        for position, slot in enumerate(name for name in state_names if name in parameter.slots):
            layout_bits |= format_of(parameter.slots[slot]) << _SLOT_FORMAT_SHIFT + 2 * position
        layout.append(layout_bits | parameter.index << _INDEX_SHIFT)
        variables += [stored_of(parameter.get(name)) for name in state_names]
        inputs += [part for part in (gradient.values, gradient.rows) if part is not None]
    ranges = (wire_format.sent_range_of(p) if counts else p.shard_range for p in parameters)
    # A `Slice` is a part of a larger variable, which the op takes once, with each slice's offset.
    holders = (
        variable.holder if isinstance(variable, Slice) else variable for variable in variables
    )
    return getattr(library.load().ops, f"fused_opt_{stage}")(
        [*inputs, *last_inputs],
        list({id(holder): holder.handle for holder in holders}.values()),
        rule=kernel,
        layout=layout,
        keep=counts,
        spans=[edge for bounds in ranges for edge in bounds or ()],
        offsets=[variable.offset if isinstance(variable, Slice) else -1 for variable in variables],
        waits=len(step.waits),
        names=[parameter.name for parameter in parameters],
        clip=int(settings.clip),
        skip_nonfinite=settings.skip_nonfinite,
        window=settings.accumulation_steps,
        ema_overwrite_frequency=settings.ema_overwrite_frequency,
    )


def _layout_of(stage: str, step: Step, parameter: Parameter) -> int:
    """Returns the bit flags that tell the op which inputs and options this variable has."""
    gradient = parameter.gradient
    uses_accumulator = stage == "accumulate" or gradient.source == Source.ACCUMULATED
    return (
        gradient.source
        | _PENALIZED * (gradient.penalty is not None)
        | _DECAYED * parameter.treatment.decayed
        | _REGULARIZED * parameter.treatment.regularized
        | _LAZY * parameter.treatment.lazy
        | _HAS_MASTER * (parameter.master is not None)
        | _REMAINDER * (format_of(parameter.master) is Format.REMAINDER)
        | _NO_MASTER * parameter.rounds_weight
        | _HAS_AVERAGE * (stage == "update" and parameter.averaged)
        | _HAS_MARKS * (uses_accumulator and parameter.marks is not None)
        | _HAS_MOMENTUM * (stage == "select" and bool(parameter.slots))
        | _ROUNDED_NORM * step.settings.rounded_norm
    )


def _fixed_inputs(
    step: Step, kernel: str | None, parameters: Sequence[Parameter], square_sum: tf.Tensor | None
) -> list[tf.Tensor]:
    """Returns the inputs with which every op begins, in the order of `FixedInput` in call.h."""
    rule = step.settings.rule
    names = library.settings_of(kernel)
    empty = tf.constant([], tf.float32)
    indices = [parameter.index for parameter in parameters]
    has_all_variables = indices == list(range(step.exclusions.shape[0]))

    def rows_for_call(table: tf.Tensor) -> tf.Tensor:
        return table if has_all_variables else tf.gather(table, tf.constant(indices, tf.int64))

    return [
        step.micro_step,
        tf.cast(step.learning_rate, tf.float32),
        tf.cast(step.divisor, tf.float32),
        step.hyperparameters.in_order(rule.decay if n == "weight_decay" else n for n in names),
        _penalties(parameters) if any(p.gradient.penalty for p in parameters) else empty,
        rows_for_call(step.exclusions),
        empty if step.active is None else rows_for_call(step.active),
        empty if square_sum is None else square_sum,
        rows_for_call(step.scales),
    ]


def _penalties(parameters: Sequence[Parameter]) -> tf.Tensor:
    zero = tf.constant(0, tf.float32)
    scalars = [
        zero if scalar is None else tf.cast(scalar, tf.float32)
        for parameter in parameters
        for scalar in parameter.gradient.penalty or (None, None)
    ]
    return tf.reshape(tf.stack(scalars), [-1, 2])
