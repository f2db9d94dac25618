"""What saved state says about itself, in weights files and in `tf.train.Checkpoint`."""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import tensorflow as tf

from tf_fusedopt._state.layout import Layout

FORMAT_VERSION = 2


@dataclasses.dataclass(frozen=True)
class Header:
    format_version: int
    rule: str
    use_ema: bool
    window: int
    built: bool
    mid_window: bool
    local_replicas: int
    replicas: int
    worker: str  # Empty unless a strategy's replicas span processes.
    own_slots: bool  # Or residuals of each replica's own.
    # With sharded slots: the group's size, this process's first rank, and the alignment.
    sharding: list[int] | None
    # Version 1 has none of the rest.
    positional: list[Any] | None = None  # The role and the variable's index of each numbered key.
    formats: dict[str, str] | None = None  # Of the keys that are narrow.
    shapes: list[list[int]] | None = None  # Of the variables.
    places: list[str | None] | None = None  # Likewise, in the model. See places.py.

    @classmethod
    def describe(
        cls,
        layout: Layout,
        strategy: tf.distribute.Strategy,
        replicas: int,
        built: bool,
        micro_step: int,
    ) -> Header:
        in_strategy = strategy.num_replicas_in_sync
        local = 1 if in_strategy == 1 else len(strategy.extended.worker_devices)
        resolver = strategy.cluster_resolver if local < in_strategy else None
        worker = f"{resolver.task_type}/{resolver.task_id}" if resolver else ""
        mid_window = micro_step % layout.window != 0
        described = layout.rule, layout.use_ema, layout.window, built, mid_window
        sharding = list(dataclasses.astuple(layout.sharding)) if layout.sharding else None
        return cls(FORMAT_VERSION, *described, local, replicas, worker, layout.own_state, sharding)

    @classmethod
    def from_json(cls, text: str | bytes) -> Header:
        try:
            fields = json.loads(text)
            require_known_version(fields["format_version"])
            return cls(**fields)
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise damaged(f"its header cannot be read ({error})") from None

    def to_json(self) -> str:
        return json.dumps(vars(self))

    def conflict_with(self, current: Header) -> str | None:
        """Why the slots that this header describes do not mean the same under `current`."""
        for what, saved, now in (
            ("rule", self.rule, current.rule),
            ("use_ema", self.use_ema, current.use_ema),
            ("gradient_accumulation_steps", self.window, current.window),
        ):
            if saved != now:
                return f"it was saved with {what} {saved!r}, but this optimizer has {now!r}"
        return None

    def lacks_other_workers(self, current: Header) -> bool:
        """Whether part of the open window is in files that this process is not reading."""
        moved = (self.worker, self.replicas) != (current.worker, current.replicas)
        return self.mid_window and moved and bool(self.worker or current.worker)

    @property
    def lacks_shards(self) -> bool:
        return bool(self.sharding and self.sharding[0] > self.local_replicas)

    def lacks_other_ranks(self, current: Header) -> bool:
        """Whether it has one process's residuals or open window, and perhaps not this one's."""
        is_own = self.worker and (self.worker, self.replicas) == (current.worker, current.replicas)
        is_partial = self.local_replicas < self.replicas and (self.mid_window or self.own_slots)
        return is_partial and not is_own and not self.lacks_other_workers(current)


def damaged(how: str) -> ValueError:
    return ValueError(f"The optimizer's saved state is damaged: {how}.")


def require_known_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The optimizer's state has format version {version}, and this release of tf_fusedopt "
            f"reads up to {FORMAT_VERSION}. Upgrade tf_fusedopt."
        )
