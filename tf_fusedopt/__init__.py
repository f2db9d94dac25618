"""Fused multi-tensor optimizers for Keras 3 on TensorFlow.

The names in `__all__` are the public API. Modules whose names begin with `_` may change.
"""

# The checks of Keras come before the imports that rely on them.
# ruff: noqa: E402

import keras as _keras

from tf_fusedopt import _compat_names

if _keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"tf_fusedopt needs Keras's TensorFlow backend, but it is '{_keras.backend.backend()}'. "
        "Set KERAS_BACKEND=tensorflow before Keras is imported."
    )
_compat_names.require_private_names()

from tf_fusedopt._distribution import batch_statistics as _layers  # noqa: F401  Models hold them.
from tf_fusedopt._distribution.workers import MultiWorkerMirroredStrategy
from tf_fusedopt._distribution.xla import jit_compile
from tf_fusedopt._fit import compiling as _compiling  # noqa: F401  It hooks `compile`.
from tf_fusedopt._fit import fitting as _fitting  # noqa: F401  It hooks `fit`.
from tf_fusedopt._fit import loading as _loading  # noqa: F401  It hooks Keras's files.
from tf_fusedopt._fit.backup import MultiWorkerBackup
from tf_fusedopt._fit.swap_ema import SwapEMAWeights
from tf_fusedopt._optimizer.elementwise import ElementwiseOptimizer
from tf_fusedopt._optimizer.exchanges import LocalUpdates, Quantized
from tf_fusedopt._optimizer.loss_scale import LossScaleOptimizer
from tf_fusedopt._rules.adadelta import FusedAdadelta
from tf_fusedopt._rules.adafactor import FusedAdafactor
from tf_fusedopt._rules.adagrad import FusedAdagrad
from tf_fusedopt._rules.adam import FusedAdam, FusedAdamW
from tf_fusedopt._rules.adamax import FusedAdamax
from tf_fusedopt._rules.dgc import DGCMomentum
from tf_fusedopt._rules.ftrl import FusedFtrl
from tf_fusedopt._rules.lamb import FusedLAMB
from tf_fusedopt._rules.lars import FusedLARS
from tf_fusedopt._rules.lion import FusedLion
from tf_fusedopt._rules.muon import FusedMuon
from tf_fusedopt._rules.nadam import FusedNadam
from tf_fusedopt._rules.rmsprop import FusedRMSprop
from tf_fusedopt._rules.schedule_free_adamw import FusedScheduleFreeAdamW
from tf_fusedopt._rules.sgd import FusedSGD
from tf_fusedopt._rules.sharded_lamb import DistributedFusedLAMB
from tf_fusedopt._state.layout import Slot

__version__ = "0.3.0"

__all__ = [
    "DGCMomentum",
    "DistributedFusedLAMB",
    "ElementwiseOptimizer",
    "FusedAdadelta",
    "FusedAdafactor",
    "FusedAdagrad",
    "FusedAdam",
    "FusedAdamW",
    "FusedAdamax",
    "FusedFtrl",
    "FusedLAMB",
    "FusedLARS",
    "FusedLion",
    "FusedMuon",
    "FusedNadam",
    "FusedRMSprop",
    "FusedSGD",
    "FusedScheduleFreeAdamW",
    "LocalUpdates",
    "LossScaleOptimizer",
    "MultiWorkerBackup",
    "MultiWorkerMirroredStrategy",
    "Quantized",
    "Slot",
    "SwapEMAWeights",
    "jit_compile",
]
