"""Fused multi-tensor optimizers for Keras 3 on TensorFlow.

The names in `__all__` are the public API. Modules whose names begin with `_` may change.
"""

import keras as _keras

if _keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"tf_fusedopt needs Keras's TensorFlow backend, but it is '{_keras.backend.backend()}'. "
        "Set KERAS_BACKEND=tensorflow before Keras is imported."
    )

from tf_fusedopt import _batch_norm  # noqa: F401  Models that hold it open without Horovod.
from tf_fusedopt._fit import compiling as _compiling  # noqa: F401  It hooks `compile`.
from tf_fusedopt._optimizers.adadelta import FusedAdadelta
from tf_fusedopt._optimizers.adafactor import FusedAdafactor
from tf_fusedopt._optimizers.adagrad import FusedAdagrad
from tf_fusedopt._optimizers.adam import FusedAdam, FusedAdamW
from tf_fusedopt._optimizers.adamax import FusedAdamax
from tf_fusedopt._optimizers.dgc import DGCMomentum
from tf_fusedopt._optimizers.ftrl import FusedFtrl
from tf_fusedopt._optimizers.lamb import FusedLAMB
from tf_fusedopt._optimizers.lars import FusedLARS
from tf_fusedopt._optimizers.lion import FusedLion
from tf_fusedopt._optimizers.loss_scale import LossScaleOptimizer
from tf_fusedopt._optimizers.muon import FusedMuon
from tf_fusedopt._optimizers.nadam import FusedNadam
from tf_fusedopt._optimizers.rmsprop import FusedRMSprop
from tf_fusedopt._optimizers.schedule_free_adamw import FusedScheduleFreeAdamW
from tf_fusedopt._optimizers.sgd import FusedSGD
from tf_fusedopt._optimizers.sharded_lamb import DistributedFusedLAMB
from tf_fusedopt._optimizers.swap_ema import SwapEMAWeights
from tf_fusedopt._workers.backup import MultiWorkerBackup
from tf_fusedopt._workers.strategy import MultiWorkerMirroredStrategy

__version__ = "0.2.0"

__all__ = [
    "DGCMomentum",
    "DistributedFusedLAMB",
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
    "LossScaleOptimizer",
    "MultiWorkerBackup",
    "MultiWorkerMirroredStrategy",
    "SwapEMAWeights",
]
