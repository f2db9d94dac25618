"""The interface to collectives, like a process group in PyTorch.

Each `tf.distribute` strategy and Horovod have a subclass, and the rest of the package uses only
this interface. A replica is one copy of the model. One process may run several.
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

    is_alone = True
    # Whether the step's gradient is the replicas' mean, and not their sum.
    averages = False
    # Whether the replicas' batches are parts of one, in which each element counts alike.
    shares_batches = False
    sparse_as_dense = False
    has_all_to_all = False
    local_replicas = 1  # In each process.
    grace = Grace.NONE  # How long the replicas may differ while a broadcast may still follow.
    noun, remedy = "process", ""  # For errors: the word for a process, and how to resync them.
    # What a saved model keeps of how its optimizer was distributed.
    saved_arguments: dict[str, Any] | None = None
    # Set once the processes have compared their first step.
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

    def share(self, value: Any) -> list[Any]:
        """All-gathers `value` from every process, as JSON."""
        return [value]

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        """All-reduces four numbers by maximum. It may run on a thread, beside other collectives."""
        return list(numbers)

    def facts(self) -> dict[str, Any]:
        """The communicator's settings, which must be equal in all processes."""
        return {}

    def begin(self, consistency: ConsistencyCheck) -> None:
        """Called once the processes have found that they can train together."""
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
                "Create the optimizer inside the `scope()` of the strategy that runs it."
            )

    def begin_step(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        """Called before the first collective of each `apply`."""

    def is_local(self, weight: tf.Variable) -> bool:
        """Whether `weight` is local: each replica trains it alone, and sends no gradient."""
        return False

    @property
    def local_factor(self) -> float:
        """The factor for a local variable's gradient, which the step divides like a summed one."""
        return 1.0

    def total(self, tensor: tf.Tensor) -> tf.Tensor:
        """The sum over all replicas. It is differentiable."""
        return tensor

    def joined(self, tensor: tf.Tensor) -> tf.Tensor:
        """Concatenates the replicas' parts of a batch. It is differentiable."""
        return tensor

    def merge_call(self, action: Callable[[Sequence[Part]], None], part: Part) -> None:
        """Runs `action` once in each process, on all its replicas' parts."""
        action([part])

    # The rest are called inside the `action` of `merge_call`, perhaps within a `tf.cond`. Their
    # lists have one item for each replica of this process.

    def encode(self, gradient: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        """Returns a dense gradient in the form that is sent, and a function to decode the sum."""
        return gradient, lambda total: total

    def staged(self, tensor: tf.Tensor) -> tf.Tensor:
        """Returns the same value, after any local ops that a collective would first run on it."""
        return tensor

    def sum(self, tensors: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        """Sums each position of the replicas' lists. Every replica gets the same bits."""
        return [list(replica_tensors) for replica_tensors in tensors]

    def gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Concatenates along the first axis, whose length may differ, in order of replica."""
        return list(tensors)

    def gather_words(
        self, vectors: Sequence[tf.Tensor], lengths: Sequence[int] | None = None
    ) -> list[tf.Tensor]:
        """As `gather`, for vectors of any size. Lengths are static: equal, or `lengths`."""
        return self.gather(vectors)

    def all_to_all(self, vector: tf.Tensor, lengths: Sequence[int]) -> tf.Tensor:
        """Sends each replica its part, and joins those received. Needs one replica per process."""
        raise NotImplementedError

    def reduce_scatter(
        self, vectors: Sequence[tf.Tensor], group_size: int, hierarchical: bool
    ) -> list[tf.Tensor]:
        """Sums over all replicas. Replica r gets part `r % group_size` of that many equal parts."""
        return list(vectors)

    def gather_shards(self, vectors: Sequence[tf.Tensor], group_size: int) -> list[tf.Tensor]:
        """Concatenates the vectors of each group of `group_size` consecutive replicas."""
        return list(vectors)
