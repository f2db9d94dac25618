"""Records how a model and its optimizers were built, and builds them likewise for a restore.

The record goes in the checkpoint's manifest, a JSON file. An `Inventory` names the variables that
are saved or restored.
"""

from __future__ import annotations

import json
import reprlib
import warnings
from typing import Any

import keras
import tensorflow as tf

from tf_fusedopt._core.any_optimizer import trained_by_parts
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.checkpoint.inventory import Inventory
from tf_fusedopt._keras.checkpoint.manifest import WEIGHTS

_INCOMPLETE = "The model must be built and compiled. Call it on a batch, and call `compile`, first."
# An input's axis, such as a sequence length, may be this long even if the saved weights are small.
_LONGEST_FREE_AXIS = 1 << 24


def describe(model: keras.Model) -> tuple[Inventory, dict[str, Any]]:
    """What is to be saved, and the manifest's fields for it."""
    optimizers = _optimizers_of(model)
    if not model_optimizers.has_all_weights(model):
        raise ValueError(_INCOMPLETE)
    if model_optimizers.has_single_optimizer(model):
        model_optimizers.build(model.optimizer, model.trainable_weights)
    inventory = Inventory(model, optimizers)
    records: dict[str, dict[str, Any]] = {}
    trainable = model_optimizers.positions_of(model.trainable_weights, model)
    for name, optimizer in optimizers.items():
        trained = model_optimizers.trained_positions(optimizer, model)
        records[name] = {"trains": trained, "trains_all": trained == trainable}
        if len(parts := trained_by_parts(optimizer)) > 1:
            records[name]["parts"] = parts
    # Where JSON cannot hold a layer's record, the user has to build the model before restoring.
    build = json.loads(json.dumps(model_optimizers.build_record(model), default=lambda _: None))
    record = {"description": inventory.description, "optimizers": records, "build": build}
    return inventory, record | {"local": inventory.local_names(), "formats": inventory.formats()}


def prepare(model: keras.Model, manifest: dict[str, Any]) -> Inventory:
    """Builds what is unbuilt, and returns what to restore. Raises if the checkpoint differs."""
    present, description = _optimizers_of(model), manifest["description"]
    if not model_optimizers.has_all_weights(model):
        _build_model(model, manifest)
    if not model_optimizers.has_all_weights(model) and len(model.weights) != int(
        description[WEIGHTS]
    ):
        raise ValueError(_INCOMPLETE)
    Inventory(model, {}).require_same_model(manifest)

    # The first release saved one optimizer, and built it for all trainable weights.
    records = manifest.get("optimizers", {model_optimizers.COMPILED: {"trains_all": True}})
    restored = {}
    for name, optimizer in present.items():
        if name not in records:
            _warn(f"lacks the model's `{name}`, which keeps its present state")
        elif _build_like(records[name], name, optimizer, model):
            restored[name] = optimizer
    for name in records.keys() - present.keys():
        _warn(f"holds the state of `{name}`, which the model lacks. That state is ignored")

    inventory = Inventory(model, restored)
    inventory.require_same_model(manifest)
    for name, optimizer in restored.items():
        now = model_optimizers.trained_positions(optimizer, model)
        if (saved := records[name].get("trains", now)) != now:
            raise ValueError(
                f"The checkpoint would give a weight another variable's moments: `{name}` trained "
                f"the weights {saved}, and now trains {now} (positions in `model.weights`). "
                "Freeze the same layers as when the checkpoint was saved."
            )
        parts = trained_by_parts(optimizer)
        if (saved := records[name].get("parts", parts)) != parts:
            raise ValueError(
                "The checkpoint would give a weight another variable's moments: the optimizers "
                f"inside the `MultiOptimizer` `{name}` trained its variables at positions {saved}, "
                f"and now train {parts}. Assign the variables to the same optimizers as when the "
                "checkpoint was saved."
            )
    return inventory


def _build_model(model: keras.Model, manifest: dict[str, Any]) -> None:
    record = manifest.get("build", [])
    lengths = [item for item in tf.nest.flatten(record) if isinstance(item, int)]
    try:
        # No saved weight has an axis longer than the files' size in bytes. Building for such a
        # length, from a damaged manifest, could exhaust the memory.
        if max(lengths, default=0) > max(_LONGEST_FREE_AXIS, sum(manifest["sizes"])):
            raise ValueError("The manifest records an input axis too long for the saved weights.")
        model_optimizers.build_from_record(model, record)
    except Exception as error:  # A layer's `build` may raise anything.
        raise ValueError(
            f"Building the model from the saved shapes {reprlib.repr(record)} failed. The "
            "checkpoint is of another model, or its manifest is damaged. Build the model before "
            "restoring."
        ) from error


def _build_like(
    record: dict[str, Any], name: str, optimizer: model_optimizers.Optimizer, model: keras.Model
) -> bool:
    """Builds the optimizer as the saved one was. Returns whether there is anything to restore."""
    if record["trains_all"]:
        # Builds for the weights that are trainable now, so `prepare` sees if other ones are frozen.
        model_optimizers.build(optimizer, model.trainable_weights)
    elif record["trains"] is not None:
        model_optimizers.build_at(optimizer, record["trains"], model)
        if not optimizer.built:
            raise ValueError(
                f"The saved optimizer `{name}` trained variables outside the model, so it cannot "
                "be built automatically. Call its `build` with those variables before restoring."
            )
    elif optimizer.built:
        if int(tf.convert_to_tensor(optimizer.iterations)) > 0:
            raise ValueError(
                f"The checkpoint was saved before the first step of `{name}`, so it has no state "
                "to replace what that optimizer has now. Compile the model with a new optimizer."
            )
        return False
    return True


def _optimizers_of(model: keras.Model) -> dict[str, model_optimizers.Optimizer]:
    if not (optimizers := model_optimizers.optimizers_of(model)):
        raise ValueError(_INCOMPLETE)
    return optimizers


def _warn(fault: str) -> None:
    warnings.warn(f"The checkpoint {fault}.", stacklevel=2)
