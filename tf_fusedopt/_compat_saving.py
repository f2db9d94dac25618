"""The private names of Keras's files and TensorFlow's checkpoints. See tests/test_compat.py."""

from __future__ import annotations

import contextlib
import functools
import inspect
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextvars import ContextVar
from posixpath import join
from typing import Any

import keras
import tensorflow as tf
from keras.src.saving import saving_lib
from tensorflow.python.checkpoint import restore

from tf_fusedopt import _compat, _context

POSITIONAL, TRAINED, NAMED = "_variables", "_trainable_variables", "_fused_state"
_OURS = (POSITIONAL, TRAINED, NAMED, "_model_variables_moving_average")
_WRAPPED, _BESIDE = "inner_optimizer", "fused_state"
_spare_ids = itertools.count(-1, -1)


# Keras's walk over a model and all that it holds, which saves or loads each of them.
Walk = Callable[[], None]
# Walks without loading. Takes what to call with the store of each optimizer, and which layers
# hold any of those.
DryRun = Callable[[Callable[[Any, Any], None], Callable[[keras.Layer], bool]], None]

_root: ContextVar[Any] = ContextVar("root", default=None)  # Of the walk that is running.
_keras_save, _keras_load = saving_lib._save_state, saving_lib._load_state


def model_in_file() -> keras.Layer | None:
    """The one that Keras is saving or loading. It does not tell the optimizers that it holds."""
    root = _root.get()
    return root if isinstance(root, keras.Layer) else None


def hook_files(on_load: Callable[[Any, Walk, DryRun], None]) -> None:
    """Keras then loads any weights file by `on_load(root, walk, dry_run)`."""

    def save(saveable: Any, *arguments: Any, **options: Any) -> None:
        with _walking(saveable):
            _keras_save(saveable, *arguments, **options)

    def load(saveable: Any, *arguments: Any, **options: Any) -> None:
        walk = functools.partial(_keras_load, saveable, *arguments, **options)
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
    look: Callable[[Any, Any], None],
    holds_any: Callable[[keras.Layer], bool],
) -> None:
    errors: list[Exception] = []

    def load_own_variables(saveable: Any, store: Any) -> None:
        try:
            look(saveable, store)
        except Exception as error:  # Keras would try it again under another name, and forget.
            errors.append(error)

    def visit(saveable: Any, walk: Walk) -> None:
        if not isinstance(saveable, keras.Layer) or holds_any(saveable):
            own = functools.partial(load_own_variables, saveable)
            with _compat.overridden(saveable, load_own_variables=own):
                walk()

    given = inspect.signature(_keras_load).bind(*walk.args, **walk.keywords).arguments
    root, store, skipped = given["saveable"], given["weights_store"], given.get("visited_saveables")
    bare = functools.partial(
        _keras_load,
        root,
        store,
        assets_store=None,
        inner_path="",
        visited_saveables=set(skipped or ()),
        failed_saveables=set(),
        error_msgs={},
    )
    with _context.setting(_visit, visit):
        visit(root, bare)
    if errors:
        raise errors[0]


def _walking(saveable: Any) -> contextlib.AbstractContextManager[None]:
    return _context.setting(_root, saveable if _root.get() is None else _root.get())


def entry_to_write(store: Any) -> Any:
    """Opens a second entry, beside the one that Keras counts the keys of. A dict has only one."""
    path = getattr(store, "_h5_entry_path", None)
    return store if path is None else store.make(join(path, _BESIDE))


def opened(store: Any, path: str) -> list[str]:
    """Opens `store` at that entry, and returns its keys."""
    # Before Keras 3.14.1, a store in shards opens the wrong one unless `keys` follows `get`.
    store.keys()
    return list(store.get(path).keys())


