"""What a compiled model tells its fused optimizers about saving, loading and the start of `fit`."""

from __future__ import annotations

import weakref
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat, _compat_saving
from tf_fusedopt._distribution.optimizers import fused_in
from tf_fusedopt._fit import hooks
from tf_fusedopt._optimizer import selector
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._state import listing


class _Refusal(BaseException):
    """Keras catches any `Exception` of one object, and goes on to load the others."""


def attach(model: keras.Model) -> None:
    """After each `compile`."""
    for each in _compat.optimizers_in(model.optimizer):
        if isinstance(each, FusedOptimizer):
            each._keeper.model = weakref.ref(model)
        elif fused_in(each):
            _compat_saving.fit_to_checkpoints(each)
    hooks.around(model, "make_train_function", _make_train_function)
    hooks.around(model, "load_weights", _load_weights)
    hooks.around(model, "get_compile_config", _get_compile_config)
    hooks.around(model, "get_state_tree", _get_state_tree)
    hooks.around(model, "set_state_tree", _set_state_tree)


def _make_train_function(model: keras.Model, make: Any, *arguments: Any, **options: Any) -> Any:
    """`fit` calls it just before its callbacks begin, and `train_on_batch` before each step."""
    for each in fused_in(model.optimizer):
        each._begin_run()
        each._keeper.settle()
        each._keeper.build_to_resume()  # Callbacks, such as a broadcast, then find all state.
    return make(*arguments, **options)


def _load_weights(model: keras.Model, load: Any, *arguments: Any, **options: Any) -> Any:
    """Checks the optimizer's state first, so that a damaged file changes no weight."""
    optimizer = getattr(model, "optimizer", None)
    inner, load_own = getattr(optimizer, "inner_optimizer", optimizer), model.load_own_variables
    is_skipped = any(each in (optimizer, inner) for each in options.get("objects_to_skip") or ())
    if not isinstance(inner, FusedOptimizer) or is_skipped:
        return load(*arguments, **options)

    def load_own_variables(store: Any) -> None:
        try:
            inner._keeper.check(_compat_saving.Entries(store, "optimizer"))
        except ValueError as error:
            raise _Refusal(error) from None
        _compat_saving.opened(store, "")  # Back to the model's own entry.
        load_own(store)

    try:
        with _compat.overridden(model, load_own_variables=load_own_variables):
            return load(*arguments, **options)
    except _Refusal as refusal:
        raise ValueError(
            f"{refusal} Nothing was loaded. To take the weights alone, load them before `compile`."
        ) from None
    finally:
        inner._keeper.end_load()


def _get_compile_config(model: keras.Model, get: Any) -> Any:
    with hooks.setting(selector.described_model, model):
        return get()


def _get_state_tree(model: keras.Model, get: Any, *arguments: Any, **options: Any) -> Any:
    for each in fused_in(model.optimizer):
        each._keeper.build_to_resume()
    with hooks.setting(listing.is_for_tree, True):
        return get(*arguments, **options)


def _set_state_tree(model: keras.Model, set_: Any, state_tree: Any) -> None:
    if (fused := fused_in(model.optimizer)) and (given := state_tree.get("optimizer_variables")):
        for each in fused:
            each._keeper.forget()
        # Keras drops without a word what an unbuilt optimizer does not list yet.
        if not model.optimizer.built and len(tf.nest.flatten(given)) > len(
            model.optimizer.variables
        ):
            model.optimizer.build(model.trainable_weights)
    with hooks.setting(listing.is_for_tree, True):
        set_(state_tree)
