"""Cuts an update into kernel calls that run during the backward pass, to free gradients early.

TensorFlow keeps reads and writes in program order by itself. But where a call overwrites a
weight that the backward pass may still read, TensorFlow and XLA keep that order by copying the
weight. So each call also takes, and ignores, gradients that were computed from all those reads.
"""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._backends.interface import Gradient, Parameter, Source
from tf_fusedopt._graph.index import Index, folded, made_here
from tf_fusedopt._state.buckets import fill_buckets

# Smaller calls would cost more to launch than they save. A smaller model keeps its one call.
BUCKET_BYTES = 25 << 20
_MAX_BUCKETS = 64
_PRODUCTS = re.compile("MatMul|Einsum|Conv")


class Bucket(NamedTuple):
    """The gradients of one call, and the tensors that the call takes only to wait for them."""

    gradients: Sequence[Gradient]
    waits: Sequence[tf.Tensor] = ()


def is_large(parameters: Sequence[Parameter], gradients: Sequence[Gradient]) -> bool:
    """Whether a step has enough to gain from buckets."""
    sizes = (_bytes_of(gradient, parameters) for gradient in gradients)
    return not tf.executing_eagerly() and sum(sizes) > BUCKET_BYTES


def in_buckets(parameters: Sequence[Parameter], gradients: Sequence[Gradient]) -> list[Bucket]:
    """Buckets in the order that the backward pass fills them. The last one must run last."""
    if not is_large(parameters, gradients):
        return [Bucket(gradients)]
    index = Index()
    if index.hides_uses():
        return [Bucket(gradients)]

    # Not the order of creation: a tape adds up a shared variable's gradients at its very end.
    depths = folded(made_here(g.values for g in gradients), _depth, control=False)
    sizes = {g: _bytes_of(g, parameters) for g in gradients}
    made = [g for g in gradients if depths.get(_op_of(g))]
    made.sort(key=lambda g: (depths[_op_of(g)], sizes[g]))
    capacity = max(BUCKET_BYTES, sum(sizes.values()) / _MAX_BUCKETS)
    groups = fill_buckets((g, None, max(sizes[g], 1), capacity) for g in made)

    first_after = index.first_after(list(map(_op_of, made)))
    left, buckets = dict.fromkeys(gradients), []
    for group in groups[:-1]:
        readers = {g: list(index.readers_of(parameters[g.index].weight)) for g in group}
        # XLA repeats an elementwise read, such as a bias's, in ops all over the backward pass.
        # These variables go last. Their gradients are still due now, which frees their inputs.
        updated_now = [
            g for g in group if 16 * sizes[g] > capacity or any(map(_is_product, readers[g]))
        ]
        later = [
            made[first_after[op]] for g in updated_now for op in readers[g] if op in first_after
        ]
        waits = [g.values for g in dict.fromkeys([*group, *later]) if g not in updated_now]
        buckets += [Bucket(updated_now, waits)] if updated_now else []
        for gradient in updated_now:
            del left[gradient]
    return [*buckets, Bucket(list(left))]


def _bytes_of(gradient: Gradient, parameters: Sequence[Parameter]) -> int:
    if gradient.source != Source.DENSE or gradient.values is None:
        return 0
    return (
        parameters[gradient.index].weight.shape.num_elements() or 0
    ) * gradient.values.dtype.size


def _is_product(operation: tf.Operation) -> bool:
    return bool(_PRODUCTS.search(operation.type))


def _depth(op: tf.Operation, of_inputs: list[int]) -> int:
    return max(of_inputs, default=-1) + 1


def _op_of(gradient: Gradient) -> tf.Operation | None:
    values = gradient.values
    return values.op if values is not None and tf.is_symbolic_tensor(values) else None
