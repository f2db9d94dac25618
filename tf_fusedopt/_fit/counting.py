"""Finds what a training step's loss was averaged over, for the optimizer's window."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._fit import hooks
from tf_fusedopt._optimizers.wrappers import fused_in
from tf_fusedopt._step import counts

_SUMS = ("sum", "none", None)


class _Term(NamedTuple):
    """One of the losses that `compile` was given, on one batch."""

    elements: tf.Tensor | None = None  # What it was averaged over, unless that is the samples.
    # The tensors that it was counted from. Terms with the same ones agree in every batch.
    sources: tuple[Any, ...] = ()


# By their position among the model's losses.
_terms: ContextVar[dict[int, _Term] | None] = ContextVar("terms", default=None)


def attach(model: keras.Model) -> None:
    """After each `compile`."""
    hooks.around(model, "make_train_function", _make_train_function)
    _compat.hook_losses(model, _call_loss)


def _make_train_function(model: keras.Model, make: Any, *arguments: Any, **options: Any) -> Any:
    with _compat.overridden(model, train_step=_counting(model, model.train_step)):
        return make(*arguments, **options)


def _counting(model: keras.Model, train_step: _compat.Step) -> _compat.Step:
    is_keras_step = getattr(train_step, "__func__", None) is keras.Model.train_step

    @functools.wraps(train_step)
    def step(data: Any) -> Any:
        takers = [each for each in fused_in(model.optimizer) if each._takes_count]
        if not takers or set(which_are_summed(model)) == {True}:
            return train_step(data)
        terms: dict[int, _Term] = {}

        def count() -> tf.Tensor | None:
            # Of a custom step that computes its own loss nothing is known.
            return _count_of(model, list(terms.values()), data) if terms or is_keras_step else None

        with hooks.setting(_terms, terms), counts.offered(takers, count):
            return train_step(data)

    return step


def _count_of(model: keras.Model, terms: list[_Term], data: Any) -> tf.Tensor:
    is_one_count = len({tuple(map(id, each.sources)) for each in terms}) == 1
    if is_one_count and _is_in_reach(terms[0].elements) and not _compat.has_added_losses(model):
        return terms[0].elements
    return samples_in(data)


def _is_in_reach(tensor: tf.Tensor | None) -> bool:
    """Not one of an inner function, a branch or a loop."""
    if tensor is None or not tf.is_symbolic_tensor(tensor):
        return tensor is not None
    return tensor.graph in _compat.enclosing_graphs(tf.compat.v1.get_default_graph())


def which_are_summed(model: keras.Model) -> list[bool]:
    """For each loss that `compile` was given."""
    losses = (each for each in tf.nest.flatten(model.loss) if each is not None)
    return [getattr(each, "reduction", "mean") in _SUMS for each in losses]


def samples_in(data: Any) -> tf.Tensor:
    batched = (each for each in tf.nest.flatten(data) if each is not None and _rank_of(each) != 0)
    return tf.shape(next(batched))[0]


def _rank_of(value: Any) -> int | None:
    """An eager `train_on_batch` hands its step the user's arrays."""
    return tf.TensorShape(getattr(value, "shape", None)).rank


def _call_loss(
    position: int, loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tf.Tensor:
    if (terms := _terms.get()) is None:
        return loss(y_true, y_pred, sample_weight)
    terms[position] = _Term()
    if loss.reduction in _SUMS or type(loss).__call__ is not keras.Loss.__call__:
        return loss(y_true, y_pred, sample_weight)

    def call(*arguments: Any) -> tf.Tensor:
        values = loss.call(*arguments)
        terms[position] = _term_of(loss.reduction, values, y_pred, sample_weight)
        return values

    return _with_call(loss, call)(y_true, y_pred, sample_weight)


def _with_call(loss: keras.Loss, call: Callable[..., tf.Tensor]) -> keras.Loss:
    """A copy, as the user's own is shared with other replicas, and perhaps with other models."""
    copy = object.__new__(type(loss))
    vars(copy).update(vars(loss), call=call)
    return copy


def _term_of(reduction: str, given: Any, y_pred: Any, sample_weight: Any) -> _Term:
    """Keras divides by the weights' sum, the unmasked elements or all elements."""
    values = tf.convert_to_tensor(given) if not isinstance(given, tf.RaggedTensor) else given
    if values.shape.rank == 0:
        return _Term()
    masks = [each for each in map(_compat.mask_of, (y_pred, given)) if each is not None]
    weights = sample_weight if reduction == "mean_with_sample_weight" else None
    if not masks and weights is None:
        return _Term(tf.size(values), (values,))
    mask = functools.reduce(tf.logical_and, (tf.cast(m, tf.bool) for m in masks)) if masks else None
    return _Term(tf.reduce_sum(_compat.masked_weights(weights, mask)), (*masks, weights))
