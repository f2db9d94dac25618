from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any, ClassVar

import tensorflow as tf

from tf_fusedopt._exchange.compressed import Compressed
from tf_fusedopt._ops.rule import Rule, Update, rule
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.base import FusedOptimizer
from tf_fusedopt._optimizers.public import serializable
from tf_fusedopt._state.layout import Layout, Slot, exact_slot


def _advance(update: Update, momentum: tf.Tensor, nesterov: bool) -> tf.Tensor:
    momentum = update.cast(momentum)
    velocity = update.slots["momentum"] = update.slots["momentum"] * momentum + update.g
    return update.g + velocity * momentum if nesterov else velocity


@rule("heavy_ball", "momentum")
def heavy_ball(update: Update, momentum: tf.Tensor, nesterov: bool) -> tf.Tensor:
    return update.decayed() - _advance(update, momentum, nesterov) * update.rate


@rule("dgc", "momentum", "residual")
def dgc(update: Update, momentum: tf.Tensor, nesterov: bool, momentum_masking: bool) -> tf.Tensor:
    update.slots["residual"] += _advance(update, momentum, nesterov)
    return update.decayed()


@serializable
class DGCMomentum(FusedOptimizer):
    """Momentum with Deep Gradient Compression (Lin et al., arXiv 1712.01887).

    Each replica sends only the largest entries of its own accumulated steps:

        u = momentum * u + g
        v = v + u    # With nesterov: v + g + momentum * u
        The largest of abs(v) are sent, and zeroed in v, and with momentum_masking in u.
        w = w - learning_rate * weight_decay * w - learning_rate * mean(sent)

    Its replicas come from `tf_fusedopt.horovod.DistributedOptimizer` or a `tf.distribute` scope.

    Example:
        warm_up = (0.75, 0.9375, 0.984375, 0.996, 0.999)
        optimizer = hvd.DistributedOptimizer(DGCMomentum(0.1, sparsity=warm_up, rampup_steps=500))

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        momentum: In [0, 1].
        nesterov: Whether to use Nesterov's momentum.
        sparsity: The share of entries that is held back, in [0, 1), for each stage of the warm-up.
            The last stage lasts.
        rampup_begin_step: The number of ordinary, dense updates at the start.
        rampup_steps: The number of updates that the stages share.
        min_size: Variables with fewer elements are averaged uncompressed, as sparse gradients are.
        momentum_masking: Whether an entry that is sent loses its momentum.
        **common: Keras's optimizer arguments, and `regularizer`, `decay_regularized`,
            `accumulation_reduction`, `skip_nonfinite`, `implementation`, `accumulator_dtype`,
            `state_dtype` and `master_weights`.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        "momentum": arguments.fraction,
        "nesterov": arguments.flag,
        "sparsity": arguments.fractions,
        "rampup_begin_step": arguments.at_least(0),
        "rampup_steps": arguments.at_least(1),
        "min_size": arguments.at_least(0),
        "momentum_masking": arguments.flag,
    }
    _CANNOT_SHARD = "each replica needs a whole momentum and residual of its own"

    def __init__(
        self,
        learning_rate: Any = 0.01,
        momentum: float = 0.9,
        nesterov: bool = False,
        sparsity: Sequence[float] | float = (0.999,),
        rampup_begin_step: int = 0,
        rampup_steps: int = 1,
        min_size: int = 16384,
        momentum_masking: bool = True,
        **common: Any,
    ) -> None:
        super().__init__(learning_rate, **common)
        self.momentum = momentum
        self.nesterov = nesterov
        self.sparsity: Any = sparsity
        self.rampup_begin_step = rampup_begin_step
        self.rampup_steps = rampup_steps
        self.min_size = min_size
        self.momentum_masking = momentum_masking

    def _rule(self) -> Rule:
        return dgc

    def _slot_runs(self) -> tuple[tuple[Slot, ...], ...]:
        return ((Slot("momentum"), exact_slot("residual")),)

    def _layout(self) -> Layout:
        return dataclasses.replace(super()._layout(), own_slots=True)

    def _skips_by_default(self) -> bool:
        return True

    def _exchange(self, replicas: int) -> Compressed:
        stages = tuple(self.sparsity), self.rampup_begin_step, self.rampup_steps
        return Compressed(heavy_ball, *stages, self.min_size)
