"""What the argument `exchange` takes."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.public import serializable


class _Configured:
    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Any:
        return cls(**config)


@serializable
@dataclasses.dataclass(frozen=True)
class Quantized(_Configured):
    """Sends the matrices' gradients in a few bits each. Their rounding error is sent later.

    Example:
        optimizer = hvd.DistributedOptimizer(FusedAdamW(exchange=Quantized(4)))

    Args:
        bits: 8, 4 or 2.
    """

    bits: int = 4

    def __post_init__(self) -> None:
        if not isinstance(self.bits, numbers.Integral) or self.bits not in (8, 4, 2):
            raise ValueError(f"`bits` must be 8, 4 or 2. Received: bits={self.bits!r}")
        vars(self).update(bits=int(self.bits))


@serializable
@dataclasses.dataclass(frozen=True)
class LocalUpdates(_Configured):
    """Lets each replica train alone for a round, and then send the largest part of its change.

    As in DiLoCo (arXiv 2311.08105) and SparseLoCo (arXiv 2508.15706). A custom loop calls
    `optimizer.synchronize()` on all replicas before it validates or saves the weights.

    Example:
        optimizer = hvd.DistributedOptimizer(FusedAdamW(exchange=LocalUpdates()))

    Args:
        every: The number of updates in a round.
        sparsity: The share of each matrix's change that waits for a later round, in [0, 1).
        outer_learning_rate: The factor of the replicas' mean change.
        outer_momentum: Nesterov's momentum on that change, in [0, 1).
    """

    every: int = 30
    sparsity: float = 0.91
    outer_learning_rate: float = 1.0
    outer_momentum: float = 0.3

    def __post_init__(self) -> None:
        own: arguments.Checks = {
            "every": arguments.at_least(1),
            "sparsity": arguments.below_one,
            "outer_learning_rate": arguments.positive,
            "outer_momentum": arguments.below_one,
        }
        vars(self).update({name: check(name, getattr(self, name)) for name, check in own.items()})


def checked(name: str, value: Any) -> Quantized | LocalUpdates | None:
    if value is None or isinstance(value, Quantized | LocalUpdates):
        return value
    raise ValueError(
        f"`{name}` must be None, `Quantized(...)` or `LocalUpdates(...)`. "
        f"Received: {name}={value!r}"
    )
