"""Fused multi-tensor optimizers for Keras 3 on TensorFlow.

The names in `__all__` are the public API. Modules whose names begin with `_` may change.
"""

# The check of the backend comes before the imports that rely on it.

import keras as _keras

if _keras.backend.backend() != "tensorflow":
    raise ImportError(
        f"tf_fusedopt needs Keras's TensorFlow backend, but it is '{_keras.backend.backend()}'. "
        "Set KERAS_BACKEND=tensorflow before Keras is imported."
    )

from tf_fusedopt._backends.rule import Slot
from tf_fusedopt._core.loss_scale_optimizer import LossScaleOptimizer
from tf_fusedopt._core.own_rules import ElementwiseOptimizer, TensorOptimizer

# Imported to register its layers with Keras, so that saved models which contain them load.
from tf_fusedopt._distributed import batch_statistics as _layers  # noqa: F401
from tf_fusedopt._distributed.exchanges.local_updates import LocalUpdates
from tf_fusedopt._distributed.exchanges.quantized import Quantized
from tf_fusedopt._distributed.workers import MultiWorkerMirroredStrategy
from tf_fusedopt._distributed.xla import jit_compile
from tf_fusedopt._keras import patches as _patches
from tf_fusedopt._keras.backup import MultiWorkerBackup
from tf_fusedopt._keras.monitor.callback import GradientMonitor
from tf_fusedopt._keras.swap_ema import SwapEMAWeights
from tf_fusedopt._optimizers.adadelta import FusedAdadelta
from tf_fusedopt._optimizers.adafactor import FusedAdafactor
from tf_fusedopt._optimizers.adagrad import FusedAdagrad
from tf_fusedopt._optimizers.adam import FusedAdam, FusedAdamW
from tf_fusedopt._optimizers.adamax import FusedAdamax
from tf_fusedopt._optimizers.dgc import DGCMomentum
from tf_fusedopt._optimizers.ftrl import FusedFtrl
from tf_fusedopt._optimizers.keras_muon import FusedMuon
from tf_fusedopt._optimizers.lamb import FusedLAMB
from tf_fusedopt._optimizers.lars import FusedLARS
from tf_fusedopt._optimizers.lion import FusedLion
from tf_fusedopt._optimizers.matrix import MatrixOptimizer
from tf_fusedopt._optimizers.muon import Muon
from tf_fusedopt._optimizers.nadam import FusedNadam
from tf_fusedopt._optimizers.rmsprop import FusedRMSprop
from tf_fusedopt._optimizers.schedule_free import FusedScheduleFreeAdamW
from tf_fusedopt._optimizers.sgd import FusedSGD
from tf_fusedopt._optimizers.sharded_lamb import DistributedFusedLAMB
from tf_fusedopt._version import __version__ as __version__

_patches.install()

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
    "GradientMonitor",
    "LocalUpdates",
    "LossScaleOptimizer",
    "MatrixOptimizer",
    "MultiWorkerBackup",
    "MultiWorkerMirroredStrategy",
    "Muon",
    "Quantized",
    "Slot",
    "SwapEMAWeights",
    "TensorOptimizer",
    "jit_compile",
]
