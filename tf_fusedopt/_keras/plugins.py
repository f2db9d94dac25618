"""Lists the plugins, each of which hooks one feature into a model's methods."""

from __future__ import annotations

import keras

from tf_fusedopt._keras.adapter import ModelAdapter
from tf_fusedopt._keras.eval_weights import EvalWeights
from tf_fusedopt._keras.learning_rate_callbacks import LearningRateCallbacks
from tf_fusedopt._keras.monitor.callback import Monitored
from tf_fusedopt._keras.replicated import Replication
from tf_fusedopt._keras.resuming import Resuming
from tf_fusedopt._keras.skipped_steps import SkippedSteps
from tf_fusedopt._keras.swap_ema import SwapBack
from tf_fusedopt._keras.synchronizing import Synchronizing
from tf_fusedopt._keras.token_counting import TokenCounting

# The plugins' hooks run in this order. So a later plugin's `add_first` or `add_last` puts its
# callback outside those of earlier plugins, and it wraps the step function that they have made.
_PLUGINS = (
    Resuming,
    SwapBack,
    LearningRateCallbacks,
    EvalWeights,
    SkippedSteps,
    Monitored,
    Synchronizing,
    TokenCounting,
    Replication,
)


def adapter_for(model: keras.Model) -> ModelAdapter:
    """The model's adapter, which is created on first use."""
    return ModelAdapter.of(model) or ModelAdapter(model, _PLUGINS)
