"""Turns the arguments of the optimizer's `apply` into checked `Gradient` records.

The term of a "fusable" regularizer (Keras's L1, L2 or L1L2) is split off a gradient where possible.
It becomes a `Penalty`: two scalars, from which the update computes the term itself.
"""

from __future__ import annotations

import warnings
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any

import tensorflow as tf

from tf_fusedopt._backends.interface import Gradient, Parameter, Penalty, Source
from tf_fusedopt._backends.widening import unwidened
from tf_fusedopt._graph import regularizers
from tf_fusedopt._state.variables import backing, is_overwritten, path_of
from tf_fusedopt._step.gradients import as_dense, checked_gradient


class Splittable(Gradient):
    """The gradient of a variable with a fusable regularizer, whether or not it could be split."""

    __slots__ = ()


def in_fixed_form(gradient: Gradient, parameter: Parameter) -> Gradient:
    """Gives a `Splittable` both values and a penalty, whether or not its split succeeded.

    All processes then send the same tensors, however each one traced its step.
    """
    if not isinstance(gradient, Splittable):
        return gradient
    values = as_dense(gradient, parameter) if gradient.values is None else gradient.values
    penalty = gradient.penalty or Penalty(None, None)
    return Gradient(gradient.index, Source.DENSE, values, penalty=penalty)


def take_gradients(
    indexed_gradients: Sequence[tuple[int, Any]],
    variables: Sequence[Any],
    parameters: Sequence[Parameter],
    checks: list[tf.Tensor],
    accumulates: bool,
) -> list[Gradient]:
    """Checks and converts `indexed_gradients`: pairs of variable index and gradient, or None."""
    missing = [
        path_of(variables[index]) for index, gradient in indexed_gradients if gradient is None
    ]
    # With accumulation a call may have no gradients, as the other micro-batches still count.
    if len(missing) == len(indexed_gradients) and not accumulates:
        raise ValueError("No gradients provided for any variable.")
    if missing:
        warnings.warn(
            f"Gradients do not exist for variables {missing} when minimizing the loss.",
            stacklevel=2,
        )
    checked = [
        _already_split(index, gradient)
        if isinstance(gradient, regularizers.Split)
        else checked_gradient(gradient, parameters[index], checks)
        for index, gradient in indexed_gradients
        if gradient is not None
    ]
    return _fuse_regularizers(checked, variables, parameters)


def for_another_graph(
    grads: Sequence[Any], variables: Sequence[Any], written: Collection[int]
) -> list[Any]:
    """Prepares gradients for an `apply` that will run in another graph.

    It splits off the regularizers and drops the casts to float32, which only this graph can see.

    `written` has the `id` of each weight that an update will change before `grads` are used.
    """
    splitter, weights = regularizers.Splitter(), list(map(backing, variables))
    times_listed = Counter(map(id, weights))

    def split(gradient: Any, variable: Any, weight: tf.Variable) -> Any:
        if isinstance(gradient, tf.IndexedSlices):
            return tf.IndexedSlices(unwidened(gradient.values), gradient.indices)
        is_plain = tf.is_symbolic_tensor(gradient) and gradient.shape == weight.shape
        is_updated_once = times_listed[id(weight)] == 1 and id(weight) not in written
        can_split = is_plain and is_updated_once and _has_fusable_regularizer(variable)
        return (splitter.split(gradient, weight) if can_split else None) or unwidened(gradient)

    return list(map(split, grads, variables, weights))


def _has_fusable_regularizer(variable: Any) -> bool:
    regularizer = getattr(variable, "regularizer", None)
    return not is_overwritten(variable) and regularizers.is_fusable(regularizer)


def _already_split(index: int, split: regularizers.Split) -> Gradient:
    source = Source.ZERO if split.rest is None else Source.DENSE
    return Splittable(index, source, split.rest, penalty=split.penalty)


def _fuse_regularizers(
    gradients: Sequence[Gradient], variables: Sequence[Any], parameters: Sequence[Parameter]
) -> list[Gradient]:
    splitter = None if tf.executing_eagerly() else regularizers.Splitter()
    # A variable that is listed twice is not split, as its second penalty would be computed from
    # the weight after the first update.
    times_listed = Counter(gradient.index for gradient in gradients)

    def fused(gradient: Gradient) -> Gradient:
        index, variable = gradient.index, variables[gradient.index]
        if (
            isinstance(gradient, Splittable)
            or gradient.source != Source.DENSE
            or times_listed[index] > 1
            or not _has_fusable_regularizer(variable)
        ):
            return gradient
        split = splitter.split(gradient.values, parameters[index].weight) if splitter else None
        if split is None:
            return Splittable(index, Source.DENSE, gradient.values)
        return _already_split(index, split)

    return [fused(gradient) for gradient in gradients]
