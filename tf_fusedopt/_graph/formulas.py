"""Checks that a formula treats each element alone, and gives all that a step stores."""

from __future__ import annotations

import math
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._graph.index import Index, ancestors
from tf_fusedopt._ops.rule import Rule, Update
from tf_fusedopt._ops.scalar import Scalar

_ELEMENTWISE = """
    Abs Acos Acosh Add AddN AddV2 Angle Asin Asinh Atan Atan2 Atanh BitwiseAnd BitwiseOr BitwiseXor
    Cast Ceil ClipByValue Complex ComplexAbs Conj Cos Cosh Digamma Div DivNoNan Elu EnsureShape
    Equal Erf Erfc Erfinv Exp Expm1 Floor FloorDiv FloorMod Greater GreaterEqual Identity Imag Inv
    IsFinite IsInf IsNan LeakyRelu Less LessEqual Lgamma Log Log1p LogicalAnd LogicalNot LogicalOr
    Maximum Minimum Mod Mul MulNoNan Neg NextAfter NotEqual OnesLike Pow Real RealDiv Reciprocal
    Relu Relu6 Rint Round Rsqrt Select SelectV2 Selu Sigmoid Sign Sin Sinh Softplus Softsign Sqrt
    Square SquaredDifference StopGradient Sub Tan Tanh Xdivy Xlog1py Xlogy ZerosLike
    IdentityN"""
_SPREADING = ("Fill", "BroadcastTo")  # As in `ones_like`. Only these may take a shape.
_WHY = "which would be wrong on a shard, and on the rows of a sparse gradient"


class _Slots(dict[str, Any]):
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
    """Traces it for a shard of unknown size, and for the extremes of each rank among `shapes`."""
    by_size = sorted(filter(all, map(tuple, shapes)), key=math.prod)
    extremes = [{len(each): each for each in order if each} for order in (by_size, by_size[::-1])]
    tried = dict.fromkeys([(None,), *extremes[0].values(), *extremes[1].values()])
    try:
        if len({_traced(rule, flags, list(shape)) for shape in tried}) > 1:
            raise ValueError(f"it depends on the variable's shape or on Python's state, {_WHY}")
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise ValueError(
            f"The formula of {rule.name} branches on a tensor in Python. Use `tf.where`."
        ) from error
    except Exception as error:
        raise ValueError(f"The formula of {rule.name} cannot be used: {error}.") from error


def _traced(rule: Rule, flags: Mapping[str, int], shape: list[Any]) -> Any:
    """Its arithmetic and its numbers, less what only makes a tensor of that shape."""

    def run(weight: tf.Tensor, gradient: tf.Tensor, slots: list[Any], number: tf.Tensor) -> Any:
        given = _Slots(zip(rule.slots, slots, strict=True))
        rate, counted = tf.cast(number, tf.float32), Scalar(number, tf.float32)
        step = Update(weight, gradient, given, rate, rate, None, counted)
        step.weight  # noqa: B018  It is computed at its first use, which may be in a branch.
        result = rule.run(step, dict.fromkeys(rule.hyperparameters, number) | dict(flags))
        if unknown := [name for name in step.slots if name not in rule.slots]:
            raise ValueError(f"it assigns slot {unknown[0]!r}, but `slots` declares {rule.slots}")
        missed = given.unassigned if step.slots is given else set(rule.slots) - set(step.slots)
        if missed:
            slot = f"`step.slots[{min(missed)!r}]`"
            raise ValueError(f"it never assigns {slot}. To keep its value, assign it to itself")
        results = {"the new weight": result} | {f"slot {n!r}": v for n, v in step.slots.items()}
        for name, value in results.items():
            is_tensor = tf.is_tensor(value) and value.shape.rank is not None
            if not (is_tensor and value.shape.as_list() == shape and value.dtype == tf.float32):
                raise ValueError(
                    f"{name} must have the shape and the dtype of `step.weight`, but is {value!r}"
                )
        return list(results.values())

    like, number = tf.TensorSpec(shape), tf.TensorSpec([], tf.float64)
    function = tf.function(run, autograph=False)
    graph = function.get_concrete_function(like, like, [like] * len(rule.slots), number).graph
    if stateful := Index(graph).stateful():
        raise ValueError(
            f"it uses random numbers, a variable or Python ({stateful[0].type}), in which replicas "
            "could differ"
        )
    operations = ancestors([each.op for each in graph.outputs])
    _require_no_mixing(operations, {each.op for each in graph.inputs if each.shape.rank})
    constants = (tf.get_static_value(op.outputs[0]) for op in operations if op.type == "Const")
    numbers = {
        x
        for each in constants
        if each.dtype.kind == "f" or not np.ndim(each)
        for x in np.unique(each)
    }
    shaping = ("Const", "Shape", "OnesLike", "ZerosLike", *_SPREADING)
    return frozenset(numbers - {0, 1}), *sorted(
        op.type for op in operations if op.type not in shaping
    )


def _require_no_mixing(operations: Iterable[tf.Operation], of_elements: set[tf.Operation]) -> None:
    allowed = {*_ELEMENTWISE.split(), *_SPREADING, "Shape"}
    for operation in operations:
        if sources := [each.op for each in operation.inputs if each.op in of_elements]:
            if operation.type not in _SPREADING and any(each.type == "Shape" for each in sources):
                raise ValueError(f"it depends on the variable's shape, {_WHY}")
            if operation.type.endswith(("If", "Case", "While")):
                raise ValueError(
                    "it has a `cond` or a loop, which cannot be checked. Use `tf.where`"
                )
            if operation.type not in allowed:
                raise ValueError(f"its op {operation.type} mixes elements, {_WHY}")
            of_elements.add(operation)
