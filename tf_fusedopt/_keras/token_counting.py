"""Finds each loss's token count: the number of elements that it was averaged over.

Accumulated batches and replicas are weighted by that count, so that their mean is that of one large
batch. A fused optimizer gets the count through its `Engine`, the object that holds its state.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_fusedopt import _contexts
from tf_fusedopt._compat import (
    keras_internals,
    tf_internals,
)
from tf_fusedopt._core.any_optimizer import engines_in
from tf_fusedopt._distributed import loss_weighting, world
from tf_fusedopt._distributed.communicator import Communicator, MakeFunction, Step
from tf_fusedopt._distributed.loss_weighting import Weighting
from tf_fusedopt._graph import reductions
from tf_fusedopt._keras.adapter import Method, Plugin
from tf_fusedopt._step.token_counts import TokenCount

_UNREDUCED = ("none", None)
_SUMS = ("sum", *_UNREDUCED)


class _Term(NamedTuple):
    """One of the losses that `compile` was given, on one batch."""

    # The number that Keras divided the loss by. None means: use the number of samples.
    elements: tf.Tensor | None = None
    is_masked: bool = False  # Whether a mask or the samples' weights set `elements`.
    is_scalar: bool = False  # Whether the loss function itself reduced the batch to a scalar.


@dataclass
class _Batch:
    """What one replica's step has seen so far."""

    model: keras.Model
    data: Any
    communicator: Communicator
    # Whether each loss function that returns a scalar is a sum, a mean or neither. All steps of
    # one train or test function share this cache.
    kinds: dict[keras.Loss, reductions.Kind]
    terms: dict[int, _Term] = field(default_factory=dict)  # By their position among the losses.
    graph: tf.Graph = field(default_factory=tf.compat.v1.get_default_graph)
    weighting: Weighting | None = None  # This replica's share of the batch. Set by `compute_loss`.
    in_use: Weighting | None = None  # The same, but only while `compute_loss` runs.

    def count(self, argument: tf.Tensor | None) -> TokenCount | None:
        """The count to use: `argument`, which the user gave to `apply`, or else the losses'."""
        count = self._count_of_losses() if argument is None else argument
        return None if count is None else TokenCount(count, is_weighed=self.weighting is not None)

    def _count_of_losses(self) -> tf.Tensor | None:
        """The mean of the losses' counts. It is exact if their ratio is the same in every batch."""
        model, terms = self.model, list(self.terms.values())
        # There is no count if a custom step computes its own loss, or if no loss is a mean.
        is_known = terms or type(model).train_step is keras.Model.train_step
        if not is_known or (_reductions_of(model) and _reductions_of(model) <= {*_SUMS}):
            return None
        samples = loss_weighting.samples_in(self.data)
        counts = [
            term.elements if _is_in_reach(term.elements) and not term.is_scalar else samples
            for term in terms
        ]
        return tf.reduce_mean([tf.cast(count, tf.float64) for count in counts or [samples]])


_batch: ContextVar[_Batch | None] = ContextVar("batch", default=None)


class TokenCounting(Plugin):
    is_enabled = False  # Set by `compile` if the optimizer or the strategy may need counts.

    def on_compile(self) -> None:
        if self.is_enabled:
            keras_internals.hook_losses(self.model, _call_loss)

    def make_train_function(self, proceed: MakeFunction, step: Step) -> Method:
        return proceed(_counting(self.model, step) if self.is_enabled else step)

    def make_test_function(self, proceed: MakeFunction, step: Step) -> Method:
        return proceed(_counting(self.model, step) if self._weighs_replicas else step)

    def compute_loss(self, proceed: Callable[[], tf.Tensor | None]) -> tf.Tensor | None:
        batch = _batch.get()
        if batch is None or batch.model is not self.model or not self._weighs_replicas:
            return proceed()
        # The user's code reduces such a loss, so that code must also weight the replicas.
        if _reductions_of(self.model) & {*_UNREDUCED}:
            return proceed()
        if tf.compat.v1.get_default_graph() is not batch.graph:
            # An inner function or loop can run no collective, so all replicas get equal weight.
            weighting = Weighting(batch.communicator, None)
        else:
            samples = loss_weighting.samples_in(batch.data)
            weighting = batch.weighting = batch.weighting or Weighting(batch.communicator, samples)
        with _contexts.overridden(batch, in_use=weighting):
            loss = proceed()
        return None if loss is None else weighting.whole(loss)

    @property
    def _weighs_replicas(self) -> bool:
        return self.is_enabled and self.model.distribute_strategy.num_replicas_in_sync > 1


