"""Sends gradients in a few bits, and keeps the error. docs/slow-links.md has the mathematics."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import tensorflow as tf

from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.exchange import rules
from tf_fusedopt._distribution.exchange.entries import compressor_of
from tf_fusedopt._distribution.exchange.packing import byte_size
from tf_fusedopt._distribution.exchange.protocol import (
    Exchange,
    Stages,
    is_matrix,
    require_listed_once,
)
from tf_fusedopt._distribution.exchange.reduction import (
    Reduced,
    Sender,
    reduce_gradients,
    sender_of,
    step_after,
)
from tf_fusedopt._ops import packed
from tf_fusedopt._ops.interface import Buffers, Gradient, Operand, Source
from tf_fusedopt._ops.packed import CODE_GROUP
from tf_fusedopt._ops.views import compute_dtype
from tf_fusedopt._state import shards
from tf_fusedopt._state.table import Merge, Placement, Row, Saved
from tf_fusedopt._state.variables import backing, is_overwritten
from tf_fusedopt._step import calls
from tf_fusedopt._step.gradients import densified
from tf_fusedopt._step.plan import Plan
from tf_fusedopt._step.replica import Replica

_RESIDUAL = "gradient_residual"
# A replica's gradient counts as an overflow from here on, so that no sum can become one.
_MAX_SQUARE_SUM = 2.0**200


@dataclass(frozen=True)
class QuantizedSum(Exchange):
    bits: int
    lazy: bool

    name, own_state = "Quantized", True

    def rows(self, rows: Iterable[Row], variables: Sequence[Any]) -> Iterator[Row]:
        yield from rows
        for index, variable in enumerate(variables):
            weight = backing(variable)
            goes_by_rows = self.lazy and variable.name == "embeddings"
            is_exempt = goes_by_rows or is_overwritten(variable)
            if is_matrix(weight) and compute_dtype(weight) == tf.float32 and not is_exempt:
                own = Placement.REPLICA, Merge.MEAN, Saved.LISTED
                yield Row(_RESIDUAL, index, None, None, 0, *own, is_held_back=True)

    def rounds(self, buffers: Buffers, is_sparse: bool) -> bool:
        return _RESIDUAL in buffers.of_exchange and not (self.lazy and is_sparse)

    def describe(self, plan: Plan, index: int, buffers: Buffers, replicas: int) -> str:
        if self.rounds(buffers, index in plan.sparse):
            return f"in {self.bits} bits"
        return super().describe(plan, index, buffers, replicas)

    def stages(self, communicator: Communicator, replicas: Sequence[Replica]) -> Stages:
        return {0: functools.partial(self._run, communicator, replicas)}

    def _run(self, communicator: Communicator, replicas: Sequence[Replica]) -> None:
        given = [replica.drain(replica.gradients()) for replica in replicas]
        buffers, everything = replicas[0].state.buffers, list(itertools.chain(*given))
        sparse = {each.index for each in everything if each.source == Source.SPARSE}
        present = sorted({each.index for each in everything})
        rounded = [index for index in present if self.rounds(buffers[index], index in sparse)]
        parts = [
            _Part(replica, own, rounded, self.bits, communicator.size)
            for replica, own in zip(replicas, given, strict=True)
        ]
        senders = [part.sender() for part in parts]
        results = reduce_gradients(communicator, senders, replicas[0].plan.overwritten, True)
        with tf.control_dependencies([check for each in results for check in each.checks]):
            for part, reduced in zip(parts, results, strict=True):
                part.agree(reduced)
            groups = parts[0].groups
            if communicator.has_all_to_all and 2 < communicator.size <= groups:
                sums = [_sum_in_parts(communicator, parts[0])]
            elif groups:
                gathered = communicator.gather_words([part.encode(0, groups) for part in parts])
                sums = [
                    part.decode(0, groups, words, communicator.size)
                    for part, words in zip(parts, gathered, strict=True)
                ]
            else:
                sums = [[] for _ in parts]
            for part, own in zip(parts, sums, strict=True):
                part.update(own)


def _sum_in_parts(communicator: Communicator, part: _Part) -> list[tf.Tensor]:
    """Each rank sums one part. It adds its own gradient unrounded, and then rounds the sum."""
    ranks, rank, groups = communicator.size, communicator.rank, part.groups
    edges = [groups * each // ranks for each in range(ranks + 1)]
    lengths = [(end - begin) * part.words_of_group for begin, end in itertools.pairwise(edges)]
    sent = [0 if each == rank else length for each, length in enumerate(lengths)]
    begin, end = edges[rank : rank + 2]
    with tf.device(part.device):
        for_others = tf.concat([part.encode(0, begin), part.encode(end, groups)], axis=0)
    others = part.decode(begin, end, communicator.all_to_all(for_others, sent), ranks - 1)
    (gathered,) = communicator.gather_words([part.encode(begin, end, others)], lengths)
    return part.decode(0, groups, gathered, 1)


class _Part:
    """One replica's work, between the collectives. Its codes are addressed by their groups."""

    def __init__(
        self,
        replica: Replica,
        gradients: Sequence[Gradient],
        rounded: Sequence[int],
        bits: int,
        replicas: int,
    ) -> None:
        self._replica, self._bits, self._replicas = replica, bits, replicas
        self._buffers, self.device = replica.state.buffers, replica.state.device
        self._kernels = replica.plan.of_exchange()
        self._residuals = {
            i: Buffers(own.name, own.device, own.of_exchange[_RESIDUAL])
            for i, own in zip(rounded, map(self._buffers.__getitem__, rounded), strict=True)
        }
        self.groups = sum(map(packed.groups_of, self._residuals.values()))
        self.words_of_group, self._sent = packed.words_of_group(bits), 0
        require_listed_once([g for g in gradients if g.index in self._residuals], self._buffers)
        self._checks: list[tf.Tensor] = []
        with tf.device(self.device):
            self._gradients = [
                densified(each, self._buffers[each.index], self._checks)
                if each.index in self._residuals
                else each
                for each in gradients
            ]
        self._values = {each.index: each.values for each in self._gradients}

    def sender(self) -> Sender:
        replica, extras = self._replica, {}
        if replica.step.settings.skip_nonfinite and self._gradients:
            with tf.device(self.device):
                scaled = replace(replica.step, divisor=tf.minimum(replica.step.divisor, 1))
                own = calls.measure(replica.plan, scaled, self._buffers, self._gradients)
                # Not `~(a < b)`, which Grappler turns into `a >= b`. A NaN would pass that.
                extras["overflows"] = tf.where(own < _MAX_SQUARE_SUM, 0.0, 1.0)
        small = [
            Gradient(each.index, Source.ZERO, penalty=each.penalty)
            if each.index in self._residuals
            else each
            for each in self._gradients
        ]
        return sender_of(replica, small, **extras)._replace(pattern=list(self._residuals))

    def agree(self, reduced: Reduced) -> None:
        self._reduced, self._step = reduced, step_after(self._replica, reduced)
        with tf.device(self.device), tf.control_dependencies(self._checks):
            is_finite = tf.equal(reduced.extras.get("overflows", 0), 0)
            self._zero_or_nan = tf.where(is_finite, tf.constant(0, tf.float64), math.nan)
        step = replace(self._replica.as_whole_batch(self._replicas), active=self._step.active)
        self._codec_step = calls.with_rule(step, rules.drift)  # An op must name some rule.

    def encode(self, begin: int, end: int, addends: Sequence[tf.Tensor] = ()) -> tf.Tensor:
        """`addends` are as `decode` gives them for the same groups."""
        words, left = [], iter(addends)
        for call in self._calls(begin, end):
            with tf.device(call.device):
                operands = [self._with_gradient(each, next(left, None)) for each in call.operands]
                quantize = compressor_of(call).quantize
                words.append(quantize(call.step, operands, self._bits, self._zero_or_nan))
        self._sent += sum(map(byte_size, words))
        with tf.device(self.device):
            return tf.concat(words or [tf.zeros([0])], axis=0)

    def _with_gradient(self, operand: Operand, values: tf.Tensor | None) -> Operand:
        index, (begin, end) = operand.gradient.index, packed.span_of(operand.buffers)
        if (own := self._values.get(index)) is not None:
            (own,) = shards.cut(tf.reshape(own, [-1]), [(begin, end - begin)])
            values = own if values is None else values + tf.cast(own, tf.float32)
        if values is None:
            return operand
        return Operand(operand.buffers, Gradient(index, Source.DENSE, values))

    def decode(self, begin: int, end: int, words: tf.Tensor, senders: int) -> list[tf.Tensor]:
        """The senders' sum for each variable with such groups, at the scale of the gradients."""
        sums = []
        with tf.device(self.device):
            left = tf.reshape(words, [senders, (end - begin) * self.words_of_group])
        for call in self._calls(begin, end):
            groups = [packed.groups_of(each.buffers) for each in call.operands]
            offsets = (each * CODE_GROUP for each in itertools.accumulate(groups, initial=0))
            sizes = (packed.size_of(each.buffers) for each in call.operands)
            with tf.device(call.device):
                length = sum(groups) * self.words_of_group
                own, left = left[:, :length], left[:, length:]
                values = compressor_of(call).dequantize(call.step, call.operands, self._bits, own)
                sums += shards.cut(values, list(zip(offsets, sizes, strict=False)))
        return sums

    def _calls(self, begin: int, end: int) -> list[calls.Call]:
        """In the order of the variables, whichever devices and implementations these have."""
        pieces, first = list(self._buffers), 0
        runs: list[list[Gradient]] = []
        kind = None
        for index, residual in self._residuals.items():
            low, high = ((edge - first) * CODE_GROUP for edge in (begin, end))
            span = max(low, 0), min(high, packed.size_of(residual))
            first += packed.groups_of(residual)
            if span[0] < span[1]:
                pieces[index] = replace(residual, span=span)
                if kind != (kind := (residual.device, self._kernels.variables[index].choice)):
                    runs.append([])
                runs[-1].append(Gradient(index, Source.ZERO))
        return [c for run in runs for c in calls.sort(self._kernels, self._codec_step, pieces, run)]

    def update(self, sums: Sequence[tf.Tensor]) -> None:
        replica, step, total = self._replica, self._step, None
        with tf.device(self.device):
            whole = {
                index: tf.reshape(values, self._buffers[index].weight.shape)
                for index, values in zip(self._residuals, sums, strict=True)
            }
            gradients = [
                replace(each, source=Source.DENSE, values=whole[each.index])
                if each.index in whole
                else each
                for each in self._reduced.gradients
            ]
            if step.settings.skip_nonfinite and gradients:
                total = calls.measure(replica.plan, step, self._buffers, gradients)
                total += self._zero_or_nan
            sent = self._reduced.bytes_sent + self._sent * (self._replicas > 1)
            replica.state["bytes_sent"].assign(sent, read_value=False)
            replica.finish(step, gradients, replica.update(step, gradients, total))
