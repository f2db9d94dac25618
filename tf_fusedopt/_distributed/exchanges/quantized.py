"""Sends gradients in a few bits. docs/slow-links.md has the mathematics.

A gradient is cut into tiles, which are encoded separately into 32-bit words. An "error" is a
variable's error feedback (what rounding has lost so far), paired with its gradient.
"""

from __future__ import annotations

import bisect
import itertools
import numbers
from collections.abc import Sequence
from dataclasses import dataclass

import tensorflow as tf

from tf_fusedopt._backends import compression, wire_format
from tf_fusedopt._backends.interface import Gradient, Parameter, Source
from tf_fusedopt._distributed.exchanges.collectives import Peers, Program
from tf_fusedopt._distributed.exchanges.compressed import Bucket, CompressedAllReduce
from tf_fusedopt._public import serializable


@serializable
@dataclass(frozen=True)
class Quantized(CompressedAllReduce):
    """Sends the matrices' gradients in a few bits each, with error feedback.

    Example:
        optimizer = hvd.DistributedOptimizer(fo.FusedAdamW(exchange=fo.Quantized(4)))

    Args:
        bits: The bits per gradient element: 8, 4 or 2.
    """

    bits: int = 4

    def __post_init__(self) -> None:
        if not isinstance(self.bits, numbers.Integral) or self.bits not in (8, 4, 2):
            raise ValueError(f"`bits` must be 8, 4 or 2. Received: bits={self.bits!r}")
        vars(self).update(bits=int(self.bits))

    def describe_compression(self) -> str:
        return f"in {self.bits} bits"

    def sum(self, bucket: Bucket, peers: Peers) -> Program[list[tf.Tensor]]:
        codec = _Codec(bucket, self.bits)
        if peers.communicator.has_all_to_all and 2 < peers.size <= codec.tiles:
            return (yield from _sum_in_parts(codec, peers))
        gathered = yield from peers.all_gather(codec.encode(0, codec.tiles))
        return codec.decode(0, codec.tiles, gathered, peers.size)


def _sum_in_parts(codec: _Codec, peers: Peers) -> Program[list[tf.Tensor]]:
    """A reduce-scatter and then an all-gather, both quantized.

    Each rank sums one range of tiles. It adds its own gradient unrounded, and quantizes the sum.
    """
    edges = codec.even_edges(peers.size)
    lengths = [codec.words_between(begin, end) for begin, end in itertools.pairwise(edges)]
    sent_lengths = [0 if rank == peers.rank else length for rank, length in enumerate(lengths)]
    begin, end = edges[peers.rank : peers.rank + 2]
    for_others = tf.concat([codec.encode(0, begin), codec.encode(end, codec.tiles)], axis=0)
    received = yield from peers.all_to_all(for_others, sent_lengths)
    sum_of_others = codec.decode(begin, end, received, peers.size - 1)
    gathered = yield from peers.all_gather(codec.encode(begin, end, sum_of_others), lengths)
    return codec.decode(0, codec.tiles, gathered, 1)


class _Codec:
    """Quantizes any range of a bucket's tiles, which are numbered through all its variables."""

    def __init__(self, bucket: Bucket, bits: int) -> None:
        self._bucket, self._bits = bucket, bits
        self._tilings = [wire_format.tiles_of(error, bits) for error in bucket.errors]
        words = (tiling.words for tiling in self._tilings for _ in range(tiling.total))
        self._words_before = list(itertools.accumulate(words, initial=0))
        self.tiles = len(self._words_before) - 1

    def words_between(self, begin: int, end: int) -> int:
        return self._words_before[end] - self._words_before[begin]

    def even_edges(self, parts: int) -> list[int]:
        """Returns the bounds of `parts` ranges of about equal size, each with at least one tile."""
        edges = [0]
        for part in range(1, parts + 1):
            edge = bisect.bisect_left(self._words_before, self._words_before[-1] * part // parts)
            edges.append(min(max(edge, edges[-1] + 1), self.tiles - (parts - part)))
        return edges

    def encode(self, begin: int, end: int, addends: Sequence[tf.Tensor] = ()) -> tf.Tensor:
        """Quantizes tiles `begin` to `end`, after adding `addends`, which `decode` returned."""
        errors = self._errors_between(begin, end)
        for error, addend in zip(errors, addends, strict=False):
            if (values := error.gradient.values) is not None:
                addend += tf.cast(values, tf.float32)
            error.gradient = Gradient(error.index, Source.DENSE, addend)
        return compression.quantize(self._bucket.step, errors, self._bits, self._bucket.square_sum)

    def decode(self, begin: int, end: int, words: tf.Tensor, senders: int) -> list[tf.Tensor]:
        """Returns the senders' summed gradient, for each variable that has some of these tiles."""
        errors = self._errors_between(begin, end)
        return compression.dequantize(self._bucket.step, errors, self._bits, words, senders)

    def _errors_between(self, begin: int, end: int) -> list[Parameter]:
        errors, first = [], 0
        for error, tiling in zip(self._bucket.errors, self._tilings, strict=True):
            low, high = max(begin - first, 0), min(end - first, tiling.total)
            first += tiling.total
            if low < high:
                errors.append(error.replace(shard_range=(low, high)))
        return errors
