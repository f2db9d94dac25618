"""The strategy and the collectives for replicas in several processes, which are called workers."""

from __future__ import annotations

import ctypes
import json
import logging
from collections.abc import Callable, Iterable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._distributed.communicator import MakeFunction, Step
from tf_fusedopt._distributed.mirrored import MirroredCommunicator

# Identifies the collective group of the workers' CPUs. It is "fuse" in ASCII, and far from
# TensorFlow's own group keys, which count from 1.
_GROUP_KEY = 0x66757365
# An instance key identifies a collective. TensorFlow never frees one, and ties it to one op and one
# shape, so we reuse ours. The all-reduce that decides whether to stop training runs on its own
# thread, and so has its own key. The all-gather of text has one key for each length.
_STOP_FLAG_KEY, _LENGTH_KEY, _FIRST_TEXT_KEY = 1, 2, 3
_BACKENDS = tf.distribute.experimental.CommunicationImplementation
_UUID_BYTES = 16


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """TensorFlow's strategy, on which Keras's `fit`, `evaluate` and `predict` work.

    Run the same script on every worker, with the same data and its own `TF_CONFIG`. Each batch is
    split among the replicas, which are weighted by their share of it.

    Example:
        with fo.MultiWorkerMirroredStrategy().scope():
            model = keras.Sequential([keras.Input([8]), keras.layers.Dense(1)])
            model.compile(fo.FusedAdamW(), "mse")
        model.fit(x, y, batch_size=256)

    Args:
        cluster_resolver: As in TensorFlow. The default reads `TF_CONFIG`.
        communication_options: As in TensorFlow. The default takes NCCL on GPUs.
    """

    def __init__(self, cluster_resolver: Any = None, communication_options: Any = None) -> None:
        if communication_options or not _has_cuda_gpus():
            super().__init__(cluster_resolver, communication_options)
            return
        # TensorFlow's default sends every gradient through the host.
        options = tf.distribute.experimental.CommunicationOptions(implementation=_BACKENDS.NCCL)
        super().__init__(cluster_resolver, options)
        # The workers can communicate only once the strategy exists. It reads its options at each
        # use, so they can still be changed.
        if replicas_share_a_gpu(self, _gpu_of_each_replica()):
            options.implementation = _BACKENDS.AUTO
            logging.getLogger("tf_fusedopt").warning(
                "Several replicas share a GPU, which NCCL does not allow, so gradients will go "
                "through the host. To use NCCL, give each replica a GPU of its own."
            )


def replicas_share_a_gpu(strategy: tf.distribute.Strategy, own_gpus: list[str]) -> bool:
    """Whether any two replicas use the same GPU. All workers must call it, and get one answer."""
    communicator = WorkersCommunicator(strategy)
    by_worker = communicator.all_gather_json(own_gpus) if communicator.processes > 1 else [own_gpus]
    gpus = [gpu for worker_gpus in by_worker for gpu in worker_gpus]
    return len(set(gpus)) < len(gpus)


def _has_cuda_gpus() -> bool:
    return tf.test.is_built_with_cuda() and bool(tf.config.get_visible_devices("GPU"))


def _gpu_of_each_replica() -> list[str]:
    """The UUID of each local replica's GPU. A scheduler or container may renumber the indices."""
    driver, visible = ctypes.CDLL("libcuda.so.1"), tf.config.get_visible_devices("GPU")
    uuids = []
    for ordinal, gpu in enumerate(tf.config.list_physical_devices("GPU")):
        if gpu in visible:
            device, uuid = ctypes.c_int(), ctypes.create_string_buffer(_UUID_BYTES)
            status = driver.cuDeviceGet(ctypes.byref(device), ordinal)
            if status := status or driver.cuDeviceGetUuid(uuid, device):
                raise RuntimeError(
                    f"CUDA error {status} while reading the UUID of {gpu.name}, to see whether "
                    "NCCL can be used. Pass `communication_options` to skip this check."
                )
            logical_gpus = tf.config.get_logical_device_configuration(gpu)
            uuids += [uuid.raw.hex()] * (len(logical_gpus) if logical_gpus else 1)
    return uuids


