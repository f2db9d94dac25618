"""Checks the state of every fused optimizer in a weights file before any weight changes."""

from __future__ import annotations

import contextlib
from typing import Any

import keras

from tf_fusedopt import _compat_saving
from tf_fusedopt._distribution import held
from tf_fusedopt._distribution.optimizers import fused_in, is_fused
from tf_fusedopt._fit import replacing

_ADVICE = (
    "Nothing was loaded. To take the weights alone, load them before `compile`, or pass "
    "`compile=False` to `load_model`."
)


def _load(root: Any, walk: _compat_saving.Walk, dry_run: _compat_saving.DryRun) -> None:
    with replacing.weights_of(root, is_load=True), contextlib.ExitStack() as checked:

        def check(saveable: Any, store: Any) -> None:
            if is_fused(saveable):
                checked.enter_context(saveable._keeper.loading(store))

        if isinstance(root, keras.Layer) and _holds_fused(root):
            try:
                dry_run(check, _holds_fused)
            except ValueError as error:
                error.args = (f"{error} {_ADVICE}",)
                raise
        walk()


def _holds_fused(layer: keras.Layer) -> bool:
    return any(fused_in(each.optimizer) for each in held.places_in(layer))


_compat_saving.hook_files(_load)
