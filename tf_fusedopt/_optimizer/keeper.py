"""Decides whether saved state is used, and when. docs/saving.md gives the rule."""

from __future__ import annotations

import contextlib
import dataclasses
import re
import warnings
import weakref
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from tf_fusedopt import _compat, _compat_saving
from tf_fusedopt._compat_saving import Entries, Restoration
from tf_fusedopt._optimizer import assignments, open_round
from tf_fusedopt._optimizer.assignments import Assignments
from tf_fusedopt._state import checkpoint, loading, weights_file
from tf_fusedopt._state.following import Follower
from tf_fusedopt._state.layout import Layout
from tf_fusedopt._state.loading import Loading, MismatchError
from tf_fusedopt._state.saved import Array, Held, SavedState
from tf_fusedopt._state.variables import assign_copies, value_of

LACKS_SHARDS = "This file holds only this process's shard"

# Those whose state holds a weight, and waits only for the build.
resuming_keepers: weakref.WeakSet[Keeper] = weakref.WeakSet()


class Kept(Protocol):
    """The optimizer, as its keeper sees it."""

    name: str
    built: bool
    _follower: Follower

    def _held(self) -> Held: ...

    def _layout(self) -> Layout: ...

    def _begin_run(self) -> Assignments: ...

    def _keeping_assignments(self, load: Callable[[], None]) -> None: ...


@dataclasses.dataclass(eq=False)
class _Waiting:
    saved: SavedState
    restoration: Restoration | None
    # The step count and the rate, before the load and after it. What is assigned later wins.
    earlier_head: list[np.ndarray]
    head: list[np.ndarray]
    resumes: bool = False  # Otherwise the next `fit` decides.
    has_new_rate: bool = False  # It may be the one that was there.
    taken: dict[str, Any] = dataclasses.field(default_factory=dict)  # Its hyperparameters in use.


