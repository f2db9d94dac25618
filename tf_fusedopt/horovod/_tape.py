"""Reduces gradients as a tape returns them, for loops whose optimizer is not distributed.

A "source" is what a gradient is taken with respect to. Each rank trains a "local" source alone.
"""

from __future__ import annotations

import functools
from collections.abc import Hashable, Iterable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from tf_fusedopt._backends.interface import Parameter
from tf_fusedopt._core import local_variables
from tf_fusedopt._core.builtin_optimizers import reduced_tensors
from tf_fusedopt._distributed import first_step
from tf_fusedopt._distributed.consistency import Grace
from tf_fusedopt._distributed.exchanges.reduction import Sender
from tf_fusedopt._state.variables import backing, is_overwritten, path_of
from tf_fusedopt._step.gradients import checked_gradient, densified
from tf_fusedopt.horovod import _collectives, _operations, _reduced
from tf_fusedopt.horovod._communicator import HorovodCommunicator, Options, checked_options


def DistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = hvd.Compression.none,
    sparse_as_dense: bool = False,
    op: int = hvd.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    scale_local_gradients: bool = True,
) -> Tape:
    """Returns a tape whose `gradient` is reduced over the ranks. Apply it with a plain optimizer.

    Example:
        with tf.GradientTape() as tape:
            loss = loss_function(y, model(x, training=True))
        gradients = hvd.DistributedGradientTape(tape).gradient(loss, model.trainable_weights)
        optimizer.apply(gradients, model.trainable_weights)

    Args:
        gradtape: A tape, before, while or after it records.
        op: Any of Horovod's reductions. The other arguments are as in `DistributedOptimizer`.
    """
    if not isinstance(gradtape, tf.GradientTape):
        raise ValueError(f"`gradtape` must be a plain `tf.GradientTape`, not {gradtape!r}.")
    if op not in (hvd.Average, hvd.Sum, hvd.Adasum, hvd.Min, hvd.Max, hvd.Product):
        raise ValueError(
            f"`op` must be one of Horovod's reductions, such as `hvd.Average`. Received: {op=}"
        )
    options = checked_options(
        process_set,
        op,
        compression,
        gradient_predivide_factor,
        sparse_as_dense,
        (device_dense, device_sparse),
        scale_local_gradients,
    )
    return Tape(gradtape, options, op)


def PartialDistributedGradientTape(
    gradtape: tf.GradientTape,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = hvd.Compression.none,
    sparse_as_dense: bool = False,
    op: int = hvd.Average,
    gradient_predivide_factor: float = 1.0,
    num_groups: int = 0,
    groups: Any = None,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    local_layers: keras.Layer | Iterable[keras.Layer] | None = None,
    scale_local_gradients: bool = True,
) -> Tape:
    """`DistributedGradientTape`, except that each rank keeps its gradients of `local_layers`.

    Example:
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(model(x, training=True) - y))
        tape = hvd.PartialDistributedGradientTape(tape, local_layers=model.layers[-1])
        gradients = tape.gradient(loss, model.trainable_weights)
    """
    layers = local_variables.checked_layers(local_layers)
    tape = DistributedGradientTape(
        gradtape,
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        op=op,
        gradient_predivide_factor=gradient_predivide_factor,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
    )
    tape.local.add_layers(layers)
    return tape


