from __future__ import annotations

from tf_fusedopt._distribution.exchange.compressed import Compressed
from tf_fusedopt._distribution.exchange.rules import dgc
from tf_fusedopt._ops.rule import Rule
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._state.layout import Slot


@serializable
class DGCMomentum(FusedOptimizer):
    """Momentum with Deep Gradient Compression (Lin et al., arXiv 1712.01887).

    Each replica sends only the largest entries of its own accumulated steps:

        u = momentum * u + g
        v = v + u    # With nesterov: v + g + momentum * u
        The largest of abs(v) are sent in 16 bits and taken off v. momentum_masking zeroes their u.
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
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {"momentum": Slot(), "residual": Slot(narrow=False)}
    defaults = {
        "learning_rate": 0.01,
        "momentum": 0.9,
        "nesterov": False,
        "sparsity": (0.999,),
        "rampup_begin_step": 0,
        "rampup_steps": 1,
        "min_size": 16384,
        "momentum_masking": True,
    }
    _CHECKS = {
        "momentum": arguments.fraction,
        "sparsity": arguments.fractions,
        "rampup_begin_step": arguments.at_least(0),
        "rampup_steps": arguments.at_least(1),
        "min_size": arguments.at_least(0),
    }
    _CANNOT_SHARD = "each replica needs a whole momentum and residual of its own"

    def _rule(self) -> Rule:
        return dgc

    def _exchange(self) -> Compressed:
        stages = tuple(self.sparsity), self.rampup_begin_step, self.rampup_steps
        return Compressed(*stages, self.min_size)

    def _require_fit_of_exchange(self) -> None:
        if self.exchange is not None:
            raise ValueError(
                f"DGCMomentum has an exchange of its own, and cannot take `{self.exchange}`."
            )