class Keeper:
    def __init__(self, optimizer: Kept) -> None:
        self._optimizer = optimizer
        self.model: Callable[[], keras.Model | None] = lambda: None  # Whose `compile` was given it.
        self.first_epoch: Callable[[], int] = lambda: 0  # Of the `fit` that is training it.
        # The values of the wrappers' own variables. They are used only together with ours.
        self.of_wrappers: dict[Any, Mapping[int, np.ndarray]] = {}
        self._checked: SavedState | None = None
        self._waiting: _Waiting | None = None
        self._tree: tuple[Any, checkpoint.Tree] | None = None

    @property
    def resumes(self) -> bool:
        """Whether state waits only for the build."""
        return self._waiting is not None and self._waiting.resumes

    def saved(self) -> SavedState:
        if self._waiting is None:
            return self._optimizer._held().saved()
        later = {key: Array.holding(value_of(each)) for key, each in self._later_head().items()}
        saved = self._waiting.saved
        return dataclasses.replace(saved, arrays={**saved.arrays, **later})

    def save(self, store: Any) -> None:
        saved = self.saved()
        if saved.header and saved.header.built and saved.header.lacks_shards:
            warnings.warn(
                f"{LACKS_SHARDS} of the state of optimizer '{self._optimizer.name}'. It resumes "
                f"only if each process saves and loads a file of its own. {loading.ALL_RANKS}.",
                stacklevel=2,
            )
        if open_round.lacks_other_processes(saved):
            warnings.warn(
                f"Optimizer '{self._optimizer.name}' is inside a round of local updates, and this "
                "file holds only this process's progress in it. Call `optimizer.synchronize()` on "
                f"all processes first, or save at the end of an epoch. {loading.ALL_RANKS}.",
                stacklevel=2,
            )
        weights_file.write(store, saved)

    @contextlib.contextmanager
    def loading(self, store: Any) -> Iterator[None]:
        """Checks its state at once, and loads it at the end, when the weights have their values."""
        saved = weights_file.read(Entries(store), _compat_saving.model_in_file())
        self._check_assignments(saved)
        self._checked = saved
        try:
            yield
        finally:
            self._checked = None
        self._load(saved)

    def load(self, store: Any) -> None:
        if self._checked is None:
            self._load(weights_file.read(Entries(store), _compat_saving.model_in_file()))

    def _check_assignments(self, saved: SavedState) -> None:
        # Another rule may have other limits for an argument of that name.
        is_ours = saved.header and saved.header.rule == self._optimizer._held().header.rule
        if is_ours and (table := saved.arrays.get(assignments.ROLE)):
            self._optimizer._begin_run().values_in(table.read())

    def _load(self, saved: SavedState) -> None:
        self._drop_waiting()
        held = self._optimizer._held()
        if conflict := saved.header and saved.header.conflict_with(held.header):
            self._refuse(conflict)
        elif self._optimizer.built:
            self.load_now(saved)
        elif saved.arrays:
            self._wait(saved.in_memory())

    def load_now(self, saved: SavedState) -> None:
        try:
            self._run(Loading(saved, self._optimizer._held(), self._optimizer.name), saved)
        except MismatchError as mismatch:
            self._refuse(str(mismatch))

    def restore(self, restoration: Restoration) -> None:
        """A checkpoint always resumes, and raises where it cannot."""
        earlier_head: list[np.ndarray] = []

        def check() -> tuple[SavedState, Loading | None]:
            saved, held = checkpoint.read(restoration, self.model), self._optimizer._held()
            self._check_assignments(saved)
            self._drop_waiting()
            earlier_head.extend(map(value_of, held.head))  # TensorFlow restores these itself.
            if conflict := saved.header and saved.header.conflict_with(held.header):
                raise _unfit(conflict)
            return saved, self._for_checkpoint(saved) if self._optimizer.built else None

        def use(checked: tuple[SavedState, Loading | None]) -> None:
            saved, plan = checked
            checkpoint.restore_weights(restoration, dict(enumerate(saved.owners())))
            self.forget()
            if plan:
                self._run(plan, saved, restoration)
            else:
                self._wait(saved.in_memory(), restoration).earlier_head = earlier_head
                self.settle(resumes=True)
                restoration.count_as_restored(self._present_tree().leaves.values())

        restoration.around_the_rest(check, use)

    def settle(self, resumes: bool | None = None) -> None:
        """Training begins. By default, state that still waits resumes only in a later epoch."""
        if (waiting := self._waiting) is None or waiting.resumes:
            return
        if resumes is None:
            resumes = self.first_epoch() > 0
        with tf.init_scope():
            if resumes:
                waiting.resumes = True
                if self._optimizer._layout().holds_weights:
                    resuming_keepers.add(self)
                self._resume(self._load_head)
                self.finish_build()
                return
            self.forget()
            if "0" in (arrays := waiting.saved.arrays) and (steps := int(arrays["0"].read())):
                warnings.warn(
                    f"Optimizer '{self._optimizer.name}' starts afresh, as the weights were loaded "
                    f"before it was built. To resume the saved run after its {steps} steps, pass "
                    "`initial_epoch` to `fit`, or call `optimizer.build` before loading.",
                    stacklevel=2,
                )

    def finish_build(self) -> None:
        if not (waiting := self._waiting) or not waiting.resumes or not self._optimizer.built:
            return
        saved, restoration = waiting.saved, waiting.restoration
        try:
            plan = Loading(saved, self._optimizer._held(), self._optimizer.name)
        except MismatchError as mismatch:
            self._drop_waiting()
            if restoration:
                raise _unfit(str(mismatch)) from None
            self._refuse(str(mismatch))
        else:
            self._resume(lambda: self._run(plan, saved, restoration))

    def build_to_resume(self) -> None:
        """Where state waits only for the build, and it is known what Keras's step will train."""
        model = self.model()
        if (
            self.resumes
            and model
            and model.built
            and type(model).train_step is keras.Model.train_step
        ):
            model.optimizer.build(model.trainable_weights)

    def note_new_rate(self) -> None:
        if self._waiting:
            self._waiting.has_new_rate = True

    def forget(self) -> None:
        """State from elsewhere has taken the place of any that waits."""
        if self._tree and isinstance(self._tree[0], _Waiting):
            self._tree = None  # It holds all arrays.
        self._waiting = None
        resuming_keepers.discard(self)
        self.of_wrappers.clear()

    def in_checkpoint(self) -> Mapping[str, Any]:
        return self._present_tree().children

    def _wait(self, saved: SavedState, restoration: Restoration | None = None) -> _Waiting:
        self._optimizer._begin_run()
        head = list(map(value_of, self._head()))
        self._waiting = _Waiting(saved, restoration, head, head)
        return self._waiting

    def _drop_waiting(self) -> None:
        """Takes back what was used of it ahead of the build."""
        if (waiting := self._waiting) and waiting.resumes:
            later = self._later_head()
            for key, pair in enumerate(zip(self._head(), waiting.earlier_head, strict=False)):
                if str(key) not in later:
                    assign_copies(*pair)
            self._optimizer._begin_run().take_back(waiting.taken)
        self._waiting = None

    def _head(self) -> Sequence[keras.Variable]:
        return self._optimizer._held().head

    def _later_head(self) -> dict[str, keras.Variable]:
        """Those of the step count and the rate that have been assigned since the load."""
        assert self._waiting
        waiting, head = self._waiting, self._head()
        return {
            str(key): each
            for key, (each, left) in enumerate(zip(head, waiting.head, strict=False))
            if value_of(each) != left or (key == 1 and waiting.has_new_rate)
        }

    def _resume(self, load: Callable[[], None]) -> None:
        waiting = self._waiting
        assert waiting
        later = [(each, value_of(each)) for each in self._later_head().values()]
        self._optimizer._keeping_assignments(load)
        waiting.head = list(map(value_of, self._head()))
        for variable, value in later:
            assign_copies(variable, value)

    def _load_head(self) -> None:
        """Callbacks read these before the first step builds the optimizer."""
        assert self._waiting
        saved = self._waiting.saved
        for variable, value in loading.head_of(saved, self._optimizer._held()):
            assign_copies(variable, value)
        if assigned := saved.arrays.get(assignments.ROLE):
            run = self._optimizer._begin_run()
            own = run.values()
            run.take(assigned.read())
            self._waiting.taken = {n: value for n, value in run.values().items() if n not in own}
        self._load_wrappers()

    def _for_checkpoint(self, saved: SavedState) -> Loading:
        try:
            return Loading(saved, self._optimizer._held(), self._optimizer.name)
        except MismatchError as mismatch:
            raise _unfit(str(mismatch)) from None

    @_compat.unchecked_numerics()
    def _run(
        self, plan: Loading, saved: SavedState, restoration: Restoration | None = None
    ) -> None:
        held = self._optimizer._held()
        if restoration:
            checkpoint.restore_weights(
                restoration, dict(zip(plan.indices, held.trained, strict=False))
            )
        plan.run()
        open_round.restore_weights(saved, held, plan.indices)
        self._optimizer._follower.forget()
        self._load_wrappers()
        self.forget()
        if restoration:
            restoration.count_as_restored([*self._present_tree().leaves.values(), *held.positional])
        for text in _cautions(saved, held, is_checkpoint=restoration is not None):
            warnings.warn(
                f"The saved state of optimizer '{self._optimizer.name}' {text}.", stacklevel=2
            )

    def _load_wrappers(self) -> None:
        for wrapper, values in self.of_wrappers.items():
            assign_own(wrapper, values)

    def _present_tree(self) -> checkpoint.Tree:
        """TensorFlow asks several times, and must get the same objects."""
        held, waiting = self._optimizer._held(), self._waiting
        if self._tree is None or self._tree[0] is not (waiting or held.state):

            def describe() -> Any:
                return self.saved().header_within(self.model())

            if waiting:
                pairs = loading.head_of(waiting.saved, held) if waiting.resumes else ()
                head = {str(key): variable for key, (variable, _) in enumerate(pairs)}
                tree = checkpoint.Tree.of_waiting(waiting.saved, head, describe)
            else:
                tree = checkpoint.Tree.of_held(held, describe)
            self._tree = waiting or held.state, tree
        return self._tree[1]

    def _refuse(self, reason: str) -> None:
        self.forget()
        warnings.warn(
            f"Skipping the saved state of optimizer '{self._optimizer.name}': {reason}.",
            stacklevel=2,
        )