class WorkersCommunicator(MirroredCommunicator):
    """The collectives of a multi-worker strategy. `Communicator` documents the methods."""

    noun = "worker"
    remedy = (
        "Change the model and the optimizer in the same way on every worker, and restore the same "
        "checkpoint on all, as `tf_fusedopt.MultiWorkerBackup` does."
    )

    def __init__(self, strategy: tf.distribute.Strategy) -> None:
        super().__init__(strategy)
        self._replicas: list[int] = []  # The ranks of this worker's replicas.
        strategy.experimental_distribute_values_from_function(
            lambda context: self._replicas.append(context.replica_id_in_sync_group)
        )

    @property
    def rank(self) -> int:
        return self._replicas[0]

    def all_gather_json(self, value: Any) -> list[Any]:
        text = json.dumps([self.process, value], default=repr).encode()
        (length,) = self._maximum([len(text)], _LENGTH_KEY)
        # The collective takes neither strings nor bytes, so pad with spaces to whole int64 words.
        words = np.frombuffer(text.ljust(length + -length % 8), np.int64)
        rows = self._on_hosts(
            tf.raw_ops.CollectiveGatherV2, words[None], _FIRST_TEXT_KEY + len(words)
        )
        return [shared for _, shared in sorted(json.loads(row.tobytes()) for row in rows)]

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        return self._maximum(numbers, _STOP_FLAG_KEY)

    def _maximum(self, numbers: Sequence[int], key: int) -> list[int]:
        values, options = np.array(numbers, np.int64), {"merge_op": "Max", "final_op": "Id"}
        return self._on_hosts(tf.raw_ops.CollectiveReduceV2, values, key, **options).tolist()

    def _on_hosts(self, op: Any, values: np.ndarray, key: int, **options: Any) -> Any:
        """Runs a collective among the workers' CPUs, eagerly.

        It bypasses the strategy, which matches collectives between workers by their order.
        """
        device = tf.DeviceSpec.from_string(self._devices[0])
        with tf.init_scope(), tf.device(device.replace(device_type="CPU", device_index=0)):
            group = {"group_size": self.processes, "group_key": _GROUP_KEY, "ordering_token": []}
            return op(input=values, instance_key=key, **group, **options).numpy()

    def step_function(
        self, model: keras.Model, step: Step, make: MakeFunction
    ) -> Callable[[Any], Any]:
        if model.steps_per_execution > 1:
            raise ValueError(
                "Keras cannot run several steps in one call on several workers. Leave "
                "`steps_per_execution` at 1."
            )

        def with_an_axis(data: Any) -> Any:
            """Gives each log a first axis, which Keras averages over with several workers."""
            return tf.nest.map_structure(lambda log: tf.expand_dims(log, 0), step(data))

        return make(with_an_axis)

    def joined(self, tensor: tf.Tensor) -> tf.Tensor:
        # The collective needs a device. An argument of the step has none until `tf.identity`.
        return tf.distribute.get_replica_context().all_gather(tf.identity(tensor), axis=0)

    def gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        # Gather on the replicas' devices, as `strategy.gather` would go through the host.
        gathered = self._strategy.extended.call_for_each_replica(
            self.joined, (self._distributed(tensors),)
        )
        return list(self._strategy.experimental_local_results(gathered))

    # Between workers TensorFlow has only all-reduce and all-gather, so the next methods compute the
    # whole result and keep a part of it.

    def reduce_scatter(
        self, vectors: Sequence[tf.Tensor], group_size: int, hierarchical: bool
    ) -> list[tf.Tensor]:
        totals = (total for (total,) in self.sum([[vector] for vector in vectors]))
        return self._parts_of(totals, group_size, lambda replica: replica % group_size)

    def gather_shards(self, vectors: Sequence[tf.Tensor], group_size: int) -> list[tf.Tensor]:
        groups = self.size // group_size
        return self._parts_of(self.gather(vectors), groups, lambda replica: replica // group_size)

    def _parts_of(
        self, vectors: Iterable[tf.Tensor], count: int, part_of: Callable[[int], int]
    ) -> list[tf.Tensor]:
        """Cuts each local replica's vector into `count` equal parts, and keeps `part_of(rank)`."""
        parts = []
        for replica, device, vector in zip(self._replicas, self._devices, vectors, strict=True):
            with tf.device(device):
                # `tf.gather` copies, whereas a slice would keep the whole vector in memory.
                parts.append(tf.gather(tf.reshape(vector, [count, -1]), part_of(replica)))
        return parts
