from __future__ import annotations

import re
import warnings
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import tensorflow as tf

from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._optimizer import arguments, hyperparameters
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._rules import orthogonal
from tf_fusedopt._rules.moments import advance_moments
from tf_fusedopt._state.layout import Slot, SlotForm
from tf_fusedopt._state.variables import path_of


def _patterns(name: str, value: Any) -> list[str]:
    patterns = [] if value is None else value
    if not isinstance(patterns, list | tuple) or not all(isinstance(p, str) for p in patterns):
        raise ValueError(f"`{name}` must be a list of patterns. Received: {name}={value!r}")
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(f"`{name}` has {pattern!r}, which is no pattern: {error}") from None
    return list(patterns)


@rule("muon_adamw", "momentum", "velocity", decay="adam_weight_decay")
def muon_adamw(
    step: Update, adam_beta_1: Scalar, adam_beta_2: Scalar, epsilon: Scalar, adam_lr_ratio: Scalar
) -> tf.Tensor:
    advance_moments(step, adam_beta_1, adam_beta_2)
    unbias = tf.sqrt(1 - adam_beta_2**step.number) / (1 - adam_beta_1**step.number)
    alpha = step.rate * adam_lr_ratio * unbias
    return step.weight - step.slots["momentum"] * alpha / (
        tf.sqrt(step.slots["velocity"]) + epsilon
    )


@dataclass(frozen=True)
class _Velocity(Slot):
    takes_adamw: Any = field(default=None, compare=False, repr=False)

    def for_variable(self, variable: Any) -> SlotForm:
        return SlotForm(exists=self.takes_adamw(variable))


@serializable
class FusedMuon(FusedOptimizer):
    """`keras.optimizers.Muon`, fused (Jordan et al., 2024; Liu et al., arXiv 2502.16982).

    A matrix takes this step. Every other variable, and each excluded matrix, takes AdamW's.

        w = w - learning_rate * weight_decay * w
        m = momentum * m + g
        x = g + momentum * m    # With Nesterov, and otherwise m
        x = x / norm(x)
        x = muon_a * x + (muon_b * x @ x.T + muon_c * (x @ x.T)^2) @ x    # ns_steps times
        w = w - learning_rate * rms_rate * sqrt(max(w.shape)) * x

    Example:
        model.compile(optimizer=FusedMuon(1e-3, exclude_layers=["logits"]), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        adam_beta_1: The decay of AdamW's first moment, in [0, 1).
        adam_beta_2: The decay of AdamW's second moment, in [0, 1).
        adam_weight_decay: Takes the place of `weight_decay` for AdamW's variables.
        epsilon: Added to AdamW's denominator.
        exclude_layers: Regular expressions. A variable whose path holds one takes AdamW's step.
        exclude_embeddings: Whether a variable with "embedding" in its path does too.
        muon_a: The linear coefficient of the Newton-Schulz iteration.
        muon_b: The cubic one.
        muon_c: The quintic one.
        adam_lr_ratio: Scales AdamW's step, and not its decay.
        momentum: Of the matrices, in [0, 1].
        ns_steps: The number of Newton-Schulz iterations.
        nesterov: Whether the direction looks one step ahead.
        rms_rate: Above 0. None leaves out both it and the root.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    defaults = {
        **{"adam_beta_1": 0.9, "adam_beta_2": 0.999, "adam_weight_decay": 0.004, "epsilon": 1e-7},
        **arguments.KERAS_DEFAULTS | {"weight_decay": 0.004},
        **{"exclude_layers": None, "exclude_embeddings": True},
        **{"muon_a": 3.4445, "muon_b": -4.7750, "muon_c": 2.0315, "adam_lr_ratio": 1},
        **{"momentum": 0.95, "ns_steps": 5, "nesterov": True, "rms_rate": 0.2},
    }
    _CHECKS = {
        "adam_beta_1": arguments.below_one,
        "adam_beta_2": arguments.below_one,
        "adam_weight_decay": arguments.optional(arguments.at_least_zero),
        "epsilon": arguments.at_least_zero,
        "exclude_layers": _patterns,
        "adam_lr_ratio": arguments.at_least_zero,
        "momentum": arguments.fraction,
        "ns_steps": arguments.at_least(0),
        "rms_rate": arguments.optional(arguments.positive),
    }
    _CANNOT_SHARD = "it orthogonalizes whole matrices"

    def _build(self, given: Sequence[Any]) -> None:
        super()._build(given)
        paths = list(map(path_of, self._built.variables))
        for pattern in self.exclude_layers:
            if not any(re.search(pattern, path) for path in paths):
                warnings.warn(f"`exclude_layers`: '{pattern}' matches no variable.", stacklevel=2)

    def _rule(self) -> Rule:
        return orthogonal.muon

    def _rules(self) -> Sequence[Rule]:
        return (orthogonal.muon, muon_adamw)

    def _rule_of(self, variable: Any) -> Rule | None:
        return muon_adamw if self._should_use_adamw(variable) else None

    def _slots(self) -> Sequence[Mapping[str, Slot]]:
        velocity = _Velocity(signed=False, takes_adamw=self._should_use_adamw)
        return ({"momentum": Slot(), "velocity": velocity},)

    def _should_use_adamw(self, variable: Any) -> bool:
        path = path_of(variable)
        return (
            len(variable.shape) != 2
            or (self.exclude_embeddings and "embedding" in path.lower())
            or any(re.search(pattern, path) for pattern in self.exclude_layers)
        )

    @property
    def momentums(self) -> list[Any]:
        """Each variable's momentum."""
        return self._state.positional("momentum") if self.built else []

    @property
    def adam_velocities(self) -> list[Any]:
        """Each variable's second moment, or None where it does not take AdamW's step."""
        return self._state.positional("velocity") if self.built else []

    # As in Keras, but a step does not call these three.

    def transpose_last_axis(self, X: Any) -> tf.Tensor:
        """Swaps the last two axes."""
        return tf.linalg.matrix_transpose(X)

    def lr_adjust(self, x: Any) -> tf.Tensor:
        """Scales an orthogonal matrix, so that its root mean square is near `rms_rate`."""
        return orthogonal.resized(tf.convert_to_tensor(x), self._present("rms_rate"))

    def zeropower_via_newtonschulz5(self, x: Any, steps: int) -> tf.Tensor:
        """Brings the singular values of each matrix in the last two axes near 1."""
        x = tf.convert_to_tensor(x)
        if x.shape.rank < 2:
            raise ValueError(f"`x` must have at least two axes, but has shape {x.shape}.")
        a, b, c = map(self._present, ("muon_a", "muon_b", "muon_c"))
        return orthogonal.newton_schulz(x, a, b, c, steps)

    def _present(self, name: str) -> tf.Tensor:
        given = 0.0 if getattr(self, name) is None else getattr(self, name)
        return tf.cast(hyperparameters.scalar_from(name, given, self._micro_step), tf.float64)
