"""Runs one program for each replica of this process, and carries out its collectives.

A program is one replica's part of an optimizer update, written as a generator. It calls
`yield from peers.all_reduce(…)` or another method of `Peers` where it needs the others. It must not
do so inside a `with` block of TensorFlow's, as the other replicas' programs run meanwhile.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, TypeAlias, TypeVar

import tensorflow as tf

from tf_fusedopt._backends import nonfinite
from tf_fusedopt._backends.interface import Gradient, Step, after
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.consistency import Check, digest_of
from tf_fusedopt._distributed.exchanges.packing import byte_size
from tf_fusedopt._distributed.exchanges.reduction import Reduced, Sender, reduce_gradients
from tf_fusedopt._graph import overlap
from tf_fusedopt._step.replica import Replica

Result = TypeVar("Result")
_OVERFLOWS, _ACTIVE = "overflows", "active"


class _Collective(NamedTuple):
    run: Callable[[list[Any]], Sequence[Any]]  # From each local replica's argument to its result.
    argument: Any


Program: TypeAlias = Generator[_Collective, Any, Result]


class Summed(NamedTuple):
    """What `Peers.all_reduce` gives."""

    gradients: Sequence[Gradient]
    extras: dict[str, tf.Tensor]
    step: Step  # Its `active` marks the variables that had a gradient on any replica.


class Overflow(NamedTuple):
    """Lets all replicas skip an update if the gradients of one are not finite."""

    square_sum: tf.Tensor  # The squared norm of this replica's gradients.
    limit: float = math.inf

    def flag(self) -> tf.Tensor:
        """1 if this replica has overflowed, and otherwise 0."""
        # Grappler would turn `~(a < b)` into `a >= b`, which misses a NaN. So this uses `where`.
        return tf.where(self.square_sum < self.limit, 0.0, 1.0)

    def as_extra(self) -> dict[str, tf.Tensor]:
        """The flag, for the `extras` of `Peers.all_reduce`."""
        return {_OVERFLOWS: self.flag()}

    def unless_any(self, summed: Summed, *values: tf.Tensor) -> list[tf.Tensor]:
        """As `unless`, for flags that were sent with `as_extra`."""
        return self.unless(summed.extras[_OVERFLOWS], *values)

    def unless(self, flags: tf.Tensor, *values: tf.Tensor) -> list[tf.Tensor]:
        """The values, or NaN for each if the sum of the replicas' flags shows an overflow."""
        is_finite, nan = tf.equal(flags, 0), nonfinite.nan_after(self.square_sum)
        return [tf.where(is_finite, value, nan) for value in values]


class Transfer(NamedTuple):
    """One bucket of a collective that sends several, each packed only when its turn comes."""

    pack: Callable[[], tf.Tensor]
    unpack: Callable[[tf.Tensor], None]


