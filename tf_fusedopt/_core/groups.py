"""Parameter groups: which variables have options of their own.

An exclusion, from weight decay or from the trust ratio, is kept like a group. "The script" is the
user's code, as opposed to saved state. A `Selector` holds the variables and patterns that choose
the members of one group or exclusion.
"""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._core.selector import KEYS, Selector, checked_config
from tf_fusedopt._state.specs import Saved, StateSpec
from tf_fusedopt._state.state import State
from tf_fusedopt._state.variables import assign_copies, value_of

SCALES = ("learning_rate_scale", "weight_decay_scale")
# A group's options that are fixed at the build.
_OPTIONS = ("state_dtype", "rule", "fan_in_axes")
# Maps each exclusion's key in the config to the optimizer's method that adds to it.
_EXCLUSIONS = {"decay": "exclude_from_weight_decay", "adaptation": "exclude_from_layer_adaptation"}


class _NotGiven(float):
    """A scale that was not passed. An earlier group's scale applies, or else 1."""


ONE = _NotGiven(1.0)


def _scale_property(column: int) -> property:
    def get(group: Group) -> float:
        scale = group.owner.scales()[group.number, column]
        return 1.0 if math.isnan(scale) else float(scale)

    def set_(group: Group, value: float) -> None:
        group.owner.assign(group.number, column, _arguments.at_least_zero(SCALES[column], value))

    return property(get, set_)


class Group:
    """What `add_group` returns. Assigning a scale reaches a step that is already traced."""

    __slots__ = ("options", "owner", "selector")  # A misspelt assignment is an error.

    learning_rate_scale, weight_decay_scale = _scale_property(0), _scale_property(1)

    def __init__(
        self, owner: ParameterGroups, selector: Selector, options: Mapping[str, Any]
    ) -> None:
        self.owner, self.selector = owner, selector
        self.options = {name: options[name] for name in _OPTIONS if options.get(name)}

    @property
    def state_dtype(self) -> str | None:
        return self.options.get("state_dtype")

    @property
    def number(self) -> int:
        return self.owner.groups.index(self)

    def __repr__(self) -> str:
        scales = ", ".join(f"{name}={getattr(self, name):g}" for name in SCALES)
        return f"<Group {self.number}: {scales}>"


