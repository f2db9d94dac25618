"""Horovod's Keras callbacks, for Keras 3."""

from __future__ import annotations

from typing import NoReturn as _NoReturn

from tf_fusedopt.horovod._callbacks import BroadcastGlobalVariablesCallback, MetricAverageCallback
from tf_fusedopt.horovod._checkpoints import Checkpoint
from tf_fusedopt.horovod._rate_callbacks import (
    LearningRateScheduleCallback,
    LearningRateWarmupCallback,
)

__all__ = [
    "BroadcastGlobalVariablesCallback",
    "Checkpoint",
    "LearningRateScheduleCallback",
    "LearningRateWarmupCallback",
    "MetricAverageCallback",
]


def __getattr__(name: str) -> _NoReturn:
    if name == "BestModelCheckpoint":
        raise AttributeError("tf_fusedopt.horovod does not offer `BestModelCheckpoint` yet.")
    raise AttributeError(f"module '{__name__}' has no attribute '{name}'")
