"""Finds a model's output heads: the kernels from which an output follows with no other between.

It traces the model once, as in training, on inputs of the shapes that it was built for. Walking
back from the outputs, it sees into subclassed models and layers, and finds a tied embedding.
"""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import re
import warnings
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_fusedopt._compat import keras_internals, tf_internals
from tf_fusedopt._graph.index import SHAPE_ONLY, propagate

# The ops that may multiply by a kernel. A loop or a call counts as one product with its kernels.
_PRODUCTS = re.compile("MatMul|Einsum|Conv|RNN|While$|If$|Case$|Call$")
_DTYPES, _MAX_GUESSES = ("float32", "int32", "bool"), 30


class Traced(NamedTuple):
    """Weights, by the `id` of each Keras variable."""

    heads: set[int]
    used: set[int]  # All of at least two axes that an output depends on.


class _Origin(NamedTuple):
    """What a tensor's values come from."""

    has_inputs: bool  # Whether they depend on the model's inputs.
    # If so, the weights of the last products on the way from there. If not, all weights.
    weights: frozenset[int]


def trace(model: keras.Model) -> Traced | None:
    """Returns None if the model cannot be called on symbolic inputs."""
    # The model is the user's code, and its dtypes are guessed, so any error may come.
    with contextlib.suppress(Exception):
        for specs in itertools.islice(_input_specs(model), _MAX_GUESSES):
            with contextlib.suppress(Exception):
                return _traced(model, specs)
    return None


def _input_specs(model: keras.Model) -> Iterator[tuple[tuple[Any, ...], dict[str, Any]]]:
    """Yields guesses at the positional and the keyword arguments of a call."""
    with contextlib.suppress(AttributeError, ValueError):  # Only a functional model has inputs.
        inputs = model.input
        yield (keras.tree.map_structure(lambda x: tf.TensorSpec(x.shape, x.dtype), inputs),), {}
    # Of a subclassed model's inputs, Keras records the shapes and not the dtypes.
    if not (config := model.get_build_config()):
        return
    by_name = {key.removesuffix("_shape"): x for key, x in config.get("shapes_dict", {}).items()}
    shapes = keras.tree.lists_to_tuples(by_name or config["input_shape"])
    specs = keras.tree.map_shape_structure(tf.TensorSpec, shapes)
    listed = tf.nest.flatten(specs)
    alike = ([dtype] * len(listed) for dtype in _DTYPES)
    for dtypes in itertools.chain(alike, itertools.product(_DTYPES, repeat=len(listed))):
        typed = [tf.TensorSpec(x.shape, dtype) for x, dtype in zip(listed, dtypes, strict=True)]
        guess = tf.nest.pack_sequence_as(specs, typed)
        yield ((), guess) if by_name else ((guess,), {})


def _traced(model: keras.Model, specs: Any) -> Traced:
    weights = [weight for weight in model.weights if len(weight.shape) > 1]
    sources: dict[tf.Operation, _Origin] = {}

    def call(inputs: Any, values: list[tf.Tensor]) -> list[tf.Tensor]:
        sources.update({x.op: _Origin(True, frozenset()) for x in tf.nest.flatten(inputs)})
        for weight, value in zip(weights, values, strict=True):
            sources[value.op] = _Origin(False, frozenset([id(weight)]))
        with keras.StatelessScope(list(zip(weights, values, strict=True))):
            outputs = model(*inputs[0], **inputs[1], training=True)
        return [output for output in keras.tree.flatten(outputs) if tf.is_tensor(output)]

    def origin_of(op: tf.Operation, inputs: list[_Origin]) -> _Origin:
        if op in sources:
            return sources[op]
        if op.type in SHAPE_ONLY:
            return _Origin(False, frozenset())
        of_weights = frozenset().union(*(x.weights for x in inputs if not x.has_inputs))
        if not any(x.has_inputs for x in inputs):
            return _Origin(False, of_weights)
        if of_weights and _PRODUCTS.search(op.type):
            return _Origin(True, of_weights)
        return _Origin(True, frozenset().union(*(x.weights for x in inputs if x.has_inputs)))

    weight_specs = [tf.TensorSpec(weight.shape, weight.dtype) for weight in weights]
    with _without_side_effects(model):
        function = tf.function(call, autograph=False).get_concrete_function(specs, weight_specs)
    outputs = [output.op for output in function.graph.outputs]
    origins = propagate(outputs, origin_of, control=False)
    return Traced(
        heads={key for op in outputs if origins[op].has_inputs for key in origins[op].weights},
        used={key for op in sources.keys() & origins.keys() for key in sources[op].weights},
    )


@contextlib.contextmanager
def _without_side_effects(model: keras.Model) -> Iterator[None]:
    """Keeps the trace's tensors out of the layers' attributes and of their `tf.function`s."""
    built = [layer for layer in keras_internals.all_layers(model) if layer.built]
    attributes = [dict(vars(layer)) for layer in built]
    for layer in built:
        containers = ((k, v) for k, v in vars(layer).items() if isinstance(v, list | dict | set))
        vars(layer).update({name: copy.copy(container) for name, container in containers})
        if isinstance(layer, keras.layers.BatchNormalization):  # In training it may communicate.
            vars(layer)["call"] = functools.partial(_in_inference, layer.call)
    ran_eagerly = tf.config.functions_run_eagerly()
    tf.config.run_functions_eagerly(True)  # This inlines them.
    try:
        with tf.init_scope(), tf_internals.as_on_one_device(), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            yield
    finally:
        tf.config.run_functions_eagerly(ran_eagerly)
        for layer, saved in zip(built, attributes, strict=True):
            vars(layer).clear()
            vars(layer).update(saved)


def _in_inference(call: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    return call(*arguments, **options | {"training": False})
