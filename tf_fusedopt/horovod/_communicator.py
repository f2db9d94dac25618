"""Implements `Communicator`, our interface to collectives, on Horovod's ranks.

The base class documents the methods. Their lists have an item for each replica in this process, so
here just one. A "local" variable is one that each rank trains alone.
"""

from __future__ import annotations

import dataclasses
import functools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._core.any_optimizer import communicator_of
from tf_fusedopt._core.local_variables import LocalVariables
from tf_fusedopt._distributed import world
from tf_fusedopt._distributed.batch_statistics import synchronize_keras_layers
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.consistency import ConsistencyCheck, Grace
from tf_fusedopt._step import deferred_apply
from tf_fusedopt.horovod import _collectives, _operations, _reduced

# How many optimizers have begun to train, by process set. All ranks of a set have the same count,
# so it can name an optimizer's ops.
_optimizers_begun: Counter[int] = Counter()
_communicators: weakref.WeakSet[HorovodCommunicator] = weakref.WeakSet()

_NOT_RUNNING = (
    "Horovod is not running, or does not know the `process_set`. Call `hvd.init()` first, and "
    "register any process set with `hvd.add_process_set`."
)
# Horovod's all-gather counts its result's bytes in an int32. This leaves room for uneven chunks.
_MOST_GATHERED_BYTES = (1 << 31) - (1 << 20)


@dataclasses.dataclass(frozen=True)
class Options:
    """The arguments that `DistributedOptimizer` and `DistributedGradientTape` share."""

    process_set: hvd.ProcessSet = hvd.global_process_set
    averages: bool = True
    compression: Any = hvd.Compression.none
    predivide_factor: float = 1.0
    sparse_as_dense: bool = False
    device_dense: str = ""
    device_sparse: str = ""
    scales_local_gradients: bool = True


def checked_options(
    process_set: hvd.ProcessSet,
    op: int,
    compression: Any,
    predivide_factor: float,
    sparse_as_dense: bool,
    devices: tuple[str, str],
    scales_local_gradients: bool,
) -> Options:
    factor = _arguments.positive("gradient_predivide_factor", predivide_factor)
    if factor != 1 and op != hvd.Average:
        raise ValueError("`gradient_predivide_factor` needs `op=hvd.Average`.")
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise ValueError(
            "`compression` must have the methods `compress` and `decompress`, as "
            f"`hvd.Compression.fp16` does. Received: {compression!r}"
        )
    if not isinstance(process_set, hvd.ProcessSet):
        raise ValueError(f"`process_set` must be a `hvd.ProcessSet`, not {process_set!r}.")
    as_dense = _arguments.flag("sparse_as_dense", sparse_as_dense)
    scales = _arguments.flag("scale_local_gradients", scales_local_gradients)
    return Options(
        process_set=process_set,
        averages=op == hvd.Average,
        compression=compression,
        predivide_factor=factor,
        sparse_as_dense=as_dense,
        device_dense=_checked_device("device_dense", devices[0]),
        device_sparse=_checked_device("device_sparse", devices[1]),
        scales_local_gradients=scales,
    )


def _checked_device(name: str, device: Any) -> str:
    try:
        tf.DeviceSpec.from_string(device or "")
    except (ValueError, TypeError, AttributeError):
        raise ValueError(
            f"`{name}` must name a device, as '/CPU:0' does, not {device!r}."
        ) from None
    return device


