"""ZeRO-1: reduce-scatter the gradients, update a shard, all-gather the weights.

A group is a set of replicas that together hold one copy of the optimizer state. A "pass" is one
sweep over a replica's shards: to measure gradient norms, to probe the norms of a trust ratio (as in
LAMB), or to apply the update. A variable whose rule needs all of it lies in one shard, and its
owner updates it as a lone replica would. See docs/distributed.md.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import TypeAlias, cast

import tensorflow as tf

from tf_fusedopt._backends import native, portable, portable_shards
from tf_fusedopt._backends.interface import (
    Clip,
    Gradient,
    Parameter,
    Penalty,
    ShardUpdater,
    Source,
    Step,
)
from tf_fusedopt._backends.views import compute_dtype
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.exchanges.base import Exchange, require_listed_once
from tf_fusedopt._distributed.exchanges.collectives import Peers, Program, Transfer
from tf_fusedopt._graph import overlap
from tf_fusedopt._state import shards
from tf_fusedopt._step import calls, statistics
from tf_fusedopt._step.gradients import densified
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica

# Takes the backend (native or plain ops), a call with some shards, and their variables' indices.
_Pass: TypeAlias = Callable[[ShardUpdater, calls.Call, tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class Sharded(Exchange):
    """How replicas communicate in an update with `shard_state=True`.

    Attributes:
        group_size: How many replicas share one copy of the state. None means all.
        alignment: Each variable is padded to this many bytes.
        hierarchical: Whether to reduce-scatter inside each group first.
        clips_first: Whether a global clip applies to each replica's own gradient.
        rounded_norm: Whether a trust ratio sees a 16-bit weight, and not its master weight.
    """

    group_size: int | None = None
    alignment: int = 128
    hierarchical: bool = False
    clips_first: bool = False
    rounded_norm: bool = False

    def sharding(self, communicator: Communicator) -> shards.Sharding:
        group_size = self._group_size_among(communicator.size)
        return shards.Sharding(group_size, communicator.rank, self.alignment)

    def _group_size_among(self, replicas: int) -> int:
        # A model that was saved with groups still loads on a single replica.
        group_size = (self.group_size or replicas) if replicas > 1 else 1
        if replicas % group_size:
            raise ValueError(
                f"`shard_group_size` is {group_size}, which does not divide {replicas} replicas "
                f"into equal groups. Use a divisor of {replicas}, or None for one group."
            )
        return group_size

    def describe(self, plan: Plan, parameter: Parameter, replicas: int) -> str:
        if (group_size := self._group_size_among(replicas)) > 1 and not parameter.is_overwritten:
            rule = parameter.treatment.rule or plan.settings.rule
            is_whole = rule.needs_whole_variables
            return "dense, to its owner" if is_whole else f"dense, in {group_size} shards"
        return super().describe(plan, parameter, replicas)

    def update(self, replica: Replica, peers: Peers) -> Program[None]:
        group_size, buckets = self._group_size_among(peers.size), replica.state.buckets
        drained = replica.drain(replica.gradients())
        require_listed_once(drained, replica.parameters)
        gradients = {gradient.index: gradient for gradient in drained}
        step = replica.step
        step = replace(step, settings=replace(step.settings, rounded_norm=self.rounded_norm))
        factor = None
        if self.clips_first and step.settings.clip == Clip.GLOBAL_NORM:
            step, gradients, factor = _clipped_alone(replica, step, gradients, peers.size)

        packer = _Packer(replica, group_size, peers.rank % group_size)
        # The last layers' gradients are ready first.
        transfers = [packer.gradients_of(bucket, gradients, factor) for bucket in buckets[::-1]]
        # Several groups need all-reduces. Those must not overlap, as they would round differently
        # whenever Horovod fuses two small ones.
        overlaps = group_size == peers.size and overlap.follows_a_backward_pass(
            gradient.values for gradient in drained
        )
        received = yield from peers.reduce_scatter(
            transfers, group_size, self.hierarchical, overlaps
        )

        # Still to be reduced are the regularizers' factors (`penalty`), and the variables with
        # `overwrite_with_gradient`, which are not sharded.
        unsharded = [
            gradient
            if replica.parameters[index].is_overwritten
            else Gradient(index, Source.ZERO, penalty=gradient.penalty)
            for index, gradient in gradients.items()
        ]
        summed = yield from peers.all_reduce(unsharded, at_once=False, waits_for=received)
        step = replace(step, active=summed.step.active)
        overwritten = [gradient for gradient in summed.gradients if gradient.source == Source.DENSE]
        shard_gradients = [
            replace(gradient, source=Source.DENSE, values=packer.received[gradient.index])
            for gradient in summed.gradients
            if gradient.index in packer.received
        ]
        # Every group computes the same sums, so only the first reports them.
        passes = _Passes(replica, step, shard_gradients, reports=peers.rank < group_size)
        square_sum, done = yield from passes.update(peers, overwritten)

        if group_size > 1:
            yield from peers.gather_shards(list(map(packer.weights_of, buckets)), group_size)
        with tf.control_dependencies(done):
            # This also advances the moving averages, which are not sharded.
            square_sum = replica.update(step, overwritten, square_sum)
            replica.finish(step, summed.gradients, square_sum)


def _clipped_alone(
    replica: Replica, step: Step, gradients: Mapping[int, Gradient], replicas: int
) -> tuple[Step, dict[int, Gradient], tf.Tensor]:
    """Prepares to clip this replica's gradient by its own global norm, before the sum.

    Returns the step without its clip, the gradients with their regularizers clipped, and the factor
    by which their values must still be multiplied.
    """
    hyperparameters, local_step = step.hyperparameters, replica.as_whole_batch(replicas)
    square_sum = replica.measure(local_step, list(gradients.values()))
    replica.monitor(local_step, list(gradients.values()))
    statistics.add_to_totals(replica.state, local_step, square_sum)
    # An infinite norm gives NaN, which all replicas then see.
    factor = portable.clip_factor(square_sum, hyperparameters["clip_limit"])
    clipped = dict(gradients)
    for index, gradient in gradients.items():
        l1, l2 = (
            None if scalar is None else tf.cast(scalar, tf.float64)
            for scalar in gradient.penalty or (None, None)
        )
        if replica.parameters[index].treatment.regularized:
            # The optimizer's regularizer is clipped too, so it joins the layer's.
            share = tf.where(
                ~step.exclusions[index, 0], local_step.divisor * step.scales[index, 1], 0
            )
            l1 = share * hyperparameters["l1"] + (0.0 if l1 is None else l1)
            l2 = share * hyperparameters["l2"] + (0.0 if l2 is None else l2)
        if l1 is not None or l2 is not None:
            scaled = (None if scalar is None else scalar * factor for scalar in (l1, l2))
            clipped[index] = replace(gradient, penalty=Penalty(*scaled))
    settings = step.settings.after_clipping()
    return (
        replace(step, settings=settings, hyperparameters=hyperparameters.replace(l1=0, l2=0)),
        clipped,
        factor,
    )


class _Packer:
    """Moves one replica's gradients and weights into buckets, and out of them."""

    def __init__(self, replica: Replica, group_size: int, shard: int) -> None:
        self._replica, self._group_size, self._shard = replica, group_size, shard
        self.received: dict[int, tf.Tensor] = {}  # Its shard of each variable's summed gradient.

    def gradients_of(
        self, bucket: shards.Bucket, gradients: Mapping[int, Gradient], factor: tf.Tensor | None
    ) -> Transfer:
        pack = functools.partial(self._pack_gradients, bucket, gradients, factor)
        return Transfer(pack, functools.partial(self._unpack_gradients, bucket))

    def weights_of(self, bucket: shards.Bucket) -> Transfer:
        pack = functools.partial(self._pack_weights, bucket)
        return Transfer(pack, functools.partial(self._unpack_weights, bucket))

    def _pack_gradients(
        self, bucket: shards.Bucket, gradients: Mapping[int, Gradient], factor: tf.Tensor | None
    ) -> tf.Tensor:
        parameters = self._replica.parameters
        dtype = compute_dtype(parameters[bucket.members[0].variable].weight)
        checks: list[tf.Tensor] = []
        parts = [
            (offset, densified(gradients[index], parameters[index], checks).values)
            for index, offset, _ in bucket.members
            if index in gradients and gradients[index].source != Source.ZERO
        ]
        with tf.control_dependencies(checks):
            length = bucket.shard_size * self._group_size
            flat = shards.join(parts, length, dtype, self._replica.is_native)
        return flat if factor is None else flat * tf.cast(factor, dtype)

    def _unpack_gradients(self, bucket: shards.Bucket, vector: tf.Tensor) -> None:
        parts = bucket.parts_in(self._shard)
        values = shards.cut(vector, [(part.offset, part.end - part.begin) for part in parts])
        self.received.update(zip((part.variable for part in parts), values, strict=True))

    def _pack_weights(self, bucket: shards.Bucket) -> tf.Tensor:
        parts = []
        for index, begin, end, offset in bucket.parts_in(self._shard):
            flat = tf.reshape(self._replica.parameters[index].weight, [-1])
            parts.append((offset, shards.cut(flat, [(begin, end - begin)])[0]))
        return shards.join(parts, bucket.shard_size, bucket.dtype)

    def _unpack_weights(self, bucket: shards.Bucket, vector: tf.Tensor) -> None:
        indices, offsets, sizes = zip(*bucket.members, strict=True)
        parameters = [self._replica.parameters[index] for index in indices]
        weights, device = [parameter.weight for parameter in parameters], parameters[0].device
        if all(parameter.is_native and parameter.device == device for parameter in parameters):
            with tf.device(device):
                native.assign(vector, weights, offsets)
            return
        values = shards.cut(vector, list(zip(offsets, sizes, strict=True)))
        for weight, value in zip(weights, values, strict=True):
            weight.assign(tf.reshape(value, weight.shape), read_value=False)


