"""Trains a transformer's exported steps through JAX, ours beside Keras's, and times them."""

import statistics
import time

import jax
import numpy as np
from jax.extend import backend

from tests.gpu_check import exported
from tests.gpu_check.compare import MismatchError

POLICIES = ("mixed_bfloat16", "mixed_float16")
_CONTENDERS = ("keras", "fused", "int8")
# Of the fall in Keras's loss. Activations have 16 bits, and each program rounds them elsewhere.
_TOLERANCE = 0.05
_CHECKED_STEPS = 3


class Trainer:
    def __init__(self, name, device):
        step = exported.read(name)
        self._aliases, self._loss_total = exported.aliases(step["hlo"]), step["loss_total"]
        self._program = device.client.compile_and_load(
            exported.as_stablehlo(step["hlo"]), [device], backend.get_compile_options(1, 1)
        )
        self._values = jax.device_put(list(map(exported.initial_value, step["parameters"])), device)

    def seconds(self, steps):
        start = time.perf_counter()
        for _ in range(steps):
            results = self._program.execute(self._values)
            for result, parameter in self._aliases.items():
                self._values[parameter] = results[result]
        jax.block_until_ready(self._values)
        return (time.perf_counter() - start) / steps

    def losses(self, steps):
        totals = [0.0]
        for _ in range(steps):
            self.seconds(1)
            totals.append(float(self._values[self._loss_total]))
        return np.diff(totals)


def run(policy, device):
    """The handler must be registered. Raises MismatchError unless ours learns as Keras's does."""
    trainers = {name: Trainer(f"{policy}-{name}", device) for name in _CONTENDERS}
    losses = {name: each.losses(_CHECKED_STEPS) for name, each in trainers.items()}
    rounds, steps = (1, 1) if device.platform == "cpu" else (15, 20)
    times = [{name: each.seconds(steps) for name, each in trainers.items()} for _ in range(rounds)]
    medians = {name: statistics.median(each[name] for each in times) for name in trainers}
    for name, own in losses.items():
        print(
            f"{policy:15} {name:6} {1000 * medians[name]:9.3f} ms, "
            f"{medians['keras'] / medians[name]:.2f} times Keras's speed. "
            f"The loss goes from {own[0]:.3f} to {own[-1]:.3f}."
        )
    bound = _TOLERANCE * (losses["keras"][0] - losses["keras"][-1])
    for name, own in losses.items():
        if not np.all(np.abs(own - losses["keras"]) < bound):
            raise MismatchError(f"the losses of {name} are {own}, and Keras's {losses['keras']}")
