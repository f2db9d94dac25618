"""Saves and restores all that a fused optimizer needs to resume training exactly.

Besides the slots, that is the accumulated gradients and the weights that the model's file lacks:
each replica's own under `LocalUpdates` (local SGD), and the training weights of a schedule-free
optimizer whose model holds their average.

A tensor's "role" is the kind of state that it holds, such as `momentum`. `exchange` is the
optimizer's argument that sets how replicas share gradients or weights.
"""

from __future__ import annotations

import dataclasses
import functools
import re
import warnings
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np

from tf_fusedopt._saving import file_format, loading
from tf_fusedopt._saving.header import Header
from tf_fusedopt._saving.loading import (
    SAVE_ALL_PROCESSES_ADVICE,
    LoadPlan,
    MismatchError,
    VariableMatch,
)
from tf_fusedopt._saving.state_dict import STEP_COUNT, LiveState, SavedTensor, StateDict
from tf_fusedopt._state.layout import LOCAL_UPDATES, Layout
from tf_fusedopt._state.specs import Merge, Saved, name_of, replica_key
from tf_fusedopt._state.state import State
from tf_fusedopt._state.variables import assign_copies, backing, copies_of, path_of

_TRAINING_WEIGHT = "training_weight"


class Run(NamedTuple):
    """The parts of a fused optimizer that saving and loading work on."""

    name: str
    header: Header  # The present setup, in the form in which a file records it.
    layout: Layout  # The settings that decide which state exists.
    state: State  # The tensors that this package has created.
    live: LiveState  # All of the optimizer's variables, under their names in a state dict.


def state_dict_of(run: Run) -> StateDict:
    live = run.live
    tensors = dict(live.state_dict().tensors)
    tensors |= {key: SavedTensor.of_variable(weight) for key, weight in other_weights(run).items()}
    for index, value in run.state.training_weights.items():
        tensors[name_of(_TRAINING_WEIGHT, index)] = SavedTensor.holding(value)
    specs = (live.tensors[name].spec for name in live.keras_order)
    header = dataclasses.replace(
        run.header,
        positional=[(spec.role, spec.index) for spec in specs],
        shapes=[list(backing(variable).shape) for variable in live.trained],
    )
    return StateDict(tensors, header.local_replicas, header, lambda: live.trained)


def other_weights(run: Run) -> dict[str, object]:
    """The other replicas' weights, if they differ. The model saves only the first replica's."""
    return {
        _weight_key(parameter.index, replica.position): parameter.weight
        for replica in (run.state.replicas[1:] if run.layout.has_replica_weights else ())
        for parameter in replica.parameters
    }


def plan_resume(run: Run, saved: StateDict) -> tuple[LoadPlan, VariableMatch]:
    """Plans a load into a built optimizer. Raises `MismatchError` if a variable lacks state."""
    live = run.live
    if saved.header and not saved.header.built:
        actions = [
            functools.partial(start_afresh, run),
            functools.partial(load_step_and_rate, live, saved),
        ]
        return LoadPlan(list(actions)), VariableMatch.in_order([])
    match = loading.match_variables(saved, live.trained)
    if not file_format.is_named(saved):
        saved = file_format.named_in_order(saved, list(live.keras_order))
        if list(match.saved_indices) != list(range(match.saved_count)):
            raise MismatchError(
                "does not name its variables, and was saved for other variables or in another "
                "order. Build the optimizer for the same variables, in the same order"
            )
    saved = file_format.upgraded_for(saved, list(live.keras_order))
    targets = [tensor for tensor in live.tensors.values() if tensor.spec.saved is not Saved.NEVER]
    plan = loading.plan_load(targets, saved, match)
    training_weights = _training_weights_in(saved, match)

    def finish() -> None:
        _settle_accumulation(run, saved, plan)
        run.state.training_weights.clear()
        run.state.training_weights.update(
            {i: tensor.read() for i, tensor in training_weights.items()}
        )
        _restore_other_weights(run, saved, match)

    plan.actions.append(finish)
    return plan, match


def start_afresh(run: Run) -> None:
    """Resets the state. The learning rate and the assigned hyperparameters stay."""
    assign_copies(run.live.step_and_rate[STEP_COUNT], 0)
    run.state.training_weights.clear()
    for tensor in run.state.tensors.values():
        if tensor.spec.saved is not Saved.NEVER and tensor.spec.merge is not Merge.LAYOUT:
            loading.reset(tensor, run.live.trained)


def load_step_and_rate(live: LiveState, saved: StateDict) -> None:
    """Loads the step count and the learning rate, which exist before the optimizer is built."""
    for name, key in file_format.step_and_rate_keys(saved).items():
        if name in live.step_and_rate:
            assign_copies(live.step_and_rate[name], saved.tensors[key].read())


def warn_of_partial_file(name: str, saved: StateDict) -> None:
    """Warns if the file that this process is about to write lacks other processes' state."""
    if (header := saved.header) is None:
        return
    if header.built and header.lacks_shards:
        warnings.warn(
            f"This file holds only this process's shard of the state of optimizer '{name}'. "
            "Training can resume only if each process saves and loads a file of its own. "
            f"{SAVE_ALL_PROCESSES_ADVICE}.",
            stacklevel=2,
        )
    if header.local_replicas < header.replicas and _weights_differ(saved):
        warnings.warn(
            f"Optimizer '{name}' is inside a round of local updates: the replicas' weights have "
            "diverged since they were last synchronized, and this file holds only this process's. "
            "Call `optimizer.synchronize()` on all processes before saving, or save at the end of "
            f"an epoch. {SAVE_ALL_PROCESSES_ADVICE}.",
            stacklevel=2,
        )