class Peers:
    """The other replicas, as one replica's program sees them. It counts the bytes that it sends."""

    def __init__(self, communicator: Communicator, replica: Replica) -> None:
        self.communicator, self._replica = communicator, replica
        self.size = communicator.size
        self.rank = communicator.rank + replica.state.position
        self.checks: list[tf.Operation] = []  # Nothing may be written before these have run.
        self._static_bytes = 0
        self._dynamic_bytes: list[tf.Tensor] = []
        self._samples: list[tf.Tensor] = []

    def share_locally(self, value: Result) -> Program[list[Result]]:
        """Gathers a Python value from each replica of this process, with no communication."""
        return (yield _Collective(lambda values: [values] * len(values), value))

    def all_reduce(
        self,
        gradients: Sequence[Gradient],
        extras: Mapping[str, tf.Tensor] | None = None,
        *,
        at_once: bool = True,
        pattern: object = None,
        facts: Mapping[str, tf.Tensor] | None = None,
        checks: Sequence[Check] = (),
        waits_for: Sequence[tf.Tensor] = (),
        merges_active: bool = True,
        needs_all: bool = False,
    ) -> Program[Summed]:
        """Sums gradients, and checks that the replicas are still alike. Call it before any write.

        Args:
            gradients: This replica's gradients, as tensors and not still in accumulators.
            extras: Small float32 tensors, which are summed too.
            at_once: False overlaps buckets with the backward pass. True takes one collective.
            pattern: A Python value that determines the later collectives. Replicas must agree.
            facts: More scalars on which all replicas must agree, by their name in the error.
            checks: More conditions that must hold.
            waits_for: Results of other collectives, which a failed check must not cancel.
            merges_active: Whether to find out which variables had a gradient on any replica.
            needs_all: Whether to raise if a rank has called Horovod's `join`.
        """
        replica, step, extras = self._replica, self._replica.step, dict(extras or {})
        if step.active is not None and merges_active:
            extras[_ACTIVE] = tf.cast(step.active, tf.float32)
        with tf.control_dependencies(waits_for):
            digest = digest_of(step.learning_rate, step.hyperparameters.vector, step.scales)
        sender = Sender(
            replica.device,
            replica.parameters,
            gradients,
            extras,
            facts={
                "number of steps": step.micro_step,
                "learning rate or other hyperparameters": digest,
                "loss scale": step.divisor,
                **(facts or {}),
            },
            pattern=pattern,
            checks=checks,
            compares_first_step=step.settings.accumulation_steps == 1,
            is_native=replica.is_native,
            needs_all=needs_all,
        )
        overwritten = {p.index for p in replica.parameters if p.is_overwritten}
        run = functools.partial(
            reduce_gradients, self.communicator, overwritten=overwritten, at_once=at_once
        )
        reduced: Reduced = yield _Collective(run, sender)
        self._dynamic_bytes.append(reduced.bytes_sent)
        if _ACTIVE in extras:
            step = replace(step, active=reduced.extras[_ACTIVE] > 0)
        return Summed(reduced.gradients, reduced.extras, step)

    def sum(self, tensor: tf.Tensor) -> Program[tf.Tensor]:
        self._count(tensor)
        (total,) = yield _Collective(self.communicator.sum, [tensor])
        return total

    def all_gather(
        self, words: tf.Tensor, lengths: Sequence[int] | None = None
    ) -> Program[tf.Tensor]:
        """Concatenates the replicas' float32 vectors. Without `lengths`, all are equally long."""
        self._count(words)
        run = functools.partial(self.communicator.gather_large, lengths=lengths)
        return (yield _Collective(run, words))

    def all_to_all(self, words: tf.Tensor, lengths: Sequence[int]) -> Program[tf.Tensor]:
        """Sends replica i `lengths[i]` elements. The communicator must have `has_all_to_all`."""
        self._count(words)

        def run(vectors: list[tf.Tensor]) -> list[tf.Tensor]:
            return [self.communicator.all_to_all(vectors[0], lengths)]

        return (yield _Collective(run, words))

    def reduce_scatter(
        self, transfers: Sequence[Transfer], group_size: int, hierarchical: bool, overlaps: bool
    ) -> Program[list[tf.Tensor]]:
        """Reduce-scatters each bucket and unpacks this replica's part. Returns tensors to wait for.

        With `overlaps`, buckets leave as the backward pass finishes them. Otherwise, one by one.
        """
        communicator = self.communicator

        def encoded(transfer: Transfer) -> Transfer:
            decoders = []

            def pack() -> tf.Tensor:
                vector, decode = communicator.encode(transfer.pack())
                decoders.append(decode)
                self._count(vector)
                return communicator.staged(vector)

            def unpack(shard: tf.Tensor) -> None:
                self.keep_collective(tf.abs(shard[0]))
                transfer.unpack(decoders.pop()(shard))

            return self._on_device(pack, unpack)

        send = functools.partial(
            communicator.reduce_scatter, group_size=group_size, hierarchical=hierarchical
        )
        run = functools.partial(_beside_backward if overlaps else _run_in_order, send)
        return (yield _Collective(run, list(map(encoded, transfers))))

    def gather_shards(self, transfers: Sequence[Transfer], group_size: int) -> Program[None]:
        """All-gathers each bucket from the shards of this replica's group, and unpacks it."""

        def counted(transfer: Transfer) -> Transfer:
            return self._on_device(lambda: self._count(transfer.pack()), transfer.unpack)

        send = functools.partial(self.communicator.gather_shards, group_size=group_size)
        yield _Collective(functools.partial(_run_in_order, send), list(map(counted, transfers)))

    def keep_collective(self, sample: tf.Tensor) -> None:
        """Keeps a collective in the graph, given a non-negative number from its result.

        TensorFlow drops a collective whose result is not read, and other ranks would wait forever.
        """
        self._samples.append(sample)

    def record_bytes(self, earlier: int) -> int:
        """Sets `bytes_sent` to this program's bytes plus `earlier`.

        Returns the part of that total which is known while tracing.
        """
        static = earlier + (self._static_bytes if self.size > 1 else 0)
        parts = list(self._dynamic_bytes)
        if static or not parts:
            parts.append(tf.constant(static, tf.int64))
        total = functools.reduce(tf.add, parts)
        for sample in self._samples:
            total = after(sample, total)
        self._replica.state["bytes_sent"].assign(total, read_value=False)
        return static

    def _count(self, tensor: tf.Tensor) -> tf.Tensor:
        self._static_bytes += byte_size(tensor)
        return tensor

    def _on_device(
        self, pack: Callable[[], tf.Tensor], unpack: Callable[[tf.Tensor], None]
    ) -> Transfer:
        def placed(function: Callable[..., Any], *args: Any) -> Any:
            with tf.device(self._replica.device):
                return function(*args)

        return Transfer(functools.partial(placed, pack), functools.partial(placed, unpack))


