"""Compiles the update of portable.py (plain TensorFlow ops) with XLA.

This serves an update rule that has no native kernel, in a training step that XLA does not compile
as a whole. Updates of single rows stay uncompiled, as XLA would recompile whenever the number of
rows changes.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_fusedopt._backends import portable, portable_matrices, portable_shards
from tf_fusedopt._backends.interface import Parameter, Source, Step
from tf_fusedopt._backends.views import View
from tf_fusedopt._compat import (
    compiled_functions,
    tf_internals,
)

Stage = Callable[..., Any]  # One part of a step, such as `portable.accumulate`.


def _compiled(stage: Stage) -> Stage:
    """Wraps `stage` to run under XLA, unless the caller is eager or is compiled already."""

    def compiled_stage(*arguments: Any) -> Any:
        if tf.executing_eagerly() or tf_internals.is_under_xla():
            return stage(*arguments)
        return compiled_functions.call_compiled(lambda: stage(*arguments))

    return compiled_stage


def _run_stage(
    stage: Stage, step: Step, parameters: Sequence[Parameter], *rest: Any
) -> list[tf.Tensor]:
    """Runs `stage` compiled for whole variables, and uncompiled for sparse rows."""
    rows, whole = [], []
    for parameter in parameters:
        by_rows = parameter.treatment.lazy or stage is portable.accumulate
        if by_rows and parameter.gradient.source == Source.SPARSE:
            rows.append(parameter)
        else:
            whole.append(_with_dense_gradient(parameter))
    return [
        run(step, group, *rest)
        for run, group in ((_compiled(stage), whole), (stage, rows))
        if group
    ]


def _with_dense_gradient(parameter: Parameter) -> Parameter:
    if parameter.gradient.source != Source.SPARSE:
        return parameter
    values = View(parameter).read_gradient(parameter)
    dense = replace(parameter.gradient, source=Source.DENSE, values=values, rows=None)
    return parameter.replace(gradient=dense)


def accumulate(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    return tf.add_n(_run_stage(portable.accumulate, step, parameters))


def measure(step: Step, parameters: Sequence[Parameter]) -> tf.Tensor:
    return tf.add_n(_run_stage(portable.measure, step, parameters))


def update(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor | None = None
) -> tf.Tensor:
    # Row updates and whole variables get separate calls, so first take the norm of all gradients.
    if (
        square_sum is None
        and step.settings.measures
        and any(parameter.treatment.lazy for parameter in parameters)
    ):
        square_sum = measure(step, parameters)
    return _run_stage(portable.update, step, parameters, square_sum)[0]


def propose(
    step: Step, by_owner: Sequence[Sequence[Parameter]], square_sum: tf.Tensor, owner: int
) -> dict[int, tf.Tensor]:
    dense = [list(map(_with_dense_gradient, owned)) for owned in by_owner]
    with tf.control_dependencies(step.waits):
        return _compiled(portable_matrices.propose)(
            replace(step, waits=()), dense, square_sum, owner
        )


measure_each = portable.measure_each  # Rows and whole variables would need two calls.
proposal_dtype = portable_matrices.proposal_dtype
commit = _compiled(portable_matrices.commit)
measure_shards = _compiled(portable_shards.measure_shards)
probe_shards = _compiled(portable_shards.probe_shards)
apply_shards = _compiled(portable_shards.apply_shards)
