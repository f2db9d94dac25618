"""Times a step against a plain copy and against PyTorch's fused AdamW."""

import statistics
import time
from dataclasses import dataclass

import numpy as np
import torch

from tests.gpu_check import abi
from tests.gpu_check.shapes import MODELS
from tests.gpu_check.torch_backends import TorchBackend

_ROUNDS = 15
_RATE, _DECAY, _LIMIT = 1e-3, 1e-2, 1.0
# On the CPU the point is only that this file runs.
_CPU_SHRINK = 1024


@dataclass(frozen=True)
class _Step:
    """`traffic` is the bytes that it must move for each element."""

    rule: str
    traffic: float
    clip: str | None = None
    gradient: torch.dtype = torch.float32
    slot_formats: tuple = (abi.FLOATS, abi.FLOATS)
    master_format: int = abi.WHOLE_MASTER  # With any other, the weights are bfloat16.


_HALVES, _BYTES = (abi.HALVES, abi.HALVES), (abi.SIGNED_BYTES, abi.UNSIGNED_BYTES)
_CLIP, _BRAIN = "global_clipnorm", torch.bfloat16
_STEPS = {
    "AdamW": _Step("adam", 28),
    "AdamW, clipped": _Step("adam", 32, _CLIP),
    "momentum": _Step("momentum", 20),
    "LAMB, clipped": _Step("lamb", 44, _CLIP),
    "AdamW, bfloat16 state": _Step("adam", 18, None, _BRAIN, _HALVES),
    "AdamW, int8": _Step("adam", 14.25, None, _BRAIN, _BYTES),
    "AdamW, int8, clipped": _Step("adam", 16.25, _CLIP, torch.float16, _BYTES),
    "AdamW, int8, remainder": _Step("adam", 14.25, None, _BRAIN, _BYTES, abi.REMAINDER),
    "AdamW, int8, no master": _Step("adam", 10.25, None, _BRAIN, _BYTES, abi.NO_MASTER),
    "momentum, int8": _Step("momentum", 12.125, None, _BRAIN, _BYTES),
    "Lion, int8": _Step("lion", 12.125, None, _BRAIN, _BYTES),
    "LAMB, int8": _Step("lamb", 20.375, None, _BRAIN, _BYTES),
}
_HYPERPARAMETERS = {
    "beta_1": 0.9,
    "beta_2": 0.999,
    "epsilon": 1e-8,
    "momentum": 0.9,
    "decay_in_trust_ratio": True,
}
# For an H100: the share of the copy's bandwidth, and the speed-up over PyTorch.
_BANDWIDTH_GOAL = 0.9
_SPEED_UP_GOALS = {"AdamW": 1.0, "AdamW, clipped": 1.3}


