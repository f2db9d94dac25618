"""Wraps the private attributes and methods of Keras that we use.

Each function first calls `require`, which raises if the installed Keras lacks a name that it needs.
"""

from __future__ import annotations

import contextlib
import functools
import sys
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, TypeAlias

import keras
import tensorflow as tf

from tf_fusedopt._compat.names import require
from tf_fusedopt._compat.tf_internals import UnmirroredVariable, as_on_one_device
from tf_fusedopt._contexts import overridden

Optimizer: TypeAlias = keras.optimizers.Optimizer
# The first and the last step of one call of `train_function`, and where it takes its batches.
Execution = tuple[int, int, Iterator[Any]]


class KerasBase:
    """Gives access to the private state that Keras's base class keeps for one optimizer."""

    def __init__(self, optimizer: Optimizer) -> None:
        require("optimizers.base_optimizer", "_learning_rate", "_trainable_variables", "_variables")
        require("backend.tensorflow.optimizer", "_var_key")
        self.optimizer = optimizer

    @property
    def micro_step(self) -> keras.Variable:
        """The counter of all steps, including those that only accumulate gradients."""
        return self.optimizer._variables[0]

    @property
    def learning_rate_source(self) -> Any:
        """A Keras variable, a schedule or a callable."""
        return self.optimizer._learning_rate

    def key_of(self, variable: Any) -> Hashable:
        """Returns a key that a Keras variable shares with its `tf.Variable` and its replicas."""
        if not isinstance(variable, keras.Variable | tf.Variable):
            raise ValueError(f"Expected a variable, but got {type(variable).__name__}.")
        return self.optimizer._var_key(variable)

    def finish_build(self, trained: Sequence[Any], state: Sequence[keras.Variable]) -> None:
        """Marks the optimizer as built. It is safe to call again after an interrupt."""
        optimizer = self.optimizer
        known = set(map(id, optimizer._variables))
        # Extends once, as TensorFlow compares the whole list with a snapshot at each change.
        optimizer._variables.extend([variable for variable in state if id(variable) not in known])
        # Extends in place, as Keras would track the variables of an assigned list as its state.
        optimizer._trainable_variables.extend(trained[len(optimizer._trainable_variables) :])
        optimizer.built = True


def own_variables(optimizer: Optimizer) -> list[keras.Variable]:
    """The optimizer's variables in order of creation, without those of optimizers it wraps."""
    require("optimizers.base_optimizer", "_variables")
    return list({id(variable): variable for variable in optimizer._variables}.values())


def set_averages(optimizer: Optimizer, averages: Sequence[keras.Variable | None]) -> None:
    """Stores the moving averages where Keras's `SwapEMAWeights` looks for them."""
    require("optimizers.base_optimizer", "_model_variables_moving_average")
    vars(optimizer)["_model_variables_moving_average"] = list(averages)


def averaged_variables(optimizer: Optimizer) -> list[tuple[Any, Any]]:
    """Returns the (variable, moving average) pairs of a built optimizer with `use_ema`."""
    require("optimizers.base_optimizer", "_model_variables_moving_average")
    pairs = zip(
        trained_variables(optimizer), optimizer._model_variables_moving_average, strict=True
    )
    return [(variable, average) for variable, average in pairs if average is not None]


def trained_variables(optimizer: Optimizer) -> list[Any]:
    require("optimizers.base_optimizer", "_trainable_variables")
    return list(optimizer._trainable_variables)


def in_strategy_of(optimizer: Optimizer) -> contextlib.AbstractContextManager[Any]:
    """The scope of the strategy that the optimizer was created under, unless one is open."""
    require("backend.tensorflow.optimizer", "_distribution_strategy")
    is_open = tf.distribute.has_strategy()
    return contextlib.nullcontext() if is_open else optimizer._distribution_strategy.scope()


def micro_step_of(optimizer: Optimizer) -> keras.Variable:
    """Returns the step counter. Unlike `iterations`, it counts steps that only accumulate too."""
    require("optimizers.base_optimizer", "_variables")
    return optimizer._variables[0]


def accumulators_of(optimizer: Optimizer) -> list[keras.Variable]:
    """The gradient accumulators of a built-in Keras optimizer: one per variable, or none."""
    require("optimizers.base_optimizer", "gradient_accumulator")
    state = own_variables(optimizer)
    return [variable for variable in state if variable.name.endswith("_gradient_accumulator")]


