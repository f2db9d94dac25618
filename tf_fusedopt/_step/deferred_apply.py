"""Takes the collectives out of a training step's XLA-compiled part, as XLA cannot run them.

Calls of the optimizer's `apply` are recorded, and run after that part. The all-reduces that give
each replica's loss its weight run before it.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import tensorflow as tf

from tf_fusedopt import _contexts
from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._state.variables import backing


class Deferred(NamedTuple):
    """One call of `apply`."""

    apply: Callable[[Sequence[Any]], None]
    grads: list[Any]
    weights: list[tf.Variable]
    position: int  # The number of ops in the compiled part before it.


class Sum(NamedTuple):
    """A sum over the replicas, which the compiled part needs."""

    total: Callable[[tf.Tensor], tf.Tensor]  # Runs the all-reduce.
    operand: tf.Tensor  # This replica's term, a tensor of the compiled part.
    stand_in: tf.Tensor  # Stands for the result, in the enclosing graph.


class Deferral:
    """The calls of `apply` and the sums in one trace."""

    def __init__(self) -> None:
        self.graph: tf.Graph = None
        self.calls: list[Deferred] = []
        self.sums: list[Sum] = []
        self.is_nested = False  # Whether `apply` was called in a branch, loop or inner function.
        self.obstacle: Exception | None = None  # The error that ended the trace on purpose.

    def begin(self) -> None:
        """Call it at the start of the compiled part."""
        self.graph, self.calls, self.sums = tf.compat.v1.get_default_graph(), [], []

    def activated(self) -> contextlib.AbstractContextManager[None]:
        return _contexts.setting(_active, self)

    def will_write(self) -> set[int]:
        """The `id` of each weight that the calls so far will update."""
        return {id(weight) for call in self.calls for weight in call.weights}

    def add(
        self,
        apply: Callable[[Sequence[Any]], None],
        grads: Sequence[Any],
        variables: Sequence[Any],
    ) -> None:
        graph = tf.compat.v1.get_default_graph()
        if graph is not self.graph:
            # Raise to abort the trace. Otherwise a nested function would cache one with no update.
            self.is_nested = True
            raise ValueError(
                "`apply` is called inside a branch, a loop or a nested function, so it cannot be "
                "moved out of the XLA-compiled step, where its collectives cannot run. Call "
                "`apply` from the training step itself."
            )
        gradients, weights = list(map(_with_wide_indices, grads)), list(map(backing, variables))
        self.calls.append(Deferred(apply, gradients, weights, len(graph.get_operations())))

    def total(self, total: Callable[[tf.Tensor], tf.Tensor], operand: tf.Tensor) -> tf.Tensor:
        """Returns a stand-in for `total(operand)`, a sum over the replicas without a gradient."""
        # A sum after an `apply` stays in place. If it moved ahead, this process would run its
        # collectives in another order than a process that does not use XLA.
        if self.calls or tf.compat.v1.get_default_graph() is not self.graph:
            return total(operand)
        with self.graph.outer_graph.as_default(), tf_internals.unchecked_numerics():
            stand_in = tf.constant(math.nan, operand.dtype, operand.shape)
        self.sums.append(Sum(total, operand, stand_in))
        return stand_in


def _with_wide_indices(gradient: Any) -> Any:
    """Casts sparse indices to int64, as outside XLA a GPU's int32 would be copied to the host."""
    if isinstance(gradient, tf.IndexedSlices) and getattr(gradient.indices, "dtype", 0) is tf.int32:
        indices = tf.cast(gradient.indices, tf.int64)
        return tf.IndexedSlices(gradient.values, indices, gradient.dense_shape)
    return gradient


_active: ContextVar[Deferral | None] = ContextVar("deferral", default=None)


def active() -> Deferral | None:
    return _active.get()


def is_active() -> bool:
    return _active.get() is not None


def current(replicas: int) -> Deferral | None:
    """The active deferral, or None for a single replica, which has no collective to defer."""
    deferral = _active.get()
    return deferral if deferral and replicas > 1 else None
