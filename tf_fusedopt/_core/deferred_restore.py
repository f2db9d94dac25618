"""Decides whether saved state is used, and when. docs/saving.md gives the rule.

A built optimizer loads it at once. Otherwise it is pending: it is applied at the build if it came
from a `tf.train.Checkpoint`, or if `fit` has an `initial_epoch` above 0, and is else dropped.

Of the state, only the step count and the learning rate exist before the build. A "wrapper" is an
optimizer around this one, such as a `LossScaleOptimizer`. "Assignments" are the hyperparameters
that were assigned during training, which are saved with the state. A `Run` bundles what is saved of
the optimizer, and a `Restoration` is a restore from a `tf.train.Checkpoint` that is in progress.
"""

from __future__ import annotations

import contextlib
import dataclasses
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt._compat import keras_internals, saving_internals, tf_internals
from tf_fusedopt._compat.saving_internals import Entries, Restoration
from tf_fusedopt._core import assignments
from tf_fusedopt._core.assignments import Assignments
from tf_fusedopt._saving import file_format, resuming, tf_checkpoint, weights_file
from tf_fusedopt._saving.header import Header
from tf_fusedopt._saving.loading import LoadPlan, MismatchError, VariableMatch
from tf_fusedopt._saving.resuming import Run
from tf_fusedopt._saving.state_dict import (
    LEARNING_RATE,
    STEP_COUNT,
    LiveState,
    SavedTensor,
    StateDict,
)
from tf_fusedopt._state.variables import assign_copies, value_of
from tf_fusedopt._state.weight_tracking import WeightTracker


class Restorable(Protocol):
    """What `DeferredRestore` needs of an optimizer."""

    weight_tracker: WeightTracker
    model: Callable[[], keras.Model | None]

    @property
    def is_built(self) -> bool: ...

    @property
    def first_epoch(self) -> int: ...

    def run(self) -> Run: ...

    def live_state(self) -> LiveState: ...

    def begin_run(self) -> Assignments: ...

    def keeping_assignments(self, load: Callable[[], None]) -> None: ...


@dataclasses.dataclass(eq=False)
class _Pending:
    saved: StateDict
    restoration: Restoration | None
    # The step count and the learning rate, before the load and after it. If the optimizer's value
    # differs from the second, the user has assigned it since, and it wins over the saved one.
    earlier_step_and_rate: dict[str, np.ndarray]
    step_and_rate: dict[str, np.ndarray]
    resumes: bool = False  # Whether it is certain to be applied. If not, the next `fit` decides.
    has_new_learning_rate: bool = False  # Assigned since the load, even to the same value.
    # The saved hyperparameters that were already applied, before the build.
    hyperparameters: dict[str, Any] = dataclasses.field(default_factory=dict)


