"""`Scalar`, the type in which an optimizer's formula gets its hyperparameters."""

from __future__ import annotations

import numbers
import operator
from collections.abc import Callable
from typing import Any

import tensorflow as tf


def _operator(operation: Callable[[Any, Any], Any], is_reflected: bool = False) -> Any:
    def method(self: Scalar, other: Any) -> Any:
        if is_exact := isinstance(other, Scalar | numbers.Real):
            pair = self.exact, other.exact if isinstance(other, Scalar) else float(other)
        else:
            other = tf.convert_to_tensor(other, dtype_hint=self.dtype)
            pair = tf.cast(self.exact, other.dtype), other
        result = operation(*(pair[::-1] if is_reflected else pair))
        return Scalar(result, self.dtype) if is_exact and result.dtype.is_floating else result

    return method


class Scalar:
    """Acts as a tensor of `dtype`, but stays float64 until it meets a tensor or an op.

    In float32, `1 - 0.9999` would be wrong in its fourth digit.
    """

    is_tensor_like = True
    __array_ufunc__ = None  # So that a NumPy number leaves the operation to this class.

    def __init__(self, exact: tf.Tensor, dtype: tf.DType) -> None:
        self.exact, self.dtype, self.shape = exact, dtype, exact.shape

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        return getattr(tf.convert_to_tensor(self), name)

    def __repr__(self) -> str:
        return repr(tf.convert_to_tensor(self))

    def __bool__(self) -> bool:
        return bool(self.exact)

    def __neg__(self) -> Scalar:
        return Scalar(-self.exact, self.dtype)

    def __abs__(self) -> Scalar:
        return Scalar(abs(self.exact), self.dtype)

    __add__, __radd__ = _operator(operator.add), _operator(operator.add, True)
    __sub__, __rsub__ = _operator(operator.sub), _operator(operator.sub, True)
    __mul__, __rmul__ = _operator(operator.mul), _operator(operator.mul, True)
    __pow__, __rpow__ = _operator(operator.pow), _operator(operator.pow, True)
    __mod__, __rmod__ = _operator(operator.mod), _operator(operator.mod, True)
    __truediv__, __rtruediv__ = _operator(operator.truediv), _operator(operator.truediv, True)
    __floordiv__, __rfloordiv__ = _operator(operator.floordiv), _operator(operator.floordiv, True)
    __lt__, __le__ = _operator(operator.lt), _operator(operator.le)
    __gt__, __ge__ = _operator(operator.gt), _operator(operator.ge)
    __eq__, __ne__ = _operator(operator.eq), _operator(operator.ne)


def _rounded(scalar: Scalar, dtype: tf.DType | None = None, **_: Any) -> tf.Tensor:
    is_inexact = dtype is not None and (dtype.is_floating or dtype.is_complex)
    return tf.convert_to_tensor(tf.cast(scalar.exact, dtype if is_inexact else scalar.dtype), dtype)


tf.register_tensor_conversion_function(Scalar, _rounded)
