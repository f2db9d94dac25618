"""Sums the replicas' gradients, and checks in the same collectives that they have not diverged.

Dense gradients are all-reduced, and sparse ones all-gathered. A "penalty" is a regularizer's
gradient, held as its L1 and L2 factors. An "overwritten" variable takes its gradient as its new
value (Keras's `overwrite_with_gradient`).
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Hashable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import tensorflow as tf

from tf_fusedopt._backends.interface import (
    Gradient,
    Parameter,
    Penalty,
    Source,
    after,
    is_host,
)
from tf_fusedopt._backends.views import compute_dtype
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.consistency import Check, ConsistencyCheck
from tf_fusedopt._distributed.exchanges import local_gradients, packing
from tf_fusedopt._step.gradients import as_dense, entries_of, sparse_gradient, with_distinct_rows

_FINGERPRINT, _LENGTHS = "fingerprint", "lengths"
_A_RANK_HAS_JOINED = (
    "A rank has called `hvd.join()`, but this optimizer needs every rank in each update, as they "
    "share its matrices. Give all ranks the same number of steps, as `fit` does."
)


class Sender(NamedTuple):
    """One replica's input to the reduction."""

    device: str
    parameters: Sequence[Parameter]
    gradients: Sequence[Gradient]
    extras: dict[str, tf.Tensor]  # Small float32 tensors that are summed too.
    facts: dict[str, tf.Tensor]  # Scalars that must be alike on all replicas.
    pattern: object = None  # A Python value that must be alike on all replicas too.
    checks: Sequence[Check] = ()
    # Whether the replicas compare the kinds of their gradients before their first step.
    compares_first_step: bool = False
    is_native: bool = False  # Whether our native ops may pack its buckets.
    needs_all: bool = False  # Whether it is an error that a rank has called Horovod's `join`.


class Reduced(NamedTuple):
    gradients: Sequence[Gradient]
    extras: dict[str, tf.Tensor]
    bytes_sent: tf.Tensor
    checks: Sequence[tf.Operation] = ()  # Nothing may be written before these have run.


@dataclass(frozen=True)
class _Item:
    """One gradient on every local replica, and how all of them send it."""

    index: int
    occurrence: int  # Which occurrence of the variable this is, as it may be listed twice.
    copies: list[Gradient]
    # The form in which it is sent. An overwritten variable has None, and takes the maximum.
    route: Source | None
    penalized: bool


def reduce_gradients(
    communicator: Communicator,
    senders: Sequence[Sender],
    overwritten: Collection[int],
    at_once: bool = False,
) -> list[Reduced]:
    """Returns a result for each local replica. `at_once` takes one sum and at most one gather."""
    if communicator.size == 1:
        return [
            Reduced(sender.gradients, sender.extras, tf.constant(0, tf.int64)) for sender in senders
        ]
    parts = [
        local_gradients.split(communicator, sender.gradients, sender.parameters)
        for sender in senders
    ]
    items = _line_up([shared for shared, _ in parts], overwritten)
    devices, natively = [sender.device for sender in senders], senders[0].is_native
    # The caller's checks may need the last gradient. Sending writes nothing, and need not wait.
    with tf.control_dependencies(None):
        messages = [_Message(communicator, items, *pair, at_once) for pair in enumerate(senders)]
        early = [list(m.early.values()) for m in messages]
        sums = packing.packed_sum(communicator, devices, early, at_once, natively)
    # A failed check cancels the step on all replicas of this process. Another process would wait
    # for ever if the collective of one of them were still running.
    has_peers = communicator.processes > 1 and len(senders) > 1
    running = [bucket for totals in sums for bucket in totals.buckets] if has_peers else []
    with tf.control_dependencies(running):
        lengths = [m.read_early(totals) for m, totals in zip(messages, sums, strict=True)]
    with tf.control_dependencies([check for m in messages for check in m.checks]):
        late = [list(m.late.values()) for m in messages]
        for message, late_sums in zip(
            messages,
            packing.packed_sum(communicator, devices, late, natively=natively),
            strict=True,
        ):
            message.sums.update(zip(message.late, late_sums.tensors, strict=True))
        to_gather = [m.to_gather for m in messages]
        if _LENGTHS in messages[0].early:
            gathered = packing.gather_at_once(communicator, devices, to_gather, lengths)
        else:
            gathered = packing.gather_each(communicator, to_gather)
    return [
        message.unpack(iter(tensors), local)
        for message, tensors, (_, local) in zip(messages, gathered, parts, strict=True)
    ]


