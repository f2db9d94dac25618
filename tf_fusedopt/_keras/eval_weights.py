"""Puts the weights for evaluation in a model whenever it is not training.

A schedule-free optimizer trains one set of weights, and evaluates with their average. Its `Engine`,
the object that holds its state, then has an `eval_weights` that switches between the two.
"""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Iterator

import keras
from keras.callbacks import LambdaCallback

from tf_fusedopt._core import stepping
from tf_fusedopt._core.engine import Engine
from tf_fusedopt._keras import model_optimizers
from tf_fusedopt._keras.adapter import Plugin
from tf_fusedopt._keras.fit import Fit


class EvalWeights(Plugin):
    def __init__(self, model: keras.Model) -> None:
        super().__init__(model)
        # Cached, as searching the model for optimizers would slow each `predict_on_batch`.
        self._has_eval_weights = False

    def on_compile(self) -> None:
        self._has_eval_weights |= any(
            engine.eval_weights for engine in model_optimizers.engines_of(self.model)
        )

    def on_fit_begin(self, fit: Fit) -> None:
        self.on_compile()  # Optimizers in attributes may have been added since `compile`.
        if self._has_eval_weights:
            # The other callbacks see the weights for evaluation, and may load or swap weights.
            fit.add_first(LambdaCallback(on_epoch_end=lambda epoch, logs: self._enter()))
            fit.add_last(LambdaCallback(on_epoch_begin=lambda epoch, logs: self._leave()))

    def before_training(self, fit: Fit | None) -> None:
        if fit is None:  # This is `train_on_batch`. In `fit`, the callback above switches back.
            self._leave()

    @contextlib.contextmanager
    def reading_weights(self, is_validation: bool) -> Iterator[None]:
        """Switches to the weights for evaluation during a call that evaluates, predicts or saves.

        Outside validation, the training weights come back bit for bit, as only one of several ranks
        may be making the call.
        """
        with contextlib.ExitStack() as stack:
            if is_validation:
                self._enter()
            for engine in () if is_validation else self._engines():
                assert engine.eval_weights
                if not engine.run().header.lacks_shards:
                    if engine.eval_weights.enter(saves_training_weights=True):
                        stack.callback(engine.eval_weights.leave)
                elif engine.is_built and not engine.eval_weights.is_active():
                    warnings.warn(
                        "This call uses the training weights, and not the averaged weights for "
                        "evaluation. Computing those needs every rank's shard of the optimizer's "
                        "state. Call `optimizer.eval()` on all ranks first.",
                        stacklevel=2,
                    )
            yield

    def _enter(self) -> None:
        for engine in self._engines():
            stepping.use_eval_weights(engine)

    def _leave(self) -> None:
        for engine in self._engines():
            assert engine.eval_weights
            engine.eval_weights.leave()

    def _engines(self) -> list[Engine]:
        engines = model_optimizers.engines_of(self.model) if self._has_eval_weights else []
        return [engine for engine in engines if engine.eval_weights]
