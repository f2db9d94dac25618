"""Keras's Muon, which takes every variable with two axes for a matrix.

In the formulas, w is a weight and g its gradient.
"""

from __future__ import annotations

import logging
import re
import warnings
from collections.abc import Sequence
from typing import Any, Unpack

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends.basic_rules import advance_momentum
from tf_fusedopt._backends.matrix import Matrix
from tf_fusedopt._backends.rule import Rule, Slot, Transform, Update, Values
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._core import hyperparameters
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer
from tf_fusedopt._optimizers import routing
from tf_fusedopt._optimizers.moments import MOMENTS, advance_moments
from tf_fusedopt._optimizers.newton_schulz import newton_schulz, on_device, rms_factor
from tf_fusedopt._state.variables import path_of

_logger = logging.getLogger("tf_fusedopt")


def _repeated(coefficients: Sequence[tf.Tensor], steps: int) -> tf.Tensor:
    return tf.tile(tf.stack(coefficients)[None], [steps, 1])


def _factor(shape: Sequence[int], rms_rate: tf.Tensor) -> tf.Tensor:
    """An `rms_rate` of None arrives as 0."""
    return tf.where(rms_rate > 0, rms_factor(shape, rms_rate), 1)


def _muon(
    step: Update,
    momentum: Scalar,
    nesterov: bool,
    muon_a: Scalar,
    muon_b: Scalar,
    muon_c: Scalar,
    ns_steps: int,
    rms_rate: Scalar,
) -> tf.Tensor:
    coefficients = _repeated([muon_a.exact, muon_b.exact, muon_c.exact], ns_steps)
    x = advance_momentum(step, momentum, nesterov)
    x = newton_schulz(x, coefficients, _factor(x.shape, rms_rate.exact))
    return step.weight - x * step.rate


def _orthogonalized(stack: tf.Tensor, values: Values, device: str) -> tf.Tensor:
    """In float32 and step by step, so that it rounds about as Keras does."""
    coefficients = [values["muon_a"], values["muon_b"], values["muon_c"]]
    factor = _factor(stack.shape[1:], values["rms_rate"])
    return on_device(device, stack, _repeated(coefficients, values["ns_steps"]), factor)


def _adamw(
    step: Update, adam_beta_1: Scalar, adam_beta_2: Scalar, epsilon: Scalar, adam_lr_ratio: Scalar
) -> tf.Tensor:
    advance_moments(step, adam_beta_1, adam_beta_2)
    bias_correction = tf.sqrt(1 - adam_beta_2**step.number) / (1 - adam_beta_1**step.number)
    alpha = step.rate * adam_lr_ratio * bias_correction
    return step.weight - step.slots["momentum"] * alpha / (
        tf.sqrt(step.slots["velocity"]) + epsilon
    )


_MUON = Rule(
    "muon",
    _muon,
    {"momentum": Slot()},
    kernel="direction",
    transform=Transform(_orthogonalized, lambda _: tf.float32),
    needs_whole_variables=True,
    takes_matrices=True,
    has_owners=False,  # As with Keras's, only gradients travel, so a rank may call `hvd.join`.
    keras_slot_order=[list(MOMENTS)],
    accepts=lambda shape: len(shape) == 2,
    sample={"nesterov": True, "ns_steps": 0},  # The self-check needs none of the products.
)
_ADAMW = Rule(
    "muon_adamw", _adamw, MOMENTS, kernel="muon_adamw", label="adamw", decay="adam_weight_decay"
)


def _patterns(name: str, value: Any) -> list[str]:
    patterns = [] if value is None else value
    if not isinstance(patterns, list | tuple) or not all(
        isinstance(item, str) for item in patterns
    ):
        raise ValueError(
            f"`{name}` must be a list of regular expressions. Received: {name}={value!r}"
        )
    for pattern in patterns:
        try:
            re.compile(pattern)
        except re.error as error:
            raise ValueError(
                f"`{name}` has {pattern!r}, which is not a valid regular expression: {error}"
            ) from None
    return list(patterns)


