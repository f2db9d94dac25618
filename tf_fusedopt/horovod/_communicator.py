"""The step's collectives, over Horovod."""

from __future__ import annotations

import dataclasses
import weakref
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

import tf_fusedopt
from tf_fusedopt import _compat
from tf_fusedopt._exchange.communicator import Communicator, FirstStep
from tf_fusedopt._exchange.lockstep import Lockstep, sample_of
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._step import deferral
from tf_fusedopt.horovod import _collectives, _reduced
from tf_fusedopt.horovod._local import LocalVariables

# For each process set. Its ranks count together, so a count can name an optimizer's ops.
_optimizers_begun: Counter[int] = Counter()
_communicators: weakref.WeakSet[HorovodCommunicator] = weakref.WeakSet()

_NOT_RUNNING = "Call `hvd.init()` first, and add the `process_set` if there is one."
_ADVICE = {
    "the arithmetic": (
        "They would round apart. Give every rank the same build, `implementation` and kind of "
        "device, and for plain TensorFlow ops on a CPU the same "
        "`tf.config.threading.set_intra_op_parallelism_threads`."
    ),
    "the gradient": "Give all of them the same kinds, with zeros in place of None.",
    "the local variables": "Register the same ones on every rank. Their shapes may differ.",
    "the number of steps": (
        "Use `hvd.callbacks.BroadcastGlobalVariablesCallback(0)`, or call "
        "`hvd.broadcast_variables(optimizer.variables, 0)` before the first step."
    ),
    "the version": "Install the same versions everywhere.",
}


@dataclasses.dataclass(frozen=True)
class Options:
    process_set: hvd.ProcessSet
    averages: bool
    compression: Any
    predivide_factor: float
    sparse_as_dense: bool
    device_dense: str
    device_sparse: str
    scales_local_gradients: bool


def checked_options(
    process_set: hvd.ProcessSet,
    op: int,
    compression: Any,
    predivide_factor: float,
    sparse_as_dense: bool,
    devices: tuple[str, str],
    scales_local_gradients: bool,
) -> Options:
    factor = arguments.positive("gradient_predivide_factor", predivide_factor)
    if factor != 1 and op != hvd.Average:
        raise ValueError("`gradient_predivide_factor` needs `op=hvd.Average`.")
    if not (hasattr(compression, "compress") and hasattr(compression, "decompress")):
        raise ValueError(f"`compression` must be like `hvd.Compression.fp16`, not {compression!r}.")
    if not isinstance(process_set, hvd.ProcessSet):
        raise ValueError(f"`process_set` must be a `hvd.ProcessSet`, not {process_set!r}.")
    as_dense = arguments.flag("sparse_as_dense", sparse_as_dense)
    scales = arguments.flag("scale_local_gradients", scales_local_gradients)
    return Options(process_set, op == hvd.Average, compression, factor, as_dense, *devices, scales)


