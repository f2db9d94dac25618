"""Groups of variables, each with its own scales of the rate and of the decay."""

from __future__ import annotations

import itertools
import math
import warnings
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._optimizer import arguments
from tf_fusedopt._optimizer.selector import KEYS, Selector, checked_config
from tf_fusedopt._state.state import State
from tf_fusedopt._state.table import Row, Saved
from tf_fusedopt._state.variables import assign_copies, value_of

ROLE = "groups"
OPTIONS = ("learning_rate_scale", "weight_decay_scale")


class _NotGiven(float):
    """A default that leaves the option to an earlier group."""


ONE = _NotGiven(1.0)


def _option(column: int) -> property:
    def get(group: Group) -> float:
        scale = group.owner.table()[group.number, column]
        return 1.0 if math.isnan(scale) else float(scale)

    def set_(group: Group, value: float) -> None:
        group.owner.assign(group.number, column, arguments.at_least_zero(OPTIONS[column], value))

    return property(get, set_)


class Group:
    """What `add_group` returns. Assigning a scale reaches a step that is already traced."""

    __slots__ = ("_state_dtype", "owner", "selector")  # A misspelt assignment is an error.

    learning_rate_scale, weight_decay_scale = _option(0), _option(1)

    def __init__(self, owner: Groups, selector: Selector, state_dtype: str | None) -> None:
        self.owner, self.selector, self._state_dtype = owner, selector, state_dtype

    @property
    def state_dtype(self) -> str | None:
        return self._state_dtype

    @property
    def number(self) -> int:
        return self.owner.all.index(self)

    def __repr__(self) -> str:
        scales = ", ".join(f"{name}={getattr(self, name):g}" for name in OPTIONS)
        return f"<Group {self.number}: {scales}>"


