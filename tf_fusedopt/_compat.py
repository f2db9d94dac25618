"""The private names of Keras and TensorFlow that we use."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
import traceback
from collections.abc import Callable, Hashable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf
from keras.src.losses.loss import apply_mask
from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.impl import api as autograph
from tensorflow.python.distribute import distribute_lib, mirrored_run
from tensorflow.python.eager import context as eager_context
from tensorflow.python.eager.polymorphic_function import function_context, polymorphic_function
from tensorflow.python.framework import kernels
from tensorflow.python.ops import resource_variable_ops
from tensorflow.python.saved_model import save

VALUE = "VARIABLE_VALUE"
# A model's methods. The first makes a function of a step, and the second builds under a strategy.
MAKE_FUNCTION, BUILD_ON_BATCH = "_make_function", "_maybe_symbolic_build"

# Unlike `tf.Variable`, it is a plain one in a strategy's scope too.
UnmirroredVariable = resource_variable_ops.ResourceVariable

Step = Callable[..., Any]
# Takes a step, and gives the function that runs it on an iterator's next batch.
MakeFunction = Callable[[Step], Callable[[Any], Any]]

# The first and the last step of one call of `train_function`, and where it takes its batches.
Execution = tuple[int, int, Iterator[Any]]


class KerasOptimizer(keras.optimizers.Optimizer):
    """Keras's base class, with the private parts that its callbacks and savers read."""

    @property
    def _micro_step(self) -> keras.Variable:
        return micro_step_of(self)

    @property
    def _rate_source(self) -> Any:
        """A Keras variable, a schedule or a callable."""
        return self._learning_rate

    def _key(self, variable: Any) -> Hashable:
        """The same for a Keras variable, its `tf.Variable` and that one's copy on each replica."""
        if not isinstance(variable, keras.Variable | tf.Variable):
            raise ValueError(f"Expected a variable, but got {type(variable).__name__}.")
        return self._var_key(variable)

    @property
    def _positional(self) -> list[keras.Variable]:
        return list(self._variables)

    def _finish_build(
        self, variables: Sequence[Any], positional: Sequence[keras.Variable], averages: Any
    ) -> None:
        """It may be called again, after an interrupt."""
        held = set(map(id, self._variables))
        # In one call: TensorFlow compares the whole list with a snapshot at each.
        self._variables.extend([each for each in positional if id(each) not in held])
        self._tracker.stored_ids["variables"].update(map(id, positional))
        # In place: Keras would take the variables of an assigned list for the optimizer's own.
        self._trainable_variables.extend(variables[len(self._trainable_variables) :])
        self._trainable_variables_indices.update({self._key(v): i for i, v in enumerate(variables)})
        if averages is not None:
            self._model_variables_moving_average = list(averages)
        self.built = True


class KerasSwapEMAWeights(keras.callbacks.SwapEMAWeights):
    """Keras decides when to swap. Subclasses say how."""

    @property
    def _is_swapped(self) -> bool:
        return self._ema_weights_in_model

    @_is_swapped.setter
    def _is_swapped(self, value: bool) -> None:
        self._ema_weights_in_model = value

    def _swap(self) -> None:
        raise NotImplementedError

    def _keep_swapped(self) -> None:
        raise NotImplementedError

    def _swap_variables(self) -> None:
        self._swap()

    def _finalize_ema_values(self) -> None:
        self._keep_swapped()


@contextlib.contextmanager
def unswapped(swap: keras.callbacks.SwapEMAWeights, finalizes: bool) -> Iterator[None]:
    """Takes back its swap for a moment. Then it `finalizes`, as it does after a last epoch."""
    swap._swap_variables()
    try:
        yield
    finally:
        swap._swap_variables()
        if finalizes:
            swap._finalize_ema_values()


