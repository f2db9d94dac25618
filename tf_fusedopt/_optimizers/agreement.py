"""What the ranks' optimizers must have in common, if they are to stay bit-identical."""

from __future__ import annotations

import os
from collections.abc import Callable, Collection, Sequence
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt import _compat
from tf_fusedopt._exchange.communicator import Communicator, FirstStep
from tf_fusedopt._state.variables import backing

# A broadcast makes these alike, or they do not decide the result.
_FREE_ARGUMENTS = ("name", "exclusions", "implementation", "optimizer_map")


def begin_step(
    communicator: Communicator,
    optimizer: keras.optimizers.Optimizer,
    grads: Sequence[Any],
    variables: Sequence[Any],
    native: Collection[int] = (),
    in_blocks: Callable[[], Collection[int]] = tuple,
) -> None:
    """`native` are the variables that the kernels update, and `in_blocks` have 8-bit slots."""
    communicator.refuse_reduced(grads, variables)
    communicator.begin_step(
        lambda: _describe(communicator, optimizer, grads, variables, native, in_blocks()),
        _compat.called_by_keras_loss_scaling(optimizer),
    )


def kinds_of_gradients(
    communicator: Communicator, grads: Sequence[Any], variables: Sequence[Any]
) -> dict[str, str]:
    def kind(gradient: Any, variable: Any) -> str:
        if communicator.is_local(backing(variable)):
            return "local"
        is_sparse = isinstance(gradient, tf.IndexedSlices) and not communicator.sparse_as_dense
        return "None" if gradient is None else "sparse" if is_sparse else "dense"

    kinds = map(kind, grads, variables)
    return {f"the gradient at position {position}": each for position, each in enumerate(kinds)}


def _describe(
    communicator: Communicator,
    optimizer: keras.optimizers.Optimizer,
    grads: Sequence[Any],
    variables: Sequence[Any],
    native: Collection[int],
    in_blocks: Collection[int],
) -> FirstStep:
    eager = tf.executing_eagerly()
    with tf.init_scope():
        config, micro_step = _config_of(optimizer), int(_compat.micro_step_of(optimizer))
    # Paths may differ between ranks. The scales are compared at each update.
    config["groups"] = len(config.get("groups", ()))
    if isinstance(config.get("learning_rate"), float):
        config["learning_rate"] = "a number"
    accumulates = bool(optimizer.gradient_accumulation_steps)
    weights = [backing(variable) for variable in _compat.trained_variables(optimizer)]
    facts = {
        "the versions of TensorFlow and Keras": (tf.__version__, keras.__version__),
        "`run_eagerly`": eager,
        "the optimizer": type(optimizer).__name__,
        **{f"`{name}`": value for name, value in config.items() if name not in _FREE_ARGUMENTS},
        "the number of variables": len(weights),
    }
    shared = {i: each for i, each in enumerate(weights) if not communicator.is_local(each)}
    facts["the local variables"] = [i for i in range(len(weights)) if i not in shared]
    for index, weight in shared.items():
        facts[f"variable {index}"] = f"{weight.dtype.name} {weight.shape}"
        facts[f"the arithmetic of variable {index}"] = _arithmetic(weight, index in native)
    # A window's sum is dense, so its micro-steps may differ.
    if not accumulates:
        facts |= kinds_of_gradients(communicator, grads, variables)
    facts["the gradients that are dense, and have 8-bit slots"] = sorted(shared.keys() & in_blocks)
    # Here it decides which collectives run, and when, or tells that some shards were not loaded.
    if accumulates or "rampup_begin_step" in config or config.get("shard_state"):
        facts["the number of steps"] = micro_step
    return FirstStep(facts, list(shared.values()))


def _config_of(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    try:
        return optimizer.get_config()
    except (NotImplementedError, TypeError):
        # The rate cannot be serialized. Its value is compared at each update anyway.
        public = {name: value for name, value in vars(optimizer).items() if name[0] != "_"}
        return {n: v for n, v in public.items() if isinstance(v, int | float | str | tuple | None)}


def _arithmetic(weight: tf.Variable, is_native: bool) -> str:
    """The instruction set is left out: the native kernels give the same bits on all of them."""
    device = tf.DeviceSpec.from_string(weight.device).device_type
    if is_native:
        return f"the native implementation on a {device}"
    if device != "CPU":
        return f"plain TensorFlow ops on a {device}"
    # TensorFlow cuts a sum into a part for each thread.
    threads = tf.config.threading.get_intra_op_parallelism_threads() or int(
        os.environ.get("TF_NUM_INTRAOP_THREADS") or len(os.sched_getaffinity(0))
    )
    return f"plain TensorFlow ops on {threads} CPU threads"
