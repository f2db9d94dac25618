"""Makes an optimizer reduce its gradients over Horovod's ranks."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

import horovod.tensorflow as hvd
import keras

from tf_fusedopt import _compat, _keras_2
from tf_fusedopt._distribution import local_variables, stock
from tf_fusedopt._distribution.optimizers import (
    communicator_of,
    innermost,
    with_own_state,
)
from tf_fusedopt._optimizer import arguments, successor
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._optimizer.loss_scale import LossScaleOptimizer
from tf_fusedopt._state.variables import backing
from tf_fusedopt.horovod._broadcast import distributed_optimizers
from tf_fusedopt.horovod._communicator import HorovodCommunicator, checked_options

Optimizer: TypeAlias = keras.optimizers.Optimizer


def DistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = hvd.Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = hvd.Average,
    backward_passes_per_step: int = 1,
    average_aggregated_gradients: bool = False,
    num_groups: int = 0,
    groups: Any = None,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    scale_local_gradients: bool = True,
    *,
    use_locking: bool = False,
    auto_scale_loss: bool = True,
) -> Optimizer:
    """Returns `optimizer`, now reducing its gradients over the ranks. Use only the result.

    It keeps its class, state and exclusions, so a model saved with it opens without Horovod. Under
    the `mixed_float16` policy the result is inside a `tf_fusedopt.LossScaleOptimizer`.

    Args:
        optimizer: A fused or a stock optimizer, with or without a loss-scale wrapper.
        name: A new name for the optimizer.
        device_dense: The device of the all-reduces.
        device_sparse: The device of the all-gathers.
        compression: For dense gradients, such as `Compression.fp16`.
        sparse_as_dense: Whether to make sparse gradients dense.
        gradient_predivide_factor: The part of the averaging that comes before the sum.
        op: `Average` or `Sum`.
        backward_passes_per_step: The number of micro-steps in an update.
        average_aggregated_gradients: Whether an update takes their mean, and not their sum.
        num_groups: Has no effect. Gradients are packed into buckets anyway.
        groups: Has no effect, likewise.
        process_set: The ranks that train together.
        scale_local_gradients: Whether local variables' gradients are divided by the number of
            ranks. The result's `register_local_var(var)` makes a variable local.
        use_locking: Has no effect, as with any Keras optimizer in Horovod.
        auto_scale_loss: Whether the `mixed_float16` policy brings a loss scale.
    """
    inner = _inner_of(optimizer)
    if op not in (hvd.Average, hvd.Sum):
        raise ValueError(f"`op` must be `hvd.Average` or `hvd.Sum`. Received: {op=}")
    options = checked_options(
        process_set,
        op,
        compression,
        gradient_predivide_factor,
        sparse_as_dense,
        (device_dense, device_sparse),
        scale_local_gradients,
    )
    is_encoded = compression is not hvd.Compression.none or options.predivide_factor != 1
    if is_encoded and (exchange := with_own_state(inner)):
        raise ValueError(f"{exchange} takes neither `compression` nor `gradient_predivide_factor`.")
    passes = arguments.whole_number("backward_passes_per_step", backward_passes_per_step, 1)
    sums = not arguments.flag("average_aggregated_gradients", average_aggregated_gradients)
    if inner.built and not _compat.trained_variables(inner):
        warnings.warn(
            f"Optimizer '{inner.name}' was built for no variables, and so cannot train. Keras "
            "builds that of a legacy `.h5` model so. Load such a model with `hvd.load_model`.",
            stacklevel=2,
        )

    if passes > 1:
        inner = _with_window(inner, passes, sums)
    communicator = HorovodCommunicator(options)
    communicator.saved_arguments = {
        "op": int(op),
        "backward_passes_per_step": passes,
        "average_aggregated_gradients": not sums,
        "sparse_as_dense": options.sparse_as_dense,
        "gradient_predivide_factor": options.predivide_factor,
    }
    inner = successor.connected(inner, communicator)
    outer = _with_loss_scale(inner, optimizer, arguments.flag("auto_scale_loss", auto_scale_loss))
    if name is not None:
        outer.name = name
    if not isinstance(inner, FusedOptimizer):
        stock.connect(inner, communicator, sums and passes > 1)
        if outer is not inner and compression is not hvd.Compression.none:
            warnings.warn(
                "A stock optimizer's gradients are unscaled before `compression` rounds them, so "
                "small ones may become zero. A fused optimizer sends them scaled.",
                stacklevel=2,
            )
    for each in (inner, outer):
        each.register_local_var = functools.partial(_register_local_var, inner)
        distributed_optimizers.add(each)
    return outer


def PartialDistributedOptimizer(
    optimizer: Optimizer,
    name: str | None = None,
    device_dense: str = "",
    device_sparse: str = "",
    compression: Any = hvd.Compression.none,
    sparse_as_dense: bool = False,
    gradient_predivide_factor: float = 1.0,
    op: int = hvd.Average,
    groups: Any = None,
    process_set: hvd.ProcessSet = hvd.global_process_set,
    local_layers: keras.Layer | Iterable[keras.Layer] | None = None,
    scale_local_gradients: bool = True,
    **options: Any,
) -> Optimizer:
    """`DistributedOptimizer`, except that each rank trains its own `local_layers`.

    Their weights are neither reduced nor broadcast. They need not be built yet.
    """
    if layers := local_variables.checked_layers(local_layers):
        _refuse_local_variables(_inner_of(optimizer))
    distributed = DistributedOptimizer(
        optimizer,
        *(name, device_dense, device_sparse, compression, sparse_as_dense),
        *(gradient_predivide_factor, op),
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        **options,
    )
    communicator_of(distributed).local.add_layers(layers)
    return distributed


def _register_local_var(optimizer: Optimizer, var: Any) -> None:
    _refuse_local_variables(optimizer)
    communicator = communicator_of(optimizer)
    if communicator.lockstep and not communicator.is_local(backing(var)):
        raise ValueError("Register local variables before the optimizer's first step.")
    communicator.local.add_variable(var)


def _refuse_local_variables(optimizer: Optimizer) -> None:
    for each in _compat.optimizers_in(optimizer):
        is_sharded = getattr(each, "shard_state", False)
        if obstacle := with_own_state(each) or "Sharded state" * is_sharded:
            raise ValueError(
                f"{obstacle} cannot have local variables. Train those with a second optimizer, "
                "which is not distributed."
            )
        if each.global_clipnorm and not isinstance(each, FusedOptimizer):
            raise ValueError(
                "A stock optimizer's `global_clipnorm` would see each rank's local gradients, so "
                "the ranks would drift apart. Use its fused twin."
            )


def _inner_of(optimizer: Any) -> Optimizer:
    _keras_2.refuse(optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"`optimizer` must be a Keras optimizer, not {optimizer!r}.")
    for each in _compat.optimizers_in(optimizer):
        if (own := communicator_of(each)) and own.shares_batches:
            raise ValueError("Use Horovod or a `tf.distribute` strategy, but not both.")
        if own or hasattr(each, "_allreduce"):
            raise ValueError(f"Optimizer '{each.name}' is distributed already.")
    return innermost(optimizer)


def _with_loss_scale(inner: Optimizer, given: Optimizer, is_automatic: bool) -> Optimizer:
    """`compile()` would otherwise add Keras's wrapper, which decides on one rank's gradients."""
    if isinstance(given, keras.optimizers.LossScaleOptimizer):
        return LossScaleOptimizer.in_place_of(given, inner)
    is_mixed = keras.config.dtype_policy().name == "mixed_float16"
    return LossScaleOptimizer.unasked(inner) if is_mixed and is_automatic else inner


def _with_window(optimizer: Optimizer, passes: int, sums: bool) -> Optimizer:
    if optimizer.gradient_accumulation_steps:
        raise ValueError(
            "Set `backward_passes_per_step` or `gradient_accumulation_steps`, not both."
        )
    if hasattr(optimizer, "optimizers"):
        raise ValueError("A MultiOptimizer cannot have `backward_passes_per_step`.")
    return successor.with_window(optimizer, passes, sums)