class Epochs:
    """What hands one call of `fit` its batches."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    @property
    def steps(self) -> int | None:
        return self._iterator.num_batches

    def first_batch(self) -> Any:
        _, _, batches = next(iter(self._iterator))
        return next(batches)

    def shuffle_alike(self, seed_of: Callable[[], int]) -> None:
        """Before Keras 3.16, each process draws its own order for arrays."""
        iterator, adapter = self._iterator, self._iterator.data_adapter
        is_drawn = isinstance(adapter, ArrayDataAdapter) and not hasattr(adapter, "_tf_shuffle")
        if not (is_drawn and adapter._shuffle):
            return
        with tf.device("CPU:0"):
            seed = UnmirroredVariable([seed_of(), 0], trainable=False, dtype=tf.int64)

        def shuffle(values: tf.Tensor) -> tf.Tensor:
            return tf.random.experimental.stateless_shuffle(values, seed)

        with overridden(tf.random, shuffle=shuffle):
            dataset = adapter.get_tf_dataset()
        distributed = iterator._distribute_strategy.experimental_distribute_dataset(dataset)
        iterator._get_iterator = lambda: (seed.assign_add([0, 1]), distributed)[1]

    def filter(self, change: Callable[[Iterator[Execution]], Iterator[Execution]]) -> None:
        """Passes each epoch through `change`, which runs before any `on_train_batch_begin`."""
        original = self._iterator._enumerate_iterator
        self._iterator._enumerate_iterator = lambda: change(original())

    def end_early(self, unused: Iterable[Any]) -> None:
        """With `steps_per_epoch` the next epoch goes on with `unused`, or else begins anew."""
        iterator = self._iterator
        if iterator.steps_per_epoch:
            iterator._steps_seen -= iterator.steps_per_execution
            iterator._current_iterator = _Resumed(unused, iterator._current_iterator)
            iterator.data_adapter.on_epoch_end()
            return
        with iterator.catch_stop_iteration():
            raise StopIteration

    def after_each(self, action: Callable[[], None]) -> None:
        """Runs after an epoch's last step, however that came, and before the validation."""
        original = self._iterator.catch_stop_iteration

        @contextlib.contextmanager
        def catching() -> Iterator[None]:
            with original():
                yield
            action()

        self._iterator.catch_stop_iteration = catching


class _Resumed(Iterator[Any]):
    """Unlike `itertools.chain`, it does not nest deeper with each epoch."""

    def __init__(self, unused: Iterable[Any], rest: Iterator[Any]) -> None:
        self.unused: list[Any] = [*unused, *getattr(rest, "unused", ())]
        self.rest: Iterator[Any] = getattr(rest, "rest", rest)

    def __next__(self) -> Any:
        return self.unused.pop(0) if self.unused else next(self.rest)


class VariableWithoutHandle(tf.Variable):
    """Is saved as a plain variable is, by way of `read_value` and `assign`."""

    # For `tf.is_tensor`. A `keras.Variable` around it would otherwise hold a copy.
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
        raise NotImplementedError

    def _export_to_saved_model_graph(self, object_map: Any, *_: Any, **__: Any) -> list[tf.Tensor]:
        view, handle = callers(save._SaveableView.map_resources)[0]["self"], self._handle_in_steps()
        if any(handle is each for own in view.concrete_functions for each in own.captured_inputs):
            raise ValueError(
                "This SavedModel holds a training step whose slots are narrow or lie in arenas, so "
                "a checkpoint of the loaded object would miss its progress. To export a training "
                'step, use `implementation="portable"` with float32 state.'
            )
        object_map[self] = tf.Variable(lambda: tf.zeros(self.shape, self.dtype), trainable=False)
        return []

    def _write_object_proto(self, proto: Any, options: Any) -> None:
        proto.variable.name = self.name.partition(":")[0]
        proto.variable.dtype = self.dtype.as_datatype_enum
        proto.variable.shape.CopyFrom(self.shape.as_proto())


def copy_for_async_checkpoint(owner: Any, read: Callable[[], tf.Tensor], object_map: Any) -> None:
    """Without it, that checkpoint would read the value of a later step."""
    with tf.device("CPU:0"):
        if owner not in object_map:
            with tf.init_scope():
                object_map[owner] = tf.Variable(read(), trainable=False)
        object_map[owner].assign(read(), read_value=False)


