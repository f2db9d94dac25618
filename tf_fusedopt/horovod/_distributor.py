"""Does the work of `DistributedOptimizer`: connects an optimizer to Horovod's ranks.

A `MultiOptimizer` holds several optimizers, its "parts", and each is connected on its own. A
"local" variable is one that each rank trains alone. An "exchange" is a fused optimizer's way to
communicate, such as `Quantized` or `LocalUpdates`.
"""

from __future__ import annotations

import functools
from collections.abc import Iterable, Sequence
from typing import Any

import horovod.tensorflow as hvd
import tensorflow as tf

from tf_fusedopt._compat import (
    keras_internals,
)
from tf_fusedopt._core import builtin_optimizers, clone
from tf_fusedopt._core.any_optimizer import (
    Optimizer,
    communicator_of,
    exchange_with_replica_state,
    is_fused,
    is_multi,
    parts_of,
    set_communicator,
)
from tf_fusedopt._core.local_variables import LocalVariables
from tf_fusedopt._state.variables import backing
from tf_fusedopt._step import deferred_apply
from tf_fusedopt.horovod._broadcast import distributed_optimizers
from tf_fusedopt.horovod._communicator import HorovodCommunicator, Options, horovod_communicator_of


class Distributor:
    """Applies the arguments of one `DistributedOptimizer` call.

    It outlives the call: a `MultiOptimizer` that maps variables to its parts by a function gets
    those parts only when it is built.
    """

    def __init__(self, options: Options, passes: int, sums: bool) -> None:
        """An update takes `passes` backward passes: their sum if `sums`, or else their mean."""
        self._options, self._passes, self._sums = options, passes, sums
        self._local = LocalVariables()
        self._distributed: dict[Optimizer, Optimizer] = {}  # Each part's distributed form.

    def check(self, optimizer: Optimizer) -> None:
        """Raises whatever `distribute` would, and changes nothing."""
        refuse_distributed(optimizer)
        options = self._options
        is_encoded = (
            options.compression is not hvd.Compression.none or options.predivide_factor != 1
        )
        if is_encoded and (exchange := exchange_with_replica_state(optimizer)):
            raise ValueError(
                f"{exchange} takes neither `compression` nor `gradient_predivide_factor`, as it "
                "has its own way to communicate. Do not pass them to `DistributedOptimizer`."
            )
        if self._local.has_any():
            refuse_local_variables(optimizer)
        for part in parts_of(optimizer):
            if self._passes > 1 and part.gradient_accumulation_steps:
                raise ValueError(
                    "Set `backward_passes_per_step` or `gradient_accumulation_steps`, not both."
                )
            clone.require_shardable(part, self._new_communicator())

    def distribute(self, optimizer: Optimizer) -> Optimizer:
        """Distributes `optimizer`, which is not a loss-scale wrapper. Returns it, or a clone."""
        if not is_multi(optimizer):
            return self._distribute_part(optimizer)
        keras_internals.replace_parts(optimizer, self._distribute_once)
        communicator = self._new_communicator()
        set_communicator(optimizer, communicator)
        optimizer.apply = _MultiApply(optimizer, communicator)
        register(optimizer)
        return optimizer

    def _distribute_once(self, part: Optimizer) -> Optimizer:
        if part not in self._distributed:
            self.check(part)
            result = self._distribute_part(part)
            self._distributed[part] = self._distributed[result] = result
        return self._distributed[part]

    def _distribute_part(self, part: Optimizer) -> Optimizer:
        if self._passes > 1:
            part = clone.with_accumulation(part, self._passes, self._sums)
        communicator = self._new_communicator()
        part = clone.with_communicator(part, communicator)
        if not is_fused(part):
            builtin_optimizers.connect(part, communicator, self._sums and self._passes > 1)
        register(part)
        return part

    def _new_communicator(self) -> HorovodCommunicator:
        """Makes one optimizer's communicator, which names its ops and checks that ranks agree."""
        communicator = HorovodCommunicator(self._options)
        communicator.local = self._local
        communicator.saved_arguments = {
            "op": int(hvd.Average if self._options.averages else hvd.Sum),
            "backward_passes_per_step": self._passes,
            "average_aggregated_gradients": not self._sums,
            "sparse_as_dense": self._options.sparse_as_dense,
            "gradient_predivide_factor": self._options.predivide_factor,
        }
        return communicator


class _MultiApply:
    """A `MultiOptimizer`'s `apply`. A pending broadcast and the consistency check come first."""

    def __init__(self, multi: Optimizer, communicator: HorovodCommunicator) -> None:
        self._multi, self._communicator = multi, communicator

    @tf.autograph.experimental.do_not_convert
    def __call__(
        self, grads: Sequence[Any], trainable_variables: Iterable[Any] | None = None
    ) -> None:
        multi, communicator = self._multi, self._communicator
        communicator.require_context()
        variables = None if trainable_variables is None else list(trainable_variables)
        if variables and len(grads) == len(variables):
            multi.build(variables)
        if multi.built and len(grads) > 0:
            # In a step that XLA compiles, the collectives run after the compiled part.
            if deferral := deferred_apply.current(communicator.size):
                deferral.add(
                    lambda _: builtin_optimizers.begin_step(communicator, multi, [], []), [], []
                )
            else:
                builtin_optimizers.begin_step(communicator, multi, [], [])
        type(multi).apply(multi, grads, variables)


def register(optimizer: Optimizer) -> None:
    """Gives the optimizer `register_local_var`, and lets `broadcast_variables` recognize it."""
    optimizer.register_local_var = functools.partial(_register_local_var, optimizer)
    distributed_optimizers.add(optimizer)


def _register_local_var(optimizer: Optimizer, var: Any) -> None:
    refuse_local_variables(optimizer)
    communicator = horovod_communicator_of(optimizer)
    assert communicator
    # `consistency` is set at the first step.
    if communicator.consistency and not communicator.is_local(backing(var)):
        raise ValueError("Call `register_local_var` before the optimizer's first step.")
    communicator.local.add_variable(var)


def refuse_local_variables(optimizer: Optimizer) -> None:
    """Raises if the optimizer cannot have local variables."""
    for part in parts_of(optimizer):
        obstacle = exchange_with_replica_state(part)
        if getattr(part, "shard_state", False):
            obstacle = "Sharded state"
        if obstacle:
            raise ValueError(
                f"{obstacle} cannot have local variables (`local_layers` or `register_local_var`). "
                "Train those with a second optimizer, which is not distributed."
            )
        if part.global_clipnorm and not is_fused(part):
            raise ValueError(
                "A built-in optimizer's `global_clipnorm` would include the gradients of local "
                "variables, which differ by rank, so the ranks would drift apart. Use its fused "
                "replacement, such as `FusedSGD` for `SGD`."
            )


def refuse_distributed(optimizer: Optimizer) -> None:
    """Raises if a `tf.distribute` strategy, this package or Horovod itself has distributed it."""
    for nested in keras_internals.optimizers_in(optimizer):
        if (communicator := communicator_of(nested)) and communicator.splits_global_batch:
            raise ValueError("Use Horovod or a `tf.distribute` strategy, but not both.")
        if communicator or hasattr(nested, "_allreduce"):
            raise ValueError(
                f"Optimizer '{nested.name}' is distributed already. Wrap it in "
                "`DistributedOptimizer` only once. `hvd.load_model` wraps the optimizers it loads."
            )
