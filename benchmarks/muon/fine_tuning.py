"""Fine-tunes distilgpt2, which Adam pretrained, with `FusedAdamW` and with `fo.Muon`.

It needs keras-hub, and so runs in the environment that `make library-oldest` makes. The text is
Python's manual. It prints its own table, as that environment has no matplotlib.
"""

from __future__ import annotations

import argparse
import itertools
import os
import statistics
import sys
import time
from pathlib import Path
from typing import Any

import keras
import tensorflow as tf

import tf_fusedopt as fo

_OLDEST = Path(".venv-oldest")
_HELD_OUT, _BATCH_SIZE, _STEPS = 64, 8, 24
_RATES = (1e-4, 3e-4, 1e-3)


def _fine_tune(cls: type, rate: float, data: Any, preset: str) -> tuple[float, float]:
    """Returns the held-out loss, and the seconds of a step."""
    import keras_hub

    keras.backend.clear_session()
    keras.utils.set_random_seed(0)
    model = keras_hub.models.GPT2CausalLM.from_preset(preset, preprocessor=None)
    schedule = keras.optimizers.schedules.CosineDecay(0.0, _STEPS - 4, 0.0, "decay", rate, 4)
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    model.compile(cls(schedule, global_clipnorm=1.0), loss, weighted_metrics=[], jit_compile=False)
    marks: list[float] = []
    clock = keras.callbacks.LambdaCallback(
        on_train_batch_end=lambda *_, **__: marks.append(time.perf_counter())
    )
    x, y, weights = keras.tree.map_structure(lambda a: a[_HELD_OUT:][: _STEPS * _BATCH_SIZE], data)
    model.fit(x, y, _BATCH_SIZE, sample_weight=weights, callbacks=[clock], verbose=0)
    x, y, weights = keras.tree.map_structure(lambda a: a[:_HELD_OUT], data)
    held_out = model.evaluate(x, y, _BATCH_SIZE, sample_weight=weights, verbose=0)
    return held_out, statistics.median(b - a for a, b in itertools.pairwise(marks))


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.muon.fine_tuning", description=__doc__)
    parser.add_argument("--preset", default="hf://distilbert/distilgpt2", help="of a GPT-2")
    parser.add_argument("--tokens", type=int, default=64)
    options = parser.parse_args()
    if Path(sys.prefix).resolve() != _OLDEST.resolve():
        if not _OLDEST.exists():
            parser.error(f"{_OLDEST} is missing. `make library-oldest` creates it.")
        os.execv(python := str(_OLDEST / "bin/python"), [python, *sys.orig_argv[1:]])
    from examples.pretrained import tokenized

    data = tokenized(options)
    print(f"| Held-out loss at a rate of | {' | '.join(map(str, _RATES))} | Step, s |")
    print(f"| --- |{' --: |' * (len(_RATES) + 1)}")
    for cls in (fo.FusedAdamW, fo.Muon):
        losses, seconds = zip(
            *(_fine_tune(cls, r, data, options.preset) for r in _RATES), strict=True
        )
        cells = [*(f"{loss:.3f}" for loss in losses), f"{statistics.median(seconds):.2f}"]
        print(f"| `fo.{cls.__name__}` | {' | '.join(cells)} |", flush=True)
    versions = f"TensorFlow {tf.__version__}, Keras {keras.__version__}"
    print(f"\nMeasured on {os.cpu_count()} cores. {versions}.")


if __name__ == "__main__":
    main()
