"""Tells a model's fused optimizers when it saves or loads its state, and when it trains.

It talks to their `Engine`s, the objects that hold their state. A state tree is the nested dict of
`model.get_state_tree`.
"""

from __future__ import annotations

import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from tf_fusedopt import _contexts
from tf_fusedopt._compat import keras_internals, saving_internals
from tf_fusedopt._core import selector
from tf_fusedopt._core.any_optimizer import engines_in, is_fused, may_hold_fused
from tf_fusedopt._core.engine import Engine, RunningFit
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.adapter import Plugin, Tree
from tf_fusedopt._keras.fit import Fit
from tf_fusedopt._saving import keras_lists
from tf_fusedopt._state.specs import Saved

_OPTIMIZER = "optimizer_variables"  # The optimizer's key in a state tree.


class Resuming(Plugin):
    def on_compile(self) -> None:
        for engine in engines_in(self.model.optimizer):
            engine.model = weakref.ref(self.model)
        for optimizer in keras_internals.optimizers_in(self.model.optimizer):
            if engines_in(optimizer) and not is_fused(optimizer):
                saving_internals.hook_checkpoints_of_wrapper(optimizer)

    def on_fit_begin(self, fit: Fit) -> None:
        """State loaded before the build is applied if this `fit` has `initial_epoch > 0`."""
        model = self.model
        # A `MultiOptimizer` whose map is a function shows its inner optimizers only once built.
        has_hidden_parts = may_hold_fused(model.optimizer) and not engines_in(model.optimizer)
        if (
            has_hidden_parts
            and model_optimizers.has_single_optimizer(model)
            and model_optimizers.has_all_weights(model)
        ):
            model_optimizers.build(model.optimizer, model.trainable_weights)
        for engine in model_optimizers.engines_of(model):
            fit.on_train_end.callback(_end_fit, engine, outer=engine.fit)
            engine.fit = fit
            _begin_training(engine)
            engine.weight_tracker.forget()

    def before_training(self, fit: Fit | None) -> None:
        for engine in engines_in(self.model.optimizer):
            _begin_training(engine)

    def get_compile_config(self, proceed: Callable[[], Any]) -> Any:
        # Tells the code that serializes the optimizer which model its variables belong to.
        with _contexts.setting(selector.described_model, self.model):
            return proceed()

    def get_state_tree(self, proceed: Callable[[str], Tree], value_format: str) -> Tree:
        for engine in engines_in(self.model.optimizer):
            engine.restore.build_to_resume()
        tree = proceed(value_format)
        for engine in engines_in(self.model.optimizer):
            for _, variable, tensor in keras_lists.listed_in(engine.live_state(), for_tree=True):
                # Keras misses these tensors, as they are not in `optimizer.variables`.
                if tensor.spec.saved is Saved.IN_TREES:
                    value = variable.numpy() if value_format == "numpy_array" else variable.value
                    _insert(tree[_OPTIMIZER], variable.path, value)
        return tree

    def set_state_tree(self, proceed: Callable[[Tree], None], tree: Tree) -> None:
        optimizer, values = self.model.optimizer, dict(_leaves(tree.get(_OPTIMIZER, {})))
        if not (values and engines_in(optimizer)):
            proceed(tree)
            return
        # Keras would silently drop the values of variables that an unbuilt optimizer lacks.
        if not optimizer.built and len(values) > len(optimizer.variables):
            if not model_optimizers.has_all_weights(self.model):
                raise ValueError(
                    "`set_state_tree` needs a built model. Call the model on a batch, or call its "
                    "`build`, first."
                )
            optimizer.build(self.model.trainable_weights)
        plans, for_keras = [], dict(values)
        for engine in engines_in(optimizer):
            plan, taken = keras_lists.plan_tree(engine.optimizer.name, engine.live_state(), values)
            plans.append(plan)
            for_keras = {path: value for path, value in for_keras.items() if path not in taken}
        for engine in engines_in(optimizer):
            engine.restore.forget()
        proceed({**tree, _OPTIMIZER: for_keras})
        for plan in plans:
            plan.run()


def _begin_training(engine: Engine) -> None:
    engine.weight_tracker.follow()  # Resets state, such as a master weight, of replaced weights.
    engine.begin_run()  # Hyperparameters that are assigned from now on count as state.
    engine.restore.settle()  # Keeps or drops the state that was loaded before the build.
    engine.restore.build_to_resume()  # Callbacks, such as a broadcast, then find all state.


def _end_fit(engine: Engine, outer: RunningFit | None) -> None:
    """Runs before `EarlyStopping` restores the best weights. `outer` is any enclosing `fit`."""
    engine.fit = outer
    if outer is None:
        # Remembers the weights, so that the next `fit` sees changes by `assign` or a checkpoint.
        engine.weight_tracker.note()


def _leaves(tree: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, Any]]:
    for name, value in tree.items():
        if isinstance(value, dict):
            yield from _leaves(value, f"{prefix}{name}/")
        else:
            yield prefix + name, value


def _insert(tree: Tree, path: str, value: Any) -> None:
    *scopes, name = path.split("/")
    for scope in scopes:
        tree = tree.setdefault(scope, {})
    tree[name] = value
