"""Compiles a training step with XLA, up to its exchange."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._graph import splitting
from tf_fusedopt._step.deferral import Deferral, Deferred
from tf_fusedopt.horovod._collectives import is_own
from tf_fusedopt.horovod._new_variables import initialized_at_once

_logger = logging.getLogger("tf_fusedopt")


def jit_compile(step: Callable[..., Any] | None = None, **options: Any) -> Any:
    """In place of `tf.function(step, jit_compile=True)`, for a step with a distributed optimizer.

    XLA compiles all of the step but the calls of `apply`, which run after it. A step that this
    would change, such as one that reads the weights after `apply`, runs without XLA, with a notice.
    If the step has other collectives, such as a distributed tape's, XLA compiles the forward and
    backward passes in pieces between them.

    Example:
        @hvd.jit_compile
        def train_step(x, y):
            with tf.GradientTape() as tape:
                loss = loss_function(y, model(x, training=True))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

    Args:
        step: A Python function or method.
        **options: Other arguments of `tf.function`.
    """
    if "jit_compile" in options:
        raise ValueError("`hvd.jit_compile` takes no `jit_compile`. Use `tf.function` for that.")
    if step is None:
        return functools.partial(jit_compile, **options)
    if isinstance(step, tf.types.experimental.PolymorphicFunction) or not callable(step):
        raise ValueError(f"`hvd.jit_compile` needs a plain Python function, not {step!r}.")
    name = f"function '{getattr(step, '__name__', step)}'"
    split = _split(step, name, options.pop("autograph", True), lambda: None)
    return tf.function(functools.wraps(step)(split), autograph=False, **options)


def split_step_of(model: keras.Model, step: _compat.Step) -> _compat.Step:
    return _split(
        step, f"model '{model.name}'", False, lambda: setattr(model, "jit_compile", False)
    )


class _CannotSplit(Exception):
    """Its message completes "as the step ..."."""


class _Communicates(Exception):
    """The step has collectives of its own: a tape's, batch statistics, or the user's."""


def _split(
    step: Callable[..., Any], name: str, autograph: bool, on_giving_up: Callable[[], None]
) -> Callable[..., Any]:
    """`step`, for use inside a `tf.function` that XLA does not compile."""
    has_given_up = False

    def split(*arguments: Any, **options: Any) -> Any:
        nonlocal has_given_up
        if tf.executing_eagerly():  # Under `tf.config.run_functions_eagerly`.
            return step(*arguments, **options)
        if not has_given_up:
            try:
                return _run_in_two_parts(lambda: step(*arguments, **options), autograph)
            except _Communicates:
                return _run_in_clusters(lambda: step(*arguments, **options), autograph)
            except _CannotSplit as reason:
                _logger.warning("Switching XLA off for %s, as its step %s.", name, reason)
                has_given_up = True
                on_giving_up()
        if autograph:
            return tf.function(lambda: step(*arguments, **options))()
        return step(*arguments, **options)

    return split


def _run_in_two_parts(step: Callable[[], Any], autograph: bool) -> Any:
    """Adds nothing to the caller's graph if it raises."""
    deferral = Deferral()
    compiled = _trace_compiled_part(step, deferral, autograph)
    op_types = splitting.uncompilable_ops(compiled.graph)
    if op_types and all(each.startswith("Horovod") for each in op_types):
        raise _Communicates
    if op_type := next((each for each in op_types if not each.startswith("Horovod")), None):
        raise _CannotSplit(f"has an op that XLA cannot compile, {op_type}")
    if not deferral.calls:
        return compiled()[0]
    updates, spans = _trace_updates(deferral.calls)
    starts = [call.position for call in deferral.calls]
    if variable := splitting.shared_variable(compiled, updates, starts, spans):
        raise _CannotSplit(f"uses '{variable}' after `apply`, which would have to run last")
    result, gradients = compiled()
    updates(*gradients)
    return result


def _run_in_clusters(step: Callable[[], Any], autograph: bool) -> Any:
    """XLA compiles the forward and backward passes in pieces, between the collectives."""

    def clustered() -> Any:
        result = step()
        splitting.cluster_passes(communicates=is_own)
        return result

    with initialized_at_once():
        return tf.function(clustered, autograph=autograph)()


def _trace_compiled_part(step: Callable[[], Any], deferral: Deferral, autograph: bool) -> Any:
    def compiled_part() -> tuple[Any, list[tf.Tensor]]:
        deferral.begin()
        return step(), _tensors_in(deferral.calls)

    function = tf.function(compiled_part, jit_compile=True, autograph=autograph)
    try:
        with deferral.active(), initialized_at_once():
            compiled = function.get_concrete_function()
    except Exception:  # It may come in another type, from AutoGraph or Keras.
        if not deferral.is_nested:
            raise
    if deferral.is_nested:
        raise _CannotSplit("calls `apply` inside a branch, a loop or another `tf.function`")
    return compiled


def _trace_updates(calls: Sequence[Deferred]) -> tuple[Any, list[slice]]:
    """One function for all, so that its collectives have the names that they have without XLA."""
    structure, spans = [call.grads for call in calls], list[slice]()

    def updates(*tensors: tf.Tensor) -> None:
        given, graph = iter(tensors), tf.compat.v1.get_default_graph()
        flat = tf.nest.flatten(structure, expand_composites=True)
        flat = [next(given) if tf.is_symbolic_tensor(each) else each for each in flat]
        grads = tf.nest.pack_sequence_as(structure, flat, expand_composites=True)
        spans.clear()
        for call, own in zip(calls, grads, strict=True):
            start = len(graph.get_operations())
            call.apply(own)
            spans.append(slice(start, len(graph.get_operations())))

    specs = [tf.TensorSpec(each.shape, each.dtype) for each in _tensors_in(calls)]
    try:
        with initialized_at_once():
            return tf.function(updates, autograph=False).get_concrete_function(*specs), spans
    except TypeError as error:
        if "out of scope" not in str(error):
            raise
        raise _CannotSplit("hands one of its tensors to the optimizer through a callable") from None


@tf.autograph.experimental.do_not_convert
def _tensors_in(calls: Sequence[Deferred]) -> list[tf.Tensor]:
    flat = tf.nest.flatten([call.grads for call in calls], expand_composites=True)
    return list(filter(tf.is_symbolic_tensor, flat))