def assign_own(wrapper: keras.optimizers.Optimizer, values: Mapping[int, np.ndarray]) -> None:
    for position, variable in enumerate(_compat_saving.own_variables(wrapper)):
        if position in values:
            assign_copies(variable, values[position])


def _unfit(reason: str) -> ValueError:
    return ValueError(
        f"The checkpoint's optimizer state does not fit: {reason}. To start afresh, restore the "
        "model before `compile`, and leave the optimizer out of the checkpoint."
    )


def _cautions(saved: SavedState, held: Held, is_checkpoint: bool) -> list[str]:
    found = []
    if saved.header and saved.header.lacks_other_ranks(held.header):
        found.append(
            f"is that of one process among {saved.header.replicas} replicas, and lacks the others' "
            f"residuals and accumulated gradients. To resume exactly, {loading.ALL_RANKS}"
        )
    if "groups" in saved.arrays and "groups" not in held.state.named:
        found.append("was saved with groups, which it lacks")
    if _residuals_in(saved.arrays) - _residuals_in(held.state.named):
        found.append("was saved with another `exchange`, so what that held back is dropped")
    if not is_checkpoint and any(each.name.startswith("lora_") for each in held.trained):
        found.append(
            "is of LoRA's factors, which Keras's files merge into the kernels and set to 0, so the "
            "run does not go on as it would have. A `tf.train.Checkpoint` resumes it"
        )
    return found


def _residuals_in(keys: Iterable[str]) -> set[str]:
    return {key.partition("_")[0] for key in keys if re.match("(gradient|update)_residual_", key)}
