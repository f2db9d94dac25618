"""The one place that wraps a model's methods. It turns their calls into events for plugins.

A plugin is one feature's set of hooks. plugins.py lists them.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import keras
import tensorflow as tf

from tf_fusedopt import _contexts
from tf_fusedopt._compat import keras_internals
from tf_fusedopt._distributed.communicator import MakeFunction, Step
from tf_fusedopt._keras.fit import Fit

Method = Callable[..., Any]
Tree = dict[str, Any]
_ATTRIBUTE = "_fusedopt_adapter"
_READ_THE_WEIGHTS = (
    "evaluate",
    "predict",
    "test_on_batch",
    "predict_on_batch",
    "save",
    "save_weights",
    "export",
)


class Plugin:
    """The hooks of one feature in one model. By default each does nothing.

    An event whose first argument is `proceed` wraps Keras's own work, and must call `proceed`.
    """

    def __init__(self, model: keras.Model) -> None:
        self.model = model

    def on_compile(self) -> None:
        """Called after each `compile` of a model that has this plugin."""

    def on_fit_begin(self, fit: Fit) -> None:
        """Called once `fit` has built the model, before any callback's `on_train_begin`."""

    def before_training(self, fit: Fit | None) -> None:
        """Called at the start of `fit`, and before each `train_on_batch`."""

    def reading_weights(self, is_validation: bool) -> contextlib.AbstractContextManager[None]:
        """Returns a context that is entered around a call that evaluates, predicts or saves."""
        return contextlib.nullcontext()

    def batch_to_build_on(self, epochs: keras_internals.Epochs) -> Any:
        """Returns the batch that `fit` or `evaluate` builds the model on. None lets Keras pick."""
        return None

    def make_train_function(self, proceed: MakeFunction, step: Step) -> Method:
        return proceed(step)

    def make_test_function(self, proceed: MakeFunction, step: Step) -> Method:
        return proceed(step)

    def making_predict_function(self) -> contextlib.AbstractContextManager[None]:
        return contextlib.nullcontext()

    def predict_step(self, proceed: Step, data: Any) -> Any:
        return proceed(data)

    def compute_loss(self, proceed: Callable[[], tf.Tensor | None]) -> tf.Tensor | None:
        return proceed()

    def get_compile_config(self, proceed: Callable[[], Any]) -> Any:
        return proceed()

    def get_state_tree(self, proceed: Callable[[str], Tree], value_format: str) -> Tree:
        return proceed(value_format)

    def set_state_tree(self, proceed: Callable[[Tree], None], tree: Tree) -> None:
        proceed(tree)


AnyPlugin = TypeVar("AnyPlugin", bound=Plugin)


