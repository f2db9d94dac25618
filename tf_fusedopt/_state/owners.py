"""Gives each of some variables an owner: the one replica that computes its update."""

from __future__ import annotations

import itertools
from collections.abc import Iterable
from typing import NamedTuple

from tf_fusedopt._state.buckets import fill_buckets


class Work(NamedTuple):
    variable: int  # The variable's index.
    size: int
    cost: int


def deal(work: Iterable[Work], owners: int, capacity: float) -> list[list[list[int]]]:
    """Returns buckets, each with a list of variables for every owner.

    The costliest variable goes first, always to the owner with the least cost so far. Variables of
    one shape thus stay together, and a bucket keeps all owners busy for about as long. It holds up
    to `capacity` elements, or else one variable for each owner.
    """
    queues: list[list[Work]] = [[] for _ in range(owners)]
    costs = [0] * owners
    for item in sorted(work, key=lambda item: (-item.cost, item.variable)):
        owner = costs.index(min(costs))
        queues[owner].append(item)
        costs[owner] += item.cost
    by_owner = (
        fill_buckets((item.variable, None, max(item.size, 1), capacity / owners) for item in queue)
        for queue in queues
    )
    return [list(bucket) for bucket in itertools.zip_longest(*by_owner, fillvalue=[])]
