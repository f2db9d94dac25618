"""Finds the variables that `add_group` or an `exclude_from_*` method selects.

A saved config names these variables, the "members", in two ways. Under "paths" it has
`variable.path`, which may change when a model is rebuilt. Under "places" it has, where possible,
parameter paths: positions in the model, such as `layers/dense:1/kernel`, which do not change.
"""

from __future__ import annotations

import itertools
import re
import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextvars import ContextVar
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt._saving.parameter_paths import ParameterPaths
from tf_fusedopt._state.variables import path_of

# The model whose compile config is being written.
described_model: ContextVar[keras.Model | None] = ContextVar("described_model", default=None)


# The keys of a selector's config. "matched" is whether an optimizer was built with the selector.
KEYS = ("patterns", "paths", "places", "matched")


def checked_config(argument: str, method: str, config: Any, keys: Sequence[str]) -> dict[str, Any]:
    """Checks a dict within the optimizer's `groups` or `exclusions`. None counts as empty."""
    advice = (
        "This argument only takes the output of `get_config`. To select variables, call "
        f"`{method}` on the optimizer."
    )
    if config is None:
        return {}
    if not isinstance(config, Mapping):
        raise ValueError(f"`{argument}` has {config!r} where it needs a dict. {advice}")
    for key, value in config.items():
        if key not in keys:
            raise ValueError(f"`{argument}` has the unknown key {key!r}. {advice}")
        if key in ("patterns", "paths", "places") and isinstance(value, str):
            raise ValueError(f"`{argument}` needs a list for {key!r}, not {value!r}. {advice}")
    return dict(config)


class Selector:
    """Collects the variables and patterns given to one method, and matches them at the build."""

    def __init__(self, method: str, config: dict[str, Any] | None = None) -> None:
        config = config or {}
        self._method = method
        self._variables: list[Any] = []
        self._patterns: list[str] = list(config.get("patterns", ()))
        self._saved_paths: list[str] = list(config.get("paths", ()))
        self._saved_parameter_paths: list[str] | None = config.get("places")
        self.was_matched: bool = config.get("matched", False)
        self._is_restored, self._closed = self.was_matched, False
        self._lost_paths: list[str] = []  # They matched when the config was saved, but not now.

    @property
    def is_empty(self) -> bool:
        return not (self._variables or self._patterns or self._saved_paths)

    @property
    def needs_saved_members(self) -> bool:
        """Whether it comes from a config, and knows its variables only by paths, which change."""
        return self._is_restored and bool(self._saved_paths or self._path_patterns())

    def add(self, var_list: Iterable[Any] | None, var_names: Iterable[str] | str | None) -> None:
        if self._closed:
            raise ValueError(f"`{self._method}` must be called before the optimizer is built.")
        variables = list(var_list if var_list is not None else ())
        patterns = [var_names] if isinstance(var_names, str) else list(var_names or ())
        for variable in variables:
            if not isinstance(variable, keras.Variable | tf.Variable):
                raise ValueError(
                    f"`var_list` of `{self._method}` takes variables, but got {variable!r}. "
                    "Pass names as `var_names`."
                )
        for pattern in patterns:
            try:
                re.compile(pattern)
            except (re.error, TypeError) as error:
                raise ValueError(
                    f"`var_names` of `{self._method}` takes regular expressions, "
                    f"but got {pattern!r}: {error}"
                ) from None
        self._variables += variables
        self._patterns += patterns
        self.was_matched = self._is_restored = False

    def find_parameter_paths(self, model: keras.Model | None) -> None:
        """Finds the members by the config's parameter paths, if the model has all of them."""
        if self._saved_parameter_paths is not None and model is not None:
            weights = ParameterPaths(model).weights
            if weights.keys() >= set(self._saved_parameter_paths):
                self._replace_paths_with([weights[path] for path in self._saved_parameter_paths])

    def adopt(self, variables: Sequence[Any], members: Iterable[bool]) -> None:
        """Takes the members from saved state. `members` has a flag for each of `variables`."""
        self._replace_paths_with(list(itertools.compress(variables, members)))

    def _replace_paths_with(self, variables: list[Any]) -> None:
        self._variables += variables
        self._patterns = [pattern for pattern in self._patterns if "/" not in pattern]
        self._saved_paths, self._saved_parameter_paths, self._lost_paths = [], None, []

    def _path_patterns(self) -> list[str]:
        return [pattern for pattern in self._patterns if "/" in pattern]

    def match(self, variables: Sequence[Any], key: Callable[[Any], Hashable]) -> list[bool]:
        """Whether each variable is a member. `key` gives a variable's identity."""
        listed = {key(variable) for variable in self._variables}
        mask = [key(variable) in listed for variable in variables]
        paths = [path_of(variable) for variable in variables]
        names = [variable.name for variable in variables]
        searches = [
            (pattern, _search(pattern, paths if "/" in pattern else names))
            for pattern in self._patterns
        ] + [(path, _find_path(path, paths)) for path in self._saved_paths]
        for wanted, found in searches:
            if not found and self.was_matched and "/" in wanted:
                self._lost_paths.append(wanted)
            elif not found and not self.was_matched:
                warnings.warn(f"`{self._method}`: '{wanted}' matches no variable.", stacklevel=2)
            for index in found:
                mask[index] = True
        return mask

    def warn_of_lost(self) -> None:
        """Warns of saved paths that match no variable.

        Call it at the first step. Until then, saved state may still name the members.
        """
        if self._lost_paths:
            warnings.warn(
                f"`{self._method}`: the paths {self._lost_paths} in the optimizer's config match "
                "no variable, as the model's layers had other names when the config was saved. "
                f"Call `{self._method}` with the present variables before the optimizer is built.",
                stacklevel=2,
            )
        self._lost_paths = []

    def close(self) -> None:
        """Refuses further calls of `add`, now that the optimizer is built."""
        self.was_matched = self._closed = True

    def __str__(self) -> str:
        return str(self._patterns + self._saved_paths + list(map(path_of, self._variables)))

    def get_config(self) -> dict[str, Any] | None:
        paths = self._saved_paths + [path_of(variable) for variable in self._variables]
        if not paths and not self._patterns:
            return None
        config = {"patterns": list(self._patterns), "paths": paths, "matched": self.was_matched}
        parameter_paths = (
            self._parameter_paths_in(model) if (model := described_model.get()) else None
        )
        return config if parameter_paths is None else config | {"places": parameter_paths}

    def _parameter_paths_in(self, model: keras.Model) -> list[str | None] | None:
        """The parameter paths of the members chosen by path. None if the model lacks some."""
        if self._saved_paths:
            return self._saved_parameter_paths  # type: ignore[return-value]
        weights = model.weights
        found = [_search(pattern, list(map(path_of, weights))) for pattern in self._path_patterns()]
        paths = ParameterPaths(model).of(
            [*self._variables, *(weights[i] for indices in found for i in indices)]
        )
        return paths if paths and all(found) and None not in paths else None


def _search(pattern: str, texts: Sequence[str]) -> list[int]:
    return [index for index, text in enumerate(texts) if re.search(pattern, text)]


def _find_path(saved: str, paths: Sequence[str]) -> list[int]:
    """Finds a saved path among `paths`. A load may add the model's name to them, or drop it."""
    if saved in paths:
        return [paths.index(saved)]
    by_suffix = [
        index
        for index, path in enumerate(paths)
        if path.endswith(f"/{saved}") or saved.endswith(f"/{path}")
    ]
    return by_suffix if len(by_suffix) == 1 else []
