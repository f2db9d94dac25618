"""What processes compare before they train together, as a mismatch would drift or hang."""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt
from tf_fusedopt import _compat
from tf_fusedopt._distribution import loss_scaling, world
from tf_fusedopt._distribution.communicator import Communicator
from tf_fusedopt._distribution.lockstep import Grace, Lockstep, sample_of
from tf_fusedopt._distribution.optimizers import (
    communicator_of,
    exchanges_of,
    is_multi,
    parts_of,
    trained_by_parts,
)
from tf_fusedopt._ops.selection import COMPILED, NATIVE, Choice
from tf_fusedopt._state.variables import backing, copies_of, path_of, require_sendable, value_of

STEPS = "the number of steps"
# A broadcast makes these alike, or they do not decide the result.
_FREE_ARGUMENTS = ("name", "exclusions", "implementation")
_ADVICE = {
    "the arithmetic": (
        "They would round apart. Give all the same build, `implementation` and kind of "
        "device, and for plain TensorFlow ops on a CPU the same "
        "`tf.config.threading.set_intra_op_parallelism_threads`."
    ),
    "the gradient": "Give all of them the same kinds, with zeros in place of None.",
    "the local variables": "Register the same ones on all. Their shapes may differ.",
    "the version": "Install the same versions everywhere.",
    "the data": "Give all the same data and batch size. Each takes its part of every batch.",
    "`fit`": "Give `fit` the same arguments on all.",
}


def require_alike(communicator: Communicator, facts: dict[str, Any]) -> None:
    """Raises in every process unless all have the same `facts`."""
    noun = communicator.noun
    advice = {STEPS: communicator.remedy, **_ADVICE}
    advice[""] = (
        f"Create and build the model and the optimizer with the same arguments on every {noun}."
    )
    first, *others = communicator.share(facts)
    for number, other in enumerate(others, 1):
        for subject in {**first, **other}:
            if first.get(subject) != other.get(subject):
                raise ValueError(
                    f"The {noun}s differ in {subject}: {noun} 0 has {first.get(subject)}, and "
                    f"{noun} {number} has {other.get(subject)}. "
                    + next(text for start, text in advice.items() if subject.startswith(start))
                )


def require_exchange(communicator: Communicator, optimizer: Any, variables: Sequence[Any]) -> None:
    """For an optimizer that sends, or is meant to."""
    if communicator.is_alone and world.horovod_ranks() > 1:
        raise ValueError(
            f"Horovod runs with several ranks, but {type(optimizer).__name__} would train alone. "
            "Wrap it in `tf_fusedopt.horovod.DistributedOptimizer`."
        )
    require_sendable(variables)


def begin_step(
    communicator: Communicator,
    optimizer: keras.optimizers.Optimizer,
    grads: Sequence[Any],
    variables: Sequence[Any],
    choices: Callable[[], Sequence[Sequence[Choice]]] = tuple,
    in_blocks: Callable[[], Collection[int]] = tuple,
) -> None:
    """`choices` are a fused optimizer's, and the variables `in_blocks` have 8-bit slots."""
    if communicator.is_alone:
        return
    loss_scaling.refuse_keras_scale(communicator, optimizer)
    if is_multi(optimizer) and communicator in map(communicator_of, parts_of(optimizer)):
        return  # Only its parts were distributed, and each begins its own step.
    communicator.begin_step(grads, variables)
    if not is_first_step(communicator):
        return
    if is_multi(optimizer):  # Each part goes on to compare its own arguments and weights.
        facts: dict[str, Any] = {"the variables of each optimizer": trained_by_parts(optimizer)}
        agree(communicator, facts, [])
    else:
        weights = list(map(backing, _compat.trained_variables(optimizer)))
        facts = _describe(communicator, optimizer, weights, choices(), in_blocks())
        # A window's sum is dense, so its micro-steps may differ.
        if not optimizer.gradient_accumulation_steps:
            facts |= kinds_of_gradients(communicator, grads, variables)
        agree(communicator, facts, [each for each in weights if not communicator.is_local(each)])


def is_first_step(communicator: Communicator) -> bool:
    """Not each trace: one process may trace again on its own."""
    return communicator.lockstep is None and communicator.processes > 1


