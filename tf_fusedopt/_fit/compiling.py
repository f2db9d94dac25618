"""Takes the place of Keras's `compile`."""

from __future__ import annotations

import functools
import inspect
from typing import Any

import keras

from tf_fusedopt import _compat
from tf_fusedopt._distribution import world
from tf_fusedopt._distribution.optimizers import fused_in, may_hold_fused
from tf_fusedopt._distribution.workers import MultiWorkerMirroredStrategy
from tf_fusedopt._fit import counting, evaluating, replicated, resuming, synchronizing
from tf_fusedopt._ops import interface
from tf_fusedopt._optimizer.loss_scale import LossScaleOptimizer

_keras_compile = keras.Model.compile
_SIGNATURE = inspect.signature(_keras_compile)


@functools.wraps(_keras_compile)
def _compile(model: keras.Model, /, *arguments: Any, **options: Any) -> None:
    call = _SIGNATURE.bind(model, *arguments, **options)
    call.apply_defaults()
    given, strategy = call.arguments, model.distribute_strategy
    is_replicated = strategy.num_replicas_in_sync > 1
    on_our_workers = is_replicated and isinstance(strategy, MultiWorkerMirroredStrategy)
    synchronizing.end_rounds_of_this_process(model)  # A new optimizer could not.
    optimizer = keras.optimizers.get(given["optimizer"])
    if optimizer is not None:
        optimizer = _scaled(model, optimizer, given["auto_scale_loss"], on_our_workers)
    given["optimizer"] = optimizer
    # Keras switches XLA off under a strategy.
    keeps_xla = replicated.is_mirrored(strategy) and may_hold_fused(optimizer)
    if keeps_xla and not given["run_eagerly"]:
        choice, given["jit_compile"] = given["jit_compile"], False
        _keras_compile(*call.args, **call.kwargs)
        on_cpus = interface.is_host(strategy.extended.worker_devices[0])
        _compat.set_choice_of_xla(model, False if on_cpus and choice == "auto" else choice)
    else:
        _keras_compile(*call.args, **call.kwargs)
    is_ours = (
        on_our_workers or may_hold_fused(optimizer) or isinstance(optimizer, LossScaleOptimizer)
    )
    if is_ours:
        counting.attach(model)
    if may_hold_fused(optimizer):
        resuming.attach(model)
        evaluating.attach(model)
    if keeps_xla or (is_ours and is_replicated) or (world.launchers and not is_replicated):
        replicated.attach(model)


def _scaled(model: keras.Model, optimizer: Any, is_automatic: bool, on_our_workers: bool) -> Any:
    if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
        return LossScaleOptimizer.in_place_of(optimizer) if on_our_workers else optimizer
    takes_ours = on_our_workers
    if may_hold_fused(optimizer):
        # Ours works by skipping. Keras's wrapper does that itself.
        takes_ours = all(each.skip_nonfinite is not False for each in fused_in(optimizer))
    # Exactly where Keras adds its own: a `tf.train.Checkpoint` cannot cross into a wrapper.
    is_needed = is_automatic and model.dtype_policy.name == "mixed_float16"
    return LossScaleOptimizer.unasked(optimizer) if takes_ours and is_needed else optimizer


_compat.replace_method("compile", _compile)
