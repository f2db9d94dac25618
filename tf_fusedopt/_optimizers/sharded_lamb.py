from __future__ import annotations

import dataclasses
from typing import Any, ClassVar

from tf_fusedopt._exchange.sharded import Sharded
from tf_fusedopt._ops.interface import Settings
from tf_fusedopt._optimizers import arguments
from tf_fusedopt._optimizers.lamb import FusedLAMB
from tf_fusedopt._optimizers.public import serializable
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
        **common: Keras's optimizer arguments, and `regularizer`, `decay_regularized`,
            `accumulation_reduction`, `skip_nonfinite`, `implementation`, `accumulator_dtype`,
            `state_dtype` and `master_weights`.
    """

    _ARGUMENTS: ClassVar[arguments.Checks] = {
        **FusedLAMB._ARGUMENTS,
        "shard_state": _always,
        "clip_after_allreduce": arguments.flag,
        "shard_group_size": arguments.optional(arguments.at_least(1)),
        "hierarchical_allreduce": arguments.flag,
        "alignment": arguments.power_of_two,
        "use_master_param_norm": arguments.flag,
        "use_master_acc_grad": arguments.flag,
    }

    def __init__(
        self,
        learning_rate: Any = 0.001,
        beta_1: float = 0.9,
        beta_2: float = 0.999,
        epsilon: float = 1e-7,
        decay_in_trust_ratio: bool = True,
        clip_after_allreduce: bool = True,
        shard_group_size: int | None = None,
        hierarchical_allreduce: bool = False,
        alignment: int = 128,
        use_master_param_norm: bool = True,
        use_master_acc_grad: bool = True,
        **common: Any,
    ) -> None:
        common = {"shard_state": True} | common
        super().__init__(learning_rate, beta_1, beta_2, epsilon, decay_in_trust_ratio, **common)
        self.clip_after_allreduce = clip_after_allreduce
        if not clip_after_allreduce and (self._uses("clipnorm") or self._uses("clipvalue")):
            raise ValueError("`clip_after_allreduce=False` works with `global_clipnorm` only.")
        self.shard_group_size = shard_group_size
        self.hierarchical_allreduce = hierarchical_allreduce
        self.alignment = alignment
        self.use_master_param_norm = use_master_param_norm
        self.use_master_acc_grad = use_master_acc_grad
        if not self.use_master_acc_grad and common.get("accumulator_dtype") == "float32":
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

    def _exchange(self, replicas: int) -> Sharded:
        sharding, clips_first = self._state.layout.sharding, not self.clip_after_allreduce
        assert sharding is not None
        return Sharded(self._state.buckets, sharding, self.hierarchical_allreduce, clips_first)
