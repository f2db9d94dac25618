"""Deep Gradient Compression. docs/slow-links.md has the mathematics.

It has two parts: a `Rule`, the formula that each replica applies to its own gradient, and an
`Exchange`, which decides what the replicas send each other. An exchange's methods are generators
that yield at each collective. The error feedback is the slot `residual`, and a `square_sum` is the
gradients' squared norm.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any, Unpack

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends import compression, portable
from tf_fusedopt._backends.basic_rules import HEAVY_BALL, advance_momentum
from tf_fusedopt._backends.interface import Clip, Gradient, Parameter, Source, Step
from tf_fusedopt._backends.rule import (
    Rule,
    Slot,
    Update,
)
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer
from tf_fusedopt._distributed.consistency import Check
from tf_fusedopt._distributed.exchanges.base import Exchange, Stages, require_listed_once
from tf_fusedopt._distributed.exchanges.collectives import LocalReplicas, Overflow, Peers, Program
from tf_fusedopt._state.layout import flags
from tf_fusedopt._state.specs import Merge, Placement, StateSpec
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._step import calls, statistics
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica

# Names a flag for each variable: whether it was ever compressed, so that replicas' slots differ.
_COMPRESSED = "compressed"


def _accumulate_step(step: Update, momentum: Scalar, nesterov: bool) -> tf.Tensor:
    """Adds the momentum step to the error feedback. The weight moves later, by what is sent."""
    step.slots["residual"] += advance_momentum(step, momentum, nesterov)
    return step.weight


_DGC = Rule(
    "dgc",
    _accumulate_step,
    {"momentum": Slot(), "residual": Slot(narrow=False)},
    kernel="dgc",
    cannot_shard="each replica must keep its own momentum and error feedback for whole variables",
)


@public_optimizer
class DGCMomentum(FusedOptimizer):
    """Momentum with Deep Gradient Compression (Lin et al., arXiv 1712.01887).

    Each replica sends only the top-k values of its own accumulated steps. With w a weight, g its
    gradient, u the momentum and v the error feedback:

        u = momentum * u + g
        v = v + u    # With nesterov: v + g + momentum * u
        The largest of abs(v) are sent in 16 bits and taken off v. momentum_masking zeroes their u.
        w = w - learning_rate * weight_decay * w - learning_rate * mean(sent)

    Its replicas come from `tf_fusedopt.horovod.DistributedOptimizer` or a `tf.distribute` scope.

    Example:
        warm_up = (0.75, 0.9375, 0.984375, 0.996, 0.999)
        optimizer = fo.DGCMomentum(0.1, sparsity=warm_up, rampup_steps=500)
        optimizer = hvd.DistributedOptimizer(optimizer)

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        momentum: In [0, 1].
        nesterov: Whether to use Nesterov's momentum.
        sparsity: The share of values that is not sent, in [0, 1), for each stage of the warm-up.
            The last stage goes on for the rest of training.
        rampup_begin_step: The number of ordinary, dense updates at the start.
        rampup_steps: The length of the warm-up in updates, split evenly among the stages.
        min_size: Variables with fewer elements are averaged uncompressed, as sparse gradients are.
        momentum_masking: Whether a value that is sent loses its momentum.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    momentum = Argument(_arguments.fraction)
    nesterov = Argument(_arguments.flag)
    sparsity = Argument(_arguments.fractions)
    rampup_begin_step = Argument(_arguments.at_least(0))
    rampup_steps = Argument(_arguments.at_least(1))
    min_size = Argument(_arguments.at_least(0))
    momentum_masking = Argument(_arguments.flag)

    def __init__(
        self,
        learning_rate: Real = 0.01,
        momentum: Real = 0.9,
        nesterov: bool = False,
        sparsity: float | Sequence[float] = (0.999,),
        rampup_begin_step: int = 0,
        rampup_steps: int = 1,
        min_size: int = 16384,
        momentum_masking: bool = True,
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
        super().__init__(
            learning_rate,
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
        self.momentum = momentum
        self.nesterov = nesterov
        self.sparsity = sparsity
        self.rampup_begin_step = rampup_begin_step
        self.rampup_steps = rampup_steps
        self.min_size = min_size
        self.momentum_masking = momentum_masking

    def _rule(self, variable: Any = None) -> Rule:
        return _DGC

    def _require_one_exchange(self) -> None:
        if self.exchange is not None:
            raise ValueError(
                f"DGCMomentum cannot take `exchange={self.exchange}`: its top-k compression is "
                "an exchange of its own. Leave out `exchange`."
            )

    def _exchange(self) -> Exchange:
        if self.shard_state:
            return super()._exchange()  # The engine then raises, with `_DGC.cannot_shard`.
        self._require_one_exchange()
        return _TopK(
            sparsity=self.sparsity,
            rampup_begin_step=self.rampup_begin_step,
            rampup_steps=self.rampup_steps,
            min_size=self.min_size,
            momentum_masking=self.momentum_masking,
        )


@dataclass(frozen=True)
class _TopK(Exchange):
    """Sends each replica's largest values.

    Each stage of the warm-up is a branch of the graph, in which all sizes are static.
    """

    sparsity: Sequence[float]
    rampup_begin_step: int
    rampup_steps: int
    min_size: int
    momentum_masking: bool

    has_replica_state = reads_step_count = True

    @property
    def name(self) -> str:
        return "DGCMomentum"

    def state_specs(
        self, specs: Iterable[StateSpec], variables: Sequence[Any]
    ) -> Iterator[StateSpec]:
        for spec in specs:
            if spec.slot:
                diverging = replace(spec, placement=Placement.DIVERGING, merge=Merge.MEAN)
                yield replace(diverging, is_error_feedback=spec.slot == "residual")
            else:
                yield spec
        yield flags(_COMPRESSED, variables)

    def kept_in_broadcast(
        self, state: ReplicaState, equals_root_rank: Callable[[tf.Variable], tf.Tensor]
    ) -> dict[int, tf.Tensor]:
        """A broadcast leaves each replica its own slots for the variables it has compressed."""
        return {
            parameter.index: state[_COMPRESSED][parameter.index] for parameter in state.parameters
        }

    def describe(self, plan: Plan, parameter: Parameter, replicas: int) -> str:
        if self._compresses(plan, parameter):
            return f"compressed, top {100 * (1 - self.sparsity[-1]):.3g}%"
        return super().describe(plan, parameter, replicas)

    def stages(self, local: LocalReplicas) -> Stages:
        """Maps each stage's first update to the function that runs the stage."""
        stages = {0: functools.partial(local.run, self.update)}
        # If several stages begin at the same update, the last one replaces the others.
        for number, sparsity in enumerate(self.sparsity):
            first = self.rampup_begin_step + math.ceil(
                number * self.rampup_steps / len(self.sparsity)
            )
            stages[first] = functools.partial(
                local.run, functools.partial(self._sparse_update, sparsity)
            )
        return stages

    def update(self, replica: Replica, peers: Peers) -> Program[None]:
        """Updates with plain momentum and dense gradients, as is done before the warm-up."""
        gradients = replica.drain(replica.gradients())
        checks = [_never_compressed(replica, gradients)]
        sums, _, step = yield from peers.all_reduce(gradients, checks=checks)
        step = replica.monitor(step.with_rule(HEAVY_BALL), sums)
        replica.finish(step, sums, replica.update(step, sums))

    def _compresses(self, plan: Plan, parameter: Parameter) -> bool:
        is_dense = parameter.index not in plan.sparse and not parameter.is_overwritten
        return is_dense and parameter.weight.shape.num_elements() >= max(self.min_size, 1)

    def _sparse_update(self, sparsity: float, replica: Replica, peers: Peers) -> Program[None]:
        """Sends the top-k values of the large variables, and all-reduces the small ones."""
        large, small = yield from self._split(replica, peers)
        compressed = [replica.parameters[gradient.index] for gradient in large]
        counts = [compression.top_k_count(parameter, sparsity) for parameter in compressed]
        local_step, clips = (
            _local_step(replica, peers.size),
            replica.step.settings.clip != Clip.NONE,
        )
        local_square_sum = tf.constant(0, tf.float64)
        if local_step.settings.measures:
            measuring = replica.monitor(replica.on_accumulators(local_step), [*large, *small])
            local_square_sum = replica.measure(measuring, [*large, *small])
        small = replica.drain(small)
        if clips:  # Clipping is not linear, so it alone must come before the all-reduce.
            small = _clipped(replica, local_step, small, local_square_sum)

        overflow = Overflow(local_square_sum)
        norm = tf.cast(tf.sqrt(local_square_sum) / peers.size, tf.float32)
        summed = yield from peers.all_reduce(
            small,
            {**overflow.as_extra(), "norm": norm},
            pattern=[(grad.index, count) for grad, count in zip(large, counts, strict=True)]
            or None,
            checks=[_never_compressed(replica, small)],
        )
        mean_norm = tf.cast(tf.minimum(summed.extras["norm"], tf.float32.max), tf.float64)
        # Both become NaN if any replica overflowed, so that all replicas skip together.
        square_sum, local_square_sum = overflow.unless_any(summed, mean_norm**2, local_square_sum)
        statistics.add_to_totals(replica.state, local_step, local_square_sum)

        step = replace(replica.on_accumulators(local_step), active=summed.step.active)
        for call in calls.sort(step, replica.parameters, large, averages=False):
            with tf.device(call.device):
                call.implementation.update(step, call.parameters, local_square_sum)
        error_feedback = list(map(self._error_feedback_of, compressed))
        packed_top_k = compression.select_top_k(step, error_feedback, counts, square_sum)
        indices, state = {gradient.index for gradient in large}, replica.state
        compressed_now = [parameter.index in indices for parameter in replica.parameters]
        state[_COMPRESSED].assign(state[_COMPRESSED] | compressed_now, read_value=False)

        gathered = (yield from peers.all_gather(packed_top_k)) if large else packed_top_k
        mean_step = replace(summed.step, divisor=tf.constant(peers.size, tf.float64))
        weight_writes = compression.subtract_top_k(
            mean_step, compressed, counts, square_sum, gathered, peers.size
        )
        step = mean_step if clips else summed.step
        step = replace(step, settings=replace(step.settings.after_clipping(), rule=HEAVY_BALL))
        if clips:  # The regularizer was added before the clip, and must not be added twice.
            step = replace(step, hyperparameters=step.hyperparameters.replace(l1=0, l2=0))
        # This updates the small variables, and with `use_ema` the averages of the large ones too.
        square_sum = replica.update(step, summed.gradients, square_sum)
        with tf.control_dependencies(weight_writes):
            replica.finish(step, [*large, *summed.gradients], square_sum)

    def _split(
        self, replica: Replica, peers: Peers
    ) -> Program[tuple[list[Gradient], list[Gradient]]]:
        """The gradients that are compressed, in the order of their variables, and the others."""
        large: list[Gradient] = []
        small: list[Gradient] = []
        for gradient in replica.gradients():
            is_large = self._compresses(replica.plan, replica.parameters[gradient.index])
            (large if is_large else small).append(gradient)
        require_listed_once(large, replica.parameters)
        by_index = {gradient.index: gradient for gradient in large}
        # Another replica of this process may have a gradient where this one has None.
        indices = sorted(set().union(*(yield from peers.share_locally(set(by_index)))))
        return [by_index.get(index, Gradient(index, Source.ZERO)) for index in indices], small

    def _error_feedback_of(self, parameter: Parameter) -> Parameter:
        masked = {"momentum": parameter.slots["momentum"]} if self.momentum_masking else {}
        return parameter.for_exchange(parameter.slots["residual"], slots=masked)


def _local_step(replica: Replica, replicas: int) -> Step:
    """The step for one replica's own gradient. A norm limit is multiplied by sqrt(replicas)."""
    step = replica.as_whole_batch(replicas)
    if step.settings.clip not in (Clip.NORM, Clip.GLOBAL_NORM):
        return step
    limit = step.hyperparameters["clip_limit"] * math.sqrt(replicas)
    return replace(step, hyperparameters=step.hyperparameters.replace(clip_limit=limit))


def _clipped(
    replica: Replica, step: Step, gradients: Sequence[Gradient], square_sum: tf.Tensor
) -> list[Gradient]:
    clipped = []
    for call in calls.sort(step, replica.parameters, gradients):
        with tf.device(call.device):
            clipped += [
                parameter.gradient
                if parameter.is_overwritten
                else portable.clipped_gradient(step, parameter, square_sum)
                for parameter in call.parameters
            ]
    return clipped


def _never_compressed(replica: Replica, averaged: Sequence[Gradient]) -> Check:
    """Checks that none of `averaged` was ever compressed: the replicas' momenta would differ."""
    indices = {gradient.index for gradient in averaged}
    is_averaged = [parameter.index in indices for parameter in replica.parameters]
    message = (
        "DGCMomentum compressed a variable earlier that it would now average uncompressed. Its "
        "momentum differs between replicas, so they would drift apart. Keep `min_size` and "
        "`rampup_begin_step` as they were, and keep that variable's gradient dense."
    )
    return Check(~tf.reduce_any(replica.state[_COMPRESSED] & is_averaged, keepdims=True), [message])
