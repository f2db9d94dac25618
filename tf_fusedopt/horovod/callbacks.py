"""Horovod's Keras callbacks, for Keras 3, and this package's own `Checkpoint`."""

from __future__ import annotations

from tf_fusedopt._keras.backup import Checkpoint
from tf_fusedopt.horovod._best_model import BestModelCheckpoint
from tf_fusedopt.horovod._callbacks import BroadcastGlobalVariablesCallback, MetricAverageCallback
from tf_fusedopt.horovod._learning_rate_callbacks import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)

__all__ = [
    "BestModelCheckpoint",
    "BroadcastGlobalVariablesCallback",
    "Checkpoint",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]
