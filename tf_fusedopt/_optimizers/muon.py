"""Muon as its authors use it: on the kernels of a model's hidden layers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, ClassVar, Literal, Unpack

import numpy as np
import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.basic_rules import advance_momentum
from tf_fusedopt._backends.rule import Slot, Transform, Update, Values
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, Real, public_optimizer
from tf_fusedopt._optimizers import newton_schulz
from tf_fusedopt._optimizers.matrix import MatrixOptimizer

_STEP_RMS = 0.2  # About AdamW's, so that its learning rate and decay carry over.
_POLAR_EXPRESS = "polar_express"


def _check_coefficients(name: str, value: Any) -> str | tuple[float, ...]:
    if isinstance(value, str) and value == _POLAR_EXPRESS:
        return value
    if not isinstance(value, list | tuple | np.ndarray) or len(np.atleast_1d(value)) != 3:
        raise _arguments.refusal(name, f"{_POLAR_EXPRESS!r}, or three numbers", value)
    return tuple(_arguments.finite(name, number) for number in value)


def _coefficients(choice: str | tuple[float, ...], steps: int) -> np.ndarray:
    if choice == _POLAR_EXPRESS:
        return newton_schulz.polar_express(steps)
    return np.tile(choice, (steps, 1))


def _result_dtype(values: Values) -> tf.DType:
    """It must not depend on the device, as replicas send each other the results."""
    return tf.float32 if values["ns_dtype"] == "float32" else tf.float16


def _orthogonalized(stack: tf.Tensor, values: Values, device: str) -> tf.Tensor:
    name = values["ns_dtype"]
    dtype = newton_schulz.fastest_dtype(device) if name == "auto" else tf.as_dtype(name)
    return newton_schulz.on_device(
        device,
        stack,
        _coefficients(values["ns_coefficients"], values["ns_steps"]),
        newton_schulz.rms_factor(stack.shape[1:], _STEP_RMS),
        newton_schulz.Precision(dtype, _result_dtype(values), on_gram=True),
    )


@public_optimizer
class Muon(MatrixOptimizer):
    """Muon (Jordan et al., 2024; Liu et al., arXiv 2502.16982), in the place of AdamW.

    The kernels of hidden dense, attention, convolutional and recurrent layers take this step, each
    seen as a matrix `[fan_in, fan_out]`:

        m = momentum * m + g
        x = g + momentum * m    # With Nesterov, and otherwise m
        x = x / (norm(x) + 1e-7)
        x = a * x + (b * x @ x.T + c * (x @ x.T)^2) @ x    # ns_steps times
        w = w - learning_rate * (weight_decay * w + 0.2 * sqrt(max(fan_in, fan_out)) * x)

    Every other variable takes `FusedAdamW`'s step, with the same learning rate and decay. Among
    them are embeddings, biases, norms, depthwise kernels and the output head. `summary()` shows
    the choice, and `add_group(..., rule="adamw")` or `rule="muon"` overrides it. docs/muon.md
    tells where it pays.

    Example:
        model.compile(optimizer=fo.Muon(1e-3, global_clipnorm=1.0), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments. Start from AdamW's.
        beta_1: The decay of AdamW's first moment, in [0, 1).
        beta_2: The decay of AdamW's second moment, in [0, 1).
        epsilon: Added to AdamW's denominator.
        momentum: The matrices' momentum, in [0, 1).
        nesterov: Whether the direction looks one step ahead.
        ns_steps: The number of Newton-Schulz iterations.
        ns_coefficients: (a, b, c) for all iterations. The default, "polar_express", has others
            for each (Amsel et al., arXiv 2505.16932).
        ns_dtype: The dtype of the products: "float32", "float16" or "bfloat16". The default,
            "auto", is float16 on a GPU, bfloat16 on a CPU that multiplies it, and else float32.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    slots: ClassVar = {"momentum": Slot()}
    defaults: ClassVar = {
        "weight_decay": 0.004,
        "momentum": 0.9,
        "nesterov": True,
        "ns_steps": 5,
        "ns_coefficients": _POLAR_EXPRESS,
        "ns_dtype": "auto",
    }
    _DECLARED_BY_ATTRIBUTES = False  # The kernel would not follow a subclass's formula.
    _RULE_FIELDS: ClassVar = {
        **MatrixOptimizer._RULE_FIELDS,
        "name": "muon_by_layer",  # `FusedMuon`'s state is named "muon".
        "label": "muon",
        "kernel": "direction",
        "transform": Transform(_orthogonalized, _result_dtype),
        "accepts": lambda shape: len(shape) == 2,
        # The self-check is of the kernels, and needs none of TensorFlow's products.
        "sample": {**defaults, "ns_steps": 0, "ns_dtype": "float32"},
    }

    momentum = Argument(_arguments.below_one)
    ns_steps = Argument(_arguments.at_least(0))
    ns_coefficients = Argument(_check_coefficients)
    ns_dtype = Argument(_arguments.among(("auto", "float32", "float16", "bfloat16")))

    def __init__(
        self,
        learning_rate: Real = 0.001,
        weight_decay: Real | None = 0.004,
        beta_1: Real = 0.9,
        beta_2: Real = 0.999,
        epsilon: Real = 1e-7,
        *,
        momentum: Real = 0.9,
        nesterov: bool = True,
        ns_steps: int = 5,
        ns_coefficients: Literal["polar_express"] | Sequence[float] = "polar_express",
        ns_dtype: Literal["auto", "float32", "float16", "bfloat16"] = "auto",
        clipnorm: Real | None = None,
        clipvalue: Real | None = None,
        global_clipnorm: Real | None = None,
        use_ema: bool = False,
        ema_momentum: Real = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        **options: Unpack[FusedOptions],
    ) -> None:
        super().__init__(
            learning_rate,
            weight_decay=weight_decay,
            beta_1=beta_1,
            beta_2=beta_2,
            epsilon=epsilon,
            momentum=momentum,
            nesterov=nesterov,
            ns_steps=ns_steps,
            ns_coefficients=ns_coefficients,
            ns_dtype=ns_dtype,
            clipnorm=clipnorm,
            clipvalue=clipvalue,
            global_clipnorm=global_clipnorm,
            use_ema=use_ema,
            ema_momentum=ema_momentum,
            ema_overwrite_frequency=ema_overwrite_frequency,
            loss_scale_factor=loss_scale_factor,
            gradient_accumulation_steps=gradient_accumulation_steps,
            name=name,
            **options,
        )

    @staticmethod
    def formula(
        step: Update,
        momentum: Scalar,
        nesterov: bool,
        ns_steps: int,
        ns_coefficients: str | tuple[float, ...],
        ns_dtype: str,
    ) -> tf.Tensor:
        """The step in plain ops. They know no device, so "auto" is the dtype of the arithmetic."""
        direction = advance_momentum(step, momentum, nesterov)
        x = newton_schulz.newton_schulz(
            direction,
            _coefficients(ns_coefficients, ns_steps),
            newton_schulz.rms_factor(direction.shape, _STEP_RMS),
            newton_schulz.Precision(None if ns_dtype == "auto" else ns_dtype, on_gram=True),
        )
        return step.weight - x * step.rate
