"""Groups a replica's gradients into calls, and runs them.

There is a call for each device, implementation (native kernels or plain TensorFlow ops) and update
rule. A `Parameter` is a variable with its optimizer state. In a large model, gradients are first
cut into "buckets", whose calls can run during the backward pass and so free the gradients early.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Collection, Sequence
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._backends import interface
from tf_fusedopt._backends.interface import (
    MAX_PARAMETERS_IN_A_CALL,
    Gradient,
    Implementation,
    Parameter,
    Source,
    Step,
)
from tf_fusedopt._backends.rule import Rule
from tf_fusedopt._graph import optimizer_in_backward
from tf_fusedopt._step import matrices
from tf_fusedopt._step.gradients import addends_of, range_check


class Call(NamedTuple):
    step: Step
    parameters: list[Parameter]  # With their gradients.

    @property
    def implementation(self) -> Implementation:
        return self.parameters[0].implementation

    @property
    def device(self) -> str:
        return self.parameters[0].device


def accumulate(
    step: Step, parameters: Sequence[Parameter], gradients: Sequence[Gradient]
) -> list[tf.Tensor]:
    addends = []
    for gradient in gradients:
        parameter = parameters[gradient.index]
        addends += [gradient] if parameter.is_overwritten else addends_of(gradient, parameter)
    results = []
    # Accumulating writes no weight, so it need not wait for the backward pass to read them.
    for bucket in optimizer_in_backward.in_buckets(parameters, addends):
        calls = sort(step, parameters, bucket.gradients)
        with _rows_checked(calls):
            for call in calls:
                with tf.device(call.device):
                    results.append(call.implementation.accumulate(call.step, call.parameters))
    return results


def measure(
    step: Step, parameters: Sequence[Parameter], gradients: Sequence[Gradient]
) -> tf.Tensor:
    """Returns the gradients' squared norm."""
    if not gradients:
        return tf.zeros([], tf.float64)
    calls = sort(step, parameters, gradients)
    with _rows_checked(calls):
        return tf.add_n([_measure(call) for call in calls])


def measure_each(
    step: Step, parameters: Sequence[Parameter], gradients: Sequence[Gradient]
) -> tf.Tensor:
    """Returns the squared norm of each parameter's gradient, or 0 if it has none."""
    square_sums = tf.zeros([len(parameters)], tf.float64)
    calls = sort(step, parameters, gradients)
    with _rows_checked(calls):
        for call in calls:
            with tf.device(call.device):
                terms = call.implementation.measure_each(call.step, call.parameters)
            indices = tf.constant([[parameter.index] for parameter in call.parameters], tf.int64)
            square_sums = tf.tensor_scatter_nd_add(square_sums, indices, terms)
    return square_sums


def update(
    step: Step,
    parameters: Sequence[Parameter],
    gradients: Sequence[Gradient],
    square_sum: tf.Tensor | None = None,
    with_all_rows: Collection[int] = (),
) -> tf.Tensor:
    """Returns the gradients' squared norm, which `square_sum` gives if it is known."""
    present = {gradient.index for gradient in gradients}
    # As in Keras, a moving average advances whether or not its variable has a gradient.
    absent = [
        Gradient(parameter.index, Source.ABSENT)
        for parameter in parameters
        if parameter.average is not None and parameter.index not in present
    ]
    buckets = [optimizer_in_backward.Bucket([*gradients, *absent])]
    is_repeated = len(present) < len(gradients)
    if square_sum is None and not step.settings.needs_global_norm and not is_repeated:
        buckets = optimizer_in_backward.in_buckets(parameters, [*gradients, *absent])
    square_sums: list[tf.Tensor] = []
    for bucket in buckets:
        waits = tuple(square_sums) if bucket is buckets[-1] else bucket.waits
        waiting = dataclasses.replace(step, waits=(*step.waits, *waits))
        calls = sort(waiting, parameters, bucket.gradients, with_all_rows)
        with _rows_checked(calls):
            if square_sum is None and len(calls) > 1 and step.settings.needs_global_norm:
                square_sum = tf.add_n([_measure(call) for call in calls])
            square_sums += [_update(call, square_sum) for call in calls]
    if not square_sums and square_sum is not None:
        return square_sum
    if len(square_sums) == 1:
        return square_sums[0]
    with tf.control_dependencies(square_sums):
        return tf.add_n(square_sums) if square_sum is None else tf.identity(square_sum)