class Groups:
    """An optimizer's groups.

    Once it is built, their scales lie in a row of its state. That has a column for each group: its
    members, and then its scales. A column without members, such as one of zeros, says nothing.
    """

    def __init__(self, config: Sequence[dict[str, Any]] | None) -> None:
        if not isinstance(config, Sequence | None):
            raise ValueError(f"`groups` needs a list, not {config!r}. Call `add_group` instead.")
        keys = (*KEYS, *OPTIONS, "state_dtype")
        config = [checked_config(ROLE, "add_group", each, keys) for each in config or ()]
        self.all = [
            Group(self, Selector("add_group", each), each.get("state_dtype")) for each in config
        ]
        # [groups, options], with NaN for an option that a group does not give.
        self._compiled = np.array(
            [[each.get(name, math.nan) for name in OPTIONS] for each in config]
        ).reshape(-1, len(OPTIONS))
        # Since the run began, by group and option.
        self.assigned: dict[tuple[int, int], float] = {}
        self._state: State | None = None
        self.run_has_begun = False

    def add(
        self,
        var_list: Iterable[Any] | None,
        var_names: Any,
        scales: Sequence[float],
        state_dtype: str | None,
    ) -> Group:
        if self._state is not None:
            raise ValueError("`add_group` must be called before the optimizer is built.")
        selector = Selector("add_group")
        selector.add(var_list, var_names)
        if selector.get_config() is None:
            raise ValueError("`add_group` needs variables in `var_list`, or `var_names`.")
        row = [
            math.nan if scale is ONE else arguments.at_least_zero(name, scale)
            for name, scale in zip(OPTIONS, scales, strict=True)
        ]
        self._compiled = np.vstack([self._compiled, row])
        self.all.append(Group(self, selector, state_dtype))
        return self.all[-1]

    def table(self) -> np.ndarray:
        if self._state is None or not self.all:
            return self._compiled
        return value_of(self._state[ROLE])[-len(OPTIONS) :].T

    def assign(self, number: int, column: int, scale: float) -> None:
        table = self.table().copy()
        table[number, column] = scale
        if self.run_has_begun:
            self.assigned[number, column] = scale
        self._write(table)

    def _write(self, table: np.ndarray) -> None:
        if self._state is None:
            self._compiled = table
            return
        assign_copies(self._state[ROLE], self._with_members(table))
        assign_copies(self._state["scales"], _scales(self._members, table))

    def _take(self, saved: np.ndarray) -> None:
        """Saved scales go to the group that has the same members. The others are the script's."""
        if saved.shape == self._compiled.shape:  # Format version 1 lists the scales alone.
            saved = self._with_members(saved)
        members, scales = saved[: -len(OPTIONS)] != 0, saved[-len(OPTIONS) :].T
        if members.shape == self._members.shape and members.any():
            for number, group in enumerate(self.all):
                if group.selector.needs_saved_members:
                    self._members[:, number] = members[:, number]
                    group.selector.adopt(self._variables, members[:, number])
        table, free = self._compiled.copy(), dict(enumerate(self._members.T))
        for number in np.flatnonzero(members.any(axis=0)).tolist():
            alike = (each for each, own in free.items() if np.array_equal(own, members[:, number]))
            if (match := next(alike, None)) is not None:
                table[match] = np.where(np.isnan(scales[number]), table[match], scales[number])
                del free[match]
            elif not any(np.array_equal(scales[number], each, equal_nan=True) for each in table):
                warnings.warn(
                    f"No group has the members of the saved group {number}, so the scales that "
                    "were saved for it are not used.",
                    stacklevel=2,
                )
        self._write(table)

    def members(self, variables: Sequence[Any], key: Callable[[Any], Hashable]) -> np.ndarray:
        """bool [variables, groups]"""
        members = np.zeros((len(variables), len(self.all)), bool)
        for number, group in enumerate(self.all):
            members[:, number] = group.selector.match(variables, key)
            if not members[:, number].any() and not group.selector.was_matched:
                self._compiled = np.delete(self._compiled, number, axis=0)
                raise ValueError(
                    f"The group of {self.all.pop(number).selector} holds none of the optimizer's "
                    "variables, and has been removed. A pattern is searched in `variable.name`, or "
                    "in `variable.path` if it holds a '/'. Frozen variables are not among them."
                )
        self._variables, self._members = variables, members
        return members

    def state_dtypes(self, members: np.ndarray, default: str) -> list[str]:
        """Each variable's: that of its last group which gives one."""
        given = [[g.state_dtype for g in itertools.compress(self.all, own)] for own in members]
        return [next(filter(None, reversed(own)), default) for own in given]

    def rows(self) -> list[Row]:
        scales = _scales(self._members, self.table())
        derived = Row("scales", None, scales.shape, tf.float64, scales, saved=Saved.NEVER)
        if not self.all:
            return [derived]
        own = self._with_members(self.table())
        options: dict[str, Any] = {"per_variable": True, "is_optional": True, "take": self._take}
        return [derived, Row(ROLE, None, own.shape, tf.float64, own, saved=Saved.LISTED, **options)]

    def _with_members(self, table: np.ndarray) -> np.ndarray:
        return np.vstack([self._members, table.T])

    def bind(self, state: State) -> None:
        self._state = state
        for group in self.all:
            group.selector.close()

    def describe(self) -> list[str]:
        """For each variable: its groups, and the scales that it ends with."""
        assert self._state is not None
        members, scales = self._members, value_of(self._state["scales"])
        return [
            f"{', '.join(map(str, np.flatnonzero(own)))}: rate x{rate:g}, decay x{decay:g}"
            if own.any()
            else "-"
            for own, (rate, decay) in zip(members, scales, strict=True)
        ]

    def _scales_by_name(self) -> list[dict[str, float]]:
        """The options that each group gives."""
        rows = (zip(OPTIONS, row, strict=True) for row in self.table().tolist())
        return [{name: scale for name, scale in row if not math.isnan(scale)} for row in rows]

    def get_config(self) -> list[dict[str, Any]]:
        pairs = zip(self.all, self._scales_by_name(), strict=True)
        return [
            (group.selector.get_config() or {})
            | scales
            | ({"state_dtype": group.state_dtype} if group.state_dtype else {})
            for group, scales in pairs
        ]


def _scales(members: np.ndarray, table: np.ndarray) -> np.ndarray:
    """The later group wins, for each option that it gives."""
    scales = np.ones((len(members), len(OPTIONS)))
    for own, row in zip(members.T, table, strict=True):
        scales = np.where(own[:, None] & ~np.isnan(row), row, scales)
    return scales
