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

from tf_fusedopt._backends import portable, portable_shards
from tf_fusedopt._backends.interface import Parameter, Source, Step
from tf_fusedopt._backends.views import View
from tf_fusedopt._compat import (
    compiled_functions,
    tf_internals,
)

Stage = Callable[..., tf.Tensor]  # One part of a step, such as `portable.accumulate`.


def _compiled(stage: Stage) -> Stage:
    """Wraps `stage` to run under XLA, unless the caller is eager or is compiled already."""

    def compiled_stage(*arguments: Any) -> tf.Tensor:
        if tf.executing_eagerly() or tf_internals.is_traced_for_xla(
            tf.compat.v1.get_default_graph()
        ):
            return stage(*arguments)
        return compiled_functions.call_compiled(lambda: stage(*arguments))

    return compiled_stage


def _run_stage(
    stage: Stage, step: Step, parameters: Sequence[Parameter], *rest: Any
) -> list[tf.Tensor]:
    """Runs `stage` compiled for whole variables, and uncompiled for sparse rows."""
    rows, whole = [], []
    for parameter in parameters:
        if parameter.gradient.source != Source.SPARSE:
            whole.append(parameter)
        elif parameter.treatment.lazy or stage is portable.accumulate:
            rows.append(parameter)
        else:
            values = View(parameter).read_gradient(parameter)
            dense = replace(parameter.gradient, source=Source.DENSE, values=values, rows=None)
            whole.append(parameter.replace(gradient=dense))
    return [
        run(step, group, *rest)
        for run, group in ((_compiled(stage), whole), (stage, rows))
        if group
    ]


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


measure_shards = _compiled(portable_shards.measure_shards)
probe_shards = _compiled(portable_shards.probe_shards)
apply_shards = _compiled(portable_shards.apply_shards)