class DeferredRestore:
    def __init__(self, optimizer: Restorable) -> None:
        self._optimizer = optimizer
        # The saved values of each wrapper's own variables. They are loaded only if this
        # optimizer's state is.
        self.of_wrappers: dict[Any, Mapping[int, np.ndarray]] = {}
        self._is_loading = False
        self._pending: _Pending | None = None
        # The cached objects to checkpoint, after the state (pending or live) that they stand for.
        self._tree: tuple[object, tf_checkpoint.Tree] | None = None

    @property
    def resumes(self) -> bool:
        """Whether pending state will be applied at the build."""
        return self._pending is not None and self._pending.resumes

    @property
    def to_resume(self) -> StateDict | None:
        """The pending state that the build will apply."""
        return self._pending.saved if self._pending and self.resumes else None

    def state_dict(self) -> StateDict:
        """The pending state dict if there is one, and otherwise the optimizer's."""
        if self._pending is None:
            return resuming.state_dict_of(self._optimizer.run())
        saved, keys = self._pending.saved, file_format.step_and_rate_keys(self._pending.saved)
        reassigned = {
            keys[name]: SavedTensor.holding(value_of(variable))
            for name, variable in self._reassigned_step_and_rate(self._pending).items()
            if name in keys
        }
        return dataclasses.replace(saved, tensors={**saved.tensors, **reassigned})

    def load_state_dict(self, saved: StateDict) -> None:
        """Loads `saved`, or keeps it pending. Warns, and loads nothing, if it does not fit."""
        self._drop_pending()
        try:
            self._require_same_kind(saved)
            if self._optimizer.is_built:
                self._apply(saved, *resuming.plan_resume(self._optimizer.run(), saved))
            elif saved.tensors:
                self._defer(saved.in_memory())
        except MismatchError as mismatch:
            self._skip(mismatch)

    # Keras's files.

    def save(self, store: Any) -> None:
        run, state = self._optimizer.run(), self.state_dict()
        resuming.warn_of_partial_file(run.name, state)
        weights_file.write(store, state, has_weight_slots=bool(run.layout.rule.weight_slots))

    @contextlib.contextmanager
    def loading(self, store: Any) -> Iterator[None]:
        """Checks the saved state on entry, and loads it on exit, once the weights are loaded."""
        saved = weights_file.read(Entries(store), saving_internals.model_in_file())
        self._check_assignments(saved)
        self._is_loading = True
        try:
            yield
        finally:
            self._is_loading = False
        self.load_state_dict(saved)

    def load(self, store: Any) -> None:
        if not self._is_loading:
            with self.loading(store):
                pass

    # TensorFlow's checkpoints.

    def in_checkpoint(self) -> Mapping[str, Any]:
        return self._present_tree().children

    def restore(self, restoration: Restoration) -> None:
        """Restores from a `tf.train.Checkpoint`, which always resumes. Raises on a mismatch."""
        earlier_step_and_rate: dict[str, np.ndarray] = {}

        def check() -> tuple[StateDict, tuple[LoadPlan, VariableMatch] | None]:
            saved = tf_checkpoint.read(restoration, self._optimizer.model)
            self._check_assignments(saved)
            self._drop_pending()
            earlier_step_and_rate.update(self._step_and_rate_values())
            with _raising_for_checkpoint():
                self._require_same_kind(saved)
                if not self._optimizer.is_built:
                    return saved, None
                return saved, resuming.plan_resume(self._optimizer.run(), saved)

        def use(checked: tuple[StateDict, tuple[LoadPlan, VariableMatch] | None]) -> None:
            saved, planned = checked
            tf_checkpoint.restore_weights(restoration, dict(enumerate(saved.owners())))
            self.forget()
            if planned:
                self._apply(saved, *planned, restoration)
            else:
                self._defer(
                    saved.in_memory(), restoration
                ).earlier_step_and_rate = earlier_step_and_rate
                self.settle(resumes=True)
                restoration.count_as_restored(self._present_tree().leaves.values())

        restoration.around_the_rest(check, use)

    # Pending state.

    def settle(self, resumes: bool | None = None) -> None:
        """Keeps or drops pending state. By default it is kept if `fit` has `initial_epoch > 0`."""
        if (pending := self._pending) is None or pending.resumes:
            return
        if resumes is None:
            resumes = self._optimizer.first_epoch > 0
        with tf.init_scope():
            if resumes:
                pending.resumes = True
                self._keeping_reassigned(pending, lambda: self._load_step_and_rate(pending))
                self.finish_build()
                return
            self.forget()
            key = file_format.step_and_rate_keys(pending.saved).get(STEP_COUNT)
            if key and (steps := int(pending.saved.tensors[key].read())):
                warnings.warn(
                    f"Optimizer '{self._optimizer.run().name}' starts afresh, as the weights were "
                    f"loaded before it was built. To resume the saved run after its {steps} steps, "
                    "pass `initial_epoch` to `fit`, or call `optimizer.build` before loading.",
                    stacklevel=2,
                )

    def finish_build(self) -> None:
        if not (pending := self._pending) or not pending.resumes or not self._optimizer.is_built:
            return
        saved, restoration = pending.saved, pending.restoration
        try:
            plan, match = resuming.plan_resume(self._optimizer.run(), saved)
        except MismatchError as mismatch:
            self._drop_pending()
            if restoration:
                raise _for_checkpoint(mismatch) from None
            self._skip(mismatch)
        else:
            self._keeping_reassigned(pending, lambda: self._apply(saved, plan, match, restoration))

    def build_to_resume(self) -> None:
        """Builds the optimizer if pending state waits for that, and its variables are known."""
        model = self._optimizer.model() if self.resumes else None
        if model and model.built and type(model).train_step is keras.Model.train_step:
            model.optimizer.build(model.trainable_weights)

    def note_new_learning_rate(self) -> None:
        if self._pending:
            self._pending.has_new_learning_rate = True

    def forget(self) -> None:
        """Discards pending state, as other state has replaced it."""
        if self._tree and self._tree[0] is self._pending:
            self._tree = None  # Frees the pending arrays, which the tree holds.
        self._pending = None
        self.of_wrappers.clear()

    def _defer(self, saved: StateDict, restoration: Restoration | None = None) -> _Pending:
        self._optimizer.begin_run()
        values = self._step_and_rate_values()
        self._pending = _Pending(saved, restoration, values, values)
        return self._pending

    def _drop_pending(self) -> None:
        """Discards pending state, and undoes what was applied of it before the build."""
        if (pending := self._pending) and pending.resumes:
            reassigned = self._reassigned_step_and_rate(pending)
            for name, variable in self._optimizer.live_state().step_and_rate.items():
                if name in pending.earlier_step_and_rate and name not in reassigned:
                    assign_copies(variable, pending.earlier_step_and_rate[name])
            self._optimizer.begin_run().take_back(pending.hyperparameters)
        self._pending = None

    def _step_and_rate_values(self) -> dict[str, np.ndarray]:
        return {
            name: value_of(variable)
            for name, variable in self._optimizer.live_state().step_and_rate.items()
        }

    def _reassigned_step_and_rate(self, pending: _Pending) -> dict[str, keras.Variable]:
        """The step count and the learning rate, each only if it was assigned since the load."""
        return {
            name: variable
            for name, variable in self._optimizer.live_state().step_and_rate.items()
            if value_of(variable) != pending.step_and_rate.get(name)
            or (name == LEARNING_RATE and pending.has_new_learning_rate)
        }

    def _keeping_reassigned(self, pending: _Pending, load: Callable[[], None]) -> None:
        """Calls `load`, and then puts back the values that the user assigned after loading."""
        reassigned = [
            (variable, value_of(variable))
            for variable in self._reassigned_step_and_rate(pending).values()
        ]
        self._optimizer.keeping_assignments(load)
        pending.step_and_rate = self._step_and_rate_values()
        for variable, value in reassigned:
            assign_copies(variable, value)

    def _load_step_and_rate(self, pending: _Pending) -> None:
        """Loads the step count and the hyperparameters, which callbacks read before the build."""
        resuming.load_step_and_rate(self._optimizer.live_state(), pending.saved)
        if table := pending.saved.tensors.get(assignments.ROLE):
            assigned = self._optimizer.begin_run()
            before = assigned.values()
            assigned.load(table.read())
            loaded = assigned.values().items()
            pending.hyperparameters = {name: value for name, value in loaded if name not in before}
        self._load_wrappers()

    # Shared by both kinds of file.

    def _require_same_kind(self, saved: StateDict) -> None:
        if saved.header and (conflict := saved.header.conflict_with(self._optimizer.run().header)):
            raise MismatchError(conflict)

    def _check_assignments(self, saved: StateDict) -> None:
        # State of another update rule is not checked: an argument of the same name may have another
        # valid range there.
        is_same_rule = saved.header and saved.header.rule == self._optimizer.run().header.rule
        if is_same_rule and (table := saved.tensors.get(assignments.ROLE)):
            self._optimizer.begin_run().values_in(table.read())

    @tf_internals.unchecked_numerics()
    def _apply(
        self,
        saved: StateDict,
        plan: LoadPlan,
        match: VariableMatch,
        restoration: Restoration | None = None,
    ) -> None:
        run = self._optimizer.run()
        if restoration:
            trained = dict(zip(match.saved_indices, match.variables, strict=True))
            tf_checkpoint.restore_weights(restoration, trained)
        plan.run()
        self._optimizer.weight_tracker.forget()
        self._load_wrappers()
        self.forget()
        if restoration:
            leaves = self._present_tree().leaves.values()
            restoration.count_as_restored([*leaves, *run.live.keras_order.values()])
        resuming.warn_of_losses(run, saved, is_tf_checkpoint=restoration is not None)

    def _load_wrappers(self) -> None:
        for wrapper, values in self.of_wrappers.items():
            assign_own_variables(wrapper, values)

    def _present_tree(self) -> tf_checkpoint.Tree:
        """The objects to checkpoint. They are cached, as TensorFlow must get the same each time."""
        run, pending = self._optimizer.run(), self._pending
        if self._tree is None or self._tree[0] is not (pending or run.state):

            def describe() -> Header | None:
                return file_format.to_file(self.state_dict(), self._optimizer.model())[0]

            if pending:
                keys = file_format.step_and_rate_keys(pending.saved) if pending.resumes else {}
                in_use = {
                    keys[name]: variable
                    for name, variable in run.live.step_and_rate.items()
                    if name in keys
                }
                tree = tf_checkpoint.Tree.of_state_dict(pending.saved, in_use, describe)
            else:
                tree = tf_checkpoint.Tree.of_run(run, describe)
            self._tree = pending or run.state, tree
        return self._tree[1]

    def _skip(self, mismatch: MismatchError) -> None:
        """Discards saved state that does not fit, with a warning."""
        self.forget()
        name = self._optimizer.run().name
        warnings.warn(
            f"Skipping the saved state of optimizer '{name}': it {mismatch}.", stacklevel=2
        )


def assign_own_variables(
    wrapper: keras.optimizers.Optimizer, values: Mapping[int, np.ndarray]
) -> None:
    for position, variable in enumerate(keras_internals.own_variables(wrapper)):
        if position in values:
            assign_copies(variable, values[position])


def _for_checkpoint(mismatch: MismatchError) -> ValueError:
    return ValueError(
        f"The checkpoint's optimizer state does not fit: it {mismatch}. To start afresh, restore "
        "the model before `compile`, and leave the optimizer out of the checkpoint."
    )


@contextlib.contextmanager
def _raising_for_checkpoint() -> Iterator[None]:
    try:
        yield
    except MismatchError as mismatch:
        raise _for_checkpoint(mismatch) from None
