"""Sorts a replica's gradients into calls: one for each device, implementation and rule."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._graph import early
from tf_fusedopt._ops import interface, native
from tf_fusedopt._ops.interface import Buffers, Gradient, Implementation, Operand, Source, Step
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._step.gradients import addends_of, range_check
from tf_fusedopt._step.plan import Plan

# TensorFlow's graph optimizer takes a time that is quadratic in the number of an op's inputs.
_MAX_OPERANDS = 1024


class Call(NamedTuple):
    implementation: Implementation
    device: str
    step: Step
    operands: list[Operand]


def accumulate(
    plan: Plan, step: Step, buffers: Sequence[Buffers], gradients: Sequence[Gradient]
) -> list[tf.Tensor]:
    done = []
    gradients = [part for each in gradients for part in _parts_of(plan, each, buffers[each.index])]
    for bucket in early.in_buckets(buffers, gradients):  # No weight is written, so none waits.
        calls = sort(plan, step, buffers, bucket.gradients)
        with _rows_checked(calls):
            for call in calls:
                with tf.device(call.device):
                    done.append(call.implementation.accumulate(call.step, call.operands))
    return done


def _parts_of(plan: Plan, gradient: Gradient, buffers: Buffers) -> Sequence[Gradient]:
    variable = plan.variables[gradient.index]
    return [gradient] if variable.overwritten else addends_of(gradient, buffers, variable.is_native)


def measure(
    plan: Plan, step: Step, buffers: Sequence[Buffers], gradients: Sequence[Gradient]
) -> tf.Tensor:
    if not gradients:
        return tf.zeros([], tf.float64)
    calls = sort(plan, step, buffers, gradients)
    with _rows_checked(calls):
        return tf.add_n([_measure(call) for call in calls])


def update(
    plan: Plan,
    step: Step,
    buffers: Sequence[Buffers],
    gradients: Sequence[Gradient],
    whole: Collection[int] = (),
    total: tf.Tensor | None = None,
) -> tf.Tensor:
    """Returns the square sum, which `total` gives if it is known."""
    present = {gradient.index for gradient in gradients}
    # As in Keras, an average advances whether or not its variable has a gradient.
    absent = [
        Gradient(index, Source.ABSENT)
        for index, own in enumerate(buffers)
        if own.average is not None and index not in present
    ]
    buckets = [early.Bucket([*gradients, *absent])]
    is_repeated = len(present) < len(gradients)
    if total is None and not step.settings.needs_global_norm and not is_repeated:
        buckets = early.in_buckets(buffers, [*gradients, *absent])
    parts: list[tf.Tensor] = []
    for bucket in buckets:
        waits = tuple(parts) if bucket is buckets[-1] else bucket.waits
        calls = sort(plan, dataclasses.replace(step, waits=waits), buffers, bucket.gradients, whole)
        with _rows_checked(calls):
            if total is None and len(calls) > 1 and step.settings.needs_global_norm:
                total = tf.add_n([_measure(call) for call in calls])
            parts += [_update(call, total) for call in calls]
    if len(parts) == 1:
        return parts[0]
    with tf.control_dependencies(parts):
        return tf.add_n(parts) if total is None else tf.identity(total)


def _update(call: Call, total: tf.Tensor | None) -> tf.Tensor:
    """A branch makes the host wait for a GPU, but that costs less than products that go unused."""
    step, operands = call.step, call.operands
    with tf.device(call.device):
        closes = step.closes_window() if step.settings.rule.multiplies_matrices else None
        if closes is None:
            return call.implementation.update(step, operands, total)
        closing = dataclasses.replace(step, is_closing=True)
        return tf.cond(
            closes,
            lambda: call.implementation.update(closing, operands, total),
            lambda: tf.zeros([], tf.float64),
        )


def _measure(call: Call) -> tf.Tensor:
    with tf.device(call.device):
        return call.implementation.measure(call.step, call.operands)


def sort(
    plan: Plan,
    step: Step,
    buffers: Sequence[Buffers],
    gradients: Sequence[Gradient],
    whole: Collection[int] = (),
    averages: bool = True,
) -> list[Call]:
    """`whole` are variables of which every row is known to be present.

    A variable that is listed twice is updated twice, as in Keras, but decays once.
    """
    listed = Counter(gradient.index for gradient in gradients)
    seen: Counter[int] = Counter()
    calls: dict[tuple[int, Implementation, str, Rule | None], list[Operand]] = {}
    for gradient in gradients:
        index = gradient.index
        own, variable, turn = buffers[index], plan.variables[index], seen[index]
        seen[index] += 1
        marked = gradient.source == Source.ACCUMULATED and own.marks is not None
        operand = Operand(
            own,
            gradient,
            decayed=variable.decayed and turn == 0,
            regularized=variable.regularized and turn == 0,
            lazy=variable.lazy
            and (gradient.source == Source.SPARSE or (marked and index not in whole)),
            averaged=averages and own.average is not None and seen[index] == listed[index],
        )
        implementation = variable.choice.implementation
        calls.setdefault((turn, implementation, own.device, variable.rule), []).append(operand)
    return [
        Call(key[1], key[2], with_rule(step, key[3]), calls[key][start : start + _MAX_OPERANDS])
        for key in sorted(calls, key=lambda key: key[0])
        for start in range(0, len(calls[key]), _MAX_OPERANDS)
    ]


def with_rule(step: Step, rule: Rule | None) -> Step:
    settings = dataclasses.replace(step.settings, rule=rule or step.settings.rule)
    return dataclasses.replace(step, settings=settings)


def _rows_checked(calls: Sequence[Call]) -> contextlib.AbstractContextManager[None]:
    """A lone native call checks its own rows. On a GPU nothing does, as the host would wait."""
    if len(calls) == 1 and calls[0].implementation is native:
        return contextlib.nullcontext()
    checks = [
        range_check(operand.gradient.rows, operand.buffers)
        for call in calls
        if interface.is_host(call.device)
        for operand in call.operands
        if operand.gradient.source == Source.SPARSE
    ]
    return tf.control_dependencies([check for check in checks if check is not None])