class ParameterGroups:
    """An optimizer's groups and its two exclusions.

    A boolean table of members has a row per variable, and a column per exclusion and per group.
    The optimizer's state has three tensors for it:

    - `exclusions`: the exclusions' two columns.
    - `groups`: the groups' columns, with two more rows for their scales. A load ignores a saved
      column that has no members.
    - `scales`: each variable's resulting two scales, which the kernels read. It is not saved.
    """

    def __init__(
        self, groups: Sequence[Mapping[str, Any]] | None, exclusions: Mapping[str, Any] | None
    ) -> None:
        """`groups` and `exclusions` have the form that `get_config` returns."""
        if not isinstance(groups, Sequence | None):
            raise ValueError(
                f"`groups` needs a list, as `get_config` writes it, not {groups!r}. To make a "
                "parameter group, call `add_group` on the optimizer."
            )
        keys = (*KEYS, *SCALES, *_OPTIONS)
        configs = [checked_config("groups", "add_group", config, keys) for config in groups or ()]
        self.groups = [Group(self, Selector("add_group", config), config) for config in configs]
        exclusions = checked_config("exclusions", _EXCLUSIONS["decay"], exclusions, [*_EXCLUSIONS])
        self.exclusions = {
            key: Selector(method, checked_config("exclusions", method, exclusions.get(key), KEYS))
            for key, method in _EXCLUSIONS.items()
        }
        # A row per group and a column per scale, with NaN for a scale that was not given.
        rows = [[config.get(name, math.nan) for name in SCALES] for config in configs]
        self._script_scales = np.array(rows).reshape(-1, len(SCALES))
        # The scales assigned during training, by (group number, column). It is None until the
        # optimizer is built, loaded or passed to `fit`.
        self.assigned: dict[tuple[int, int], float] | None = None
        self._state: State | None = None

    @property
    def selectors(self) -> list[Selector]:
        """One for each column of the table."""
        return [*self.exclusions.values(), *(group.selector for group in self.groups)]

    def add(
        self,
        var_list: Iterable[Any] | None,
        var_names: Any,
        scales: Sequence[float],
        options: Mapping[str, Any],
    ) -> Group:
        if self._state is not None:
            raise ValueError("`add_group` must be called before the optimizer is built.")
        selector = Selector("add_group")
        selector.add(var_list, var_names)
        if selector.is_empty:
            raise ValueError("`add_group` needs variables in `var_list`, or `var_names`.")
        row = [
            math.nan if scale is ONE else _arguments.at_least_zero(name, scale)
            for name, scale in zip(SCALES, scales, strict=True)
        ]
        self._script_scales = np.vstack([self._script_scales, row])
        self.groups.append(Group(self, selector, options))
        return self.groups[-1]

    def scales(self) -> np.ndarray:
        """Each group's present scales of the learning rate and of the decay."""
        if self._state is None or not self.groups:
            return self._script_scales
        return value_of(self._state["groups"])[-len(SCALES) :].T

    def assign(self, number: int, column: int, scale: float) -> None:
        scales = self.scales().copy()
        scales[number, column] = scale
        if self.assigned is not None:
            self.assigned[number, column] = scale
        self._write(scales)

    def match(self, variables: Sequence[Any], key_of: Callable[[Any], Hashable]) -> None:
        """Fills in the table of members, at the build."""
        columns = [selector.match(variables, key_of) for selector in self.selectors]
        members = np.array(columns, bool).reshape(len(columns), len(variables)).T
        self._variables = variables
        # Both are views of `members`.
        self.excluded, self._members = np.hsplit(members, [len(self.exclusions)])
        for number, group in enumerate(self.groups):
            if not self._members[:, number].any() and not group.selector.was_matched:
                self._script_scales = np.delete(self._script_scales, number, axis=0)
                raise ValueError(
                    f"The group of {self.groups.pop(number).selector} holds none of the "
                    "optimizer's variables, and has been removed. A pattern is searched in "
                    "`variable.name`, or in `variable.path` if the pattern has a '/'. Frozen "
                    "variables never match, as the optimizer does not train them."
                )

    def last_given(self, option: str) -> list[Any]:
        """For each variable, the value from the last of its groups that gives one, or None."""
        values = [group.options.get(option) for group in self.groups]
        given = ([None, *filter(None, itertools.compress(values, row))] for row in self._members)
        return [candidates[-1] for candidates in given]

    def specs(self) -> list[StateSpec]:
        def table(name: str, value: np.ndarray, **options: Any) -> StateSpec:
            dtype = tf.as_dtype(value.dtype)
            return StateSpec(name, shape=value.shape, dtype=dtype, initial=value, **options)

        specs = [
            table(
                "exclusions", self.excluded, has_row_per_variable=True, load=self._load_exclusions
            ),
            table("scales", self._by_variable(self.scales()), saved=Saved.NEVER),
        ]
        if self.groups:
            groups = table(
                "groups",
                np.vstack([self._members, self.scales().T]),
                saved=Saved.IN_LISTS,
                has_row_per_variable=True,
                is_optional=True,
                load=self._load_groups,
            )
            specs.append(groups)
        return specs

    def bind(self, state: State) -> None:
        self._state = state
        for selector in self.selectors:
            selector.close()

    def describe(self) -> list[str]:
        """For each variable: its groups, and the scales that it ends with."""
        assert self._state is not None
        lines = []
        for row, (lr_scale, decay_scale) in zip(
            self._members, value_of(self._state["scales"]), strict=True
        ):
            numbers = ", ".join(map(str, np.flatnonzero(row)))
            lines.append(
                f"{numbers}: rate x{lr_scale:g}, decay x{decay_scale:g}" if numbers else "-"
            )
        return lines

    def get_config(self) -> dict[str, Any]:
        """The optimizer's arguments `exclusions` and `groups`, where there are any."""
        config: dict[str, Any] = {}
        exclusions = {key: selector.get_config() for key, selector in self.exclusions.items()}
        if any(exclusions.values()):
            config["exclusions"] = exclusions
        for group, scales in zip(self.groups, self.scales().tolist(), strict=True):
            group_config = group.selector.get_config() or {}
            for name, scale in zip(SCALES, scales, strict=True):
                if not math.isnan(scale):
                    group_config[name] = scale
            config.setdefault("groups", []).append(group_config | group.options)
        return config

    def _by_variable(self, scales: np.ndarray) -> np.ndarray:
        """Each variable's scales. A later group wins, for each scale that it gives."""
        result = np.ones((len(self._members), len(SCALES)))
        for members, group_scales in zip(self._members.T, scales, strict=True):
            result = np.where(members[:, None] & ~np.isnan(group_scales), group_scales, result)
        return result

    def _write(self, scales: np.ndarray) -> None:
        if self._state is None:
            self._script_scales = scales
            return
        assign_copies(self._state["groups"], np.vstack([self._members, scales.T]))
        assign_copies(self._state["scales"], self._by_variable(scales))

    def _adopt(self, selectors: Iterable[Selector], members: np.ndarray, saved: np.ndarray) -> None:
        """Gives the saved members to selectors that a config restored with only variable paths.

        Those paths may have changed since the model was saved.
        """
        for column, selector in enumerate(selectors):
            if selector.needs_saved_members:
                members[:, column] = saved[:, column]
                selector.adopt(self._variables, saved[:, column])

    def _load_exclusions(self, saved: np.ndarray) -> None:
        """Takes the saved exclusions where the script gives none."""
        assert self._state is not None
        self._adopt(self.exclusions.values(), self.excluded, saved)
        is_unset = [selector.is_empty for selector in self.exclusions.values()]
        assign_copies(self._state["exclusions"], np.where(is_unset, saved, self.excluded))

    def _load_groups(self, saved: np.ndarray) -> None:
        """Loads saved scales into the group with the same members. Others keep the script's."""
        members, saved_scales = saved[: -len(SCALES)] != 0, saved[-len(SCALES) :].T
        if members.shape == self._members.shape and members.any():
            self._adopt((group.selector for group in self.groups), self._members, members)
        scales, unmatched = self._script_scales.copy(), dict(enumerate(self._members.T))
        for number in np.flatnonzero(members.any(axis=0)).tolist():
            saved_row = saved_scales[number]
            with_same_members = (
                group
                for group, column in unmatched.items()
                if np.array_equal(column, members[:, number])
            )
            if (match := next(with_same_members, None)) is not None:
                scales[match] = np.where(np.isnan(saved_row), scales[match], saved_row)
                del unmatched[match]
            elif not any(np.array_equal(saved_row, row, equal_nan=True) for row in scales):
                warnings.warn(
                    f"No parameter group has the members of the saved group {number}, so its "
                    "saved `learning_rate_scale` and `weight_decay_scale` are not used. To use "
                    "them, call `add_group` with the same variables as in the saved run.",
                    stacklevel=2,
                )
        self._write(scales)
