"""The callbacks that set the learning rate."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import horovod.tensorflow as hvd
import keras

from tf_fusedopt import _arguments
from tf_fusedopt._core.any_optimizer import Optimizer, innermost, is_multi, parts_of
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt.horovod._callbacks import HorovodCallback
from tf_fusedopt.horovod._momentum import MomentumScaler


class LearningRateScheduleCallback(HorovodCallback):
    """Sets the learning rate to `initial_lr * multiplier(epoch)`, in a range of epochs.

    With several optimizers, in a `MultiOptimizer` or in the model's attributes, this sets the
    largest learning rate, and the others keep their ratio to it. An optimizer that has a
    `LearningRateSchedule` is left alone.

    Example:
        decay = hvd.callbacks.LearningRateScheduleCallback(0.1, multiplier=0.9, start_epoch=5)
        model.fit(x, y, epochs=10, callbacks=[decay])

    Args:
        initial_lr: The learning rate that is multiplied.
        multiplier: A function of the epoch, or a number for `multiplier**(epoch - start_epoch)`.
        start_epoch: The first epoch in which it acts.
        end_epoch: The first epoch in which it no longer acts.
        staircase: Whether to set the learning rate once an epoch, and not at every batch.
        momentum_correction: Whether to scale the momentum of SGD, RMSprop and LARS along with the
            learning rate (Goyal et al., arXiv 1706.02677). Only their momentum has the learning
            rate folded in.
        steps_per_epoch: Needed without `staircase`, if Keras cannot tell the data's length.
    """

    communicates = False

    def __init__(
        self,
        initial_lr: float,
        multiplier: Callable[[float], float] | float,
        start_epoch: int = 0,
        end_epoch: float | None = None,
        staircase: bool = True,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
    ) -> None:
        super().__init__()
        self.initial_lr = _arguments.at_least_zero("initial_lr", initial_lr)
        self.multiplier = multiplier
        if not callable(multiplier):
            _arguments.at_least_zero("multiplier", multiplier)
        self.start_epoch, self.end_epoch, self.staircase = start_epoch, end_epoch, staircase
        self.momentum_correction, self.steps_per_epoch = momentum_correction, steps_per_epoch
        self._ratios: dict[Optimizer, float] = {}  # Each learning rate over the largest.

    def on_train_begin(self, logs: Any = None) -> None:
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self._steps:
            raise ValueError(
                f"{type(self).__name__} needs `steps_per_epoch`, as Keras cannot tell how many "
                "batches the data has."
            )
        optimizers = self._find_optimizers()
        if not optimizers:
            raise ValueError(
                f"{type(self).__name__} needs an optimizer whose learning rate is a number, and "
                "not a `LearningRateSchedule` or a function."
            )
        self._ratios = {optimizer: self._ratios.get(optimizer, 1.0) for optimizer in optimizers}
        self._scalers = {optimizer: MomentumScaler(optimizer) for optimizer in optimizers}
        self._note_ratios()
        self._refuse_a_smaller_rate()

    def _find_optimizers(self) -> list[Optimizer]:
        model, found = self.model, []
        for optimizer in model_optimizers.stepped_by_fit(model).values():
            # A `MultiOptimizer` that maps variables by a function has no parts until it is built.
            if is_multi(innermost(optimizer)) and not parts_of(optimizer):
                if not (
                    model_optimizers.has_single_optimizer(model)
                    and model_optimizers.has_all_weights(model)
                ):
                    raise ValueError(
                        f"{type(self).__name__} cannot find the optimizers of a `MultiOptimizer` "
                        "with a callable map until that is built. Build the model and then the "
                        "`MultiOptimizer` first."
                    )
                model_optimizers.build(optimizer, model.trainable_weights)
            found += parts_of(optimizer)
        return [part for part in found if isinstance(part.learning_rate, keras.Variable)]

    def _largest_rate(self) -> float:
        return max(float(optimizer.learning_rate) for optimizer in self._ratios)

    def _note_ratios(self) -> None:
        """Records each learning rate over the largest. If all are 0, the earlier ratios stay."""
        if (largest := self._largest_rate()) > 0:
            for optimizer in self._ratios:
                # Drop float32's last digit, which would differ in a run that resumes.
                self._ratios[optimizer] = float(f"{float(optimizer.learning_rate) / largest:.6g}")

    def _refuse_a_smaller_rate(self) -> None:
        """Raises if, before any step, `initial_lr` is an optimizer's rate but not the largest."""
        learning_rates = sorted(float(optimizer.learning_rate) for optimizer in self._ratios)
        is_initial = [math.isclose(lr, self.initial_lr, rel_tol=1e-6) for lr in learning_rates]
        if (
            any(is_initial)
            and not is_initial[-1]
            and not any(int(optimizer.iterations) for optimizer in self._ratios)
        ):
            raise ValueError(
                "With several optimizers, `initial_lr` stands for the largest learning rate, "
                f"{learning_rates[-1]:g}, and the others keep their ratio to it. "
                "Pass the largest rate. "
                f"Received: initial_lr={self.initial_lr:g}"
            )

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch
        # A broadcast, a checkpoint or another callback may have changed the learning rates.
        self._note_ratios()

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or ended or (self.staircase and batch > 0):
            return
        epoch: float = self._epoch
        if not self.staircase:
            # With `steps_per_execution`, several steps share a learning rate. It is the last
            # step's, or the schedule's end would be missed.
            last = min(batch + self.model.steps_per_execution, self._steps) - 1
            epoch += max(batch, last) / self._steps
        learning_rate = float(self.initial_lr * self._multiplier_at(epoch))
        for optimizer, ratio in self._ratios.items():
            old = float(optimizer.learning_rate)
            optimizer.learning_rate = learning_rate * ratio
            new = float(optimizer.learning_rate)
            if self.momentum_correction and optimizer.built and old not in (0, new):
                self._scalers[optimizer].scale(new / old)

    def _multiplier_at(self, epoch: float) -> float:
        if callable(self.multiplier):
            return self.multiplier(epoch)
        return self.multiplier ** (epoch - self.start_epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = self._largest_rate()


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the learning rate from `initial_lr / hvd.size()` to `initial_lr`, batch by batch.

    Example:
        warm_up = hvd.callbacks.LearningRateWarmupCallback(0.01 * hvd.size(), warmup_epochs=3)
        model.fit(x, y, epochs=10, callbacks=[warm_up])

    Args:
        initial_lr: The learning rate at the end of the warm-up, scaled for all ranks already. With
            several optimizers it is the largest, as in `LearningRateScheduleCallback`.
        warmup_epochs: The length of the warm-up.
        momentum_correction: As in `LearningRateScheduleCallback`.
        steps_per_epoch: Needed if Keras cannot tell the data's length.
        verbose: Whether rank 0 reports the end of the warm-up.
    """

    def __init__(
        self,
        initial_lr: float,
        warmup_epochs: float = 5,
        momentum_correction: bool = True,
        steps_per_epoch: int | None = None,
        verbose: int = 0,
    ) -> None:
        length = _arguments.at_least_zero("warmup_epochs", warmup_epochs)

        def multiplier(epoch: float) -> float:
            # One batch ahead, so that the warm-up's last batch has the full learning rate.
            progress = min((epoch + 1 / self._steps) / length, 1)
            return (1 + progress * (hvd.size() - 1)) / hvd.size()

        super().__init__(
            initial_lr,
            multiplier,
            start_epoch=0,
            end_epoch=length,
            staircase=False,
            momentum_correction=momentum_correction,
            steps_per_epoch=steps_per_epoch,
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        has_ended = self.end_epoch is not None and epoch < self.end_epoch <= epoch + 1
        if self.verbose and has_ended and hvd.rank() == 0:
            lr = self._largest_rate()
            print(f"\nEpoch {epoch + 1}: the warm-up has ended, at a learning rate of {lr:g}.")
