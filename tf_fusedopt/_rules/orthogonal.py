"""Muon's step for a matrix: TensorFlow's matrix products, between two halves that fuse."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import tensorflow as tf

from tf_fusedopt._ops import native, portable
from tf_fusedopt._ops.interface import Clip, Gradient, Operand, Source, Step
from tf_fusedopt._ops.narrow import NarrowSlot
from tf_fusedopt._ops.rule import Update, rule
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._ops.views import View, row_count


def newton_schulz(x: tf.Tensor, a: tf.Tensor, b: tf.Tensor, c: tf.Tensor, steps: int) -> tf.Tensor:
    # In float64, where no square overflows.
    norm = tf.sqrt(tf.reduce_sum(tf.square(tf.cast(x, tf.float64)), (-2, -1), keepdims=True))
    # As in Keras. It lets the steps fade once a matrix's gradients have ceased.
    x /= tf.cast(norm + 1e-7, x.dtype)
    a, b, c = (tf.cast(each, x.dtype) for each in (a, b, c))
    is_tall = x.shape[-2] > x.shape[-1]
    for _ in range(steps):
        gram = tf.matmul(x, x, transpose_a=is_tall, transpose_b=not is_tall)
        polynomial = b * gram + c * tf.matmul(gram, gram)
        x = a * x + (tf.matmul(x, polynomial) if is_tall else tf.matmul(polynomial, x))
    return x


def resized(x: tf.Tensor, rms_rate: tf.Tensor) -> tf.Tensor:
    """An `rms_rate` of 0 stands for None."""
    return x * tf.cast(tf.where(rms_rate > 0, rms_rate * math.sqrt(max(x.shape[:2])), 1), x.dtype)


def _update_natively(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor | None
) -> tf.Tensor:
    """The first call advances the momenta and moves no weight. The second is a step of SGD."""
    moving = [each for each in operands if each.gradient.source != Source.ABSENT]
    directions: list[tf.Tensor] = []
    if moving:
        square_sum, directions = _advance(step, moving, square_sum)
    directions = [_orthogonalized(step, each) for each in directions]
    directed = [
        replace(each, gradient=Gradient(each.gradient.index, Source.DENSE, x), regularized=False)
        for each, x in zip(moving, directions, strict=True)
    ]
    idle = [each for each in operands if each.gradient.source == Source.ABSENT]
    plain = _with_kernel(step, "sgd")
    plain = replace(plain, settings=replace(plain.settings, clip=Clip.NONE), divisor=tf.ones([]))
    return native.update(plain, [*directed, *idle], square_sum)


def _with_kernel(step: Step, kernel: str) -> Step:
    own = replace(step.settings.rule, kernel=kernel, native_update=None)
    return replace(step, settings=replace(step.settings, rule=own))


def _advance(
    step: Step, operands: Sequence[Operand], square_sum: tf.Tensor | None
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Returns the square sum, and each matrix's direction.

    The kernel keeps its clipped gradient to itself. A float32 momentum gives it away by its change.
    A narrow one is rounded, so there plain ops compute the gradient once more.
    """
    momentum, nesterov = (step.hyperparameters[name] for name in ("momentum", "nesterov"))
    momentum = tf.cast(momentum, tf.float32)
    slots = [each.buffers.slots["momentum"] for each in operands]
    earlier = [each.read_value() for each in slots]
    # Before the kernel empties their accumulators.
    unclipped = [
        _unclipped(step, operand) if isinstance(slot, NarrowSlot) else None
        for operand, slot in zip(operands, slots, strict=True)
    ]
    frozen = replace(_with_kernel(step, "heavy_ball"), scales=step.scales * [0.0, 1.0])
    square_sum = native.update(frozen, [replace(e, averaged=False) for e in operands], square_sum)
    directions = []
    for operand, slot, before, gradient in zip(operands, slots, earlier, unclipped, strict=True):
        if gradient is None:
            after = slot.read_value()
            gradient = after - before * momentum if nesterov else None
        else:
            gradient = portable.clipped(step, View(operand.buffers), gradient, square_sum)
            after = before * momentum + gradient
        directions.append(gradient + after * momentum if nesterov else after)
    return square_sum, directions


def _unclipped(step: Step, operand: Operand) -> tf.Tensor:
    given = operand.gradient
    if given.source == Source.SPARSE:
        # A GPU adds a row's entries in no fixed order, and replicas must not round them apart.
        entries = tf.cast(given.values, tf.float64)
        values = tf.math.unsorted_segment_sum(entries, given.rows, row_count(operand.buffers))
        operand = replace(operand, gradient=replace(given, source=Source.DENSE, values=values))
    return portable.unclipped_gradient(step, operand, View(operand.buffers))


def _orthogonalized(step: Step, x: tf.Tensor) -> tf.Tensor:
    values = step.hyperparameters
    x = newton_schulz(x, values["muon_a"], values["muon_b"], values["muon_c"], values["ns_steps"])
    return resized(x, values["rms_rate"])


@rule(
    "muon",
    "momentum",
    kernel="heavy_ball",
    native_update=_update_natively,
    multiplies_matrices=True,
    shapes=lambda shape: (shape,) if len(shape) == 2 else None,
    sample={"nesterov": True, "ns_steps": 2},
)
def muon(
    step: Update,
    momentum: Scalar,
    nesterov: bool,
    muon_a: Scalar,
    muon_b: Scalar,
    muon_c: Scalar,
    ns_steps: int,
    rms_rate: Scalar,
) -> tf.Tensor:
    m = step.slots["momentum"] = step.slots["momentum"] * momentum + step.gradient
    x = step.gradient + m * momentum if nesterov else m
    x = resized(newton_schulz(x, muon_a, muon_b, muon_c, ns_steps), rms_rate.exact)
    return step.weight - x * step.rate
