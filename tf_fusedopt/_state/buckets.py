"""Groups tensors into buckets: for collectives, for shards and for the update."""

from __future__ import annotations

from collections.abc import Hashable, Iterable
from typing import TypeVar

Item = TypeVar("Item")


def fill_buckets(items: Iterable[tuple[Item, Hashable, int, float]]) -> list[list[Item]]:
    """Packs (item, kind, size, capacity) tuples, in order, into buckets of one kind each.

    An item starts a new bucket if it would take its kind's latest one over `capacity`. Items of
    size 0 are left out.
    """
    buckets: list[list[Item]] = []
    # This has each kind's latest bucket, and the total size of its items.
    filling: dict[Hashable, tuple[list[Item], int]] = {}
    for item, kind, size, capacity in items:
        if size > 0:
            bucket, used = filling.get(kind, ([], 0))
            if not bucket or used + size > capacity:
                bucket, used = [], 0
                buckets.append(bucket)
            bucket.append(item)
            filling[kind] = bucket, used + size
    return buckets
