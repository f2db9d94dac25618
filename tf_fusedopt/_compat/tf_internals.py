"""Wraps the private API of TensorFlow that we use: variables, strategies, functions and graphs.

A "merge call" is how a `tf.distribute` replica pauses until all replicas of its process have
arrived, so that one function can run for all of them.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NoReturn

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.distribute import distribute_lib, mirrored_run
from tensorflow.python.distribute.cross_device_ops import CollectiveAllReduce
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager.polymorphic_function import function_context, polymorphic_function
from tensorflow.python.framework import kernels
from tensorflow.python.ops import resource_variable_ops

from tf_fusedopt._contexts import overridden

VALUE = "VARIABLE_VALUE"  # The key of a variable's value in a `tf.train.Checkpoint`.
# Unlike `tf.Variable`, this class is not mirrored to the replicas inside a strategy's scope.
UnmirroredVariable = resource_variable_ops.ResourceVariable
Step = Callable[..., Any]
_NOT_EXPORTABLE = (
    "Cannot export a training step whose optimizer state has low precision or is packed into "
    "shared buffers: a checkpoint of the loaded SavedModel would miss the updates to that state. "
    'To export a training step, use `implementation="portable"` with float32 state.'
)
_FIRST_GROUP_KEY = 1 << 20  # Far above TensorFlow's own collective group keys, which start at 1.
_group_keys = itertools.count(_FIRST_GROUP_KEY)


class VariableWithoutHandle(tf.Variable):
    """A variable with no resource of its own. Checkpoints use its `read_value` and `assign`."""

    # Makes `tf.is_tensor` true. Otherwise a `keras.Variable` around this one would hold a copy.
    is_tensor_like = True

    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        value = self.read_value()
        with tf.device("CPU:0"):
            return {VALUE: tf.identity(value)}

    def _restore_from_tensors(self, restored_tensors: dict[str, tf.Tensor]) -> None:
        self.assign(restored_tensors[VALUE], read_value=False)

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        copy_for_async_checkpoint(self, self.read_value, object_map)

    def _handle_in_steps(self) -> tf.Tensor:
        """The handle of the underlying storage, which a traced training step captures."""
        raise NotImplementedError

    def _export_to_saved_model_graph(
        self, object_map: Any, tensor_map: Any, *_: Any, **__: Any
    ) -> list[tf.Tensor]:
        handle = self._handle_in_steps()
        tensor_map[handle] = _NotExportable()
        # TensorFlow adds the SavedModel's functions to this map later. We check them when writing.
        self._exported: Any = object_map
        object_map[self] = tf.Variable(lambda: tf.zeros(self.shape, self.dtype), trainable=False)
        return [handle]

    def _write_object_proto(self, proto: Any, options: Any) -> None:
        handle = self._handle_in_steps()
        objects, self._exported = self._exported, None
        for exported in objects:
            if any(handle is captured for captured in getattr(exported, "captured_inputs", ())):
                raise ValueError(_NOT_EXPORTABLE)
        proto.variable.name = self.name.partition(":")[0]
        proto.variable.dtype = self.dtype.as_datatype_enum
        proto.variable.shape.CopyFrom(self.shape.as_proto())


class _NotExportable:
    """Stands for a variable's handle in a SavedModel, and raises if a signature uses it."""

    def __tf_tensor__(self, dtype: tf.DType | None = None, name: str | None = None) -> NoReturn:
        raise ValueError(_NOT_EXPORTABLE)


def copy_for_async_checkpoint(owner: Any, read: Callable[[], tf.Tensor], object_map: Any) -> None:
    """Snapshots the value, or an asynchronous checkpoint would read that of a later step."""
    with tf.device("CPU:0"):
        if owner not in object_map:
            with tf.init_scope():
                object_map[owner] = tf.Variable(read(), trainable=False)
        object_map[owner].assign(read(), read_value=False)


def as_on_one_device() -> contextlib.AbstractContextManager[None]:
    """Hides the strategy from the calling replica."""
    return _in_mode(distribute_lib._get_default_replica_mode())


