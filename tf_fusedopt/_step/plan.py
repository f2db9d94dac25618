"""The decisions about an optimizer step that are made before its gradients are known."""

from __future__ import annotations

from collections.abc import Collection, Sequence
from dataclasses import dataclass

from tf_fusedopt._backends.interface import Parameter, Settings, Treatment
from tf_fusedopt._step.loss_scale import DynamicLossScale


@dataclass(frozen=True)
class Plan:
    settings: Settings
    treatments: Sequence[Treatment]  # Each variable's options, such as whether it decays.
    # Divides the gradients: a fixed loss scale, times the micro-batches and replicas to average.
    static_divisor: float
    loss_scale: DynamicLossScale | None
    sparse: Collection[int]  # Indices of variables that have had a sparse gradient on any replica.
    lazy: bool  # The optimizer's argument: whether to update only the rows with a gradient.
    may_overflow: bool  # Whether overflows are expected, as with a loss scale.

    def treated(self, parameters: Sequence[Parameter]) -> list[Parameter]:
        """Returns copies of the variables' records, each with its options for this step."""
        return [
            parameter.replace(treatment=self.treatments[parameter.index])
            for parameter in parameters
        ]
