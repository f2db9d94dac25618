"""LAMB with its state sharded over the replicas (ZeRO-1)."""

from __future__ import annotations

from typing import Any, Unpack

from tf_fusedopt import _arguments
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, Real, public_optimizer
from tf_fusedopt._distributed.exchanges.sharded import Sharded
from tf_fusedopt._optimizers.lamb import FusedLAMB


def _must_be_true(name: str, value: Any) -> bool:
    if not _arguments.flag(name, value):
        raise ValueError(
            f"DistributedFusedLAMB needs `{name}=True`. For unsharded state, use FusedLAMB."
        )
    return True


@public_optimizer
class DistributedFusedLAMB(FusedLAMB):
    """`FusedLAMB(shard_state=True)`, with more options for how its state is shared out.

    Gradients are reduce-scattered, each replica updates its shard, and the weights are gathered
    (ZeRO-1: Rajbhandari et al., arXiv 1910.02054). Its replicas come from
    `tf_fusedopt.horovod.DistributedOptimizer` or a `tf.distribute` scope.

    Example:
        optimizer = hvd.DistributedOptimizer(fo.DistributedFusedLAMB(4e-3, global_clipnorm=1.0))

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The decay of the first moment, in [0, 1).
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        decay_in_trust_ratio: True follows the paper. False decays the weight before the step, as
            `keras.optimizers.Lamb` does.
        clip_after_allreduce: False applies `global_clipnorm` to each replica's own gradient.
        shard_group_size: How many replicas share one copy of the state. None means all.
        hierarchical_allreduce: With groups, whether to reduce-scatter inside each group first, and
            all-reduce only a shard across them.
        alignment: Each variable is padded to a multiple of this many bytes, a power of two.
        use_master_param_norm: False takes the trust ratio's norm from the 16-bit weights.
        use_master_acc_grad: False is the same as `accumulator_dtype="bfloat16"`.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    shard_state = Argument(_must_be_true)
    clip_after_allreduce = Argument(_arguments.flag)
    shard_group_size = Argument(_arguments.optional(_arguments.at_least(1)))
    hierarchical_allreduce = Argument(_arguments.flag)
    alignment = Argument(_arguments.power_of_two)
    use_master_param_norm = Argument(_arguments.flag)
    use_master_acc_grad = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.001,
        beta_1: Real = 0.9,
        beta_2: Real = 0.999,
        epsilon: Real = 1e-7,
        decay_in_trust_ratio: bool = True,
        clip_after_allreduce: bool = True,
        shard_group_size: int | None = None,
        hierarchical_allreduce: bool = False,
        alignment: int = 128,
        use_master_param_norm: bool = True,
        use_master_acc_grad: bool = True,
        weight_decay: Real | None = None,
        clipnorm: Real | None = None,
        clipvalue: Real | None = None,
        global_clipnorm: Real | None = None,
        use_ema: bool = False,
        ema_momentum: Real = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **options: Unpack[FusedOptions],
    ) -> None:
        options.setdefault("shard_state", True)
        super().__init__(
            learning_rate,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            decay_in_trust_ratio=decay_in_trust_ratio,
            weight_decay=weight_decay,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name,
            **options,
        )
        self.clip_after_allreduce = clip_after_allreduce
        self.shard_group_size = shard_group_size
        self.hierarchical_allreduce = hierarchical_allreduce
        self.alignment = alignment
        self.use_master_param_norm = use_master_param_norm
        self.use_master_acc_grad = use_master_acc_grad
        clips_each_variable = self._config.uses("clipnorm") or self._config.uses("clipvalue")
        if clips_each_variable and not self.clip_after_allreduce:
            raise ValueError(
                "`clip_after_allreduce=False` works with `global_clipnorm` only. Leave out "
                "`clipnorm` and `clipvalue`, or pass `clip_after_allreduce=True`."
            )
        if not self.use_master_acc_grad and options.get("accumulator_dtype") == "float32":
            raise ValueError(
                '`use_master_acc_grad=False` means `accumulator_dtype="bfloat16"`, which '
                'contradicts `accumulator_dtype="float32"`. Pass only one of the two.'
            )

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "use_master_acc_grad" and not self.use_master_acc_grad:
            self.accumulator_dtype = "bfloat16"

    def _exchange(self) -> Sharded:
        self._require_one_exchange()
        return Sharded(
            group_size=self.shard_group_size,
            alignment=self.alignment,
            hierarchical=self.hierarchical_allreduce,
            clips_first=not self.clip_after_allreduce,
            rounded_norm=not self.use_master_param_norm,
        )
