"""One rank's training runs for slow_links.py: ours by `fit`, and PyTorch's with PowerSGD."""

from __future__ import annotations

import json
import os
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import keras
import numpy as np
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from benchmarks.network import start_torch_group
from benchmarks.ranks import report
from examples import language_model as decoder
from examples.fashion_mnist import read_split

EPOCH = 60  # The steps between two validations.
_DECAY, _CLIP, _WARM_UP = 0.01, 1.0, 50
_FASHION = Path("/usr/share/datasets/fashion-mnist")
Batch = tuple[Any, np.ndarray]


class Run(NamedTuple):
    task: str
    exchange: str  # A class's name, or "alone", "dense" or "PowerSGD".
    arguments: list[float]
    steps: int
    seed: int = 0
    is_timed: bool = False  # Then nothing is recorded between its steps.


class _Task(NamedTuple):
    model: keras.Model
    rate: float
    batches: Iterator[Batch]
    validation: Batch  # This rank's part.


def _task_of(run: Run) -> _Task:
    rank, size = (int(os.environ[f"HOROVOD_{name}"]) for name in ("RANK", "SIZE"))
    keras.utils.set_random_seed(run.seed)
    random = np.random.default_rng([run.seed, rank])
    if run.task == "decoder":
        split, offsets = len(decoder.TEXT) * 9 // 10, np.arange(decoder.CONTEXT + 1, dtype=np.int32)

        def windows(starts: np.ndarray) -> Batch:
            own = decoder.TEXT[starts[:, None] + offsets]
            return (own[:, :-1], np.tile(offsets[:-1], (len(own), 1))), own[:, 1:]

        held_out = np.linspace(split, len(decoder.TEXT) - len(offsets), 512, dtype=int)
        drawn = _drawn(lambda: windows(random.integers(split - len(offsets), size=16)))
        return _Task(decoder.build_model(), 5e-3, drawn, windows(held_out[rank::size]))
    (x, y), test = (read_split(_FASHION, name, None) for name in ("train", "t10k"))
    layers = [keras.layers.Dense(*each) for each in ((256, "relu"), (128, "relu"), (10,))]
    model = keras.Sequential([keras.Input(x.shape[1:]), keras.layers.Flatten(), *layers])
    drawn = _drawn(lambda: (x[chosen := random.integers(len(x), size=32)], y[chosen]))
    return _Task(model, 2e-3, drawn, (test[0][rank::size], test[1][rank::size]))


def _drawn(draw: Callable[[], Batch]) -> Iterator[Batch]:
    while True:
        yield draw()


def _schedule(task: _Task, steps: int) -> Any:
    return keras.optimizers.schedules.CosineDecay(
        0.0, steps - _WARM_UP, warmup_target=task.rate, warmup_steps=_WARM_UP
    )


def _with_keras(run: Run) -> dict[str, list[float]]:
    task, kind = _task_of(run), getattr(fo, run.exchange, None)
    optimizer = fo.FusedAdamW(
        _schedule(task, run.steps),
        weight_decay=_DECAY,
        global_clipnorm=_CLIP,
        exchange=kind and kind(*run.arguments),
    )
    loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
    is_alone = run.exchange == "alone"
    task.model.compile(
        optimizer if is_alone else hvd.DistributedOptimizer(optimizer), loss, jit_compile=True
    )
    sent: list[int] = []
    ends: list[float] = []
    timing = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: ends.append(time.perf_counter())
    )
    options: dict[str, Any] = {"callbacks": [timing]}
    if not run.is_timed:
        counting = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: sent.append(int(optimizer.bytes_sent))
        )
        options = {"callbacks": [counting, hvd.callbacks.MetricAverageCallback()]}
        options |= {"validation_data": task.validation, "validation_batch_size": 2500}
    epochs = run.steps // EPOCH
    history = task.model.fit(
        task.batches, epochs=epochs, steps_per_epoch=EPOCH, shuffle=False, verbose=0, **options
    ).history
    return {
        "losses": history.get("val_loss", []),
        "bytes": np.cumsum(sent)[EPOCH - 1 :: EPOCH].tolist(),
        "ends": ends,
    }


