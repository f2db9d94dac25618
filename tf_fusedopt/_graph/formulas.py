"""Checks that a formula treats each element alone, and gives all that a step stores."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from typing import Any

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
    Square SquaredDifference StopGradient Sub Tan Tanh Xdivy Xlog1py Xlogy ZerosLike"""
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


def require_elementwise(rule: Rule, flags: Mapping[str, int], ranks: Iterable[int]) -> None:
    """Traces it for variables of each rank, and for a shard, with sizes that are unknown."""
    try:
        if len({_traced(rule, flags, rank) for rank in {1, *filter(None, ranks)}}) > 1:
            raise ValueError(f"it depends on the variable's shape, {_WHY}")
    except tf.errors.OperatorNotAllowedInGraphError as error:
        raise ValueError(
            f"The formula of {rule.name} branches on a tensor in Python. Use `tf.where`."
        ) from error
    except Exception as error:
        raise ValueError(f"The formula of {rule.name} cannot be used: {error}.") from error


def _traced(rule: Rule, flags: Mapping[str, int], rank: int) -> tuple[Any, ...]:
    """Its ops and their constants."""
    shape = [None] * rank

    def run(weight: tf.Tensor, gradient: tf.Tensor, slots: list[Any], number: tf.Tensor) -> Any:
        given = _Slots(zip(rule.slots, slots, strict=True))
        rate, counted = tf.cast(number, tf.float32), Scalar(number, tf.float32)
        step = Update(weight, gradient, given, rate, None, None, counted)
        result = rule.run(step, dict.fromkeys(rule.hyperparameters, number) | dict(flags))
        if unknown := [name for name in step.slots if name not in rule.slots]:
            raise ValueError(f"it assigns slot {unknown[0]!r}, but `slots` declares {rule.slots}")
        missed = given.unassigned if step.slots is given else set(rule.slots) - set(step.slots)
        if missed:
            raise ValueError(f"it never assigns `step.slots[{min(missed)!r}]`")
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
    return tuple((each.type, str(each.node_def.attr.get("value"))) for each in operations)


def _require_no_mixing(operations: Iterable[tf.Operation], of_elements: set[tf.Operation]) -> None:
    allowed = {*_ELEMENTWISE.split(), *_SPREADING, "Shape"}
    for operation in operations:
        if sources := [each.op for each in operation.inputs if each.op in of_elements]:
            if operation.type not in _SPREADING and any(each.type == "Shape" for each in sources):
                raise ValueError(f"it depends on the variable's shape, {_WHY}")
            if operation.type not in allowed:
                raise ValueError(f"its op {operation.type} mixes elements, {_WHY}")
            of_elements.add(operation)
