"""Reads an optimizer's arguments, and its variables' own, into the plan of a step."""

from __future__ import annotations

import logging
import warnings
from collections.abc import Callable, Collection, Sequence
from typing import Any

from tf_fusedopt._graph import regularizers
from tf_fusedopt._ops.interface import Clip, Settings
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._ops.selection import OVERWRITE, Choice
from tf_fusedopt._optimizer.hyperparameters import is_set
from tf_fusedopt._state.variables import path_of
from tf_fusedopt._step.plan import VariablePlan

_logger = logging.getLogger("tf_fusedopt")
_NEVER_TABLES = ("kernel", "bias", "gamma", "beta")
_CLIPS = {Clip.NORM: "clipnorm", Clip.GLOBAL_NORM: "global_clipnorm", Clip.VALUE: "clipvalue"}


def clip_of(optimizer: Any, once_set: Collection[str]) -> Clip:
    """A clip that was switched off keeps its pass, so that it can come back."""
    present = [kind for kind, name in _CLIPS.items() if is_set(getattr(optimizer, name))]
    if len(present) > 1:
        raise ValueError("Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be set.")
    return next(iter(present or (k for k, name in _CLIPS.items() if name in once_set)), Clip.NONE)


def common_hyperparameters(optimizer: Any) -> dict[str, Any]:
    limits = filter(is_set, (getattr(optimizer, name) for name in _CLIPS.values()))
    l1, l2 = regularizers.coefficients(optimizer.regularizer)
    named = {name: getattr(optimizer, name) for name in ("weight_decay", "ema_momentum")}
    return {**named, "clip_limit": next(limits, 0.0), "l1": l1, "l2": l2}


def plan_variables(
    optimizer: Any,
    settings: Settings,
    variables: Sequence[Any],
    choices: Sequence[tuple[Choice, Choice]],
    rule_of: Callable[[Any], Rule | None],
    once_set: Collection[str],
) -> list[VariablePlan]:
    # With no slots and no decay an absent row does not change, and need not be visited.
    stateless = settings.rule.rests and not settings.rule.slots and settings.window == 1
    regularizes = any(regularizers.coefficients(optimizer.regularizer)) or "regularizer" in once_set
    stateless &= not (is_set(optimizer.weight_decay) or "weight_decay" in once_set)
    plans = []
    for variable, (choice, of_exchange) in zip(variables, choices, strict=True):
        has_own = getattr(variable, "regularizer", None) is not None
        # Also at a decay of 0, which may change later.
        decayed = choice is not OVERWRITE and (optimizer.decay_regularized or not has_own)
        regularized = decayed and regularizes
        only_rows = not has_own and (optimizer.lazy or (stateless and not regularized))
        constraint = None if choice is OVERWRITE else variable.constraint
        rest = rule_of(variable), decayed, regularized, only_rows, constraint
        plans.append(VariablePlan(choice, of_exchange, *rest))
    return plans


def log_replaced_decay(optimizer: Any, variables: Sequence[Any], excluded: Sequence[bool]) -> None:
    if optimizer.decay_regularized or not (is_set(optimizer.weight_decay) or optimizer.regularizer):
        return
    replaced = [
        path_of(variable)
        for variable, is_excluded in zip(variables, excluded, strict=True)
        if getattr(variable, "regularizer", None) is not None and not is_excluded
    ]
    if replaced:
        _logger.warning(
            "Optimizer '%s': for %d variable(s), such as '%s', the layer's own regularizer "
            "replaces the optimizer's decay. Pass decay_regularized=True to apply both.",
            *(optimizer.name, len(replaced), replaced[0]),
        )


def warn_of_regularized(variables: Sequence[Any]) -> None:
    """For `lazy=True`. Which variables are tables shows only in gradients that are dense by now."""
    paths = [
        path_of(each)
        for each in variables
        if getattr(each, "regularizer", None) is not None and not each.name.endswith(_NEVER_TABLES)
    ]
    if paths:
        warnings.warn(
            f"`lazy=True` does not apply to {paths}: a regularizer makes the gradient dense.",
            stacklevel=2,
        )