class Tape:
    """Wraps a `tf.GradientTape`, and reduces what `gradient` returns over the ranks."""

    def __init__(self, tape: tf.GradientTape, options: Options, op: int) -> None:
        self._wrapped, self._options, self._op = tape, options, op
        self.local = local_variables.LocalVariables()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._wrapped, name)

    def __enter__(self) -> Tape:
        self._wrapped.__enter__()
        return self

    def __exit__(self, *exception: Any) -> None:
        self._wrapped.__exit__(*exception)

    def register_local_source(self, source: Any) -> None:
        """Makes `source` local to each rank: it is not broadcast, nor is its gradient reduced."""
        self.local.add_variable(source)

    @tf.autograph.experimental.do_not_convert
    def gradient(
        self,
        target: Any,
        sources: Any,
        output_gradients: Any = None,
        use_generic_names: bool = False,
        **options: Any,
    ) -> Any:
        """Returns the wrapped tape's gradients, reduced. `use_generic_names` has no effect."""
        unreduced = self._wrapped.gradient(target, sources, output_gradients, **options)
        flat_sources, grads = tf.nest.flatten(sources), tf.nest.flatten(unreduced)
        process_set = self._options.process_set
        if not hvd.is_initialized() or process_set.process_set_id is None:
            raise ValueError(
                "Horovod is not running, or does not know the `process_set`. Call `hvd.init()` "
                "first, and register any process set with `hvd.add_process_set`."
            )
        shared = [i for i, source in enumerate(flat_sources) if backing(source) not in self.local]
        if process_set.included() and (size := process_set.size()) > 1:
            has_local = len(shared) < len(flat_sources)
            reduced = self._reduce(
                [grads[i] for i in shared], [flat_sources[i] for i in shared], has_local
            )
            by_position = dict(zip(shared, reduced, strict=True))
            divisor = size if self._options.scales_local_gradients else 1
            grads = [
                by_position[i] if i in by_position else _divided(gradient, divisor)
                for i, gradient in enumerate(grads)
            ]
        for i in shared:
            if grads[i] is not None and _is_variable(flat_sources[i]):
                _reduced.note(grads[i], flat_sources[i])
        return tf.nest.pack_sequence_as(unreduced, grads)

    def get_local_and_global_gradients(
        self,
        target: Any,
        sources: Sequence[Any],
        output_gradients: Any = None,
        use_generic_names: bool = False,
    ) -> tuple[list[tuple[Any, Any]], list[tuple[Any, Any]]]:
        """Two lists of (source, gradient): those of the local sources, and the others."""
        pairs = list(zip(sources, self.gradient(target, sources, output_gradients), strict=True))
        return (
            [pair for pair in pairs if backing(pair[0]) in self.local],
            [pair for pair in pairs if backing(pair[0]) not in self.local],
        )

    def _reduce(self, grads: Sequence[Any], sources: Sequence[Any], has_local: bool) -> list[Any]:
        if sources and self._op in (hvd.Average, hvd.Sum) and all(map(_fits_buckets, sources)):
            in_buckets = functools.partial(_reduce_in_buckets, self._options, sources, has_local)
            return _collectives.run_in_order(in_buckets, list(grads))
        return [None if gradient is None else self._reduce_alone(gradient) for gradient in grads]

    def _reduce_alone(self, gradient: Any) -> Any:
        options = self._options
        is_dense = options.sparse_as_dense or not isinstance(gradient, tf.IndexedSlices)
        factor = options.predivide_factor if is_dense else 1.0
        return _operations.allreduce(
            tf.convert_to_tensor(gradient) if is_dense else gradient,
            device_dense=options.device_dense,
            device_sparse=options.device_sparse,
            compression=options.compression,
            op=self._op,
            prescale_factor=1 / factor,
            postscale_factor=factor,
            process_set=options.process_set,
        )


def _reduce_in_buckets(
    options: Options, variables: Sequence[Any], has_local: bool, grads: list[Any]
) -> list[Any]:
    """Reduces the gradients as a distributed optimizer would, packed into buckets as in DDP."""
    weights = list(map(backing, variables))
    signatures = tuple(f"{weight.dtype.name} {weight.shape}" for weight in weights)
    communicator = _communicator_for(options, signatures, has_local)
    communicator.require_context()
    communicator.begin_step((), ())
    if first_step.is_first_step(communicator):
        # Each of these facts must be the same on all ranks, or `agree` raises.
        facts = {f"source {position}": signature for position, signature in enumerate(signatures)}
        facts |= first_step.kinds_of_gradients(communicator, grads, variables)
        first_step.agree(communicator, facts, ())
        # Local gradients can make the shared weights drift apart, through clipping by global norm
        # or a skipped step. So with local sources the ranks also compare a sample of the weights.
        communicator.consistency.samples_weights = has_local  # type: ignore[union-attr]
    parameters = [
        Parameter(path_of(variables[index]), weight, index, weight.device)
        for index, weight in enumerate(weights)
    ]
    checks: list[tf.Tensor] = []
    gradients = [
        checked_gradient(gradient, parameters[position], checks)
        for position, gradient in enumerate(grads)
        if gradient is not None
    ]
    if options.sparse_as_dense:
        gradients = [densified(grad, parameters[grad.index], checks) for grad in gradients]
    # With Keras's `overwrite_with_gradient`, a variable's "gradient" is its new value.
    overwritten = {
        position for position, variable in enumerate(variables) if is_overwritten(variable)
    }
    sender = Sender(weights[0].device, parameters, gradients, {}, {}, compares_first_step=True)
    with tf.control_dependencies(checks):
        results = iter(reduced_tensors(communicator, sender, overwritten))
    return [None if gradient is None else next(results) for gradient in grads]


@functools.cache
def _communicator_for(
    options: Options, signatures: Hashable, has_local: bool
) -> HorovodCommunicator:
    """Caches communicators, so ranks compare their sources once and not for each step's tape."""
    communicator = HorovodCommunicator(options)
    # A tape cannot tell when the first broadcast comes, so ranks may differ until they first agree.
    communicator.grace = Grace.UNTIL_ALIKE
    return communicator


def _is_variable(source: Any) -> bool:
    return isinstance(source, keras.Variable | tf.Variable)


def _fits_buckets(source: Any) -> bool:
    weight = backing(source)
    return _is_variable(source) and weight.dtype.is_floating and weight.shape.is_fully_defined()


def _divided(gradient: Any, divisor: int) -> Any:
    if isinstance(gradient, tf.IndexedSlices):
        return tf.IndexedSlices(gradient.values / divisor, gradient.indices, gradient.dense_shape)
    return None if gradient is None else gradient / divisor
