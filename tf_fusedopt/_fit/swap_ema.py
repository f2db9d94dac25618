from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat, _interrupts, _keras_2
from tf_fusedopt._distribution.optimizers import fused_in
from tf_fusedopt._fit.adapter import Fit
from tf_fusedopt._ops.interface import Buffers
from tf_fusedopt._ops.views import View
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._state.variables import copies_of
from tf_fusedopt._step.constraints import Constraint, constrain


class SwapEMAWeights(_compat.KerasSwapEMAWeights):
    """Evaluates and predicts with the moving averages, like `keras.callbacks.SwapEMAWeights`.

    Keras's swaps by adding and subtracting, which rounds, and knows nothing of the master copies of
    16-bit weights. This one leaves training exactly as it was. Before the first update there are no
    averages, and it swaps nothing.

    Example:
        model.compile(optimizer=FusedAdam(use_ema=True), loss="mse")
        model.fit(x, y, validation_split=0.1, callbacks=[SwapEMAWeights()])

    Args:
        swap_on_epoch: Whether to swap at the end of each epoch too, for a `ModelCheckpoint` that
            comes later in the list of callbacks.
    """

    def __init__(self, swap_on_epoch: bool = False) -> None:
        super().__init__(swap_on_epoch)
        # The averages that the weights cannot give back: they are constrained, or have 16 bits
        # and no whole master.
        self._averages: dict[int, tf.Tensor] = {}

    def set_model(self, model: keras.Model) -> None:
        _keras_2.refuse(model)
        super().set_model(model)

    def _swap(self) -> None:
        with _interrupts.deferred(), self._own_change():
            for view, constraint in self._views():
                with tf.device(view.buffers.device):
                    self._swap_one(view, None if self._is_swapped else constraint)
            self._is_swapped = not self._is_swapped  # An interrupt may come before Keras does so.

    def _swap_one(self, view: View, constraint: Constraint | None) -> None:
        own = view.buffers
        weight, average = view.read_weight(), view.read(own.average)
        is_rounded = own.master is None and own.average.dtype != own.weight.dtype
        if id(own.average) in self._averages:
            weight = self._averages.pop(id(own.average))
        elif not self._is_swapped and (is_rounded or constraint is not None):
            self._averages[id(own.average)] = average
        view.write_weight(average)
        view.write(own.average, tf.cast(weight, own.average.dtype))
        constrain(view, constraint)

    def _keep_swapped(self) -> None:
        # `fit` ends by copying the averages over the weights, which hold them already.
        for view, _ in self._views():
            with tf.device(view.buffers.device):
                average = view.buffers.average
                view.write(average, tf.cast(view.read_weight(), average.dtype))
        self._averages.clear()

    def _averaging(self) -> list[keras.optimizers.Optimizer]:
        held = _compat.optimizers_in(self.model.optimizer)
        averaging = [each for each in held if not _compat.wrapped_by(each) and each.use_ema]
        if not averaging:
            raise ValueError("SwapEMAWeights needs an optimizer with `use_ema=True`.")
        return [e for e in averaging if e.built and int(tf.convert_to_tensor(e.iterations)) > 0]

    def _own_change(self) -> contextlib.ExitStack:
        stack = contextlib.ExitStack()
        for optimizer in fused_in(self.model.optimizer):
            stack.enter_context(optimizer._follower.own_change())
        return stack

    def _views(self) -> Iterator[tuple[View, Constraint | None]]:
        for optimizer in self._averaging():
            for variable, buffers in _buffers_of(optimizer):
                if buffers.average is not None:
                    yield View(buffers), variable.constraint


def begin(fit: Fit) -> None:
    """For either class. `fit` must neither stop early nor be left with the two still swapped."""
    swaps = [e for e in fit.callbacks.callbacks if isinstance(e, keras.callbacks.SwapEMAWeights)]
    for swap in swaps:
        fit.on_exit.callback(swap.on_test_end)
        fit.add_last(_SwapBack(swap))


class _SwapBack(keras.callbacks.Callback):
    """Once the other callbacks have seen the averages."""

    def __init__(self, swap: keras.callbacks.SwapEMAWeights) -> None:
        super().__init__()
        self._swap = swap

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._swap.on_test_end()


def _buffers_of(optimizer: keras.optimizers.Optimizer) -> list[tuple[Any, Buffers]]:
    if isinstance(optimizer, FusedOptimizer):
        variables = _compat.trained_variables(optimizer)
        replicas = optimizer._state.replicas
        return [pair for each in replicas for pair in zip(variables, each.buffers, strict=True)]
    return [
        (variable, Buffers(weight.name, weight.device, weight, average=own_average))
        for variable, average in _compat.averaged_variables(optimizer)
        for weight, own_average in zip(copies_of(variable), copies_of(average), strict=True)
    ]
