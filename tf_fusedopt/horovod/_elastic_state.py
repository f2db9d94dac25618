"""The state of elastic training, in which ranks may fail or join.

A "commit" takes an in-memory snapshot. Ranks go back to it when one is lost, and a rank that joins
gets rank 0's state. A "local" variable is one that each rank trains alone.
"""

from __future__ import annotations

import uuid
import warnings
from collections.abc import Iterable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf
from horovod.common.elastic import ObjectState

from tf_fusedopt._backends.formats import Format
from tf_fusedopt._backends.low_precision import LowPrecisionSlot, Packed, unpacked
from tf_fusedopt._backends.virtual import holder_of
from tf_fusedopt._compat import (
    keras_2,
)
from tf_fusedopt._core import local_variables
from tf_fusedopt._core.any_optimizer import (
    engines_in,
    parts_of,
    sharding_of,
    state_tensors_in,
)
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._state.specs import Placement, StateTensor
from tf_fusedopt._state.variables import backing
from tf_fusedopt.horovod import _collectives
from tf_fusedopt.horovod._broadcast import broadcast_from_root, broadcast_state, optimizers_among
from tf_fusedopt.horovod._communicator import horovod_communicator_of

# After a restart Horovod gives rank 0 to a surviving process, so that rank has the state.
_ROOT = 0
# The kinds of optimizer state that may differ between ranks.
_PER_RANK = (Placement.REPLICA, Placement.PROCESS, Placement.DIVERGING)


class _State(ObjectState):
    """The base of the elastic states. Subclasses list the variables and the optimizers."""

    def __init__(self, **kwargs: Any) -> None:
        for optimizer in self._optimizers():
            _require_elastic(optimizer)
            for engine in engines_in(optimizer):
                # Loaded state that is still pending is kept only if the run resumes past epoch 0.
                engine.restore.settle(resumes=bool(kwargs.get("epoch")))
        super().__init__(hvd.broadcast_object, hvd.rank, **kwargs)
        self._process_id, self._commits = uuid.uuid4().hex, 0
        self._last_members: set[str] = set()
        self._take_snapshot()

    def _variables(self) -> list[tf.Variable]:
        """The variables that all ranks share, unless they are registered as local."""
        raise NotImplementedError

    def _optimizers(self) -> list[model_optimizers.Optimizer]:
        raise NotImplementedError

    def _extra_variables(self) -> list[tf.Variable]:
        """More variables for a commit to save. Listing one here does not broadcast it."""
        return []

    def save(self) -> None:
        self._commits += 1
        self._take_snapshot()
        super().save()

    def restore(self) -> None:
        for variable, value in self._snapshot:
            # `Format.FLOAT32` is 0, and marks a value that needs no decoding.
            variable.assign(unpacked(value, variable.shape) if value.format else value.stored)
        for engine in engines_in(*self._optimizers()):
            engine.state.reload_in_place()
        super().restore()

    def sync(self) -> None:
        members = _collectives.all_gather_json([self._process_id, self._commits])
        # A rank whose count of commits differs from the root's is treated as new. That includes an
        # old rank, if a failure came after some ranks had committed and before others had.
        up_to_date = {process for process, commits in members if commits == members[_ROOT][1]}
        broadcast_state(self._variables(), self._optimizers(), _ROOT, hvd.global_process_set)
        if len(up_to_date) < len(members):
            self._equip_newcomers(self._process_id not in up_to_date)
        if self._last_members - up_to_date and any(
            tensor.spec.is_error_feedback for tensor in self._state_tensors()
        ):
            warnings.warn(
                f"The error feedback of {len(self._last_members - up_to_date)} lost rank(s) is "
                "dropped, so what compression had left unsent there will never be applied.",
                stacklevel=1,
            )
        self._last_members, self._commits = {process for process, _ in members}, members[_ROOT][1]
        self._take_snapshot()
        super().sync()

    def _equip_newcomers(self, is_new: bool) -> None:
        """Gives new ranks the root's per-rank state as the best guess, but no error feedback.

        Error feedback is what a rank's compression has left unsent, so a copy would count twice.
        """
        local = local_variables.ids_with_state(self._optimizers())
        for tensor in self._state_tensors():
            variable = tensor.variable
            if tensor.spec.placement in _PER_RANK and id(variable) not in local:
                if tensor.spec.is_error_feedback:
                    value = tf.zeros(variable.shape, variable.dtype)
                else:
                    value = broadcast_from_root(variable, _ROOT, hvd.global_process_set)
                if is_new:
                    variable.assign(value, read_value=False)

    def _state_tensors(self) -> list[StateTensor]:
        return [
            tensor for optimizer in self._optimizers() for tensor in state_tensors_in(optimizer)
        ]

    def _take_snapshot(self) -> None:
        """Reads the "holders", the variables that really store the values.

        So low-precision state is not widened, and a flat buffer of many tensors takes one read.
        """
        state = [tensor.variable for tensor in self._state_tensors()]
        everything = *self._variables(), *self._extra_variables(), *state
        holders = {id(holder): holder for holder in map(holder_of, everything)}.values()
        self._snapshot: list[tuple[tf.Variable, Packed]] = []  # Frees the last commit first.
        # Not a copy yet: TensorFlow makes one when the variable is next written.
        self._snapshot += [
            (holder, Packed(Format.FLOAT32, holder.read_value())) for holder in holders
        ]
        # A slot (a state tensor, such as a momentum) is "open" while its format is not final. The
        # first step with `lazy=True` may move it to another holder, so it is saved on its own too.
        for slot in (
            variable
            for variable in everything
            if isinstance(variable, LowPrecisionSlot) and variable.is_open
        ):
            format, stored = slot.as_stored()
            self._snapshot.append((slot, Packed(format, tf.convert_to_tensor(stored))))


