"""Collectives for a `tf.distribute` strategy whose replicas all lie in one process."""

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
    is_alone, shares_batches = False, True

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
            """Makes Keras loop in Python, over a plain iterator: its traced loop fails here."""
            batches = iter(batches)
            return function(itertools.chain([next(batches)], batches))

        return one_by_one if model.steps_per_execution > 1 else function

    def position(self) -> int:
        context = tf.distribute.get_replica_context()
        with tf.init_scope():
            return int(context.replica_id_in_sync_group) % self.local_replicas

    def require_context(self) -> None:
        super().require_context()
        if not tf.distribute.has_strategy() or tf.distribute.in_cross_replica_context():
            raise ValueError("With several replicas, call the optimizer inside `strategy.run`.")
        if tf.distribute.get_strategy() is not self._strategy:
            raise ValueError(
                "Create the optimizer inside the `scope()` of the strategy that runs it."
            )
        is_final = not deferred_apply.is_active()
        if is_final and tf_internals.is_traced_for_xla(tf.compat.v1.get_default_graph()):
            raise ValueError(
                "With several replicas the optimizer cannot run under `jit_compile=True`. "
                "Use `tf_fusedopt.jit_compile(step)`, which leaves `apply` outside XLA."
            )

    def total(self, tensor: tf.Tensor) -> tf.Tensor:
        return tf.distribute.get_replica_context().all_reduce("SUM", tensor)

    def joined(self, tensor: tf.Tensor) -> tf.Tensor:
        """Avoids `all_gather`, which orders the parts by device name, and not by replica."""
        context, position = tf.distribute.get_replica_context(), self.position()

        @tf.custom_gradient
        def join(local_part: tf.Tensor) -> Any:
            parts = context.merge_call(
                lambda strategy, value: strategy.experimental_local_results(value), (local_part,)
            )

            def gradient(upstream: tf.Tensor) -> tf.Tensor:
                lengths = [tf.shape(part)[0] for part in parts]
                return tf.split(self.total(upstream), lengths)[position]

            return tf.concat(parts, axis=0), gradient

        return join(tf.identity(tensor))  # A merge call would collapse identical objects.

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
        return [list(replica_sums) for replica_sums in zip(*by_position, strict=True)]

    # tf.distribute has no collective for the rest. Its devices can read each other's tensors.

    def gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        return self.gather_shards(tensors, self.size)

    def reduce_scatter(
        self, vectors: Sequence[tf.Tensor], group_size: int, hierarchical: bool
    ) -> list[tf.Tensor]:
        parts, sums = [], []
        for device, vector in zip(self._devices, vectors, strict=True):
            with tf.device(device):
                parts.append(tf.split(vector, group_size))
        for shard in range(group_size):
            owners, addends = self._devices[shard::group_size], [shards[shard] for shards in parts]
            if hierarchical:
                groups = [addends[i : i + group_size] for i in range(0, self.size, group_size)]
                addends = list(map(_add_on, owners, groups))
            sums.append(_add_on(owners[0], addends))
        return [_add_on(device, [sums[i % group_size]]) for i, device in enumerate(self._devices)]

    def gather_shards(self, vectors: Sequence[tf.Tensor], group_size: int) -> list[tf.Tensor]:
        whole = []
        for replica, device in enumerate(self._devices):
            first = replica - replica % group_size
            with tf.device(device):
                whole.append(tf.concat(vectors[first : first + group_size], axis=0))
        return whole

    def _distributed(self, tensors: Sequence[tf.Tensor]) -> tf.distribute.DistributedValues:
        placed = [
            _add_on(device, [tensor]) for device, tensor in zip(self._devices, tensors, strict=True)
        ]
        return self._strategy.experimental_distribute_values_from_function(lambda _: placed.pop(0))


def _add_on(device: str, tensors: Sequence[tf.Tensor]) -> tf.Tensor:
    with tf.device(device):
        return tf.add_n(list(tensors)) if len(tensors) > 1 else tf.identity(tensors[0])
