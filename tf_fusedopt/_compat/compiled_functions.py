"""Lets identical traces share one XLA compilation, by way of TensorFlow's private API."""

from __future__ import annotations

import hashlib
from collections.abc import Callable
from typing import Any

import tensorflow as tf
from tensorflow.python.eager import context
from tensorflow.python.eager.polymorphic_function import atomic_function
from tensorflow.python.framework import func_graph

# Compiled functions by the hash of their definition. They are never evicted: they hold no
# variables, and XLA would keep their programs anyway.
_functions: dict[str, Any] = {}


def call_compiled(action: Callable[[], Any]) -> Any:
    """Calls `action` under XLA from inside a graph. Equal traces are compiled only once.

    XLA knows a function by its name, and keeps each program until the process ends.
    """
    traced = tf.function(action, jit_compile=True, autograph=False).get_concrete_function()
    if traced.graph._functions:  # Nested functions get new names in each trace, so none match.
        return traced()
    definition = _without_names(traced.function_def)
    digest = hashlib.sha256(definition.SerializeToString(deterministic=True)).hexdigest()
    if digest not in _functions:
        name = definition.signature.name = f"fused_{digest}"
        context.context().add_function_def(definition)
        options = atomic_function.CallOptions(is_stateful=definition.signature.is_stateful)
        _functions[digest] = atomic_function.AtomicFunction(
            name, context.context(), traced.function_type, call_options=options
        )
    outputs = _functions[digest].call_flat(*traced.captured_inputs)
    result = tf.nest.pack_sequence_as(traced.structured_outputs, outputs if traced.outputs else [])
    # Reference cycles would keep the trace alive until a full garbage collection.
    func_graph.dismantle_func_graph(traced.graph)
    return result


def _without_names(original: Any) -> Any:
    """A copy of a `FunctionDef`, whose arguments and ops are named by their positions."""
    definition = type(original)()
    definition.CopyFrom(original)
    signature, nodes = definition.signature, definition.node_def
    names = {item.name: f"n{i}" for i, item in enumerate([*signature.input_arg, *nodes])}

    def renamed(reference: str) -> str:
        name, colon, output = reference.partition(":")
        return names[name] + colon + output

    signature.name = ""
    for argument in signature.input_arg:
        argument.name = names[argument.name]
    for attributes in definition.arg_attr.values():
        attributes.attr.pop("_user_specified_name", None)
    for node in nodes:
        # A leading "^" marks a control input.
        data = [renamed(source) for source in node.input if source[0] != "^"]
        control = sorted(f"^{names[source[1:]]}" for source in node.input if source[0] == "^")
        node.name, node.input[:] = names[node.name], data + control
        node.attr.pop("_class", None)
        node.ClearField("experimental_debug_info")
    for output, reference in list(definition.ret.items()):
        definition.ret[output] = renamed(reference)
    signature.control_output[:] = sorted(map(names.__getitem__, definition.control_ret.values()))
    definition.control_ret.clear()
    definition.control_ret.update({name: name for name in signature.control_output})
    return definition
