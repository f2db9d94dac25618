"""Top-k sparsification and quantization, with error feedback, of many tensors at once.

These ops work with any optimizer. What replicas send is a vector of 32-bit words, whose size
wire_format.py gives. The ops read `step` only for its scale factors, and for whether it updates a
variable. If it does not, as when it is skipped because `square_sum` (the gradients' squared norm)
is not finite, they send zeros and write nothing.
"""

from __future__ import annotations

import itertools
from collections.abc import Iterator, Sequence
from dataclasses import replace

import tensorflow as tf

from tf_fusedopt._backends import native, portable_top_k, wire_format
from tf_fusedopt._backends.interface import (
    MAX_PARAMETERS_IN_A_CALL,
    Compressor,
    Gradient,
    Parameter,
    Source,
    Step,
)

_MAX_ELEMENTS = 2**32 - 1  # The kernels count the selected values in 32 bits.


def top_k_count(parameter: Parameter, sparsity: float) -> int:
    if (size := wire_format.sent_length_of(parameter)) > _MAX_ELEMENTS:
        raise ValueError(
            f"Variable '{parameter.name}' has 2**32 elements or more, which is too many for top-k "
            "compression. Split it into smaller variables."
        )
    return max(1, round(size * (1 - sparsity)))


def select_top_k(
    step: Step, errors: Sequence[Parameter], counts: Sequence[int], square_sum: tf.Tensor
) -> tf.Tensor:
    """Takes the largest values out of each weight, which is an error feedback buffer.

    `counts` has each parameter's k. A parameter's momentum, if any, is zeroed at the same indices.
    """
    words = []
    for compressor, run_slice in _calls(errors):
        with tf.device(errors[run_slice][0].device):
            parameters = _without_gradients(errors[run_slice])
            words.append(compressor.select(step, parameters, counts[run_slice], square_sum))
    return _joined(words)


def subtract_top_k(
    step: Step,
    parameters: Sequence[Parameter],
    counts: Sequence[int],
    square_sum: tf.Tensor,
    gathered: tf.Tensor,
    senders: int,
) -> list[tf.Tensor]:
    """Subtracts all senders' values from the weights, times `learning_rate / divisor`."""
    lengths = list(map(wire_format.words_of_top_k, parameters, counts))
    remaining, results = tf.reshape(gathered, [senders, sum(lengths)]), []
    for compressor, run_slice in _calls(parameters):
        length = sum(lengths[run_slice])
        words, remaining = remaining[:, :length], remaining[:, length:]
        with tf.device(parameters[run_slice][0].device):
            targets = _without_gradients(parameters[run_slice])
            results.append(compressor.scatter(step, targets, counts[run_slice], square_sum, words))
    return results


def add_top_k(
    step: Step,
    totals: Sequence[Parameter],
    counts: Sequence[int],
    gathered: tf.Tensor,
    senders: int,
) -> None:
    """Adds all senders' values to the weights, times each variable's `step.scales[index, 0]`."""
    divisor = tf.constant(1, tf.float64)
    adding = replace(step, learning_rate=tf.constant(-1, tf.float64), divisor=divisor)
    subtract_top_k(adding, totals, counts, tf.constant(0, tf.float64), gathered, senders)


def quantize(
    step: Step, errors: Sequence[Parameter], bits: int, square_sum: tf.Tensor
) -> tf.Tensor:
    """Adds the gradients to the error feedback buffers, and returns the sums quantized.

    The `weight` of each of `errors` is such a buffer, and its `shard_range` selects tiles (2-D
    blocks), not elements. Those tiles gain the gradient, times
    `step.scales[index, 0] / step.divisor`. They then keep only the rounding error.
    """
    words = []
    for compressor, run_slice in _calls(errors):
        with tf.device(errors[run_slice][0].device):
            words.append(compressor.quantize(step, errors[run_slice], bits, square_sum))
    return _joined(words)


def dequantize(
    step: Step, errors: Sequence[Parameter], bits: int, gathered: tf.Tensor, senders: int
) -> list[tf.Tensor]:
    """Returns the sums over the senders, at the gradients' scale, and 0 outside `shard_range`."""
    lengths = [wire_format.words_of_codes(parameter, bits) for parameter in errors]
    remaining = tf.reshape(gathered, [senders, sum(lengths)])
    sums: list[tf.Tensor] = []
    for compressor, run_slice in _calls(errors):
        length = sum(lengths[run_slice])
        with tf.device(errors[run_slice][0].device):
            words, remaining = remaining[:, :length], remaining[:, length:]
            values = compressor.dequantize(step, _without_gradients(errors[run_slice]), bits, words)
            padded = tf.split(values, list(map(wire_format.padded_size, errors[run_slice])))
            sums += map(_in_shape_of, errors[run_slice], padded)
    return sums


def runs_of(parameters: Sequence[Parameter]) -> Iterator[slice]:
    """Yields runs of adjacent parameters that fit in one call, in the same order on any device."""
    start = 0
    for _, run in itertools.groupby(
        parameters, lambda parameter: (parameter.device, parameter.is_native)
    ):
        end = start + len(list(run))
        for first in range(start, end, MAX_PARAMETERS_IN_A_CALL):
            yield slice(first, min(first + MAX_PARAMETERS_IN_A_CALL, end))
        start = end


def _calls(parameters: Sequence[Parameter]) -> Iterator[tuple[Compressor, slice]]:
    for run_slice in runs_of(parameters):
        yield native if parameters[run_slice.start].is_native else portable_top_k, run_slice


def _without_gradients(parameters: Sequence[Parameter]) -> list[Parameter]:
    return [
        parameter.replace(gradient=Gradient(parameter.index, Source.ZERO))
        for parameter in parameters
    ]


def _joined(words: Sequence[tf.Tensor]) -> tf.Tensor:
    return tf.concat(words or [tf.zeros([0])], axis=0)


def _in_shape_of(parameter: Parameter, padded: tf.Tensor) -> tf.Tensor:
    shape = parameter.weight.shape
    if padded.shape[0] > shape.num_elements():
        padded = tf.slice(padded, [0], [shape.num_elements()])
    return tf.reshape(padded, shape)