class ModelAdapter:
    """Wraps the methods of one model instance. Its class and other models stay unchanged."""

    def __init__(self, model: keras.Model, plugins: Iterable[type[Plugin]]) -> None:
        """Each event reaches the plugins in this order, so the first wraps the others."""
        self._model, self._plugins = model, [plugin(model) for plugin in plugins]
        self._fit: Fit | None = None
        vars(model)[_ATTRIBUTE] = self
        keras_internals.hook_first_batch(model, self._on_first_batch)
        self._wrap("make_train_function", self._make_train_function)
        self._wrap("make_test_function", self._make_test_function)
        self._wrap("make_predict_function", self._make_predict_function)
        self._wrap("predict_step", self._predict_step)
        self._wrap("compute_loss", self._compute_loss)
        self._wrap("get_compile_config", self._get_compile_config)
        self._wrap("get_state_tree", self._get_state_tree)
        self._wrap("set_state_tree", self._set_state_tree)
        for name in _READ_THE_WEIGHTS:
            self._wrap(name, self._read_weights)

    @staticmethod
    def of(model: keras.Model) -> ModelAdapter | None:
        return vars(model).get(_ATTRIBUTE)

    def plugin(self, cls: type[AnyPlugin]) -> AnyPlugin:
        return next(plugin for plugin in self._plugins if isinstance(plugin, cls))

    def on_compile(self) -> None:
        for plugin in self._plugins:
            plugin.on_compile()

    def fit(self, keras_fit: Method, arguments: dict[str, Any]) -> Any:
        fit = Fit(self._model, arguments)
        # A callback may call `fit` on the same model.
        with _contexts.overridden(self, _fit=fit), fit.on_exit:
            return keras_fit(self._model, **arguments | {"callbacks": fit.callbacks})

    def _wrap(self, name: str, wrapper: Method) -> None:
        method = getattr(self._model, name)
        vars(self._model)[name] = functools.wraps(method)(functools.partial(wrapper, method))

    def _through_plugins(self, event: str, innermost: Method) -> Method:
        """Nests the plugins' hooks named `event` around `innermost`, the first plugin outermost."""
        for plugin in reversed(self._plugins):
            if getattr(type(plugin), event) is not getattr(Plugin, event):
                innermost = functools.partial(getattr(plugin, event), innermost)
        return innermost

    def _on_first_batch(self, epochs: keras_internals.Epochs, build: Method) -> None:
        batches = (plugin.batch_to_build_on(epochs) for plugin in self._plugins)
        build(next((batch for batch in batches if batch is not None), None))
        if (fit := self._fit) and not fit.has_begun:
            fit.begin(epochs)
            for plugin in self._plugins:
                plugin.on_fit_begin(fit)

    def _make_train_function(self, method: Method, force: bool = False) -> Any:
        for plugin in self._plugins:
            plugin.before_training(self._fit)
        return self._make_function("train", method, force)

    def _make_test_function(self, method: Method, force: bool = False) -> Any:
        return self._make_function("test", method, force)

    def _make_function(self, mode: str, method: Method, force: bool) -> Any:
        model, function_name, step_name = self._model, f"{mode}_function", f"{mode}_step"
        if getattr(model, function_name) is not None and not force:
            return method()

        def make(step: Step) -> Method:
            """Has Keras make its function around `step`, in place of the model's own step."""
            setattr(model, function_name, None)
            with _contexts.overridden(model, **{step_name: step}):
                method()
            return getattr(model, function_name)

        function = self._through_plugins(f"make_{function_name}", make)(getattr(model, step_name))
        setattr(model, function_name, function)
        return function

    def _make_predict_function(self, method: Method, /, *arguments: Any, **options: Any) -> Any:
        with _entered(plugin.making_predict_function() for plugin in self._plugins):
            return method(*arguments, **options)

    def _predict_step(self, method: Step, data: Any) -> Any:
        return self._through_plugins("predict_step", method)(data)

    def _compute_loss(self, method: Method, /, *arguments: Any, **options: Any) -> Any:
        return self._through_plugins("compute_loss", lambda: method(*arguments, **options))()

    def _get_compile_config(self, method: Method) -> Any:
        return self._through_plugins("get_compile_config", method)()

    def _get_state_tree(self, method: Method, value_format: str = "backend_tensor") -> Tree:
        return self._through_plugins("get_state_tree", method)(value_format)

    def _set_state_tree(self, method: Method, state_tree: Tree) -> None:
        self._through_plugins("set_state_tree", method)(state_tree)

    def _read_weights(self, method: Method, /, *arguments: Any, **options: Any) -> Any:
        # When `fit` validates, it passes its own callback list to `evaluate`.
        is_validation = self._fit is not None and options.get("callbacks") is self._fit.callbacks
        with _entered(plugin.reading_weights(is_validation) for plugin in self._plugins):
            return method(*arguments, **options)


def _entered(contexts: Iterable[contextlib.AbstractContextManager[None]]) -> contextlib.ExitStack:
    with contextlib.ExitStack() as stack:
        for context in contexts:
            stack.enter_context(context)
        return stack.pop_all()
