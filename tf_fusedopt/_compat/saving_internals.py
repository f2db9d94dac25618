"""Hooks into the private code that saves and loads Keras's files and TensorFlow's checkpoints.

Both match an optimizer's state by position. The hooks let an optimizer store more beside it, and
read its state itself. A "store" is Keras's dict-like view of a weights file.
"""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextvars import ContextVar
from posixpath import join
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving import saving_lib

from tf_fusedopt import _contexts
from tf_fusedopt._compat import keras_internals, tf_internals
from tf_fusedopt._compat.names import require

# An optimizer's children in a `tf.train.Checkpoint`: its state by position, the variables that it
# trains, and our extra state by name.
POSITIONAL, TRAINED, NAMED = "_variables", "_trainable_variables", "_fused_state"
# The children that we hide from TensorFlow's restore. The last is in checkpoints of earlier
# releases, which have the moving averages twice.
_OURS = {POSITIONAL, TRAINED, NAMED, "_model_variables_moving_average"}
# Names in a weights file: a wrapper's inner optimizer, and the group of our extra state.
_WRAPPED, _BESIDE = "inner_optimizer", "fused_state"
# Negative ids, which no saved node has, for marking further objects as restored.
_spare_ids = itertools.count(-1, -1)


# Keras's walk over a model and all that it holds, which saves or loads each of them.
Walk = Callable[[], None]
# A walk that loads nothing. Its arguments are a function to call with each object and its store,
# and a test of whether a layer holds an optimizer. Other layers are skipped.
DryRun = Callable[[Callable[[Any, Any], None], Callable[[keras.Layer], bool]], None]

_root: ContextVar[Any] = ContextVar("root", default=None)  # The current walk's root.
require("saving.saving_lib", "_load_state", "_save_state")  # Importing the package hooks them.
_keras_save, _keras_load = saving_lib._save_state, saving_lib._load_state


def model_in_file() -> keras.Layer | None:
    """The model that Keras is saving or loading. Keras does not pass it to the optimizers."""
    root = _root.get()
    return root if isinstance(root, keras.Layer) else None


def hook_files(
    on_load: Callable[[Any, Walk, DryRun], None], methods_for: Callable[[Any], Mapping[str, Any]]
) -> None:
    """Makes Keras load every weights file by calling `on_load(root, walk, dry_run)`.

    While Keras saves or loads an object, the methods from `methods_for(object)` override its own.
    """

    def save(saveable: Any, *args: Any, **kwargs: Any) -> None:
        with _walking(saveable), _contexts.overridden(saveable, **methods_for(saveable)):
            _keras_save(saveable, *args, **kwargs)

    def load(saveable: Any, *args: Any, **kwargs: Any) -> None:
        walk = functools.partial(_keras_load, saveable, *args, **kwargs)
        with _contexts.overridden(saveable, **methods_for(saveable)):
            if _root.get() is not None:
                _visit.get()(saveable, walk)
                return
            with _walking(saveable):
                on_load(saveable, walk, functools.partial(_dry_run, walk))

    saving_lib._save_state, saving_lib._load_state = save, load


_visit: ContextVar[Callable[[Any, Walk], None]] = ContextVar(
    "visit", default=lambda saveable, walk: walk()
)


def _dry_run(
    walk: functools.partial[None],
    check: Callable[[Any, Any], None],
    holds_optimizer: Callable[[keras.Layer], bool],
) -> None:
    errors: list[Exception] = []

    def load_own_variables(saveable: Any, store: Any) -> None:
        try:
            check(saveable, store)
        except Exception as error:
            # Raised after the walk. Keras would catch it, retry under another name, and lose it.
            errors.append(error)

    def visit(saveable: Any, walk: Walk) -> None:
        if not isinstance(saveable, keras.Layer) or holds_optimizer(saveable):
            inspect_store = functools.partial(load_own_variables, saveable)
            with _contexts.overridden(saveable, load_own_variables=inspect_store):
                walk()

    arguments = inspect.signature(_keras_load).bind(*walk.args, **walk.keywords).arguments
    root, store, skipped = (
        arguments["saveable"],
        arguments["weights_store"],
        arguments.get("visited_saveables"),
    )
    walk_without_assets = functools.partial(
        _keras_load,
        root,
        store,
        assets_store=None,
        inner_path="",
        visited_saveables=set(skipped or ()),
        failed_saveables=set(),
        error_msgs={},
    )
    with _contexts.setting(_visit, visit):
        visit(root, walk_without_assets)
    if errors:
        raise errors[0]


def _walking(saveable: Any) -> contextlib.AbstractContextManager[None]:
    return _contexts.setting(_root, saveable if _root.get() is None else _root.get())


