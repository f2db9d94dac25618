"""Saved state from inside a round of local updates, where each replica has its own weights."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from tf_fusedopt._distribution.exchange.rounds import ROUND
from tf_fusedopt._state.saved import Held, SavedState
from tf_fusedopt._state.state import own_weight_key
from tf_fusedopt._state.variables import assign_copies, copies_of


def lacks_other_processes(saved: SavedState) -> bool:
    header = saved.header
    return bool(header and header.local_replicas < header.replicas and _is_open(saved))


def restore_weights(saved: SavedState, held: Held, indices: Sequence[int]) -> None:
    """Once the model has given all replicas the first one's. `indices` are the saved ones."""
    if not (saved.header and _is_open(saved)):
        return
    for variable, index in zip(held.trained, indices, strict=False):
        keys = [own_weight_key(index, p) for p in range(1, saved.header.local_replicas)]
        others = [saved.arrays[key].read() for key in keys if key in saved.arrays]
        first, *copies = copies_of(variable)
        if held.state.layout.own_weights and len(others) == len(copies):
            for copy, value in zip(copies, others, strict=True):
                assign_copies(copy, value)
        elif others:
            assign_copies(variable, np.mean([first.numpy(), *others], axis=0, dtype=np.float64))


def _is_open(saved: SavedState) -> bool:
    return ROUND in saved.arrays and bool(saved.arrays[ROUND].read())