class _Clock:
    def __init__(self, device):
        self.on_gpu = device == "cuda"
        size = 2**29 if self.on_gpu else 2**29 // _CPU_SHRINK
        self._source = torch.ones(size // 4, device=device)
        self._target = torch.empty_like(self._source)
        self.copy_bandwidth = 2 * size / self.device_seconds(self._copy)

    def device_seconds(self, work):
        """The median time on the device, with the host's share hidden."""
        if not self.on_gpu:
            return self.wall_seconds(work)
        times = []
        for _ in range(1 + _ROUNDS):
            start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
            # The copies empty the cache, and keep the GPU busy until all of `work` is queued.
            for _ in range(64):
                self._copy()
            start.record()
            work()
            end.record()
            end.synchronize()
            times.append(start.elapsed_time(end) / 1e3)
        return statistics.median(times[1:])

    def wall_seconds(self, work):
        """The mean time of steps that follow each other, where a slow host shows."""
        work()
        self._wait()
        start = time.perf_counter()
        for _ in range(_ROUNDS):
            work()
        self._wait()
        return (time.perf_counter() - start) / _ROUNDS

    def _copy(self):
        self._target.copy_(self._source)

    def _wait(self):
        if self.on_gpu:
            torch.cuda.synchronize()


def run_benchmark(library, device):
    clock = _Clock(device)
    print(f"copy: {clock.copy_bandwidth / 1e9:.0f} GB/s, read plus written")
    for model, sizes in MODELS.items():
        sizes = sizes if clock.on_gpu else [size // _CPU_SHRINK + 1 for size in sizes]
        print(f"\n{model}: {len(sizes)} tensors, {sum(sizes):,} elements")
        _compare(TorchBackend(library, device), clock, sizes)


def _compare(backend, clock, sizes):
    weights = [torch.randn(size, device=backend.device) for size in sizes]
    for weight in weights:
        weight.grad = torch.randn_like(weight)
    optimizer = torch.optim.AdamW(weights, _RATE, weight_decay=_DECAY, fused=True)

    def clip_and_step():
        torch.nn.utils.clip_grad_norm_(weights, _LIMIT)
        optimizer.step()

    rivals = {"AdamW": optimizer.step, "AdamW, clipped": clip_and_step}
    print(f"{'':24}{'device ms':>10}{'wall ms':>10}{'of copy':>10}")
    for name, step in _STEPS.items():
        work = _native_step(backend, weights, step)
        ours, wall = clock.device_seconds(work), clock.wall_seconds(work)
        share = step.traffic * sum(sizes) / ours / clock.copy_bandwidth
        verdict = _verdict(clock, share, _BANDWIDTH_GOAL, ".0%")
        print(f"{name:24}{ours * 1e3:10.3f}{wall * 1e3:10.3f}{share:10.1%}{verdict}")
        if rival := rivals.get(name):
            theirs, wall = clock.device_seconds(rival), clock.wall_seconds(rival)
            verdict = _verdict(clock, theirs / ours, _SPEED_UP_GOALS[name], ".1f")
            print(
                f"{'  in PyTorch':24}{theirs * 1e3:10.3f}{wall * 1e3:10.3f}"
                f"   {theirs / ours:.2f} times our device time{verdict}"
            )


def _verdict(clock, value, goal, form):
    return (
        f"   (goal {goal:{form}}: {'met' if value >= goal else 'MISSED'})" if clock.on_gpu else ""
    )


def _arrays_of(weight, step, slots):
    arrays = {"weight": weight, "gradient": weight.grad.to(step.gradient)}
    if step.master_format != abi.WHOLE_MASTER:
        arrays["weight"] = weight.bfloat16()
    if step.master_format == abi.REMAINDER:
        arrays["master"] = torch.zeros_like(weight, dtype=torch.int16)
    for name, format in zip(abi.SLOTS[:slots], step.slot_formats, strict=False):
        dtype = (torch.float32, torch.bfloat16, torch.uint8, torch.uint8)[format]
        size = abi.stored_size(weight.numel(), format)
        arrays[name] = torch.zeros(size, dtype=dtype, device=weight.device)
    return arrays


def _native_step(backend, weights, wanted):
    rule, slots = wanted.rule, backend.library.rule(wanted.rule).slots
    types = (torch.float32, torch.float16, torch.bfloat16)  # As FoType.
    tensors = (abi.FoTensor * len(weights))()
    memory = [_arrays_of(weight, wanted, slots) for weight in weights]
    for tensor, arrays in zip(tensors, memory, strict=True):
        for name, array in arrays.items():
            setattr(tensor, name, array.data_ptr())
        tensor.size, tensor.row_size = arrays["weight"].numel(), 1
        tensor.source, tensor.flags = abi.DENSE, abi.DECAYED
        tensor.weight_type = types.index(arrays["weight"].dtype)
        tensor.gradient_type = types.index(wanted.gradient)
        tensor.slot_formats[:slots] = wanted.slot_formats[:slots]
        tensor.master_format = wanted.master_format
    settings = backend.library.settings(
        rule, weight_decay=_DECAY, clip_limit=_LIMIT, **_HYPERPARAMETERS
    )
    scalars = {
        # Late in a training, where the bias corrections take longest.
        "micro_step": backend.upload(np.array(100_000, np.int64)),
        "learning_rate": backend.upload(np.array(_RATE, np.float32)),
        "divisor": backend.upload(np.array(1, np.float32)),
        "settings": backend.upload(settings),
        "square_sum": backend.upload(np.array(0.0)),
    }
    step = abi.FoStep(
        stage=abi.UPDATE,
        rule=backend.library.rule(rule).id,
        clip=abi.CLIPS.index(wanted.clip),
        accumulation_steps=1,
        tensors=tensors,
        tensor_count=len(tensors),
        **{name: buffer.address for name, buffer in scalars.items()},
    )
    work, _ = backend.launcher(step)
    work.memory = memory, scalars  # The step has only their addresses.
    return work
