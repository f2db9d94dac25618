"""Judges what `GradientMonitor` has recorded. docs/monitor.md gives the reasons for the limits."""

from __future__ import annotations

import textwrap
from collections.abc import Mapping, Sequence

import numpy as np

from tf_fusedopt._backends import nonfinite
from tf_fusedopt._core.readings import Reader
from tf_fusedopt._core.summary import aligned
from tf_fusedopt._state.variables import path_of
from tf_fusedopt._step.statistics import Totals

Series = Mapping[str, Sequence[float]]

_VANISHING = 1e-5  # Times the global norm.
_EXPLODING = 100.0  # Times the first global norm.
_LARGE_UPDATE = 0.3  # Times the variable's first norm.
_COLUMNS = ("Variable", "Grad norm", "Largest", "Weight norm", "Update ratio", "Finding")
_ADVICE = {
    "not finite": (
        "The gradient had an inf or a NaN. If nothing has exploded, and it is those of the first "
        "layers or of all, look for NaN or inf in the data."
    ),
    "explodes": (
        f"The gradient's norm rose to over {_EXPLODING:g} times the first global norm. Lower the "
        "learning rate, warm it up, or set `global_clipnorm`."
    ),
    "large updates": (
        f"One update moved the variable by over {_LARGE_UPDATE:.0%} of its first norm. Its "
        "learning rate is probably too high."
    ),
    "vanishes": (
        f"The gradient's norm stays under {_VANISHING:g} times the global norm. Look for dead or "
        "saturated activations in this layer or after it, or for an input that is always 0."
    ),
}


def of_optimizer(reader: Reader, names: Mapping[int, str], history: Mapping[str, Series]) -> str:
    """`names` has the key in `history` of each recorded variable, by its index."""
    totals = reader.all_totals()
    lines = [f"Optimizer '{reader.engine.optimizer.name}': {_overview(reader, totals)}"]
    paths = list(map(path_of, reader.engine.built.variables if reader.engine.built else ()))
    culprit = nonfinite.index_in(totals.square_sums)
    if not names:
        if culprit is not None:
            lines.append(f"One such gradient was that of '{paths[culprit]}'.")
        return "\n".join([*lines, "With `per_variable=True`, this lists each variable's records."])

    all_norms = np.array([history[name]["grad_norm"] for name in names.values()])
    global_norms = np.linalg.norm(all_norms, axis=0)
    assert reader.first_weight_norms is not None
    rows: list[Sequence[str]] = [_COLUMNS]
    found = set()
    for index, name in names.items():
        series = history[name]
        findings = _findings(
            series,
            global_norms,
            first_weight_norm=reader.first_weight_norms[index],
            is_bias="bias" in paths[index].rpartition("/")[2],
        )
        has_overflowed = index == culprit or not np.isfinite(series["grad_norm"]).all()
        if has_overflowed:
            findings.insert(0, "not finite")
        found.update(findings)
        rows.append((name, *_figures(series, np.isfinite(global_norms)), ", ".join(findings)))
    advice = [
        textwrap.fill(f"{finding}: {text}", 100, subsequent_indent="  ")
        for finding, text in _ADVICE.items()
        if finding in found
    ]
    return "\n".join([*lines, "", *aligned(rows), "", *(advice or ["No variable stands out."])])


def _overview(reader: Reader, totals: Totals) -> str:
    text = f"{totals.updates:.0f} updates."
    if totals.finite:
        text += f" The mean gradient norm was {totals.norms / totals.finite:.3g}."
    if totals.clipped:
        text += f" {totals.clipped / totals.finite:.0%} were clipped."
    if overflows := totals.updates - totals.finite:
        text += f"\nA gradient was not finite in {overflows:.0f} of them."
        if reader.scale is not None:
            text += " A dynamic loss scale causes a few such updates, and skips them."
    return text


def _figures(series: Series, is_finite: np.ndarray) -> list[str]:
    if not is_finite.any():
        return ["-", "-", f"{series['weight_norm'][-1]:.2e}", "-"]
    norms, ratios = (np.array(series[key])[is_finite] for key in ("grad_norm", "update_ratio"))
    figures = _lately(norms), norms.max(), series["weight_norm"][-1], _lately(ratios)
    return [f"{figure:.2e}" for figure in figures]


def _findings(
    series: Series, global_norms: np.ndarray, first_weight_norm: float, is_bias: bool
) -> list[str]:
    """Judges the records whose gradients were all finite."""
    is_finite = np.isfinite(global_norms)
    if not is_finite.any():
        return []
    norms, global_norms = np.array(series["grad_norm"])[is_finite], global_norms[is_finite]
    findings = []
    if global_norms.any() and norms.max() > _EXPLODING * global_norms[global_norms > 0][0]:
        findings.append("explodes")
    with np.errstate(invalid="ignore"):  # A weight of 0 has an infinite ratio.
        changes = np.multiply(series["update_ratio"], series["weight_norm"])
    # A bias starts at about 0, and rightly has no gradient before a normalization or a softmax.
    if (
        not is_bias
        and first_weight_norm > 0
        and (changes > _LARGE_UPDATE * first_weight_norm).any()
    ):
        findings.append("large updates")
    if not is_bias and _lately(norms) <= _VANISHING * _lately(global_norms):
        findings.append("vanishes")
    return findings


def _lately(values: np.ndarray) -> float:
    """The median of the later half."""
    return float(np.median(values[len(values) // 2 :]))
