from __future__ import annotations

from collections.abc import Iterator

import keras
import tensorflow as tf

from tf_fusedopt import _compat, _keras_2
from tf_fusedopt._ops.interface import Buffers
from tf_fusedopt._ops.views import View
from tf_fusedopt._optimizer.base import FusedOptimizer
from tf_fusedopt._state.variables import copies_of


class SwapEMAWeights(_compat.KerasSwapEMAWeights):
    """Evaluates and predicts with the moving averages, like `keras.callbacks.SwapEMAWeights`.

    Keras's swaps by adding and subtracting, which rounds, and knows nothing of the master copies of
    16-bit weights. This one leaves training exactly as it was. Before the first update there are no
    averages, and it swaps nothing.

    Example:
        model.compile(optimizer=FusedAdam(use_ema=True), loss="mse")
        model.fit(x, y, validation_split=0.1, callbacks=[SwapEMAWeights()])

    Args:
        swap_on_epoch: Whether to swap at the end of each epoch too, for a `ModelCheckpoint` that
            comes later in the list of callbacks.
    """

    def __init__(self, swap_on_epoch: bool = False) -> None:
        super().__init__(swap_on_epoch)
        # The averages of sharded 16-bit weights, which have no whole master to hold them.
        self._unrounded: dict[int, tf.Tensor] = {}

    def set_model(self, model: keras.Model) -> None:
        _keras_2.refuse(model)
        super().set_model(model)

    def _swap(self) -> None:
        for view in self._views():
            own = view.buffers
            with tf.device(own.device):
                weight, average = view.read_weight(), view.read(own.average)
                if id(own.average) in self._unrounded:
                    weight = self._unrounded.pop(id(own.average))
                elif own.master is None and own.average.dtype != own.weight.dtype:
                    self._unrounded[id(own.average)] = average
                view.write_weight(average)
                view.write(own.average, tf.cast(weight, own.average.dtype))

    def _keep_swapped(self) -> None:
        self._unrounded.clear()
        # `fit` ends by copying the averages over the weights, which hold them already.
        for view in self._views():
            with tf.device(view.buffers.device):
                average = view.buffers.average
                view.write(average, tf.cast(view.read_weight(), average.dtype))

    def _views(self) -> Iterator[View]:
        outer = getattr(self.model.optimizer, "inner_optimizer", self.model.optimizer)
        averaging = [each for each in getattr(outer, "optimizers", [outer]) if each.use_ema]
        if not averaging:
            raise ValueError("SwapEMAWeights needs an optimizer with `use_ema=True`.")
        for optimizer in averaging:
            if optimizer.built and int(tf.convert_to_tensor(optimizer.iterations)) > 0:
                yield from (View(own) for own in _buffers_of(optimizer) if own.average is not None)


def _buffers_of(optimizer: keras.optimizers.Optimizer) -> list[Buffers]:
    if isinstance(optimizer, FusedOptimizer):
        return [own for replica in optimizer._state.replicas for own in replica.buffers]
    return [
        Buffers(weight.name, weight.device, weight, average=own_average)
        for variable, average in _compat.averaged_variables(optimizer)
        for weight, own_average in zip(copies_of(variable), copies_of(average), strict=True)
    ]
