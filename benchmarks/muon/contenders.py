"""The optimizers of the race. All have a weight decay of 0.004, which is Keras's default."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._optimizers import routing


def torch_muon(tensors: Sequence[Any], **options: Any) -> Any:
    """PyTorch's defaults, but with the scaling that shares AdamW's learning rate, as ours does."""
    import torch  # Only this contender pays for the import.

    return torch.optim.Muon(tensors, **{"adjust_lr_fn": "match_rms_adamw", **options})


class TorchMuon(keras.optimizers.AdamW):
    """`torch.optim.Muon` takes the step of the matrices that `fo.Muon` chooses, inside `fit`."""

    def __init__(self, model: keras.Model, **options: Any) -> None:
        import torch

        super().__init__(**options)
        weights = model.trainable_weights
        self._matrices = {
            weight.path: Matrix(tuple(weight.shape), axes)
            for weight, axes in zip(weights, routing.fan_in_axes(weights, model), strict=True)
            if axes
        }
        # Each step starts from zeros, so that it ends with the step itself. Keras does the decay.
        tensors = [torch.zeros(matrix.shape) for matrix in self._matrices.values()]
        muon = torch_muon(tensors, lr=1.0, weight_decay=0.0)

        def steps(*gradients: np.ndarray) -> list[np.ndarray]:
            for tensor, gradient in zip(tensors, gradients, strict=True):
                tensor.zero_().grad = torch.tensor(gradient)
            muon.step()
            return [tensor.numpy() for tensor in tensors]

        self._steps = steps

    def _backend_update_step(self, grads: Any, variables: Any, learning_rate: Any) -> None:
        by_path = {v.path: (g, v) for g, v in zip(grads, variables, strict=True)}
        matrices = [(matrix, *by_path.pop(path)) for path, matrix in self._matrices.items()]
        super()._backend_update_step(*zip(*by_path.values(), strict=True), learning_rate)
        gradients = [matrix.of(gradient) for matrix, gradient, _ in matrices]
        steps = tf.numpy_function(self._steps, gradients, [tf.float32] * len(gradients))
        for (matrix, _, variable), step in zip(matrices, steps, strict=True):
            variable.assign_add(learning_rate * matrix.to_variable(step))


def _plain(cls: type, model: keras.Model, **options: Any) -> keras.optimizers.Optimizer:
    return cls(**options)


ADAMW, OURS = "Keras's AdamW", "fo.Muon"
# Each takes the model, and the optimizer's arguments.
CONTENDERS: dict[str, Callable[..., keras.optimizers.Optimizer]] = {
    ADAMW: functools.partial(_plain, keras.optimizers.AdamW),
    "Keras's Muon": functools.partial(_plain, keras.optimizers.Muon),
    "PyTorch's Muon step": TorchMuon,
    OURS: functools.partial(_plain, fo.Muon, implementation="native"),
}
