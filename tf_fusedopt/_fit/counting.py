"""Finds what each loss of a step was averaged over, for a window and replicas to weigh it by."""

from __future__ import annotations

import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_fusedopt import _compat, _context
from tf_fusedopt._distribution import weighting, world
from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.optimizers import fused_in
from tf_fusedopt._distribution.weighting import Weighting
from tf_fusedopt._fit import hooks
from tf_fusedopt._graph import reductions
from tf_fusedopt._step import counts

_UNREDUCED = ("none", None)
_SUMS = ("sum", *_UNREDUCED)


class _Term(NamedTuple):
    """One of the losses that `compile` was given, on one batch."""

    elements: tf.Tensor | None = None  # What Keras averaged it over, unless that is the samples.
    is_masked: bool = False  # Or divided by the samples' weights.
    is_scalar: bool = False  # Whether its function did the reducing.


@dataclass
class _Batch:
    """What one replica's step has seen so far."""

    model: keras.Model
    data: Any
    communicator: Communicator
    kinds: dict[
        keras.Loss, reductions.Kind
    ]  # Of the functions that give a scalar. It outlasts the step.
    terms: dict[int, _Term] = field(default_factory=dict)  # By their position among the losses.
    graph: tf.Graph = field(default_factory=tf.compat.v1.get_default_graph)
    weighting: Weighting | None = None  # Once `compute_loss` has weighed the replicas.
    in_use: Weighting | None = None  # While it runs.

    def count(self, given: tf.Tensor | None) -> counts.Given:
        own = self._own_count() if given is None else given
        return None if own is None else counts.Counted(own, is_weighed=self.weighting is not None)

    def _own_count(self) -> tf.Tensor | None:
        """The mean of the losses' counts. It is exact for all whose counts keep their ratio."""
        model, terms = self.model, list(self.terms.values())
        # Of a custom step that computes its own loss nothing is known.
        is_known = terms or type(model).train_step is keras.Model.train_step
        if not is_known or (_reductions_of(model) and _reductions_of(model) <= {*_SUMS}):
            return None
        samples = weighting.samples_in(self.data)
        own = [
            each.elements if _is_in_reach(each.elements) and not each.is_scalar else samples
            for each in terms
        ]
        return tf.reduce_mean([tf.cast(each, tf.float64) for each in own or [samples]])


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


def attach(model: keras.Model) -> None:
    """After each `compile`."""
    hooks.around(model, "make_train_function", _make_train_function)
    _compat.hook_losses(model, _call_loss)
    if model.distribute_strategy.num_replicas_in_sync > 1:
        hooks.around(model, "make_test_function", _make_test_function)
        hooks.around(model, "compute_loss", _compute_loss)


def _make_train_function(model: keras.Model, make: Any, *arguments: Any, **options: Any) -> Any:
    with _compat.overridden(model, train_step=_counting(model, model.train_step)):
        return make(*arguments, **options)


def _make_test_function(model: keras.Model, make: Any, *arguments: Any, **options: Any) -> Any:
    with _compat.overridden(model, test_step=_counting(model, model.test_step)):
        return make(*arguments, **options)


def _counting(model: keras.Model, plain_step: _compat.Step) -> _compat.Step:
    kinds: dict[keras.Loss, reductions.Kind] = {}

    @functools.wraps(plain_step)
    def step(data: Any) -> Any:
        takers = [each for each in fused_in(model.optimizer) if each._takes_count]
        communicator = world.communicator_under(model.distribute_strategy)
        if communicator.shares_batches:
            data = weighting.without_a_static_zero(data)
        elif not takers:
            return plain_step(data)
        batch = _Batch(model, data, communicator, kinds)
        with _context.setting(_batch, batch), counts.offered(takers, batch.count):
            return plain_step(data)

    return step


def _compute_loss(model: keras.Model, compute: Any, *arguments: Any, **options: Any) -> Any:
    batch = _batch.get()
    # Whoever reduces such a loss has the weighing to do.
    if batch is None or batch.model is not model or _reductions_of(model) & {*_UNREDUCED}:
        return compute(*arguments, **options)
    if tf.compat.v1.get_default_graph() is not batch.graph:
        own = Weighting(batch.communicator, None)
    else:
        samples = weighting.samples_in(batch.data)
        own = batch.weighting = batch.weighting or Weighting(batch.communicator, samples)
    with _compat.overridden(batch, in_use=own):
        loss = compute(*arguments, **options)
    return None if loss is None else own.whole(loss)


def _is_in_reach(tensor: tf.Tensor | None) -> bool:
    """Not one of an inner function, a branch or a loop."""
    if tensor is None or not tf.is_symbolic_tensor(tensor):
        return tensor is not None
    return tensor.graph in _compat.enclosing_graphs(tf.compat.v1.get_default_graph())


def _reductions_of(model: keras.Model) -> set[str | None]:
    losses = (each for each in tf.nest.flatten(model.loss) if each is not None)
    return {getattr(each, "reduction", "mean") for each in losses}


def _call_loss(
    position: int, loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tf.Tensor:
    if (batch := _batch.get()) is None:
        return loss(y_true, y_pred, sample_weight)
    batch.terms[position] = _Term()

    def call(*arguments: Any) -> tf.Tensor:
        values = loss.call(*arguments)
        batch.terms[position] = term = _term_of(loss.reduction, values, y_pred, sample_weight)
        if not (term.is_scalar and batch.in_use):
            return values
        if loss not in batch.kinds:
            with _compat.as_on_one_device():
                batch.kinds[loss] = reductions.kind_of(loss.call, *arguments)
        # Keras multiplies the scalar by their mean, and a loss inside the function may use a mask.
        is_weighted = sample_weight is not None or _compat.mask_of(y_pred) is not None
        kind = reductions.Kind.OTHER if is_weighted else batch.kinds[loss]
        # Keras divides a vector's mean by the number of replicas, but not a scalar.
        return tf.reshape(batch.in_use.scalar(loss.call, kind, arguments), [1])

    is_plain = loss.reduction not in _SUMS and type(loss).__call__ is keras.Loss.__call__
    value = (_with_call(loss, call) if is_plain else loss)(y_true, y_pred, sample_weight)
    if batch.in_use is None:
        return value
    term, value = batch.terms[position], tf.reduce_sum(value)  # Keras leaves an empty one a vector.
    if loss.reduction == "sum":
        return batch.in_use.summed(value)
    return batch.in_use.mean_over(value, term.elements) if term.is_masked else value


def _with_call(loss: keras.Loss, call: Callable[..., tf.Tensor]) -> keras.Loss:
    """A copy, as the user's own is shared with other replicas, and perhaps with other models."""
    copy = object.__new__(type(loss))
    vars(copy).update(vars(loss), call=call)
    return copy


def _term_of(reduction: str, given: Any, y_pred: Any, sample_weight: Any) -> _Term:
    """Keras divides by the weights' sum, the unmasked elements or all elements."""
    values = tf.convert_to_tensor(given) if not isinstance(given, tf.RaggedTensor) else given
    is_scalar = values.shape.rank == 0
    masks = [each for each in map(_compat.mask_of, (y_pred, given)) if each is not None]
    weights = sample_weight if reduction == "mean_with_sample_weight" else None
    if not masks and weights is None:
        return _Term(tf.size(values), is_scalar=is_scalar)
    mask = functools.reduce(tf.logical_and, (tf.cast(m, tf.bool) for m in masks)) if masks else None
    elements = tf.reduce_sum(_compat.masked_weights(weights, mask))
    return _Term(elements, is_masked=True, is_scalar=is_scalar)
