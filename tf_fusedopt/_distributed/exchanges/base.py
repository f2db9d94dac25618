"""The base class of exchanges, and the default one, which all-reduces the gradients.

An exchange decides what replicas send each other in an update, much like a DDP communication hook.

A new exchange is one file with a subclass of `Exchange`, or of `CompressedAllReduce` if it only
compresses the gradients, and its export in `tf_fusedopt/__init__.py`.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, Self

import tensorflow as tf

from tf_fusedopt._backends.interface import Gradient, Parameter
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.exchanges import local_gradients, owners
from tf_fusedopt._distributed.exchanges.collectives import LocalReplicas, Peers, Program
from tf_fusedopt._state.shards import Sharding
from tf_fusedopt._state.specs import StateSpec
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica

Stages = Mapping[int, Callable[[], None]]
_MIN_MATRIX_ELEMENTS = 1024


@dataclass(frozen=True)
class Exchange:
    """Turns the replicas' gradients into their updates. Its dataclass fields are its config."""

    has_replica_state: ClassVar[bool] = False  # Whether it lets state differ between replicas.
    # Whether it lets the weights differ too. If so, it counts updates in `layout.LOCAL_UPDATES`.
    has_replica_weights: ClassVar[bool] = False
    # Whether the step count decides which collectives run.
    reads_step_count: ClassVar[bool] = False

    @property
    def name(self) -> str:
        """The name to show to users."""
        return type(self).__name__

    def get_config(self) -> dict[str, Any]:
        return dict(vars(self))

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> Self:
        return cls(**config)

    def sharding(self, communicator: Communicator) -> Sharding | None:
        """How the optimizer state is sharded across replicas, or None if it is not."""
        return None

    def state_specs(
        self, specs: Iterable[StateSpec], variables: Sequence[Any]
    ) -> Iterable[StateSpec]:
        """Returns the optimizer's state specs, adapted to this exchange, plus those it adds."""
        return specs

    def update(self, replica: Replica, peers: Peers) -> Program[None]:
        """Runs one replica's part of an update, as a generator that yields at each collective.

        It ends with `replica.monitor`, `replica.update` and `replica.finish`.
        """
        raise NotImplementedError

    def stages(self, local: LocalReplicas) -> Stages:
        """Maps an update number to the function that runs all updates from that number on."""
        return {0: lambda: local.run(self.update)}

    def synchronize(self, local: LocalReplicas) -> None:
        """Makes the replicas' weights equal now, if this exchange lets them differ."""

    def kept_in_broadcast(
        self, state: ReplicaState, equals_root_rank: Callable[[tf.Variable], tf.Tensor]
    ) -> dict[int, tf.Tensor]:
        """Returns, by variable index, whether this replica's own values survive a broadcast.

        The values in question are the state with `Placement.DIVERGING` and, if
        `has_replica_weights`, the weight. `equals_root_rank` compares a variable with the root's.
        """
        return {}

    def describe(self, plan: Plan, parameter: Parameter, replicas: int) -> str:
        """How a variable is sent, for `summary()`."""
        if replicas == 1:
            return "-"
        keeps_rows = plan.settings.accumulation_steps == 1 or parameter.treatment.lazy
        return (
            "rows, gathered" if parameter.index in plan.sparse and keeps_rows else "dense, packed"
        )


@dataclass(frozen=True)
class AllReduce(Exchange):
    def update(self, replica: Replica, peers: Peers) -> Program[None]:
        communicator, gradients = peers.communicator, replica.drain(replica.gradients())
        extras = local_gradients.share_of_norm(communicator, replica, gradients)
        matrices = owners.shared_matrices(replica, peers)
        sums, extras, step = yield from peers.all_reduce(
            gradients, extras, at_once=False, pattern=matrices or None, needs_all=bool(matrices)
        )
        step = replica.monitor(step, sums)
        square_sum = local_gradients.square_sum(communicator, replica, step, sums, extras)
        square_sum = yield from owners.update(replica, peers, step, sums, square_sum)
        replica.finish(step, sums, square_sum)


def is_matrix(weight: tf.Variable) -> bool:
    """Whether a weight is worth compressing.

    Compressing a vector or a small matrix saves few bytes, and harms training the most.
    """
    return weight.shape.rank > 1 and (weight.shape.num_elements() or 0) >= _MIN_MATRIX_ELEMENTS


def require_listed_once(gradients: Iterable[Gradient], parameters: Sequence[Parameter]) -> None:
    for index, times in Counter(gradient.index for gradient in gradients).items():
        if times > 1:
            raise ValueError(
                f"Variable '{parameters[index].name}' is listed twice in one update, which "
                "gradient compression and sharding do not support. Add up its gradients, and pass "
                "it once."
            )
