"""Updates optimizer state, such as a master weight, when the weight it follows is replaced.

`set_weights` and `load_weights` run inside `weights_of`. Each fused optimizer's `Engine` has a
`weight_tracker`. Its `note` takes checksums of the weights before the call, and its `follow` then
resets the state of the weights that changed.
"""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from typing import Any

import keras

from tf_fusedopt import _contexts
from tf_fusedopt._core.engine import ENGINES, Engine

_is_replacing = ContextVar("is_replacing", default=False)


@contextlib.contextmanager
def weights_of(layer: Any, is_load: bool) -> Iterator[None]:
    """Surrounds a call that assigns the layer's weights, whichever optimizers train them.

    In `fit`, `set_weights` counts as a part of training, as when a callback prunes after each step.
    It then resets no state, unless some weights were swapped out since the last step.
    """
    engines = [
        engine for engine in ENGINES if engine.weight_tracker.tracks_any or _is_pending(engine)
    ]
    if not engines or _is_replacing.get():
        yield
        return
    weights = layer.weights if isinstance(layer, keras.Layer) else []
    for engine in filter(_is_pending, engines):
        model = engine.model()
        # State that was loaded before the build belongs to the old weights, so it is applied first.
        # A load of the whole model needs no such build, as its file replaces that state.
        if model and _has_any(model, weights) and not (is_load and model is layer):
            engine.restore.build_to_resume()
    trackers = (engine.weight_tracker for engine in engines)
    affected = {
        tracker: indices for tracker in trackers if (indices := tracker.indices_of(weights))
    }
    models_in_fit = (engine.fit.model for engine in list(ENGINES) if engine.fit)
    if affected and not is_load and any(_has_any(model, weights) for model in models_in_fit):
        affected = {
            tracker: affected[tracker] for tracker in affected if tracker.awaits_earlier_weights()
        }
    for tracker, indices in affected.items():
        tracker.note(indices)
    try:
        with _contexts.setting(_is_replacing, True):
            yield
    finally:
        for tracker, indices in affected.items():
            tracker.follow(indices)


def _is_pending(engine: Engine) -> bool:
    """Whether loaded state that holds a copy of a weight waits for the optimizer's build."""
    return engine.restore.resumes and engine.layout().holds_weights


def _has_any(model: keras.Model, weights: Sequence[keras.Variable]) -> bool:
    return not set(map(id, model.weights)).isdisjoint(map(id, weights))
