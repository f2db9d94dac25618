"""One replica's step, in phases: begin, accumulate, a call of `update` for each bucket, finish."""

from __future__ import annotations

import dataclasses
from collections.abc import Collection, Iterable, Sequence

import tensorflow as tf

from tf_fusedopt._ops.interface import Gradient, Hyperparameters, Source, Step, after, both
from tf_fusedopt._ops.views import View
from tf_fusedopt._state.layout import COUNTS, SQUARE_SUMS
from tf_fusedopt._state.state import ReplicaState
from tf_fusedopt._step import calls, counts
from tf_fusedopt._step.constraints import amend_update, constrain
from tf_fusedopt._step.plan import Plan


@dataclasses.dataclass(eq=False)
class Request:
    """What one replica's call of `apply` brings."""

    gradients: list[Gradient]
    learning_rate: tf.Tensor
    hyperparameters: Hyperparameters
    checks: list[tf.Tensor]  # Nothing may be written before these have run.
    count: counts.Given = None  # What the loss was averaged over.


class Replica:
    def __init__(self, plan: Plan, state: ReplicaState, request: Request) -> None:
        """Begins the step: reads all that its calls have in common."""
        self.plan, self.state, self._given = plan, state, request.gradients
        self._whole = {each.index for each in self._given if each.source != Source.SPARSE}
        self._mean_weight: tf.Tensor | None = None
        with tf.device(state.device):
            divisor = tf.constant(plan.static_divisor, tf.float64)
            if plan.loss_scale is not None:
                divisor *= tf.cast(plan.loss_scale.read(state.position), tf.float64)
            values = request.hyperparameters
            if scalars := plan.settings.rule.scalars:
                values = values.replace(**{name: state[name].read_value() for name in scalars})
            self.step = Step(
                plan.settings,
                values,
                state["micro_step"].read_value(),
                request.learning_rate,
                divisor,
                state["exclusions"].read_value(),
                state["scales"].read_value(),
            )
            for name, derive in plan.settings.rule.derived.items():
                given = self.step.update_number(), request.learning_rate
                value = derive(values, *(tf.cast(each, tf.float64) for each in given))
                values = values.replace(**{name: value})
                self.step = dataclasses.replace(self.step, hyperparameters=values)

    def accumulate(self, present: Collection[int], count: counts.Count | None) -> None:
        state, step = self.state, self.step
        with tf.device(state.device):
            divisor, self._mean_weight = counts.advance(state[COUNTS.role], step, count)
            weighted = dataclasses.replace(step, divisor=divisor)
            done = calls.accumulate(self.plan, weighted, state.buffers, self._given)
            now = tf.constant([index in present for index in range(len(state.buffers))])
            continues = tf.not_equal(step.micro_step % step.settings.window, 0)
            active = now | (state["active"] & continues)
            with tf.control_dependencies(done):
                state["active"].assign(active, read_value=False)
        self.step = dataclasses.replace(step, active=active)

    def gradients(self) -> list[Gradient]:
        """The whole window's, as the kernels read them."""
        if self.step.settings.window == 1:
            return self._given
        return [Gradient(i, Source.ACCUMULATED) for i in range(len(self.state.buffers))]

    def on_accumulators(self, step: Step) -> Step:
        """`step`, for kernels that read the window's gradients where they lie."""
        if self._mean_weight is None:
            return step
        with tf.device(self.state.device):
            return dataclasses.replace(step, divisor=step.divisor * self._mean_weight)

    def as_whole_batch(self, replicas: int) -> Step:
        """The step at the scale at which the replicas' mean is the whole gradient."""
        with tf.device(self.state.device):
            return dataclasses.replace(self.step, divisor=self.step.divisor / replicas)

    def drain(self, gradients: Iterable[Gradient]) -> list[Gradient]:
        """The same gradients as tensors, which can be sent. Their accumulators are emptied."""
        with tf.device(self.state.device):
            return [
                self._drain(g.index) if g.source == Source.ACCUMULATED else g for g in gradients
            ]

    def _drain(self, index: int) -> Gradient:
        own = self.state.buffers[index]
        if own.marks is None or index in self._whole or not self.plan.variables[index].lazy:
            gradient = Gradient(
                index, Source.DENSE, self._evened(index, View(own).read_accumulator())
            )
            own.clear_window()
            return gradient
        rows = tf.where(own.marks)[:, 0]
        values = tf.gather(own.accumulator, rows)
        own.accumulator.scatter_update(tf.IndexedSlices(tf.zeros_like(values), rows))
        own.marks.assign(tf.zeros(own.marks.shape, tf.bool), read_value=False)
        return Gradient(index, Source.SPARSE, self._evened(index, values), rows)

    def _evened(self, index: int, values: tf.Tensor) -> tf.Tensor:
        """As if the weights' mean were 1. It may differ between replicas, and the divisor not."""
        is_sum = self._mean_weight is not None and not self.plan.variables[index].overwritten
        return values / tf.cast(self._mean_weight, values.dtype) if is_sum else values

    def update(
        self, step: Step, gradients: Sequence[Gradient], total: tf.Tensor | None = None
    ) -> tf.Tensor:
        """Returns the gradients' square sum, which `total` gives if it is known."""
        with tf.device(self.state.device):
            return calls.update(self.plan, step, self.state.buffers, gradients, self._whole, total)

    def finish(
        self,
        step: Step,
        updated: Iterable[Gradient],
        square_sum: tf.Tensor,
        always_counts: bool = False,
    ) -> None:
        """Applies the constraints, and counts the step: with `always_counts` also a skipped one."""
        with tf.device(self.state.device):
            updated = list(updated)
            self._constrain_slots(step, updated, square_sum)
            self.constrain(step, updated, square_sum)
            with tf.control_dependencies([square_sum]):
                counted = square_sum
                if always_counts:
                    counted = tf.where(tf.math.is_finite(square_sum), square_sum, 0)
                self._advance_scalars(counted)
                self._record_norm(square_sum)
                self._record_square_sum(square_sum)
                self._count(counted)

    def constrain(self, step: Step, updated: Iterable[Gradient], square_sum: tf.Tensor) -> None:
        """Those weights that this step has changed, by an update or by their average."""
        present, frequency = {each.index for each in updated}, step.settings.ema_overwrite_frequency
        for index, variable in enumerate(self.plan.variables):
            if variable.constraint is None:
                continue
            buffers = self.state.buffers[index]
            changed = step.is_active(index) if index in present else tf.constant(False)
            if changed is not None and frequency and buffers.average is not None:
                changed |= tf.equal(step.update_number() % frequency, 0)
            elif index not in present:
                continue
            constrain(View(buffers, both(step.applies(square_sum), changed)), variable.constraint)

    def _constrain_slots(
        self, step: Step, updated: Iterable[Gradient], square_sum: tf.Tensor
    ) -> None:
        if (constrain_slots := self.plan.constrain_slots) is None:
            return
        for index in dict.fromkeys(gradient.index for gradient in updated):
            if (constraint := self.plan.variables[index].constraint) is not None:
                gate = both(step.applies(square_sum), step.is_active(index))
                view = View(self.state.buffers[index], gate)
                amend_update(step, index, view, constrain_slots(step, view, constraint))

    def _advance_scalars(self, square_sum: tf.Tensor) -> None:
        step = self.step
        for name, advance in step.settings.rule.scalars.items():
            value = advance(step.hyperparameters, tf.cast(step.update_number(), tf.float64))
            if (applies := step.applies(square_sum)) is not None:
                value = tf.where(applies, value, step.hyperparameters[name])
            own = self.state[name]
            own.assign(tf.cast(after(square_sum, value), own.dtype), read_value=False)

    def _record_norm(self, square_sum: tf.Tensor) -> None:
        if self.step.settings.measures:
            norm, stored = tf.cast(tf.sqrt(square_sum), tf.float32), self.state["grad_norm"]
            if (closes := self.step.closes_window()) is not None:
                norm = tf.where(closes, norm, stored)
            stored.assign(norm, read_value=False)

    def _count(self, square_sum: tf.Tensor) -> None:
        state, settings, closes = self.state, self.step.settings, self.step.closes_window()
        if not settings.skip_nonfinite:
            # An update that fails must not be counted.
            one = after(square_sum, tf.constant(1, tf.int64))
            state["micro_step"].assign_add(one, read_value=False)
            return
        is_finite = tf.math.is_finite(square_sum)

        def count(name: str, if_finite: int, if_skipped: int) -> None:
            numbers = (tf.constant(each, tf.int64) for each in (if_finite, if_skipped))
            state[name].assign_add(tf.where(is_finite, *numbers), read_value=False)

        count("micro_step", 1, 1 - settings.window)  # A skipped window goes back to its start.
        count("skipped_steps", 0, 1)
        if self.plan.loss_scale is not None:
            self.plan.loss_scale.adjust(state.position, closes, ~is_finite)

    def _record_square_sum(self, square_sum: tf.Tensor) -> None:
        """Keeps the name of a gradient that was not finite, for `fit` to report."""
        if self.step.settings.skip_nonfinite:
            self.state[SQUARE_SUMS.role].assign_add(square_sum, read_value=False)
