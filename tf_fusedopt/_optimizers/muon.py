"""Keras's Muon. A matrix's step is two fused kernels, with TensorFlow's matmuls between them.

`_muon` is the same step in plain ops. In the formulas, w is a weight and g its gradient. A
`square_sum` is the squared norm of all the gradients, which the global clip needs.
"""

from __future__ import annotations

import re
import warnings
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, Unpack

import tensorflow as tf

from tf_fusedopt import _arguments
from tf_fusedopt._backends import native, portable
from tf_fusedopt._backends.basic_rules import GRADIENT_DESCENT, HEAVY_BALL
from tf_fusedopt._backends.interface import Clip, Gradient, Parameter, Source, Step
from tf_fusedopt._backends.low_precision import LowPrecisionSlot
from tf_fusedopt._backends.rule import (
    Rule,
    Slot,
    Update,
)
from tf_fusedopt._backends.scalar import Scalar
from tf_fusedopt._backends.views import View, row_count
from tf_fusedopt._core import hyperparameters
from tf_fusedopt._core.config import FusedOptions
from tf_fusedopt._core.optimizer import Argument, FusedOptimizer, Real, public_optimizer
from tf_fusedopt._optimizers.moments import MOMENTS, advance_moments
from tf_fusedopt._optimizers.newton_schulz import newton_schulz, scaled_to_rms
from tf_fusedopt._state.variables import path_of
from tf_fusedopt._step.calls import with_rule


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
    m = step.slots["momentum"] = step.slots["momentum"] * momentum + step.gradient
    x = step.gradient + m * momentum if nesterov else m
    x = scaled_to_rms(newton_schulz(x, muon_a, muon_b, muon_c, ns_steps), rms_rate.exact)
    return step.weight - x * step.rate


def _adamw(
    step: Update, adam_beta_1: Scalar, adam_beta_2: Scalar, epsilon: Scalar, adam_lr_ratio: Scalar
) -> tf.Tensor:
    advance_moments(step, adam_beta_1, adam_beta_2)
    bias_correction = tf.sqrt(1 - adam_beta_2**step.number) / (1 - adam_beta_1**step.number)
    alpha = step.rate * adam_lr_ratio * bias_correction
    return step.weight - step.slots["momentum"] * alpha / (
        tf.sqrt(step.slots["velocity"]) + epsilon
    )


def _update_natively(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor | None
) -> tf.Tensor:
    """Calls the kernel twice: to advance the momenta alone, then for a plain descent step."""
    with_gradient = [matrix for matrix in parameters if matrix.gradient.source != Source.ABSENT]
    directions: list[tf.Tensor] = []
    if with_gradient:
        square_sum, directions = _advance(step, with_gradient, square_sum)
    directions = [_orthogonalized(step, direction) for direction in directions]
    with_direction = [
        matrix.replace(
            gradient=Gradient(matrix.index, Source.DENSE, direction),
            treatment=matrix.treatment._replace(regularized=False),
        )
        for matrix, direction in zip(with_gradient, directions, strict=True)
    ]
    without_gradient = [matrix for matrix in parameters if matrix.gradient.source == Source.ABSENT]
    descent = with_rule(step, GRADIENT_DESCENT)
    # The first call has already unscaled and clipped the gradients.
    descent = replace(
        descent, settings=replace(descent.settings, clip=Clip.NONE), divisor=tf.ones([])
    )
    return native.update(descent, [*with_direction, *without_gradient], square_sum)


def _advance(
    step: Step, parameters: Sequence[Parameter], square_sum: tf.Tensor | None
) -> tuple[tf.Tensor, list[tf.Tensor]]:
    """Advances the momenta. Returns the gradients' squared norm, and each matrix's direction.

    The direction needs the clipped gradient, which the kernel does not output. The change of a
    float32 momentum gives it. A low-precision momentum is too coarse, so plain ops recompute it.
    """
    momentum, nesterov = (step.hyperparameters[name] for name in ("momentum", "nesterov"))
    momentum = tf.cast(momentum, tf.float32)
    slots = [matrix.slots["momentum"] for matrix in parameters]
    old_momenta = [momentum_slot.read_value() for momentum_slot in slots]
    # Computed first, as the kernel empties the gradient accumulators.
    unclipped = [
        _unclipped(step, parameter) if isinstance(slot, LowPrecisionSlot) else None
        for parameter, slot in zip(parameters, slots, strict=True)
    ]
    # The scales multiply the learning rate and the decay. A rate of 0 leaves the weights alone.
    frozen = replace(with_rule(step, HEAVY_BALL), scales=step.scales * [0.0, 1.0])
    square_sum = native.update(
        frozen, [matrix.replace(averaged=False) for matrix in parameters], square_sum
    )
    directions = []
    for parameter, slot, before, gradient in zip(
        parameters, slots, old_momenta, unclipped, strict=True
    ):
        if gradient is None:
            after = slot.read_value()
            gradient = after - before * momentum if nesterov else None
        else:
            gradient = portable.clipped(step, View(parameter), gradient, square_sum)
            after = before * momentum + gradient
        directions.append(gradient + after * momentum if nesterov else after)
    return square_sum, directions


def _unclipped(step: Step, parameter: Parameter) -> tf.Tensor:
    gradient = parameter.gradient
    if gradient.source == Source.SPARSE:
        # A GPU adds a row's values in no fixed order. Float64 keeps replicas from rounding apart.
        row_values = tf.cast(gradient.values, tf.float64)
        values = tf.math.unsorted_segment_sum(row_values, gradient.rows, row_count(parameter))
        parameter = parameter.replace(
            gradient=replace(gradient, source=Source.DENSE, values=values)
        )
    return portable.unclipped_gradient(step, parameter, View(parameter))


def _orthogonalized(step: Step, x: tf.Tensor) -> tf.Tensor:
    values = step.hyperparameters
    x = newton_schulz(x, values["muon_a"], values["muon_b"], values["muon_c"], values["ns_steps"])
    return scaled_to_rms(x, values["rms_rate"])


_MUON = Rule(
    "muon",
    _muon,
    {"momentum": Slot()},
    kernel=HEAVY_BALL.kernel,
    native_update=_update_natively,
    multiplies_matrices=True,
    cannot_shard="it orthogonalizes whole matrices",
    keras_slot_order=[list(MOMENTS)],
    accepts=lambda shape: len(shape) == 2,
    sample={"nesterov": True, "ns_steps": 2},  # Valid values for the kernel's self-check.
)
_ADAMW = Rule("muon_adamw", _adamw, MOMENTS, kernel="muon_adamw", decay="adam_weight_decay")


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

    A matrix takes this step. Every other variable, and each excluded matrix, takes AdamW's.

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
        return scaled_to_rms(tf.convert_to_tensor(x), self._current_value("rms_rate"))

    def zeropower_via_newtonschulz5(self, x: Any, steps: int) -> tf.Tensor:
        """Brings the singular values of each matrix in the last two axes near 1."""
        x = tf.convert_to_tensor(x)
        if x.shape.rank < 2:
            raise ValueError(f"`x` must have at least two axes, but has shape {x.shape}.")
        a, b, c = map(self._current_value, ("muon_a", "muon_b", "muon_c"))
        return newton_schulz(x, a, b, c, steps)

    def _current_value(self, name: str) -> tf.Tensor:
        value = 0.0 if getattr(self, name) is None else getattr(self, name)
        return tf.cast(
            hyperparameters.scalar_from(name, value, self._engine.base.micro_step), tf.float64
        )
