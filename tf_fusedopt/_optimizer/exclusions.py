"""Which variables do not decay, and which have no trust ratio."""

from __future__ import annotations

from collections.abc import Callable, Hashable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from tf_fusedopt._optimizer.selector import KEYS, Selector, checked_config
from tf_fusedopt._state.table import Row
from tf_fusedopt._state.variables import assign_copies

ROLE = "exclusions"


class Exclusions:
    def __init__(self, config: dict[str, Any] | None) -> None:
        decay, adaptation = "exclude_from_weight_decay", "exclude_from_layer_adaptation"
        given = checked_config(ROLE, decay, config, ("decay", "adaptation"))
        self.decay = Selector(decay, checked_config(ROLE, decay, given.get("decay"), KEYS))
        self.adaptation = Selector(
            adaptation, checked_config(ROLE, adaptation, given.get("adaptation"), KEYS)
        )
        self.selectors = self.decay, self.adaptation
        self._variables: Sequence[Any] = ()

    def row(self, variables: Sequence[Any], key: Callable[[Any], Hashable]) -> Row:
        self._variables = variables
        self._mask = np.array([each.match(variables, key) for each in self.selectors], bool).T
        shape = self._mask.shape
        return Row(ROLE, None, shape, tf.bool, self._mask, per_variable=True, take=self._take)

    def bind(self, variable: tf.Variable) -> None:
        self._variable = variable
        for each in self.selectors:
            each.close()

    def get_config(self) -> dict[str, Any] | None:
        config = {"decay": self.decay.get_config(), "adaptation": self.adaptation.get_config()}
        return config if any(config.values()) else None

    def _take(self, saved: np.ndarray) -> None:
        """The saved ones count where the script gives none."""
        mask = self._mask.copy()
        for column, selector in enumerate(self.selectors):
            if selector.needs_saved_members:
                self._mask[:, column] = mask[:, column] = saved[:, column]
                selector.adopt(self._variables, saved[:, column])
            elif selector.is_empty:
                mask[:, column] = saved[:, column]
        assign_copies(self._variable, mask)
