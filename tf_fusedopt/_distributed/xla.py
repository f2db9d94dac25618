"""Compiles each replica's training step with XLA, except for the optimizer's collectives.

While the step is traced, calls of `apply` are only recorded, in a `Deferral`. They run after the
compiled part. An "obstacle" is an exception that says why a step cannot be split in this way.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _contexts
from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._graph import randomness, splitting
from tf_fusedopt._graph.index import Index
from tf_fusedopt._state.variables import initialized_at_once
from tf_fusedopt._step import deferred_apply
from tf_fusedopt._step.deferred_apply import Deferral, Deferred

_logger = logging.getLogger("tf_fusedopt")

# While a step that calls `strategy.run` is traced, this holds the compiler for the replicas.
_around_replicas: ContextVar[_Compiler | None] = ContextVar("around_replicas", default=None)


def jit_compile(step: Callable[..., Any] | None = None, **options: Any) -> Any:
    """Replaces `tf.function(step, jit_compile=True)` for a step that several replicas take.

    XLA compiles all of the step but the calls of `apply`, which run after it. A step that this
    would change, such as one that reads the weights after `apply`, runs without XLA and logs why.
    If the step has other collectives, such as a distributed tape's, XLA compiles the forward and
    backward passes in segments between them.

    Under a strategy, `step` is one replica's function, or a function that calls `strategy.run`.

    Example:
        @fo.jit_compile
        def train_step(x, y):
            with tf.GradientTape() as tape:
                loss = tf.reduce_mean(keras.losses.huber(y, model(x, training=True)))
            optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
            return loss

        losses = strategy.run(train_step, (x, y))  # Under Horovod, call it directly.

    Args:
        step: A Python function or method.
        **options: Other arguments of `tf.function`.
    """
    if "jit_compile" in options:
        raise ValueError(
            "`tf_fusedopt.jit_compile` takes no `jit_compile` argument, as it always compiles. "
            "Remove the argument, or use `tf.function` to run without XLA."
        )
    if step is None:
        return functools.partial(jit_compile, **options)
    if isinstance(step, tf.types.experimental.PolymorphicFunction) or not callable(step):
        raise ValueError(
            f"`tf_fusedopt.jit_compile` needs a plain Python function, not {step!r}. Use it in "
            "place of `tf.function`, and not on top of it."
        )
    _watch_strategies()
    name = f"function '{getattr(step, '__name__', step)}'"
    compiler = _Compiler(name, options.pop("autograph", True), lambda: None)
    return tf_internals.function_for_replicas(compiler.wrapped(step), autograph=False, **options)


def compiled_step_of(model: keras.Model, step: tf_internals.Step) -> tf_internals.Step:
    """Compiles a step of `fit`, `evaluate` or `predict`, or else turns the model's XLA off."""

    def switch_off() -> None:
        model.jit_compile = False

    return _Compiler(f"model '{model.name}'", False, switch_off).wrapped(step)


class _CannotSplit(Exception):
    """The step must run without XLA.

    The message completes the warning "Switching XLA off for ..., as its step ...".
    """


class _Communicates(Exception):
    """The step has collectives outside `apply`, as a distributed tape or synchronized layer has."""


class _RunsReplicas(Exception):
    """The step is not one replica's: it calls `strategy.run`."""


@dataclass
class _Trace:
    """One replica's traced step. It is a dataclass, as a merge call would take a tuple apart."""

    deferral: Deferral
    compiled: Any = None  # The concrete function, unless there is an obstacle.
    obstacle: Exception | None = None
    gradients: Sequence[tf.Tensor] = ()  # Set once `compiled` has been called.


@dataclass
class _Decision:
    """How to run a step. A process's replicas share it, as they must make the same merge calls."""

    updates: Any = None  # One concrete function for all replicas' `apply` calls, if any.
    obstacle: Exception | None = None