def _line_up(gradients: Sequence[Sequence[Gradient]], overwritten: Collection[int]) -> list[_Item]:
    """Matches the replicas' gradients by variable. A replica that lacks one sends zeros."""
    copies_by_key: dict[tuple[int, int], list[Gradient]] = {}
    for position, replica_gradients in enumerate(gradients):
        seen: Counter[int] = Counter()
        for gradient in replica_gradients:
            key = seen[gradient.index], gradient.index
            seen[gradient.index] += 1
            if key not in copies_by_key:
                copies_by_key[key] = [Gradient(gradient.index, Source.ZERO)] * len(gradients)
            copies_by_key[key][position] = gradient

    items = []
    for (occurrence, index), copies in sorted(copies_by_key.items()):
        sources = {copy.source for copy in copies}
        route = Source.DENSE if Source.DENSE in sources else max(sources)
        penalized = any(copy.penalty is not None for copy in copies)
        items.append(
            _Item(index, occurrence, copies, None if index in overwritten else route, penalized)
        )
    return items


class _Message:
    """The tensors that one replica sends.

    Processes that send different collectives wait for each other forever. So a tensor goes `early`,
    during the backward pass, only if all processes send it whatever they have traced. The rest are
    `late`: they wait for the checks.
    """

    def __init__(
        self,
        communicator: Communicator,
        items: Sequence[_Item],
        position: int,
        sender: Sender,
        at_once: bool,
    ) -> None:
        self._communicator, self._items, self._sender = communicator, items, sender
        self._decoders: list[Callable[[tf.Tensor], tf.Tensor]] = []
        self.early: dict[Hashable, tf.Tensor] = dict(sender.extras.items())
        self.late: dict[Hashable, tf.Tensor] = {}
        self.to_gather: list[tf.Tensor] = []
        consistency = communicator.consistency
        with tf.device(sender.device):
            if consistency:
                pattern = sender.pattern, [(i.index, i.route, i.penalized) for i in items]
                shared = [p for p in sender.parameters if not communicator.is_local(p.weight)]
                self._fingerprint = consistency.fingerprint(pattern, shared, sender.facts)
                self.early[_FINGERPRINT] = self._fingerprint.digits
            for item in items:
                self._pack(item, item.copies[position], sender.parameters[item.index])
            # With `at_once` all goes early: a single collective of the wrong size raises an error.
            if consistency is None or at_once:
                self.early, self.late = self.early | self.late, {}
            elif sender.compares_first_step:
                self._send_early_as_agreed(consistency)
            sent = [*self.early.values(), *self.late.values()]
            self._bytes = tf.constant(sum(map(packing.byte_size, sent)), tf.int64)
            # Within one process a gather is no collective, and needs no lengths on the host.
            if at_once and self.to_gather and communicator.processes > 1:
                rank = communicator.rank + position
                self.early[_LENGTHS] = packing.own_lengths(self.to_gather, rank, communicator.size)

    def _pack(self, item: _Item, gradient: Gradient, parameter: Parameter) -> None:
        dtype = compute_dtype(parameter.weight)
        if item.route is None:
            self.to_gather.append(as_dense(gradient, parameter)[tf.newaxis])
        elif item.route == Source.DENSE:
            encoded, decode = self._communicator.encode(as_dense(gradient, parameter))
            self.late[item.index, item.occurrence] = encoded
            self._decoders.append(decode)
        elif item.route == Source.SPARSE:
            # Merging rows saves bytes, but the host must wait for a GPU to learn their number.
            merges = self._communicator.processes > 1 or is_host(parameter.device)
            self.to_gather += (with_distinct_rows if merges else entries_of)(gradient, parameter)
        if item.penalized:
            # The weights are the same everywhere, so a regularizer need only send its scalars.
            for name, scalar in zip(Penalty._fields, gradient.penalty or (None, None), strict=True):
                self.late[item.index, item.occurrence, name] = (
                    tf.zeros([], dtype) if scalar is None else tf.cast(scalar, dtype)
                )

    def _send_early_as_agreed(self, consistency: ConsistencyCheck) -> None:
        """Sends what the first step sent, with zeros for a gradient that this step lacks."""
        if consistency.agreed is None:
            consistency.agreed = {k: tf.TensorSpec(v.shape, v.dtype) for k, v in self.late.items()}
        for key, spec in consistency.agreed.items():
            is_present = key in self.late
            self.early[key] = self.late.pop(key) if is_present else tf.zeros(spec.shape, spec.dtype)

    def read_early(self, sums: packing.Sums) -> tf.Tensor:
        """Starts the checks. Returns the gathered tensors' lengths, if they were sent."""
        with tf.device(self._sender.device):
            self.sums = dict(zip(self.early, sums.tensors, strict=True))
            checks = list(self._sender.checks)
            if consistency := self._communicator.consistency:
                total = self.sums[_FINGERPRINT]
                checks.append(consistency.compare(self._fingerprint, total))
                if self._sender.needs_all:  # The first digit counts the replicas.
                    checks.append(Check(total[:1] == self._communicator.size, [_A_RANK_HAS_JOINED]))
            messages = [message for check in checks for message in check.messages]
            # `first_fault` is the number of the first failed check, or `len(messages)` if none.
            holds = tf.concat([*(check.holds for check in checks), [False]], axis=0)
            numbers = tf.constant(list(range(len(messages) + 1)), tf.float32)
            first_fault = tf.reduce_min(tf.where(holds, float(len(messages)), numbers))
            if consistency and len(sums.buckets) > 1:
                # A failed check must not cancel a bucket for which another process is waiting. And
                # TensorFlow would drop a collective whose result is not read.
                samples = [tf.cast(bucket[0], tf.float32) for bucket in sums.buckets]
                first_fault = after(tf.abs(tf.add_n(samples)), first_fault)
            lengths = [packing.all_lengths(self.sums[_LENGTHS])] if _LENGTHS in self.sums else []
            # A GPU's int32 ops run on the host. Joining all that the host needs takes one copy.
            on_host = tf.cast(tf.concat([[tf.cast(first_fault, tf.int64)], *lengths], 0), tf.int32)
            asserts = (
                tf.debugging.Assert(tf.not_equal(on_host[0], number), [message])
                for number, message in enumerate(messages)
            )
            self.checks = [assertion for assertion in asserts if assertion is not None]
            return on_host[1:]

    def unpack(self, gathered: Iterator[tf.Tensor], local: Sequence[Gradient]) -> Reduced:
        with tf.device(self._sender.device):
            gradients = [*(self._unpack(item, gathered) for item in self._items), *local]
            sizes = [tf.size(tensor, tf.int64) * tensor.dtype.size for tensor in self.to_gather]
            extras = {name: self.sums[name] for name in self._sender.extras}
            return Reduced(gradients, extras, tf.add_n([self._bytes, *sizes]), self.checks)

    def _unpack(self, item: _Item, gathered: Iterator[tf.Tensor]) -> Gradient:
        values = rows = penalty = None
        if item.route is None:
            values = tf.reduce_max(next(gathered), axis=0)
        elif item.route == Source.DENSE:
            values = self._decoders.pop(0)(self.sums[item.index, item.occurrence])
        elif item.route == Source.SPARSE:
            parameter, natively = self._sender.parameters[item.index], self._sender.is_native
            merged = sparse_gradient(
                item.index, next(gathered), next(gathered), parameter, natively
            )
            # The kernels add a row's values in one order. Plain ops on a GPU use atomics, whose
            # sums would round differently on each replica.
            rows, values = (entries_of if natively else with_distinct_rows)(merged, parameter)
        if item.penalized:
            penalty = Penalty(
                *(self.sums[item.index, item.occurrence, name] for name in Penalty._fields)
            )
        source = Source.DENSE if item.route is None else item.route
        return Gradient(item.index, source, values, rows, penalty)
