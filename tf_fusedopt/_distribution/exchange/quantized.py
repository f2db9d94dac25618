"""Sends gradients in a few bits, and keeps the error. docs/slow-links.md has the mathematics."""

from __future__ import annotations

import bisect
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
from tf_fusedopt._ops import native, nonfinite, packed, portable_pieces
from tf_fusedopt._ops.interface import Buffers, Clip, Gradient, Operand, Source, Step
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
# Brings such squares into the range of float32, in which they are sent.
_SQUARES_SHRINK = 2.0**-90


@dataclass(frozen=True)
class QuantizedSum(Exchange):
    bits: int
    lazy: bool

    name, own_state = "Quantized", True

    def rows(self, rows: Iterable[Row], variables: Sequence[Any]) -> Iterator[Row]:
        yield from rows
        for index, variable in enumerate(variables):
            weight = backing(variable)
            # Also a lazy table: only its gradients will tell whether it is tied, and so dense.
            is_float32 = compute_dtype(weight) == tf.float32
            if is_matrix(weight) and is_float32 and not is_overwritten(variable):
                own = Placement.REPLICA, Merge.MEAN, Saved.LISTED
                yield Row(_RESIDUAL, index, None, None, 0, *own, is_held_back=True, in_arena=True)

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
            tiles = parts[0].tiles
            if communicator.has_all_to_all and 2 < communicator.size <= tiles:
                sums = [_sum_in_parts(communicator, parts[0])]
            elif tiles:
                gathered = communicator.gather_words([part.encode(0, tiles) for part in parts])
                sums = [
                    part.decode(0, tiles, words, communicator.size)
                    for part, words in zip(parts, gathered, strict=True)
                ]
            else:
                sums = [[] for _ in parts]
            for part, own in zip(parts, sums, strict=True):
                part.update(own)


def _sum_in_parts(communicator: Communicator, part: _Part) -> list[tf.Tensor]:
    """Each rank sums one part. It adds its own gradient unrounded, and then rounds the sum."""
    ranks, rank, tiles = communicator.size, communicator.rank, part.tiles
    edges = part.even_edges(ranks)
    lengths = [part.words_between(begin, end) for begin, end in itertools.pairwise(edges)]
    sent = [0 if each == rank else length for each, length in enumerate(lengths)]
    begin, end = edges[rank : rank + 2]
    with tf.device(part.device):
        for_others = tf.concat([part.encode(0, begin), part.encode(end, tiles)], axis=0)
    others = part.decode(begin, end, communicator.all_to_all(for_others, sent), ranks - 1)
    (gathered,) = communicator.gather_words([part.encode(begin, end, others)], lengths)
    return part.decode(0, tiles, gathered, 1)


