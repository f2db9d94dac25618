"""The table that `summary()` prints."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt._distribution.exchange.packing import byte_size
from tf_fusedopt._distribution.exchange.protocol import Exchange
from tf_fusedopt._graph import regularizers
from tf_fusedopt._ops.interface import Gradient
from tf_fusedopt._ops.narrow import Narrow, stored_of
from tf_fusedopt._state.layout import ACCUMULATOR
from tf_fusedopt._state.state import State
from tf_fusedopt._state.table import Entry
from tf_fusedopt._state.variables import backing, path_of
from tf_fusedopt._step.plan import Plan, VariablePlan

_COLUMNS = ("Variable", "Shape", "Path", "State", "Bytes", "Decay", "Regularizer", "Sent")


def regularizer_paths(gradients: Sequence[Gradient], variables: Sequence[Any]) -> dict[int, str]:
    """Whether each variable's regularizer was fused in one call of `apply`, or why not."""
    missed = "tape (eager)" if tf.executing_eagerly() else "tape (not found in the gradient)"

    def unfused(variable: Any) -> str:
        own = getattr(variable, "regularizer", None)
        return missed if regularizers.is_fusable(own) else "tape (not L1 or L2)"

    return {g.index: "fused" if g.penalty else unfused(variables[g.index]) for g in gradients}


def table(
    variables: Sequence[Any],
    step: Plan,
    exchange: Exchange,
    state: State,
    regularizer_path: Mapping[int, str],
    replicas: int,
    decays: bool,
    groups: Sequence[str],
) -> str:
    excluded = state.replicas[0]["exclusions"].numpy()[:, 0]
    held: list[list[Entry]] = [[] for _ in variables]
    for entry in state.entries:
        if entry.row.index is not None:
            held[entry.row.index].append(entry)
    rows: list[Sequence[str]] = [_COLUMNS]
    for index, (variable, plan) in enumerate(zip(variables, step.variables, strict=True)):
        own = getattr(variable, "regularizer", None)
        rows.append(
            (
                path_of(variable),
                str(tuple(variable.shape)),
                plan.choice.description,
                _formats(held[index]),
                f"{_bytes(held[index]):,}",
                _decay(own, plan, excluded[index], decays),
                "-" if own is None else regularizer_path.get(index, "not traced yet"),
                exchange.describe(step, index, state.replicas[0].buffers[index], replicas),
            )
        )
    if groups:
        rows = [(*row, own) for row, own in zip(rows, ["Group", *groups], strict=True)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    rows.insert(1, ["-" * width for width in widths])
    lines = ["  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]
    total = sum(map(_bytes, held))
    weights = sum(backing(each).shape.num_elements() or 0 for each in variables)
    lines.append(f"State on one replica: {total:,} bytes, {total / max(weights, 1):.2f} a weight")
    return "\n".join(lines)


def _formats(entries: Sequence[Entry]) -> str:
    def label(variable: tf.Variable) -> str:
        return variable.format.label if isinstance(variable, Narrow) else variable.dtype.name

    slots = dict.fromkeys(label(each.copies[0]) for each in entries if each.row.slot)
    masters = [f"{label(e.copies[0])} master" for e in entries if e.row.role == "master"]
    windows = [label(e.copies[0]) for e in entries if e.row.role == ACCUMULATOR]
    narrow = [f"{each} accumulator" for each in windows if each.endswith("16")]
    return ", ".join([*slots, *masters, *narrow]) or "-"


def _bytes(entries: Sequence[Entry]) -> int:
    return sum(byte_size(stored_of(each.copies[0])) for each in entries)


def _decay(own: Any, plan: VariablePlan, excluded: bool, decays: bool) -> str:
    sources = [] if own is None else [f"layer {getattr(own, '__name__', type(own).__name__)}"]
    if not excluded:
        sources += ["weight_decay"] * (decays and plan.decayed)
        sources += ["optimizer regularizer"] * plan.regularized
    return " + ".join(sources) or ("none (excluded)" if excluded else "none")