def _update(call: Call, square_sum: tf.Tensor | None) -> tf.Tensor:
    """Runs one call. A rule on matrices gets a `tf.cond`, to skip its products while accumulating.

    The `tf.cond` makes the host wait for a GPU, but that costs less than the unused products.
    """
    step, parameters = call
    with tf.device(call.device):
        # A variable with `overwrite_with_gradient` has no rule, and so no matrix.
        if not step.settings.rule.takes_matrices or parameters[0].matrix is None:
            return call.implementation.update(step, parameters, square_sum)
        if (is_last := step.is_last_micro_step()) is None:
            return matrices.update(step, parameters, square_sum)
        last = dataclasses.replace(step, is_last=True)
        return tf.cond(
            is_last,
            lambda: matrices.update(last, parameters, square_sum),
            lambda: tf.zeros([], tf.float64),
        )


def _measure(call: Call) -> tf.Tensor:
    with tf.device(call.device):
        return call.implementation.measure(call.step, call.parameters)


def sort(
    step: Step,
    parameters: Sequence[Parameter],
    gradients: Sequence[Gradient],
    with_all_rows: Collection[int] = (),
    averages: bool = True,
) -> list[Call]:
    """Groups the gradients into calls.

    A variable that is listed twice is updated twice, as in Keras, but decays once.

    Args:
        step: Shared by all calls, except for the rule.
        parameters: All of the optimizer's parameters.
        gradients: The gradients of any of those parameters.
        with_all_rows: The variables of which every row is known to have had a gradient.
        averages: Whether the calls advance the moving averages.
    """
    times_listed = Counter(gradient.index for gradient in gradients)
    seen: Counter[int] = Counter()
    calls: dict[tuple[int, Implementation, str, Rule | None], list[Parameter]] = {}
    for gradient in gradients:
        index = gradient.index
        parameter, occurrence = parameters[index].replace(gradient=gradient), seen[index]
        seen[index] += 1
        is_last_occurrence = seen[index] == times_listed[index]
        parameter.averaged = averages and is_last_occurrence and parameter.average is not None
        if occurrence > 0:
            parameter.treatment = parameter.treatment._replace(decayed=False, regularized=False)
        if parameter.treatment.lazy and not _knows_its_rows(parameter, with_all_rows):
            parameter.treatment = parameter.treatment._replace(lazy=False)
        key = occurrence, parameter.implementation, parameter.device, parameter.treatment.rule
        calls.setdefault(key, []).append(parameter)
    return [
        Call(step.with_rule(rule), members[start : start + MAX_PARAMETERS_IN_A_CALL])
        for (*_, rule), members in sorted(calls.items(), key=lambda item: item[0][0])
        for start in range(0, len(members), MAX_PARAMETERS_IN_A_CALL)
    ]


def _knows_its_rows(parameter: Parameter, with_all_rows: Collection[int]) -> bool:
    """Whether a lazy update, which changes only the rows with a gradient, has a list of those."""
    if parameter.gradient.source == Source.ACCUMULATED:
        return parameter.marks is not None and parameter.index not in with_all_rows
    return parameter.gradient.source == Source.SPARSE


def _rows_checked(calls: Sequence[Call]) -> contextlib.AbstractContextManager[None]:
    """Returns a scope whose ops run after the sparse gradients' indices have been checked.

    A lone native call checks them itself. A GPU's are not checked, as the host would have to wait.
    """
    if len(calls) == 1 and calls[0].parameters[0].is_native:
        return contextlib.nullcontext()
    checks = [
        range_check(parameter.gradient.rows, parameter)
        for call in calls
        if interface.is_host(call.device)
        for parameter in call.parameters
        if parameter.gradient.source == Source.SPARSE
    ]
    return tf.control_dependencies([check for check in checks if check is not None])
