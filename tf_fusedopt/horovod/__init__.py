"""Horovod for Keras 3. Import it in place of `horovod.tensorflow.keras`.

Example:
    import tf_fusedopt.horovod as hvd

    hvd.init()
    if gpus := tf.config.list_physical_devices("GPU"):  # One GPU for each rank
        tf.config.set_visible_devices(gpus[hvd.local_rank()], "GPU")

    model = build_model()
    model.compile(hvd.DistributedOptimizer(fo.FusedAdamW()), "mse")
    model.fit(shard, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])
"""

try:
    import horovod.tensorflow  # noqa: F401
except Exception as _error:  # Horovod has its own error for a build of another TensorFlow.
    raise ImportError(
        f"Horovod cannot be imported: {_error}\n"
        "Build it for this TensorFlow with `python -m tf_fusedopt install-horovod`."
    ) from _error

from typing import NoReturn as _NoReturn

from horovod.tensorflow import allgather_object, broadcast_object
from horovod.tensorflow.keras import (
    Average,
    Compression,
    ProcessSet,
    Sum,
    add_process_set,
    allgather,
    allreduce,
    broadcast,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    global_process_set,
    gloo_built,
    gloo_enabled,
    is_initialized,
    local_rank,
    local_size,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    rank,
    reducescatter,
    remove_process_set,
    rocm_built,
    shutdown,
    size,
    start_timeline,
    stop_timeline,
)

from tf_fusedopt.horovod import callbacks
from tf_fusedopt.horovod._broadcast import broadcast_global_variables, broadcast_variables
from tf_fusedopt.horovod._checkpoints import restore_checkpoint, save_checkpoint
from tf_fusedopt.horovod._collectives import init
from tf_fusedopt.horovod._optimizer import DistributedOptimizer, load_model
from tf_fusedopt.horovod._xla import jit_compile

__all__ = [
    "Average",
    "Compression",
    "DistributedOptimizer",
    "ProcessSet",
    "Sum",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "broadcast",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "init",
    "is_initialized",
    "jit_compile",
    "load_model",
    "local_rank",
    "local_size",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "rank",
    "reducescatter",
    "remove_process_set",
    "restore_checkpoint",
    "rocm_built",
    "save_checkpoint",
    "shutdown",
    "size",
    "start_timeline",
    "stop_timeline",
]


def __getattr__(name: str) -> _NoReturn:
    if name == "elastic":
        raise AttributeError("tf_fusedopt.horovod does not offer `elastic` yet.")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
