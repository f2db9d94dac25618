"""Gives a replica its value of a row, whichever replicas have saved it, and in whichever format."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf

from tf_fusedopt._ops.formats import Format
from tf_fusedopt._ops.narrow import Narrow, Packed, unpacked
from tf_fusedopt._state.table import Entry, Merge, Span
from tf_fusedopt._state.variables import assign_copies, copies_of


class SavedCopy(NamedTuple):
    read: Callable[[], np.ndarray]  # As it is stored.
    format: Format = Format.FLOAT32
    span: Span | None = None


class Recipient(NamedTuple):
    position: int  # Among this process's replicas.
    rank: int  # Among those that take over from the saved ones.
    ranks: int
    sums: bool  # Whether their gradients are summed, and not averaged.


def covers(saved: Sequence[SavedCopy], span: Span) -> bool:
    reached, end = span
    for first, last in sorted(each.span for each in saved if each.span):
        reached = max(reached, last) if first <= reached else reached
    return reached >= end


def sources(entry: Entry, saved: Sequence[SavedCopy], to: Recipient) -> list[SavedCopy]:
    """The copies that its value is made of."""
    merge, span = entry.row.merge, entry.spans[to.position] if entry.spans else None
    if merge is Merge.LAYOUT:
        return []
    if span or saved[0].span:
        begin, end = span or (0, entry.variable.shape.num_elements())
        # Groups hold the same pieces, so one of each will do.
        pieces = {each.span or (0, end): each for each in saved}
        return [
            each for (first, last), each in pieces.items() if max(begin, first) < min(end, last)
        ]
    if to.ranks == len(saved):
        return [saved[to.rank]]
    return {Merge.FIRST: list(saved[:1]), Merge.KEEP: []}.get(merge, list(saved))


def restore(
    entry: Entry, saved: Sequence[SavedCopy], to: Recipient, weight: tf.Variable | None = None
) -> None:
    """A remainder is converted by way of `weight`, which must have its saved value by now."""
    row = entry.row
    target = entry.copies[to.position] if row.per_replica else entry.variable
    span = entry.spans[to.position] if entry.spans else None

    def values(copy: SavedCopy) -> np.ndarray:
        if copy.format is Format.FLOAT32:
            return copy.read()
        upper = weight
        if copy.span and copy.format is Format.REMAINDER:
            upper = tf.reshape(weight, [-1])[slice(*copy.span)]
        whole = target.shape if span is None else weight.shape  # type: ignore[union-attr]
        shape = [copy.span[1] - copy.span[0]] if copy.span else whole
        return unpacked(Packed(copy.format, copy.read()), shape, upper).numpy()

    if not (chosen := sources(entry, saved, to)):
        return
    first = chosen[0]
    if first.span != span or (span and len(chosen) > 1):
        cut = _cut(span or (0, target.shape.num_elements()), chosen, values, target.dtype)
        assign_copies(target, cut.reshape(target.shape))
    elif row.merge is Merge.MAX and len(chosen) > 1:
        assign_copies(target, np.max(list(map(values, chosen)), axis=0))
    elif row.merge in (Merge.TOTAL, Merge.MEAN) and to.ranks != len(saved):
        total = sum(values(each).astype(np.float64) for each in chosen)
        shares = to.ranks if row.merge is Merge.TOTAL and to.sums else len(saved)
        assign_copies(target, np.asarray(total / shares))
    elif row.take:
        row.take(first.read())
    elif all(_is_stored_as(each, first.format) for each in copies_of(target)):
        stored = first.read()
        for copy in copies_of(target):
            copy.assign_stored(stored)
    else:
        assign_copies(target, values(first))


def _is_stored_as(variable: tf.Variable, format: Format) -> bool:
    return isinstance(variable, Narrow) and variable.format is format


def _cut(
    span: Span,
    saved: Sequence[SavedCopy],
    values: Callable[[SavedCopy], np.ndarray],
    dtype: tf.DType,
) -> np.ndarray:
    begin, end = span
    fitted = np.zeros(end - begin, dtype.as_numpy_dtype)
    for copy in saved:
        first, last = copy.span or (0, end)
        low, high = max(begin, first), min(end, last)
        fitted[low - begin : high - begin] = values(copy).ravel()[low - first : high - first]
    return fitted
