"""Connects batch normalization to the ranks."""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable

import horovod.tensorflow as hvd
import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._batch_norm import SyncBatchNormalization
from tf_fusedopt._exchange.communicator import running_horovod_ranks
from tf_fusedopt.horovod import _operations

__all__ = ["SyncBatchNormalization"]


@tf.custom_gradient
def _sum_over_ranks(own: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
    """Horovod would name the gradient's op after the layers, whose names may differ by rank."""
    return _operations.allreduce(own, op=hvd.Sum), lambda upstream: _sum_over_ranks(upstream)


def _notice(layer: keras.layers.BatchNormalization) -> None:
    if layer.synchronized and running_horovod_ranks() > 1:
        _say_once()


@functools.cache
def _say_once() -> None:
    # Making it work would hang a script in which only some ranks train that layer.
    logging.getLogger("tf_fusedopt").warning(
        "`BatchNormalization(synchronized=True)` sees only one rank's batch under Horovod. "
        "Use `hvd.SyncBatchNormalization`."
    )


SyncBatchNormalization.sum_over_ranks = _sum_over_ranks
_compat.hook_batch_statistics(_notice)
