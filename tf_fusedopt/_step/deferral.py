"""Lets `apply` wait until a step's compiled part has ended, as collectives cannot run under XLA."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextvars import ContextVar
from typing import Any, NamedTuple

import tensorflow as tf

from tf_fusedopt._state.variables import backing


class Deferred(NamedTuple):
    """One call of `apply`."""

    apply: Callable[[Sequence[Any]], None]
    grads: list[Any]
    weights: list[tf.Variable]
    position: int  # The number of ops in the compiled part before it.


class Deferral:
    """The calls of `apply` in one trace."""

    def __init__(self) -> None:
        self.graph: tf.Graph = None
        self.calls: list[Deferred] = []
        self.is_nested = False

    @tf.autograph.experimental.do_not_convert
    def begin(self) -> None:
        """At the start of the compiled part."""
        self.graph, self.calls = tf.compat.v1.get_default_graph(), []

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        token = _active.set(self)
        try:
            yield
        finally:
            _active.reset(token)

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
            # Not a quiet return: a nested function would keep its trace, and never update.
            self.is_nested = True
            raise ValueError("`apply` cannot leave a branch, a loop or a nested function.")
        given, weights = list(map(_with_wide_indices, grads)), list(map(backing, variables))
        self.calls.append(Deferred(apply, given, weights, len(graph.get_operations())))


def _with_wide_indices(gradient: Any) -> Any:
    """Outside XLA, TensorFlow keeps int32 on the host, and would copy it there from a GPU."""
    if isinstance(gradient, tf.IndexedSlices) and getattr(gradient.indices, "dtype", 0) is tf.int32:
        indices = tf.cast(gradient.indices, tf.int64)
        return tf.IndexedSlices(gradient.values, indices, gradient.dense_shape)
    return gradient


_active: ContextVar[Deferral | None] = ContextVar("deferral", default=None)


def is_active() -> bool:
    return _active.get() is not None


def current(communicator: Any) -> Deferral | None:
    """For an optimizer with that `Communicator`. One that exchanges nothing need not wait."""
    deferral = _active.get()
    return deferral if deferral and communicator and communicator.size > 1 else None
