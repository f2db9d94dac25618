"""Compares the processes' setups before their first step, as a mismatch would drift or hang.

"Facts" map a description, which an error quotes, to a value that must be equal in all processes.
A "local" variable is one that each replica trains alone, so its gradient is not sent.
"""

from __future__ import annotations

import functools
import os
from collections.abc import Callable, Collection, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import keras
import tensorflow as tf

from tf_fusedopt._backends.interface import Choice
from tf_fusedopt._backends.selection import COMPILED
from tf_fusedopt._compat import keras_internals
from tf_fusedopt._distributed import world
from tf_fusedopt._distributed.communicator import Communicator
from tf_fusedopt._distributed.consistency import ConsistencyCheck, Grace, sample_of
from tf_fusedopt._state.variables import backing, copies_of, path_of, require_sendable, value_of
from tf_fusedopt._version import __version__

STEPS = "the number of steps"
# These config entries may differ: a broadcast equalizes them, or they do not decide the result.
# "matrices" has the shapes of local variables too, and each update compares the others' choice.
_FREE_ARGUMENTS = ("name", "exclusions", "implementation", "matrices")
# The remedy that an error gives, by the first words of the fact's description.
_ADVICE = {
    "the arithmetic": (
        "Their updates would round differently. Use the same build, `implementation` and kind of "
        "device everywhere, and for plain TensorFlow ops on a CPU the same "
        "`tf.config.threading.set_intra_op_parallelism_threads`."
    ),
    "the variables with 8-bit slots": (
        "These are indices of variables. Give each the same `state_dtype` everywhere. With "
        "`lazy=True`, its first gradient must also be dense everywhere, or sparse everywhere."
    ),
    "the gradient": (
        "Each variable's gradient must be of the same kind everywhere: dense, sparse or None. "
        "Pass zeros in place of a None that only some processes have."
    ),
    "the local variables": (
        "These are indices of variables. Register the same variables as local in every process. "
        "Their shapes may differ."
    ),
    "the version": "Install the same versions everywhere.",
    "the data": (
        "Give every process the same data and batch size. Each takes its part of every batch."
    ),
    "`fit`": "Give `fit` the same arguments in every process.",
}


class Details(NamedTuple):
    """What to compare of a fused optimizer, beyond its config."""

    arguments: Collection[tuple[str, Any]] = ()
    choices: Sequence[Sequence[Choice]] = ()  # Each variable's implementations, such as native.
    with_8_bit_slots: Collection[int] = ()  # The indices of the variables with 8-bit state.
    exchange: object = None  # The optimizer's `exchange` argument, such as `Quantized()`.
    step_count_matters: bool = False


def require_alike(communicator: Communicator, facts: dict[str, Any]) -> None:
    """Raises in every process unless all have the same `facts`."""
    noun = communicator.noun
    advice = {STEPS: communicator.remedy, **_ADVICE}
    advice[""] = (  # The fallback, as every description starts with "".
        f"Create and build the model and the optimizer with the same arguments on every {noun}."
    )
    first, *others = communicator.all_gather_json(facts)
    for number, other in enumerate(others, 1):
        for subject in {**first, **other}:
            if first.get(subject) != other.get(subject):
                raise ValueError(
                    f"The {noun}s differ in {subject}: {noun} 0 has {first.get(subject)}, and "
                    f"{noun} {number} has {other.get(subject)}. "
                    + next(text for prefix, text in advice.items() if subject.startswith(prefix))
                )


def require_distributable(
    communicator: Communicator, optimizer: keras.optimizers.Optimizer, variables: Sequence[Any]
) -> None:
    """Raises if Horovod runs but the optimizer is not wrapped, or if a variable cannot be sent."""
    if communicator.is_alone and world.horovod_ranks() > 1:
        raise ValueError(
            f"Horovod runs with several ranks, but {type(optimizer).__name__} would train alone "
            "on each. Wrap it in `tf_fusedopt.horovod.DistributedOptimizer`."
        )
    require_sendable(variables)


def begin_step(
    communicator: Communicator,
    optimizer: keras.optimizers.Optimizer,
    grads: Sequence[Any],
    variables: Sequence[Any],
    details: Callable[[], Details] = Details,
) -> None:
    """Runs before each `apply`'s collectives. The first time, processes compare their setup."""
    if communicator.is_alone:
        return
    communicator.begin_step(grads, variables)
    if not is_first_step(communicator):
        return
    weights = list(map(backing, keras_internals.trained_variables(optimizer)))
    facts = _describe(communicator, optimizer, weights, details())
    # With accumulation only the dense sum is sent, so a gradient may be sparse or None in just some
    # processes.
    if not optimizer.gradient_accumulation_steps:
        facts |= kinds_of_gradients(communicator, grads, variables)
    agree(communicator, facts, [weight for weight in weights if not communicator.is_local(weight)])


def is_first_step(communicator: Communicator) -> bool:
    """Whether the processes have yet to compare their setups.

    They compare only once. One process may retrace alone, so doing it for each trace could hang.
    """
    return communicator.consistency is None and communicator.processes > 1


