"""Keras's interface to a fused optimizer: its constructor, methods, config and saving."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat, _compat_saving, _interrupts, _keras_2
from tf_fusedopt._distribution import world
from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.exchange.rounds import ROUND
from tf_fusedopt._ops.views import View
from tf_fusedopt._optimizer import (
    arguments,
    hyperparameters,
    summary,
    wrappers,
)
from tf_fusedopt._optimizer.declaration import COMMON
from tf_fusedopt._optimizer.exclusions import Exclusions
from tf_fusedopt._optimizer.groups import ONE, Group, Groups
from tf_fusedopt._optimizer.hyperparameters import is_set
from tf_fusedopt._optimizer.keeper import Keeper
from tf_fusedopt._optimizer.public import refuse_horovods_wrapper, refuse_overrides
from tf_fusedopt._optimizer.reassigning import Reassignable
from tf_fusedopt._optimizer.skips import Skips
from tf_fusedopt._state import checkpoint, listing
from tf_fusedopt._state.allocator import allocate
from tf_fusedopt._state.following import Follower
from tf_fusedopt._state.header import Header
from tf_fusedopt._state.layout import STATISTICS, Layout
from tf_fusedopt._state.saved import Held
from tf_fusedopt._state.state import State
from tf_fusedopt._state.variables import copies_of, value_of
from tf_fusedopt._step.constraints import constrain


class FusedOptimizer(Reassignable):
    """docs/api.md describes the arguments that all fused optimizers share."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        refuse_horovods_wrapper(cls)

    def __init__(self, *given: Any, **named: Any) -> None:
        refuse_overrides(type(self))
        options = {n: self._checked(n, value) for n, value in self._bound(given, named).items()}
        groups, exclusions = options.pop("groups"), options.pop("exclusions")
        # Keras takes only a number for `ema_momentum`.
        ours = dict.fromkeys(["ema_momentum", *COMMON, *self._ARGUMENTS])
        own = {name: options.pop(name) for name in ours}
        super().__init__(arguments.learning_rate(options.pop("learning_rate")), **options)
        self._groups, self._exclusions = Groups(groups), Exclusions(exclusions)
        for name, value in own.items():
            setattr(self, name, value)
        self._require_fit_of_exchange()
        self._strategy, self._keeper = tf.distribute.get_strategy(), Keeper(self)
        self._follower, self._skips = Follower(), Skips()
        self._communicator = world.communicator_under(self._strategy)
        with tf.init_scope(), _compat.unchecked_numerics():
            self._state = State(Layout("", (), False, 1, False), allocate(STATISTICS))

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "loss_scale_factor":  # Each of Keras's wrappers assigns it on what it wraps.
            wrappers.notice(self)

    def __str__(self) -> str:
        return _keras_2.describe(self)

    @property
    def skipped_steps(self) -> tf.Tensor:
        """How many updates were skipped for inf or NaN."""
        return tf.convert_to_tensor(self._state["skipped_steps"])

    @property
    @_compat.unchecked_numerics()
    def grad_norm(self) -> tf.Tensor | None:
        """The last update's global norm before clipping, or None if steps do not compute it."""
        measures = self.built and self._built.measures
        return tf.convert_to_tensor(self._state["grad_norm"]) if measures else None

    @property
    def bytes_sent(self) -> tf.Tensor:
        """The payload that this replica handed to collectives in the last update."""
        return tf.convert_to_tensor(self._state["bytes_sent"])

    def exclude_from_weight_decay(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Switches off `weight_decay` and `regularizer` for some variables. Calls add up.

        Args:
            var_list: Variables.
            var_names: Regular expressions. Each is searched in `variable.name`, or in
                `variable.path` if it holds a `/`.
        """
        self._exclusions.decay.add(var_list, var_names)

    def add_group(
        self,
        var_list: Iterable[Any] | None = None,
        var_names: Iterable[str] | None = None,
        learning_rate_scale: float = ONE,
        weight_decay_scale: float = ONE,
        state_dtype: str | None = None,
    ) -> Group:
        """Gives some variables their own scales of the rate and the decay, which can change later.

        Call it before the optimizer is built. Where groups overlap, the later call wins for each
        option that it gives.

        Args:
            var_list, var_names: As in `exclude_from_weight_decay`.
            learning_rate_scale: At 0 the weights stay as they are, while the slots advance.
            weight_decay_scale: Scales `weight_decay` and `regularizer`, but no layer's regularizer.
            state_dtype: The format of the group's slots, in the place of the optimizer's.
        """
        scales = learning_rate_scale, weight_decay_scale
        format = None if state_dtype is None else self._usable(state_dtype)
        return self._groups.add(var_list, var_names, scales, format)

    @property
    def groups(self) -> tuple[Group, ...]:
        """In the order of the calls of `add_group`."""
        return tuple(self._groups.all)

    def update_step(self, gradient: Any, variable: Any, learning_rate: Any) -> None:
        raise NotImplementedError(
            "A fused optimizer updates all variables together. Call `apply(grads, variables)`."
        )

    def finalize_variable_values(self, var_list: Iterable[Any]) -> None:
        """With `use_ema`, replaces the variables by their averages, once there are any."""
        if not (self.use_ema and self.built):
            return
        indices = [self._index_of(variable) for variable in var_list]
        if not self._follower.is_in_fit:
            self._follower.note(indices)  # A custom loop may put the present weights back.
        with _interrupts.deferred(), self._follower.own_change():
            for replica in self._state.replicas:
                has_averages = replica["micro_step"] >= self._layout().window
                for index in indices:
                    if (buffers := replica.buffers[index]).average is not None:
                        view = View(buffers, has_averages)
                        with tf.device(buffers.device):
                            view.write_weight(view.read(buffers.average))
                            constrain(view, self._built.variables[index].constraint)

    def summary(self, print_fn: Callable[[str], object] | None = print) -> str:
        """Prints and returns a table of each variable's path, state, decay and transport.

        Whether a regularizer is fused is known once a step has been traced.
        """
        if not self.built:
            raise ValueError("`summary()` needs a built optimizer. Train it, or call `build`.")
        plan, built = self._plan(Communicator(), loss_scale=None), self._built
        text = summary.table(
            built.variables,
            plan,
            self._exchange(),
            self._state,
            built.regularizer_paths,
            self._communicator.size,
            is_set(self.weight_decay),
            self._groups.describe() if self.groups else (),
        )
        if print_fn is not None:
            print_fn(text)
        return text

    def _applied_and_skipped(self) -> tuple[float, float]:
        """The numbers of updates so far. One that only some replicas skip counts in part."""
        applied = int(value_of(self._micro_step)) // (self.gradient_accumulation_steps or 1)
        skipped = float(value_of(self._state["skipped_steps"]))
        if self.built and self._built.skips_alone:
            # Such a step counts all the same, and the skips are known when the round ends.
            skipped /= self._communicator.size
            return applied - int(value_of(self._state[ROUND])) - skipped, skipped
        return applied, skipped

    def _keeping_assignments(self, load: Callable[[], None]) -> None:
        values, scales = self._begin_run().values(), dict(self._groups.assigned)
        load()
        self._begin_run().assign(values)
        for place, scale in scales.items():
            self._groups.assign(*place, scale)

    def _held(self) -> Held:
        with tf.init_scope():
            # `tf.saved_model.save` asks from inside a graph, where there are no values.
            micro_step = int(copies_of(self._micro_step)[0]) if tf.executing_eagerly() else 0
        header = Header.describe(
            self._layout(), self._strategy, self._communicator.size, self.built, micro_step
        )
        return Held(
            header, self._state, self._positional, self._built.variables if self.built else ()
        )

    @property
    def variables(self) -> list[keras.Variable]:
        """Stock Keras's state in its order, and then the masters, marks and groups, if any."""
        return [*self._positional, *listing.listed_of(self._state.entries)]

    def set_weights(self, weights: Sequence[Any]) -> None:
        if not self.built:
            raise ValueError("`set_weights()` needs a built optimizer. Call `build(variables)`.")
        listing.assign_list(self.name, self._state.entries, self._positional, list(weights))
        self._keeper.forget()

    @_compat.unchecked_numerics()
    def save_own_variables(self, store: Any) -> None:
        self._keeper.save(store)

    def load_own_variables(self, store: Any) -> None:
        self._keeper.load(store)

    def _state_in_checkpoint(self, is_exported: bool) -> Mapping[str, Any]:
        if not is_exported:
            return self._keeper.in_checkpoint()
        values = self._hyperparameters().items()
        sources = {n: v for n, v in values if isinstance(v, keras.Variable | tf.Variable)}
        resident = self._built.resident.variables if self.built else {}
        return checkpoint.exported(self._held(), sources | resident)

    def _restore(self, restoration: _compat_saving.Restoration) -> None:
        self._keeper.restore(restoration)

    def get_config(self) -> dict[str, Any]:
        config = super().get_config()
        config.update({name: getattr(self, name) for name in (*self._ARGUMENTS, *COMMON)})
        config = {
            name: hyperparameters.serialize(value)
            for name, value in config.items()
            if name not in ("regularizer", "exchange")
        }
        config["regularizer"] = self.regularizer and keras.regularizers.serialize(self.regularizer)
        if self.exchange:
            config["exchange"] = keras.saving.serialize_keras_object(self.exchange)
        if exclusions := self._exclusions.get_config():
            config["exclusions"] = exclusions
        if self.groups:
            config["groups"] = self._groups.get_config()
        return config

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> FusedOptimizer:
        sources = {
            name: keras.saving.deserialize_keras_object(value, custom_objects)
            for name, value in config.items()
            if isinstance(value, dict) and "class_name" in value
        }
        return cls(**config | sources)


class LayerwiseOptimizer(FusedOptimizer):
    """The base of the rules that scale each variable's step by a trust ratio."""

    def exclude_from_layer_adaptation(
        self, var_list: Iterable[Any] | None = None, var_names: Iterable[str] | None = None
    ) -> None:
        """Fixes some variables' trust ratio at 1. Arguments as in `exclude_from_weight_decay`."""
        self._exclusions.adaptation.add(var_list, var_names)
