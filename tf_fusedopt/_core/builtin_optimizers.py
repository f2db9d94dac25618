"""Makes Keras's built-in optimizers data-parallel: reduces the gradients before `apply`.

The collectives go through a `Communicator`, which is like a process group. The update itself stays
Keras's.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt._backends.interface import Gradient, Parameter, Source
from tf_fusedopt._compat import keras_internals
from tf_fusedopt._core.any_optimizer import (
    communicator_of,
    is_multi,
    parts_of,
    set_communicator,
    trained_by_parts,
)
from tf_fusedopt._core.engine import unknown_variable
from tf_fusedopt._distributed import first_step
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.exchanges.reduction import Reduced, Sender, reduce_gradients
from tf_fusedopt._state.variables import backing, copies_of, is_overwritten, path_of
from tf_fusedopt._step import deferred_apply
from tf_fusedopt._step.gradients import as_dense, checked_gradient, densified


def connect(optimizer: keras.optimizers.Optimizer, communicator: Communicator, sums: bool) -> None:
    """Makes the optimizer's `apply` reduce its gradients across the replicas first.

    `sums` is whether accumulated gradients are summed, and not averaged.
    """
    set_communicator(optimizer, communicator)
    optimizer.apply = _ReducingApply(optimizer, communicator, sums)
    keras_internals.leave_gradients_unreduced(optimizer)


def begin_step(
    communicator: Communicator,
    optimizer: keras.optimizers.Optimizer,
    grads: Sequence[Any],
    variables: Sequence[Any],
) -> None:
    """Begins a step. At the first one, checks that all processes have the same setup.

    Unlike `first_step.begin_step`, it also takes a `MultiOptimizer`.
    """
    if not is_multi(optimizer):
        first_step.begin_step(communicator, optimizer, grads, variables)
        return
    if communicator in map(communicator_of, parts_of(optimizer)):
        return  # Only the inner optimizers were distributed, and each begins its own step.
    communicator.begin_step(grads, variables)
    if first_step.is_first_step(communicator):
        # Each inner optimizer goes on to compare its own arguments and weights.
        facts = {"the variables of each optimizer": trained_by_parts(optimizer)}
        first_step.agree(communicator, facts, [])


class _ReducingApply:
    """Replaces one optimizer's `apply`. The optimizer keeps its class, so it saves as before."""

    def __init__(
        self, optimizer: keras.optimizers.Optimizer, communicator: Communicator, sums: bool
    ) -> None:
        self._optimizer, self._communicator = optimizer, communicator
        self._accumulation_steps = optimizer.gradient_accumulation_steps or 1
        # Keras divides the accumulated sum by the number of steps.
        self._factor = self._accumulation_steps if sums else 1

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None
    ) -> None:
        optimizer = self._optimizer
        self._communicator.require_context()
        if self._accumulation_steps > 1 and self._communicator.splits_global_batch:
            raise ValueError(
                f"Keras's {type(optimizer).__name__} cannot take `gradient_accumulation_steps` "
                "under a strategy with several replicas. Use its fused replacement."
            )
        variables = keras_internals.trained_variables(optimizer)
        if trainable_variables is not None:
            variables = list(trainable_variables)
        if len(grads) == len(variables) > 0:
            if not optimizer.built:
                optimizer.build(variables)
            if deferred := deferred_apply.current(self._communicator.size):
                # XLA cannot run collectives, so the call is made after the compiled part.
                deferred.add(lambda gradients: self(gradients, variables), grads, variables)
                return
            first_step.begin_step(self._communicator, optimizer, grads, variables)
            grads = self._reduced(grads, variables)
        elif optimizer.built and len(grads) > 0:
            raise ValueError(f"Got {len(grads)} gradients for {len(variables)} variables.")
        type(optimizer).apply(optimizer, grads, variables or None)

    def _reduced(self, grads: Sequence[Any], variables: Sequence[Any]) -> list[Any]:
        checks: list[tf.Tensor] = []
        parameters = self._parameters_of(variables)
        # Variables with `overwrite_with_gradient`, whose gradients combine by their maximum.
        overwritten = {i for i, variable in enumerate(variables) if is_overwritten(variable)}
        gradients = [
            checked_gradient(gradient, parameters[i], checks)
            for i, gradient in enumerate(grads)
            if gradient is not None
        ]
        if not gradients:
            return list(grads)
        if self._communicator.sparse_as_dense or self._accumulation_steps > 1:
            gradients = [densified(grad, parameters[grad.index], checks) for grad in gradients]

        def local_gradients() -> list[tf.Tensor]:
            return [
                _in_weight_dtype(as_dense(grad, parameters[grad.index]), parameters[grad.index])
                for grad in gradients
            ]

        def reduced_totals() -> list[tf.Tensor]:
            totals = []
            for gradient, values in zip(gradients, local_gradients(), strict=True):
                parameter = parameters[gradient.index]
                combine = tf.maximum if gradient.index in overwritten else tf.add
                totals.append(
                    Gradient(gradient.index, Source.DENSE, combine(parameter.accumulator, values))
                )
                parameter.clear_accumulator()
            return self._sum(totals, parameters, overwritten)

        with tf.control_dependencies(checks):
            if self._accumulation_steps == 1:
                results = self._sum(gradients, parameters, overwritten)
            else:
                # Keras accumulates locally. Only the call that updates reduces across replicas.
                is_update = (
                    keras_internals.micro_step_of(self._optimizer) + 1
                ) % self._accumulation_steps == 0
                results = tf.nest.flatten(tf.cond(is_update, reduced_totals, local_gradients))
        by_position = dict(zip((grad.index for grad in gradients), results, strict=True))
        return [by_position.get(position) for position in range(len(grads))]

    def _parameters_of(self, variables: Sequence[Any]) -> list[Parameter]:
        """A `Parameter` for each variable, whose index is its position in `variables`."""
        optimizer, replica = self._optimizer, self._communicator.position()
        accumulators = keras_internals.accumulators_of(optimizer)
        indices, parameters = keras_internals.indices_in(optimizer, variables), []
        for position, (variable, index) in enumerate(zip(variables, indices, strict=True)):
            if index is None:
                raise unknown_variable(variable, optimizer)
            weight = copies_of(variable)[replica]
            parameter = Parameter(path_of(variable), weight, position, weight.device)
            if accumulators:
                parameter.accumulator = backing(accumulators[index])
            parameters.append(parameter)
        return parameters

    def _sum(
        self, gradients: Sequence[Gradient], parameters: Sequence[Parameter], overwritten: set[int]
    ) -> list[Any]:
        optimizer, communicator = self._optimizer, self._communicator
        # The reduction checks that these values are the same on all replicas.
        facts = {
            "number of steps": tf.convert_to_tensor(keras_internals.micro_step_of(optimizer)),
            "learning rate": tf.convert_to_tensor(getattr(optimizer, "learning_rate", 0.0)),
        }
        device, compares_first_step = parameters[0].device, self._accumulation_steps == 1
        sender = Sender(
            device, parameters, gradients, {}, facts, compares_first_step=compares_first_step
        )
        return reduced_tensors(communicator, sender, overwritten, self._factor)


