"""Runs the formula of a rule on matrices, in plain TensorFlow ops.

`MatrixUpdater` in interface.py describes the two stages. The formula is written for one matrix, and
`tf.vectorized_map` turns its products into batched ones over a stack of equal shapes.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._backends import interface, portable
from tf_fusedopt._backends.interface import Parameter, Step
from tf_fusedopt._backends.rule import Update
from tf_fusedopt._backends.views import View, compute_dtype


def proposal_dtype(step: Step, parameter: Parameter) -> tf.DType:
    return compute_dtype(parameter.weight)


def propose(
    step: Step, by_owner: Sequence[Sequence[Parameter]], square_sum: tf.Tensor, owner: int
) -> dict[int, tf.Tensor]:
    """Proposes the new weights. In a graph, what only another owner's weight needs is pruned."""
    weights: dict[int, tf.Tensor] = {}
    with tf.control_dependencies(step.waits):
        # Every replica forms the same stacks, as a batched product may round otherwise.
        for owned in by_owner:
            for stack in interface.stacks_of(owned):
                weights |= _advance(step, stack, square_sum)
            portable.clear_accumulated(step, owned)
    return {parameter.index: weights[parameter.index] for parameter in by_owner[owner]}


def commit(
    step: Step,
    parameters: Sequence[Parameter],
    square_sum: tf.Tensor,
    proposals: dict[int, tf.Tensor],
) -> tf.Tensor:
    for parameter in parameters:
        view = View(parameter, step.takes_part(parameter, square_sum))
        portable.write_weight(step, view, proposals[parameter.index])
        if parameter.averaged:
            portable.update_moving_average(
                step, parameter, View(parameter, step.applies(square_sum))
            )
    with tf.control_dependencies(list(proposals.values())):
        return tf.identity(square_sum)


def _advance(step: Step, stack: Sequence[Parameter], square_sum: tf.Tensor) -> dict[int, tf.Tensor]:
    """Writes the slots of matrices of one shape, and returns their new weights."""
    views = [View(parameter, step.takes_part(parameter, square_sum)) for parameter in stack]
    updates = [_as_matrices(step, view, square_sum) for view in views]
    slots, weights = step.settings.rule.slots, {}
    for view, (weight, *new_slots) in zip(views, _run(step, updates), strict=True):
        matrix = view.parameter.require_matrix()
        by_name = {
            name: value if slot.shape else matrix.to_variable(value)
            for (name, slot), value in zip(slots.items(), new_slots, strict=True)
        }
        view.write_slots(by_name, step.seed_of(view.parameter))
        weights[view.parameter.index] = matrix.to_variable(weight)
    return weights


def _as_matrices(step: Step, view: View, square_sum: tf.Tensor) -> Update:
    update = portable.read_update(step, view.parameter, view, square_sum)
    matrix, slots = view.parameter.require_matrix(), step.settings.rule.slots
    return dataclasses.replace(
        update,
        undecayed=matrix.of(update.undecayed),
        gradient=matrix.of(update.gradient),
        slots={
            name: value if slots[name].shape else matrix.of(value)
            for name, value in update.slots.items()
        },
        decay=tf.zeros_like(update.rate) if update.decay is None else update.decay,
    )


def _run(step: Step, updates: Sequence[Update]) -> list[Sequence[tf.Tensor]]:
    """Returns each matrix's new weight, followed by its slots."""
    rule = step.settings.rule

    def formula(inputs: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        weight, gradient, rate, decay, *slots = inputs
        update = dataclasses.replace(
            updates[0],
            undecayed=weight,
            gradient=gradient,
            slots=dict(zip(rule.slots, slots, strict=True)),
            rate=rate,
            decay=decay,
        )
        return [rule.run(update, step.hyperparameters), *map(update.slots.get, rule.slots)]

    inputs = [(u.undecayed, u.gradient, u.rate, u.decay, *u.slots.values()) for u in updates]
    # An eager `vectorized_map` would trace the formula in every step.
    if len(updates) == 1 or tf.executing_eagerly():
        return list(map(formula, inputs))
    stacked = [tf.stack(tensors) for tensors in zip(*inputs, strict=True)]
    results = tf.vectorized_map(formula, stacked, warn=False)
    return list(zip(*(tf.unstack(result, len(updates)) for result in results), strict=True))
