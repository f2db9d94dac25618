"""Makes an assigned argument reach the steps that were traced, or refuses it."""

from __future__ import annotations

from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._optimizer import arguments, hyperparameters
from tf_fusedopt._optimizer.hyperparameters import is_set, is_source
from tf_fusedopt._optimizer.stepping import Stepping
from tf_fusedopt._state import variables as variable_state


class ScheduledRateError(ValueError, TypeError):
    """Keras's optimizers raise a `TypeError` for it."""


class Reassignable(Stepping):
    def __setattr__(self, name: str, value: Any) -> None:
        if self._check_of(name) is None:
            super().__setattr__(name, value)
        elif "_built" in vars(self):
            self._reassign(name, self._checked(name, value))
        else:
            # Untracked: Keras would take a source's variable for a part of the positional state.
            self.__dict__[name] = self._checked(name, value)
        if self._assignments is not None:
            self._assignments.note(name)

    def _reassign(self, name: str, value: Any) -> None:
        built, old = self._built, vars(self).get(name)
        if is_set(old):
            self.__dict__["_once_set"] = self._once_set | {name}
        is_real = isinstance(self._check_of(name), arguments.Real)
        only_a_number = is_real and name in self._once_set and not any(map(is_source, (old, value)))
        before = self._held_by_traces() if built.traced and not (only_a_number and old) else None
        self.__dict__[name] = value
        try:
            if before is not None and self._held_by_traces() != before:
                raise ValueError("The step was traced without it. Create a new optimizer.")
        except ValueError as error:
            self.__dict__[name] = old
            raise ValueError(f"`{name}` cannot change from {old!r} to {value!r}. {error}") from None
        numbers = hyperparameters.numbers_in(self._hyperparameters(), built.hyperparameters)
        variable_state.assign_copies(self._state[hyperparameters.ROLE], numbers)

    def _held_by_traces(self) -> tuple[Any, ...]:
        """All that a traced step holds as a constant."""
        plan, values = self._plan(Communicator(), loss_scale=None), self._hyperparameters()
        for index, variable in enumerate(plan.variables):
            variable.lazy &= index in plan.sparse
        return (
            *(plan, self._exchange(), self.skip_nonfinite, self.implementation),
            hyperparameters.flags_in(values),
            {name: id(value) for name, value in values.items() if is_source(value)},
        )

    @property
    def learning_rate(self) -> Any:
        return super().learning_rate

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        if not tf.is_tensor(value):
            value = arguments.learning_rate(value)
        old = self._rate_source
        if isinstance(old, keras.optimizers.schedules.LearningRateSchedule) and not callable(value):
            raise ScheduledRateError(
                f"`learning_rate` cannot change to {value!r}, as it follows a "
                f"{type(old).__name__}. `ReduceLROnPlateau` and `LearningRateScheduler` need an "
                "optimizer whose rate is a number. To scale a schedule, call `group = "
                "optimizer.add_group(model.trainable_weights)` before training, and assign "
                "`group.learning_rate_scale` from a callback."
            )
        if (
            self.built
            and self._built.traced
            and value is not old
            and (callable(value) or callable(old))
        ):
            raise ValueError(
                f"`learning_rate` cannot change from {old!r} to {value!r}. Once a step has been "
                "traced, only a number can take a number's place. Create a new optimizer."
            )
        keras.optimizers.Optimizer.learning_rate.fset(self, value)
        self._keeper.note_new_rate()
