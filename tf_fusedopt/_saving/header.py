"""The header of saved state, which records the setup of the optimizer that saved it.

Weights files and `tf.train.Checkpoint`s both hold one. A load checks it against the present setup.
"""

from __future__ import annotations

import dataclasses
import json
from typing import Any

import tensorflow as tf

from tf_fusedopt._backends.formats import Format
from tf_fusedopt._saving import json_fields
from tf_fusedopt._saving.json_fields import dict_of, flag, list_of, or_none, text, tuple_of, whole
from tf_fusedopt._state.layout import Layout

FORMAT_VERSION = 2
FORMATS = dict_of(json_fields.one_of([format.name.lower() for format in Format]))
_MOST_LOCAL_REPLICAS = 1024  # Loading loops over them, so a damaged count must be bounded.
_FIELDS = {
    "format_version": whole(1),
    "rule": text,
    "use_ema": flag,
    "window": whole(1),
    "built": flag,
    "mid_window": flag,
    "local_replicas": whole(1, _MOST_LOCAL_REPLICAS),
    "replicas": whole(1),
    "worker": text,
    "own_slots": flag,
    "sharding": or_none(tuple_of(whole(1), whole(0), whole(1))),
}
_OPTIONAL_FIELDS = {
    "positional": or_none(list_of(tuple_of(text, or_none(whole(0))))),
    "formats": or_none(FORMATS),
    "shapes": or_none(list_of(list_of(or_none(whole(0))))),
    "places": or_none(list_of(or_none(text))),
}


@dataclasses.dataclass(frozen=True)
class Header:
    """The optimizer's setup when it was saved. The fields have the names that files use."""

    format_version: int
    rule: str  # The name of the update rule, such as "adam".
    use_ema: bool
    window: int  # The accumulation steps.
    built: bool
    mid_window: bool  # Whether some gradients were accumulated, and not yet applied.
    local_replicas: int
    replicas: int
    worker: str  # Empty unless a strategy's replicas span processes.
    own_slots: bool  # Whether any state, such as error feedback, differs between replicas.
    # With sharded slots: the group's size, this process's first rank, and the alignment.
    sharding: list[int] | None
    # Version 1 has none of the rest.
    positional: list[Any] | None = None  # Role and variable index, in Keras's order.
    formats: dict[str, str] | None = None  # Of the file's arrays that have low precision.
    shapes: list[list[int]] | None = None  # The shapes of the trained variables.
    places: list[str | None] | None = None  # Their paths in the model: see parameter_paths.py.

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
        return cls(
            format_version=FORMAT_VERSION,
            rule=layout.rule.name,
            use_ema=layout.use_ema,
            window=layout.accumulation_steps,
            built=built,
            mid_window=micro_step % layout.accumulation_steps != 0,
            local_replicas=local,
            replicas=replicas,
            worker=f"{resolver.task_type}/{resolver.task_id}" if resolver else "",
            own_slots=layout.has_replica_state,
            sharding=list(dataclasses.astuple(layout.sharding)) if layout.sharding else None,
        )

    @classmethod
    def from_json(cls, data: str | bytes) -> Header:
        """Raises `ValueError` if it is damaged, or of a later version."""
        try:
            fields = json_fields.parse(data)
            json_fields.require(fields, {"format_version": whole(1)})
            require_known_version(fields["format_version"])
            json_fields.require(fields, _FIELDS, _OPTIONAL_FIELDS)
            if unknown := fields.keys() - _FIELDS.keys() - _OPTIONAL_FIELDS.keys():
                raise json_fields.RecordError(f"it has a field {min(unknown)[:40]!r}")
            header = cls(**fields)
            header._require_consistent()
        except json_fields.RecordError as error:
            raise damaged(f"its header cannot be read ({error})") from None
        return header

    def _require_consistent(self) -> None:
        if self.local_replicas > self.replicas:
            raise json_fields.RecordError("`local_replicas` exceeds `replicas`")
        if self.places is not None:
            named = list(filter(None, self.places))
            is_other_count = self.shapes is not None and len(self.places) != len(self.shapes)
            if is_other_count or len(set(named)) < len(named):
                raise json_fields.RecordError("`places` does not name each variable once")
        if self.positional is not None:
            roles = [(role, index) for role, index in self.positional]
            last = max((index for _, index in roles if index is not None), default=-1)
            if roles[:1] != [("iteration", None)] or len(set(roles)) < len(roles):
                raise json_fields.RecordError(
                    "`positional` lacks the step count, or repeats a role"
                )
            if last >= len(self.shapes or ()):
                raise json_fields.RecordError("`positional` names a variable that `shapes` lacks")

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
                return f"was saved with {what} {saved!r}, but this optimizer has {now!r}"
        return None

    def lacks_other_workers(self, current: Header) -> bool:
        """Whether some of the accumulated gradients are in other workers' files."""
        moved = (self.worker, self.replicas) != (current.worker, current.replicas)
        return self.mid_window and moved and bool(self.worker or current.worker)

    @property
    def lacks_shards(self) -> bool:
        return bool(self.sharding and self.sharding[0] > self.local_replicas)

    def lacks_other_ranks(self, current: Header) -> bool:
        """Whether per-rank error feedback or accumulated gradients may be another rank's."""
        is_own = self.worker and (self.worker, self.replicas) == (current.worker, current.replicas)
        is_partial = self.local_replicas < self.replicas and (self.mid_window or self.own_slots)
        return is_partial and not is_own and not self.lacks_other_workers(current)


class DamagedError(ValueError, OSError):
    """Also an `OSError`, after which `BackupAndRestore` falls back to its second copy."""


def damaged(how: str) -> ValueError:
    return DamagedError(f"The optimizer's saved state is damaged: {how}.")


def require_known_version(version: int) -> None:
    if version > FORMAT_VERSION:
        raise ValueError(
            f"The optimizer's state has format version {version}, and this release of tf_fusedopt "
            f"reads up to {FORMAT_VERSION}. Upgrade tf_fusedopt."
        )