class HorovodCommunicator(Communicator):
    lockstep: Lockstep

    def __init__(self, options: Options, samples_weights: bool = True) -> None:
        self.options, self.averages = options, options.averages
        self.sparse_as_dense, self._samples_weights = options.sparse_as_dense, samples_weights
        self.local, self._created = LocalVariables(), _reduced.now()
        # A broadcast that has to wait for the model or the optimizer to be built.
        self.before_first_step: Callable[[], None] | None = None
        self._world: tuple[int, int] | None = None
        self._look_at_the_world()
        self.start_afresh()
        _communicators.add(self)

    def start_afresh(self) -> None:
        self._name: str | None = None
        self.lockstep = Lockstep(self._samples_weights)

    def _look_at_the_world(self) -> bool:
        """Whether Horovod runs. The size and the rank outlast it, as saving a model needs them."""
        process_set = self.options.process_set
        runs = hvd.is_initialized() and process_set.process_set_id is not None
        if runs:
            included = process_set.included()
            self._world = (process_set.size(), process_set.rank()) if included else (1, 0)
        return runs

    def _size_and_rank(self) -> tuple[int, int]:
        self._look_at_the_world()
        if self._world is None:
            raise ValueError(_NOT_RUNNING)
        return self._world

    @property
    def size(self) -> int:
        return self._size_and_rank()[0]

    @property
    def rank(self) -> int:
        return self._size_and_rank()[1]

    @property
    def has_compared_ranks(self) -> bool:
        return self._name is not None

    @property
    def local_factor(self) -> float:  # type: ignore[override]
        size = self.size
        return (size if self.averages else 1) / (size if self.options.scales_local_gradients else 1)

    def is_local(self, weight: tf.Variable) -> bool:
        return weight in self.local

    def refuse_reduced(self, grads: Sequence[Any], variables: Sequence[Any]) -> None:
        _reduced.refuse(grads, variables, self._created)

    def begin_step(self, describe: Callable[[], FirstStep], keras_scales_loss: bool) -> None:
        if not self._look_at_the_world():
            raise ValueError(_NOT_RUNNING)
        _refuse_surroundings(self.size, keras_scales_loss)
        _refuse_stale_trace(self.options.process_set)
        if waiting := self.before_first_step:
            with tf.init_scope():
                waiting()
            self.before_first_step = None  # Only now: an interrupted step may be run again.
        # Once, and not at each trace: one rank may trace again on its own.
        if not self.has_compared_ranks and self.size > 1:
            self._compare_ranks(describe())

    def _compare_ranks(self, first_step: FirstStep) -> None:
        options, process_set = self.options, self.options.process_set
        facts = {
            "`op`": "Average" if options.averages else "Sum",
            "`compression`": getattr(options.compression, "__name__", "a custom one"),
            "`sparse_as_dense`": options.sparse_as_dense,
            "`gradient_predivide_factor`": options.predivide_factor,
            "the version of tf_fusedopt": tf_fusedopt.__version__,
            **first_step.facts,
        }
        _collectives.require_alike(facts, _advice, process_set)
        self.lockstep.suspect = _differing_weight(first_step.weights, process_set)
        _optimizers_begun[process_set.process_set_id] += 1
        self._name = f"tf_fusedopt_{_optimizers_begun[process_set.process_set_id]}"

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
            return [[self._call(hvd.allreduce, each, op=hvd.Sum) for each in tensors[0]]]

    def gather(self, tensors: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        with _collectives.on_device(self.options.device_sparse):
            return [self._call(hvd.allgather, tensors[0])]

    def reduce_scatter(
        self, vectors: Sequence[tf.Tensor], group_size: int, hierarchical: bool
    ) -> list[tf.Tensor]:
        (vector,), length = vectors, vectors[0].shape[0] // group_size
        with _collectives.on_device(self.options.device_dense):
            if group_size == self.size:
                shard = self._call(hvd.reducescatter, vector, op=hvd.Sum)
            elif hierarchical and group_size > 1:
                group, across = self.groups_of(group_size)
                shard = self._call(hvd.reducescatter, vector, group, op=hvd.Sum)
                shard = self._call(hvd.allreduce, shard, across, op=hvd.Sum)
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
            whole = self._call(hvd.allgather, sent, group)
        whole = whole if whole.dtype == vector.dtype else tf.bitcast(whole, vector.dtype)
        return [tf.ensure_shape(whole, [vector.shape[0] * group_size])]

    def groups_of(self, group_size: int) -> tuple[hvd.ProcessSet, hvd.ProcessSet]:
        """This rank's group, and the ranks that hold its shard. All ranks must call it."""
        if self.size != hvd.size():
            raise ValueError("`shard_group_size` cannot be combined with a `process_set`.")
        ranks = range(self.size)
        groups = [_process_set(ranks[i : i + group_size]) for i in ranks[::group_size]]
        across = [_process_set(ranks[shard::group_size]) for shard in range(group_size)]
        return groups[self.rank // group_size], across[self.rank % group_size]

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


def forget_the_ranks() -> None:
    """After Horovod has started again. Old ranks and new ones must then begin alike."""
    _optimizers_begun.clear()
    for each in _communicators:
        each.start_afresh()
    _compat.forget_traces()


def _refuse_stale_trace(process_set: hvd.ProcessSet) -> None:
    """A concrete function holds the number of ranks, and cannot be made to trace again."""
    if (
        _collectives.is_elastic()
        and not tf.executing_eagerly()
        and not _compat.is_traced_for_xla(tf.compat.v1.get_default_graph())
    ):
        message = (
            "This step was traced for another number of ranks. Call the `tf.function` itself, "
            "and not a concrete function of it."
        )
        with tf.device("CPU:0"):
            size = hvd.size_op(process_set.process_set_id)
            tf.debugging.Assert(tf.equal(size, process_set.size()), [message])


def _advice(subject: str) -> str:
    known = (text for start, text in _ADVICE.items() if subject.startswith(start))
    return next(known, "Create the model and the optimizer with the same arguments on every rank.")


def _differing_weight(weights: Sequence[tf.Variable], ranks: hvd.ProcessSet) -> tf.Variable | None:
    """The smallest whose first element differs between ranks. A broadcast may still follow."""
    with tf.init_scope():
        by_rank = _collectives.share(list(map(_sample, weights)), ranks)
    differing = [w for w, *samples in zip(weights, *by_rank, strict=True) if len(set(samples)) > 1]
    return min(differing, key=lambda weight: weight.shape.num_elements(), default=None)


def _sample(weight: tf.Variable) -> str:
    if weight.is_initialized():
        return repr(float(sample_of(weight)))
    # It was created in this trace, and gets its value afterwards. A matrix will be random.
    return f"new on rank {hvd.rank()}" if weight.shape.rank > 1 else "new"


def _process_set(ranks: Sequence[int]) -> hvd.ProcessSet:
    """Horovod refuses to add a second set of the same ranks."""
    process_set = hvd.ProcessSet(ranks)
    for number, known in hvd.mpi_ops._basics._get_process_set_ids_and_ranks().items():
        if known == list(ranks):
            process_set.process_set_id = number
            return process_set
    return hvd.add_process_set(process_set)


def _refuse_surroundings(ranks: int, keras_scales_loss: bool) -> None:
    if keras_scales_loss:
        raise ValueError(
            "Keras's LossScaleOptimizer decides on one rank's gradients alone, so the ranks would "
            "fall out of step. Set the `mixed_float16` policy before calling "
            "`hvd.DistributedOptimizer`, or hand it a `tf_fusedopt.LossScaleOptimizer`."
        )
    if tf.distribute.get_strategy().num_replicas_in_sync > 1:
        raise ValueError("Use Horovod or a `tf.distribute` strategy, but not both.")
    # `hvd.jit_compile` finds a tape's collectives in its trace, and then traces in another way.
    is_final = not deferral.is_active()
    if ranks > 1 and is_final and _compat.is_traced_for_xla(tf.compat.v1.get_default_graph()):
        raise ValueError(
            "Horovod's collectives cannot run under XLA. Use `hvd.jit_compile(step)` in place of "
            "`tf.function(step, jit_compile=True)`, or pass `jit_compile=False`."
        )
