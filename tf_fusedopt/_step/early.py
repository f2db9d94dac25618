"""Cuts a step into calls that run during the backward pass, so that gradients die young.

The order of reads and writes is TensorFlow's to keep, and it does. But where a call overwrites a
weight that the backward pass may still read, TensorFlow and XLA keep it by copying the weight. So
each call also takes, and ignores, gradients that were computed from all of those reads.
"""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._ops.interface import Buffers, Gradient, Source
from tf_fusedopt._state.buckets import fill_buckets

# Smaller calls would cost more to launch than they save. A smaller model keeps its one call.
BUCKET_BYTES = 25 << 20
_MAX_BUCKETS = 64
# What they return is the weight's own memory, or XLA computes it where it is used.
_VIEWS = frozenset(
    {"ReadVariableOp", "Identity", "StopGradient", "Reshape", "Squeeze", "ExpandDims"}
    | {"Cast", "Transpose"}
)
_SHAPES = ("Shape", "ShapeN", "Size", "Rank")  # XLA knows these without their input.
_PRODUCTS = re.compile("MatMul|Einsum|Conv")
# A loop returns the handles that it takes, and its gradient does not use them.
_LOOPS = ("While", "StatelessWhile")


class Bucket(NamedTuple):
    gradients: Sequence[Gradient]
    waits: Sequence[tf.Tensor] = ()


def is_large(buffers: Sequence[Buffers], gradients: Sequence[Gradient]) -> bool:
    """Whether a step has enough to gain from buckets."""
    sizes = (_bytes_of(each, buffers) for each in gradients)
    return not tf.executing_eagerly() and sum(sizes) > BUCKET_BYTES


def in_buckets(buffers: Sequence[Buffers], gradients: Sequence[Gradient]) -> list[Bucket]:
    """In the order in which the backward pass makes the gradients. The last must run last."""
    if not is_large(buffers, gradients):
        return [Bucket(gradients)]
    operations = tf.compat.v1.get_default_graph().get_operations()
    if any(map(_hides_reads, operations)):
        return [Bucket(gradients)]

    depths, sizes = _depths_of(operations), {each: _bytes_of(each, buffers) for each in gradients}
    made = [each for each in gradients if depths.get(_op_of(each))]
    made.sort(key=lambda each: (depths[_op_of(each)], sizes[each]))
    capacity = max(BUCKET_BYTES, sum(sizes.values()) / _MAX_BUCKETS)
    groups = fill_buckets((each, None, max(sizes[each], 1), capacity) for each in made)

    first_after = _first_gradient_after(operations, made)
    left, buckets = dict.fromkeys(gradients), []
    for group in groups[:-1]:
        readers = {each: list(_readers_of(buffers[each.index].weight)) for each in group}
        # XLA repeats an elementwise read, such as a bias's, in ops all over the backward pass.
        # These variables go last. Their gradients are still due now, which frees their inputs.
        own = [g for g in group if 16 * sizes[g] > capacity or any(map(_is_product, readers[g]))]
        later = [made[first_after[op]] for g in own for op in readers[g] if op in first_after]
        waits = [each.values for each in dict.fromkeys([*group, *later]) if each not in own]
        buckets += [Bucket(own, waits)] if own else []
        for each in own:
            del left[each]
    return [*buckets, Bucket(list(left))]


def _bytes_of(gradient: Gradient, buffers: Sequence[Buffers]) -> int:
    if gradient.source != Source.DENSE or gradient.values is None:
        return 0
    return (buffers[gradient.index].weight.shape.num_elements() or 0) * gradient.values.dtype.size


def _is_product(operation: tf.Operation) -> bool:
    return bool(_PRODUCTS.search(operation.type))


def _hides_reads(operation: tf.Operation) -> bool:
    """Whether it can read a variable in a way that TensorFlow does not order before a write."""
    if "PyFunc" in operation.type:
        return True
    passes_handle = any(
        each.dtype == tf.resource and each.consumers() for each in operation.outputs
    )
    return passes_handle and bool(operation.inputs) and operation.type not in _LOOPS


def _depths_of(operations: Sequence[tf.Operation]) -> dict[tf.Operation | None, int]:
    """Not the order of creation: a tape adds up a shared variable's gradients at its very end."""
    depths: dict[tf.Operation | None, int] = {}
    for op in operations:
        depths[op] = max((depths.get(each.op, 0) + 1 for each in op.inputs), default=0)
    return depths


def _op_of(gradient: Gradient) -> tf.Operation | None:
    values = gradient.values
    return values.op if values is not None and tf.is_symbolic_tensor(values) else None


def _first_gradient_after(
    operations: Sequence[tf.Operation], gradients: Sequence[Gradient]
) -> dict[tf.Operation | None, int]:
    """For each op, the position of the first gradient that is computed from it."""
    first = {_op_of(each): i for i, each in reversed(list(enumerate(gradients)))}
    for op in reversed(operations):
        if op in first and op.type not in _SHAPES:
            for source in (each.op for each in op.inputs):
                first[source] = min(first.get(source, first[op]), first[op])
    return first


def _readers_of(weight: tf.Variable) -> Iterator[tf.Operation]:
    pending = [tf.convert_to_tensor(weight.handle)]
    while pending:
        for op in pending.pop().consumers():
            if op.type in _VIEWS:
                pending += op.outputs
            else:
                yield op
