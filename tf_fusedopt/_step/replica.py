"""One replica's optimizer step, in phases: begin, accumulate, update, finish.

A "rule" is the optimizer's formula, and a `Parameter` is a variable with its optimizer state.
`square_sum` is the gradients' squared norm. If it is not finite, the update may be skipped. A
"micro-step" handles one micro-batch of a gradient accumulation. A rule's `scalars` are state of the
whole optimizer, and its `derived` values are hyperparameters that each step computes.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from tf_fusedopt._backends.interface import (
    Gradient,
    Hyperparameters,
    Parameter,
    Source,
    Step,
    after,
    both,
)
from tf_fusedopt._backends.views import View
from tf_fusedopt._state.layout import SQUARE_SUMS, TOKEN_COUNTS
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._step import calls, statistics, token_counts
from tf_fusedopt._step.constraints import amend_update, constrain, constrained
from tf_fusedopt._step.plan import Plan


@dataclasses.dataclass(eq=False)
class Request:
    """The inputs from one replica's call of `apply`."""

    state: ReplicaState
    parameters: list[Parameter]  # With their options for this step (`treatment`) set.
    learning_rate: tf.Tensor
    hyperparameters: Hyperparameters
    gradients: list[Gradient] = dataclasses.field(default_factory=list)
    # Nothing may be written before these have run.
    checks: list[tf.Tensor] = dataclasses.field(default_factory=list)
    token_count: token_counts.TokenCount | None = None


