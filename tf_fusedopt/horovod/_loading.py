"""Loads a model, and wraps its optimizers in `DistributedOptimizer` with their saved arguments."""

from __future__ import annotations

import json
import warnings
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import horovod.tensorflow as hvd
import keras

from tf_fusedopt._core.any_optimizer import Optimizer, parts_of, sharding_of
from tf_fusedopt._core.optimizer import FusedOptimizer
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.replicated import SAVED_ARGUMENTS
from tf_fusedopt.horovod import _legacy_file
from tf_fusedopt.horovod._optimizer import DistributedOptimizer


def load_model(
    filepath: Any,
    custom_optimizers: Iterable[type] | None = None,
    custom_objects: dict[str, Any] | None = None,
    compression: Any = hvd.Compression.none,
    legacy_opts: bool = False,
    **options: Any,
) -> keras.Model:
    """Loads a `.keras` or legacy `.h5` file, and distributes its optimizers, with their state.

    Example:
        model = hvd.load_model("model.keras")
        model.fit(x, y)

    Args:
        filepath: The file.
        custom_optimizers: Optimizer classes that are not registered with Keras.
        custom_objects: As in `keras.saving.load_model`.
        compression: As in `DistributedOptimizer`.
        legacy_opts: Must be False.
        **options: Other arguments of `DistributedOptimizer`, which override the saved ones.
    """
    if legacy_opts:
        raise ValueError("Keras 3 has no legacy optimizers, so `legacy_opts` must be False.")
    all_objects = {
        **{cls.__name__: cls for cls in custom_optimizers or ()},
        **(custom_objects or {}),
    }
    with warnings.catch_warnings():
        # Sharded optimizer state is loaded again below, once the optimizer knows its rank.
        warnings.filterwarnings("ignore", ".*lacks the shards of other")
        model = keras.saving.load_model(filepath, custom_objects=all_objects)
    is_legacy = str(filepath).endswith((".h5", ".hdf5"))
    if is_legacy and getattr(model, "optimizer", None) is not None:
        _compile_with(model, _legacy_file.optimizer_in(filepath, model, all_objects), all_objects)
    attributes, has_shards = list(model_optimizers.attributes_in(model)), False
    saved = {} if is_legacy else _saved_arguments(Path(filepath))
    for name, optimizer in model_optimizers.optimizers_of(model).items():
        arguments = saved.get(name, {}) | options
        for part in parts_of(optimizer):
            _undo_accumulation(part, arguments.get("backward_passes_per_step"))
        distributed = DistributedOptimizer(optimizer, compression=compression, **arguments)
        has_shards |= any(map(sharding_of, parts_of(distributed)))
        # The result may be a new object, which the model must then hold in place of the old one.
        for attribute in attributes:
            if attribute.optimizer is optimizer and distributed is not optimizer:
                if (
                    attribute.name == model_optimizers.COMPILED
                    and model_optimizers.has_single_optimizer(model)
                ):
                    _compile_with(model, distributed, all_objects)
                else:
                    attribute.replace(distributed)
    if has_shards and not is_legacy:
        model.load_weights(filepath)
    return model


def _saved_arguments(path: Path) -> dict[str, Any]:
    """The saved arguments of `DistributedOptimizer`, by optimizer.

    A model that is not on this machine, or that has a compile config of its own, has none.
    """
    if not path.exists():
        return {}
    config = json.loads(
        ((path if path.is_dir() else zipfile.Path(path)) / "config.json").read_text()
    )
    return ((config.get("compile_config") or {}).get("optimizer") or {}).get(SAVED_ARGUMENTS, {})


def _compile_with(model: keras.Model, optimizer: Optimizer, all_objects: dict[str, Any]) -> None:
    config = keras.saving.deserialize_keras_object(model.get_compile_config(), all_objects)
    model.compile(**{**config, "optimizer": optimizer})


def _undo_accumulation(loaded: Optimizer, passes: int | None) -> None:
    """Clears the `gradient_accumulation_steps` that `backward_passes_per_step` had set."""
    steps = loaded.gradient_accumulation_steps
    if steps and passes == steps:
        loaded.gradient_accumulation_steps = None  # `backward_passes_per_step` sets it again.
    elif steps and passes is None and not isinstance(loaded, FusedOptimizer):
        warnings.warn(
            f"The loaded optimizer averages the gradients of {steps} batches in each update. If it "
            "was made with `backward_passes_per_step`, which sums them by default, pass that "
            "argument to `hvd.load_model` too.",
            stacklevel=3,
        )
