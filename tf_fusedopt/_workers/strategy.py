"""The strategy under which Keras's `fit`, `evaluate` and `predict` work on several workers."""

from __future__ import annotations

import contextlib
import weakref
from collections.abc import Callable, Mapping
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._fit.counting import samples_in, which_are_summed
from tf_fusedopt._step import counts


class MultiWorkerMirroredStrategy(tf.distribute.MultiWorkerMirroredStrategy):
    """TensorFlow's strategy, on which Keras's `fit`, `evaluate` and `predict` work.

    Run the same script on every worker, with the same data and its own `TF_CONFIG`. Each batch is
    shared out among the replicas, which count by their share of it.

    Example:
        with MultiWorkerMirroredStrategy().scope():
            model = build_model()
            model.compile(FusedAdamW(), "mse")
        model.fit(x, y, batch_size=256)

    Args:
        cluster_resolver: As in TensorFlow. The default reads `TF_CONFIG`.
        communication_options: As in TensorFlow.
    """


def worker_count(strategy: tf.distribute.Strategy) -> int:
    return strategy.num_replicas_in_sync // len(strategy.extended.worker_devices)


def of_each_worker(strategy: tf.distribute.Strategy, number: int) -> list[int]:
    """Returns once every worker has called it."""
    own = strategy.experimental_distribute_values_from_function(
        lambda _: tf.constant([number], tf.int64)
    )
    return strategy.gather(own, 0).numpy().tolist()[:: len(strategy.extended.worker_devices)]


def _spans_workers(model: keras.Model) -> bool:
    strategy = model.distribute_strategy
    return isinstance(strategy, MultiWorkerMirroredStrategy) and worker_count(strategy) > 1


def _own_part(model: keras.Model, batch: Any) -> Any:
    """To build the model on. Keras would try to average the batch over the workers."""
    return tf.nest.map_structure(
        lambda each: tf.zeros([1, *each.shape[1:]], each.dtype) if _is_empty(each) else each,
        model.distribute_strategy.experimental_local_results(batch)[0],
    )


def _is_empty(value: Any) -> bool:
    """Keras does not reduce a loss that it knows to be empty, and then cannot add others to it."""
    return isinstance(value, tf.Tensor) and bool(value.shape.rank) and value.shape[0] == 0


def _step_function(
    model: keras.Model, step: _compat.Step, make: _compat.MakeFunction
) -> Callable[[Any], Any]:
    if model.steps_per_execution > 1:
        raise ValueError(
            "Keras's loop of steps fails with several workers. Leave `steps_per_execution` at 1."
        )
    trains = step == model.train_step
    weights: weakref.WeakKeyDictionary[Any, tf.Tensor] = weakref.WeakKeyDictionary()

    def on_replica(data: Any) -> Any:
        data = tf.nest.map_structure(_without_a_static_zero, data)
        if trains:
            weights[tf.distribute.get_replica_context()] = _weight_of(model, data)
        logs = step(data)
        # Between workers, Keras averages each log along its first axis too.
        return tf.nest.map_structure(lambda log: tf.expand_dims(log, 0), logs)

    function = make(on_replica, model.jit_compile)
    compared: weakref.WeakSet[Any] = weakref.WeakSet()

    def train(iterator: Any) -> Any:
        if isinstance(iterator, tf.distribute.DistributedIterator) and iterator not in compared:
            _require_same_step(model)
            compared.add(iterator)
        with _loss_weighted(model, weights):
            return function(iterator)

    return train if trains else function


def _without_a_static_zero(value: Any) -> Any:
    if tf.is_symbolic_tensor(value) and _is_empty(value):
        return tf.raw_ops.PlaceholderWithDefault(input=value, shape=[None, *value.shape[1:]])
    return value


def _weight_of(model: keras.Model, data: Any) -> tf.Tensor:
    """This replica's share of the batch, over an even share."""
    samples = samples_in(data)
    with tf.control_dependencies(_checks_of_batch_statistics(model, samples)):
        own = tf.cast(samples, tf.float32)
    context = tf.distribute.get_replica_context()
    return tf.math.divide_no_nan(own * context.num_replicas_in_sync, context.all_reduce("SUM", own))


def _checks_of_batch_statistics(model: keras.Model, samples: tf.Tensor) -> list[tf.Operation]:
    for layer in _compat.all_layers(model):
        is_local = isinstance(layer, keras.layers.BatchNormalization) and not layer.synchronized
        if is_local and layer.trainable:
            message = (
                f"A batch left this replica no sample, so layer '{layer.name}' would learn NaN "
                "statistics. Give it `synchronized=True`, or drop the last batch."
            )
            return list(filter(None, [tf.debugging.Assert(samples > 0, [message])]))
    return []


def _loss_weighted(
    model: keras.Model, weights: Mapping[Any, tf.Tensor]
) -> contextlib.AbstractContextManager[None]:
    """Keras weighs the replicas' mean losses alike, however few samples one of them has."""
    compute_loss = model.compute_loss

    def weighted(*arguments: Any, **options: Any) -> tf.Tensor:
        loss = compute_loss(*arguments, **options)
        if any(which_are_summed(model)):
            return loss
        # A window weighs the replicas itself.
        if any(
            counts.offered_to(each) is not None for each in _compat.optimizers_in(model.optimizer)
        ):
            return loss
        weight = tf.cast(weights[tf.distribute.get_replica_context()], loss.dtype)
        # Only the gradient: the reported loss is weighted by the samples already.
        return tf.custom_gradient(lambda x: (tf.identity(x), lambda dx: dx * weight))(loss)

    return _compat.overridden(model, compute_loss=weighted)


def _require_same_step(model: keras.Model) -> None:
    if model.optimizer is None:
        return
    updates = of_each_worker(model.distribute_strategy, int(model.optimizer.iterations.numpy()))
    if len(set(updates)) > 1:
        raise ValueError(
            f"The workers have made different numbers of updates, {updates}, so they would drift "
            "apart. Restore the same checkpoint on all, as `tf_fusedopt.MultiWorkerBackup` does."
        )


_compat.hook_step_functions(_spans_workers, _step_function)
_compat.hook_first_batch(_spans_workers, _own_part)
