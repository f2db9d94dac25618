"""Wraps Horovod's collectives, such as `hvd.allreduce`, for users to call.

In a graph, Horovod's own collectives are safe only if all ranks trace exactly the same ops.
"""

from __future__ import annotations

import functools
import inspect
import re
from collections.abc import Callable
from typing import Any

import horovod.tensorflow as hvd
import horovod.tensorflow.keras as hvd_keras
import tensorflow as tf

from tf_fusedopt.horovod import _collectives

Collective = Callable[..., Any]


def _safe(collective: Collective) -> Collective:
    """Wraps a collective so that it takes bfloat16, and is safe in a graph.

    There it runs even if its result is not used, and has the same op name on all ranks.
    """
    signature = inspect.signature(collective)
    input_name = next(iter(signature.parameters))

    @functools.wraps(collective)
    @tf.autograph.experimental.do_not_convert
    def safe(*arguments: Any, **options: Any) -> Any:
        by_name = dict(signature.bind(*arguments, **options).arguments)
        is_group, inputs = input_name == "tensors", by_name.pop(input_name)
        tensors = [_as_tensor(value) for value in (inputs if is_group else [inputs])]
        process_set = by_name.get("process_set", hvd.global_process_set)
        # On NCCL, Horovod prescales a reduce-scatter's inputs in its fusion buffer, which may be
        # too small for them. So they are scaled here.
        if (
            "reducescatter" in collective.__name__
            and (factor := by_name.pop("prescale_factor", 1)) != 1
        ):
            tensors = [_scaled(tensor, factor) for tensor in tensors]
        label = f"{collective.__name__}_{process_set.process_set_id}"

        def communicate(ready: list[Any]) -> Any:
            sent = [_on_values(lambda values: _sendable(values, label), tensor) for tensor in ready]
            return collective(sent if is_group else sent[0], **by_name)

        if tf.executing_eagerly():
            result = communicate(tensors)
        else:
            if "ignore_name_scope" in signature.parameters:
                by_name["ignore_name_scope"] = True
            if by_name.get("name"):
                by_name["name"] = re.sub(r"\W", "_", by_name["name"], flags=re.ASCII)
            with _collectives.own_scope():
                result = _collectives.run_in_order(communicate, tensors)
        if is_group:
            return list(map(_in_type_of, tensors, result))
        if isinstance(result, tuple):  # `alltoall` may also return the received splits.
            return _in_type_of(tensors[0], result[0]), *result[1:]
        return _in_type_of(tensors[0], result)

    return safe


def _as_tensor(value: Any) -> Any:
    return value if isinstance(value, tf.IndexedSlices) else tf.convert_to_tensor(value)


def _scaled(tensor: tf.Tensor, factor: float) -> tf.Tensor:
    wide = tf.float32 if tensor.dtype.is_floating and tensor.dtype.size <= 4 else tf.float64
    return tf.cast(tf.cast(tensor, wide) * factor, tensor.dtype)


def _on_values(change: Callable[[tf.Tensor], tf.Tensor], tensor: Any) -> Any:
    if isinstance(tensor, tf.IndexedSlices):
        return tf.IndexedSlices(change(tensor.values), change(tensor.indices), tensor.dense_shape)
    return change(tensor)


def _sendable(tensor: tf.Tensor, label: str) -> tf.Tensor:
    if tensor.dtype == tf.bfloat16:
        tensor = tf.cast(tensor, tf.float32)
    # Horovod names its op after its input, so `label` gives it the same name on all ranks.
    return tensor if tf.executing_eagerly() else tf.identity(_collectives.opaque(tensor), label)


def _in_type_of(original: Any, result: Any) -> Any:
    return tf.cast(result, tf.bfloat16) if original.dtype == tf.bfloat16 else result


def _in_either_order(name: str, is_tf_order: Callable[..., bool]) -> Collective:
    """A collective that takes the arguments of Horovod's TensorFlow module, or of its Keras one.

    `is_tf_order` says whether the arguments after the tensor are in the TensorFlow order.
    """
    safe = _safe(getattr(hvd, name))
    keras_order = list(inspect.signature(getattr(hvd_keras, name)).parameters)

    @functools.wraps(safe)
    @tf.autograph.experimental.do_not_convert
    def either(*arguments: Any, **options: Any) -> Any:
        if len(arguments) <= len(keras_order) and not is_tf_order(*arguments[1:3]):
            by_name = dict(zip(keras_order, arguments, strict=False))
            if repeated := by_name.keys() & options.keys():
                raise TypeError(f"{name}() got multiple values for argument '{min(repeated)}'")
            arguments, options = (), by_name | options
        if "value" in options:
            options["tensor"] = options.pop("value")
        return safe(*arguments, **options)

    return either


