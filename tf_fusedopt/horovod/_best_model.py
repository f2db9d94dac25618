"""Horovod's `BestModelCheckpoint` callback, for Keras 3."""

from __future__ import annotations

import os
from typing import Any

import keras

from tf_fusedopt import _arguments


class BestModelCheckpoint(keras.callbacks.ModelCheckpoint):
    """Keras's `ModelCheckpoint` with `save_best_only=True`. Give it to one rank.

    As in Horovod, `filepath` may be assigned later. List it after `MetricAverageCallback`, so that
    it judges by all ranks' data.

    Example:
        best = hvd.callbacks.BestModelCheckpoint(filepath="best.keras")
        model.fit(x, y, validation_split=0.1, callbacks=[best] if hvd.rank() == 0 else [])
    """

    def __init__(
        self,
        monitor: str = "val_loss",
        verbose: int = 0,
        save_weights_only: bool = False,
        mode: str = "auto",
        save_freq: str | int = "epoch",
        filepath: str | os.PathLike[str] | None = None,
    ) -> None:
        only_weights = _arguments.flag("save_weights_only", save_weights_only)
        # Keras needs a path at once, but `filepath` may be assigned later.
        placeholder = "best.weights.h5" if only_weights else "best.keras"
        super().__init__(
            filepath or placeholder,
            monitor=monitor,
            verbose=verbose,
            save_best_only=True,
            save_weights_only=only_weights,
            mode=mode,
            save_freq=save_freq,
        )
        self.filepath = filepath

    def on_train_begin(self, logs: Any = None) -> None:
        if self.filepath is None:
            raise ValueError("Set the `filepath` of `BestModelCheckpoint` before `fit`.")
        self.filepath = os.fspath(self.filepath)
        super().on_train_begin(logs)
