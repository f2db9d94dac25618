"""The three kinds of distribution, as a scenario sees them."""

import contextlib
import functools
import os
from pathlib import Path

import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tests.devices import ON_GPUS
from tests.helpers import as_array, copies


class Mirrored:
    splits_global_batch, process, processes = True, 0, 1

    def __init__(self, strategy, folder):
        self.strategy, self.scope, self.folder = strategy, strategy.scope, folder
        self.size, self.backup = strategy.num_replicas_in_sync, fo.MultiWorkerBackup

    def distributed(self, optimizer):
        # Under TensorFlow's strategy, a model that uses nothing of ours is left to Keras.
        is_ours = hasattr(optimizer, "summary")
        return optimizer if is_ours else fo.LossScaleOptimizer(optimizer)

    def part_of(self, data, batch):
        return data, batch

    def callbacks(self):
        return []

    def of_each_process(self, value):
        return [value]

    def fit(self, model, data, batch, epochs=1, callbacks=(), **options):
        data, batch = self.part_of(data, batch)
        options = {"verbose": 0, "shuffle": False, "sample_weight": [*data, None][2]} | options
        return model.fit(
            *data[:2], batch, epochs, callbacks=[*self.callbacks(), *callbacks], **options
        )

    def assert_alike(self, variables):
        bits = [{as_array(copy).tobytes() for copy in copies(each)} for each in variables]
        assert all(len(each) == 1 for each in bits)
        own = np.frombuffer(b"".join(each.pop() for each in bits), np.uint8).astype(np.int64)
        assert all(np.array_equal(each, own) for each in self.of_each_process(own))


class Alone(Mirrored):
    strategy, scope, size = None, contextlib.nullcontext, 1

    def __init__(self):
        pass


class Workers(Mirrored):
    processes = 2

    def __init__(self, strategy):
        super().__init__(strategy, Path(os.environ["SHARED_FOLDER"]))
        self.process = strategy.cluster_resolver.task_id

    def distributed(self, optimizer):
        return optimizer

    def of_each_process(self, value):
        own = self.strategy.experimental_distribute_values_from_function(
            lambda _: tf.constant([value])
        )
        return list(self.strategy.gather(own, 0).numpy()[:: self.size // 2])


class Ranks(Mirrored):
    splits_global_batch, strategy, scope = False, None, contextlib.nullcontext

    def __init__(self):
        import tf_fusedopt.horovod as hvd

        self.hvd, self.folder = hvd, Path(os.environ["SHARED_FOLDER"])
        self.process, self.processes, self.size = hvd.rank(), hvd.size(), hvd.size()
        self.distributed, self.backup = hvd.DistributedOptimizer, hvd.callbacks.Checkpoint
        self.of_each_process = hvd.allgather_object

    def part_of(self, data, batch):
        """The samples that a strategy would give this replica."""
        batches = np.split(np.arange(len(data[0])), range(batch, len(data[0]), batch))
        own = np.concatenate([np.array_split(each, self.size)[self.process] for each in batches])
        return [
            tf.nest.map_structure(lambda array: array[own], each) for each in data
        ], batch // self.size

    def callbacks(self):
        callbacks = self.hvd.callbacks
        return [callbacks.BroadcastGlobalVariablesCallback(0), callbacks.MetricAverageCallback()]


@functools.cache
def workers():
    """A process can have one such strategy."""
    if (count := int(os.environ["LOCAL_REPLICAS"])) > 1 and not ON_GPUS:
        from tensorflow.python.distribute import collective_all_reduce_strategy as module

        # TensorFlow gives a worker several replicas only on GPUs.
        module.CollectiveAllReduceExtended._initialize_local_devices = lambda _, __, worker: (
            tuple(f"{worker}/device:CPU:{i}" for i in range(count)),
            "CPU",
        )
    return Workers(fo.MultiWorkerMirroredStrategy())
