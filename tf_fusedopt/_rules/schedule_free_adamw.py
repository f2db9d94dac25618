from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import tensorflow as tf

from tf_fusedopt import _compat, _interrupts
from tf_fusedopt._distribution.exchange.rounds import ROUND
from tf_fusedopt._ops.interface import Step
from tf_fusedopt._ops.rule import Update
from tf_fusedopt._ops.scalar import Scalar
from tf_fusedopt._ops.views import View
from tf_fusedopt._optimizer import arguments, hyperparameters
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.public import serializable
from tf_fusedopt._rules import averaging
from tf_fusedopt._state.layout import Slot
from tf_fusedopt._state.table import Row, Saved
from tf_fusedopt._state.variables import assign_copies, path_of, value_of
from tf_fusedopt._step.constraints import ConstrainSlots, Constraint, constrained


def _warmed(rate: tf.Tensor, number: tf.Tensor, warmup_steps: tf.Tensor) -> tf.Tensor:
    return rate * tf.cast(number / tf.maximum(number, warmup_steps), rate.dtype)


def _next_peak(values: Any, number: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    return tf.maximum(values["peak_rate"], _warmed(rate, number, values["warmup_steps"]))


def _share(values: Any, number: tf.Tensor, rate: tf.Tensor) -> tf.Tensor:
    """`mean_count` is the sum of the mean's weights over the last one. Keras's state has none."""
    fading = tf.square(tf.math.divide_no_nan(values["peak_rate"], values["next_peak"]))
    return 1 / tf.where(values["mean_count"] > 0, values["mean_count"] * fading + 1, number)


def _constrain_z(step: Step, view: View, constraint: Constraint) -> tf.Tensor:
    """So x is a mean of points that obey it. y follows as if z had stepped to there."""
    buffers, values = view.buffers, step.hyperparameters
    z = view.read(buffers.slots["momentum"])
    allowed = constrained(z, buffers.weight.dtype, constraint)
    part_of_z = tf.cast(1 - values["beta_1"] * (1 - values["share"]), z.dtype)
    view.write(buffers.slots["momentum"], allowed)
    return (allowed - z) * part_of_z


_EMPTY_MEAN = 1e-30  # A count of 0 stands for Keras's state, which has none.
_SCALARS = {
    "peak_rate": lambda values, _: values["next_peak"],
    "mean_count": lambda values, _: 1 / values["share"],
    "averaged": lambda values, _: tf.zeros([], tf.float64),
}


@serializable
class FusedScheduleFreeAdamW(ElementwiseOptimizer):
    """Schedule-free AdamW, as in its authors' `schedulefree` (Defazio et al., arXiv 2405.15682).

    With v as in Adam, z and x starting at the weight, and r the rate after the warm-up:

        z = z - r * (g / (sqrt(v / (1 - beta_2**t)) + epsilon) + weight_decay * y)
        x = x + (z - x) * c    # Each update weighs in by the square of the largest r so far
        y = (1 - beta_1) * z + beta_1 * x

    The weights hold y while they train. Validation, saved models and the end of `fit` get x. A
    custom loop calls `eval()` and `train()`.

    Example:
        model.compile(optimizer=FusedScheduleFreeAdamW(warmup_steps=500), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        beta_1: The weight's place between z and its mean x, in [0, 1].
        beta_2: The decay of the second moment, in [0, 1).
        epsilon: Added to the denominator.
        warmup_steps: The updates over which the rate rises from 0.
        **common: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots = {"momentum": Slot(narrow=False, holds_weight=True), "velocity": Slot(signed=False)}
    defaults = {
        "learning_rate": 0.0025,
        "beta_1": 0.9,
        "beta_2": 0.999,
        "epsilon": 1e-8,
        "warmup_steps": 0,
    }
    _KEYWORDS = {}  # No `lazy`: the mean of every row moves at each update.
    _CHECKS = {
        "beta_1": arguments.fraction,
        "beta_2": arguments.below_one,
        "epsilon": arguments.at_least_zero,
        "warmup_steps": arguments.at_least_zero,
    }
    _KERNELS = {"schedule_free_adamw": tuple(slots)}
    _RULE_OPTIONS = {
        "scalars": _SCALARS,
        "derived": {"next_peak": _next_peak, "share": _share},
        "sample": {"warmup_steps": 5.0},
    }

    @staticmethod
    def formula(
        step: Update,
        beta_1: Scalar,
        beta_2: Scalar,
        epsilon: Scalar,
        warmup_steps: Scalar,
        share: Scalar,
        averaged: Scalar,
    ) -> tf.Tensor:
        slots, g, w = step.slots, step.gradient, step.undecayed
        z = tf.where(step.number == 1, w, averaging.z_of(slots, w))
        y = w + (z - w) * (averaged * (1 - beta_1))
        slots["velocity"] += (tf.square(g) - slots["velocity"]) * (1 - beta_2)
        root = tf.sqrt(slots["velocity"] / (1 - beta_2**step.number))
        delta = g / (root + epsilon) + (0 if step.decay is None else y * step.decay)
        delta *= _warmed(step.rate, step.number.exact, warmup_steps.exact)
        slots["momentum"] = z - delta
        return y + ((z - y) * share - delta * (1 - beta_1 + beta_1 * share))

    def _more_rows(self, variables: Sequence[Any]) -> Sequence[Row]:
        constrained = [each for each in variables if each.constraint is not None]
        if constrained and self.shard_state:
            raise ValueError(
                f"{type(self).__name__} cannot take `shard_state=True` with the constraint of "
                f"'{path_of(constrained[0])}', as it constrains the whole of z too."
            )
        rows = {
            n: Row(n, None, (), tf.float64, saved=Saved.LISTED, is_optional=True) for n in _SCALARS
        }
        rows["mean_count"] = replace(rows["mean_count"], on_new_weight=_EMPTY_MEAN)
        return list(rows.values())

    def _constrain_slots(self) -> ConstrainSlots:
        return _constrain_z

    def eval(self) -> None:
        """Puts the average x in the weights. Call it on every rank if the state is sharded, or the
        updates are local.
        """
        self.synchronize()
        self._average(keeps=False)

    def train(self) -> None:
        """Puts y back in the weights. A step does so too, but its gradient is then that at x."""
        if self._is_averaged():
            with _interrupts.deferred(), self._follower.own_change():
                beta_1 = self._present_beta()
                averaging.to_training(self._state, beta_1, self._gather, self._constraints())
                assign_copies(self._state["averaged"], 0)

    def synchronize(self) -> None:
        has_rounds = self.built and self._exchange().own_weights
        if has_rounds and tf.executing_eagerly() and value_of(self._state[ROUND]):
            self.train()  # The round's change is that of y.
        super().synchronize()

    def finalize_variable_values(self, var_list: Any) -> None:
        self.eval()
        super().finalize_variable_values(var_list)

    def _average(self, keeps: bool) -> bool:
        """Whether the weights held y. With `keeps`, `train` brings back its exact bits."""
        self._keeper.build_to_resume()
        if self._keeper.resumes:
            raise ValueError("The average needs the restored state. Call `optimizer.build` first.")
        if (
            not self.built
            or self._is_averaged()
            or value_of(self._micro_step) < self._layout().window
        ):
            return False
        # At 0 the weights are z, and nothing holds x.
        if beta_1 := self._present_beta():
            with _interrupts.deferred(), self._follower.own_change():
                if self._exchange().own_weights and not keeps:
                    with _compat.in_strategy_of(self):
                        averaging.share_z(self._state, self._communicator)
                averaging.to_average(self._state, beta_1, self._gather, self._constraints(), keeps)
                assign_copies(self._state["averaged"], 1)
        return bool(beta_1)

    def _constraints(self) -> list[Constraint | None]:
        return [each.constraint for each in self._built.variables]

    def _is_averaged(self) -> bool:
        return self.built and bool(value_of(self._state["averaged"]))

    def _present_beta(self) -> float:
        return float(hyperparameters.scalar_from("beta_1", self.beta_1, self._micro_step))

    def _gather(self, pieces: Sequence[tf.Tensor]) -> tf.Tensor:
        with _compat.in_strategy_of(self):
            return self._communicator.gather(pieces)[0]

    def _apply(self, *arguments: Any) -> None:
        if tf.executing_eagerly() and self._strategy.num_replicas_in_sync == 1:
            self.train()
        super()._apply(*arguments)
