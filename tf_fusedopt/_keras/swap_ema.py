"""The callback that evaluates with the moving averages of the weights.

A `Parameter` is one replica's copy of a variable, with its optimizer state. A `View` reads and
writes those tensors, whatever their storage format.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _contexts
from tf_fusedopt._backends.interface import Parameter
from tf_fusedopt._backends.views import View
from tf_fusedopt._compat import (
    keras_2,
    keras_internals,
)
from tf_fusedopt._core.any_optimizer import engines_in, is_fused, parts_of
from tf_fusedopt._core.optimizer import engine_of
from tf_fusedopt._keras.adapter import Plugin
from tf_fusedopt._keras.fit import Fit
from tf_fusedopt._state.variables import copies_of
from tf_fusedopt._step.constraints import Constraint, constrain


class SwapEMAWeights(keras_internals.KerasSwapEMAWeights):
    """Evaluates and predicts with the moving averages, like `keras.callbacks.SwapEMAWeights`.

    Keras's callback swaps by adding and subtracting, which rounds, and ignores the master copies of
    16-bit weights. This one leaves training exactly as it was. Before the first update there are no
    averages, and it swaps nothing.

    Example:
        model.compile(optimizer=fo.FusedAdam(use_ema=True), loss="mse")
        model.fit(x, y, validation_split=0.1, callbacks=[fo.SwapEMAWeights()])

    Args:
        swap_on_epoch: Whether to swap at the end of each epoch too, for a `ModelCheckpoint` that
            comes later in the list of callbacks.
    """

    def __init__(self, swap_on_epoch: bool = False) -> None:
        super().__init__(swap_on_epoch)
        # Exact copies of the averages that a swap would alter: those whose weight has a constraint,
        # or has 16 bits and no float32 master copy.
        self._averages: dict[int, tf.Tensor] = {}

    def set_model(self, model: keras.Model) -> None:
        keras_2.refuse(model)
        super().set_model(model)

    def _swap(self) -> None:
        with _contexts.uninterrupted(), self._own_change():
            for view, constraint in self._views():
                with tf.device(view.parameter.device):
                    self._swap_one(view, None if self._is_swapped else constraint)
            # Keras sets this flag too, but an interrupt may come before it does.
            self._is_swapped = not self._is_swapped

    def _swap_one(self, view: View, constraint: Constraint | None) -> None:
        parameter = view.parameter
        weight, average = view.read_weight(), view.read(parameter.average)
        is_rounded = parameter.master is None and parameter.average.dtype != parameter.weight.dtype
        if id(parameter.average) in self._averages:
            weight = self._averages.pop(id(parameter.average))
        elif not self._is_swapped and (is_rounded or constraint is not None):
            self._averages[id(parameter.average)] = average
        view.write_weight(average)
        view.write(parameter.average, tf.cast(weight, parameter.average.dtype))
        constrain(view, constraint)

    def _keep_swapped(self) -> None:
        # The weights hold the averages now. `fit` ends by copying the optimizer's averages over the
        # weights, so both must hold the same values.
        for view, _ in self._views():
            with tf.device(view.parameter.device):
                average = view.parameter.average
                view.write(average, tf.cast(view.read_weight(), average.dtype))
        self._averages.clear()

    def _averaging(self) -> list[keras.optimizers.Optimizer]:
        """The optimizers, also inside wrappers, that have `use_ema` and have made an update."""
        averaging = [part for part in parts_of(self.model.optimizer) if part.use_ema]
        if not averaging:
            raise ValueError("SwapEMAWeights needs an optimizer with `use_ema=True`.")
        return [
            part
            for part in averaging
            if part.built and int(tf.convert_to_tensor(part.iterations)) > 0
        ]

    def _own_change(self) -> contextlib.ExitStack:
        """Keeps fused optimizers from taking a swap for new weights, and resetting their state."""
        stack = contextlib.ExitStack()
        for engine in engines_in(self.model.optimizer):
            stack.enter_context(engine.weight_tracker.own_change())
        return stack

    def _views(self) -> Iterator[tuple[View, Constraint | None]]:
        for optimizer in self._averaging():
            for variable, parameter in _parameters_of(optimizer):
                if parameter.average is not None:
                    yield View(parameter), variable.constraint


class SwapBack(Plugin):
    """Keeps `fit` from ending with the averages swapped in, by our callback or by Keras's."""

    def on_fit_begin(self, fit: Fit) -> None:
        for callback in list(fit.callbacks.callbacks):
            if isinstance(callback, keras.callbacks.SwapEMAWeights):
                fit.on_exit.callback(callback.on_test_end)
                fit.add_last(_SwapBack(callback))


class _SwapBack(keras.callbacks.Callback):
    """Swaps the training weights back in, once the other callbacks have seen the averages."""

    def __init__(self, swap: keras.callbacks.SwapEMAWeights) -> None:
        super().__init__()
        self._swap = swap

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self._swap.on_test_end()


def _parameters_of(optimizer: keras.optimizers.Optimizer) -> Iterator[tuple[Any, Parameter]]:
    """Each variable with each replica's copy of it."""
    if is_fused(optimizer):
        variables = keras_internals.trained_variables(optimizer)
        for replica in engine_of(optimizer).state.replicas:
            yield from zip(variables, replica.parameters, strict=True)
        return
    for index, (variable, averages) in enumerate(keras_internals.averaged_variables(optimizer)):
        for weight, average in zip(copies_of(variable), copies_of(averages), strict=True):
            yield variable, Parameter(weight.name, weight, index, weight.device, average=average)