def optimizers_in(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """The optimizer, and all that it wraps."""
    return [optimizer, *(one for each in wrapped_by(optimizer) for one in optimizers_in(each))]


def wrapped_by(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """A loss scale's inner optimizer, or the parts of a `MultiOptimizer`."""
    inner = getattr(optimizer, "inner_optimizer", None)
    return list(getattr(optimizer, "optimizers", ())) if inner is None else [inner]


def averaged_variables(optimizer: keras.optimizers.Optimizer) -> list[tuple[Any, Any]]:
    """(variable, average) for a built optimizer with `use_ema`."""
    pairs = zip(
        optimizer._trainable_variables, optimizer._model_variables_moving_average, strict=True
    )
    return [(variable, average) for variable, average in pairs if average is not None]


def trained_variables(optimizer: keras.optimizers.Optimizer) -> list[Any]:
    return list(optimizer._trainable_variables)


def in_strategy_of(optimizer: keras.optimizers.Optimizer) -> contextlib.AbstractContextManager[Any]:
    """The scope in which it was created, unless one is open."""
    is_open = tf.distribute.has_strategy()
    return contextlib.nullcontext() if is_open else optimizer._distribution_strategy.scope()


def micro_step_of(optimizer: keras.optimizers.Optimizer) -> keras.Variable:
    return optimizer._iterations


def stock_accumulators(optimizer: keras.optimizers.Optimizer) -> Sequence[keras.Variable]:
    """One for each variable of a built stock optimizer, or none."""
    return getattr(optimizer, "_accumulated_gradients", ())


def stock_index_of(optimizer: keras.optimizers.Optimizer, variable: Any) -> int:
    index = optimizer._trainable_variables_indices.get(optimizer._var_key(variable))
    if index is None:
        raise ValueError(
            f"Unknown variable '{variable.name}': optimizer '{optimizer.name}' was built for "
            "others. Call `build` with all variables first, or create a new optimizer."
        )
    return index


def copy_stock_exclusions(source: keras.optimizers.Optimizer, target: Any) -> None:
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def all_layers(model: keras.Model) -> list[keras.Layer]:
    return model._flatten_layers()


@contextlib.contextmanager
def overridden(target: Any, **attributes: Any) -> Iterator[None]:
    """Gives one object other attributes for a while, unseen by Keras's tracking."""
    own = vars(target)
    before = {name: own[name] for name in own.keys() & attributes.keys()}
    own.update(attributes)
    try:
        yield
    finally:
        for name in attributes:
            del own[name]
        own.update(before)


def replace_method(name: str, method: Callable[..., Any]) -> None:
    """A model's, where it is defined. Keras compiles no loaded model that overrides `compile`."""
    owner = next(each for each in keras.Model.__mro__ if name in vars(each))
    setattr(owner, name, method)


def hook_losses(model: keras.Model, hook: Callable[..., tf.Tensor]) -> None:
    """Calls `hook(position, loss, *arguments)` in place of each loss that `compile` was given."""
    compiled = model._compile_loss
    if compiled is None or "build" in vars(compiled):
        return

    def wrap() -> None:
        for position, each in enumerate(compiled._flat_losses):
            hooked = functools.partial(hook, position, each.loss)
            compiled._flat_losses[position] = each._replace(loss=hooked)

    def build(*arguments: Any, **options: Any) -> None:
        type(compiled).build(compiled, *arguments, **options)
        wrap()

    compiled.build = build
    if compiled.built:
        wrap()


def has_added_losses(model: keras.Model) -> bool:
    """Whether the last call has brought any, by `add_loss` or an activity regularizer."""
    return any(layer._get_own_losses() for layer in all_layers(model))


def as_on_one_device() -> contextlib.AbstractContextManager[None]:
    """Hides the strategy from the calling replica."""
    return _in_mode(distribute_lib._get_default_replica_mode())


def across_replicas(strategy: tf.distribute.Strategy) -> contextlib.AbstractContextManager[None]:
    """The context of a merge call, without waiting for the other replicas."""
    return _in_mode(distribute_lib._CrossReplicaThreadMode(strategy))


@contextlib.contextmanager
def _in_mode(mode: Any) -> Iterator[None]:
    distribute_lib._push_per_thread_mode(mode)
    try:
        yield
    finally:
        distribute_lib._pop_per_thread_mode()


def keeping_added_losses(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """For one replica's step. At each collective the others run, and use the same lists."""
    context = tf.distribute.get_replica_context()
    original = context.merge_call

    def merge_call(*arguments: Any, **options: Any) -> Any:
        own = [(layer._losses, list(layer._losses)) for layer in all_layers(model)]
        result = original(*arguments, **options)
        for listed, losses in own:
            if listed or losses:
                listed[:] = losses
        return result

    return overridden(context, merge_call=merge_call)


def mask_of(tensor: Any) -> tf.Tensor | None:
    return getattr(tensor, "_keras_mask", None)


def masked_weights(sample_weight: Any, mask: tf.Tensor | None) -> tf.Tensor:
    """Their product, as a loss lines them up. One of the two may be None."""
    return tf.cast(apply_mask(sample_weight, mask, "float32", "sum"), tf.float32)


def set_first_epoch(model: keras.Model, epoch: int | None) -> None:
    """Overrides `initial_epoch` of the `fit` that is beginning, as `BackupAndRestore` does."""
    model._initial_epoch = epoch


def restored_epoch(model: keras.Model) -> int | None:
    return model._initial_epoch


def set_choice_of_xla(model: keras.Model, choice: Any) -> None:
    """After `compile`, as if that had been given `jit_compile=choice` outside any strategy."""
    with overridden(model, _distribute_strategy=None), as_on_one_device():
        model.jit_compile = model._resolve_auto_jit_compile() if choice == "auto" else choice
    model._compile_config.config["jit_compile"] = model.jit_compile


def without_xla(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    return overridden(model, _jit_compile=False)


def _is_on_a_replicas_thread() -> bool:
    return isinstance(tf.distribute.get_replica_context(), mirrored_run._MirroredReplicaContext)


@contextlib.contextmanager
def on_merge_call(action: Callable[[], None]) -> Iterator[None]:
    """In place of each collective of the calling replica. Under XLA, GPUs would skip the call."""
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
    """Any strategy then runs `hook(function)` on its replicas."""
    original = distribute_lib.StrategyBase.run

    @autograph.autograph_artifact  # `do_not_convert` would hold for `fn` too.
    @functools.wraps(original)
    def run(strategy: tf.distribute.Strategy, fn: Step, *arguments: Any, **options: Any) -> Any:
        return original(strategy, hook(fn), *arguments, **options)

    distribute_lib.StrategyBase.run = run


class _FunctionForReplicas(polymorphic_function.Function):
    def __call__(self, *arguments: Any, **options: Any) -> Any:
        if _is_on_a_replicas_thread() and not tf.executing_eagerly():
            return self.python_function(*arguments, **options)
        return super().__call__(*arguments, **options)


def function_for_replicas(step: Step, **options: Any) -> Any:
    """A `tf.function` that joins a replica's graph, as a nested one can make no merge call."""
    function = tf.function(step, **options)
    function.__class__ = _FunctionForReplicas
    return function


def with_autograph(function: Step) -> Step:
    """Converted as a `tf.function` converts its own."""
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph.convert(recursive=True, conversion_ctx=enabled)(function)


def hook_batch_statistics(hook: Callable[..., tuple[tf.Tensor, tf.Tensor]]) -> None:
    """Keras's layer gets its mean and variance from `hook(layer, own way, inputs, mask)`."""
    original = keras.layers.BatchNormalization._moments

    @functools.wraps(original)
    def moments(layer: Any, inputs: tf.Tensor, mask: tf.Tensor | None) -> Any:
        return hook(layer, functools.partial(original, layer), inputs, mask)

    keras.layers.BatchNormalization._moments = moments


def leave_gradients_unreduced(optimizer: keras.optimizers.Optimizer) -> None:
    """A stock optimizer would sum them over a strategy's replicas after its clip."""
    vars(optimizer)["_all_reduce_sum_gradients"] = list


def forget_traces() -> None:
    """Makes every `tf.function` trace again. The context of a call is part of its cache's key."""
    original = inspect.unwrap(function_context.make_function_context)
    era = object()

    @functools.wraps(original)
    def make_context(*arguments: Any) -> Any:
        made = original(*arguments)
        return made._replace(context=(made.context, era))

    function_context.make_function_context = make_context


def wrappers_at_work(*methods: str) -> list[keras.optimizers.Optimizer]:
    """Keras's wrappers leave no trace on what they wrap. These are inside one of the methods."""
    kinds = (
        getattr(keras.optimizers, each, None) for each in ("LossScaleOptimizer", "MultiOptimizer")
    )
    functions = [getattr(kind, name) for kind in kinds if kind for name in methods]
    return [each["self"] for each in callers(*functions)]


def register_name(cls: type) -> None:
    """For `keras.optimizers.get`, which knows only this table."""
    vars(sys.modules[keras.optimizers.get.__module__])["ALL_OBJECTS_DICT"].setdefault(
        cls.__name__, cls
    )


def callers(*functions: Callable[..., Any]) -> list[Mapping[str, Any]]:
    """The locals of those calls of `functions` that are running, from the innermost outwards."""
    codes = [inspect.unwrap(each).__code__ for each in functions]
    frames = (frame for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return [frame.f_locals for frame in frames if frame.f_code in codes]


@contextlib.contextmanager
def unchecked_numerics() -> Iterator[None]:
    """Hides our ops from `enable_check_numerics`. They mark with NaN, and deal with it."""
    state = eager_context.context()._thread_local_data
    callbacks = state.op_callbacks
    state.op_callbacks = [
        each
        for each in callbacks
        if type(getattr(each, "__self__", None)).__name__ != "CheckNumericsCallback"
    ]
    try:
        yield
    finally:
        state.op_callbacks = callbacks


def enclosing_graphs(graph: tf.Graph | None) -> Iterator[tf.Graph]:
    """From `graph` itself outwards."""
    while graph is not None:
        yield graph
        graph = getattr(graph, "outer_graph", None)


def is_traced_for_xla(graph: tf.Graph | None) -> bool:
    """Misses a function that was traced outside XLA, and is then called inside it."""
    contexts = (each._get_control_flow_context() for each in enclosing_graphs(graph))
    return any(each is not None and each.IsXLAContext() for each in contexts)


def at_greatest_length(vector: tf.Tensor) -> tf.Tensor:
    """Under XLA: a vector whose length depends on data, padded with anything up to its bound."""
    return xla.remove_dynamic_dimension_size(vector, 0)


@functools.cache
def xla_compiles(op_type: str) -> bool:
    """Whether XLA has a kernel for the op on any device."""
    _register_xla_kernels()
    found = kernels.get_registered_kernels_for_op(op_type).kernel
    return op_type == "Placeholder" or any(each.device_type.endswith("_JIT") for each in found)


@functools.cache
def _register_xla_kernels() -> None:
    """TensorFlow does so when it first compiles."""
    with tf.init_scope():
        tf.function(lambda: tf.constant(1.0) + 1, jit_compile=True, autograph=False)()


def ask_for_cluster(operation: tf.Operation) -> None:
    """As `tf.xla.experimental.jit_scope` does for the ops that are created inside it."""
    operation._set_attr("_XlaCompile", tf.compat.v1.AttrValue(b=True))


def copy_op(operation: tf.Operation, inputs: Sequence[tf.Tensor]) -> tf.Operation:
    """Into the graph that is being traced, without its control inputs."""
    attributes = {k: v for k, v in operation.node_def.attr.items() if k != "_class"}
    dtypes = [each.dtype for each in operation.outputs]
    graph = tf.compat.v1.get_default_graph()
    return graph._create_op_internal(operation.type, list(inputs), dtypes, attrs=attributes)


def share_functions(source: tf.Graph) -> None:
    """With the graph that is being traced, for the branches and loops that it copies."""
    for function in source._functions.values():
        tf.compat.v1.get_default_graph()._add_function_recursive(function)


def creation_order(operation: tf.Operation) -> int:
    return operation._id


def keeps_program_order(operation: tf.Operation) -> bool:
    """Whether a `tf.function` may make it wait for stateful ops that were traced before it."""
    return operation._is_stateful and operation.type != "RandomUniform"


def add_control_input(operation: tf.Operation, earlier: tf.Operation) -> None:
    operation._add_control_input(earlier)


def redirect_consumers(tensor: tf.Tensor, replacement: tf.Tensor) -> None:
    for operation in tensor.consumers():
        for position, each in enumerate(list(operation.inputs)):
            if each is tensor:
                operation._update_input(position, replacement)


def read_only_inputs(operation: tf.Operation) -> Sequence[int]:
    """The resource inputs that a function call, a `cond` or a loop declares it only reads."""
    try:
        return operation.get_attr("_read_only_resource_inputs")
    except ValueError:
        return ()
