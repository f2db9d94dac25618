"""The collectives that a step needs, and who provides them."""

from __future__ import annotations

import sys
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple, TypeVar

import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._exchange.lockstep import Lockstep

Part = TypeVar("Part")

_STRATEGIES = (
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.OneDeviceStrategy,
)


class FirstStep(NamedTuple):
    """What processes compare before they train together."""

    facts: dict[str, Any]
    weights: Sequence[tf.Variable]


class Communicator:
    """Collectives take and return one item for each replica of this process.

    This base class is a world of one.
    """

    # For replicas that nothing else keeps alike.
    lockstep: Lockstep | None = None
    # Whether the step's gradient is the replicas' mean, and not their sum.
    averages = False
    # Whether the replicas' batches are parts of one, in which each element counts alike.
    shares_batches = False
    sparse_as_dense = False
    # For a local variable's gradient, which the step then divides as it does a sum.
    local_factor = 1.0

    @property
    def size(self) -> int:
        """The number of replicas, in all processes."""
        return 1

    @property
    def rank(self) -> int:
        """That of this process's first replica."""
        return 0

    def position(self) -> int:
        """The calling replica's, among those of this process."""
        return 0

    def is_local(self, weight: tf.Variable) -> bool:
        """Whether each replica trains it alone, so that its gradient is not sent."""
        return False

    def refuse_reduced(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        """Called by each `apply`. Raises if the gradients have been reduced already."""

    def begin_step(self, describe: Callable[[], FirstStep], keras_scales_loss: bool) -> None:
        """Called by each `apply`. Raises if the replicas cannot stay alike."""

    def merge_call(self, action: Callable[[Sequence[Part]], None], part: Part) -> None:
        """Called by every replica. Runs `action` once in each process, on all its replicas' parts.

        Collectives may be used inside `action` only, and there also inside a `tf.cond`.
        """
        action([part])

    def encode(self, gradient: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        """A dense gradient as it is to be summed, and how to get a gradient back from the sum."""
        return gradient, lambda total: total

    def staged(self, tensor: tf.Tensor) -> tf.Tensor:
        """The same value, after all local work that a collective would first do on it."""
        return tensor

    def sum(self, tensors: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        """Sums each position of the replicas' lists. Every replica gets the same bits."""
        return [list(own) for own in tensors]

    def gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        """Concatenates along the first axis, whose length may differ, in order of replica."""
        return list(tensors)

    def reduce_scatter(
        self, vectors: Sequence[tf.Tensor], group_size: int, hierarchical: bool
    ) -> list[tf.Tensor]:
        """Sums over all replicas. Replica r gets part `r % group_size` of that many equal parts."""
        return list(vectors)

    def gather_shards(self, vectors: Sequence[tf.Tensor], group_size: int) -> list[tf.Tensor]:
        """Concatenates the vectors of each `group_size` replicas in a row."""
        return list(vectors)


class StrategyCommunicator(Communicator):
    shares_batches = True

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy = strategy
        with tf.init_scope():
            self._replica = int(tf.distribute.get_replica_context().replica_id_in_sync_group)

    @property
    def size(self) -> int:
        return self._strategy.num_replicas_in_sync

    @property
    def rank(self) -> int:
        return self._replica - self.position()

    def position(self) -> int:
        return self._replica % len(self._strategy.extended.worker_devices)

    def merge_call(self, action: Callable[[Sequence[Part]], None], part: Part) -> None:
        tf.distribute.get_replica_context().merge_call(
            lambda strategy, parts: action(strategy.experimental_local_results(parts)), (part,)
        )

    def sum(self, tensors: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        values = [self._distributed(position) for position in zip(*tensors, strict=True)]
        if not values:
            return [[] for _ in tensors]
        # One by one: `batch_reduce_to` would copy them all into one buffer, of one dtype.
        sums = [self._strategy.extended.reduce_to("SUM", value, value) for value in values]
        by_position = map(self._strategy.experimental_local_results, sums)
        return [list(own) for own in zip(*by_position, strict=True)]

    def gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # Not `strategy.gather`, which goes through the host.
        if len(tensors) == self.size:
            return self.gather_shards(tensors, self.size)
        whole = self._strategy.extended.call_for_each_replica(
            lambda own: tf.distribute.get_replica_context().all_gather(own, axis=0),
            (self._distributed(tensors),),
        )
        return list(self._strategy.experimental_local_results(whole))

    # tf.distribute has no collective for these two. Its devices can read each other's tensors.
    def reduce_scatter(
        self, vectors: Sequence[tf.Tensor], group_size: int, hierarchical: bool
    ) -> list[tf.Tensor]:
        devices, parts = self._strategy.extended.worker_devices, []
        if len(vectors) < self.size:  # Between workers there is only the sum of everything.
            totals = (own for (own,) in self.sum([[each] for each in vectors]))
            return self._parts_of(totals, group_size, lambda replica: replica % group_size)
        for device, vector in zip(devices, vectors, strict=True):
            with tf.device(device):
                parts.append(tf.split(vector, group_size))
        sums = []
        for shard in range(group_size):
            owners, addends = devices[shard::group_size], [own[shard] for own in parts]
            if hierarchical:
                groups = [addends[i : i + group_size] for i in range(0, self.size, group_size)]
                addends = list(map(_add_on, owners, groups))
            sums.append(_add_on(owners[0], addends))
        return [_add_on(device, [sums[i % group_size]]) for i, device in enumerate(devices)]

    def gather_shards(self, vectors: Sequence[tf.Tensor], group_size: int) -> list[tf.Tensor]:
        if len(vectors) < self.size:
            groups = self.size // group_size
            return self._parts_of(self.gather(vectors), groups, lambda each: each // group_size)
        whole = []
        for replica, device in enumerate(self._strategy.extended.worker_devices):
            first = replica - replica % group_size
            with tf.device(device):
                whole.append(tf.concat(vectors[first : first + group_size], axis=0))
        return whole

    def _parts_of(
        self, vectors: Iterable[tf.Tensor], count: int, part_of: Callable[[int], int]
    ) -> list[tf.Tensor]:
        """Of each local replica's vector, the one of `count` equal parts that falls to it."""
        parts, devices = [], self._strategy.extended.worker_devices
        for replica, (device, vector) in enumerate(zip(devices, vectors, strict=True), self.rank):
            with tf.device(device):
                # A slice would keep the whole vector alive.
                parts.append(tf.gather(tf.reshape(vector, [count, -1]), part_of(replica)))
        return parts

    def _distributed(self, tensors: Sequence[tf.Tensor]) -> tf.distribute.DistributedValues:
        placed = []
        for device, tensor in zip(self._strategy.extended.worker_devices, tensors, strict=True):
            with tf.device(device):
                placed.append(tf.identity(tensor))
        return self._strategy.experimental_distribute_values_from_function(lambda _: placed.pop(0))


def _add_on(device: str, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    with tf.device(device):
        return tf.add_n(list(tensors)) if len(tensors) > 1 else tf.identity(tensors[0])


def current_communicator(built_under: tf.distribute.Strategy) -> Communicator:
    """For the calling context. `built_under` is the strategy that holds the optimizer's state."""
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, _STRATEGIES):
        raise NotImplementedError(
            f"tf_fusedopt does not support {type(strategy).__name__}. It supports "
            f"{', '.join(each.__name__ for each in _STRATEGIES)}."
        )
    if strategy.num_replicas_in_sync == built_under.num_replicas_in_sync == 1:
        return Communicator()
    if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
        raise ValueError("With several replicas, call the optimizer inside `strategy.run`.")
    if strategy is not built_under:
        raise ValueError("Create the optimizer inside the `scope()` of the strategy that runs it.")
    if _compat.is_traced_for_xla(tf.compat.v1.get_default_graph()):
        raise ValueError(
            "With several replicas the optimizer cannot run under `jit_compile=True`. "
            "Compile the forward and backward pass alone, and call `apply` outside it."
        )
    return StrategyCommunicator(strategy)


def first_replica_of(strategy: tf.distribute.Strategy) -> int:
    """This process's, among all of the strategy's replicas."""
    if strategy.num_replicas_in_sync == 1 or strategy.cluster_resolver is None:
        return 0
    numbers: list[int] = []
    strategy.experimental_distribute_values_from_function(
        lambda context: numbers.append(context.replica_id_in_sync_group)
    )
    return numbers[0]


def running_horovod_ranks() -> int:
    """1 unless the program has imported Horovod and started it."""
    horovod = sys.modules.get("horovod.tensorflow")
    return horovod.size() if horovod and horovod.is_initialized() else 1