def entry_to_write(store: Any) -> Any:
    """Returns where to write our extra state: a second HDF5 group, or `store` if it is a dict.

    The optimizer's own group will not do, as Keras checks its number of keys.
    """
    require("saving.saving_lib", "_h5_entry_path")
    path = getattr(store, "_h5_entry_path", None)
    return store if path is None else store.make(join(path, _BESIDE))


def opened(store: Any, path: str) -> list[str]:
    """Opens `store` at the group `path`, and returns its keys."""
    # Before Keras 3.14.1, a sharded store opens the wrong shard unless `keys` follows each `get`.
    store.keys()
    return list(store.get(path).keys())


class Entries:
    """An optimizer's two HDF5 groups in an open weights file: Keras's, and ours beside it."""

    def __init__(self, store: Any, path: str | None = None) -> None:
        require("saving.saving_lib", "_h5_entry_path")
        self._store = store
        self._path = getattr(store, "_h5_entry_path", None) if path is None else path

    def readers(self, beside: bool) -> dict[str, Callable[[], Any]]:
        """A function that reads each array, by key: in our group if `beside`, else in Keras's."""
        if self._path is None:
            return {key: functools.partial(self._store.__getitem__, key) for key in self._store}
        path = join(self._path, _BESIDE) if beside else self._path
        return {key: functools.partial(self._read, path, key) for key in opened(self._store, path)}

    def is_of_wrapper(self) -> bool:
        return self._path is None or Entries(self._store, join(self._path, _WRAPPED))._exists()

    def innermost(self) -> Entries:
        """The groups of the inner optimizer, whether or not it was saved inside a wrapper."""
        if self._path is not None and self.is_of_wrapper():
            return Entries(self._store, join(self._path, _WRAPPED))
        if self._path is not None and not self._exists():
            return Entries(self._store, self._path.removesuffix(_WRAPPED).removesuffix("/"))
        return self

    def _exists(self) -> bool:
        return bool(self.readers(beside=True) or self.readers(beside=False))

    def _read(self, path: str, key: str) -> Any:
        if self._store._h5_entry_path != path:
            opened(self._store, path)
        return self._store[key]


class Leaf(tf.__internal__.tracking.Trackable):
    """Stands for a variable in a checkpoint that is being written."""

    def __init__(self, read: Callable[[], Any]) -> None:
        self._read = read

    @tf_internals.unchecked_numerics()
    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        value = self._read()
        with tf.device("CPU:0"):
            return {tf_internals.VALUE: tf.identity(value)}

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        raise NotImplementedError(
            "This object only writes optimizer state to a checkpoint. Restore the optimizer itself."
        )

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        tf_internals.copy_for_async_checkpoint(self, self._read, object_map)


class Restoration:
    """An optimizer's part of a `tf.train.Checkpoint` that TensorFlow is restoring."""

    def __init__(self, position: Any) -> None:
        self._checkpoint, self._position = position.checkpoint, position
        self._reader = tf.train.load_checkpoint(self._checkpoint.save_path_string)

    def readers(self, group: str) -> dict[str, Callable[[], Any]]:
        nodes = {name: self._node(number) for name, number in self._children(group).items()}
        return {
            name: functools.partial(self._reader.get_tensor, node.attributes[0].checkpoint_key)
            for name, node in nodes.items()
            if node.attributes
        }

    def trained(self) -> list[Any]:
        """The variable that each saved trainable variable was restored into, or None."""
        return list(map(self._checkpoint.object_by_proto_id.get, self._children(TRAINED).values()))

    def restore_trained(self, variables: Mapping[int, Any]) -> None:
        """Restores variables reachable only through the optimizer. Keys are saved indices."""
        for index, number in enumerate(self._children(TRAINED).values()):
            if index in variables and number not in self._checkpoint.object_by_proto_id:
                self._position.create_child_position(number).restore(variables[index])

    def count_as_restored(self, objects: Iterable[Any]) -> None:
        """Marks the saved state as used and `objects` as restored, so `assert_consumed` passes."""
        checkpoint, optimizer = self._checkpoint, self._position.trackable
        for number in (*self._children(POSITIONAL).values(), *self._children(NAMED).values()):
            checkpoint.object_by_proto_id.setdefault(number, optimizer)
            checkpoint.matched_proto_ids.add(number)
        checkpoint.matched_proto_ids.update(
            edge.node_id for edge in self._position.object_proto.children
        )
        checkpoint.object_by_proto_id.update(zip(_spare_ids, objects, strict=False))

    def around_the_rest(self, before: Callable[[], Any], after: Callable[[Any], None]) -> None:
        """Runs `before` and `after` around TensorFlow's restore of the other variables.

        `before` runs when all objects are matched and no variable has changed yet. `after` gets its
        result.
        """
        original, pending = self._checkpoint.restore_saveables, [True]

        def restore_saveables(*arguments: Any, **options: Any) -> Any:
            if not pending:
                return original(*arguments, **options)
            pending.clear()
            for name in _OURS - {POSITIONAL}:
                self._position.trackable._deferred_dependencies.pop(name, None)
            prepared, operations = before(), original(*arguments, **options)
            after(prepared)
            return operations

        self._checkpoint.restore_saveables = restore_saveables

    def _node(self, number: int) -> Any:
        return self._checkpoint.object_graph_proto.nodes[number]

    def _children(self, group: str) -> dict[str, int]:
        edges = (edge for edge in self._position.object_proto.children if edge.local_name == group)
        return {
            child.local_name: child.node_id
            for edge in edges
            for child in self._node(edge.node_id).children
        }