def indices_in(optimizer: Optimizer, variables: Iterable[Any]) -> list[int | None]:
    """Each variable's index among those that the optimizer was built for, or None."""
    key_of = KerasBase(optimizer).key_of
    known = {key_of(variable): index for index, variable in enumerate(trained_variables(optimizer))}
    return [known.get(key_of(variable)) for variable in variables]


def copy_exclusions(source: Optimizer, target: Any) -> None:
    """Copies what `exclude_from_weight_decay` has recorded."""
    require(
        "optimizers.base_optimizer",
        "_exclude_from_weight_decay",
        "_exclude_from_weight_decay_pattern",
    )
    for name in ("_exclude_from_weight_decay", "_exclude_from_weight_decay_pattern"):
        if hasattr(source, name):
            setattr(target, name, getattr(source, name))


def leave_gradients_unreduced(optimizer: Optimizer) -> None:
    """Stops a built-in optimizer from summing gradients over replicas, as it does after a clip."""
    require("backend.tensorflow.optimizer", "_all_reduce_sum_gradients")
    vars(optimizer)["_all_reduce_sum_gradients"] = list  # Returns the gradients unchanged.


def register_name(cls: type) -> None:
    """Lets `keras.optimizers.get` find the class by name. It looks only in this private table."""
    require("optimizers", "ALL_OBJECTS_DICT")
    vars(sys.modules[keras.optimizers.get.__module__])["ALL_OBJECTS_DICT"].setdefault(
        cls.__name__, cls
    )