class _Passes:
    """Runs the passes over one replica's shards. Between passes, the replicas sum their norms."""

    def __init__(
        self, replica: Replica, step: Step, gradients: Sequence[Gradient], reports: bool
    ) -> None:
        self._replica, self._step, self._reports = replica, step, reports
        self._shards = shards = replica.plan.treated(replica.state.shards)
        self._calls = calls.sort(
            step, shards, [g for g in gradients if shards[g.index].shard_range]
        )
        self._whole = [
            replace(gradient, values=tf.reshape(gradient.values, shard.weight.shape))
            for gradient in gradients
            if (shard := shards[gradient.index]).shard_range is None
        ]

    def update(
        self, peers: Peers, overwritten: Sequence[Gradient]
    ) -> Program[tuple[tf.Tensor, list[tf.Tensor]]]:
        """Returns the whole gradient's squared norm, and the results of the updates."""
        step, settings = self._step, self._step.settings
        measured = self._zeros()
        # A monitor may be on a single rank, so it must not decide whether there is a collective.
        if settings.measures or peers.size > 1:
            table = self._table(lambda updater, call, _: updater.measure_shards(*call))
            if overwritten:
                table += self._replica.measure(step, overwritten)  # Zero or NaN.
            if self._whole and self._reports:
                square_sums = calls.measure_each(step, self._shards, self._whole)
                table += tf.pad(square_sums[:, None], [[0, 0], [0, 1]])
            measured = yield from peers.sum(table)
            statistics.keep_each(self._replica.state, step, measured[:, 0])
        square_sum, probed = tf.reduce_sum(measured[:, 0]), measured

        def probe(updater: ShardUpdater, call: calls.Call, rows: tf.Tensor) -> tf.Tensor:
            return updater.probe_shards(*call, square_sum, tf.gather(measured, rows))

        if settings.rule.has_trust_ratio:
            probed = yield from peers.sum(self._table(probe))
        peers.keep_collective(probed[0, 0])
        sums = tf.stack([measured, probed])

        def apply(updater: ShardUpdater, call: calls.Call, rows: tf.Tensor) -> tf.Tensor:
            return updater.apply_shards(*call, square_sum, tf.gather(sums, rows, axis=1))

        done = [result for _, result in self._run(apply)]
        return square_sum, [*done, calls.update(step, self._shards, self._whole, square_sum)]

    def _zeros(self) -> tf.Tensor:
        return tf.zeros([len(self._replica.parameters), 2], tf.float64)

    def _table(self, one_pass: _Pass) -> tf.Tensor:
        """Runs a pass, and returns this replica's part of its sums, with a row for each variable.

        A row holds squared norms: (gradient, 0) when measuring, (weight, direction) when probing.
        """
        results, table = self._run(one_pass), self._zeros()
        with tf.control_dependencies([sums for _, sums in results]):
            for rows, sums in results if self._reports else ():
                table = tf.tensor_scatter_nd_update(table, rows[:, None], sums)
            return tf.identity(table)

    def _run(self, one_pass: _Pass) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Runs a pass. Returns the variables' indices and the result of each backend call."""
        results = []
        for call in self._calls:
            updater = portable_shards if call.implementation is portable else call.implementation
            with tf.device(call.device):
                rows = tf.constant([shard.index for shard in call.parameters], tf.int64)
                results.append((rows, one_pass(cast(ShardUpdater, updater), call, rows)))
        return results
