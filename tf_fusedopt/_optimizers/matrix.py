"""`MatrixOptimizer`, the base class for a rule that updates a model's kernels as matrices."""

from __future__ import annotations

import dataclasses
import logging
from collections.abc import Sequence
from typing import Any, ClassVar, Self

from tf_fusedopt import _arguments
from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._backends.rule import Rule
from tf_fusedopt._core import compiled_models, fan_in
from tf_fusedopt._core.optimizer import Argument
from tf_fusedopt._core.own_rules import TensorOptimizer
from tf_fusedopt._optimizers import routing
from tf_fusedopt._optimizers.adam import ADAM
from tf_fusedopt._optimizers.routing import Axes
from tf_fusedopt._state.variables import backing, path_of

_logger = logging.getLogger("tf_fusedopt")
_ADAMW = dataclasses.replace(ADAM, label="adamw")
_GROUP_RULES = ("adamw", "muon", "matrix")  # The last two mean the same.


class MatrixOptimizer(TensorOptimizer):
    """The base for your own rule on matrices, such as SOAP. All other variables take AdamW's step.

    It is declared as `TensorOptimizer` is. The formula sees one kernel as `[fan_in, fan_out]`, and
    so do the functions of its slots. docs/muon.md tells which variables those are. Matrices of one
    shape are multiplied together, and with several replicas each has one owner.

    The constructor also takes AdamW's `beta_1`, `beta_2` and `epsilon`, which the formula may use.

    Example:
        @keras.saving.register_keras_serializable()
        class RowNormalized(fo.MatrixOptimizer):
            slots = {"momentum": fo.Slot()}
            defaults = {"beta": 0.9}

            @staticmethod
            def formula(step, beta):
                m = step.slots["momentum"] = beta * step.slots["momentum"] + step.gradient
                rms = tf.sqrt(tf.reduce_mean(m * m, axis=1, keepdims=True))
                return step.weight - step.rate * 0.2 * m / (rms + 1e-8)
    """

    __module__ = "tf_fusedopt"
    _BASE_DEFAULTS: ClassVar = {"beta_1": 0.9, "beta_2": 0.999, "epsilon": 1e-7}
    _CHOOSES_MATRICES = True
    _RULE_FIELDS: ClassVar = {
        "needs_whole_variables": True,
        "takes_matrices": True,
        "has_owners": True,
    }

    beta_1 = Argument(_arguments.below_one)
    beta_2 = Argument(_arguments.below_one)
    epsilon = Argument(_arguments.at_least_zero)

    def get_config(self) -> dict[str, Any]:
        engine = self._engine
        chosen = engine.matrices_in_config
        if built := engine.built:
            chosen = fan_in.to_config(built.variables, built.layout.matrices)
        return super().get_config() | ({"matrices": chosen} if chosen else {})

    @classmethod
    def from_config(cls, config: dict[str, Any], custom_objects: Any = None) -> Self:
        arguments = {name: value for name, value in config.items() if name != "matrices"}
        optimizer = super().from_config(arguments, custom_objects)
        optimizer._engine.matrices_in_config = config.get("matrices")
        return optimizer

    def _rule(self, variable: Any = None) -> Rule:
        is_matrix = variable is None or self._engine.matrix_of(variable)
        return super()._rule() if is_matrix else _ADAMW

    def _group_options(self, rule: str | None, fan_in_axes: Any) -> dict[str, Any]:
        if rule is None and fan_in_axes is None:
            return {}
        rule = _arguments.one_of("rule", "matrix" if rule is None else rule, _GROUP_RULES)
        if fan_in_axes is None:
            return {"rule": rule}
        if rule == "adamw":
            raise ValueError('A group with `rule="adamw"` takes no `fan_in_axes`.')
        return {"rule": rule, "fan_in_axes": list(_arguments.axes("fan_in_axes", fan_in_axes))}

    def _matrices(self, variables: Sequence[Any]) -> list[Matrix | None]:
        """A saved choice comes before the layers', and a parameter group's before both."""
        engine = self._engine
        model, groups = engine.model() or compiled_models.holding(variables), engine.groups
        chosen = engine.saved_fan_in_axes(variables) or routing.fan_in_axes(variables, model)
        matrices = []
        for variable, axes, view, rule, given in zip(
            variables,
            chosen,
            routing.views(variables, model),
            groups.last_given("rule"),
            groups.last_given("fan_in_axes"),
            strict=True,
        ):
            if rule == "adamw":
                axes = ()
            elif rule is not None:
                axes = _checked_axes(variable, given or axes or view)
            matrices.append(Matrix(tuple(variable.shape), axes) if axes else None)
        if variables and not any(matrices):
            _logger.warning(
                "Optimizer '%s' found no hidden layer's kernel among its variables, so all take "
                'AdamW\'s step. To choose some, call `add_group(variables, rule="matrix")`.',
                self.name,
            )
        return matrices


def _checked_axes(variable: Any, axes: Sequence[int]) -> Axes:
    shape = backing(variable).shape
    if not shape.is_fully_defined() or shape.rank < 2 or backing(variable).dtype.is_complex:
        raise ValueError(
            f"A parameter group makes a matrix of variable '{path_of(variable)}', of shape "
            f"{shape}. A matrix is real, with a fixed shape of at least two axes. Leave the "
            "variable out of that group."
        )
    distinct = {axis % shape.rank for axis in axes if -shape.rank <= axis < shape.rank}
    if len(distinct) != len(axes) or not 0 < len(axes) < shape.rank:
        raise ValueError(
            f"`fan_in_axes={list(axes)}` does not fit variable '{path_of(variable)}', of shape "
            f"{shape}. Name some of its axes, each once, and leave at least one for the fan-out."
        )
    return tuple(sorted(distinct))
