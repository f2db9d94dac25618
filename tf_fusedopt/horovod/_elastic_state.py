"""What elastic training goes back to when a rank is lost, and hands to a rank that joins."""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf
from horovod.common.elastic import ObjectState

from tf_fusedopt import _keras_2
from tf_fusedopt._distribution import held, local_variables
from tf_fusedopt._distribution.optimizers import (
    communicator_of,
    entries_of,
    parts_of,
    settle,
    sharding_of,
    take_own_values,
)
from tf_fusedopt._ops.formats import Format
from tf_fusedopt._ops.narrow import NarrowSlot, Packed, unpacked
from tf_fusedopt._ops.virtual import holder_of
from tf_fusedopt._state.table import Entry, Placement
from tf_fusedopt._state.variables import backing
from tf_fusedopt.horovod import _collectives
from tf_fusedopt.horovod._broadcast import broadcast_state, of_root, optimizers_among

# Horovod gives rank 0 to a process that was there before.
_ROOT = 0
_OWN_STATE = (Placement.REPLICA, Placement.PROCESS, Placement.DIVERGING)


class _State(ObjectState):
    """Subclasses name the variables and the optimizers."""

    def __init__(self, **kwargs: Any) -> None:
        for optimizer in self._optimizers():
            _require_elastic(optimizer)
            settle(optimizer, resumes=bool(kwargs.get("epoch")))
        super().__init__(hvd.broadcast_object, hvd.rank, **kwargs)
        self._process, self._commits = uuid.uuid4().hex, 0
        self._last_team: set[str] = set()
        self._copy_variables()

    def _variables(self) -> list[tf.Variable]:
        """Those that all ranks share, unless they are local."""
        raise NotImplementedError

    def _optimizers(self) -> list[held.Optimizer]:
        raise NotImplementedError

    def _own_variables(self) -> list[tf.Variable]:
        return []

    def save(self) -> None:
        self._commits += 1
        self._copy_variables()
        super().save()

    def restore(self) -> None:
        for variable, value in self._values:
            variable.assign(unpacked(value, variable.shape) if value.format else value.stored)
        for optimizer in self._optimizers():
            take_own_values(optimizer)
        super().restore()

    def sync(self) -> None:
        team = _collectives.share([self._process, self._commits])
        # A failure may also fall between two ranks' commits.
        current = {process for process, commits in team if commits == team[_ROOT][1]}
        broadcast_state(self._variables(), self._optimizers(), _ROOT, hvd.global_process_set)
        if len(current) < len(team):
            self._equip_newcomers(self._process not in current)
        if self._last_team - current and any(e.row.is_held_back for e in self._entries()):
            warnings.warn(
                f"The residuals of {len(self._last_team - current)} lost rank(s) are dropped, "
                "so the steps that they held back will never be applied.",
                stacklevel=1,
            )
        self._last_team, self._commits = {process for process, _ in team}, team[_ROOT][1]
        self._copy_variables()
        super().sync()

    def _equip_newcomers(self, is_new: bool) -> None:
        """The root's momentum and open window are the best guess at what theirs would be."""
        local = local_variables.ids_with_state(self._optimizers())
        for entry in self._entries():
            variable = entry.variable
            if entry.row.placement in _OWN_STATE and id(variable) not in local:
                if entry.row.is_held_back:
                    value = tf.zeros(variable.shape, variable.dtype)
                else:
                    value = of_root(variable, _ROOT, hvd.global_process_set)
                if is_new:
                    variable.assign(value, read_value=False)

    def _entries(self) -> list[Entry]:
        return [entry for each in self._optimizers() for entry in entries_of(each).values()]

    def _copy_variables(self) -> None:
        """Narrow state stays narrow, and an arena is read as one."""
        state = [entry.variable for entry in self._entries()]
        everything = *self._variables(), *self._own_variables(), *state
        holders = {id(each): each for each in map(holder_of, everything)}.values()
        self._values: list[tuple[tf.Variable, Packed]] = []  # Frees the last commit first.
        # Not a copy yet: TensorFlow makes one when the variable is next written.
        self._values += [(each, Packed(Format.FLOAT32, each.read_value())) for each in holders]
        # The first lazy step may move these to another holder.
        for slot in (each for each in everything if isinstance(each, NarrowSlot) and each.is_open):
            format, stored = slot.as_stored()
            self._values.append((slot, Packed(format, tf.convert_to_tensor(stored))))


class KerasState(_State):
    """A model, its optimizers, and any other values, which become attributes.

    Args:
        model: One that has its weights.
        optimizer: That of a custom loop. Those that the model holds are included anyway.
        backend: Has no effect.
        **kwargs: Such as `epoch=0, batch=0`, which the callbacks keep up to date.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: held.Optimizer | None = None,
        backend: Any = None,
        **kwargs: Any,
    ) -> None:
        _keras_2.refuse(model)
        _keras_2.refuse(optimizer)
        if not held.has_all_weights(model):
            raise ValueError("The model must be built first. Call `model.build(input_shape)`.")
        self.model, self._given = model, optimizer
        trainers = [optimizer] if optimizer else list(held.stepped_by_fit(model).values())
        if len(trainers) == 1 and not trainers[0].built:
            _require_elastic(trainers[0])
            trainers[0].build(model.trainable_weights)
        if not all(each.built for each in trainers):
            raise ValueError("With several optimizers, call each one's `build(variables)` first.")
        super().__init__(**kwargs)
        self._first_optimizers = self._optimizers()

    @property
    def optimizer(self) -> held.Optimizer | None:
        return self._given or getattr(self.model, "optimizer", None)

    def restore(self) -> None:
        if list(map(id, self._optimizers())) != list(map(id, self._first_optimizers)):
            raise ValueError("The model was compiled again. Create its `KerasState` after that.")
        super().restore()

    def _variables(self) -> list[tf.Variable]:
        return list(map(backing, self.model.weights))

    def _own_variables(self) -> list[tf.Variable]:
        return list(map(backing, self.model.variables))  # With the random seeds.

    def _optimizers(self) -> list[held.Optimizer]:
        found = *held.stepped_by_fit(self.model).values(), self._given
        return list({id(each): each for each in found if each and each.built}.values())


class TensorFlowState(_State):
    """Variables, and any other values, which become attributes.

    Args:
        variables: Keras's or TensorFlow's, such as a model's and a built optimizer's.
        session: Must be None.
        **kwargs: Such as `step=0`.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: None = None, **kwargs: Any
    ) -> None:
        if variables is None or session is not None:
            raise ValueError("TensorFlow 2 has no sessions or global variables. Pass `variables`.")
        self.variables: Sequence[Any] = list(variables)
        super().__init__(**kwargs)

    def _variables(self) -> list[tf.Variable]:
        return list(map(backing, self.variables))

    def _optimizers(self) -> list[held.Optimizer]:
        return optimizers_among(self._variables())


def _require_elastic(optimizer: held.Optimizer) -> None:
    if any(map(sharding_of, parts_of(optimizer))):
        raise ValueError(
            "Elastic training cannot use sharded state, as a lost rank takes its shard along. "
            "Leave out `shard_state`, or restart from `hvd.callbacks.Checkpoint`."
        )
    if not (communicator := communicator_of(optimizer)):
        return
    if communicator.options.process_set is not hvd.global_process_set:
        raise ValueError("Elastic training cannot use a `process_set`, as the ranks change.")
