"""The portable path under XLA, for a rule without a kernel, in a step that XLA does not compile.

Sparse rows stay outside, as XLA would compile again for each number of them. On a CPU each variable
has a call of its own, so that those of one shape share a program. A GPU gets one call for all, as
it would wait for the host between them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import tensorflow as tf

from tf_fusedopt import _compat, _compat_functions
from tf_fusedopt._ops import portable, portable_pieces
from tf_fusedopt._ops.interface import Operand, Source, Step, is_host
from tf_fusedopt._ops.views import Seed, View

Stage = Callable[..., tf.Tensor]


def _is_plain() -> bool:
    return tf.executing_eagerly() or _compat.is_traced_for_xla(tf.compat.v1.get_default_graph())


def _fused(stage: Stage) -> Stage:
    def fused(*arguments: Any) -> tf.Tensor:
        if _is_plain():
            return stage(*arguments)
        return _compat_functions.call_compiled(lambda: stage(*arguments))

    return fused


@dataclass(frozen=True, eq=False)
class _OwnStep(Step):
    """Has one variable's rows as those of index 0, so that a trace does not depend on the index."""

    whole: Step = field(kw_only=True)
    operand: Operand = field(kw_only=True)

    def seed_of(self, operand: Operand) -> Seed:
        return self._outside(self.whole.seed_of(self.operand))

    def accumulation_seed_of(self, operand: Operand) -> Seed:
        return self._outside(self.whole.accumulation_seed_of(self.operand))

    def _outside(self, seed: Seed) -> Seed:
        def compute() -> tf.Tensor:
            with self.scales.graph.as_default():
                return seed()

        return compute


def _on_whole(stage: Stage, step: Step, operands: Sequence[Operand], *rest: Any) -> list[tf.Tensor]:
    if _is_plain() or not is_host(operands[0].buffers.device):
        return [_fused(stage)(step, operands, *rest)]
    tables = {"exclusions": step.exclusions, "scales": step.scales, "active": step.active}
    rows = {name: tf.split(t, t.shape[0]) for name, t in tables.items() if t is not None}
    parts = []
    for each in operands:
        own_rows = {name: split[each.gradient.index] for name, split in rows.items()}
        own = _OwnStep(**vars(step) | own_rows, whole=step, operand=each)
        first = replace(each, gradient=replace(each.gradient, index=0))
        parts.append(_fused(stage)(own, [first], *rest))
    return parts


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
    parts = _on_whole(stage, step, whole, *rest) if whole else []
    return [*parts, stage(step, rows, *rest)] if rows else parts


def _at_window_end(
    step: Step, operands: Sequence[Operand], action: Callable[[Step], tf.Tensor]
) -> tf.Tensor:
    """One branch for all of a CPU's calls."""
    closes = step.closes_window() if is_host(operands[0].buffers.device) else None
    if closes is None:
        return action(step)
    closing = replace(step, is_closing=True)
    return tf.cond(closes, lambda: action(closing), lambda: tf.zeros([], tf.float64))


def accumulate(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    return tf.add_n(_in_parts(portable.accumulate, step, operands))


def measure(step: Step, operands: Sequence[Operand]) -> tf.Tensor:
    return _at_window_end(
        step, operands, lambda step: tf.add_n(_in_parts(portable.measure, step, operands))
    )


def update(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor | None = None
) -> tf.Tensor:
    has_parts = is_host(operands[0].buffers.device) or any(each.lazy for each in operands)

    def update_all(step: Step) -> tf.Tensor:
        total = square_sum
        if total is None and step.settings.measures and has_parts:
            total = measure(step, operands)
        first, *others = _in_parts(portable.update, step, operands, total)
        with tf.control_dependencies(others):
            return tf.identity(first)

    return _at_window_end(step, operands, update_all)


measure_pieces = _fused(portable_pieces.measure_pieces)
probe_pieces = _fused(portable_pieces.probe_pieces)
apply_pieces = _fused(portable_pieces.apply_pieces)