def agree(
    communicator: Communicator, facts: dict[str, Any], weights: Sequence[tf.Variable]
) -> None:
    versions = tf_fusedopt.__version__, tf.__version__, keras.__version__
    common = {"the versions of tf_fusedopt, TensorFlow and Keras": versions}
    common |= {"`run_eagerly`": tf.executing_eagerly(), **communicator.facts()}
    require_alike(communicator, common | facts)
    with tf.init_scope():
        samples = communicator.share([_sample(each, communicator.process) for each in weights])
    differing = [w for w, *own in zip(weights, *samples, strict=True) if len(set(own)) > 1]
    suspect = min(differing, key=lambda weight: weight.shape.num_elements(), default=None)
    noun, remedy, grace = communicator.noun, communicator.remedy, communicator.grace
    if suspect is not None and grace is Grace.NONE:
        raise ValueError(
            f"The {noun}s differ in their weights, such as '{path_of(suspect)}'. {remedy}"
        )
    communicator.begin(Lockstep(noun, remedy, grace, suspect))


def _sample(variable: tf.Variable, process: int) -> str:
    if (weight := copies_of(variable)[0]).is_initialized():
        return repr(float(sample_of(weight)))
    # It was created in this trace, and gets its value afterwards. Only a strategy makes it alike.
    return f"new in {process}" if weight.shape.rank > 1 and weight is variable else "new"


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
    weights: Sequence[tf.Variable],
    choices: Sequence[Sequence[Choice]],
    in_blocks: Collection[int],
) -> dict[str, Any]:
    with tf.init_scope():
        config = _config_of(optimizer)
    # Paths may differ between processes. The scales are compared at each update.
    config["groups"] = len(config.get("groups", ()))
    if isinstance(config.get("learning_rate"), float):
        config["learning_rate"] = "a number"
    config["exchange"] = repr(getattr(optimizer, "exchange", None))
    shared = {i: each for i, each in enumerate(weights) if not communicator.is_local(each)}
    facts = {
        "the optimizer": type(optimizer).__name__,
        **{f"`{name}`": value for name, value in config.items() if name not in _FREE_ARGUMENTS},
        "the number of variables": len(weights),
        "the local variables": [i for i in range(len(weights)) if i not in shared],
    }
    for index, weight in shared.items():
        facts[f"variable {index}"] = f"{weight.dtype.name} {weight.shape}"
        own = choices[index] if choices else [None]
        kinds = dict.fromkeys(_arithmetic(copies_of(weight)[0], each) for each in own)
        facts[f"the arithmetic of variable {index}"] = ", and ".join(kinds)
    facts["the gradients that are dense, and have 8-bit slots"] = sorted(shared.keys() & in_blocks)
    # Here it decides which collectives run, and when, or tells that some shards were not loaded.
    decides = optimizer.gradient_accumulation_steps or any(
        e.reads_step for e in exchanges_of(optimizer)
    )
    if decides or config.get("shard_state") or communicator.grace is Grace.NONE:
        facts[STEPS] = int(value_of(_compat.micro_step_of(optimizer)))
    return facts


def _config_of(optimizer: keras.optimizers.Optimizer) -> dict[str, Any]:
    try:
        return optimizer.get_config()
    except (NotImplementedError, TypeError):
        # The rate cannot be serialized. Its value is compared at each update anyway.
        public = {name: value for name, value in vars(optimizer).items() if name[0] != "_"}
        return {n: v for n, v in public.items() if isinstance(v, int | float | str | tuple | None)}


def _arithmetic(weight: tf.Variable, choice: Choice | None) -> str:
    """The instruction set is left out: the native kernels give the same bits on all of them."""
    device = tf.DeviceSpec.from_string(weight.device).device_type
    if choice is NATIVE:
        return f"the native implementation on a {device}"
    if device != "CPU":
        return f"plain TensorFlow ops on a {device}"
    if choice is COMPILED:
        return f"XLA on a CPU with {_vector_instructions()}"
    # TensorFlow cuts a sum into a part for each thread.
    threads = tf.config.threading.get_intra_op_parallelism_threads() or int(
        os.environ.get("TF_NUM_INTRAOP_THREADS") or len(os.sched_getaffinity(0))
    )
    return f"plain TensorFlow ops on {threads} CPU threads"


@functools.cache
def _vector_instructions() -> list[str]:
    """XLA compiles for the CPU that it finds."""
    return sorted(
        {"avx2", "fma", "avx512f"}.intersection(Path("/proc/cpuinfo").read_text().split())
    )
