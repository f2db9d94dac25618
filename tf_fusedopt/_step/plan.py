"""What a step does to each variable, as far as that is known before its gradient is."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

import tensorflow as tf

from tf_fusedopt._ops.interface import Settings
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._ops.selection import NATIVE, OVERWRITE, Choice
from tf_fusedopt._step.loss_scale import DynamicLossScale


@dataclass(slots=True)
class VariablePlan:
    choice: Choice
    rule: Rule | None  # If it is not the step's.
    decayed: bool  # By `weight_decay`, unless excluded.
    regularized: bool  # By the optimizer's `regularizer`, unless excluded.
    lazy: bool  # If its gradient is sparse.
    constraint: Callable[[tf.Tensor], tf.Tensor] | None

    @property
    def overwritten(self) -> bool:
        return self.choice is OVERWRITE


@dataclass(frozen=True)
class Plan:
    settings: Settings
    variables: Sequence[VariablePlan]
    static_divisor: float
    loss_scale: DynamicLossScale | None
    sparse: Collection[int]  # The variables that have had a sparse gradient, on any replica.

    @property
    def is_native(self) -> bool:
        return {each.choice for each in self.variables} - {OVERWRITE} == {NATIVE}

    @property
    def overwritten(self) -> set[int]:
        return {index for index, variable in enumerate(self.variables) if variable.overwritten}
