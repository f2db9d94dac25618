"""The portable path under XLA, for a rule without a kernel, in a step that XLA does not compile.

Sparse rows stay outside, as XLA would compile again for each number of them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_fusedopt import _compat, _compat_functions
from tf_fusedopt._ops import portable, portable_pieces
from tf_fusedopt._ops.interface import Operand, Source, Step
from tf_fusedopt._ops.views import View

Stage = Callable[..., tf.Tensor]


def _fused(stage: Stage) -> Stage:
    def fused(*arguments: Any) -> tf.Tensor:
        if tf.executing_eagerly() or _compat.is_traced_for_xla(tf.compat.v1.get_default_graph()):
            return stage(*arguments)
        return _compat_functions.call_compiled(lambda: stage(*arguments))

    return fused


def _in_parts(stage: Stage, step: Step, operands: Sequence[Operand], *rest: Any) -> list[tf.Tensor]:
    rows, whole = [], []
    for each in operands:
        if each.gradient.source != Source.SPARSE:
            whole.append(each)
        elif each.lazy or stage is portable.accumulate:
            rows.append(each)
        else:
            values = View(each.buffers).read_gradient(each)
            dense = replace(each.gradient, source=Source.DENSE, values=values, rows=None)
            whole.append(replace(each, gradient=dense))
    return [run(step, own, *rest) for run, own in ((_fused(stage), whole), (stage, rows)) if own]


def accumulate(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    return tf.add_n(_in_parts(portable.accumulate, step, operands))


def measure(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    return tf.add_n(_in_parts(portable.measure, step, operands))


def update(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor | None = None
) -> tf.Tensor:
    if square_sum is None and step.settings.measures and any(each.lazy for each in operands):
        square_sum = measure(step, operands)
    return _in_parts(portable.update, step, operands, square_sum)[0]


measure_pieces = _fused(portable_pieces.measure_pieces)
probe_pieces = _fused(portable_pieces.probe_pieces)
apply_pieces = _fused(portable_pieces.apply_pieces)
