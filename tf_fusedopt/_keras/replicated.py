"""Connects a model's `fit` and `evaluate` to the replicas that train it.

The replicas come from a `tf.distribute` strategy, or from a launcher such as `horovodrun`. A
`Communicator` runs their collectives, like a process group.
"""

from __future__ import annotations

import contextlib
import random
from collections.abc import Callable
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _contexts
from tf_fusedopt._compat import (
    keras_2,
    keras_internals,
)
from tf_fusedopt._core import builtin_optimizers
from tf_fusedopt._core.any_optimizer import communicator_of, is_fused, parts_of
from tf_fusedopt._core.loss_scale_optimizer import refuse_keras_scale
from tf_fusedopt._distributed import batch_statistics, first_step, loss_weighting, world, xla
from tf_fusedopt._distributed.communicator import Communicator, MakeFunction, Step
from tf_fusedopt._distributed.workers import MultiWorkerMirroredStrategy
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.adapter import Method, Plugin
from tf_fusedopt._keras.fit import Fit
from tf_fusedopt._keras.uneven_inputs import UnevenInputs

# The key under which a saved model records how its optimizers were distributed. It lies beside the
# optimizer's config, where Keras ignores it. Inside that config, a built-in optimizer would raise.
SAVED_ARGUMENTS = "distribution"


class DistributedCallback(keras.callbacks.Callback):
    """The base of our callbacks for a model that several processes may train."""

    communicates = True  # Whether it runs collectives. If so, every process must have it.

    def set_model(self, model: keras.Model) -> None:
        keras_2.refuse(model)
        super().set_model(model)

    def prepare(self, fit: Fit) -> None:
        """Called at the start of `fit`, before any `on_train_begin`. May reorder the callbacks."""


class Replication(Plugin):
    """Runs a model's steps on its replicas, and keeps the processes in step during `fit`."""

    is_enabled = False  # Set by `compile` if the model has replicas, or a launcher may add them.

    @property
    def _has_strategy_replicas(self) -> bool:
        return self.is_enabled and self.model.distribute_strategy.num_replicas_in_sync > 1

    @property
    def _is_mirrored(self) -> bool:
        return self.is_enabled and is_mirrored(self.model.distribute_strategy)

    def on_compile(self) -> None:
        if self._has_strategy_replicas:
            self._connect_builtin_optimizers()

    def on_fit_begin(self, fit: Fit) -> None:
        callbacks = fit.callbacks.callbacks
        ours = [callback for callback in callbacks if isinstance(callback, DistributedCallback)]
        if not (ours or self.is_enabled):
            return
        self.on_compile()  # A custom `compile` may have added optimizers.
        for callback in ours:
            callback.prepare(fit)
        communicator = self._training_communicator(may_communicate=bool(ours))
        if communicator and communicator.processes > 1:
            communicating = [type(callback).__name__ for callback in ours if callback.communicates]
            fit.add_last(UnevenInputs(fit, communicator, communicating))

    def batch_to_build_on(self, epochs: keras_internals.Epochs) -> Any:
        """Picks one replica's first batch, as Keras would try to average it over the replicas."""
        if not self._has_strategy_replicas:
            return None
        communicator = model_optimizers.world_of(self.model)
        if communicator.processes > 1:
            first_step.require_alike(communicator, {"the data's number of batches": epochs.steps})
            epochs.shuffle_alike(lambda: communicator.all_gather_json(random.getrandbits(31))[0])
        batches = self.model.distribute_strategy.experimental_local_results(epochs.first_batch())
        return loss_weighting.with_one_sample_at_least(batches[0])

    def make_train_function(self, proceed: MakeFunction, step: Step) -> Method:
        return self._make_function(proceed, step) if self.is_enabled else proceed(step)

    def make_test_function(self, proceed: MakeFunction, step: Step) -> Method:
        return self._make_function(proceed, step) if self.is_enabled else proceed(step)

    def making_predict_function(self) -> contextlib.AbstractContextManager[None]:
        return (
            keras_internals.without_xla(self.model)
            if self._is_mirrored
            else contextlib.nullcontext()
        )

    def predict_step(self, proceed: Step, data: Any) -> Any:
        if self._is_mirrored and self.model.jit_compile:
            return xla.compiled_step_of(self.model, proceed)(data)
        return proceed(data)

    def get_compile_config(self, proceed: Callable[[], Any]) -> Any:
        config = proceed()
        if not (self.is_enabled and isinstance(config, dict)):
            return config
        if self._is_mirrored and "jit_compile" in config:
            config["jit_compile"] = self.model.jit_compile  # Keras's `compile` was told False.
        saved = {
            name: communicator.saved_arguments
            for name, optimizer in model_optimizers.optimizers_of(self.model).items()
            if (communicator := communicator_of(optimizer))
        }
        if any(saved.values()) and isinstance(config.get("optimizer"), dict):
            config["optimizer"][SAVED_ARGUMENTS] = saved
        return config

    def _make_function(self, make: MakeFunction, plain_step: Step) -> Method:
        model, communicator = self.model, model_optimizers.world_of(self.model)
        if communicator.splits_global_batch:
            self._connect_builtin_optimizers()  # A custom `compile` may have added some.
            batch_statistics.synchronize_keras_layers()

        def step(data: Any) -> Any:
            training_communicator = (
                self._training_communicator(may_communicate=True) or Communicator()
            )
            with _contexts.setting(batch_statistics.training, training_communicator):
                if communicator.local_replicas == 1:
                    return plain_step(data)
                with keras_internals.keeping_added_losses(model):
                    return plain_step(data)

        has_replicas = not communicator.is_alone or self._is_mirrored
        if not (model.jit_compile and has_replicas):
            return communicator.step_function(model, step, make)
        # Keras would compile all replicas and their collectives as one XLA program. We compile each
        # replica's step separately.
        with keras_internals.without_xla(model):
            return communicator.step_function(model, xla.compiled_step_of(model, step), make)

    def _connect_builtin_optimizers(self) -> None:
        """Gives Keras's built-in optimizers the strategy. A fused one has found it by itself."""
        strategy = self.model.distribute_strategy
        for optimizer in model_optimizers.stepped_by_fit(self.model).values():
            refuse_keras_scale(world.communicator_under(strategy), optimizer)
            for part in parts_of(optimizer):
                if not (communicator_of(part) or is_fused(part)):
                    builtin_optimizers.connect(part, world.communicator_under(strategy), sums=False)

    def _training_communicator(self, may_communicate: bool) -> Communicator | None:
        """The communicator that training uses, if any.

        With `may_communicate`, a custom `train_step` is assumed to communicate with all replicas.
        """
        model = self.model
        is_custom = type(model).train_step is not keras.Model.train_step
        everyone = (
            world.around(model.distribute_strategy) if is_custom and may_communicate else None
        )
        return model_optimizers.communicator_in(model) or everyone


def is_mirrored(strategy: tf.distribute.Strategy) -> bool:
    """Whether the strategy lets XLA compile each replica's step by itself."""
    return isinstance(strategy, tf.distribute.MirroredStrategy | MultiWorkerMirroredStrategy)
