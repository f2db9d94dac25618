"""What a step does to each variable, as far as that is known before its gradient is."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace

from tf_fusedopt._ops.interface import Settings
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._ops.selection import NATIVE, OVERWRITE, Choice
from tf_fusedopt._step.constraints import ConstrainSlots, Constraint
from tf_fusedopt._step.loss_scale import DynamicLossScale


@dataclass(slots=True)
class VariablePlan:
    choice: Choice
    exchange_choice: Choice  # An exchange has kernels also where the rule has none.
    rule: Rule | None = None  # If it is not the step's.
    decayed: bool = False  # By `weight_decay`, unless excluded.
    regularized: bool = False  # By the optimizer's `regularizer`, unless excluded.
    lazy: bool = False  # If its gradient is sparse.
    constraint: Constraint | None = None

    @property
    def overwritten(self) -> bool:
        return self.choice is OVERWRITE

    @property
    def is_native(self) -> bool:
        return self.choice is NATIVE


@dataclass(frozen=True)
class Plan:
    settings: Settings
    variables: Sequence[VariablePlan]
    static_divisor: float
    loss_scale: DynamicLossScale | None
    sparse: Collection[int]  # The variables that have had a sparse gradient, on any replica.
    may_overflow: bool  # Whether that is expected, as with a loss scale.
    constrain_slots: ConstrainSlots | None = None

    def of_exchange(self) -> Plan:
        """For the calls that an exchange makes with rules of its own."""
        choices = (each.exchange_choice for each in self.variables)
        return replace(self, variables=[VariablePlan(each, each) for each in choices])

    @property
    def is_native(self) -> bool:
        return {each.choice for each in self.variables} - {OVERWRITE} == {NATIVE}

    @property
    def overwritten(self) -> set[int]:
        return {index for index, variable in enumerate(self.variables) if variable.overwritten}
