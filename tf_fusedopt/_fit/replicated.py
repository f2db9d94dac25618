"""Connects a model's `fit` and `evaluate` to the replicas that train it."""

from __future__ import annotations

import random
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat, _context, _keras_2
from tf_fusedopt._distribution import (
    agreement,
    batch_statistics,
    held,
    stock,
    weighting,
    world,
    xla,
)
from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.optimizers import communicator_of
from tf_fusedopt._distribution.workers import MultiWorkerMirroredStrategy
from tf_fusedopt._fit import hooks, pace
from tf_fusedopt._fit.adapter import Fit

# Beside the optimizer's config, where Keras ignores it. A stock class would refuse it inside.
SAVED_ARGUMENTS = "distribution"


class TeamCallback(keras.callbacks.Callback):
    """One of ours, for a model that several processes may train."""

    communicates = True  # Then every process must have it.

    def set_model(self, model: keras.Model) -> None:
        _keras_2.refuse(model)
        super().set_model(model)

    def prepare(self, callbacks: list[keras.callbacks.Callback], epochs: _compat.Epochs) -> None:
        """At the start of `fit`, before any `on_train_begin`. It may reorder `callbacks`."""


def attach(model: keras.Model) -> None:
    """After each `compile`."""
    hooks.around(model, _compat.MAKE_FUNCTION, _make_function)
    hooks.around(model, "get_compile_config", _get_compile_config)
    if is_mirrored(model.distribute_strategy):
        hooks.around(model, "make_predict_function", _make_predict_function)
        hooks.around(model, "predict_step", _predict_step)
    if model.distribute_strategy.num_replicas_in_sync > 1:
        hooks.around(model, _compat.BUILD_ON_BATCH, _build_on_batch)
        _connect_stock_optimizers(model)


def is_attached(model: keras.Model) -> bool:
    return hooks.has(model, _compat.MAKE_FUNCTION, _make_function)


def is_mirrored(strategy: tf.distribute.Strategy) -> bool:
    """Whether it is one under which each replica's step can be compiled by itself."""
    return isinstance(strategy, tf.distribute.MirroredStrategy | MultiWorkerMirroredStrategy)


def _get_compile_config(model: keras.Model, get: Any) -> Any:
    config = get()
    communicators = {
        name: communicator_of(each) for name, each in held.optimizers_of(model).items()
    }
    saved = {name: each.saved_arguments for name, each in communicators.items() if each}
    if (
        any(saved.values())
        and isinstance(config, dict)
        and isinstance(config.get("optimizer"), dict)
    ):
        config["optimizer"][SAVED_ARGUMENTS] = saved
    return config


def _connect_stock_optimizers(model: keras.Model) -> None:
    for optimizer in held.stepped_by_fit(model).values():
        stock.connect_under(model.distribute_strategy, optimizer)


def _build_on_batch(model: keras.Model, build: Any, iterator: Any = None, **given: Any) -> None:
    """Keras would try to average the first batch over the replicas."""
    if iterator is None:
        return build(**given)
    epochs, communicator = _compat.Epochs(iterator), held.team_of(model)
    if communicator.processes > 1:
        agreement.require_alike(communicator, {"the data's number of batches": epochs.steps})
        epochs.shuffle_alike(lambda: communicator.share(random.getrandbits(31))[0])
    own = model.distribute_strategy.experimental_local_results(epochs.first_batch())[0]
    return build(data_batch=weighting.with_one_sample_at_least(own))


def _make_function(model: keras.Model, make: Any, plain_step: _compat.Step) -> Callable[[Any], Any]:
    communicator = held.team_of(model)
    if communicator.shares_batches:
        _connect_stock_optimizers(model)  # A custom `compile` may have added some.
        batch_statistics.synchronize_keras_layers()

    def step(data: Any) -> Any:
        with _context.setting(batch_statistics.training, _trainers_of(model) or Communicator()):
            if communicator.local_replicas == 1:
                return plain_step(data)
            with _compat.keeping_added_losses(model):
                return plain_step(data)

    has_replicas = not communicator.is_alone or is_mirrored(model.distribute_strategy)
    if not (model.jit_compile and has_replicas):
        return communicator.step_function(model, step, make)
    with _compat.without_xla(model):  # Keras would compile all replicas and their collectives.
        return communicator.step_function(model, xla.compiled_step_of(model, step), make)


def _make_predict_function(model: keras.Model, make: Any, *arguments: Any, **options: Any) -> Any:
    with _compat.without_xla(model):
        return make(*arguments, **options)


def _predict_step(model: keras.Model, step: _compat.Step, data: Any) -> Any:
    """Keras looks this method up only when it traces."""
    return (xla.compiled_step_of(model, step) if model.jit_compile else step)(data)


def _trainers_of(model: keras.Model, is_meant: bool = True) -> Communicator | None:
    """A step of the user's own may communicate in any way, if it `is_meant` to."""
    is_custom = type(model).train_step is not keras.Model.train_step
    everyone = world.around(model.distribute_strategy) if is_custom and is_meant else None
    return held.communicator_in(model) or everyone


def begin(fit: Fit) -> None:
    listed = fit.callbacks.callbacks
    ours = [each for each in listed if isinstance(each, TeamCallback)]
    if not (ours or is_attached(fit.model)):
        return
    if is_attached(fit.model) and fit.model.distribute_strategy.num_replicas_in_sync > 1:
        _connect_stock_optimizers(fit.model)  # A custom `compile` may have added some.
    for each in ours:
        each.prepare(listed, fit.epochs)
    communicator = _trainers_of(fit.model, is_meant=bool(ours))
    if communicator and communicator.processes > 1:
        communicating = [type(each).__name__ for each in ours if each.communicates]
        fit.add_last(pace.Pace(fit, communicator, communicating))
