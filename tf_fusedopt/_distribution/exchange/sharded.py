"""The exchange of sharded state: reduce-scatter, update, all-gather. See docs/sharded.md."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeAlias

import tensorflow as tf

from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.exchange.packing import byte_size
from tf_fusedopt._distribution.exchange.protocol import Exchange, Stages, require_listed_once
from tf_fusedopt._distribution.exchange.reduction import (
    Reduced,
    Sender,
    reduce_gradients,
    sender_of,
    step_after,
)
from tf_fusedopt._graph import overlap
from tf_fusedopt._ops import native, portable, portable_pieces
from tf_fusedopt._ops.interface import (
    Buffers,
    Clip,
    Gradient,
    Operand,
    Penalty,
    PieceUpdater,
    Source,
    after,
)
from tf_fusedopt._ops.selection import NATIVE
from tf_fusedopt._ops.views import compute_dtype
from tf_fusedopt._state import shards
from tf_fusedopt._step import calls
from tf_fusedopt._step.gradients import densified
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica

# Takes some pieces, and their variables' indices.
_Stage: TypeAlias = Callable[[PieceUpdater, Sequence[Operand], tf.Tensor], tf.Tensor]


@dataclass(frozen=True)
class Sharded(Exchange):
    buckets: Sequence[shards.Bucket]
    sharding: shards.Sharding
    hierarchical: bool = False
    clips_first: bool = False

    def describe(self, plan: Plan, index: int, buffers: Buffers, replicas: int) -> str:
        if self.sharding.group_size > 1 and not plan.variables[index].overwritten:
            return f"dense, in {self.sharding.group_size} shards"
        return super().describe(plan, index, buffers, replicas)

    def stages(self, communicator: Communicator, replicas: Sequence[Replica]) -> Stages:
        return {0: lambda: self._run(communicator, replicas)}

    def _run(self, communicator: Communicator, replicas: Sequence[Replica]) -> None:
        parts = [_Part(self, replica, communicator.size) for replica in replicas]
        received = self._reduce_scatter(communicator, parts)
        # A failed check must not cancel a bucket for which another rank is waiting.
        with tf.control_dependencies(received):
            senders = [part.sender() for part in parts]
        results = reduce_gradients(communicator, senders, replicas[0].plan.overwritten)
        with tf.control_dependencies([check for each in results for check in each.checks]):
            for part, reduced in zip(parts, results, strict=True):
                part.take_small(reduced)

            def add_up(stage: Callable[[_Part], tf.Tensor]) -> list[tf.Tensor]:
                return [table for (table,) in communicator.sum([[stage(part)] for part in parts])]

            measures = replicas[0].plan.settings.measures
            measured = add_up(_Part.measure) if measures else [part.zeros() for part in parts]
            for part, table in zip(parts, measured, strict=True):
                part.agree(table)
            probes = replicas[0].plan.settings.rule.has_trust_ratio
            probed = add_up(_Part.probe) if probes else measured
            for part, table in zip(parts, probed, strict=True):
                part.apply(table)
            self._all_gather(communicator, parts)
            for part in parts:
                part.finish()

    def _reduce_scatter(
        self, communicator: Communicator, parts: Sequence[_Part]
    ) -> list[tf.Tensor]:
        staged: list[list[tf.Tensor]] = []

        def pack(bucket: shards.Bucket) -> list[tf.Tensor]:
            return [part.gradients_of(bucket) for part in parts]

        def exchange(bucket: shards.Bucket, packed: list[tf.Tensor]) -> list[tf.Tensor]:
            encoded, decoders = zip(*map(communicator.encode, packed), strict=True)
            staged.append(list(map(communicator.staged, encoded)))
            own = communicator.reduce_scatter(
                staged[-1], self.sharding.group_size, self.hierarchical
            )
            for part, sent, shard, decode in zip(parts, encoded, own, decoders, strict=True):
                part.take_gradient_shard(bucket, decode, shard, sent)
            return own

        # The last layers' gradients are ready first.
        buckets = self.buckets[::-1]
        # Groups take all-reduces, which round differently where Horovod fuses two small ones.
        has_groups = self.sharding.group_size < communicator.size
        if has_groups or not overlap.follows_a_backward_pass(parts[0].given):
            return _in_turn(buckets, pack, exchange)
        # The caller's checks may need the last gradient. Sending writes nothing, and need not wait.
        with tf.control_dependencies(None):
            received = [shard for bucket in buckets for shard in exchange(bucket, pack(bucket))]
        for own in zip(*staged, strict=True):
            overlap.send_early(own)
        return received

    def _all_gather(self, communicator: Communicator, parts: Sequence[_Part]) -> None:
        def exchange(bucket: shards.Bucket, packed: list[tf.Tensor]) -> list[tf.Tensor]:
            whole = communicator.gather_shards(packed, self.sharding.group_size)
            for part, own in zip(parts, whole, strict=True):
                part.take_weights(bucket, own)
            return whole

        if self.sharding.group_size > 1:
            _in_turn(self.buckets, lambda bucket: [p.weights_of(bucket) for p in parts], exchange)


def _in_turn(
    buckets: Sequence[shards.Bucket],
    pack: Callable[[shards.Bucket], list[tf.Tensor]],
    exchange: Callable[[shards.Bucket, list[tf.Tensor]], list[tf.Tensor]],
) -> list[tf.Tensor]:
    """One bucket travels while the next is packed. Left alone, TensorFlow would start them all."""
    earlier: list[tf.Tensor] = []
    last: list[tf.Tensor] = []
    for bucket in buckets:
        with tf.control_dependencies(earlier):
            packed = pack(bucket)
        with tf.control_dependencies(last):
            earlier, last = last, exchange(bucket, packed)
    return last


class _Part:
    """One replica's work, between the collectives."""

    def __init__(self, update: Sharded, replica: Replica, replicas: int) -> None:
        self._replica, self._plan, self._state = replica, replica.plan, replica.state
        self._group_size, self._replicas = update.sharding.group_size, replicas
        self._shard = update.sharding.shard_of(replica.state.position)
        # Every group computes the same sums, so only the first reports them.
        self._reports = update.sharding.first_rank + replica.state.position < self._group_size
        gradients = replica.drain(replica.gradients())
        require_listed_once(gradients, self._state.buffers)
        self._own = {gradient.index: gradient for gradient in gradients}
        self.given = [gradient.values for gradient in gradients]
        self._pieces: dict[int, tf.Tensor] = {}
        # A sample of each collective's result. A rank with no piece in it would not read it, so
        # TensorFlow would drop the collective there, and the other ranks would wait forever.
        self._samples: list[tf.Tensor] = []
        self._sent, self.step = 0, replica.step
        self._factor: tf.Tensor | None = None
        if update.clips_first and self.step.settings.clip == Clip.GLOBAL_NORM:
            with tf.device(self._state.device):
                self._clip_own(gradients)

    def _clip_own(self, gradients: Sequence[Gradient]) -> None:
        numbers = self.step.hyperparameters
        step = self._replica.as_whole_batch(self._replicas)
        square_sum = calls.measure(self._plan, step, self._state.buffers, gradients)
        # An infinite norm gives NaN, which all replicas then see.
        self._factor = portable.clip_factor(square_sum, numbers["clip_limit"])
        for index, gradient in self._own.items():
            scalars = list(gradient.penalty or (None, None))
            if self._plan.variables[index].regularized:
                # The optimizer's regularizer is clipped too, so it joins the layer's.
                share = tf.where(
                    ~step.exclusions[index, 0], step.divisor * step.scales[index, 1], 0
                )
                own = [0.0 if each is None else tf.cast(each, tf.float64) for each in scalars]
                scalars = [own[0] + share * numbers["l1"], own[1] + share * numbers["l2"]]
            if any(each is not None for each in scalars):
                scaled = (
                    s if s is None else tf.cast(s, tf.float64) * self._factor for s in scalars
                )
                self._own[index] = replace(gradient, penalty=Penalty(*scaled))
        settings = replace(step.settings, clip=Clip.NONE)
        self.step = replace(
            self.step, settings=settings, hyperparameters=numbers.replace(l1=0, l2=0)
        )

    def sender(self) -> Sender:
        overwritten = self._plan.overwritten
        small = [
            each if index in overwritten else Gradient(index, Source.ZERO, penalty=each.penalty)
            for index, each in self._own.items()
        ]
        return sender_of(self._replica, small)

    def take_small(self, reduced: Reduced) -> None:
        self._reduced = reduced
        self.step = replace(self.step, active=step_after(self._replica, reduced).active)
        self._overwritten = [g for g in reduced.gradients if g.source == Source.DENSE]

    def gradients_of(self, bucket: shards.Bucket) -> tf.Tensor:
        buffers = self._state.buffers
        dtype = compute_dtype(buffers[bucket.members[0].variable].weight)
        checks: list[tf.Tensor] = []
        with tf.device(self._state.device):
            parts = [
                (offset, densified(self._own[index], buffers[index], checks).values)
                for index, offset, _ in bucket.members
                if index in self._own and self._own[index].source != Source.ZERO
            ]
            with tf.control_dependencies(checks):
                length = bucket.shard_size * self._group_size
                flat = shards.join(parts, length, dtype, self._plan.is_native)
            return flat if self._factor is None else flat * tf.cast(self._factor, dtype)

    def take_gradient_shard(
        self,
        bucket: shards.Bucket,
        decode: Callable[[tf.Tensor], tf.Tensor],
        shard: tf.Tensor,
        sent: tf.Tensor,
    ) -> None:
        pieces = bucket.pieces(self._shard)
        self._sent += byte_size(sent)
        with tf.device(self._state.device):
            values = shards.cut(decode(shard), [(p.offset, p.end - p.begin) for p in pieces])
            self._samples.append(tf.abs(shard[0]))
        self._pieces.update(zip((piece.variable for piece in pieces), values, strict=True))

    def zeros(self) -> tf.Tensor:
        with tf.device(self._state.device):
            return tf.zeros([len(self._state.buffers), 2], tf.float64)

    def measure(self) -> tf.Tensor:
        table = self._table(
            lambda updater, operands, _: updater.measure_pieces(self.step, operands)
        )
        if not self._overwritten:
            return table
        with tf.device(self._state.device):
            zero_or_nan = calls.measure(
                self._plan, self.step, self._state.buffers, self._overwritten
            )
            return table + zero_or_nan

    def agree(self, measured: tf.Tensor) -> None:
        with tf.device(self._state.device):
            self._measured, self._square_sum = measured, tf.reduce_sum(measured[:, 0])

    def probe(self) -> tf.Tensor:
        return self._table(
            lambda updater, operands, rows: updater.probe_pieces(
                self.step, operands, self._square_sum, tf.gather(self._measured, rows)
            )
        )

    def apply(self, probed: tf.Tensor) -> None:
        with tf.device(self._state.device):
            self._samples.append(probed[0, 0])
            sums = tf.stack([self._measured, probed])
        self._done = self._run(
            lambda updater, operands, rows: updater.apply_pieces(
                self.step, operands, self._square_sum, tf.gather(sums, rows, axis=1)
            )
        )

    def weights_of(self, bucket: shards.Bucket) -> tf.Tensor:
        with tf.device(self._state.device):
            parts = []
            for index, begin, end, offset in bucket.pieces(self._shard):
                flat = tf.reshape(self._state.buffers[index].weight, [-1])
                parts.append((offset, shards.cut(flat, [(begin, end - begin)])[0]))
            shard = shards.join(parts, bucket.shard_size, bucket.dtype)
        self._sent += byte_size(shard)
        return shard

    def take_weights(self, bucket: shards.Bucket, whole: tf.Tensor) -> None:
        indices, offsets, sizes = zip(*bucket.members, strict=True)
        weights = [self._state.buffers[index].weight for index in indices]
        all_native = all(self._plan.variables[index].choice is NATIVE for index in indices)
        with tf.device(self._state.device):
            if all_native and len({weight.device for weight in weights}) == 1:
                with tf.device(weights[0].device):
                    native.assign(whole, weights, offsets)
                return
            values = shards.cut(whole, list(zip(offsets, sizes, strict=True)))
            for weight, value in zip(weights, values, strict=True):
                weight.assign(tf.reshape(value, weight.shape), read_value=False)

    def finish(self) -> None:
        state, done = self._state, [result for _, result in self._done]
        with tf.device(state.device), tf.control_dependencies(done):
            sent = self._reduced.bytes_sent + self._sent * (self._replicas > 1)
            for sample in self._samples:
                sent = after(sample, tf.convert_to_tensor(sent, tf.int64))
            state["bytes_sent"].assign(sent, read_value=False)
            # This also advances the averages, which are whole.
            square_sum = self._replica.update(self.step, self._overwritten, self._square_sum)
            self._replica.finish(self.step, self._reduced.gradients, square_sum)

    def _table(self, stage: _Stage) -> tf.Tensor:
        results, table = self._run(stage), self.zeros()
        self._sent += byte_size(table)
        with tf.device(self._state.device), tf.control_dependencies([each for _, each in results]):
            for rows, sums in results if self._reports else ():
                table = tf.tensor_scatter_nd_update(table, rows[:, None], sums)
            return tf.identity(table)

    def _run(self, stage: _Stage) -> list[tuple[tf.Tensor, tf.Tensor]]:
        """Runs `stage` on the pieces of each call. Returns their indices, and its result."""
        gradients = [
            replace(gradient, source=Source.DENSE, values=self._pieces[gradient.index])
            for gradient in self._reduced.gradients
            if gradient.index in self._pieces
        ]
        results = []
        for call in calls.sort(self._plan, self.step, self._state.pieces, gradients):
            own: Any = call.implementation
            updater = portable_pieces if own is portable else own
            with tf.device(call.device):
                rows = tf.constant([operand.gradient.index for operand in call.operands], tf.int64)
                results.append((rows, stage(updater, call.operands, rows)))
        return results
