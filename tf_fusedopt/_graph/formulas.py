"""Checks the update formula of a user-defined optimizer, by tracing it.

The formula must assign each of its slots (its state tensors, such as momentum), and return the new
weight. An elementwise one must also treat each element alone.
"""

from __future__ import annotations

import hashlib
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._backends.rule import Rule, Update
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._graph.index import Index, ancestors, propagate

_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor
    Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu EnsureShape
    Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Identity Imag Inv
    IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mod Mul MulNoNan Neg NextAfter NotEqual OnesLike Pow Real RealDiv Reciprocal
    Relu Relu6 Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Square SquaredDifference StopGradient Sub Tan Tanh Xdivy Xlog1py Xlogy ZerosLike"""
ELEMENTWISE = frozenset(_ELEMENTWISE.split())
# Only these ops may use the variable's shape, as they do in `ones_like`.
_BROADCASTS = ("Fill", "BroadcastTo")
_WHY_ELEMENTWISE = (
    "but it must treat each element alone, as it may be given only part of a variable: a shard, "
    "or the rows of a sparse gradient. A subclass of `TensorOptimizer` gets whole variables"
)


class _Slots(dict[str, Any]):
    """The slots that the formula gets, which record the ones that it has not yet assigned."""

    def __init__(self, values: Iterable[tuple[str, Any]]) -> None:
        super().__init__(values)
        self.unassigned = dict.fromkeys(self)

    def __missing__(self, name: str) -> Any:
        raise ValueError(f"it reads slot {name!r}, but `slots` declares {list(self)}")

    def __setitem__(self, name: str, value: Any) -> None:
        super().__setitem__(name, value)
        self.unassigned.pop(name, None)

    def update(self, *others: Any, **named: Any) -> None:
        for name, value in dict(*others, **named).items():
            self[name] = value


def require_usable(rule: Rule, flags: Mapping[str, Any], shapes: Iterable[Any]) -> None:
    """Raises unless the formula traces for `shapes`.

    An elementwise one must give the same arithmetic for all of them, and for an unknown size.
    """
    distinct_shapes = dict.fromkeys(filter(all, map(tuple, shapes)))
    try:
        if rule.needs_whole_variables:
            for shape in distinct_shapes:
                _traced(rule, flags, shape)
        elif len({_arithmetic(rule, flags, shape) for shape in [(None,), *distinct_shapes]}) > 1:
            raise ValueError(
                "it depends on the variable's shape or on a Python value that changes between "
                f"calls, {_WHY_ELEMENTWISE}"
            )
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise ValueError(
            f"The formula of {rule.name} branches on a tensor in Python. Use `tf.where`."
        ) from error
    except Exception as error:
        raise ValueError(f"The formula of {rule.name} cannot be used: {error}.") from error


def _traced(rule: Rule, flags: Mapping[str, Any], shape: tuple[Any, ...]) -> tf.Graph:
    """Traces the formula for one shape, and checks its results."""
    slot_shapes = rule.slot_shapes(shape)

    def run(weight: tf.Tensor, gradient: tf.Tensor, slots: list[Any], number: tf.Tensor) -> Any:
        tracked_slots = _Slots(zip(rule.slots, slots, strict=True))
        learning_rate, update_number = tf.cast(number, tf.float32), Scalar(number, tf.float32)
        step = Update(
            weight, gradient, tracked_slots, learning_rate, learning_rate, None, update_number
        )
        for declared in rule.slots.values():
            declared.initial_for(weight, None)
        result = rule.run(step, dict.fromkeys(rule.hyperparameters, number) | dict(flags))
        if unknown := [name for name in step.slots if name not in rule.slots]:
            raise ValueError(f"it assigns slot {unknown[0]!r}, but `slots` declares {rule.slots}")
        unassigned_slots = (
            tracked_slots.unassigned
            if step.slots is tracked_slots
            else set(rule.slots) - set(step.slots)
        )
        if unassigned_slots:
            slot = f"`step.slots[{min(unassigned_slots)!r}]`"
            raise ValueError(f"it never assigns {slot}. To keep its value, assign it to itself")
        _require_shape("the new weight", result, shape)
        for name, value in step.slots.items():
            _require_shape(f"slot {name!r}", value, shape, slot_shapes[name])
        return [result, *step.slots.values()]

    spec, number = tf.TensorSpec(shape), tf.TensorSpec([], tf.float64)
    slot_specs = list(map(tf.TensorSpec, slot_shapes.values()))
    function = tf.function(run, autograph=False)
    graph = function.get_concrete_function(spec, spec, slot_specs, number).graph
    if stateful := Index(graph).stateful():
        raise ValueError(
            "it uses random numbers, a `tf.Variable` or a Python callback (op "
            f"{stateful[0].type}), so replicas could drift apart. To use a variable, pass it as a "
            "hyperparameter"
        )
    return graph


def _require_shape(name: str, value: Any, of_weight: Any, wanted: Any = None) -> None:
    wanted = of_weight if wanted is None else wanted
    is_tensor = tf.is_tensor(value) and value.shape.rank is not None
    if not (is_tensor and tuple(value.shape.as_list()) == wanted and value.dtype == tf.float32):
        shape = "the shape" if wanted == of_weight else f"the shape {wanted}"
        raise ValueError(
            f"{name} must have {shape} and the dtype of `step.weight`, but is {value!r}"
        )


def _arithmetic(rule: Rule, flags: Mapping[str, Any], shape: tuple[Any, ...]) -> tuple[str, ...]:
    """The `_expression` of each result of an elementwise formula."""
    graph = _traced(rule, flags, shape)
    results = [output.op for output in graph.outputs]
    if shape == (None,):
        _require_no_mixing(
            ancestors(results), {tensor.op for tensor in graph.inputs if tensor.shape.rank}
        )
    expressions = propagate(results, _expression, control=False)
    return tuple(expressions[op] for op in results)


def _expression(op: tf.Operation, operands: list[str]) -> str:
    """A digest of what the op computes for one element, whatever the shape."""
    if op.type == "Fill":
        return operands[1]
    if op.type in ("Identity", "BroadcastTo", "EnsureShape", "Squeeze"):
        return operands[0]
    if op.type == "Placeholder":
        return op.name
    dtype = op.outputs[0].dtype
    if op.type in ("OnesLike", "ZerosLike"):
        return _constant(np.array(op.type == "OnesLike", dtype.as_numpy_dtype))
    if op.type == "Const":
        return _constant(np.asarray(tf.get_static_value(op.outputs[0])))
    if op.type == "BiasAdd":  # `keras.ops.add` squeezes a single row, and takes it for a bias.
        name, attributes = "AddV2", {}
    else:
        name, attributes = op.type, dict(op.node_def.attr)
    # Type attributes (`T...`) and TensorFlow's private ones (`_...`) are not compared.
    compared_attributes = {
        key: str(value) for key, value in attributes.items() if key[0] not in "T_"
    }
    outputs = [tensor.value_index for tensor in op.inputs]
    described = name, dtype.name, sorted(compared_attributes.items()), operands, outputs
    return hashlib.sha256(repr(described).encode()).hexdigest()


def _constant(values: np.ndarray) -> str:
    """Describes a constant. One that repeats a single value is described alike at any shape."""
    is_uniform = values.size > 0 and values.tobytes() == values.flat[:1].tobytes() * values.size
    return f"{values.dtype} {(values.flat[:1] if is_uniform else values).tobytes().hex()}"


def _require_no_mixing(
    operations: Iterable[tf.Operation], per_element_ops: set[tf.Operation]
) -> None:
    """Raises if an op combines different elements, or uses their number.

    `per_element_ops` starts as the inputs with the variable's shape, and gains each op that
    depends on them. `operations` must be in topological order.
    """
    allowed = {*ELEMENTWISE, *_BROADCASTS, "Shape", "IdentityN"}
    for operation in operations:
        if sources := [tensor.op for tensor in operation.inputs if tensor.op in per_element_ops]:
            if operation.type not in _BROADCASTS and any(op.type == "Shape" for op in sources):
                raise ValueError(f"it depends on the variable's shape, {_WHY_ELEMENTWISE}")
            if operation.type.endswith(("If", "Case", "While")):
                raise ValueError(
                    "it has a `cond` or a loop, which cannot be checked. Use `tf.where`"
                )
            if operation.type not in allowed:
                raise ValueError(f"its op {operation.type} mixes elements, {_WHY_ELEMENTWISE}")
            per_element_ops.add(operation)