def optimizers_in(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and all that it wraps."""
    return [
        optimizer,
        *(nested for child in wrapped_by(optimizer) for nested in optimizers_in(child)),
    ]


def wrapped_by(optimizer: Optimizer) -> list[Optimizer]:
    """A loss scale's inner optimizer, or the parts of a `MultiOptimizer`."""
    inner = getattr(optimizer, "inner_optimizer", None)
    return list(getattr(optimizer, "optimizers", ())) if inner is None else [inner]


def replace_parts(multi: Optimizer, replacement_of: Callable[[Optimizer], Optimizer]) -> None:
    """Replaces a `MultiOptimizer`'s optimizers, including those that its map adds in `build`."""
    require("optimizers.multi_optimizer", "_inner_optimizers", "_optimizer_map")
    before = list(multi.optimizers)
    after = list(map(replacement_of, before))
    if after != before:
        vars(multi)["_inner_optimizers"] = after
        if isinstance(optimizer_map := multi._optimizer_map, keras.optimizers.OptimizerMap):
            by_pattern = {pattern: replacement_of(part) for pattern, part in optimizer_map.items()}
            default = replacement_of(optimizer_map.default_optimizer)
            vars(multi)["_optimizer_map"] = keras.optimizers.OptimizerMap(default, by_pattern)

    def build(var_list: Sequence[Any]) -> None:
        part_of = multi._optimizer_map

        def replaced_part_of(variable: Any) -> Any:
            part = part_of(variable)
            is_valid = isinstance(part, keras.optimizers.Optimizer)  # Otherwise Keras raises.
            return replacement_of(part) if is_valid else part

        with overridden(multi, _optimizer_map=replaced_part_of):
            type(multi).build(multi, var_list)

    vars(multi)["build"] = build


class KerasSwapEMAWeights(keras.callbacks.SwapEMAWeights):
    """A base for callbacks that swap weights with their moving averages.

    Keras decides when to swap. Subclasses say how.
    """

    def __init__(self, swap_on_epoch: bool) -> None:
        require(
            "callbacks.swap_ema_weights",
            "_ema_weights_in_model",
            "_finalize_ema_values",
            "_swap_variables",
        )
        super().__init__(swap_on_epoch)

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
    """Swaps the training weights back in temporarily, in place of the moving averages.

    With `finalizes`, the averages then become the weights for good, as after the last epoch.
    """
    require("callbacks.swap_ema_weights", "_finalize_ema_values", "_swap_variables")
    swap._swap_variables()
    try:
        yield
    finally:
        swap._swap_variables()
        if finalizes:
            swap._finalize_ema_values()


class Epochs:
    """Wraps the epoch iterator that gives one call of `fit` its batches."""

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator

    @property
    def steps(self) -> int | None:
        return self._iterator.num_batches

    def first_batch(self) -> Any:
        _, _, batches = next(iter(self._iterator))
        return next(batches)

    def shuffle_alike(self, seed_of: Callable[[], int]) -> None:
        """Gives all processes one shuffle order for arrays. Before Keras 3.16, each has its own."""
        require("trainers.data_adapters.array_data_adapter", "ArrayDataAdapter", "_shuffle")
        require("backend.tensorflow.trainer", "_distribute_strategy", "_get_iterator")
        from keras.src.trainers.data_adapters.array_data_adapter import ArrayDataAdapter

        iterator, adapter = self._iterator, self._iterator.data_adapter
        shuffles_per_process = isinstance(adapter, ArrayDataAdapter) and not hasattr(
            adapter, "_tf_shuffle"
        )
        if not (shuffles_per_process and adapter._shuffle):
            return
        with tf.device("CPU:0"):
            seed = UnmirroredVariable([seed_of(), 0], trainable=False, dtype=tf.int64)

        def shuffle(values: tf.Tensor) -> tf.Tensor:
            return tf.random.experimental.stateless_shuffle(values, seed)

        with overridden(tf.random, shuffle=shuffle):
            dataset = adapter.get_tf_dataset()
        distributed = iterator._distribute_strategy.experimental_distribute_dataset(dataset)
        # Each new pass over the data advances the seed, and so gets another order.
        iterator._get_iterator = lambda: (seed.assign_add([0, 1]), distributed)[1]

    def filter(self, change: Callable[[Iterator[Execution]], Iterator[Execution]]) -> None:
        """Passes each epoch through `change`, which runs before any `on_train_batch_begin`."""
        require("trainers.epoch_iterator", "_enumerate_iterator")
        original = self._iterator._enumerate_iterator
        self._iterator._enumerate_iterator = lambda: change(original())

    def end_early(self, unused: Iterable[Any]) -> None:
        """Ends the current epoch.

        With `steps_per_epoch`, the next epoch starts with the `unused` batches. Otherwise it starts
        from the beginning of the data.
        """
        require("trainers.epoch_iterator", "_current_iterator", "_steps_seen")
        iterator = self._iterator
        if iterator.steps_per_epoch:
            iterator._steps_seen -= iterator.steps_per_execution
            iterator._current_iterator = _Resumed(unused, iterator._current_iterator)
            iterator.data_adapter.on_epoch_end()
            return
        with iterator.catch_stop_iteration():
            raise StopIteration

    def after_each(self, action: Callable[[], None]) -> None:
        """Runs `action` after each epoch's last step, even an early one, and before validation."""
        original = self._iterator.catch_stop_iteration

        @contextlib.contextmanager
        def catching() -> Iterator[None]:
            with original():
                yield
            action()

        self._iterator.catch_stop_iteration = catching


class _Resumed(Iterator[Any]):
    """Yields `unused`, then `rest`. Unlike `itertools.chain`, it nests no deeper each epoch."""

    def __init__(self, unused: Iterable[Any], rest: Iterator[Any]) -> None:
        self.unused: list[Any] = [*unused, *getattr(rest, "unused", ())]
        self.rest: Iterator[Any] = getattr(rest, "rest", rest)

    def __next__(self) -> Any:
        return self.unused.pop(0) if self.unused else next(self.rest)


def hook_first_batch(
    model: keras.Model, hook: Callable[[Epochs, Callable[..., None]], None]
) -> None:
    """Makes `fit` and `evaluate` call `hook(epochs, build)` once they have their data iterator.

    `build()` is what Keras does at that point: under a strategy, it builds the model on a batch.
    `build(batch)` does so on the given one.
    """
    require("backend.tensorflow.trainer", "_maybe_symbolic_build")
    keras_build = functools.partial(type(model)._maybe_symbolic_build, model)

    def hooked(iterator: Any = None, data_batch: Any = None) -> None:
        def build(batch: Any = None) -> None:
            if batch is None:
                keras_build(iterator=iterator)
            else:
                keras_build(data_batch=batch)

        if iterator is None:
            keras_build(data_batch=data_batch)
        else:
            hook(Epochs(iterator), build)

    vars(model)["_maybe_symbolic_build"] = hooked


def set_first_epoch(model: keras.Model, epoch: int | None) -> None:
    """Overrides `initial_epoch` of the `fit` that is beginning, as `BackupAndRestore` does."""
    require("backend.tensorflow.trainer", "_initial_epoch")
    model._initial_epoch = epoch


def restored_epoch(model: keras.Model) -> int | None:
    require("backend.tensorflow.trainer", "_initial_epoch")
    return model._initial_epoch


def set_choice_of_xla(model: keras.Model, choice: Any) -> None:
    """Sets a compiled model's `jit_compile` as `compile` would outside any strategy."""
    require("trainers.trainer", "_resolve_auto_jit_compile")
    require("backend.tensorflow.trainer", "_distribute_strategy")
    with overridden(model, _distribute_strategy=None), as_on_one_device():
        model.jit_compile = model._resolve_auto_jit_compile() if choice == "auto" else choice


def without_xla(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    require("trainers.trainer", "_jit_compile")
    return overridden(model, _jit_compile=False)


def all_layers(model: keras.Model) -> list[keras.Layer]:
    require("layers.layer", "_flatten_layers")
    return model._flatten_layers()


def replace_method(name: str, method: Callable[..., Any]) -> None:
    """Replaces a `Model` method in the class that defines it.

    Setting it on `Model` would look like an override, and Keras does not compile a loaded model
    that overrides `compile`.
    """
    owner = next(cls for cls in keras.Model.__mro__ if name in vars(cls))
    setattr(owner, name, method)


def hook_losses(model: keras.Model, hook: Callable[..., tf.Tensor]) -> None:
    """Calls `hook(position, loss, *arguments)` in place of each loss that `compile` was given."""
    require("trainers.trainer", "_compile_loss")
    require("trainers.compile_utils", "_flat_losses")
    compiled = model._compile_loss
    if compiled is None or "build" in vars(compiled):  # There is no loss, or it is hooked already.
        return

    def wrap() -> None:
        for position, flat_loss in enumerate(compiled._flat_losses):
            hooked = functools.partial(hook, position, flat_loss.loss)
            compiled._flat_losses[position] = flat_loss._replace(loss=hooked)

    def build(*arguments: Any, **options: Any) -> None:
        type(compiled).build(compiled, *arguments, **options)
        wrap()

    compiled.build = build
    if compiled.built:
        wrap()


def keeping_added_losses(model: keras.Model) -> contextlib.AbstractContextManager[None]:
    """Keeps a replica's `add_loss` losses while it waits in a collective.

    The other replicas run meanwhile, and use the same lists of the same layers.
    """
    require("layers.layer", "_losses")
    context = tf.distribute.get_replica_context()
    original = context.merge_call

    def merge_call(*arguments: Any, **options: Any) -> Any:
        saved_losses = [(layer._losses, list(layer._losses)) for layer in all_layers(model)]
        result = original(*arguments, **options)
        for listed, losses in saved_losses:
            if listed or losses:
                listed[:] = losses
        return result

    return overridden(context, merge_call=merge_call)


def mask_of(tensor: Any) -> tf.Tensor | None:
    require("backend.common.masking", "_keras_mask")
    return getattr(tensor, "_keras_mask", None)


def masked_weights(sample_weight: Any, mask: tf.Tensor | None) -> tf.Tensor:
    """`sample_weight` times `mask`, broadcast as a loss does it. One of them may be None."""
    require("losses.loss", "apply_mask")
    from keras.src.losses.loss import apply_mask

    return tf.cast(apply_mask(sample_weight, mask, "float32", "sum"), tf.float32)


def with_attached(change: Callable[[tf.Tensor], tf.Tensor], tensor: tf.Tensor) -> tf.Tensor:
    """Applies `change` to the tensor, and to the mask and logits that Keras attaches to it."""
    require("activations.activations", "_keras_logits")
    require("backend.common.masking", "_keras_mask")
    changed = change(tensor)
    if (mask := mask_of(tensor)) is not None:
        # `change` may be a collective, and those do not take bool.
        changed._keras_mask = tf.cast(change(tf.cast(mask, tf.float32)), mask.dtype)
    if (logits := getattr(tensor, "_keras_logits", None)) is not None:
        changed._keras_logits = change(logits)
    return changed


def hook_batch_statistics(hook: Callable[..., tuple[tf.Tensor, tf.Tensor]]) -> None:
    """Makes `BatchNormalization` take its moments from `hook(layer, original, inputs, mask)`."""
    require("layers.normalization.batch_normalization", "_moments")
    original = keras.layers.BatchNormalization._moments

    @functools.wraps(original)
    def moments(layer: Any, inputs: tf.Tensor, mask: tf.Tensor | None) -> Any:
        return hook(layer, functools.partial(original, layer), inputs, mask)

    keras.layers.BatchNormalization._moments = moments
