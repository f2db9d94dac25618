"""Refuses a Keras that lacks a private name of those which the `_compat*` modules use.

Many of them are overridden, or read with a default. Without this check, a renamed one would not
raise, but would give a wrong update.
"""

from __future__ import annotations

import importlib
from collections.abc import Iterator
from types import CodeType

import keras

TESTED_KERAS = "keras>=3.12,<3.17"

# By the module in `keras.src` whose code must mention them.
PRIVATE_NAMES = {
    "activations.activations": ["_keras_logits"],
    "backend.common.masking": ["_keras_mask"],
    "backend.tensorflow.optimizer": ["_all_reduce_sum_gradients", "_distribution_strategy"],
    "backend.tensorflow.trainer": [
        "_distribute_strategy",
        "_get_iterator",
        "_initial_epoch",
        "_make_function",
        "_maybe_symbolic_build",
    ],
    "callbacks.swap_ema_weights": [
        "_ema_weights_in_model",
        "_finalize_ema_values",
        "_swap_variables",
    ],
    "layers.layer": [
        "_flatten_layers",
        "_get_own_losses",
        "_layers",
        "_losses",
        "_non_trainable_variables",
        "_trainable_variables",
    ],
    "layers.normalization.batch_normalization": ["_moments"],
    "losses.loss": ["apply_mask"],
    "optimizers": ["ALL_OBJECTS_DICT"],
    "optimizers.base_optimizer": [
        "_accumulated_gradients",
        "_exclude_from_weight_decay",
        "_exclude_from_weight_decay_pattern",
        "_iterations",
        "_learning_rate",
        "_model_variables_moving_average",
        "_tracker",
        "_trainable_variables",
        "_trainable_variables_indices",
        "_var_key",
        "_variables",
    ],
    "saving.saving_lib": ["_h5_entry_path", "_load_state", "_save_state"],
    "trainers.compile_utils": ["_flat_losses"],
    "trainers.data_adapters.array_data_adapter": ["ArrayDataAdapter", "_shuffle"],
    "trainers.epoch_iterator": ["_current_iterator", "_enumerate_iterator", "_steps_seen"],
    "trainers.trainer": [
        "_compile_config",
        "_compile_loss",
        "_jit_compile",
        "_resolve_auto_jit_compile",
    ],
    "utils.tracking": ["stored_ids"],
}
if hasattr(keras.optimizers, "MultiOptimizer"):
    PRIVATE_NAMES["optimizers.multi_optimizer"] = ["_inner_optimizers", "_optimizer_map"]


def require_private_names() -> None:
    for module, names in PRIVATE_NAMES.items():
        path = f"keras.src.{module}"
        if missing := set(names) - _names_in_module(path):
            raise ImportError(
                f"tf_fusedopt cannot work with Keras {keras.__version__}, which has no "
                f"`{min(missing)}` in {path}. Upgrade tf_fusedopt, or run: "
                f"pip install '{TESTED_KERAS}'"
            )


def _names_in_module(path: str) -> set[object]:
    """From its bytecode, as `hasattr` on a class cannot see its instances' attributes."""
    try:
        module = importlib.import_module(path)
    except ModuleNotFoundError:
        return set()
    return set(_names_in(module.__spec__.loader.get_code(path)))  # type: ignore[union-attr]


def _names_in(code: CodeType) -> Iterator[object]:
    """With its constants, as `getattr` takes a name as a string."""
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, CodeType):
            yield from _names_in(constant)
        else:
            yield constant