class LocalReplicas:
    """The replicas of this process, in one step."""

    def __init__(self, communicator: Communicator, replicas: Sequence[Replica]) -> None:
        self.communicator, self.replicas = communicator, replicas
        self._bytes_sent = 0

    def run(
        self, program: Callable[[Replica, Peers], Program[None]], continues: bool = False
    ) -> None:
        """Runs `program` on all replicas in lockstep, and sets their `bytes_sent`.

        With `continues`, that count includes the previous program's bytes.
        """
        peers = [Peers(self.communicator, replica) for replica in self.replicas]
        programs = list(map(program, self.replicas, peers))
        results: Sequence[Any] = [None] * len(programs)
        while True:
            collectives = list(map(_advance, self.replicas, peers, programs, results))
            if collectives[0] is None:
                break
            with tf.control_dependencies([check for peer in peers for check in peer.checks]):
                results = collectives[0].run([call and call.argument for call in collectives])
            for replica_peers, result in zip(peers, results, strict=True):
                if isinstance(result, Reduced):
                    replica_peers.checks += result.checks
        for replica, replica_peers in zip(self.replicas, peers, strict=True):
            with tf.device(replica.device), tf.control_dependencies(replica_peers.checks):
                sent = replica_peers.record_bytes(self._bytes_sent if continues else 0)
        self._bytes_sent = sent


def _advance(
    replica: Replica, peers: Peers, program: Program[None], result: Any
) -> _Collective | None:
    """Runs the program up to its next collective, or to its end."""
    with tf.device(replica.device), tf.control_dependencies(peers.checks):
        try:
            return program.send(result)
        except StopIteration:
            return None


_Send = Callable[[list[tf.Tensor]], list[tf.Tensor]]


def _run_in_order(send: _Send, by_replica: list[Sequence[Transfer]]) -> list[list[tf.Tensor]]:
    """Sends one bucket while the next is packed. Left alone, TensorFlow would start them all."""
    before_last: list[tf.Tensor] = []
    last: list[tf.Tensor] = []
    for transfers in zip(*by_replica, strict=True):
        with tf.control_dependencies(before_last):
            vectors = [transfer.pack() for transfer in transfers]
        with tf.control_dependencies(last):
            before_last, last = last, _deliver(send, transfers, vectors)
    return [last] * len(by_replica)


def _beside_backward(send: _Send, by_replica: list[Sequence[Transfer]]) -> list[list[tf.Tensor]]:
    """Sends each bucket as soon as the backward pass has finished it."""
    packed, received = [], []
    # The caller's checks may need the last gradient. Sending writes nothing, and need not wait.
    with tf.control_dependencies(None):
        for transfers in zip(*by_replica, strict=True):
            packed.append([transfer.pack() for transfer in transfers])
            received += _deliver(send, transfers, packed[-1])
    for vectors in zip(*packed, strict=True):
        overlap.send_early(vectors)
    return [received] * len(by_replica)


def _deliver(
    send: _Send, transfers: Sequence[Transfer], vectors: list[tf.Tensor]
) -> list[tf.Tensor]:
    received = send(vectors)
    for transfer, vector in zip(transfers, received, strict=True):
        transfer.unpack(vector)
    return received