@public_optimizer
class FusedMuon(FusedOptimizer):
    """`keras.optimizers.Muon`, fused (Jordan et al., 2024; Liu et al., arXiv 2502.16982).

    A variable with two axes takes this step. Every other one, and each excluded one, takes AdamW's.
    That leaves out the kernels of convolutions and of attention, which `Muon` includes.

        w = w - learning_rate * weight_decay * w
        m = momentum * m + g
        x = g + momentum * m    # With Nesterov, and otherwise m
        x = x / norm(x)
        x = muon_a * x + (muon_b * x @ x.T + muon_c * (x @ x.T)^2) @ x    # ns_steps times
        w = w - learning_rate * rms_rate * sqrt(max(w.shape)) * x

    Example:
        model.compile(optimizer=fo.FusedMuon(1e-3, exclude_layers=["logits"]), loss="mse")

    Args:
        learning_rate: A number, a schedule, or a callable with no arguments.
        adam_beta_1: The decay of AdamW's first moment, in [0, 1).
        adam_beta_2: The decay of AdamW's second moment, in [0, 1).
        adam_weight_decay: Takes the place of `weight_decay` for AdamW's variables.
        epsilon: Added to AdamW's denominator.
        exclude_layers: Regular expressions. A variable whose path matches one takes AdamW's step.
        exclude_embeddings: Whether a variable with "embedding" in its path does too.
        muon_a: The linear coefficient of the Newton-Schulz iteration.
        muon_b: Its cubic coefficient.
        muon_c: Its quintic coefficient.
        adam_lr_ratio: Scales AdamW's step, and not its decay.
        momentum: The matrices' momentum, in [0, 1].
        ns_steps: The number of Newton-Schulz iterations.
        nesterov: Whether the direction looks one step ahead.
        rms_rate: About the root mean square of a matrix's step, before the learning rate. Above 0.
            None leaves out the factor `rms_rate * sqrt(max(w.shape))`.
        **options: The arguments that all fused optimizers share. See docs/api.md.
    """

    _UNUSED_METHODS = (
        *FusedOptimizer._UNUSED_METHODS,
        "_muon_update_step",
        "_adamw_update_step",
        "lr_adjust",
        "transpose_last_axis",
        "zeropower_via_newtonschulz5",
    )

    adam_beta_1 = Argument(_arguments.below_one)
    adam_beta_2 = Argument(_arguments.below_one)
    adam_weight_decay = Argument(_arguments.optional(_arguments.at_least_zero))
    epsilon = Argument(_arguments.at_least_zero)
    exclude_layers = Argument(_patterns)
    exclude_embeddings = Argument(_arguments.flag)
    muon_a = Argument(_arguments.finite)
    muon_b = Argument(_arguments.finite)
    muon_c = Argument(_arguments.finite)
    adam_lr_ratio = Argument(_arguments.at_least_zero)
    momentum = Argument(_arguments.fraction)
    ns_steps = Argument(_arguments.at_least(0))
    nesterov = Argument(_arguments.flag)
    rms_rate = Argument(_arguments.optional(_arguments.positive))

    def __init__(
        self,
        learning_rate: Real = 0.001,
        adam_beta_1: Real = 0.9,
        adam_beta_2: Real = 0.999,
        adam_weight_decay: Real | None = 0.004,
        epsilon: Real = 1e-7,
        weight_decay: Real | None = 0.004,
        clipnorm: Real | None = None,
        clipvalue: Real | None = None,
        global_clipnorm: Real | None = None,
        use_ema: bool = False,
        ema_momentum: Real = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        exclude_layers: Sequence[str] | None = None,
        exclude_embeddings: bool = True,
        muon_a: Real = 3.4445,
        muon_b: Real = -4.7750,
        muon_c: Real = 2.0315,
        adam_lr_ratio: Real = 1,
        momentum: Real = 0.95,
        ns_steps: int = 5,
        nesterov: bool = True,
        rms_rate: Real | None = 0.2,
        **options: Unpack[FusedOptions],
    ) -> None:
        super().__init__(
            learning_rate,
            weight_decay=weight_decay,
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
        self.adam_beta_1 = adam_beta_1
        self.adam_beta_2 = adam_beta_2
        self.adam_weight_decay = adam_weight_decay
        self.epsilon = epsilon
        self.exclude_layers = exclude_layers
        self.exclude_embeddings = exclude_embeddings
        self.muon_a = muon_a
        self.muon_b = muon_b
        self.muon_c = muon_c
        self.adam_lr_ratio = adam_lr_ratio
        self.momentum = momentum
        self.ns_steps = ns_steps
        self.nesterov = nesterov
        self.rms_rate = rms_rate

    def _rule(self, variable: Any = None) -> Rule:
        return _ADAMW if variable is not None and self._should_use_adamw(variable) else _MUON

    def _check(self, variables: Sequence[Any]) -> None:
        for pattern in () if self.built else self.exclude_layers:
            if not any(re.search(pattern, path_of(variable)) for variable in variables):
                warnings.warn(f"`exclude_layers`: '{pattern}' matches no variable.", stacklevel=2)

    def _matrices(self, variables: Sequence[Any]) -> list[Matrix | None]:
        kernels = list(filter(routing.is_named_as_a_kernel, variables))
        missed = [kernel for kernel in kernels if len(kernel.shape) > 2]
        if 2 * len(missed) > len(kernels):
            _logger.warning(
                "Optimizer '%s': as in Keras, only variables with two axes take Muon's step. So %d "
                "of the %d kernels, such as '%s', take AdamW's. `tf_fusedopt.Muon` gives Muon's "
                "step to convolutions and to attention too.",
                self.name,
                len(missed),
                len(kernels),
                path_of(missed[0]),
            )
        return [
            None if self._should_use_adamw(variable) else Matrix(tuple(variable.shape), (0,))
            for variable in variables
        ]

    def _should_use_adamw(self, variable: Any) -> bool:
        path = path_of(variable)
        return (
            len(variable.shape) != 2
            or (self.exclude_embeddings and "embedding" in path.lower())
            or any(re.search(pattern, path) for pattern in self.exclude_layers)
        )

    @property
    def momentums(self) -> list[Any]:
        """Each variable's momentum."""
        return self._engine.state.of_each_variable("momentum") if self.built else []

    @property
    def adam_velocities(self) -> list[Any]:
        """Each variable's second moment, or None where it does not take AdamW's step."""
        return self._engine.state.of_each_variable("velocity") if self.built else []

    # Keras's Muon has these three methods too. A fused step does not call them.

    def transpose_last_axis(self, X: Any) -> tf.Tensor:
        """Swaps the last two axes."""
        return tf.linalg.matrix_transpose(X)

    def lr_adjust(self, x: Any) -> tf.Tensor:
        """Scales an orthogonal matrix, so that its root mean square is near `rms_rate`."""
        x = tf.convert_to_tensor(x)
        return x * tf.cast(_factor(x.shape[:2], self._current_value("rms_rate")), x.dtype)

    def zeropower_via_newtonschulz5(self, x: Any, steps: int) -> tf.Tensor:
        """Brings the singular values of each matrix in the last two axes near 1."""
        x = tf.convert_to_tensor(x)
        if x.shape.rank < 2:
            raise ValueError(f"`x` must have at least two axes, but has shape {x.shape}.")
        coefficients = [self._current_value(name) for name in ("muon_a", "muon_b", "muon_c")]
        return newton_schulz(x, _repeated(coefficients, steps))

    def _current_value(self, name: str) -> tf.Tensor:
        value = 0.0 if getattr(self, name) is None else getattr(self, name)
        return tf.cast(
            hyperparameters.scalar_from(name, value, self._engine.base.micro_step), tf.float64
        )
