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
from tf_fusedopt._graph.index import Index, ops_in_current_graph, propagate
from tf_fusedopt._state.buckets import fill_buckets

# Smaller calls would cost more to launch than they save. A smaller model keeps its one call.
BUCKET_BYTES = 25 << 20
_MAX_BUCKETS = 64  # Roughly: a large model gets larger buckets, and not more of them.
# A gradient counts as small if a bucket has room for this many of its size.
_SMALL_PER_BUCKET = 16
_MATRIX_PRODUCTS = re.compile("MatMul|Einsum|Conv")


class Bucket(NamedTuple):
    """The gradients of one call, and the tensors that the call takes only to wait for them."""

    gradients: Sequence[Gradient]
    waits: Sequence[tf.Tensor] = ()


def is_large(parameters: Sequence[Parameter], gradients: Sequence[Gradient]) -> bool:
    """Whether a step has enough to gain from buckets."""
    sizes = (_bytes_of(gradient, parameters) for gradient in gradients)
    return not tf.executing_eagerly() and sum(sizes) > BUCKET_BYTES


def in_buckets(parameters: Sequence[Parameter], gradients: Sequence[Gradient]) -> list[Bucket]:
    """Splits the gradients into buckets, in the order that the backward pass fills them.

    The last bucket takes every gradient that is not applied early, and must run last.
    """
    if not is_large(parameters, gradients):
        return [Bucket(gradients)]
    index = Index()
    if index.hides_uses():  # Then there is no telling when a weight is last read.
        return [Bucket(gradients)]

    # A gradient's depth in the graph tells when it is ready. The order in which the ops were
    # created would mislead, as a tape adds up a shared variable's gradients at its very end.
    depths = propagate(ops_in_current_graph(g.values for g in gradients), _depth, control=False)
    sizes = {g: _bytes_of(g, parameters) for g in gradients}
    # A gradient that this graph does not compute has depth 0 or none, and joins the last bucket.
    by_readiness = [g for g in gradients if depths.get(_op_of(g))]
    by_readiness.sort(key=lambda g: (depths[_op_of(g)], sizes[g]))
    capacity = max(BUCKET_BYTES, sum(sizes.values()) / _MAX_BUCKETS)
    groups = fill_buckets((g, None, max(sizes[g], 1), capacity) for g in by_readiness)

    # For each op, the position in `by_readiness` of the first gradient that is computed from it.
    first_dependent = index.first_after(list(map(_op_of, by_readiness)))
    remaining, buckets = dict.fromkeys(gradients), []
    for group in groups[:-1]:
        readers = {g: list(index.readers_of(parameters[g.index].weight)) for g in group}
        # A small variable that no matrix product reads, such as a bias, is left for the last
        # bucket, because XLA repeats an elementwise read in ops all over the backward pass.
        updated_now = [
            g
            for g in group
            if _SMALL_PER_BUCKET * sizes[g] > capacity or any(map(_is_matrix_product, readers[g]))
        ]
        # Once these gradients exist, the ops that read the weights in `updated_now` have run.
        after_reads = [
            by_readiness[first_dependent[op]]
            for g in updated_now
            for op in readers[g]
            if op in first_dependent
        ]
        # The call also waits for the group's postponed gradients, so that they are computed now
        # and the tensors that they are computed from can be freed.
        waits = [g.values for g in dict.fromkeys([*group, *after_reads]) if g not in updated_now]
        buckets += [Bucket(updated_now, waits)] if updated_now else []
        for gradient in updated_now:
            del remaining[gradient]
    return [*buckets, Bucket(list(remaining))]


def _bytes_of(gradient: Gradient, parameters: Sequence[Parameter]) -> int:
    """The size of a dense gradient. Any other kind counts as 0."""
    if gradient.source != Source.DENSE or gradient.values is None:
        return 0
    return (
        parameters[gradient.index].weight.shape.num_elements() or 0
    ) * gradient.values.dtype.size


def _is_matrix_product(operation: tf.Operation) -> bool:
    return bool(_MATRIX_PRODUCTS.search(operation.type))


def _depth(op: tf.Operation, input_depths: list[int]) -> int:
    """The length of the longest chain of ops that leads to `op`."""
    return max(input_depths, default=-1) + 1


def _op_of(gradient: Gradient) -> tf.Operation | None:
    values = gradient.values
    return values.op if values is not None and tf.is_symbolic_tensor(values) else None
