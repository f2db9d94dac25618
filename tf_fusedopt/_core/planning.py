"""Turns the arguments of an optimizer and of its variables into what a step is to do.

A `Choice` says whether a variable takes the native kernels or the portable path, which is plain
TensorFlow ops. Its `Treatment` adds its decay, its constraint and whether it is updated by rows. An
exchange is the scheme by which replicas send gradients or weights.
"""

from __future__ import annotations

import logging
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt._backends import selection
from tf_fusedopt._backends.interface import Choice, Clip, Treatment
from tf_fusedopt._backends.rule import Rule
from tf_fusedopt._core.config import Config
from tf_fusedopt._core.hyperparameters import is_set
from tf_fusedopt._graph import regularizers
from tf_fusedopt._state.layout import Layout
from tf_fusedopt._state.variables import copies_of, is_overwritten, may_be_a_table, path_of

_logger = logging.getLogger("tf_fusedopt")
_CLIPS = {Clip.NORM: "clipnorm", Clip.GLOBAL_NORM: "global_clipnorm", Clip.VALUE: "clipvalue"}


def clip_of(config: Config) -> Clip:
    """The kind of clipping. A kind that was switched off stays traced, so it can be set again."""
    present = [kind for kind, name in _CLIPS.items() if is_set(config[name])]
    if len(present) > 1:
        raise ValueError("Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be set.")
    earlier = [kind for kind, name in _CLIPS.items() if config.uses(name)]
    return (present or earlier or [Clip.NONE])[0]


def hyperparameters_of(config: Config, rules: Iterable[Rule]) -> dict[str, Any]:
    """The step's hyperparameters by name: numbers, flags, variables, callables and schedules."""
    limits = filter(is_set, (config[name] for name in _CLIPS.values()))
    l1, l2 = regularizers.coefficients(config["regularizer"])
    return {
        "weight_decay": config["weight_decay"],
        "ema_momentum": config["ema_momentum"],
        "clip_limit": next(limits, 0.0),
        "l1": l1,
        "l2": l2,
        **{name: config[name] for rule in rules for name in rule.arguments},
    }


def choose(requested: str, variable: Any, without_kernel: str | None, under_xla: bool) -> Choice:
    """Picks the variable's implementation. `without_kernel` names the rule if it has no kernel."""
    if is_overwritten(variable):
        return selection.OVERWRITE
    name = path_of(variable)

    def for_copy(copy: tf.Variable) -> Choice:
        if not copy.shape.is_fully_defined():
            return selection.without_shape(requested, name)
        if without_kernel:
            return selection.without_kernel(requested, without_kernel, copy.device)
        return selection.choose(requested, name, copy.dtype, copy.device, under_xla)

    # Replicas must round alike, so if one needs the portable path, all of them take it.
    choices = list(map(for_copy, copies_of(variable)))
    return next((choice for choice in choices if not choice.is_native), choices[0])


def choices_for(
    config: Config, layout: Layout, variables: Sequence[Any], under_xla: bool
) -> list[tuple[Choice, Choice]]:
    """For each variable: what runs its rule, and what runs the exchange's own kernels."""
    requested, choices = config["implementation"], []
    for variable, rule in zip(variables, layout.variable_rules, strict=True):
        rule_choice = choose(requested, variable, None if rule.kernel else rule.name, under_xla)
        if layout.has_replica_state and not rule.kernel:
            choices.append((rule_choice, choose(requested, variable, None, under_xla)))
        else:
            choices.append((rule_choice, rule_choice))
    return choices


def treatments_of(
    config: Config,
    layout: Layout,
    variables: Sequence[Any],
    choices: Sequence[tuple[Choice, Choice]],
    with_8_bit_slots: set[int],
) -> list[Treatment]:
    regularizes = any(regularizers.coefficients(config["regularizer"]))
    regularizes |= "regularizer" in config.once_set
    # Under these conditions a row without a gradient does not change, and need not be visited.
    skips_zeros = (
        layout.rule.ignores_zero_gradients
        and layout.accumulation_steps == 1
        and not config.uses("weight_decay")
    )
    treatments = []
    for index, (variable, (choice, exchange_choice)) in enumerate(
        zip(variables, choices, strict=True)
    ):
        rule, has_regularizer = layout.variable_rules[index], _has_regularizer(variable)
        # A variable counts as decayed even at a decay of 0, since the decay may be set later.
        decayed = not choice.overwrites and (config["decay_regularized"] or not has_regularizer)
        regularized = decayed and regularizes
        by_rows = layout.lazy or (skips_zeros and not regularized)
        treatments.append(
            Treatment(
                choice,
                exchange_choice,
                rule=None if rule is layout.rule else rule,
                constraint=None if choice.overwrites else variable.constraint,
                decayed=decayed,
                regularized=regularized,
                lazy=by_rows and not has_regularizer and index not in with_8_bit_slots,
            )
        )
    return treatments


def explain_regularizers(
    optimizer_name: str, config: Config, variables: Sequence[Any], excluded: Iterable[bool]
) -> None:
    """Warns, at the build, where a layer's regularizer keeps an argument from taking effect."""
    decays = is_set(config["weight_decay"]) or config["regularizer"]
    undecayed = [
        path_of(variable)
        for variable, is_excluded in zip(variables, excluded, strict=True)
        if _has_regularizer(variable) and not is_excluded
    ]
    if undecayed and decays and not config["decay_regularized"]:
        _logger.warning(
            "Optimizer '%s': for %d variable(s), such as '%s', the layer's own regularizer "
            "replaces the optimizer's decay. Pass decay_regularized=True to apply both.",
            optimizer_name,
            len(undecayed),
            undecayed[0],
        )
    # Embedding tables have to be guessed: the regularizer has made their gradients dense.
    embeddings = [
        path_of(variable)
        for variable in variables
        if _has_regularizer(variable) and may_be_a_table(variable)
    ]
    if embeddings and config.lazy:
        warnings.warn(
            f"`lazy=True` does not apply to {embeddings}: a layer's regularizer makes the gradient "
            "dense, so every row is updated. To update only the rows that a batch uses, remove "
            "that regularizer.",
            stacklevel=2,
        )


def _has_regularizer(variable: Any) -> bool:
    return getattr(variable, "regularizer", None) is not None
