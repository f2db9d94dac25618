"""Deep Gradient Compression on all ranks at once, in float64 NumPy."""

import math
from dataclasses import dataclass, field

import numpy as np

from tests.gpu_check.abi import BFLOAT16
from tests.gpu_check.compare import narrowed, widened
from tests.oracle import Oracle, norm, penalty_gradient


@dataclass
class DgcOracle(Oracle):
    ranks: int = 1
    sparsity: tuple = (0.999,)
    rampup_begin_step: int = 0
    rampup_steps: int = 1
    min_size: int = 16384
    momentum_masking: bool = True
    sparse: tuple = ()  # The positions of the weights whose gradients are sparse.
    entries_sent: int = 0
    window_sums: dict = field(default_factory=dict)

    def __post_init__(self):
        self.u, self.v, self.sent = {}, {}, {}

    def apply_ranks(self, by_rank):
        """One micro-step. The mean of the ranks' dense gradients is the whole gradient."""
        if self.iterations < self.rampup_begin_step:
            columns = zip(*by_rank, strict=True)
            self.apply([None if each[0] is None else np.mean(each, axis=0) for each in columns])
            return
        for i, weight in enumerate(self.weights):
            if by_rank[0][i] is not None:
                layers = penalty_gradient(weight.value, *(weight.regularizer or (0, 0)))
                own = np.array([gradients[i] for gradients in by_rank]) + layers
                self.window_sums[i] = self.window_sums.get(i, 0) + own
        if (self.micro_steps + 1) % self.window == 0:
            self._compressed_update({i: self._own(i, g) for i, g in self.window_sums.items()})
            self.window_sums = {}
        self.micro_steps += 1

    def _own(self, i, g):
        weight = self.weights[i]
        g = g / self.window if self.accumulation_reduction == "mean" else g
        if self.regularizer and self._decays(weight):
            g = g + weight.decay_scale * penalty_gradient(weight.value, *self.regularizer)
        return g

    def _compressed_update(self, gradients):
        if not all(np.isfinite(g).all() for g in gradients.values()):
            self.skipped_steps += 1
            self.micro_steps -= self.window
            return
        for rank in range(self.ranks):
            self._clip_own([g[rank, ...] for g in gradients.values()])
        self.entries_sent = 0
        for i, g in gradients.items():
            weight = self.weights[i]
            if weight.value.size < max(self.min_size, 1) or i in self.sparse:
                weight.present[...] = True
                self._update(weight, g.mean(axis=0))
            else:
                decay = (self.weight_decay or 0) if self._decays(weight) else 0
                sent = self._exchange(i, g.reshape(self.ranks, -1)).reshape(weight.value.shape)
                rate, decay = self.learning_rate * weight.rate_scale, decay * weight.decay_scale
                weight.value = weight.value * (1 - rate * decay) - rate * sent
        if self.use_ema:
            self._average()

    def _clip_own(self, gradients):
        whole = math.sqrt(sum(norm(g) ** 2 for g in gradients))
        for g in gradients:
            if self.clipvalue:
                g[...] = np.clip(g, -self.clipvalue, self.clipvalue)
            elif limit := (self.clipnorm or self.global_clipnorm or 0) * math.sqrt(self.ranks):
                g *= limit / max(norm(g) if self.clipnorm else whole, limit)

    def _exchange(self, i, g):
        carried = np.tile(self.weights[i].slots[0].ravel(), (self.ranks, 1))
        u = self.u[i] = self.momentum * self.u.get(i, carried) + g
        v = self.v[i] = self.v.get(i, 0) + (g + self.momentum * u if self.nesterov else u)
        stages, since = len(self.sparsity), self.iterations - self.rampup_begin_step
        sparsity = self.sparsity[min(since * stages // self.rampup_steps, stages - 1)]
        k = max(1, round(g.shape[1] * (1 - sparsity)))
        self.entries_sent += k
        total = np.zeros(g.shape[1])
        for rank in range(self.ranks):
            largest = np.argsort(-np.abs(v[rank]), kind="stable")[:k]
            sent = widened(narrowed(v[rank, largest], BFLOAT16))
            total[largest] += sent
            v[rank, largest] -= sent
            self.sent.setdefault(i, np.zeros_like(v))[rank, largest] += np.abs(sent)
            if self.momentum_masking:
                u[rank, largest] = 0
        return total / self.ranks
