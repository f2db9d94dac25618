"""Initializes Horovod, and makes its collectives safe to use in a traced graph."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable
from typing import Any, TypeVar

import horovod.tensorflow as hvd
import tensorflow as tf

from tf_fusedopt._compat import (
    tf_internals,
)
from tf_fusedopt._distributed.batch_statistics import synchronize_keras_layers
from tf_fusedopt._distributed.exchanges.packing import UNFUSED_BYTES
from tf_fusedopt._graph.splitting import COLLECTIVE_SCOPE

_OPAQUE = "tf_fusedopt_opaque"  # The op name by which `opaque` recognizes its own results.

Result = TypeVar("Result")
_eager_ordering_variable: list[tf.Variable] = []  # Caches it in eager mode.


def init(comm: Any = None, process_sets: Any = None) -> None:
    """Horovod's `init`, but process sets can be added later, as `shard_group_size` needs.

    That costs a small message in each cycle of Horovod's background thread. To avoid the cost, set
    HOROVOD_DYNAMIC_PROCESS_SETS=0.

    Example:
        hvd.init()
        x, y = x[hvd.rank() :: hvd.size()], y[hvd.rank() :: hvd.size()]
    """
    os.environ.setdefault("HOROVOD_DYNAMIC_PROCESS_SETS", "1")
    # Horovod fuses the tensors that happen to be ready together. On three ranks or more that
    # changes the order of a sum, so two runs would round differently. This threshold keeps our
    # gradient buckets apart.
    os.environ.setdefault("HOROVOD_FUSION_THRESHOLD", str(UNFUSED_BYTES))
    hvd.init(comm, process_sets)
    synchronize_keras_layers()


def is_elastic() -> bool:
    """Whether `horovodrun` may add or remove ranks during training."""
    return os.environ.get("HOROVOD_ELASTIC") == "1"


def call(
    collective: Callable[..., tf.Tensor], tensor: tf.Tensor, name: str, **options: Any
) -> tf.Tensor:
    """Runs a Horovod collective under `name`, whatever the name scopes around it.

    Ranks match each other's ops by name, and their scopes may differ.
    """
    if tf.executing_eagerly():
        return collective(tensor, **options)
    tensor = opaque(tensor)
    with own_scope():
        return collective(tensor, name=name, ignore_name_scope=True, **options)


def own_scope() -> contextlib.AbstractContextManager[Any]:
    """Returns a fixed name scope, in which ops of one name are numbered in order of creation."""
    return tf.compat.v1.get_default_graph().name_scope(f"{COLLECTIVE_SCOPE}/")


def run_in_order(communicate: Callable[[Any], Result], inputs: Any) -> Result:
    """Calls `communicate(inputs)`, so that its collectives run even if the result is not used.

    Ranks match ops by name, and names repeat in nested functions, branches and loops. So this call
    waits for earlier nested collectives, and later nested ones wait for it. Collectives of one
    graph still run side by side.
    """
    if tf.executing_eagerly():
        return communicate(inputs)
    consumers = tf.convert_to_tensor(ordering_variable().handle).consumers()
    # Other than a plain write, what uses the variable is a nested function, branch or loop.
    if nested := [op for op in consumers if op.type != "AssignVariableOp"]:
        with tf.control_dependencies(nested[-1:]):
            inputs = tf.nest.map_structure(
                lambda value: tf.identity(value) if tf.is_tensor(value) else value,
                inputs,
                expand_composites=True,
            )
    result = communicate(inputs)
    outputs = filter(tf.is_symbolic_tensor, tf.nest.flatten(result, expand_composites=True))
    # The value written below depends on every output. A control edge would not do: TensorFlow
    # drops a stateless op whose value nothing reads.
    zero = _unknown_zero()
    sizes = [tf.size(tf.reshape(output, [-1])[zero:], tf.int64) for output in outputs]
    with tf.device("CPU:0"):
        ordering_variable().assign(sum(sizes) < 0, read_value=False)
    return result


def ordering_variable() -> tf.Variable:
    """The variable whose writes put collectives in order. Each `tf.Graph` needs one of its own."""
    with tf.init_scope(), tf.device("CPU:0"):
        cache = (
            _eager_ordering_variable
            if tf.executing_eagerly()
            else tf.compat.v1.get_collection_ref(COLLECTIVE_SCOPE)
        )
        if not cache:
            cache.append(tf_internals.UnmirroredVariable(False, trainable=False, collections=[]))
        return cache[0]


def opaque(tensor: tf.Tensor) -> tf.Tensor:
    """Returns the same value, in a tensor that TensorFlow's graph optimizer cannot see through.

    Horovod's ops are not marked stateful. On a rank where the input is a constant, or equal to
    another op's, TensorFlow would fold or merge them, and the other ranks would wait forever.
    """
    if tf.executing_eagerly() or (tf.is_symbolic_tensor(tensor) and _OPAQUE in tensor.op.name):
        return tensor
    unknown_zero = _unknown_zero()
    # The graph optimizer would remove a reshape alone. Neither it nor this slice copies data.
    flat = tf.reshape(tensor, [-1])[unknown_zero:]
    # For a known shape `tf.shape` gives a constant, which would be placed on the GPU.
    is_known = tensor.shape.is_fully_defined()
    shape = tensor.shape.as_list() if is_known else tf.shape(tensor, tf.int64)
    with tf.device("CPU:0"):
        shape = tf.convert_to_tensor(shape, tf.int64) + tf.cast(unknown_zero, tf.int64)
    result = tf.reshape(flat, shape, name=_OPAQUE)
    result.set_shape(tensor.shape)
    return result


def _unknown_zero() -> tf.Tensor:
    """Returns 0, computed from a random number so that the graph optimizer cannot fold it."""
    with tf.device("CPU:0"):  # Shapes are read on the host.
        # Unlike other stateful ops, this one does not wait for those that were traced before it.
        fraction = tf.raw_ops.RandomUniform(shape=[1], dtype=tf.float32, seed=1)
        return tf.cast(fraction[0] < 0, tf.int32)


def on_device(device: str) -> contextlib.AbstractContextManager[Any]:
    return tf.device(device) if device else contextlib.nullcontext()


def all_gather_json(value: Any, process_set: hvd.ProcessSet = hvd.global_process_set) -> list[Any]:
    """All-gathers `value` from every rank, as JSON. It runs eagerly, even during a trace."""
    with tf.init_scope(), tf.device("CPU:0"):
        line = (json.dumps(value, default=repr) + "\n").encode()
        lines = hvd.allgather(tf.io.decode_raw(line, tf.uint8), process_set=process_set)
        return [json.loads(received) for received in lines.numpy().tobytes().splitlines()]
