"""Fine-tunes distilgpt2 with AdamW, a clip and accumulation, and compares the cost with Keras's.

    pip install keras-hub safetensors "keras<3.16" "tokenizers<1"  # keras-hub fails with later ones

It downloads the model from Hugging Face. The text is Python's own manual. Each optimizer trains in
a process of its own, so that no other's memory counts.
"""

from __future__ import annotations

import argparse
import ctypes
import multiprocessing
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from pydoc_data.topics import topics
from typing import Any

import keras
import keras_hub
import tensorflow as tf

import tf_fusedopt as fo

RECIPE: dict[str, Any] = {"global_clipnorm": 1.0, "gradient_accumulation_steps": 2}
SMALL: dict[str, Any] = {"state_dtype": "int8", "accumulator_dtype": "bfloat16"}
# The optimizer, its further arguments, and a policy to use instead of the one that was asked for.
CONTENDERS: dict[str, tuple[type, dict[str, Any], str | None]] = {
    "Keras's AdamW": (keras.optimizers.AdamW, {}, None),
    "FusedAdamW": (fo.FusedAdamW, {}, None),
    "with small state": (fo.FusedAdamW, SMALL, None),
    "and bfloat16 weights": (fo.FusedAdamW, SMALL | {"master_weights": "remainder"}, "bfloat16"),
}
EPOCHS = 5


class Meter(keras.callbacks.Callback):
    """Leaves out the first epoch, which compiles the step. Create it before the model."""

    def __init__(self) -> None:
        super().__init__()
        self.seconds: list[float] = []
        self.on_gpu = bool(tf.config.list_physical_devices("GPU"))
        tf.zeros([])  # TensorFlow's own start is no part of the model.
        self.reset_peak()
        self.held_before = self.peak()

    def on_epoch_begin(self, epoch: int, logs: Any = None) -> None:
        if epoch == 1:
            self.reset_peak()
        self.start = time.perf_counter()

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        self.seconds += [time.perf_counter() - self.start] * (epoch > 0)

    def reset_peak(self) -> None:
        if self.on_gpu:
            tf.config.experimental.reset_memory_stats("GPU:0")
        else:
            ctypes.CDLL(None).malloc_trim(0)
            Path("/proc/self/clear_refs").write_text("5")

    def peak(self) -> int:
        if self.on_gpu:
            return tf.config.experimental.get_memory_info("GPU:0")["peak"]
        return 1024 * int(Path("/proc/self/status").read_text().split("VmHWM:")[1].split()[0])


def tokenized(options: argparse.Namespace) -> Any:
    paragraphs = {" ".join(each.split()) for text in topics.values() for each in text.split("\n\n")}
    texts = sorted(each for each in paragraphs if len(each) > 150)
    random.Random(0).shuffle(texts)
    preprocessor = keras_hub.models.GPT2CausalLMPreprocessor.from_preset(
        options.preset, sequence_length=options.tokens
    )
    return keras.tree.map_structure(keras.ops.convert_to_numpy, preprocessor(texts))


def fine_tune(name: str, data: Any, options: argparse.Namespace) -> str:
    cls, arguments, policy = CONTENDERS[name]
    keras.config.set_dtype_policy(policy or options.policy)
    keras.utils.set_random_seed(0)
    samples = tf.data.Dataset.from_tensor_slices(data)
    held_out, training = samples.take(16), samples.skip(16).repeat()

    meter = Meter()
    model = keras_hub.models.GPT2CausalLM.from_preset(options.preset, preprocessor=None)
    optimizer = cls(1e-4, weight_decay=0.01, **RECIPE, **arguments)
    optimizer.exclude_from_weight_decay(var_names=["bias", "gamma", "beta"])
    # The weights are 0 for padding, so this is the mean over real tokens, also with accumulation.
    loss = keras.losses.SparseCategoricalCrossentropy(True, reduction="mean_with_sample_weight")
    model.compile(optimizer, loss, weighted_metrics=[], jit_compile=options.xla)
    batches = training.batch(options.batch_size, drop_remainder=True)
    model.fit(
        batches,
        epochs=EPOCHS,
        steps_per_epoch=options.steps,
        callbacks=[meter],
        shuffle=False,
        verbose=0,
    )

    peak = (meter.peak() - meter.held_before) / model.count_params()
    milliseconds = 1000 * statistics.median(meter.seconds) / options.steps
    final = model.evaluate(held_out.batch(options.batch_size), verbose=0)
    return f"{name:22} {final:14.3f} {milliseconds:10,.0f} {peak:26.1f}"


def in_a_process(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as process:
        return process.submit(function, *arguments).result()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--preset", default="hf://distilbert/distilgpt2", help="of a GPT-2")
    parser.add_argument("--policy", default="mixed_bfloat16", help="a T4 needs mixed_float16")
    parser.add_argument("--steps", type=int, default=4, help=f"in each of {EPOCHS} epochs")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--batch-size", type=int, default=1)
    parser.add_argument("--xla", action=argparse.BooleanOptionalAction, default=True)
    options = parser.parse_args()
    data = in_a_process(tokenized, options)
    print(f"{'':22} {'Held-out loss':>14} {'Step, ms':>10} {'Peak bytes per parameter':>26}")
    for name in CONTENDERS:
        print(in_a_process(fine_tune, name, data, options), flush=True)


if __name__ == "__main__":
    main()
