"""The largest entries of some residuals, on their way out and back in."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence

import tensorflow as tf

from tf_fusedopt._ops import native, packed, portable_compression
from tf_fusedopt._ops.interface import Buffers, Compressor, Gradient, Source, Step
from tf_fusedopt._step import calls
from tf_fusedopt._step.plan import Plan

_MAX_ELEMENTS = 2**32 - 1  # The kernels count entries in 32 bits.


def entries_to_keep(buffers: Buffers, sparsity: float) -> int:
    if (size := packed.size_of(buffers)) > _MAX_ELEMENTS:
        raise ValueError(
            f"Variable '{buffers.name}' has 2**32 elements or more, so it cannot be compressed."
        )
    return max(1, round(size * (1 - sparsity)))


def compressor_of(call: calls.Call) -> Compressor:
    return native if call.implementation is native else portable_compression


def select(
    plan: Plan,
    step: Step,
    buffers: Sequence[Buffers],
    keep: Mapping[int, int],
    square_sum: tf.Tensor,
) -> tf.Tensor:
    """One replica's words. `keep` has the number of entries of each variable that sends any."""
    words = []
    for call, counts in _calls(plan, step, buffers, keep):
        with tf.device(call.device):
            words.append(compressor_of(call).select(step, call.operands, counts, square_sum))
    return tf.concat(words or [tf.zeros([0])], axis=0)


def scatter(
    plan: Plan,
    step: Step,
    buffers: Sequence[Buffers],
    keep: Mapping[int, int],
    square_sum: tf.Tensor,
    gathered: tf.Tensor,
    replicas: int,
) -> list[tf.Tensor]:
    """Takes all replicas' words off the weights, at the step's rate over its divisor."""
    words = {index: packed.words_of_entries(buffers[index], k) for index, k in keep.items()}
    left, done = tf.reshape(gathered, [replicas, sum(words.values())]), []
    for call, counts in _calls(plan, step, buffers, keep):
        length = sum(words[operand.gradient.index] for operand in call.operands)
        own, left = left[:, :length], left[:, length:]
        with tf.device(call.device):
            done.append(compressor_of(call).scatter(step, call.operands, counts, square_sum, own))
    return done


def _calls(
    plan: Plan, step: Step, buffers: Sequence[Buffers], keep: Mapping[int, int]
) -> Iterator[tuple[calls.Call, list[int]]]:
    bare = [Gradient(index, Source.ZERO) for index in keep]
    for call in calls.sort(plan, step, buffers, bare, averages=False):
        yield call, [keep[operand.gradient.index] for operand in call.operands]