def agree(
    communicator: Communicator, facts: dict[str, Any], weights: Sequence[tf.Variable]
) -> None:
    """Raises unless the processes' facts match, and starts the check that each update repeats.

    It also compares one element of each of `weights`. These may differ only if a broadcast may
    still follow, which `communicator.grace` tells.
    """
    versions = __version__, tf.__version__, keras.__version__
    common = {"the versions of tf_fusedopt, TensorFlow and Keras": versions}
    common |= {"`run_eagerly`": tf.executing_eagerly(), **communicator.facts()}
    require_alike(communicator, common | facts)
    with tf.init_scope():
        samples = communicator.all_gather_json(
            [_sample(weight, communicator.process) for weight in weights]
        )
    differing = [w for w, *values in zip(weights, *samples, strict=True) if len(set(values)) > 1]
    suspect = min(differing, key=lambda weight: weight.shape.num_elements(), default=None)
    noun, remedy, grace = communicator.noun, communicator.remedy, communicator.grace
    if suspect is not None and grace is Grace.NONE:
        raise ValueError(
            f"The {noun}s differ in their weights, such as '{path_of(suspect)}'. {remedy}"
        )
    communicator.begin(ConsistencyCheck(noun, remedy, grace, suspect))


def _sample(variable: tf.Variable, process: int) -> str:
    """The weight's first element as text, or a stand-in if the weight has no value yet."""
    if (weight := copies_of(variable)[0]).is_initialized():
        return repr(float(sample_of(weight)))
    # The weight was created in this trace. A matrix is assumed to start at random, so its stand-in
    # differs between processes, unless a strategy mirrors it.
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
    return {f"the gradient at position {position}": label for position, label in enumerate(kinds)}


def _describe(
    communicator: Communicator,
    optimizer: keras.optimizers.Optimizer,
    weights: Sequence[tf.Variable],
    details: Details,
) -> dict[str, Any]:
    with tf.init_scope():
        config = _config_of(optimizer, details)
    # Only count the parameter groups, as their variables' names may differ between processes. Their
    # scales, like the learning rate's value, are compared at each update.
    config["groups"] = len(config.get("groups", ()))
    if isinstance(config.get("learning_rate"), float):
        config["learning_rate"] = "a number"
    config["exchange"] = repr(details.exchange)
    shared = {i: w for i, w in enumerate(weights) if not communicator.is_local(w)}
    facts = {
        "the optimizer": type(optimizer).__name__,
        **{f"`{name}`": value for name, value in config.items() if name not in _FREE_ARGUMENTS},
        "the number of variables": len(weights),
        "the local variables": [i for i in range(len(weights)) if i not in shared],
    }
    for index, weight in shared.items():
        facts[f"the dtype or shape of variable {index}"] = f"{weight.dtype.name} {weight.shape}"
        choices = details.choices[index] if details.choices else [None]
        kinds = dict.fromkeys(_arithmetic(copies_of(weight)[0], choice) for choice in choices)
        facts[f"the arithmetic of variable {index}"] = ", and ".join(kinds)
    # With `lazy=True`, a variable's first gradient decides: a sparse one rules out 8-bit state.
    facts["the variables with 8-bit slots"] = sorted(shared.keys() & details.with_8_bit_slots)
    # The step count may decide which collectives run, or show that some shards were not loaded.
    step_count_matters = optimizer.gradient_accumulation_steps or details.step_count_matters
    if step_count_matters or communicator.grace is Grace.NONE:
        facts[STEPS] = int(value_of(keras_internals.micro_step_of(optimizer)))
    return facts


def _config_of(optimizer: keras.optimizers.Optimizer, details: Details) -> dict[str, Any]:
    try:
        return optimizer.get_config()
    except (NotImplementedError, TypeError):
        # The learning rate cannot be serialized. Its value is compared at each update anyway.
        attributes = vars(optimizer) | dict(details.arguments)
        plain_types = int | float | str | tuple | None
        return {
            name: value
            for name, value in attributes.items()
            if name[0] != "_" and isinstance(value, plain_types)
        }


def _arithmetic(weight: tf.Variable, choice: Choice | None) -> str:
    """Describes what computes a weight's update, as far as that affects its rounding.

    For the native kernels it omits the instruction set, as they give the same bits on all of them.
    """
    device = tf.DeviceSpec.from_string(weight.device).device_type
    if choice and choice.is_native:
        return f"the native implementation on a {device}"
    if device != "CPU":
        return f"plain TensorFlow ops on a {device}"
    if choice is COMPILED:
        return f"XLA on a CPU with {_vector_instructions()}"
    # TensorFlow splits a sum among its threads, so their number changes the rounding.
    threads = tf.config.threading.get_intra_op_parallelism_threads() or int(
        os.environ.get("TF_NUM_INTRAOP_THREADS") or len(os.sched_getaffinity(0))
    )
    return f"plain TensorFlow ops on {threads} CPU threads"


@functools.cache
def _vector_instructions() -> list[str]:
    """Lists the CPU features that XLA's results depend on, as it compiles for the host."""
    return sorted(
        {"avx2", "fma", "avx512f"}.intersection(Path("/proc/cpuinfo").read_text().split())
    )
