"""The callbacks that broadcast the initial state and average metrics, and their base class."""

from __future__ import annotations

import functools
import numbers
import warnings
from collections.abc import Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._core.any_optimizer import communicator_of
from tf_fusedopt._core.local_variables import LocalVariables
from tf_fusedopt._distributed import first_step
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.plugins import adapter_for
from tf_fusedopt._keras.replicated import DistributedCallback, Replication
from tf_fusedopt._state.variables import backing
from tf_fusedopt.horovod import _collectives
from tf_fusedopt.horovod._broadcast import broadcast_state
from tf_fusedopt.horovod._communicator import HorovodCommunicator, horovod_communicator_of
from tf_fusedopt.horovod._new_variables import initialize_new_variables_at_once


class HorovodCallback(DistributedCallback):
    """The base of Horovod's callbacks. It turns on the model's support for distributed `fit`."""

    def set_model(self, model: keras.Model) -> None:
        super().set_model(model)
        # The model may have been compiled before this package was imported.
        adapter_for(model).plugin(Replication).is_enabled = True
        communicators = filter(
            None, map(communicator_of, model_optimizers.stepped_by_fit(model).values())
        )
        if any(map(first_step.is_first_step, communicators)):
            # The step may have been traced before the optimizer was distributed.
            model.train_function = None

    def _process_set(self) -> hvd.ProcessSet:
        communicator = model_optimizers.communicator_in(self.model)
        if isinstance(communicator, HorovodCommunicator):
            return communicator.options.process_set
        return hvd.global_process_set


class BroadcastGlobalVariablesCallback(HorovodCallback):
    """Gives every rank the root's weights and optimizer state, before the first update of `fit`.

    That covers every optimizer that the model holds. It leaves each rank its own accumulators,
    error feedback and random seeds. If the optimizer has a `process_set`, only those ranks take
    part.

    Example:
        model.fit(x, y, callbacks=[hvd.callbacks.BroadcastGlobalVariablesCallback(0)])

    Args:
        root_rank: The rank whose state counts.
        device: The device of the broadcast.
        local_variables: A variable, or several, that each rank trains alone.
    """

    def __init__(self, root_rank: int, device: str = "", local_variables: Any = None) -> None:
        super().__init__()
        self.root_rank, self.device, self._local = root_rank, device, LocalVariables()
        is_single = isinstance(local_variables, keras.Variable | tf.Variable)
        for variable in [local_variables] if is_single else local_variables or ():
            self.register_local_var(variable)

    def register_local_var(self, var: Any) -> None:
        """Lets each rank train its own `var`: it is not broadcast, nor is its gradient reduced."""
        self._local.add_variable(var)

    def on_train_begin(self, logs: Any = None) -> None:
        model, process_set = self.model, self._process_set()
        if not process_set.included():
            return
        _warn_of_undistributed(model)
        for optimizer in filter(communicator_of, model_optimizers.stepped_by_fit(model).values()):
            for variable in self._local.variables:
                optimizer.register_local_var(variable)
        has_weights = all(
            _collectives.all_gather_json(model_optimizers.has_all_weights(model), process_set)
        )
        if not has_weights and not model_optimizers.communicator_in(model):
            raise ValueError(
                "The weights cannot be broadcast, as the model is not built on every rank. Build "
                "the model before `fit`, or use `hvd.DistributedOptimizer`."
            )
        if has_weights and model_optimizers.has_single_optimizer(model):
            model_optimizers.build(model.optimizer, model.trainable_weights)

        # What is built is broadcast now. The rest is broadcast just before the first step.
        ready = []
        for optimizer, by_rank in _common_optimizers(model, process_set):
            # If any rank has built the optimizer, the others build it for the same weights.
            positions = next((of_rank for of_rank in by_rank if of_rank is not None), None)
            if has_weights and positions is not None:
                model_optimizers.build_at(optimizer, positions, model)
            communicator = horovod_communicator_of(optimizer)
            built = _collectives.all_gather_json(optimizer.built, process_set)
            if communicator:
                communicator.before_first_step = None
            if has_weights and (all(built) or not any(built)):
                ready.append(optimizer)
            if communicator and not (has_weights and all(built)):
                communicator.before_first_step = functools.partial(
                    self._broadcast, [optimizer], weights=not has_weights
                )
        if has_weights:
            self._broadcast(ready, weights=True)
        initialize_new_variables_at_once(model)

    def _broadcast(self, optimizers: Sequence[keras.optimizers.Optimizer], weights: bool) -> None:
        variables = [backing(weight) for weight in self.model.weights] if weights else []
        process_set = self._process_set()
        with _collectives.on_device(self.device):
            broadcast_state(variables, optimizers, self.root_rank, process_set)


def _common_optimizers(
    model: keras.Model, ranks: hvd.ProcessSet
) -> list[tuple[keras.optimizers.Optimizer, list[Any]]]:
    """Returns the optimizers that all ranks hold, each with a list that has an item per rank.

    An item is the positions in `model.weights` that the optimizer trains, or None if it is unbuilt.
    """
    by_name = model_optimizers.optimizers_of(model)
    local = {
        name: model_optimizers.trained_positions(optimizer, model)
        for name, optimizer in by_name.items()
    }
    by_rank = _collectives.all_gather_json(local, ranks)
    # A pretrained layer that one rank has loaded brings an optimizer that the others lack.
    common = [name for name in by_rank[0] if all(name in of_rank for of_rank in by_rank)]
    return [(by_name[name], [of_rank[name] for of_rank in by_rank]) for name in common]


def _warn_of_undistributed(model: keras.Model) -> None:
    for name, optimizer in model_optimizers.stepped_by_fit(model).items():
        if communicator_of(optimizer) is None and hvd.size() > 1:
            warnings.warn(
                f"The model's `{name}` is not from `tf_fusedopt.horovod.DistributedOptimizer`. "
                "Unless its `train_step` reduces the gradients, the ranks will drift apart.",
                stacklevel=2,
            )


class MetricAverageCallback(HorovodCallback):
    """Replaces each metric by its mean over the ranks, at the end of an epoch.

    Put it before the callbacks that read metrics, such as `ReduceLROnPlateau`.

    Example:
        callbacks = [hvd.callbacks.MetricAverageCallback(), keras.callbacks.ReduceLROnPlateau()]
        model.fit(x, y, validation_split=0.1, callbacks=callbacks)

    Args:
        device: Has no effect: metrics are on the host.
    """

    def __init__(self, device: str = "") -> None:
        super().__init__()
        self.device = device

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        process_set = self._process_set()
        if logs is None or not process_set.included():
            return
        metrics = {
            name: np.asarray(value, np.float64).tolist()
            for name, value in logs.items()
            if isinstance(value, numbers.Number) or hasattr(value, "__array__")
        }
        by_rank = _collectives.all_gather_json(metrics, process_set)
        for name in metrics:
            # A metric may exist on some ranks only, as when rank 0 alone validates.
            mean = np.mean([of_rank[name] for of_rank in by_rank if name in of_rank], axis=0)
            logs[name] = mean if mean.ndim else float(mean)
