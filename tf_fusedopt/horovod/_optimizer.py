"""Makes an optimizer reduce its gradients over Horovod's ranks."""

from __future__ import annotations

import functools
import warnings
from collections.abc import Iterable
from typing import Any, TypeAlias

import horovod.tensorflow as hvd
import keras

from tf_fusedopt import _compat, _keras_2
from tf_fusedopt._optimizers import arguments, distribution
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.dgc import DGCMomentum
from tf_fusedopt._optimizers.loss_scale import LossScaleOptimizer
from tf_fusedopt._state.variables import backing
from tf_fusedopt.horovod import _held, _legacy_file, _local
from tf_fusedopt.horovod._broadcast import distributed_optimizers
from tf_fusedopt.horovod._communicator import HorovodCommunicator, checked_options
from tf_fusedopt.horovod._stock import ReducingApply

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
    if isinstance(inner, DGCMomentum) and is_encoded:
        raise ValueError("DGCMomentum takes neither `compression` nor `gradient_predivide_factor`.")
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
    inner = distribution.connected(inner, communicator)
    outer = _with_loss_scale(inner, optimizer)
    if name is not None:
        outer.name = name
    if not isinstance(inner, FusedOptimizer):
        inner.apply = ReducingApply(inner, communicator, sums and passes > 1)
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
    if layers := _local.checked_layers(local_layers):
        _refuse_local_variables(_inner_of(optimizer))
    distributed = DistributedOptimizer(
        optimizer,
        *(name, device_dense, device_sparse, compression, sparse_as_dense),
        *(gradient_predivide_factor, op),
        process_set=process_set,
        scale_local_gradients=scale_local_gradients,
        **options,
    )
    distribution.communicator_of(distributed).local.add_layers(layers)
    return distributed


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = hvd.Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> keras.Model:
    """Loads a `.keras` or legacy `.h5` file, and distributes its optimizers, with their state.

    Args:
        filepath: The file.
        custom_optimizers: Optimizer classes that are not registered with Keras.
        custom_objects: As in `keras.saving.load_model`.
        compression: As in `DistributedOptimizer`.
        legacy_opts: Must be False.
        **options: Other arguments of `DistributedOptimizer`. The file does not hold them.
    """
    if legacy_opts:
        raise ValueError("Keras 3 has no legacy optimizers, so `legacy_opts` must be False.")
    known = {**{cls.__name__: cls for cls in custom_optimizers or ()}, **(custom_objects or {})}
    with warnings.catch_warnings():
        # A shard is read again below, once the optimizer knows its rank.
        warnings.filterwarnings("ignore", ".*lacks the shards of other")
        model = keras.saving.load_model(filepath, custom_objects=known)
    is_legacy = str(filepath).endswith((".h5", ".hdf5"))
    if is_legacy and getattr(model, "optimizer", None) is not None:
        _compile_with(model, _legacy_file.optimizer_in(filepath, model, known), known)
    places, has_shards = list(_held.places_in(model)), False
    for optimizer in _held.optimizers_of(model).values():
        _take_back_window(_inner_of(optimizer), options.get("backward_passes_per_step"))
        distributed = DistributedOptimizer(optimizer, compression=compression, **options)
        has_shards |= distribution.sharding_of(distributed) is not None
        for place in places:
            if place.optimizer is optimizer and distributed is not optimizer:
                if place.name == _held.COMPILED and _held.trains_alone(model):
                    _compile_with(model, distributed, known)
                else:
                    place.replace(distributed)
    if has_shards and not is_legacy:
        model.load_weights(filepath)
    return model


def _compile_with(model: keras.Model, optimizer: Optimizer, known: dict[str, Any]) -> None:
    config = keras.saving.deserialize_keras_object(model.get_compile_config(), known)
    model.compile(**{**config, "optimizer": optimizer})


def _take_back_window(loaded: Optimizer, passes: int | None) -> None:
    window = loaded.gradient_accumulation_steps
    if window and passes == window:
        loaded.gradient_accumulation_steps = None  # The saved window is that argument's.
    elif window and not isinstance(loaded, FusedOptimizer):
        warnings.warn(
            f"The loaded optimizer averages {window} micro-steps. If it was made with "
            "`backward_passes_per_step`, pass that to `load_model` too.",
            stacklevel=3,
        )


def _register_local_var(optimizer: Optimizer, var: Any) -> None:
    _refuse_local_variables(optimizer)
    communicator = distribution.communicator_of(optimizer)
    if communicator.has_compared_ranks and not communicator.is_local(backing(var)):
        raise ValueError("Register local variables before the optimizer's first step.")
    communicator.local.add_variable(var)


def _refuse_local_variables(optimizer: Optimizer) -> None:
    for each in _compat.optimizers_in(optimizer):
        if isinstance(each, DGCMomentum) or getattr(each, "shard_state", False):
            raise ValueError(
                "DGC and sharded state cannot have local variables. Train those with a second "
                "optimizer, which is not distributed."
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
        if distribution.communicator_of(each) or hasattr(each, "_allreduce"):
            raise ValueError(f"Optimizer '{each.name}' is distributed already.")
    return distribution.innermost(optimizer)


def _with_loss_scale(inner: Optimizer, given: Optimizer) -> Optimizer:
    """`compile()` would otherwise add Keras's wrapper, which decides on one rank's gradients."""
    if not isinstance(given, keras.optimizers.LossScaleOptimizer):
        mixed = keras.config.dtype_policy().name == "mixed_float16"
        return LossScaleOptimizer(inner) if mixed else inner
    if isinstance(given, LossScaleOptimizer) and given.inner_optimizer is inner:
        return given
    floor = getattr(given, "min_scale", min(1.0, given.initial_scale))
    ours = LossScaleOptimizer(inner, given.initial_scale, given.dynamic_growth_steps, floor)
    if hasattr(given, "dynamic_scale"):
        ours.dynamic_scale.assign(max(float(given.dynamic_scale), floor))
        ours.step_counter.assign(given.step_counter)
    if inner.built:
        ours.build(_compat.trained_variables(inner))
    return ours


def _with_window(optimizer: Optimizer, passes: int, sums: bool) -> Optimizer:
    if optimizer.gradient_accumulation_steps:
        raise ValueError(
            "Set `backward_passes_per_step` or `gradient_accumulation_steps`, not both."
        )
    if hasattr(optimizer, "optimizers"):
        raise ValueError("A MultiOptimizer cannot have `backward_passes_per_step`.")
    return distribution.with_window(optimizer, passes, sums)