class _Compiler:
    """Compiles what it can of a step, inside a `tf.function` that XLA does not compile."""

    def __init__(self, name: str, autograph: bool, on_giving_up: Callable[[], None]) -> None:
        self._name, self._autograph, self._on_giving_up = name, autograph, on_giving_up
        self._has_given_up = False

    def wrapped(self, step: Callable[..., Any]) -> Callable[..., Any]:
        converted = tf_internals.with_autograph(step) if self._autograph else step

        @tf.autograph.experimental.do_not_convert
        @functools.wraps(step)
        def compiled_step(*arguments: Any, **options: Any) -> Any:
            if tf.executing_eagerly():  # Under `tf.config.run_functions_eagerly`.
                return step(*arguments, **options)
            return self._run(lambda: converted(*arguments, **options))

        return compiled_step

    def _run(self, step: Callable[[], Any]) -> Any:
        if self._has_given_up:
            return step()
        trace = _trace_compiled_part(step)
        decision = _on_all_replicas(_decide, trace)
        if decision.obstacle is None:
            return _run_in_two_parts(trace, decision.updates)
        if isinstance(decision.obstacle, _Communicates):
            return _run_in_clusters(step)
        if isinstance(decision.obstacle, _RunsReplicas):
            with _contexts.setting(_around_replicas, self):
                return step()
        self._give_up(decision.obstacle)
        return step()

    def _give_up(self, reason: Exception) -> None:
        if not self._has_given_up:  # Warn once, though every replica calls this.
            _logger.warning("Switching XLA off for %s, as its step %s.", self._name, reason)
            self._has_given_up = True
            self._on_giving_up()


@functools.cache
def _watch_strategies() -> None:
    """Hooks `Strategy.run` in its class, as we cannot know which strategy a step will call."""
    tf_internals.hook_strategy_run(_function_for_replicas)


def _function_for_replicas(function: Callable[..., Any]) -> Callable[..., Any]:
    """Returns what `strategy.run` should run in place of `function`.

    A step that calls `strategy.run` cannot be compiled whole. So its first trace is aborted here,
    and in the second trace the function for each replica is compiled instead.
    """
    if deferral := deferred_apply.active():
        deferral.obstacle = _RunsReplicas()
        raise deferral.obstacle
    if compiler := _around_replicas.get():
        # Unwrap a `tf.function`, as `strategy.run` does.
        return compiler.wrapped(getattr(function, "python_function", function))
    return function


def _on_all_replicas(action: Callable[[Sequence[_Trace]], Any], trace: _Trace) -> Any:
    """Runs `action` once for all replicas of this process. Under Horovod that is one."""
    context = tf.distribute.get_replica_context()
    if context is None:
        return action([trace])
    return context.merge_call(
        lambda strategy, traces: action(strategy.experimental_local_results(traces)), (trace,)
    )


def _trace_compiled_part(step: Callable[[], Any]) -> _Trace:
    deferral = Deferral()

    def compiled_part() -> tuple[Any, list[tf.Tensor]]:
        deferral.begin()
        result = step()
        randomness.draw_as_without_xla()
        return result, _tensors_in(deferral.calls)

    def refuse_collective() -> None:
        deferral.obstacle = _Communicates()
        raise deferral.obstacle

    function = tf.function(compiled_part, jit_compile=True, autograph=False)
    try:
        with (
            deferral.activated(),
            initialized_at_once(),
            tf_internals.on_merge_call(refuse_collective),
        ):
            compiled = function.get_concrete_function()
    except Exception:  # AutoGraph or Keras may re-raise an obstacle as another type.
        if not (deferral.obstacle or deferral.is_nested):
            raise
    if deferral.is_nested:
        reason = (
            "calls `apply` inside a branch, a loop or another `tf.function`. To keep XLA, call "
            "`apply` from the step itself"
        )
        return _Trace(deferral, obstacle=_CannotSplit(reason))
    if obstacle := deferral.obstacle or _obstacle_in(compiled, deferral):
        return _Trace(deferral, obstacle=obstacle)
    return _Trace(deferral, compiled)


def _obstacle_in(compiled: Any, deferral: Deferral) -> Exception | None:
    index = Index(compiled.graph)
    op_types = splitting.uncompilable_ops(index)
    if op_type := next((name for name in op_types if not splitting.is_collective(name)), None):
        return _CannotSplit(
            f"has an op that XLA cannot compile, {op_type}. To keep XLA, move it out of the step"
        )
    if splitting.takes_or_gives_strings(compiled.graph):
        return _CannotSplit(
            "takes or returns strings, which XLA cannot compile. To keep XLA, drop them or convert "
            "them to numbers in the dataset"
        )
    if splitting.has_an_unbounded_list(index):
        return _CannotSplit(
            "differentiates a `tf.while_loop` that has no bound. To keep XLA, give the loop "
            "`maximum_iterations`"
        )
    if variable := splitting.variable_on_another_device(compiled):
        return _CannotSplit(
            f"uses '{variable}', which lies on another device. To keep XLA, create that variable "
            "in the strategy's scope"
        )
    # The all-reduces that weight the loss must run before the compiled part. Until they have,
    # stand-ins take the place of their results.
    operands = [deferred_sum.operand for deferred_sum in deferral.sums]
    stand_ins = [deferred_sum.stand_in for deferred_sum in deferral.sums]
    if op_types or not splitting.can_run_ahead(compiled.graph, operands, stand_ins):
        return _Communicates()
    return None