class KerasState(_State):
    """A model, its optimizers, and any other values, which become attributes.

    Example:
        state = hvd.elastic.KerasState(model, epoch=0, batch=0)

    Args:
        model: A model that is built.
        optimizer: The optimizer of a custom loop. The model's optimizers are included anyway.
        backend: Has no effect.
        **kwargs: Such as `epoch=0, batch=0`, which the callbacks keep up to date.
    """

    def __init__(
        self,
        model: keras.Model,
        optimizer: model_optimizers.Optimizer | None = None,
        backend: Any = None,
        **kwargs: Any,
    ) -> None:
        keras_2.refuse(model)
        keras_2.refuse(optimizer)
        if not model_optimizers.has_all_weights(model):
            raise ValueError("The model must be built first. Call `model.build(input_shape)`.")
        self.model, self._optimizer = model, optimizer
        trainers = (
            [optimizer] if optimizer else list(model_optimizers.stepped_by_fit(model).values())
        )
        if len(trainers) == 1 and not trainers[0].built:
            _require_elastic(trainers[0])
            trainers[0].build(model.trainable_weights)
        if not all(trainer.built for trainer in trainers):
            raise ValueError(
                "`KerasState` cannot build several optimizers, as it does not know which variables "
                "each trains. Call each optimizer's `build(variables)` first."
            )
        super().__init__(**kwargs)
        self._first_optimizers = self._optimizers()

    @property
    def optimizer(self) -> model_optimizers.Optimizer | None:
        return self._optimizer or getattr(self.model, "optimizer", None)

    def restore(self) -> None:
        if list(map(id, self._optimizers())) != list(map(id, self._first_optimizers)):
            raise ValueError(
                "The model's optimizers have changed since its `KerasState` was created, so the "
                "state cannot be restored. Create the `KerasState` after the last `compile`."
            )
        super().restore()

    def _variables(self) -> list[tf.Variable]:
        return list(map(backing, self.model.weights))

    def _extra_variables(self) -> list[tf.Variable]:
        return list(map(backing, self.model.variables))  # These include the random seeds.

    def _optimizers(self) -> list[model_optimizers.Optimizer]:
        found = *model_optimizers.stepped_by_fit(self.model).values(), self._optimizer
        return list(
            {
                id(optimizer): optimizer for optimizer in found if optimizer and optimizer.built
            }.values()
        )


class TensorFlowState(_State):
    """Variables, and any other values, which become attributes.

    Example:
        state = hvd.elastic.TensorFlowState(model.variables + model.optimizer.variables, step=0)

    Args:
        variables: Keras's or TensorFlow's, such as a model's and a built optimizer's.
        session: Must be None.
        **kwargs: Such as `step=0`.
    """

    def __init__(
        self, variables: Iterable[Any] | None = None, session: None = None, **kwargs: Any
    ) -> None:
        if variables is None or session is not None:
            raise ValueError(
                "`TensorFlowState` needs `variables` and takes no `session`, as TensorFlow 2 has "
                "no global variables or sessions."
            )
        self.variables: Sequence[Any] = list(variables)
        super().__init__(**kwargs)

    def _variables(self) -> list[tf.Variable]:
        return list(map(backing, self.variables))

    def _optimizers(self) -> list[model_optimizers.Optimizer]:
        return optimizers_among(self._variables())


def _require_elastic(optimizer: model_optimizers.Optimizer) -> None:
    if any(map(sharding_of, parts_of(optimizer))):
        raise ValueError(
            "Elastic training cannot use sharded state, as a failed rank's shard would be lost. "
            "Leave out `shard_state`, or restart from `hvd.callbacks.Checkpoint`."
        )
    if not (communicator := horovod_communicator_of(optimizer)):
        return
    if communicator.options.process_set is not hvd.global_process_set:
        raise ValueError("Elastic training cannot use a `process_set`, as the ranks change.")