class Replica:
    def __init__(self, plan: Plan, request: Request) -> None:
        """Begins the step: reads the values that all variables' updates share."""
        self.plan, self.parameters = plan, request.parameters
        self.state = state = request.state
        self.device = state.device
        self._micro_step_gradients = request.gradients
        # The variables whose gradient in this micro-step covers every row.
        self._with_all_rows = {
            gradient.index
            for gradient in self._micro_step_gradients
            if gradient.source != Source.SPARSE
        }
        # Micro-batches are weighted by their token counts. This is the mean of those factors.
        self._mean_weight: tf.Tensor | None = None
        rule = plan.settings.rule
        with tf.device(self.device):
            divisor = tf.constant(plan.static_divisor, tf.float64)
            if plan.loss_scale is not None:
                divisor *= tf.cast(plan.loss_scale.read(state.position), tf.float64)
            values = request.hyperparameters
            if rule.scalars:
                values = values.replace(**{name: state[name].read_value() for name in rule.scalars})
            self.step = Step(
                plan.settings,
                values,
                state["micro_step"].read_value(),
                request.learning_rate,
                divisor,
                state["exclusions"].read_value(),
                state["scales"].read_value(),  # The multipliers of the learning rate and the decay.
            )
            for name, derive in rule.derived.items():
                number = tf.cast(self.step.update_number(), tf.float64)
                value = derive(values, number, tf.cast(request.learning_rate, tf.float64))
                values = values.replace(**{name: value})
                self.step = dataclasses.replace(self.step, hyperparameters=values)

    @property
    def is_native(self) -> bool:
        """Whether native kernels update all variables, `overwrite_with_gradient` apart."""
        return {p.is_native for p in self.parameters if not p.is_overwritten} == {True}

    def accumulate(self, present: Collection[int], share: token_counts.Share | None) -> None:
        """Adds this micro-batch's gradients to the accumulators.

        `present` has the indices of the variables with a gradient on any replica of this process.
        `share` has the token counts by which the micro-batch is weighted, if any.
        """
        state, step = self.state, self.step
        with tf.device(self.device):
            divisor, self._mean_weight = token_counts.advance(state[TOKEN_COUNTS.role], step, share)
            weighted = dataclasses.replace(step, divisor=divisor)
            done = calls.accumulate(weighted, self.parameters, self._micro_step_gradients)
            has_gradient = tf.constant(
                [parameter.index in present for parameter in self.parameters]
            )
            continues = tf.not_equal(step.micro_step % step.settings.accumulation_steps, 0)
            active = has_gradient | (state["active"] & continues)
            with tf.control_dependencies(done):
                state["active"].assign(active, read_value=False)
        self.step = dataclasses.replace(step, active=active)

    def gradients(self) -> list[Gradient]:
        """The update's gradients. With accumulation they only point to the accumulators."""
        if self.step.settings.accumulation_steps == 1:
            return self._micro_step_gradients
        return [Gradient(parameter.index, Source.ACCUMULATED) for parameter in self.parameters]

    def on_accumulators(self, step: Step) -> Step:
        """Adjusts `step`'s divisor for kernels that read the accumulators in place."""
        if self._mean_weight is None:
            return step
        with tf.device(self.device):
            return dataclasses.replace(step, divisor=step.divisor * self._mean_weight)

    def as_whole_batch(self, replicas: int) -> Step:
        """Returns a step that scales gradients up, so that the replicas' mean equals their sum."""
        with tf.device(self.device):
            return dataclasses.replace(self.step, divisor=self.step.divisor / replicas)

    def drain(self, gradients: Iterable[Gradient]) -> list[Gradient]:
        """Returns the gradients as tensors, which can be sent, and empties their accumulators."""
        with tf.device(self.device):
            return [
                self._drain(self.parameters[gradient.index])
                if gradient.source == Source.ACCUMULATED
                else gradient
                for gradient in gradients
            ]

    def _drain(self, parameter: Parameter) -> Gradient:
        # With `lazy=True`, `marks` is True for each row that has accumulated a gradient.
        index, marks = parameter.index, parameter.marks
        if marks is None or index in self._with_all_rows or not parameter.treatment.lazy:
            values = self._over_mean_weight(parameter, View(parameter).read_accumulator())
            parameter.clear_accumulator()
            return Gradient(index, Source.DENSE, values)
        rows = tf.where(marks)[:, 0]
        values = tf.gather(parameter.accumulator, rows)
        parameter.accumulator.scatter_update(tf.IndexedSlices(tf.zeros_like(values), rows))
        marks.assign(tf.zeros(marks.shape, tf.bool), read_value=False)
        return Gradient(index, Source.SPARSE, self._over_mean_weight(parameter, values), rows)

    def _over_mean_weight(self, parameter: Parameter, values: tf.Tensor) -> tf.Tensor:
        """Divides by the micro-batches' mean weight, as all replicas must share one divisor."""
        if self._mean_weight is None or parameter.is_overwritten:
            return values
        return values / tf.cast(self._mean_weight, values.dtype)

    def measure(self, step: Step, gradients: Sequence[Gradient]) -> tf.Tensor:
        """Returns the gradients' squared norm."""
        return calls.measure(step, self.parameters, gradients)

    def monitor(self, step: Step, gradients: Sequence[Gradient]) -> Step:
        """Shows a `GradientMonitor` the update's gradients. Update with the returned step."""
        return statistics.measure_each(self.state, step, self.parameters, gradients)

    def update(
        self, step: Step, gradients: Sequence[Gradient], square_sum: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns the gradients' squared norm, which `square_sum` gives if it is known."""
        with tf.device(self.device):
            return calls.update(step, self.parameters, gradients, square_sum, self._with_all_rows)

    def finish(
        self,
        step: Step,
        updated: Sequence[Gradient],
        square_sum: tf.Tensor,
        always_counts: bool = False,
    ) -> None:
        """Applies the constraints and counts the step. `always_counts` counts a skipped one too."""
        with tf.device(self.device):
            self._constrain_slots(step, updated, square_sum)
            self.constrain(step, updated, square_sum)
            with tf.control_dependencies([square_sum]):
                counted = square_sum
                if always_counts:
                    counted = tf.where(tf.math.is_finite(square_sum), square_sum, 0)
                self._advance_scalars(counted)
                self._record_norm(square_sum)
                statistics.add_to_totals(self.state, step, square_sum)
                self._count(counted)

    def constrain(self, step: Step, updated: Iterable[Gradient], square_sum: tf.Tensor) -> None:
        """Constrains the weights that this step changed, by an update or an EMA overwrite."""
        present = {gradient.index for gradient in updated}
        frequency = step.settings.ema_overwrite_frequency
        for parameter in self.parameters:
            if (constraint := parameter.treatment.constraint) is None:
                continue
            is_present = parameter.index in present
            changed = step.is_active(parameter.index) if is_present else tf.constant(False)
            if changed is not None and frequency and parameter.average is not None:
                changed |= tf.equal(step.update_number() % frequency, 0)
            elif not is_present:
                continue
            constrain(View(parameter, both(step.applies(square_sum), changed)), constraint)

    def _constrain_slots(
        self, step: Step, updated: Iterable[Gradient], square_sum: tf.Tensor
    ) -> None:
        if (constrain_slots := self.plan.settings.rule.constrain_slots) is None:
            return
        for index in dict.fromkeys(gradient.index for gradient in updated):
            parameter = self.parameters[index]
            if (constraint := parameter.treatment.constraint) is None:
                continue
            view = View(parameter, step.takes_part(parameter, square_sum))
            slots = {name: view.read(slot) for name, slot in parameter.slots.items()}
            apply = functools.partial(
                constrained, dtype=parameter.weight.dtype, constraint=constraint
            )
            changed, weight_change = constrain_slots(step.hyperparameters, slots, apply)
            for name, value in changed.items():
                view.write(parameter.slots[name], value)
            amend_update(step, index, view, weight_change)

    def _advance_scalars(self, square_sum: tf.Tensor) -> None:
        step = self.step
        for name, scalar in step.settings.rule.scalars.items():
            value = scalar.advance(step.hyperparameters, tf.cast(step.update_number(), tf.float64))
            if (applies := step.applies(square_sum)) is not None:
                value = tf.where(applies, value, step.hyperparameters[name])
            variable = self.state[name]
            variable.assign(tf.cast(after(square_sum, value), variable.dtype), read_value=False)

    def _record_norm(self, square_sum: tf.Tensor) -> None:
        if self.step.settings.measures:
            norm, stored = tf.cast(tf.sqrt(square_sum), tf.float32), self.state["grad_norm"]
            if (is_last := self.step.is_last_micro_step()) is not None:
                norm = tf.where(is_last, norm, stored)
            stored.assign(norm, read_value=False)
        if self.step.settings.skip_nonfinite:
            # A NaN's payload bits tell which gradient was not finite. This keeps them for `fit`.
            self.state[SQUARE_SUMS.role].assign_add(square_sum, read_value=False)

    def _count(self, square_sum: tf.Tensor) -> None:
        state, settings, is_last = self.state, self.step.settings, self.step.is_last_micro_step()
        if not settings.skip_nonfinite:
            # Wait for the update, so that one that raises an error is not counted.
            increment = after(square_sum, tf.constant(1, tf.int64))
            state["micro_step"].assign_add(increment, read_value=False)
            return
        is_finite = tf.math.is_finite(square_sum)

        def count(name: str, if_finite: int, if_skipped: int) -> None:
            numbers = tf.constant(if_finite, tf.int64), tf.constant(if_skipped, tf.int64)
            state[name].assign_add(tf.where(is_finite, *numbers), read_value=False)

        # After a skip, the accumulation begins again.
        count("micro_step", if_finite=1, if_skipped=1 - settings.accumulation_steps)
        count("skipped_steps", if_finite=0, if_skipped=1)
        if self.plan.loss_scale is not None:
            self.plan.loss_scale.adjust(state.position, is_last, ~is_finite)