class _Call:
    """One replica's input and result. A strategy would unpack a tuple, but not this."""

    result: Reduced

    def __init__(self, sender: Sender) -> None:
        self.sender = sender


def reduced_tensors(
    communicator: Communicator, sender: Sender, overwritten: set[int], factor: float = 1
) -> list[Any]:
    """Reduces the gradients across replicas. Returns sums or means, in the variables' order."""
    call = _Call(sender)

    def reduce(calls: Sequence[_Call]) -> None:
        results = reduce_gradients(communicator, [other.sender for other in calls], overwritten)
        for replica_call, result in zip(calls, results, strict=True):
            replica_call.result = result

    communicator.merge_call(reduce, call)
    reduced = call.result
    factor /= communicator.size if communicator.averages else 1
    results = []
    with tf.control_dependencies(reduced.checks):
        for gradient in sorted(reduced.gradients, key=lambda grad: grad.index):
            parameter = sender.parameters[gradient.index]
            scale = 1 if gradient.index in overwritten else factor
            if gradient.source == Source.SPARSE:
                rows, values = gradient.rows, tf.convert_to_tensor(gradient.values)
                shape = tf.constant(parameter.weight.shape.as_list(), tf.int64)
                results.append(
                    tf.IndexedSlices(_in_weight_dtype(values * scale, parameter), rows, shape)
                )
            else:
                results.append(_in_weight_dtype(as_dense(gradient, parameter) * scale, parameter))
    return results


def _in_weight_dtype(values: tf.Tensor, parameter: Parameter) -> tf.Tensor:
    return tf.cast(values, parameter.weight.dtype)