class _OnRestore:
    """Calls `restore` when TensorFlow's restore reaches the optimizer.

    It poses as the list of deferred dependencies, to which TensorFlow appends a saved child that it
    cannot find. We hide that child, so `append` is called.
    """

    def __init__(self, optimizer: Any, restore: Callable[[Restoration], None]) -> None:
        self._optimizer, self._restore = optimizer, restore

    def append(self, child: Any) -> None:
        nodes = child.checkpoint.object_graph_proto.nodes
        parent = next(
            number
            for number, bound in child.checkpoint.object_by_proto_id.items()
            if bound is self._optimizer
            and any(edge.node_id == child.proto_id for edge in nodes[number].children)
        )
        self._restore(Restoration(child.create_child_position(parent)))


def hook_checkpoints(
    optimizer: keras.optimizers.Optimizer,
    children: Callable[[bool], Mapping[str, Any]],
    restore: Callable[[Restoration], None],
) -> None:
    """Lets an optimizer choose what a `tf.train.Checkpoint` saves of it, and restore that itself.

    TensorFlow would match an optimizer's state by position, and only in equal shapes and dtypes.

    Args:
        optimizer: An optimizer that reads its part of a checkpoint itself.
        children: Returns the objects to save. Its argument is whether this is a SavedModel.
        restore: Is called when TensorFlow comes to the optimizer.
    """
    _replace_children(optimizer, children, hidden=_OURS)
    optimizer._deferred_dependencies[POSITIONAL] = _OnRestore(optimizer, restore)


def hook_checkpoints_of_wrapper(wrapper: keras.optimizers.Optimizer) -> None:
    """Mends what a checkpoint sees of an optimizer that wraps others.

    TensorFlow would restore the model's weights through the wrapper too, and there by position. It
    would also miss the optimizers of a `MultiOptimizer`, which lie in a list.
    """

    def children(is_exported: bool) -> dict[str, Any]:
        parts = () if hasattr(wrapper, _WRAPPED) else keras_internals.wrapped_by(wrapper)
        return {f"optimizer_{number}": part for number, part in enumerate(parts)}

    _replace_children(wrapper, children, hidden={TRAINED})


def _replace_children(
    optimizer: keras.optimizers.Optimizer,
    more_children: Callable[[bool], Mapping[str, Any]],
    hidden: Collection[str],
) -> None:
    """Adds `more_children` to what a checkpoint saves, and keeps `hidden` ones from a restore."""
    require("optimizers.base_optimizer", "_trainable_variables", "_variables")
    cls = type(optimizer)

    def lookup(name: str, *cached: Any) -> Any:
        if cached and name in hidden:  # Only a restore passes a cache.
            return None
        return cls._lookup_dependency(optimizer, name, *cached)

    def children(save_type: Any = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        found = cls._trackable_children(optimizer, save_type, **kwargs)
        return {**found, **more_children(save_type == "savedmodel")}

    vars(optimizer).update(_lookup_dependency=lookup, _trackable_children=children)


def attributes_of(layer: keras.Layer) -> Iterator[tuple[str, Any]]:
    """The layer's attributes in a weights file's order. Its private list of layers comes last."""
    require("layers.layer", "_layers")
    found = {name: value for name, value in vars(layer).items() if not name.startswith("_self_")}
    if isinstance(layer, keras.Sequential | keras.Function):
        yield "layers", layer.layers
    elif isinstance(layer, keras.Model):
        found["layers"] = layer.layers
    for name in sorted(found, key=lambda name: (name == "_layers", name[0] == "_", name)):
        yield name, found[name]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    require("layers.layer", "_non_trainable_variables", "_trainable_variables")
    return [*layer._trainable_variables, *layer._non_trainable_variables]