def _decide(traces: Sequence[_Trace]) -> _Decision:
    """Decides whether the step can be split, without adding ops to the caller's graph."""
    if obstacles := [t.obstacle for t in traces if t.obstacle]:
        # If one replica cannot use XLA at all, that decides for the others too.
        return _Decision(
            obstacle=max(obstacles, key=lambda obstacle: isinstance(obstacle, _CannotSplit))
        )
    if not any(t.deferral.calls for t in traces):
        return _Decision()
    try:
        updates, op_ranges = _trace_updates([t.deferral.calls for t in traces])
    except TypeError as error:
        if "out of scope" not in str(error):
            raise
        reason = (
            "computes a tensor that the optimizer reads through a callable, such as a learning "
            "rate. To keep XLA, assign the tensor to a variable, and let the callable read that"
        )
        return _Decision(obstacle=_CannotSplit(reason))
    for trace, replica_op_ranges in zip(traces, op_ranges, strict=True):
        starts = [call.position for call in trace.deferral.calls]
        if variable := splitting.conflicting_variable(
            trace.compiled, updates, starts, replica_op_ranges
        ):
            reason = (
                f"uses '{variable}' after `apply`. With XLA, `apply` runs last, which would change "
                "the result. To keep XLA, use that variable before `apply` or outside the step"
            )
            return _Decision(obstacle=_CannotSplit(reason))
    return _Decision(updates)


def _trace_updates(calls: Sequence[Sequence[Deferred]]) -> tuple[Any, list[list[slice]]]:
    """Traces all replicas' updates as one function.

    That gives the collectives the same names as in a process that runs the step without XLA.

    Args:
        calls: Each replica's deferred calls of `apply`.

    Returns:
        The concrete function, and for each call the range of its ops in that function.
    """
    structure = [[call.grads for call in replica_calls] for replica_calls in calls]
    op_ranges: list[list[slice]] = []

    def updates(*tensors: tf.Tensor) -> None:
        remaining, graph = iter(tensors), tf.compat.v1.get_default_graph()
        flat = tf.nest.flatten(structure, expand_composites=True)
        flat = [next(remaining) if tf.is_symbolic_tensor(leaf) else leaf for leaf in flat]
        grads = tf.nest.pack_sequence_as(structure, flat, expand_composites=True)
        op_ranges.clear()

        @tf.autograph.experimental.do_not_convert
        def on_replica() -> None:
            replica = len(op_ranges)  # The replicas start in order, and each appends one list.
            op_ranges.append([])
            for call, call_grads in zip(calls[replica], grads[replica], strict=True):
                start = len(graph.get_operations())
                call.apply(call_grads)
                op_ranges[replica].append(slice(start, len(graph.get_operations())))

        tf.distribute.get_strategy().extended.call_for_each_replica(on_replica)

    specs = [
        tf.TensorSpec(tensor.shape, tensor.dtype)
        for replica_calls in calls
        for tensor in _tensors_in(replica_calls)
    ]
    with initialized_at_once():
        return tf.function(updates, autograph=False).get_concrete_function(*specs), op_ranges


def _run_in_two_parts(trace: _Trace, updates: Any) -> Any:
    """Runs the all-reduces that weight the loss, then the compiled part, then the updates."""
    sums = trace.deferral.sums
    operands = splitting.run_ahead(trace.compiled.graph, [item.operand for item in sums])
    totals = [item.total(operand) for item, operand in zip(sums, operands, strict=True)]
    result, trace.gradients = trace.compiled()
    for deferred_sum, total in zip(sums, totals, strict=True):
        tf_internals.redirect_consumers(deferred_sum.stand_in, total)

    def update(traces: Sequence[_Trace]) -> None:
        updates(*(tensor for t in traces for tensor in t.gradients))

    if updates is not None:
        _on_all_replicas(update, trace)
    return result


def _run_in_clusters(step: Callable[[], Any]) -> Any:
    """XLA compiles the forward and backward passes in segments, between the collectives."""
    with initialized_at_once():
        result = step()
    randomness.draw_as_without_xla()
    splitting.cluster_passes()
    return result


def _tensors_in(calls: Sequence[Deferred]) -> list[tf.Tensor]:
    flat = tf.nest.flatten([call.grads for call in calls], expand_composites=True)
    return list(filter(tf.is_symbolic_tensor, flat))
