"""Reduces the gradients of a stock Keras optimizer, which then updates as it always does."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._distribution import agreement, loss_scaling, world
from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.exchange.reduction import Reduced, Sender, reduce_gradients
from tf_fusedopt._distribution.optimizers import communicator_of, is_fused, parts_of
from tf_fusedopt._ops.interface import Buffers, Gradient, Source
from tf_fusedopt._state.variables import backing, copies_of, is_overwritten, path_of
from tf_fusedopt._step import deferral
from tf_fusedopt._step.gradients import as_dense, checked_gradient, densified


def connect(optimizer: keras.optimizers.Optimizer, communicator: Communicator, sums: bool) -> None:
    """`sums` is whether a window's gradients are summed, and not averaged."""
    optimizer._communicator = communicator
    optimizer.apply = _ReducingApply(optimizer, communicator, sums)
    _compat.leave_gradients_unreduced(optimizer)


def connect_under(strategy: tf.distribute.Strategy, optimizer: keras.optimizers.Optimizer) -> None:
    """All stock optimizers inside `optimizer`. A fused one has found the strategy by itself."""
    loss_scaling.refuse_keras_scale(world.communicator_under(strategy), optimizer)
    for each in parts_of(optimizer):
        if not (communicator_of(each) or is_fused(each)):
            connect(each, world.communicator_under(strategy), sums=False)


class _ReducingApply:
    """Takes the place of one optimizer's `apply`. Its class stays, so it is saved as before."""

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, communicator: Communicator, sums: bool
    ) -> None:
        self._optimizer, self._communicator = optimizer, communicator
        self._window = optimizer.gradient_accumulation_steps or 1
        # Keras divides a window's sum by its length.
        self._factor = self._window if sums else 1

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None
    ) -> None:
        optimizer = self._optimizer
        self._communicator.require_context()
        if self._window > 1 and self._communicator.shares_batches:
            raise ValueError(
                f"Keras's {type(optimizer).__name__} cannot take `gradient_accumulation_steps` "
                "under a strategy with several replicas. Use its fused twin."
            )
        variables = _compat.trained_variables(optimizer)
        if trainable_variables is not None:
            variables = list(trainable_variables)
        if len(grads) == len(variables) > 0:
            if not optimizer.built:
                optimizer.build(variables)
            if later := deferral.current(self._communicator):
                later.add(lambda given: self(given, variables), grads, variables)
                return
            agreement.begin_step(self._communicator, optimizer, grads, variables)
            grads = self._reduced(grads, variables)
        elif optimizer.built and len(grads) > 0:
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        type(optimizer).apply(optimizer, grads, variables or None)

    def _reduced(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        checks: list[tf.Tensor] = []
        buffers = [self._buffers_of(variable) for variable in variables]
        overwritten = {i for i, variable in enumerate(variables) if is_overwritten(variable)}
        given = [
            checked_gradient(i, gradient, buffers[i], checks)
            for i, gradient in enumerate(grads)
            if gradient is not None
        ]
        if not given:
            return list(grads)
        if self._communicator.sparse_as_dense or self._window > 1:
            given = [densified(each, buffers[each.index], checks) for each in given]

        def local() -> list[tf.Tensor]:
            return [
                _like(as_dense(each, buffers[each.index]), buffers[each.index]) for each in given
            ]

        def whole_window() -> list[tf.Tensor]:
            totals = []
            for gradient, values in zip(given, local(), strict=True):
                own = buffers[gradient.index]
                combine = tf.maximum if gradient.index in overwritten else tf.add
                totals.append(
                    Gradient(gradient.index, Source.DENSE, combine(own.accumulator, values))
                )
                own.clear_window()
            return self._sum(totals, buffers, overwritten)

        with tf.control_dependencies(checks):
            if self._window == 1:
                results = self._sum(given, buffers, overwritten)
            else:
                closes = (_compat.micro_step_of(self._optimizer) + 1) % self._window == 0
                results = tf.nest.flatten(tf.cond(closes, whole_window, local))
        by_position = dict(zip((each.index for each in given), results, strict=True))
        return [by_position.get(position) for position in range(len(grads))]

    def _buffers_of(self, variable: Any) -> Buffers:
        index, weight = (
            _compat.stock_index_of(self._optimizer, variable),
            copies_of(variable)[self._communicator.position()],
        )
        accumulators = _compat.stock_accumulators(self._optimizer)
        accumulator = backing(accumulators[index]) if accumulators else None
        return Buffers(path_of(variable), weight.device, weight, accumulator=accumulator)

    def _sum(
        self, gradients: Sequence[Gradient], buffers: Sequence[Buffers], overwritten: set[int]
    ) -> list[Any]:
        optimizer, communicator = self._optimizer, self._communicator
        facts = {
            "number of steps": tf.convert_to_tensor(_compat.micro_step_of(optimizer)),
            "learning rate": tf.convert_to_tensor(getattr(optimizer, "learning_rate", 0.0)),
        }
        device, is_compared = buffers[0].device, self._window == 1
        sender = Sender(device, buffers, gradients, {}, facts, is_compared=is_compared)
        return reduced_tensors(communicator, sender, overwritten, self._factor)


class _Call:
    """A plain object, which a strategy passes on whole."""

    result: Reduced

    def __init__(self, sender: Sender) -> None:
        self.sender = sender


def reduced_tensors(
    communicator: Communicator, sender: Sender, overwritten: set[int], factor: float = 1
) -> list[Any]:
    """The sums or means, as tensors and `IndexedSlices`, in the order of their variables."""
    call = _Call(sender)

    def reduce(calls: Sequence[_Call]) -> None:
        results = reduce_gradients(communicator, [each.sender for each in calls], overwritten)
        for each, result in zip(calls, results, strict=True):
            each.result = result

    communicator.merge_call(reduce, call)
    reduced = call.result
    factor /= communicator.size if communicator.averages else 1
    results = []
    with tf.control_dependencies(reduced.checks):
        for gradient in sorted(reduced.gradients, key=lambda each: each.index):
            own = sender.buffers[gradient.index]
            scale = 1 if gradient.index in overwritten else factor
            if gradient.source == Source.SPARSE:
                rows, values = gradient.rows, tf.convert_to_tensor(gradient.values)
                shape = tf.constant(own.weight.shape.as_list(), tf.int64)
                results.append(tf.IndexedSlices(_like(values * scale, own), rows, shape))
            else:
                results.append(_like(as_dense(gradient, own) * scale, own))
    return results


def _like(values: tf.Tensor, buffers: Buffers) -> tf.Tensor:
    return tf.cast(values, buffers.weight.dtype)
