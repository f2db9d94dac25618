"""What a compiled model tells its fused optimizers about saving, loading and the start of `fit`."""

from __future__ import annotations

import weakref
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat, _compat_saving, _context
from tf_fusedopt._distribution import held
from tf_fusedopt._distribution.optimizers import fused_in, may_hold_fused
from tf_fusedopt._fit import hooks
from tf_fusedopt._fit.adapter import Fit
from tf_fusedopt._optimizer import selector
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._state import listing


def attach(model: keras.Model) -> None:
    """After each `compile`."""
    for each in _compat.optimizers_in(model.optimizer):
        if isinstance(each, FusedOptimizer):
            each._keeper.model = weakref.ref(model)
        elif fused_in(each):
            _compat_saving.fit_to_checkpoints(each)
    hooks.around(model, "make_train_function", _make_train_function)
    hooks.around(model, "get_compile_config", _get_compile_config)
    hooks.around(model, "get_state_tree", _get_state_tree)
    hooks.around(model, "set_state_tree", _set_state_tree)


def begin(fit: Fit) -> None:
    """State that was loaded before the build resumes if this `fit` has a later first epoch."""
    model = fit.model
    has_hidden_parts = may_hold_fused(model.optimizer) and not fused_in(model.optimizer)
    if has_hidden_parts and held.trains_alone(model) and held.has_all_weights(model):
        held.build(model.optimizer, model.trainable_weights)
    for optimizer in held.fused_of(model):
        keeper = optimizer._keeper
        fit.on_exit.enter_context(_compat.overridden(keeper, first_epoch=lambda: fit.first_epoch))
        _begin_run(optimizer)


def _make_train_function(model: keras.Model, make: Any, *arguments: Any, **options: Any) -> Any:
    """`train_on_batch` calls it before each step."""
    for each in fused_in(model.optimizer):
        _begin_run(each)
    return make(*arguments, **options)


def _begin_run(optimizer: FusedOptimizer) -> None:
    optimizer._follower.follow()
    optimizer._begin_run()
    optimizer._keeper.settle()
    optimizer._keeper.build_to_resume()  # Callbacks, such as a broadcast, then find all state.


def _get_compile_config(model: keras.Model, get: Any) -> Any:
    with _context.setting(selector.described_model, model):
        return get()


def _get_state_tree(model: keras.Model, get: Any, *arguments: Any, **options: Any) -> Any:
    for each in fused_in(model.optimizer):
        each._keeper.build_to_resume()
    with _context.setting(listing.is_for_tree, True):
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
    with _context.setting(listing.is_for_tree, True):
        set_(state_tree)
