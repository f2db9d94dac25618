from __future__ import annotations

import dataclasses
from typing import Any

from tf_fusedopt._distribution.exchange.protocol import Exchange
from tf_fusedopt._distribution.exchange.sharded import Sharded
from tf_fusedopt._ops.interface import Settings
from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._rules.lamb import FusedLAMB
from tf_fusedopt._state.shards import Sharding


def _always(name: str, value: Any) -> bool:
    if not arguments.flag(name, value):
        raise ValueError(f"DistributedFusedLAMB needs `{name}=True`. Use FusedLAMB.")
    return True


@serializable
class DistributedFusedLAMB(FusedLAMB):
    """`FusedLAMB(shard_state=True)`, with more options for how its state is shared out.

    Gradients are reduce-scattered, each replica updates its shard, and the weights are gathered
    (as in ZeRO: Rajbhandari et al., arXiv 1910.02054). Its replicas come from
    `tf_fusedopt.horovod.DistributedOptimizer` or a `tf.distribute` scope.

    Example:
        optimizer = hvd.DistributedOptimizer(DistributedFusedLAMB(4e-3, global_clipnorm=1.0))

    Args:
        learning_rate, beta_1, beta_2, epsilon, decay_in_trust_ratio: As in `FusedLAMB`.
        clip_after_allreduce: False applies `global_clipnorm` to each replica's own gradient.
        shard_group_size: How many replicas share one copy of the state. None means all.
        hierarchical_allreduce: With groups, whether to reduce-scatter inside each group first, and
            all-reduce only a shard across them.
        alignment: Each variable is padded to this many bytes, a power of two.
        use_master_param_norm: False takes the trust ratio's norm from the 16-bit weights.
        use_master_acc_grad: False is a spelling of `accumulator_dtype="bfloat16"`.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    defaults = {
        **FusedLAMB.defaults,
        "decay_in_trust_ratio": True,
        "clip_after_allreduce": True,
        "shard_group_size": None,
        "hierarchical_allreduce": False,
        "alignment": 128,
        "use_master_param_norm": True,
        "use_master_acc_grad": True,
    }
    _KEYWORDS = {"shard_state": True}
    _CHECKS = {
        **FusedLAMB._CHECKS,
        "shard_state": _always,
        "shard_group_size": arguments.optional(arguments.at_least(1)),
        "alignment": arguments.power_of_two,
    }

    def __init__(self, *given: Any, **named: Any) -> None:
        super().__init__(*given, **named)
        if not self.clip_after_allreduce and (self._uses("clipnorm") or self._uses("clipvalue")):
            raise ValueError("`clip_after_allreduce=False` works with `global_clipnorm` only.")
        if not self.use_master_acc_grad and named.get("accumulator_dtype") == "float32":
            raise ValueError('`use_master_acc_grad=False` means `accumulator_dtype="bfloat16"`.')

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "use_master_acc_grad" and not self.use_master_acc_grad:
            self.accumulator_dtype = "bfloat16"

    def _sharding(self) -> Sharding:
        whole = super()._sharding()
        replicas = whole.group_size
        # A model that was saved with groups still opens in a world of one.
        group_size = (self.shard_group_size or replicas) if replicas > 1 else 1
        if replicas % group_size:
            raise ValueError(
                f"`shard_group_size` is {group_size}, which does not divide {replicas} replicas."
            )
        return Sharding(group_size, whole.first_rank, self.alignment)

    def _settings(self, skip_nonfinite: bool) -> Settings:
        settings = super()._settings(skip_nonfinite)
        return dataclasses.replace(settings, rounded_norm=not self.use_master_param_norm)

    def _exchange(self) -> Exchange:
        if not isinstance(exchange := super()._exchange(), Sharded):  # It is not built yet.
            return exchange
        options = {
            "hierarchical": self.hierarchical_allreduce,
            "clips_first": not self.clip_after_allreduce,
        }
        return dataclasses.replace(exchange, **options)