class Entries:
    """An optimizer's two entries in a weights file that is open for reading."""

    def __init__(self, store: Any, path: str | None = None) -> None:
        self._store = store
        self._path = getattr(store, "_h5_entry_path", None) if path is None else path

    def readers(self, beside: bool) -> dict[str, Callable[[], Any]]:
        if self._path is None:
            return {key: functools.partial(self._store.__getitem__, key) for key in self._store}
        path = join(self._path, _BESIDE) if beside else self._path
        return {key: functools.partial(self._read, path, key) for key in opened(self._store, path)}

    def is_of_wrapper(self) -> bool:
        return self._path is None or Entries(self._store, join(self._path, _WRAPPED))._exists()

    def innermost(self) -> Entries:
        """Those of the optimizer proper, whether or not it was saved inside a wrapper."""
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

    @_compat.unchecked_numerics()
    def _serialize_to_tensors(self) -> dict[str, tf.Tensor]:
        value = self._read()
        with tf.device("CPU:0"):
            return {_compat.VALUE: tf.identity(value)}

    def _restore_from_tensors(self, restored_tensors: Any) -> None:
        raise NotImplementedError("A `Restoration` reads it.")

    def _copy_trackable_to_cpu(self, object_map: Any) -> None:
        _compat.copy_for_async_checkpoint(self, self._read, object_map)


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
        """The variables that have received the saved ones' values. None where none has."""
        return list(map(self._checkpoint.object_by_proto_id.get, self._children(TRAINED).values()))

    def restore_trained(self, variables: Mapping[int, Any]) -> None:
        """For those that only the optimizer leads to. The keys are their saved indices."""
        for index, number in enumerate(self._children(TRAINED).values()):
            if index in variables and number not in self._checkpoint.object_by_proto_id:
                self._position.create_child_position(number).restore(variables[index])

    def count_as_restored(self, objects: Iterable[Any]) -> None:
        """For `assert_consumed`: all that was saved is used, and these have their values."""
        checkpoint, optimizer = self._checkpoint, self._position.trackable
        for number in (*self._children(POSITIONAL).values(), *self._children(NAMED).values()):
            checkpoint.object_by_proto_id.setdefault(number, optimizer)
            checkpoint.matched_proto_ids.add(number)
        checkpoint.matched_proto_ids.update(e.node_id for e in self._position.object_proto.children)
        checkpoint.object_by_proto_id.update(zip(_spare_ids, objects, strict=False))

    def around_the_rest(self, before: Callable[[], Any], after: Callable[[Any], None]) -> None:
        """`before` runs when all objects are matched and no variable has changed yet."""
        original, pending = self._checkpoint.restore_saveables, [True]

        def restore_saveables(*arguments: Any, **options: Any) -> Any:
            if not pending:
                return original(*arguments, **options)
            pending.clear()
            for name in _OURS:
                self._position.trackable._deferred_dependencies.pop(name, None)
            prepared, operations = before(), original(*arguments, **options)
            after(prepared)
            return operations

        self._checkpoint.restore_saveables = restore_saveables

    def _node(self, number: int) -> Any:
        return self._checkpoint.object_graph_proto.nodes[number]

    def _children(self, group: str) -> dict[str, int]:
        found = (each for each in self._position.object_proto.children if each.local_name == group)
        return {c.local_name: c.node_id for e in found for c in self._node(e.node_id).children}


class CheckpointedOptimizer(_compat.KerasOptimizer):
    """Decides what a checkpoint holds of it, and reads that itself.

    TensorFlow would match its state by position, and only where the shapes and dtypes agree.
    """

    def _state_in_checkpoint(self, is_exported: bool) -> Mapping[str, Any]:
        raise NotImplementedError

    def _restore(self, restoration: Restoration) -> None:
        raise NotImplementedError

    def _trackable_children(self, save_type: Any = "checkpoint", **options: Any) -> dict[str, Any]:
        children = super()._trackable_children(save_type, **options)
        return {**children, **self._state_in_checkpoint(save_type == "savedmodel")}

    def _lookup_dependency(self, name: str, *cached: Any) -> Any:
        is_ours = cached and name in _OURS
        asking = _compat.callers(restore._queue_children_for_restoration) if is_ours else ()
        if not asking:
            return super()._lookup_dependency(name, *cached)
        if name == POSITIONAL:
            self._restore(Restoration(asking[0]["checkpoint_position"]))
        return None


def fit_to_checkpoints(wrapper: keras.optimizers.Optimizer) -> None:
    """TensorFlow would reach the model's weights through the wrapper too, and there by position.

    It would also miss the optimizers of a `MultiOptimizer`, which lie in a list.
    """

    def lookup(name: str, *cached: Any) -> Any:
        is_hidden = cached and name == TRAINED
        return None if is_hidden else type(wrapper)._lookup_dependency(wrapper, name, *cached)

    def children(*arguments: Any, **options: Any) -> dict[str, Any]:
        parts = () if hasattr(wrapper, _WRAPPED) else _compat.wrapped_by(wrapper)
        inner = {f"optimizer_{i}": each for i, each in enumerate(parts)}
        return type(wrapper)._trackable_children(wrapper, *arguments, **options) | inner

    vars(wrapper).update(_lookup_dependency=lookup, _trackable_children=children)


def own_variables(wrapper: keras.optimizers.Optimizer) -> list[keras.Variable]:
    return list(wrapper._variables)


def attributes_of(layer: keras.Layer) -> Iterator[tuple[str, Any]]:
    """In the order in which a weights file takes them. Its private list of layers comes last."""
    found = {name: each for name, each in vars(layer).items() if not name.startswith("_self_")}
    if isinstance(layer, keras.Sequential | keras.Function):
        yield "layers", layer.layers
    elif isinstance(layer, keras.Model):
        found["layers"] = layer.layers
    for name in sorted(found, key=lambda name: (name == "_layers", name[0] == "_", name)):
        yield name, found[name]


def own_weights(layer: keras.Layer) -> list[keras.Variable]:
    return [*layer._trainable_variables, *layer._non_trainable_variables]
