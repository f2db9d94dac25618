"""An optimizer's arguments: their values, their checks, and those that all optimizers share."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Literal, TypedDict

import keras

from tf_fusedopt import _arguments
from tf_fusedopt._arguments import Checks
from tf_fusedopt._core.hyperparameters import is_dynamic, is_set
from tf_fusedopt._distributed.exchanges.base import Exchange
from tf_fusedopt._graph import regularizers


class FusedOptions(TypedDict, total=False):
    """The keyword arguments that all fused optimizers take, beyond those of Keras's."""

    regularizer: keras.Regularizer | str | None
    decay_regularized: bool
    accumulation_reduction: Literal["mean", "sum"]
    skip_nonfinite: bool | None
    implementation: Literal["auto", "native", "portable"]
    state_dtype: Literal["float32", "bfloat16", "int8"]
    accumulator_dtype: Literal["float32", "bfloat16"]
    master_weights: Literal["float32", "remainder", "none"]
    shard_state: bool
    exchange: Exchange | None
    exclusions: Mapping[str, Any] | None
    groups: Sequence[Mapping[str, Any]] | None


LAZY_DOC = """\
lazy: Whether a sparse gradient updates only the rows that it has."""
COMMON_DOC = """\
weight_decay: Decoupled weight decay, which the learning rate multiplies. It leaves out a
    variable whose layer gives it a regularizer, and those in `exclude_from_weight_decay`.
clipnorm: The largest norm of each variable's gradient.
clipvalue: The largest size of each element of a gradient.
global_clipnorm: The largest norm of all gradients together. Only one clip can be set.
use_ema: Whether to keep a moving average of the weights, which `fit` ends with.
ema_momentum: The decay of that average, in [0, 1].
ema_overwrite_frequency: Replaces the weights by their averages after every so many updates.
loss_scale_factor: A fixed loss scale. `LossScaleOptimizer` gives a dynamic one.
gradient_accumulation_steps: How many calls of `apply` make one update.
name: The optimizer's name.
regularizer: An `L1`, `L2` or `L1L2` for all variables, whose gradient the kernels add.
decay_regularized: Whether `weight_decay` and `regularizer` also apply to a variable whose
    layer gives it a regularizer. The default is False.
accumulation_reduction: How accumulated gradients combine: "mean", the default, or "sum".
skip_nonfinite: Whether to skip an update with inf or NaN. The default, None, means yes with
    loss scaling, `global_clipnorm`, several replicas or an `exchange`.
implementation: "native" takes the custom ops, or raises. "portable" takes plain TensorFlow
    ops. The default, "auto", is native wherever there is a kernel.
state_dtype: How the slots are stored: "float32", the default, "bfloat16", or "int8", which is
    an 8-bit float with a scale for each block of 16.
accumulator_dtype: How accumulated gradients are stored: "float32", the default, or "bfloat16".
master_weights: What a 16-bit variable keeps beside it: "float32", the default, for a whole
    copy, "remainder" for the 16 bits that bfloat16 lacks, or "none" for stochastic rounding.
shard_state: Whether each replica holds only its shard of the slots and the master weights, as
    in ZeRO-1. The default is False.
exchange: `Quantized` or `LocalUpdates`, to send less between replicas. The default, None, sums
    the gradients.
exclusions: Only for `from_config`. To exclude variables, call `exclude_from_weight_decay`.
groups: Only for `from_config`. To make a parameter group, call `add_group`."""


def check_regularizer(name: str, value: Any) -> keras.Regularizer | None:
    refusal = _arguments.refusal(name, "a Keras L1, L2 or L1L2 regularizer", value)
    try:
        resolved = keras.regularizers.get(value)
    except (TypeError, ValueError):
        raise refusal from None
    if resolved is not None and not regularizers.is_fusable(resolved):
        raise refusal
    return resolved


def check_exchange(name: str, value: Any) -> Exchange | None:
    if value is None or isinstance(value, Exchange):
        return value
    raise _arguments.refusal(name, "None, `Quantized(...)` or `LocalUpdates(...)`", value)


class Config:
    """The present value of each argument but the learning rate, which Keras holds."""

    def __init__(self, checks: Checks) -> None:
        self.checks = checks
        self.values: dict[str, Any] = {}
        # The arguments that were other than 0 or None at any time since the build.
        self.once_set: set[str] = set()

    def __getitem__(self, name: str) -> Any:
        return self.values[name]

    @property
    def accumulation_steps(self) -> int:
        return self["gradient_accumulation_steps"] or 1

    @property
    def lazy(self) -> bool:
        return self.values.get("lazy", False)

    def is_real(self, name: str) -> bool:
        """Whether the argument is real-valued. Such an argument can change during training."""
        return isinstance(self.checks.get(name), _arguments.Real)

    def checked(self, name: str, value: Any) -> Any:
        """The validated value. A real-valued argument may also be a variable or a callable."""
        if name not in self.checks or (self.is_real(name) and is_dynamic(value)):
            return value
        return self.checks[name](name, value)

    def uses(self, name: str) -> bool:
        """Whether the argument is set, or has been since the build.

        A traced step keeps the ops for an argument that became 0, so that it can be set again.
        """
        return is_set(self[name]) or name in self.once_set
