"""Makes an optimizer reduce its gradients over Horovod's ranks."""

from __future__ import annotations

import warnings
from collections.abc import Iterable
from typing import Any

import horovod.tensorflow as hvd
import keras

from tf_fusedopt import _arguments
from tf_fusedopt._compat import (
    keras_2,
    keras_internals,
)
from tf_fusedopt._compat.keras_internals import Optimizer
from tf_fusedopt._core import local_variables
from tf_fusedopt._core.any_optimizer import innermost, is_fused
from tf_fusedopt._core.loss_scale_optimizer import LossScaleOptimizer
from tf_fusedopt.horovod._communicator import checked_options, horovod_communicator_of
from tf_fusedopt.horovod._distributor import Distributor, refuse_local_variables, register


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

    The optimizer keeps its class, state and exclusions from weight decay, so a model saved with it
    opens without Horovod. Under the `mixed_float16` policy the result is inside a
    `tf_fusedopt.LossScaleOptimizer`. If this function raises, `optimizer` is unchanged.

    Example:
        model.compile(hvd.DistributedOptimizer(fo.FusedAdamW()), "mse")
        model.fit(x, y, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])

    Args:
        optimizer: A fused or a built-in optimizer, or a `MultiOptimizer` of them, with or without
            a loss-scale wrapper.
        name: A new name for the optimizer.
        device_dense: The device of the all-reduces.
        device_sparse: The device of the all-gathers.
        compression: For dense gradients, such as `Compression.fp16`.
        sparse_as_dense: Whether to make sparse gradients dense.
        gradient_predivide_factor: The part of the averaging that comes before the sum.
        op: `Average` or `Sum`.
        backward_passes_per_step: The number of batches whose gradients make one update.
        average_aggregated_gradients: Whether those gradients are averaged, and not summed.
        num_groups: Has no effect. Gradients are packed into buckets anyway.
        groups: Has no effect, likewise.
        process_set: The ranks that train together.
        scale_local_gradients: Whether local variables' gradients are divided by the number of
            ranks. Each rank trains such a variable alone. The result's `register_local_var(var)`
            makes a variable local.
        use_locking: Has no effect, as with any Keras optimizer in Horovod.
        auto_scale_loss: Whether the `mixed_float16` policy adds loss scaling.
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
    passes = _arguments.whole_number("backward_passes_per_step", backward_passes_per_step, 1)
    sums = not _arguments.flag("average_aggregated_gradients", average_aggregated_gradients)
    auto_scales = _arguments.flag("auto_scale_loss", auto_scale_loss)
    if name is not None and not isinstance(name, str):
        raise ValueError(f"`name` must be a string. Received: {name=}")
    distributor = Distributor(options, passes, sums)
    distributor.check(optimizer)
    if inner.built and not keras_internals.trained_variables(inner):
        warnings.warn(
            f"Optimizer '{inner.name}' was built for no variables, and so cannot train. This "
            "happens when Keras loads a legacy `.h5` model. Load such a model with "
            "`hvd.load_model`.",
            stacklevel=2,
        )

    # This is the last call that may raise, so it comes before the optimizer is changed.
    outer = _with_loss_scale(inner, optimizer, auto_scales)

    distributed = distributor.distribute(inner)
    if distributed is not inner:
        outer = _with_loss_scale(distributed, optimizer, auto_scales)
    if name is not None:
        outer.name = name
    register(outer)
    is_scaled = outer is not distributed
    if is_scaled and not is_fused(inner) and compression is not hvd.Compression.none:
        warnings.warn(
            "The gradients of a built-in optimizer or a `MultiOptimizer` are unscaled before "
            "`compression` rounds them, so small ones may become zero. A fused optimizer sends "
            "them scaled.",
            stacklevel=2,
        )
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

    Example:
        optimizer = hvd.PartialDistributedOptimizer(fo.FusedAdamW(), local_layers=model.layers[-1])
        model.compile(optimizer, "mse")
    """
    if layers := local_variables.checked_layers(local_layers):
        refuse_local_variables(_inner_of(optimizer))
    distributed = DistributedOptimizer(
        optimizer,
        name=name,
        device_dense=device_dense,
        device_sparse=device_sparse,
        compression=compression,
        sparse_as_dense=sparse_as_dense,
        gradient_predivide_factor=gradient_predivide_factor,
        op=op,
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        **options,
    )
    communicator = horovod_communicator_of(distributed)
    assert communicator
    communicator.local.add_layers(layers)
    return distributed


def _inner_of(optimizer: Any) -> Optimizer:
    keras_2.refuse(optimizer)
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise ValueError(f"`optimizer` must be a Keras optimizer, not {optimizer!r}.")
    return innermost(optimizer)


def _with_loss_scale(inner: Optimizer, original: Optimizer, auto_scales: bool) -> Optimizer:
    """Wraps `inner` in our loss scaler, if it needs one.

    `compile()` would otherwise add Keras's loss scaler, which looks for overflows in only one
    rank's gradients.
    """
    if isinstance(original, keras.optimizers.LossScaleOptimizer):
        return LossScaleOptimizer.in_place_of(original, inner)
    is_mixed = keras.config.dtype_policy().name == "mixed_float16"
    return LossScaleOptimizer.created_automatically(inner) if is_mixed and auto_scales else inner