def _is_device(argument: Any) -> bool:
    return isinstance(argument, str) and bool(re.fullmatch(r"|/.*|(?i:[cg]pu)(:\d+)?", argument))


# After the tensor, the TensorFlow module's `allreduce` takes `average` and a device, and its
# `reducescatter` takes a device. The Keras module's functions take `name` first.
allreduce = _in_either_order(
    "allreduce", lambda second=None, third=None: isinstance(second, bool) or _is_device(third)
)
reducescatter = _in_either_order(
    "reducescatter",
    lambda second=None, third=None: _is_device(second) and not isinstance(third, int),
)
allgather = _in_either_order("allgather", lambda *_: True)
broadcast = _in_either_order("broadcast", lambda *_: True)
alltoall = _safe(hvd.alltoall)
grouped_allgather = _safe(hvd.grouped_allgather)
grouped_allreduce = _safe(hvd.grouped_allreduce)
grouped_reducescatter = _safe(hvd.grouped_reducescatter)


def _eagerly(collective: Collective) -> Collective:
    """Makes a collective of Python objects run eagerly even in a trace, as no graph holds them."""

    @functools.wraps(collective)
    @tf.autograph.experimental.do_not_convert
    def eagerly(*arguments: Any, **options: Any) -> Any:
        with tf.init_scope():
            return collective(*arguments, **options)

    return eagerly


allgather_object = _eagerly(hvd.allgather_object)
broadcast_object = _eagerly(hvd.broadcast_object)


@tf.autograph.experimental.do_not_convert
def join() -> tf.Tensor:
    """Adds zeros to the other ranks' all-reduces until all ranks have called `join`.

    Returns the rank that joined last.

    Example:
        for batch in tf.data.Dataset.from_tensor_slices(x).batch(32):  # Uneven across ranks
            total = hvd.allreduce(tf.reduce_sum(batch), op=hvd.Sum)
        hvd.join()
    """
    if tf.executing_eagerly():
        return _join_now()
    # Horovod's op has no input, so a graph would run it first, or fold it. The writes to this
    # variable keep it in order with the other collectives.
    with tf.control_dependencies([_collectives.ordering_variable().assign(True)]):
        last = tf.ensure_shape(tf.py_function(_join_now, [], tf.int32), [])
    with tf.control_dependencies([last]):
        _collectives.ordering_variable().assign(True, read_value=False)
    return last


def _join_now() -> tf.Tensor:
    """Joins in a new `tf.function`, as TensorFlow runs the op only once in each function."""
    return tf.function(lambda: hvd.join(), autograph=False)()


def _add_example(collective: Collective, example: str) -> None:
    """Extends the docstring that a wrapper has taken from Horovod's function."""
    if collective.__doc__:  # `python -OO` drops it.
        collective.__doc__ = f"{inspect.cleandoc(collective.__doc__)}\n\nExample:\n    {example}"


_add_example(allreduce, "mean = hvd.allreduce(x, op=hvd.Average)")
_add_example(reducescatter, "shard = hvd.reducescatter(x, op=hvd.Sum)")
_add_example(allgather, "of_all_ranks = hvd.allgather(x)")
_add_example(broadcast, "x = hvd.broadcast(x, root_rank=0)")
_add_example(alltoall, "received = hvd.alltoall(tf.range(hvd.size()))")
_add_example(grouped_allgather, "all_x, all_y = hvd.grouped_allgather([x, y])")
_add_example(grouped_allreduce, "mean_x, mean_y = hvd.grouped_allreduce([x, y], op=hvd.Average)")
_add_example(grouped_reducescatter, "shards = hvd.grouped_reducescatter([x, y], op=hvd.Sum)")
_add_example(allgather_object, "sizes = hvd.allgather_object(len(x))")
_add_example(broadcast_object, "config = hvd.broadcast_object(model.get_config(), root_rank=0)")
