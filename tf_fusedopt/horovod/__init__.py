"""Horovod for Keras 3.

Import it in place of `horovod.tensorflow`, `horovod.tensorflow.keras` or `horovod.keras`.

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
except Exception as _error:  # Horovod raises its own type if built for another TensorFlow.
    raise ImportError(
        f"Horovod cannot be imported: {_error}\n"
        "Build it for this TensorFlow with `python -m tf_fusedopt install-horovod`."
    ) from _error

from typing import NoReturn as _NoReturn

from horovod.tensorflow import (
    Adasum,
    Average,
    Compression,
    Max,
    Min,
    ProcessSet,
    Product,
    Sum,
    add_process_set,
    ccl_built,
    cross_rank,
    cross_size,
    cuda_built,
    ddl_built,
    global_process_set,
    gloo_built,
    gloo_enabled,
    is_homogeneous,
    is_initialized,
    local_rank,
    local_rank_op,
    local_size,
    local_size_op,
    mpi_built,
    mpi_enabled,
    mpi_threads_supported,
    nccl_built,
    process_set_included_op,
    rank,
    rank_op,
    remove_process_set,
    rocm_built,
    shutdown,
    size,
    size_op,
    start_timeline,
    stop_timeline,
)

from tf_fusedopt._distributed.batch_statistics import SyncBatchNormalization
from tf_fusedopt._distributed.xla import jit_compile
from tf_fusedopt._keras.checkpoint.collective import restore_checkpoint, save_checkpoint
from tf_fusedopt.horovod import callbacks, elastic
from tf_fusedopt.horovod._broadcast import (
    broadcast_,
    broadcast_global_variables,
    broadcast_variables,
)
from tf_fusedopt.horovod._collectives import init
from tf_fusedopt.horovod._loading import load_model
from tf_fusedopt.horovod._operations import (
    allgather,
    allgather_object,
    allreduce,
    alltoall,
    broadcast,
    broadcast_object,
    grouped_allgather,
    grouped_allreduce,
    grouped_reducescatter,
    join,
    reducescatter,
)
from tf_fusedopt.horovod._optimizer import (
    DistributedOptimizer,
    PartialDistributedOptimizer,
)
from tf_fusedopt.horovod._tape import DistributedGradientTape, PartialDistributedGradientTape

__all__ = [
    "Adasum",
    "Average",
    "Compression",
    "DistributedGradientTape",
    "DistributedOptimizer",
    "Max",
    "Min",
    "PartialDistributedGradientTape",
    "PartialDistributedOptimizer",
    "ProcessSet",
    "Product",
    "Sum",
    "SyncBatchNormalization",
    "add_process_set",
    "allgather",
    "allgather_object",
    "allreduce",
    "alltoall",
    "broadcast",
    "broadcast_",
    "broadcast_global_variables",
    "broadcast_object",
    "broadcast_variables",
    "callbacks",
    "ccl_built",
    "cross_rank",
    "cross_size",
    "cuda_built",
    "ddl_built",
    "elastic",
    "global_process_set",
    "gloo_built",
    "gloo_enabled",
    "grouped_allgather",
    "grouped_allreduce",
    "grouped_reducescatter",
    "init",
    "is_homogeneous",
    "is_initialized",
    "jit_compile",
    "join",
    "load_model",
    "local_rank",
    "local_rank_op",
    "local_size",
    "local_size_op",
    "mpi_built",
    "mpi_enabled",
    "mpi_threads_supported",
    "nccl_built",
    "process_set_included_op",
    "rank",
    "rank_op",
    "reducescatter",
    "remove_process_set",
    "restore_checkpoint",
    "rocm_built",
    "save_checkpoint",
    "shutdown",
    "size",
    "size_op",
    "start_timeline",
    "stop_timeline",
]

_HELPERS = (
    "check_extension",
    "check_num_rank_power_of_2",
    "gpu_available",
    "handle_average_backwards_compatibility",
    "is_version_greater_equal_than",
    "refs_to_vars",
    "split_list",
    "vars_to_refs",
)
# The names of Horovod that this module does not offer, each with the advice that its error gives.
_LEFT_OUT = {
    "BroadcastGlobalVariablesHook": (
        "It needs the sessions of TensorFlow 1. Use `hvd.broadcast_variables`, or "
        "`hvd.callbacks.BroadcastGlobalVariablesCallback`."
    ),
    "broadcast_object_fn": "It needs the sessions of TensorFlow 1. Use `hvd.broadcast_object`.",
    "LocalGradientAggregationHelper": (
        "It serves the optimizers of TensorFlow 1. Use `backward_passes_per_step`."
    ),
    "data": "It does not depend on Keras. Import it as `horovod.tensorflow.data`.",
    **dict.fromkeys(_HELPERS, "It is one of Horovod's own helpers. Import it from Horovod."),
}


def __getattr__(name: str) -> _NoReturn:
    if name in _LEFT_OUT:
        raise AttributeError(f"tf_fusedopt.horovod does not offer `{name}`. {_LEFT_OUT[name]}")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