def _counting(model: keras.Model, plain_step: Step) -> Step:
    """Wraps a train or test step, so that it records its losses and offers their token count."""
    kinds: dict[keras.Loss, reductions.Kind] = {}

    @functools.wraps(plain_step)
    def step(data: Any) -> Any:
        engines = [engine for engine in engines_in(model.optimizer) if engine.takes_token_count]
        communicator = world.communicator_under(model.distribute_strategy)
        if communicator.splits_global_batch:
            data = loss_weighting.without_a_static_zero(data)
        elif not engines:
            return plain_step(data)
        batch = _Batch(model, data, communicator, kinds)
        with _contexts.setting(_batch, batch), contextlib.ExitStack() as stack:
            for engine in engines:
                stack.enter_context(engine.token_counts.offering(batch.count))
            return plain_step(data)

    return step


def _is_in_reach(tensor: tf.Tensor | None) -> bool:
    """Whether the present graph can use the tensor, unlike one of an inner function or loop."""
    if tensor is None or not tf.is_symbolic_tensor(tensor):
        return tensor is not None
    return tensor.graph in tf_internals.enclosing_graphs(tf.compat.v1.get_default_graph())


def _reductions_of(model: keras.Model) -> set[str | None]:
    losses = (loss for loss in tf.nest.flatten(model.loss) if loss is not None)
    return {getattr(loss, "reduction", "mean") for loss in losses}


def _call_loss(
    position: int, loss: keras.Loss, y_true: Any, y_pred: Any, sample_weight: Any = None
) -> tf.Tensor:
    """Calls one compiled loss, records its count, and weights it by this replica's share."""
    if (batch := _batch.get()) is None:
        return loss(y_true, y_pred, sample_weight)
    batch.terms[position] = _Term()

    def call(*arguments: Any) -> tf.Tensor:
        values = loss.call(*arguments)
        batch.terms[position] = term = _term_of(loss.reduction, values, y_pred, sample_weight)
        if not (term.is_scalar and batch.in_use):
            return values
        if loss not in batch.kinds:
            with tf_internals.as_on_one_device():
                batch.kinds[loss] = reductions.kind_of(loss.call, *arguments)
        # With sample weights or a mask, the scalar is no plain sum or mean: Keras multiplies it by
        # the weights' mean, and a Keras loss inside the function may apply the mask.
        is_weighted = sample_weight is not None or keras_internals.mask_of(y_pred) is not None
        kind = reductions.Kind.OTHER if is_weighted else batch.kinds[loss]
        # Keras divides a vector's mean by the number of replicas, but not a scalar.
        return tf.reshape(batch.in_use.scalar(loss.call, kind, arguments), [1])

    is_plain = loss.reduction not in _SUMS and type(loss).__call__ is keras.Loss.__call__
    value = (_with_call(loss, call) if is_plain else loss)(y_true, y_pred, sample_weight)
    if batch.in_use is None:
        return value
    # Keras does not reduce the loss of an empty batch, so `value` may still be a vector.
    term, value = batch.terms[position], tf.reduce_sum(value)
    if loss.reduction == "sum":
        return batch.in_use.summed(value)
    return batch.in_use.mean_over(value, term.elements) if term.is_masked else value


def _with_call(loss: keras.Loss, call: Callable[..., tf.Tensor]) -> keras.Loss:
    """Copies the loss with another `call`, as other replicas or models share the original."""
    copy = object.__new__(type(loss))
    vars(copy).update(vars(loss), call=call)
    return copy


def _term_of(reduction: str, losses: Any, y_pred: Any, sample_weight: Any) -> _Term:
    """Finds what Keras divides by: the weights' sum, the unmasked elements or all elements."""
    values = tf.convert_to_tensor(losses) if not isinstance(losses, tf.RaggedTensor) else losses
    is_scalar = values.shape.rank == 0
    masks = [mask for mask in map(keras_internals.mask_of, (y_pred, losses)) if mask is not None]
    weights = sample_weight if reduction == "mean_with_sample_weight" else None
    if not masks and weights is None:
        return _Term(tf.size(values), is_scalar=is_scalar)
    mask = (
        functools.reduce(tf.logical_and, (tf.cast(mask, tf.bool) for mask in masks))
        if masks
        else None
    )
    elements = tf.reduce_sum(keras_internals.masked_weights(weights, mask))
    return _Term(elements, is_masked=True, is_scalar=is_scalar)