def warn_of_losses(run: Run, saved: StateDict, is_tf_checkpoint: bool) -> None:
    """Warns, after a load, of whatever keeps the run from resuming exactly."""
    problems = []
    if saved.header and saved.header.lacks_other_ranks(run.header):
        problems.append(
            f"comes from one process of a run with {saved.header.replicas} replicas, and "
            "lacks the others' error feedback and accumulated gradients, so training does not "
            f"resume exactly. {SAVE_ALL_PROCESSES_ADVICE}"
        )
    if "groups" in saved.tensors and "groups" not in run.live.tensors:
        problems.append(
            "was saved with parameter groups, which the optimizer lacks, so their scales of the "
            "learning rate and the weight decay are dropped. To keep them, call `add_group` as "
            "the saved run did, before loading"
        )
    if _error_feedback_in(saved.tensors) - _error_feedback_in(run.live.tensors):
        problems.append(
            "was saved with another `exchange` argument, so its error feedback is dropped. To "
            "keep it, give the optimizer the same `exchange` as in the saved run"
        )
    has_lora = any(variable.name.startswith("lora_") for variable in run.live.trained)
    if has_lora and not is_tf_checkpoint:
        problems.append(
            "belongs to LoRA matrices, but Keras's files merge those into the kernels and save "
            "zeros for them. Training therefore does not continue as the saved run would have. "
            "A `tf.train.Checkpoint` resumes it exactly"
        )
    for problem in problems:
        warnings.warn(f"The saved state of optimizer '{run.name}' {problem}.", stacklevel=2)


def _error_feedback_in(keys: Iterable[str]) -> set[str]:
    """The names, without variable index, of the error feedback tensors among `keys`.

    An `exchange`, such as `Quantized`, gives them roles that end in `_residual`. A `slot_` prefix
    marks the slots of a user's own optimizer, which may have any name.
    """
    return {found[1] for key in keys if (found := re.match(r"(?!slot_)(\w+_residual)_\d", key))}


def _training_weights_in(saved: StateDict, match: VariableMatch) -> dict[int, SavedTensor]:
    weights = {}
    for index, saved_index in enumerate(match.saved_indices):
        if tensor := saved.tensors.get(name_of(_TRAINING_WEIGHT, saved_index)):
            variable = match.variables[index]
            if tensor.shape != tuple(backing(variable).shape):
                raise MismatchError(
                    f"has a copy of the weight '{path_of(variable)}' with the wrong shape, "
                    f"{tensor.shape}"
                )
            weights[index] = tensor
    return weights


def _settle_accumulation(run: Run, saved: StateDict, plan: LoadPlan) -> None:
    """Repairs or restarts a gradient accumulation that was unfinished when it was saved."""
    header, replicas, steps = saved.header, run.state.replicas, run.layout.accumulation_steps
    if header and header.lacks_other_workers(run.header):
        warnings.warn(
            f"The state of optimizer '{run.name}' was saved by {header.worker or 'one process'} "
            "while it accumulated gradients, and lacks those of the other workers. That "
            "accumulation starts again. To keep its gradients, let each worker save and load a "
            "file of its own.",
            stacklevel=2,
        )
        for replica in replicas:
            replica["micro_step"].assign_sub(replica["micro_step"] % steps)
            for parameter in replica.parameters:
                parameter.clear_accumulator()
    elif int(replicas[0]["micro_step"]) % steps:
        # With `lazy=True`, "marks" flags the rows that have an accumulated gradient. State that was
        # saved without `lazy` has no marks, so flag all rows.
        for marks in (tensor for tensor in plan.missing if tensor.spec.role == "marks"):
            for copy in marks.copies:
                assign_copies(copy, np.ones(copy.shape))


def _restore_other_weights(run: Run, saved: StateDict, match: VariableMatch) -> None:
    """Gives each replica its own saved weights, or their mean if the replicas do not match.

    Call it after the model has loaded the first replica's weights into all replicas.
    """
    if not _weights_differ(saved):
        return
    for variable, index in zip(match.variables, match.saved_indices, strict=True):
        keys = [_weight_key(index, replica) for replica in range(1, saved.replicas)]
        others = [saved.tensors[key].read() for key in keys if key in saved.tensors]
        first, *copies = copies_of(variable)
        if run.layout.has_replica_weights and len(others) == len(copies):
            for copy, value in zip(copies, others, strict=True):
                assign_copies(copy, value)
        elif others:
            assign_copies(variable, np.mean([first.numpy(), *others], axis=0, dtype=np.float64))


def _weights_differ(saved: StateDict) -> bool:
    """Whether the replicas had made local updates since their weights were last synchronized."""
    updates = saved.tensors.get(LOCAL_UPDATES.name)
    return updates is not None and bool(updates.read())


def _weight_key(index: int, replica: int) -> str:
    return replica_key(name_of("weight", index), replica)