class HorovodCommunicator(Communicator):
    # The ranks may differ until the first update ends, as scripts often broadcast only then.
    is_alone, grace, noun = False, Grace.FIRST_UPDATE, "rank"
    has_all_to_all = True
    _name = "tf_fusedopt"  # The prefix of its ops' names. `begin` adds a number.
    # Ends the errors that report that the ranks' weights or state differ.
    remedy = (
        "Use `hvd.callbacks.BroadcastGlobalVariablesCallback(0)`, or `hvd.broadcast_variables` on "
        "the model's and the optimizer's variables. Any code that changes these variables must "
        "run on every rank, and after `MetricAverageCallback` if it reads metrics."
    )

    def __init__(self, options: Options) -> None:
        self.options, self.averages = options, options.averages
        self.sparse_as_dense = options.sparse_as_dense
        self.local, self._created_at = LocalVariables(), _reduced.now()
        # A broadcast that has to wait for the model or the optimizer to be built.
        self.before_first_step: Callable[[], None] | None = None
        self._world: tuple[int, int] | None = None
        self._refresh_size_and_rank()
        _communicators.add(self)
        synchronize_keras_layers()

    def _refresh_size_and_rank(self) -> bool:
        """Returns whether Horovod runs. It caches size and rank, for a save after shutdown."""
        process_set = self.options.process_set
        is_running = hvd.is_initialized() and process_set.process_set_id is not None
        if is_running:
            included = process_set.included()
            self._world = (process_set.size(), process_set.rank()) if included else (1, 0)
        return is_running

    def _size_and_rank(self) -> tuple[int, int]:
        self._refresh_size_and_rank()
        if self._world is None:
            raise ValueError(_NOT_RUNNING)
        return self._world

    @property
    def size(self) -> int:
        return self._size_and_rank()[0]

    @property
    def rank(self) -> int:
        return self._size_and_rank()[1]

    def all_gather_json(self, value: Any) -> list[Any]:
        self._require_running()
        if not self.options.process_set.included():
            raise ValueError(
                f"Rank {hvd.rank()} is not in the optimizer's `process_set`. Use the optimizer "
                "only on ranks where `process_set.included()` is true."
            )
        return _collectives.all_gather_json(value, self.options.process_set)

    def maximum(self, numbers: Sequence[int]) -> list[int]:
        all_reduce = _traced_maximum(
            self.options.process_set, self.options.process_set.process_set_id
        )
        with tf.device("CPU:0"):
            return all_reduce(tf.constant(numbers)).numpy().tolist()

    def facts(self) -> dict[str, Any]:
        return {
            "`op`": "Average" if self.averages else "Sum",
            "`compression`": getattr(self.options.compression, "__name__", "a custom one"),
            "`sparse_as_dense`": self.sparse_as_dense,
            "`gradient_predivide_factor`": self.options.predivide_factor,
        }

    def begin(self, consistency: ConsistencyCheck) -> None:
        super().begin(consistency)
        _optimizers_begun[set_id := self.options.process_set.process_set_id] += 1
        self._name = f"tf_fusedopt_{_optimizers_begun[set_id]}"

    def require_context(self) -> None:
        self._require_running()
        if tf.distribute.get_strategy().num_replicas_in_sync > 1:
            raise ValueError("Use Horovod or a `tf.distribute` strategy, but not both.")

    def _require_running(self) -> None:
        if not self._refresh_size_and_rank():
            raise ValueError(_NOT_RUNNING)

    @property
    def local_factor(self) -> float:
        size = self.size
        return (size if self.averages else 1) / (size if self.options.scales_local_gradients else 1)

    def is_local(self, weight: tf.Variable) -> bool:
        return weight in self.local

    def begin_step(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        _reduced.refuse(grads, variables, self._created_at)
        # `hvd.jit_compile` is exempt from this check. If it finds a gradient tape's collectives in
        # its trace, it traces the step again in another way.
        runs_collectives = self.size > 1 and not deferred_apply.is_active()
        if runs_collectives and tf_internals.is_under_xla():
            raise ValueError(
                "Horovod's collectives cannot run under XLA. Use `hvd.jit_compile(step)` in place "
                "of `tf.function(step, jit_compile=True)`, or pass `jit_compile=False`."
            )
        _refuse_stale_trace(self.options.process_set)
        if broadcast := self.before_first_step:
            with tf.init_scope():
                broadcast()
            self.before_first_step = None  # Cleared last, as an interrupted step may be run again.

    def total(self, tensor: tf.Tensor) -> tf.Tensor:
        # Horovod would name the gradient's op after the layers, whose names may differ by rank.
        @tf.custom_gradient
        def total(local: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
            summed = _operations.allreduce(local, op=hvd.Sum, process_set=self.options.process_set)
            return summed, lambda upstream: total(upstream)

        return total(tensor) if self.size > 1 else tensor

    def encode(self, gradient: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        compression, factor = self.options.compression, self.options.predivide_factor
        encoded, context = compression.compress(gradient if factor == 1 else gradient / factor)

        def decode(total: tf.Tensor) -> tf.Tensor:
            decoded = compression.decompress(total, context)
            return decoded if factor == 1 else decoded * factor

        return encoded, decode

    def staged(self, tensor: tf.Tensor) -> tf.Tensor:
        return _collectives.opaque(tensor)

    def sum(self, tensors: Sequence[Sequence[tf.Tensor]]) -> list[list[tf.Tensor]]:
        with _collectives.on_device(self.options.device_dense):
            return [[self._call(hvd.allreduce, tensor, op=hvd.Sum) for tensor in tensors[0]]]

    def gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with _collectives.on_device(self.options.device_sparse):
            return [self._call(hvd.allgather, tensors[0])]

    def gather_large(
        self, vectors: Sequence[tf.Tensor], lengths: Sequence[int] | None = None
    ) -> list[tf.Tensor]:
        (vector,) = vectors
        with _collectives.on_device(self.options.device_sparse):
            return [self._gather_in_chunks(vector, lengths or [vector.shape[0]] * self.size)]

    def _gather_in_chunks(
        self, vector: tf.Tensor, lengths: Sequence[int], among: hvd.ProcessSet | None = None
    ) -> tf.Tensor:
        """All-gathers `vector`, in several calls if the result is too large for one."""
        count = math.ceil(sum(lengths) * vector.dtype.size / _MOST_GATHERED_BYTES)
        if count <= 1:
            return self._call(hvd.allgather, vector, among)

        def length_of(chunk: int, whole: int) -> int:
            return (whole + chunk) // count  # Over all chunks, these add up to `whole`.

        chunks = tf.split(vector, [length_of(index, vector.shape[0]) for index in range(count)])
        by_chunk = []
        for number in range(count):
            gathered = self._call(hvd.allgather, chunks[number], among)
            by_chunk.append(tf.split(gathered, [length_of(number, whole) for whole in lengths]))
        return tf.concat([part for by_rank in zip(*by_chunk, strict=True) for part in by_rank], 0)

    def all_to_all(self, vector: tf.Tensor, lengths: Sequence[int]) -> tf.Tensor:
        with _collectives.on_device(self.options.device_dense):
            return self._call(hvd.alltoall, vector, splits=tf.constant(lengths))[0]

    def reduce_scatter(
        self, vectors: Sequence[tf.Tensor], group_size: int, hierarchical: bool
    ) -> list[tf.Tensor]:
        (vector,), length = vectors, vectors[0].shape[0] // group_size
        with _collectives.on_device(self.options.device_dense):
            if group_size == self.size:
                shard = self._call(hvd.reducescatter, vector, op=hvd.Sum)
            elif hierarchical and group_size > 1:
                group, same_shard = self.groups_of(group_size)
                shard = self._call(hvd.reducescatter, vector, group, op=hvd.Sum)
                shard = self._call(hvd.allreduce, shard, same_shard, op=hvd.Sum)
            else:
                begin = self.rank % group_size * length
                total = self._call(hvd.allreduce, vector, op=hvd.Sum)
                # A slice would keep the whole sum alive.
                shard = tf.raw_ops.DeepCopy(x=total[begin : begin + length])
        return [tf.ensure_shape(shard, [length])]

    def gather_shards(self, vectors: Sequence[tf.Tensor], group_size: int) -> list[tf.Tensor]:
        (vector,), group = (
            vectors,
            None if group_size == self.size else self.groups_of(group_size)[0],
        )
        # Horovod has no bfloat16, and gathering only moves bits.
        sent = tf.bitcast(vector, tf.float16) if vector.dtype == tf.bfloat16 else vector
        with _collectives.on_device(self.options.device_dense):
            whole = self._gather_in_chunks(sent, [sent.shape[0]] * group_size, group)
        whole = whole if whole.dtype == vector.dtype else tf.bitcast(whole, vector.dtype)
        return [tf.ensure_shape(whole, [vector.shape[0] * group_size])]

    def groups_of(self, group_size: int) -> tuple[hvd.ProcessSet, hvd.ProcessSet]:
        """Returns this rank's group, and the ranks of all groups that hold the same shard as it.

        A group is `group_size` consecutive ranks that shard one copy of the optimizer's state. All
        ranks must call this method.
        """
        if self.size != hvd.size():
            raise ValueError("`shard_group_size` cannot be combined with a `process_set`.")
        ranks = range(self.size)
        groups = [_process_set(ranks[i : i + group_size]) for i in ranks[::group_size]]
        same_shard = [_process_set(ranks[shard::group_size]) for shard in range(group_size)]
        return groups[self.rank // group_size], same_shard[self.rank % group_size]

    def _call(
        self,
        collective: Callable[..., tf.Tensor],
        tensor: tf.Tensor,
        among: hvd.ProcessSet | None = None,
        **options: Any,
    ) -> tf.Tensor:
        if self.size == 1:
            return tensor
        name, process_set = f"{self._name}_{collective.__name__}", among or self.options.process_set
        return _collectives.call(collective, tensor, name, process_set=process_set, **options)


@functools.cache
def _traced_maximum(ranks: hvd.ProcessSet, set_id: int) -> Callable[[tf.Tensor], tf.Tensor]:
    """Traces an all-reduce with its own op name, so that it can run beside eager collectives.

    It takes the four numbers of `Communicator.maximum`. `set_id` is only a key of the cache: the
    trace holds the process set's id, which changes if the set is removed and added again.
    """

    def maximum(local: tf.Tensor) -> tf.Tensor:
        with tf.device("CPU:0"):
            return _collectives.call(
                hvd.allreduce, local, "tf_fusedopt_vote", op=hvd.Max, process_set=ranks
            )

    return tf.function(maximum, autograph=False).get_concrete_function(tf.TensorSpec([4], tf.int32))


def _all_ranks() -> HorovodCommunicator | None:
    return HorovodCommunicator(Options()) if hvd.is_initialized() else None


def has_stepped() -> bool:
    """Whether any optimizer or tape has taken a step since Horovod started."""
    return bool(_optimizers_begun)


def reset_after_restart() -> None:
    """Resets checks and traces after Horovod restarts, so that old and new ranks begin alike."""
    _optimizers_begun.clear()
    for communicator in _communicators:
        communicator.consistency = None
    tf_internals.forget_traces()


def _refuse_stale_trace(process_set: hvd.ProcessSet) -> None:
    """Makes an elastic step fail if the number of ranks has changed since it was traced.

    A concrete function holds that number as a constant, and cannot be made to trace again.
    """
    if _collectives.is_elastic() and not tf.executing_eagerly() and not tf_internals.is_under_xla():
        message = (
            "This step was traced for another number of ranks. Call the `tf.function` itself, "
            "and not a concrete function of it."
        )
        with tf.device("CPU:0"):
            size = hvd.size_op(process_set.process_set_id)
            tf.debugging.Assert(tf.equal(size, process_set.size()), [message])


def _process_set(ranks: Sequence[int]) -> hvd.ProcessSet:
    """Finds or adds the process set of `ranks`. Horovod refuses to add the same one twice."""
    process_set = hvd.ProcessSet(ranks)
    for number, known in hvd.mpi_ops._basics._get_process_set_ids_and_ranks().items():
        if known == list(ranks):
            process_set.process_set_id = number
            return process_set
    return hvd.add_process_set(process_set)


# Lets the rest of the package find Horovod's ranks without importing Horovod.
world.launchers.append(_all_ranks)


def horovod_communicator_of(optimizer: Any) -> HorovodCommunicator | None:
    """Returns the optimizer's communicator, or None unless it is from `DistributedOptimizer`."""
    communicator = communicator_of(optimizer)
    return communicator if isinstance(communicator, HorovodCommunicator) else None
