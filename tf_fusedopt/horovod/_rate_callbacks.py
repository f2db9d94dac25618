"""The callbacks that set the learning rate."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from tf_fusedopt._distribution import held
from tf_fusedopt._distribution.optimizers import slots_that_hold_the_rate
from tf_fusedopt._optimizer import arguments
from tf_fusedopt.horovod._callbacks import HorovodCallback


class LearningRateScheduleCallback(HorovodCallback):
    """Sets the rate to `initial_lr * multiplier(epoch)`, from `start_epoch` until `end_epoch`.

    Args:
        initial_lr: The rate that is multiplied.
        multiplier: A function of the epoch, or a number for `multiplier**(epoch - start_epoch)`.
        start_epoch: The first epoch in which it acts.
        end_epoch: The first epoch in which it no longer acts.
        staircase: Whether to set the rate once an epoch, and not at every batch.
        momentum_correction: Whether to scale the momentum of SGD, RMSprop and LARS along with the
            rate (Goyal et al., arXiv 1706.02677). The other optimizers' slots do not hold the rate.
        steps_per_epoch: Needed without `staircase`, if Keras cannot tell.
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
        self.initial_lr = arguments.at_least_zero("initial_lr", initial_lr)
        self.multiplier = multiplier
        if not callable(multiplier):
            arguments.at_least_zero("multiplier", multiplier)
        self.start_epoch, self.end_epoch, self.staircase = start_epoch, end_epoch, staircase
        self.momentum_correction, self.steps_per_epoch = momentum_correction, steps_per_epoch

    def on_train_begin(self, logs: Any = None) -> None:
        self._steps = self.steps_per_epoch or self.params.get("steps")
        if not self.staircase and not self._steps:
            raise ValueError(f"{type(self).__name__} needs `steps_per_epoch` with this data.")
        if not isinstance(self.model.optimizer.learning_rate, keras.Variable):
            raise ValueError(f"{type(self).__name__} needs an optimizer whose rate is a number.")
        stepped = held.stepped_by_fit(self.model)
        if stepped and not any(each is self.model.optimizer for each in stepped.values()):
            warnings.warn(
                f"{type(self).__name__} sets the rate of `model.optimizer` alone, and not of "
                f"{list(stepped)}. Give those a `LearningRateSchedule`.",
                stacklevel=2,
            )
        self._scale_momentum: Callable[[tf.Tensor], None] | None = None

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        self._epoch = epoch

    def on_train_batch_begin(self, batch: int, logs: Any = None) -> None:
        ended = self.end_epoch is not None and self._epoch >= self.end_epoch
        if self._epoch < self.start_epoch or ended or (self.staircase and batch > 0):
            return
        optimizer = self.model.optimizer
        epoch: float = self._epoch
        if not self.staircase:
            # The steps of one execution share a rate. It is the last one's, or the end is missed.
            last = min(batch + self.model.steps_per_execution, self._steps) - 1
            epoch += max(batch, last) / self._steps
        old = float(optimizer.learning_rate)
        optimizer.learning_rate = float(self.initial_lr * self._multiplier_at(epoch))
        new = float(optimizer.learning_rate)
        if self.momentum_correction and optimizer.built and old not in (0, new):
            if self._scale_momentum is None:
                self._scale_momentum = _scaler_of(slots_that_hold_the_rate(optimizer))
            self._scale_momentum(tf.constant(new / old, tf.float64))

    def _multiplier_at(self, epoch: float) -> float:
        if callable(self.multiplier):
            return self.multiplier(epoch)
        return self.multiplier ** (epoch - self.start_epoch)

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        if logs is not None:
            logs["lr"] = float(self.model.optimizer.learning_rate)


class LearningRateWarmupCallback(LearningRateScheduleCallback):
    """Raises the rate from `initial_lr / hvd.size()` to `initial_lr`, batch by batch.

    Args:
        initial_lr: The rate at the end of the warm-up, scaled for all ranks already.
        warmup_epochs: Its length.
        momentum_correction: As in `LearningRateScheduleCallback`.
        steps_per_epoch: Needed if Keras cannot tell.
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
        length = arguments.at_least_zero("warmup_epochs", warmup_epochs)

        def multiplier(epoch: float) -> float:
            # One batch ahead, so that the last one has the full rate.
            progress = min((epoch + 1 / self._steps) / length, 1)
            return (1 + progress * (hvd.size() - 1)) / hvd.size()

        super().__init__(
            initial_lr, multiplier, 0, length, False, momentum_correction, steps_per_epoch
        )
        self.verbose = verbose

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        super().on_epoch_end(epoch, logs)
        if self.verbose and epoch + 1 == self.end_epoch and hvd.rank() == 0:
            rate = float(self.model.optimizer.learning_rate)
            print(f"\nEpoch {epoch + 1}: the warm-up has ended, at a learning rate of {rate:g}.")


def _scaler_of(slots: Sequence[tf.Variable]) -> Callable[[tf.Tensor], None]:
    # Horovod changes `momentum` for one step, which a traced step would not see.
    @tf.function(autograph=False)
    def scale(ratio: tf.Tensor) -> None:
        for slot in slots:
            slot.assign(slot * tf.cast(ratio, slot.dtype), read_value=False)

    return scale
