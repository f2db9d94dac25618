"""The table that `summary()` prints, from the `Engine` that holds a fused optimizer's state.

The column "Path" tells whether native kernels or plain TensorFlow ops update the variable, and
"Sent" how its gradient travels between replicas. A "tape" regularizer is one that was not fused
into the update, so `tf.GradientTape` computes its gradient.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt._backends.interface import Gradient, Treatment
from tf_fusedopt._backends.low_precision import LowPrecision, stored_of
from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._backends.rule import Rule
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._core.hyperparameters import is_dynamic, is_set
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.exchanges.packing import byte_size
from tf_fusedopt._graph import regularizers
from tf_fusedopt._state.layout import ACCUMULATOR
from tf_fusedopt._state.specs import StateTensor
from tf_fusedopt._state.variables import backing, path_of

_COLUMNS = ("Variable", "Shape", "Path", "State", "Bytes", "Decay", "Regularizer", "Sent")


def regularizer_status(gradients: Sequence[Gradient], variables: Sequence[Any]) -> dict[int, str]:
    """Whether each variable's regularizer was fused in one call of `apply`, or why not."""
    missed = "tape (eager)" if tf.executing_eagerly() else "tape (not found in the gradient)"

    def unfused(variable: Any) -> str:
        regularizer = getattr(variable, "regularizer", None)
        return missed if regularizers.is_fusable(regularizer) else "tape (not L1 or L2)"

    return {
        grad.index: "fused" if grad.penalty else unfused(variables[grad.index])
        for grad in gradients
    }


def table(engine: Engine) -> str:
    built, exchange = engine.require_built(), engine.algorithm.exchange()
    replica, plan = engine.state.replicas[0], engine.plan(Communicator())
    excluded = replica["exclusions"].numpy()[:, 0]  # Column 0 is the exclusion from weight decay.
    rules, scales = built.layout.variable_rules, replica["scales"].numpy()[:, 1]
    by_variable: list[list[StateTensor]] = [[] for _ in built.variables]
    for tensor in engine.state.tensors.values():
        if tensor.spec.index is not None:
            by_variable[tensor.spec.index].append(tensor)

    rows: list[Sequence[str]] = [_COLUMNS]
    for parameter, variable in zip(plan.treated(replica.parameters), built.variables, strict=True):
        index, regularizer = parameter.index, getattr(variable, "regularizer", None)
        decay = _scaled(rules[index].decay, engine.config[rules[index].decay], scales[index])
        rows.append(
            (
                path_of(variable),
                str(tuple(variable.shape)),
                built.choices[index][0].description,
                _formats(by_variable[index]),
                f"{_bytes(by_variable[index]):,}",
                _decay(regularizer, parameter.treatment, excluded[index], decay),
                "-"
                if regularizer is None
                else built.regularizer_status.get(index, "not traced yet"),
                exchange.describe(plan, parameter, engine.communicator.size),
            )
        )
    if built.layout.rule.takes_matrices:
        column = ["Rule", *map(_rule, rules, built.layout.matrices)]
        rows = [(*row[:2], cell, *row[2:]) for row, cell in zip(rows, column, strict=True)]
    if engine.groups.groups:
        column = ["Group", *engine.groups.describe()]
        rows = [(*row, cell) for row, cell in zip(rows, column, strict=True)]
    lines = aligned(rows)

    total = sum(map(_bytes, by_variable))
    elements = sum(backing(variable).shape.num_elements() or 0 for variable in built.variables)
    lines.append(
        f"State on one replica: {total:,} bytes, {total / max(elements, 1):.2f} per parameter"
    )
    return "\n".join(lines)


def aligned(rows: Sequence[Sequence[str]]) -> list[str]:
    """The lines of a table whose first row is its header."""
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["  ".join(map(str.ljust, row, widths)).rstrip() for row in ruled]


def _rule(rule: Rule, matrix: Matrix | None) -> str:
    label = rule.label or rule.name
    if matrix is None:
        return label
    return f"{label} on {list(matrix.shape)}, fan-in axes {list(matrix.fan_in_axes)}"


def _scaled(name: str, value: Any, scale: float) -> str | None:
    """Describes a variable's decoupled decay, unless it has none."""
    if not is_set(value) or scale == 0:
        return None
    return name if is_dynamic(value) else f"{name} {value * scale:g}"


def _formats(tensors: Sequence[StateTensor]) -> str:
    """How one variable's slots, master weight and 16-bit accumulator are stored."""
    slots: dict[str, Any] = {}
    others: list[Any] = []
    for tensor in tensors:
        variable, kind = tensor.copies[0], tensor.spec.role
        label = variable.format.label if isinstance(variable, LowPrecision) else variable.dtype.name
        if tensor.spec.slot:
            slots[label] = None
        elif kind == "master":
            others.insert(0, f"{label} master")
        elif kind == ACCUMULATOR and label.endswith("16"):
            others.append(f"{label} accumulator")
    return ", ".join([*slots, *others]) or "-"


def _bytes(tensors: Sequence[StateTensor]) -> int:
    return sum(byte_size(stored_of(tensor.copies[0])) for tensor in tensors)


def _decay(regularizer: Any, treatment: Treatment, excluded: bool, decay: str | None) -> str:
    sources = []
    if regularizer is not None:
        sources.append(f"layer {getattr(regularizer, '__name__', type(regularizer).__name__)}")
    if decay and treatment.decayed and not excluded:
        sources.append(decay)
    if treatment.regularized and not excluded:
        sources.append("optimizer regularizer")
    return " + ".join(sources) or ("none (excluded)" if excluded else "none")