def _torch_decoder(model: keras.Model) -> Any:
    """The same function, from the same weights."""
    import torch
    from torch.nn import functional

    def shaped(weight: keras.Variable) -> np.ndarray:
        value = weight.numpy()
        if weight.name == "kernel" and value.ndim == 3:
            return value.reshape(decoder.WIDTH, -1)
        return value.ravel() if weight.name == "bias" else value

    class Decoder(torch.nn.Module):
        def __init__(self) -> None:
            super().__init__()
            self.weights = torch.nn.ParameterList(torch.tensor(shaped(w)) for w in model.weights)

        def forward(self, tokens: Any, positions: Any) -> Any:
            left = iter(self.weights)

            def dense(x: Any) -> Any:
                return functional.linear(x, next(left).T, next(left))

            def normalized(x: Any) -> Any:
                return functional.layer_norm(x, x.shape[-1:], next(left), next(left), 1e-3)

            x = functional.embedding(tokens, next(left)) + functional.embedding(
                positions, next(left)
            )
            for _ in range(decoder.BLOCKS):
                normal = normalized(x)
                q, k, v = [
                    dense(normal).unflatten(-1, (decoder.HEADS, -1)).transpose(1, 2) for _ in "qkv"
                ]
                attended = functional.scaled_dot_product_attention(q, k, v, is_causal=True)
                x = x + dense(attended.transpose(1, 2).flatten(2))
                x = x + dense(functional.gelu(dense(normalized(x))))
            return dense(normalized(x))

    return Decoder()


def _with_torch(run: Run) -> dict[str, list[float]]:
    import torch
    from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook

    task, (rank,) = _task_of(run), run.arguments
    module = _torch_decoder(task.model)
    inputs = task.validation[0]
    ours = module(*map(torch.from_numpy, inputs)).detach()
    np.testing.assert_allclose(ours, task.model(inputs), atol=1e-4)
    model = torch.nn.parallel.DistributedDataParallel(module)
    state = powerSGD_hook.PowerSGDState(None, int(rank), start_powerSGD_iter=2)
    model.register_comm_hook(state, powerSGD_hook.powerSGD_hook)
    optimizer = torch.optim.AdamW(model.parameters(), eps=1e-7, weight_decay=_DECAY, fused=True)
    schedule = _schedule(task, run.steps)
    rates = tf.vectorized_map(schedule, tf.range(run.steps)).numpy().tolist()

    def loss_of(function: Any, batch: Batch) -> Any:
        logits = function(*map(torch.from_numpy, batch[0])).flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, torch.from_numpy(batch[1]).long().ravel())

    record: dict[str, list[float]] = {"losses": [], "bytes": [], "ends": []}
    for step, rate in enumerate(rates, start=1):
        optimizer.param_groups[0]["lr"] = rate
        optimizer.zero_grad()
        loss_of(model, next(task.batches)).backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), _CLIP)
        optimizer.step()
        if step % EPOCH == 0:
            record["ends"].append(time.perf_counter())
        if step % EPOCH == 0 and not run.is_timed:
            torch.distributed.all_reduce(loss := loss_of(module, task.validation).detach())
            record["losses"].append(float(loss) / torch.distributed.get_world_size())
            record["bytes"].append(4 * state.compression_stats()[2])
    return record


def main() -> None:
    """Apart, as Horovod's thread would take time from PyTorch."""
    runs = [Run(*each) for each in json.loads(sys.argv[1])]
    tf.config.set_visible_devices([], "GPU")
    tf.config.threading.set_intra_op_parallelism_threads(1)
    tf.config.threading.set_inter_op_parallelism_threads(1)
    is_torch = runs[0].exchange == "PowerSGD"
    (start_torch_group if is_torch else hvd.init)()
    for run in runs:
        report((_with_torch if is_torch else _with_keras)(run))
    if is_torch:
        # Gloo's threads outlive their group, and abort if they ask for the GIL as Python ends.
        os._exit(0)


if __name__ == "__main__":
    main()