def across_replicas(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[None]:
    """Enters the cross-replica context of a merge call, without waiting for the other replicas."""
    return _in_mode(distribute_lib._CrossReplicaThreadMode(strategy))


@contextlib.contextmanager
def _in_mode(mode: Any) -> Iterator[None]:
    distribute_lib._push_per_thread_mode(mode)
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def _is_on_a_replicas_thread() -> bool:
    return isinstance(tf.distribute.get_replica_context(), mirrored_run._MirroredReplicaContext)


@contextlib.contextmanager
def on_merge_call(action: Callable[[], None]) -> Iterator[None]:
    """Runs `action` in place of this replica's collectives, even where XLA skips merge calls."""
    if not _is_on_a_replicas_thread():
        yield
        return
    context = tf.distribute.get_replica_context()
    with (
        overridden(context, merge_call=lambda *_, **__: action()),
        overridden(context.strategy.extended, _use_merge_call=lambda: True),
    ):
        yield


def hook_strategy_run(hook: Callable[[Step], Step]) -> None:
    """Makes every `strategy.run(function)` run `hook(function)` in its place."""
    original = distribute_lib.StrategyBase.run

    # Keeps AutoGraph from converting `run`. `do_not_convert` would switch it off for `fn` too.
    @autograph.autograph_artifact
    @functools.wraps(original)
    def run(strategy: tf.distribute.Strategy, fn: Step, *arguments: Any, **options: Any) -> Any:
        return original(strategy, hook(fn), *arguments, **options)

    distribute_lib.StrategyBase.run = run


def give_own_group_keys(strategy: tf.distribute.Strategy) -> None:
    """Gives a single-process strategy unique collective group keys. A second call does nothing.

    Every strategy numbers its groups and collectives from the same start, and the process remembers
    the devices, dtype and shape of each number. So a second strategy fails where they differ.
    """
    for ops in vars(strategy.extended).values():
        if not isinstance(ops, CollectiveAllReduce):
            continue
        old = ops._launchers[0]._group_key
        if old >= _FIRST_GROUP_KEY:
            continue
        new, counters = next(_group_keys), ops._collective_keys._instance_key_table
        # Both keys share the instance counters, as functions traced earlier still use the old key.
        counters[new] = counters[old]
        for launcher in ops._launchers:
            launcher._group_key = new


class _FunctionForReplicas(polymorphic_function.Function):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if _is_on_a_replicas_thread() and not tf.executing_eagerly():
            return self.python_function(*arguments, **options)
        return super().__call__(*arguments, **options)


def function_for_replicas(step: Step, **options: Any) -> Any:
    """Returns a `tf.function` that is inlined on a replica, as a nested one cannot merge-call."""
    function = tf.function(step, **options)
    function.__class__ = _FunctionForReplicas
    return function


def with_autograph(function: Step) -> Step:
    """Converts `function` with AutoGraph, as `tf.function` would."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, conversion_ctx=enabled)(function)


def forget_traces() -> None:
    """Makes every `tf.function` trace again. The context of a call is part of its cache's key."""
    original = inspect.unwrap(function_context.make_function_context)
    fresh_key = object()

    @functools.wraps(original)
    def make_context(*arguments: Any) -> Any:
        context = original(*arguments)
        return context._replace(context=(context.context, fresh_key))

    function_context.make_function_context = make_context


@contextlib.contextmanager
def unchecked_numerics() -> Iterator[None]:
    """Hides our ops from `enable_check_numerics`. They use NaN as a marker on purpose."""
    state = eager_context.context()._thread_local_data
    callbacks = state.op_callbacks
    state.op_callbacks = [
        callback
        for callback in callbacks
        if type(getattr(callback, "__self__", None)).__name__ != "CheckNumericsCallback"
    ]
    try:
        yield
    finally:
        state.op_callbacks = callbacks


def enclosing_graphs(graph: tf.Graph | None) -> Iterator[tf.Graph]:
    """Yields `graph`, and then each graph around it."""
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def is_traced_for_xla(graph: tf.Graph | None) -> bool:
    """Whether XLA will compile `graph`. It misses a function traced outside and called inside."""
    contexts = (enclosing._get_control_flow_context() for enclosing in enclosing_graphs(graph))
    return any(context is not None and context.IsXLAContext() for context in contexts)


def is_under_xla() -> bool:
    """Whether XLA will compile the ops that are being traced now."""
    return is_traced_for_xla(tf.compat.v1.get_default_graph())


def at_greatest_length(vector: tf.Tensor) -> tf.Tensor:
    """Under XLA, pads a vector of data-dependent length to its bound, with arbitrary values."""
    return xla.remove_dynamic_dimension_size(vector, 0)


@functools.cache
def xla_compiles(op_type: str) -> bool:
    """Whether XLA has a kernel for the op on any device."""
    _register_xla_kernels()
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return op_type == "Placeholder" or any(kernel.device_type.endswith("_JIT") for kernel in found)


@functools.cache
def _register_xla_kernels() -> None:
    """Compiles a trivial function, as TensorFlow registers XLA's kernels only on first use."""
    with tf.init_scope():
        tf.function(lambda: tf.constant(1.0) + 1, jit_compile=True, autograph=False)()


def ask_for_cluster(operation: tf.Operation) -> None:
    """Marks the op for XLA, as `tf.xla.experimental.jit_scope` does for the ops inside it."""
    operation._set_attr("_XlaCompile", tf.compat.v1.AttrValue(b=True))


def copy_op(operation: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Copies the op into the graph that is being traced, without its control inputs."""
    attributes = {k: v for k, v in operation.node_def.attr.items() if k != "_class"}
    dtypes = [output.dtype for output in operation.outputs]
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(operation.type, list(inputs), dtypes, attrs=attributes)


def share_functions(source: tf.Graph) -> None:
    """Adds the functions of `source` to the current graph, for copied branches and loops."""
    for function in source._functions.values():
        tf.compat.v1.get_default_graph()._add_function_recursive(function)


def creation_order(operation: tf.Operation) -> int:
    return operation._id


def keeps_program_order(operation: tf.Operation) -> bool:
    """Whether a `tf.function` may make the op wait for stateful ops that were traced before it."""
    return operation._is_stateful and operation.type != "RandomUniform"


def add_control_input(operation: tf.Operation, earlier: tf.Operation) -> None:
    operation._add_control_input(earlier)


def redirect_consumers(tensor: tf.Tensor, replacement: tf.Tensor) -> None:
    for operation in tensor.consumers():
        for position, operand in enumerate(list(operation.inputs)):
            if operand is tensor:
                operation._update_input(position, replacement)


def read_only_inputs(operation: tf.Operation) -> Sequence[int]:
    """The resource inputs that a function call, a `cond` or a loop declares it only reads."""
    try:
        return operation.get_attr("_read_only_resource_inputs")
    except ValueError:
        return ()
