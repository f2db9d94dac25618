"""The patches that importing the package applies to Keras's classes.

A model that uses no optimizer, callback or strategy of this package behaves as before. The others
get a `ModelAdapter`, which passes their method calls to plugins, one for each feature. An `Engine`
is the object inside a fused optimizer that holds its state.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt._backends import interface
from tf_fusedopt._compat import keras_internals, saving_internals
from tf_fusedopt._core import compiled_models, loss_scale_optimizer, wrappers
from tf_fusedopt._core.any_optimizer import communicator_of, engines_in, is_fused, may_hold_fused
from tf_fusedopt._core.loss_scale_optimizer import LossScaleOptimizer
from tf_fusedopt._core.optimizer import engine_of
from tf_fusedopt._distributed import world
from tf_fusedopt._distributed.workers import MultiWorkerMirroredStrategy
from tf_fusedopt._keras import model_optimizers, replaced_weights, replicated, synchronizing
from tf_fusedopt._keras.adapter import ModelAdapter
from tf_fusedopt._keras.monitor.callback import GradientMonitor
from tf_fusedopt._keras.plugins import adapter_for
from tf_fusedopt._keras.replicated import DistributedCallback, Replication
from tf_fusedopt._keras.swap_ema import SwapEMAWeights
from tf_fusedopt._keras.token_counting import TokenCounting

_keras_compile, _keras_fit = keras.Model.compile, keras.Model.fit
_ADVICE = (
    "Nothing was loaded. To load the weights without the optimizer's state, load them before "
    "`compile`, or pass `compile=False` to `load_model`."
)


def install() -> None:
    keras_internals.replace_method("compile", _compile)
    keras_internals.replace_method("fit", _fit)
    keras_internals.replace_method(
        "set_weights", _replacing(keras.Model.set_weights, is_load=False)
    )
    keras_internals.replace_method(
        "load_weights", _replacing(keras.Model.load_weights, is_load=True)
    )
    saving_internals.hook_files(_load_file, wrappers.file_methods_for)
    loss_scale_optimizer.hook_keras_scale()


def _by_name(method: Callable[..., Any], /, *arguments: Any, **options: Any) -> dict[str, Any]:
    """All arguments of a call but `self`, with their defaults."""
    call = inspect.signature(method).bind(*arguments, **options)
    call.apply_defaults()
    return {name: value for name, value in call.arguments.items() if name != "self"}


@functools.wraps(_keras_compile)
def _compile(model: keras.Model, /, *arguments: Any, **options: Any) -> None:
    options = _by_name(_keras_compile, model, *arguments, **options)
    strategy = model.distribute_strategy
    is_replicated = strategy.num_replicas_in_sync > 1
    on_our_workers = is_replicated and isinstance(strategy, MultiWorkerMirroredStrategy)
    # `LocalUpdates` lets the replicas' weights differ. Only the old optimizer can synchronize them.
    synchronizing.end_rounds_of_this_process(model)
    optimizer = keras.optimizers.get(options["optimizer"])
    if optimizer is not None:
        optimizer = _with_loss_scale(model, optimizer, options["auto_scale_loss"], on_our_workers)
    options["optimizer"] = optimizer
    # Keras switches XLA off under a strategy. We can still compile each replica's step separately,
    # so the user's choice is set again after Keras's `compile`.
    keeps_xla = replicated.is_mirrored(strategy) and may_hold_fused(optimizer)
    if keeps_xla and not options["run_eagerly"]:
        choice = options["jit_compile"]
        _keras_compile(model, **options | {"jit_compile": False})
        on_cpus = interface.is_host(strategy.extended.worker_devices[0])
        keras_internals.set_choice_of_xla(model, False if on_cpus and choice == "auto" else choice)
    else:
        _keras_compile(model, **options)

    compiled_models.add(model)
    is_ours = (
        on_our_workers or may_hold_fused(optimizer) or isinstance(optimizer, LossScaleOptimizer)
    )
    if is_ours:
        adapter_for(model).plugin(TokenCounting).is_enabled = True
    if keeps_xla or (is_ours if is_replicated else world.launchers):
        adapter_for(model).plugin(Replication).is_enabled = True
    if adapter := ModelAdapter.of(model):
        adapter.on_compile()


def _with_loss_scale(
    model: keras.Model, optimizer: Any, is_automatic: bool, on_our_workers: bool
) -> Any:
    """Wraps the optimizer in our `LossScaleOptimizer` where that is to replace Keras's."""
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return LossScaleOptimizer.in_place_of(optimizer) if on_our_workers else optimizer
    uses_our_wrapper = on_our_workers
    if may_hold_fused(optimizer):
        # Our wrapper needs the optimizer to skip overflows. Keras's skips them itself.
        engines = engines_in(optimizer)
        uses_our_wrapper = all(engine.config["skip_nonfinite"] is not False for engine in engines)
    # Wraps exactly when Keras would, as a `tf.train.Checkpoint` that was saved without a wrapper
    # does not load into one.
    is_needed = is_automatic and model.dtype_policy.name == "mixed_float16"
    return (
        LossScaleOptimizer.created_automatically(optimizer)
        if uses_our_wrapper and is_needed
        else optimizer
    )


@functools.wraps(_keras_fit)
def _fit(model: keras.Model, /, *arguments: Any, **options: Any) -> Any:
    options = _by_name(_keras_fit, model, *arguments, **options)
    if ModelAdapter.of(model) or _has_any_of_ours(model, options["callbacks"]):
        return adapter_for(model).fit(_keras_fit, options)
    return _keras_fit(model, **options)


def _has_any_of_ours(model: keras.Model, callbacks: Any) -> bool:
    listed = tf.nest.flatten(getattr(callbacks, "callbacks", callbacks))
    ours = DistributedCallback | GradientMonitor | SwapEMAWeights
    if any(isinstance(callback, ours) for callback in listed):
        return True
    return any(
        may_hold_fused(optimizer)
        or communicator_of(optimizer)
        or isinstance(optimizer, LossScaleOptimizer)
        for optimizer in model_optimizers.optimizers_of(model).values()
    )


def _replacing(method: Callable[..., Any], is_load: bool) -> Callable[..., Any]:
    """Wraps a method that assigns weights, so that state such as master weights follows them."""

    @functools.wraps(method)
    def replace(layer: keras.Layer, *arguments: Any, **options: Any) -> Any:
        with replaced_weights.weights_of(layer, is_load):
            return method(layer, *arguments, **options)

    return replace


def _load_file(root: Any, walk: saving_internals.Walk, dry_run: saving_internals.DryRun) -> None:
    """Checks the state of every fused optimizer in a weights file before any weight changes."""
    with replaced_weights.weights_of(root, is_load=True), contextlib.ExitStack() as checked:

        def check(saveable: Any, store: Any) -> None:
            if is_fused(saveable):
                checked.enter_context(engine_of(saveable).restore.loading(store))

        if isinstance(root, keras.Layer) and _holds_fused(root):
            try:
                dry_run(check, _holds_fused)
            except ValueError as error:
                error.args = (f"{error} {_ADVICE}",)
                raise
        walk()


def _holds_fused(layer: keras.Layer) -> bool:
    return any(
        engines_in(attribute.optimizer) for attribute in model_optimizers.attributes_in(layer)
    )