class _Part:
    """One replica's work, between the collectives. Its codes are addressed by their tiles."""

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
        self._tiles = {i: packed.tiles_of(own, bits) for i, own in self._residuals.items()}
        words = (each.words for each in self._tiles.values() for _ in range(each.total))
        self._words_before = list(itertools.accumulate(words, initial=0))
        self.tiles, self._sent = len(self._words_before) - 1, 0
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

    def words_between(self, begin: int, end: int) -> int:
        return self._words_before[end] - self._words_before[begin]

    def even_edges(self, parts: int) -> list[int]:
        """Each part has about as many words, and at least one tile."""
        edges = [0]
        for part in range(1, parts + 1):
            edge = bisect.bisect_left(self._words_before, self._words_before[-1] * part // parts)
            edges.append(min(max(edge, edges[-1] + 1), self.tiles - (parts - part)))
        return edges

    def sender(self) -> Sender:
        small = [
            Gradient(each.index, Source.ZERO, penalty=each.penalty)
            if each.index in self._residuals
            else each
            for each in self._gradients
        ]
        with tf.device(self.device):
            extras = self._measured()
        return sender_of(self._replica, small, **extras)._replace(pattern=list(self._residuals))

    def _measured(self) -> dict[str, tf.Tensor]:
        """Whether its gradient overflows, and its share of the mean square of norm over limit."""
        step, extras = self._replica.step, {}
        self._nan = tf.constant(math.nan, tf.float64)
        is_clipped = step.settings.clip != Clip.NONE and bool(self._residuals)
        if not (is_clipped or step.settings.skip_nonfinite):
            return {}
        scaled = replace(step, divisor=tf.minimum(step.divisor, 1))
        if is_clipped and step.settings.clip != Clip.GLOBAL_NORM:
            # A matrix's norm also bounds its elements, so it serves for a clip by value too.
            squares = self._square_sums_of_matrices(scaled)
            rest = [g for g in self._gradients if g.penalty or g.index not in self._residuals]
            total = tf.reduce_sum(squares) + self._square_sum(scaled, rest)
        else:
            squares = total = self._square_sum(scaled, self._gradients)
        if step.settings.skip_nonfinite:
            self._nan = nonfinite.nan_after(total)
            # Not `~(a < b)`, which Grappler turns into `a >= b`. A NaN would pass that.
            extras["overflows"] = tf.where(total < _MAX_SQUARE_SUM, 0.0, 1.0)
        if is_clipped:
            limit = step.hyperparameters["clip_limit"] * step.divisor / scaled.divisor
            share = tf.math.divide_no_nan(squares * self._replicas, tf.square(limit))
            share = tf.minimum(share, _MAX_SQUARE_SUM) * _SQUARES_SHRINK
            extras["excess"] = tf.cast(share, tf.float32)
        return extras

    def _square_sum(self, step: Step, gradients: Sequence[Gradient]) -> tf.Tensor:
        return calls.measure(self._replica.plan, step, self._buffers, gradients)

    def _square_sums_of_matrices(self, step: Step) -> tf.Tensor:
        def as_piece(index: int) -> Operand:
            residual, values = self._residuals[index], self._values.get(index)
            size = residual.weight.shape.num_elements()
            flat = tf.zeros([size]) if values is None else tf.reshape(values, [size])
            return Operand(replace(residual, span=(0, size)), Gradient(index, Source.DENSE, flat))

        sums = []
        for call in self._calls(_for_any_rule(step), 0, self.tiles):
            updater = native if call.implementation is native else portable_pieces
            with tf.device(call.device):
                pieces = [as_piece(each.gradient.index) for each in call.operands]
                sums.append(updater.measure_pieces(call.step, pieces)[:, 0])
        return tf.concat(sums, axis=0)

    def agree(self, reduced: Reduced) -> None:
        self._reduced, self._step = reduced, step_after(self._replica, reduced)
        with tf.device(self.device), tf.control_dependencies(self._checks):
            is_finite = tf.equal(reduced.extras.get("overflows", 0), 0)
            self._zero_or_nan = tf.where(is_finite, tf.constant(0, tf.float64), self._nan)
            scales = self._residual_factors(reduced.extras.get("excess"))
        step = _for_any_rule(self._replica.as_whole_batch(self._replicas))
        self._codec_step = replace(step, active=self._step.active, scales=scales)

    def _residual_factors(self, excess: tf.Tensor | None) -> tf.Tensor:
        """A residual is kept at the scale of a clipped gradient. Otherwise the rounding error of a
        spike would outlast the clip, and outweigh the next gradients.
        """
        ones = tf.ones([len(self._buffers), 2], tf.float64)
        if excess is None:
            return ones
        factors = tf.math.rsqrt(tf.maximum(tf.cast(excess, tf.float64) / _SQUARES_SHRINK, 1))
        # In few bits, so that devices agree on them whatever their roots' last place.
        factors = tf.cast(packed.bfloat16_values(packed.bfloat16_bits(factors)), tf.float64)
        if factors.shape.rank == 0:
            return ones * factors
        places = {index: place for place, index in enumerate(self._residuals)}
        by_variable = [places.get(index, 0) for index in range(len(self._buffers))]
        return ones * tf.gather(factors, tf.constant(by_variable, tf.int64))[:, None]

    def encode(self, begin: int, end: int, addends: Sequence[tf.Tensor] = ()) -> tf.Tensor:
        """`addends` are as `decode` gives them for the same tiles."""
        words, left = [], iter(addends)
        for call in self._calls(self._codec_step, begin, end):
            with tf.device(call.device):
                operands = [self._with_gradient(each, next(left, None)) for each in call.operands]
                quantize = compressor_of(call).quantize
                words.append(quantize(call.step, operands, self._bits, self._zero_or_nan))
        self._sent += sum(map(byte_size, words))
        with tf.device(self.device):
            return tf.concat(words or [tf.zeros([0])], axis=0)

    def _with_gradient(self, operand: Operand, values: tf.Tensor | None) -> Operand:
        index = operand.gradient.index
        if (own := self._values.get(index)) is not None:
            values = own if values is None else values + tf.cast(own, tf.float32)
        if values is None:
            return operand
        return Operand(operand.buffers, Gradient(index, Source.DENSE, values))

    def decode(self, begin: int, end: int, words: tf.Tensor, senders: int) -> list[tf.Tensor]:
        """The senders' sum for each variable with such tiles, at the scale of the gradients."""
        sums: list[tf.Tensor] = []
        with tf.device(self.device):
            left = tf.reshape(words, [senders, self.words_between(begin, end)])
        for call in self._calls(self._codec_step, begin, end):
            residuals = [each.buffers for each in call.operands]
            with tf.device(call.device):
                length = sum(packed.words_of_codes(each, self._bits) for each in residuals)
                own, left = left[:, :length], left[:, length:]
                values = compressor_of(call).dequantize(call.step, call.operands, self._bits, own)
                padded = tf.split(values, list(map(packed.padded_size, residuals)))
                sums += map(_in_shape_of, residuals, padded)
        return sums

    def _calls(self, step: Step, begin: int, end: int) -> list[calls.Call]:
        """In the order of the variables, whichever devices and implementations these have."""
        pieces, first = list(self._buffers), 0
        runs: list[list[Gradient]] = []
        kind = None
        for index, residual in self._residuals.items():
            span = max(begin - first, 0), min(end - first, self._tiles[index].total)
            first += self._tiles[index].total
            if span[0] < span[1]:
                pieces[index] = replace(residual, span=span)
                if kind != (kind := (residual.device, self._kernels.variables[index].choice)):
                    runs.append([])
                runs[-1].append(Gradient(index, Source.ZERO))
        return [call for run in runs for call in calls.sort(self._kernels, step, pieces, run)]

    def update(self, sums: Sequence[tf.Tensor]) -> None:
        replica, step, total = self._replica, self._step, None
        with tf.device(self.device):
            whole = dict(zip(self._residuals, sums, strict=True))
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


def _for_any_rule(step: Step) -> Step:
    """An op must name a rule that has a kernel, also where it runs none."""
    return calls.with_rule(step, rules.drift)


def _in_shape_of(buffers: Buffers, padded: tf.Tensor) -> tf.Tensor:
    shape = buffers.weight.shape
    if padded.shape[0] > shape.num_elements():
        (padded,) = shards.cut(padded, [(0, shape.num_elements())])
    return tf.reshape(padded, shape)
