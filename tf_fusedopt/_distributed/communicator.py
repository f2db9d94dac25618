"""The interface to collectives, like a process group in PyTorch.

Each `tf.distribute` strategy and Horovod have a subclass, and the rest of the package uses only
this interface. A replica is one copy of the model. One process may run several replicas.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_fusedopt._distributed.consistency import ConsistencyCheck, Grace

Step = Callable[[Any], Any]  # A model's `train_step` or `test_step`.
# Takes a step, and gives the function that runs it on an iterator's next batch.
MakeFunction = Callable[[Step], Callable[[Any], Any]]
Part = TypeVar("Part")

_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


class Communicator:
    """The replicas' collectives. This base class has a world size of 1."""

    is_alone = True  # False in every subclass, even if Horovod runs only one rank.
    # Whether the step's gradient is the replicas' mean, and not their sum.
    averages = False
    # Whether each replica gets a part of one global batch, as under a strategy. Every sample then
    # has the same weight, even if the parts differ in size.
    splits_global_batch = False
    sparse_as_dense = False  # Whether sparse gradients are made dense before they are sent.
    has_all_to_all = False
    local_replicas = 1  # The number of replicas in each process.
    grace = Grace.NONE  # How long the replicas may differ while a broadcast may still follow.
    noun, remedy = "process", ""  # For errors: the word for a process, and how to resync them.
    # The arguments of Horovod's `DistributedOptimizer` that are saved with a model.
    saved_arguments: dict[str, Any] | None = None
    # Detects replicas that diverge. It is set once the processes have compared their setups.
    consistency: ConsistencyCheck | None = None

    @property
    def size(self) -> int:
        """The number of replicas, in all processes."""
        return 1

    @property
    def rank(self) -> int:
        """The rank of this process's first replica."""
        return 0

    @property
    def processes(self) -> int:
        return self.size // self.local_replicas

    @property
    def process(self) -> int:
        return self.rank // self.local_replicas

    # The next methods work between processes. They run eagerly, even during a trace.

    def all_gather_json(self, value: Any) -> list[Any]:
        """All-gathers `value` from every process, as JSON."""
        return [value]

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        """All-reduces `numbers` by maximum. It may run on a thread, beside other collectives.

        There must always be four numbers, as the collective is tied to one shape.
        """
        return list(numbers)

    def facts(self) -> dict[str, Any]:
        """The communicator's settings, which must be equal in all processes."""
        return {}

    def begin(self, consistency: ConsistencyCheck) -> None:
        """Called once the processes have found that their setups match."""
        self.consistency = consistency

    # The next method is for `fit` and `evaluate`.

    def step_function(
        self, model: keras.Model, step: Step, make: MakeFunction
    ) -> Callable[[Any], Any]:
        """The model's `train_function` or `test_function`."""
        return make(step)

    # Each replica calls the next methods, during a step.

    def position(self) -> int:
        """The calling replica's index among those of this process."""
        return 0

    def require_context(self) -> None:
        """Raises unless an optimizer with this communicator can be called here."""
        strategy = tf.distribute.get_strategy()
        if tf.distribute.has_strategy() and not isinstance(strategy, _STRATEGIES):
            raise NotImplementedError(
                f"tf_fusedopt does not support {type(strategy).__name__}. It supports "
                f"{', '.join(cls.__name__ for cls in _STRATEGIES)}."
            )
        if strategy.num_replicas_in_sync > 1 and self.is_alone:
            raise ValueError(
                "The optimizer was created outside the strategy that now runs it. "
                "Create the optimizer inside that strategy's `scope()`."
            )

    def begin_step(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        """Called before the first collective of each `apply`."""

    def is_local(self, weight: tf.Variable) -> bool:
        """Whether `weight` is local: each replica trains it alone, and sends no gradient."""
        return False

    @property
    def local_factor(self) -> float:
        """Multiplies a local variable's gradient, which the step then divides as if all-reduced."""
        return 1.0

    def total(self, tensor: tf.Tensor) -> tf.Tensor:
        """The sum over all replicas. It is differentiable."""
        return tensor

    def joined(self, tensor: tf.Tensor) -> tf.Tensor:
        """Concatenates the replicas' parts of a batch. It is differentiable."""
        return tensor

    def merge_call(self, action: Callable[[Sequence[Part]], None], part: Part) -> None:
        """Runs `action` once in each process, on the list of each local replica's `part`."""
        action([part])

    # The rest are called inside the `action` of `merge_call`, perhaps within a `tf.cond`. Their
    # lists have one item for each replica of this process.

    def encode(self, gradient: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        """Returns a dense gradient in the form that is sent, and a function to decode the sum."""
        return gradient, lambda total: total

    def staged(self, tensor: tf.Tensor) -> tf.Tensor:
        """Prepares `tensor` as input to a collective, without changing its value.

        Horovod's subclass hides it from the graph optimizer, which might remove the collective.
        """
        return tensor

    def sum(self, tensors: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        """All-reduces each tensor of the replicas' lists. Every replica gets the same bits."""
        return [list(replica_tensors) for replica_tensors in tensors]

    def gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Concatenates along the first axis, whose length may differ, in order of replica."""
        return list(tensors)

    def gather_large(
        self, vectors: Sequence[tf.Tensor], lengths: Sequence[int] | None = None
    ) -> list[tf.Tensor]:
        """As `gather`, for vectors whose total size may exceed what one collective can carry.

        Their lengths must be static. `lengths` lists them by replica, unless all are equal.
        """
        return self.gather(vectors)

    def all_to_all(self, vector: tf.Tensor, lengths: Sequence[int]) -> tf.Tensor:
        """Sends replica i the next `lengths[i]` elements, and concatenates what it receives.

        It needs `has_all_to_all`, and one replica per process.
        """
        raise NotImplementedError

    def reduce_scatter(
        self, vectors: Sequence[tf.Tensor], group_size: int, hierarchical: bool
    ) -> list[tf.Tensor]:
        """Sums over all replicas, and cuts the sum into `group_size` equal shards.

        Replica r gets shard `r % group_size`. `hierarchical` asks to sum first within each group of
        `group_size` consecutive replicas.
        """
        return list(vectors)

    def gather_shards(self, vectors: Sequence[tf.Tensor], group_size: int) -> list[tf.Tensor]:
        """Concatenates the vectors of each group of `group_size` consecutive replicas."""
        return list(vectors)
