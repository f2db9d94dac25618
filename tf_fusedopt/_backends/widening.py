"""Keeps 16-bit gradients from being copied to float32 ("widened") in memory.

Under mixed precision a tape ends each gradient with a cast to float32. Neither XLA nor TensorFlow
can fuse that cast into this package's native kernels. The kernels widen as they read, which is
exact, so they take the cast's input, and the cast is pruned.
"""

from __future__ import annotations

from collections.abc import Sequence

import tensorflow as tf

from tf_fusedopt._backends import native
from tf_fusedopt._compat import (
    tf_internals,
)

HALF_TYPES = (tf.float16, tf.bfloat16)


def unwidened(values: tf.Tensor) -> tf.Tensor:
    """The 16-bit tensor of which `values` is only a cast, or else `values`."""
    if not tf.is_symbolic_tensor(values) or values.dtype != tf.float32:
        return values
    operation = values.op
    if operation.type not in ("Cast", "Reshape") or operation.control_inputs:
        return values
    source = unwidened(operation.inputs[0])
    if source.dtype not in HALF_TYPES:
        return values
    if operation.type == "Reshape":
        source = tf.reshape(source, operation.inputs[1])
    source.set_shape(values.shape)
    return source


def joined(parts: Sequence[tf.Tensor], natively: bool) -> tf.Tensor:
    """Concatenates `parts`, of one dtype, into a vector. `natively` allows the native kernel."""
    sources = list(map(unwidened, parts))
    is_widened = any(source is not other for source, other in zip(sources, parts, strict=True))
    # XLA fuses a cast into a concatenation by itself.
    under_xla = tf_internals.is_under_xla()
    if natively and is_widened and len(parts) > 1 and not under_xla:
        return native.join(sources)
    return tf.concat([tf.reshape(_cast_once(part), [-1]) for part in parts], axis=0)


def _cast_once(values: tf.Tensor) -> tf.Tensor:
    """Merges the two casts of a gradient that was widened and then compressed to 16 bits."""
    if values.dtype in HALF_TYPES and tf.is_symbolic_tensor(values) and values.op.type == "Cast":
        return tf.cast(unwidened(values.op.inputs[0]), values.dtype)
    return values
