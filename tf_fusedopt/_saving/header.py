"""The header of saved state, which records the setup of the optimizer that saved it.

Weights files and `tf.train.Checkpoint`s both hold one. A load checks it against the present setup.

A tensor's "role" is the kind of state that it holds, such as `momentum`. Its role and the index of
its variable identify it. A "window" is the gradient accumulation steps that make one update.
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
_MAX_LOCAL_REPLICAS = 1024  # Loading loops over them, so a damaged count must be bounded.
_FIELDS = {
    "format_version": whole(1),
    "rule": text,
    "use_ema": flag,
    "window": whole(1),
    "built": flag,
    "mid_window": flag,
    "local_replicas": whole(1, _MAX_LOCAL_REPLICAS),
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
    window: int  # The optimizer's `gradient_accumulation_steps`.
    built: bool
    mid_window: bool  # Whether some gradients were accumulated, and not yet applied.
    local_replicas: int  # The number of replicas in the process that saved.
    replicas: int  # The number of replicas in all processes.
    worker: str  # The task that saved, such as "worker/0", under a multi-worker strategy. Else "".
    own_slots: bool  # Whether any state, such as error feedback, differs between replicas.
    # If the state is sharded (ZeRO-1), this has the number of shards, the rank of the process's
    # first replica, and the shards' alignment in bytes.
    sharding: list[int] | None

    # The fields below were added in format version 2.
    # Entry n is the (role, variable index) of the array whose key in the file is the number n.
    positional: list[Any] | None = None
    formats: dict[str, str] | None = None  # Maps each low-precision array's key to its format.
    shapes: list[list[int]] | None = None  # The shapes of the trained variables.
    # Each trained variable's path in the model, such as `layers/dense:1/kernel`. None means that
    # the variable is outside the model, and "" that the model no longer has it.
    places: list[str | None] | None = None

    @classmethod
    def describe(
        cls,
        layout: Layout,
        strategy: tf.distribute.Strategy,
        replicas: int,
        built: bool,
        micro_step: int,
    ) -> Header:
        strategy_replicas = strategy.num_replicas_in_sync
        local_replicas = 1 if strategy_replicas == 1 else len(strategy.extended.worker_devices)
        resolver = strategy.cluster_resolver if local_replicas < strategy_replicas else None
        return cls(
            format_version=FORMAT_VERSION,
            rule=layout.rule.name,
            use_ema=layout.use_ema,
            window=layout.accumulation_steps,
            built=built,
            mid_window=micro_step % layout.accumulation_steps != 0,
            local_replicas=local_replicas,
            replicas=replicas,
            worker=f"{resolver.task_type}/{resolver.task_id}" if resolver else "",
            own_slots=layout.has_replica_state,
            sharding=list(dataclasses.astuple(layout.sharding)) if layout.sharding else None,
        )

    @classmethod
    def from_json(cls, data: str | bytes) -> Header:
        """Raises `ValueError` if the header is damaged, or has a later format version."""
        try:
            fields = json_fields.parse(data)
            json_fields.require(fields, {"format_version": whole(1)})
            require_known_version(fields["format_version"])
            json_fields.require(fields, _FIELDS, _OPTIONAL_FIELDS)
            if unknown := fields.keys() - _FIELDS.keys() - _OPTIONAL_FIELDS.keys():
                raise json_fields.RecordError(f"it has an unknown field {min(unknown)[:40]!r}")
            header = cls(**fields)
            header._require_consistent()
        except json_fields.RecordError as error:
            raise damaged(f"its header cannot be read ({error})") from None
        return header

    def _require_consistent(self) -> None:
        if self.local_replicas > self.replicas:
            raise json_fields.RecordError("`local_replicas` exceeds `replicas`, the total")
        if self.places is not None:
            paths = list(filter(None, self.places))
            count_differs = self.shapes is not None and len(self.places) != len(self.shapes)
            if count_differs or len(set(paths)) < len(paths):
                raise json_fields.RecordError(
                    "the list of variable paths, `places`, repeats a path or has the wrong length"
                )
        if self.positional is not None:
            tensors = [(role, index) for role, index in self.positional]
            max_index = max((index for _, index in tensors if index is not None), default=-1)
            if tensors[:1] != [("iteration", None)] or len(set(tensors)) < len(tensors):
                raise json_fields.RecordError(
                    "the list of state tensors, `positional`, repeats a tensor or does not begin "
                    "with the step count"
                )
            if max_index >= len(self.shapes or ()):
                raise json_fields.RecordError(
                    "the list of state tensors, `positional`, refers to a variable that is "
                    "missing from `shapes`"
                )

    def to_json(self) -> str:
        return json.dumps(vars(self))

    def conflict_with(self, current: Header) -> str | None:
        """Names a setting that keeps the state from loading under `current`, if there is one."""
        for setting, saved, now in (
            ("rule", self.rule, current.rule),
            ("use_ema", self.use_ema, current.use_ema),
            ("gradient_accumulation_steps", self.window, current.window),
        ):
            if saved != now:
                return f"was saved with {setting} {saved!r}, but this optimizer has {now!r}"
        return None

    def lacks_other_workers(self, current: Header) -> bool:
        """Whether some of the accumulated gradients are in other workers' files."""
        is_other_worker = (self.worker, self.replicas) != (current.worker, current.replicas)
        return self.mid_window and is_other_worker and bool(self.worker or current.worker)

    @property
    def lacks_shards(self) -> bool:
        """Whether other processes hold some shards of the state."""
        return bool(self.sharding and self.sharding[0] > self.local_replicas)

    def lacks_other_ranks(self, current: Header) -> bool:
        """Whether per-rank error feedback or accumulated gradients may be another rank's."""
        is_same_worker = self.worker and (self.worker, self.replicas) == (
            current.worker,
            current.replicas,
        )
        is_partial = self.local_replicas < self.replicas and (self.mid_window or self.own_slots)
        return is_partial and not is_same_worker and not self.lacks_other_workers(current)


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
