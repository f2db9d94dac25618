"""Checks the update formula of a user-defined optimizer, by tracing it.

The formula must treat each element alone, assign each of its slots (its state tensors, such as
momentum), and return the new weight.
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
    "or the rows of a sparse gradient"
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


def require_elementwise(rule: Rule, flags: Mapping[str, int], shapes: Iterable[Any]) -> None:
    """Raises unless the formula traces to the same arithmetic for `shapes` and an unknown size."""
    distinct_shapes = dict.fromkeys([(None,), *filter(all, map(tuple, shapes))])
    try:
        if len({_traced(rule, flags, list(shape)) for shape in distinct_shapes}) > 1:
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


def _traced(rule: Rule, flags: Mapping[str, int], shape: list[Any]) -> Any:
    """Traces and checks the formula for one shape, and returns each result's `_expression`."""

    def run(weight: tf.Tensor, gradient: tf.Tensor, slots: list[Any], number: tf.Tensor) -> Any:
        tracked_slots = _Slots(zip(rule.slots, slots, strict=True))
        learning_rate, update_number = tf.cast(number, tf.float32), Scalar(number, tf.float32)
        step = Update(
            weight, gradient, tracked_slots, learning_rate, learning_rate, None, update_number
        )
        # `step.weight` is cached at its first use, which must not be inside a branch.
        step.weight  # noqa: B018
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
        results = {"the new weight": result} | {f"slot {n!r}": v for n, v in step.slots.items()}
        for name, value in results.items():
            is_tensor = tf.is_tensor(value) and value.shape.rank is not None
            if not (is_tensor and value.shape.as_list() == shape and value.dtype == tf.float32):
                raise ValueError(
                    f"{name} must have the shape and the dtype of `step.weight`, but is {value!r}"
                )
        return list(results.values())

    spec, number = tf.TensorSpec(shape), tf.TensorSpec([], tf.float64)
    function = tf.function(run, autograph=False)
    graph = function.get_concrete_function(spec, spec, [spec] * len(rule.slots), number).graph
    if stateful := Index(graph).stateful():
        raise ValueError(
            "it uses random numbers, a `tf.Variable` or a Python callback (op "
            f"{stateful[0].type}), so replicas could drift apart. To use a variable, pass it as a "
            "hyperparameter"
        )
    results = [output.op for output in graph.outputs]
    if shape == [None]:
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
