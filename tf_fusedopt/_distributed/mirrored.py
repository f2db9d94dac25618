"""Collectives for a `tf.distribute` strategy whose replicas all lie in one process.

`Communicator` documents the methods. A list of tensors has one for each replica of this process.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._distributed.communicator import Communicator, MakeFunction, Part, Step
from tf_fusedopt._step import deferred_apply


class MirroredCommunicator(Communicator):
    is_alone, splits_global_batch = False, True

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        self._strategy, self._devices = strategy, strategy.extended.worker_devices
        self.local_replicas = len(self._devices)

    @property
    def size(self) -> int:
        return self._strategy.num_replicas_in_sync

    def step_function(
        self, model: keras.Model, step: Step, make: MakeFunction
    ) -> Callable[[Any], Any]:
        function = make(step)

        def one_by_one(batches: Any) -> Any:
            """Gives Keras a plain iterator, so it loops in Python. Its traced loop fails here."""
            batches = iter(batches)
            return function(itertools.chain([next(batches)], batches))

        return one_by_one if model.steps_per_execution > 1 else function

    def position(self) -> int:
        """The calling replica's index among those of this process."""
        context = tf.distribute.get_replica_context()
        with tf.init_scope():
            return int(context.replica_id_in_sync_group) % self.local_replicas

    def require_context(self) -> None:
        super().require_context()
        if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
            raise ValueError(
                "The optimizer has several replicas, but was called outside a replica's context. "
                "Call it inside `strategy.run`."
            )
        if tf.distribute.get_strategy() is not self._strategy:
            raise ValueError(
                "The optimizer was created outside the strategy that now runs it. "
                "Create the optimizer inside that strategy's `scope()`."
            )
        # `tf_fusedopt.jit_compile` only records a call of `apply`, and runs it later, outside XLA.
        is_deferred = deferred_apply.is_active()
        if not is_deferred and tf_internals.is_under_xla():
            raise ValueError(
                "With several replicas the optimizer cannot run under `jit_compile=True`. "
                "Use `tf_fusedopt.jit_compile(step)`, which leaves `apply` outside XLA."
            )

    def total(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.distribute.get_replica_context().all_reduce("SUM", tensor)

    def joined(self, tensor: tf.Tensor) -> tf.Tensor:
        """Concatenates the replicas' tensors in their order. `all_gather` sorts by device name."""
        context, replica = tf.distribute.get_replica_context(), self.position()

        @tf.custom_gradient
        def join(local_part: tf.Tensor) -> Any:
            parts = context.merge_call(
                lambda strategy, value: strategy.experimental_local_results(value), (local_part,)
            )

            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                lengths = [tf.shape(part)[0] for part in parts]
                return tf.split(self.total(upstream), lengths)[replica]

            return tf.concat(parts, axis=0), gradient

        # If all replicas passed the same object, the merge call would return it only once.
        return join(tf.identity(tensor))

    def merge_call(self, action: Callable[[Sequence[Part]], None], part: Part) -> None:
        tf.distribute.get_replica_context().merge_call(
            lambda strategy, parts: action(strategy.experimental_local_results(parts)), (part,)
        )

    def sum(self, tensors: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        values = [self._distributed(addends) for addends in zip(*tensors, strict=True)]
        if not values:
            return [[] for _ in tensors]
        # Reduce one at a time, as `batch_reduce_to` would copy all into one buffer of one dtype.
        sums = [self._strategy.extended.reduce_to("SUM", value, value) for value in values]
        sums_by_tensor = map(self._strategy.experimental_local_results, sums)
        return [list(replica_sums) for replica_sums in zip(*sums_by_tensor, strict=True)]

    # The next methods use plain ops, as the devices of one process can read each other's tensors.

    def gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self.gather_shards(tensors, self.size)

    def reduce_scatter(
        self, vectors: Sequence[tf.Tensor], group_size: int, hierarchical: bool
    ) -> list[tf.Tensor]:
        shards_by_replica, sums = [], []
        for device, vector in zip(self._devices, vectors, strict=True):
            with tf.device(device):
                shards_by_replica.append(tf.split(vector, group_size))
        for shard in range(group_size):
            owners = self._devices[shard::group_size]  # In each group, one device gets this shard.
            addends = [shards[shard] for shards in shards_by_replica]
            if hierarchical:  # Sum within each group first.
                groups = [addends[i : i + group_size] for i in range(0, self.size, group_size)]
                addends = list(map(_add_on, owners, groups))
            sums.append(_add_on(owners[0], addends))
        return [_add_on(device, [sums[i % group_size]]) for i, device in enumerate(self._devices)]

    def gather_shards(self, vectors: Sequence[tf.Tensor], group_size: int) -> list[tf.Tensor]:
        gathered = []
        for replica, device in enumerate(self._devices):
            first = replica - replica % group_size
            with tf.device(device):
                gathered.append(tf.concat(vectors[first : first + group_size], axis=0))
        return gathered

    def _distributed(self, tensors: Sequence[tf.Tensor]) -> tf.distribute.DistributedValues:
        """Puts each tensor on its replica's device, and wraps them as one per-replica value."""
        placed = [
            _add_on(device, [tensor]) for device, tensor in zip(self._devices, tensors, strict=True)
        ]
        return self._strategy.experimental_distribute_values_from_function(lambda _: placed.pop(0))


def _add_on(device: str, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    """Adds the tensors up on `device`. A single tensor is just copied there."""
    with tf.device(device):
        return tf.add_n(list(tensors)) if len(tensors) > 1 else tf.identity(tensors[0])
