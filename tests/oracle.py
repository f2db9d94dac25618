"""The mathematics of a step in plain float64 NumPy. It shares no code with the package."""

import functools
from dataclasses import dataclass, field

import numpy as np


@dataclass
class Rows:
    """A sparse gradient. Indices may repeat."""

    indices: np.ndarray
    values: np.ndarray

    def dense(self, shape):
        total = np.zeros(shape)
        np.add.at(total, np.asarray(self.indices, np.int64), np.asarray(self.values, np.float64))
        return total


@dataclass
class Weight:
    value: np.ndarray
    # The (l1, l2) of a layer's regularizer. The oracle adds its gradient to every micro-step's.
    regularizer: tuple | None = None
    decays: bool = True
    adapts: bool = True
    constraint: object = None
    rate_scale: float = 1.0
    decay_scale: float = 1.0
    orthogonalized: bool = False  # By Muon, which leaves the others to AdamW.
    fan_in_axes: tuple | None = None  # By default, all but the last.
    slots: list = field(init=False)
    # The slots as a kernel has rounded them in this update. The last pass of LAMB and of Adafactor
    # reads them back, and so does the norm of a factored Adafactor.
    stored_slots: dict = field(default_factory=dict)
    last_step: float = 0.0  # The largest change by the rule, in its last update.
    removed: object = 0.0  # The size of what the constraint took off, in its last update.

    def __post_init__(self):
        self.value = np.array(self.value, np.float64)
        self.slots = [np.zeros_like(self.value) for _ in range(3)]
        self.average = np.array(self.value)
        self.clear_window()

    def as_matrix(self, values):
        """Returns the matrix, and a function that gives a matrix the variable's shape."""
        axes = self.fan_in_axes or tuple(range(values.ndim - 1))
        moved = np.moveaxis(values, axes, range(len(axes)))
        matrix = moved.reshape(np.prod(moved.shape[: len(axes)]), -1)
        return matrix, lambda x: np.moveaxis(x.reshape(moved.shape), range(len(axes)), axes)

    def clear_window(self):
        self.accumulator = np.zeros_like(self.value)
        self.present = np.zeros(self.value.shape, bool)
        self.has_gradient = False


# From arXiv 2505.16932.
POLAR_EXPRESS = [
    (8.28721201814563, -23.595886519098837, 17.300387312530933),
    (4.107059111542203, -2.9478499167379106, 0.5448431082926601),
    (3.9486908534822946, -2.908902115962949, 0.5518191394370137),
    (3.3184196573706015, -2.488488024314874, 0.51004894012372),
    (2.300652019954817, -1.6689039845747493, 0.4188073119525673),
    (1.891301407787398, -1.2679958271945868, 0.37680408948524835),
    *[(1.875, -1.25, 0.375)] * 9,
]


def polar_express(values, steps):
    def quintic(s, row):
        return row[0] * s + row[1] * s**3 + row[2] * s**5

    skipped = max(5 - steps, 0)
    if skipped:  # The values are stretched to the range that the skipped steps would have left.
        values = values * (2 - functools.reduce(quintic, POLAR_EXPRESS[:skipped], 1e-3))
    for row in POLAR_EXPRESS[skipped:][:steps]:
        values = quintic(values / 1.03, row)
    return values


def penalty_gradient(w, l1, l2):
    return l1 * np.sign(w) + 2 * l2 * w


def norm(x):
    return np.sqrt(np.sum(np.square(x)))


def rms(x):
    return norm(x) / np.sqrt(max(np.size(x), 1))


@dataclass
class Oracle:
    """`rule` names one of the methods, such as `_adam`. Other names are the optimizers' own."""

    rule: str
    weights: list
    learning_rate: object  # A number, or a function of the micro-step.
    momentum: float = 0.0
    nesterov: bool = False
    beta_1: float = 0.9
    beta_2: float = 0.999
    epsilon: float = 1e-7
    beta_3: float = 0.9999
    alpha: float = 5.0
    amsgrad: bool = False
    decay_in_trust_ratio: bool = True
    trust_coefficient: float = 0.001
    rho: float = 0.9
    centered: bool = False
    initial_accumulator_value: float = 0.1
    learning_rate_power: float = -0.5
    l1_regularization_strength: float = 0.0
    l2_regularization_strength: float = 0.0
    l2_shrinkage_regularization_strength: float = 0.0
    beta: float = 0.0
    momentum_product: float = 1.0
    warmup_steps: int = 0
    warmed_rates: list = field(default_factory=list)
    mean_start: int = 0  # The first update in the schedule-free mean.
    beta_2_decay: float = -0.8
    epsilon_1: float = 1e-30
    epsilon_2: float = 1e-3
    clip_threshold: float = 1.0
    relative_step: bool = True
    adam_beta_1: float = 0.9
    adam_beta_2: float = 0.999
    adam_weight_decay: float | None = 0.004
    adam_lr_ratio: float = 1.0
    muon_a: float = 3.4445
    muon_b: float = -4.7750
    muon_c: float = 2.0315
    ns_steps: int = 5
    rms_rate: float | None = 0.2
    lazy: bool = False
    weight_decay: float | None = None
    regularizer: tuple | None = None
    decay_regularized: bool = False
    clipvalue: float | None = None
    clipnorm: float | None = None
    global_clipnorm: float | None = None
    use_ema: bool = False
    ema_momentum: float = 0.99
    ema_overwrite_frequency: int | None = None
    gradient_accumulation_steps: int | None = None
    accumulation_reduction: str = "mean"
    skip_nonfinite: bool = False
    micro_steps: int = 0
    counted: float = 0  # In this window.
    skipped_steps: int = 0
    grad_norm: float | None = None

    def __post_init__(self):
        for weight in self.weights:
            self.start_slots(weight)

    def start_slots(self, weight):
        shape = weight.value.shape
        if self.rule in ("adagrad", "ftrl"):
            weight.slots[0] = np.full(shape, self.initial_accumulator_value)
        elif self.rule == "row_scaled" and weight.orthogonalized:
            weight.slots[1] = np.ones(len(weight.as_matrix(weight.value)[0]))
        elif self.rule == "adafactor" and len(shape) >= 2:
            weight.slots[1:] = np.zeros(shape[:-1]), np.zeros(shape[:-2] + shape[-1:])

    @property
    def window(self):
        return self.gradient_accumulation_steps or 1

    @property
    def iterations(self):
        return self.micro_steps // self.window

    def apply(self, gradients, loss_scale=1.0, count=1):
        """One micro-step. `gradients` (arrays, Rows or None) are of the scaled loss, summed over
        the replicas, and without the layers' regularizers. A mean weighs them by `count`."""
        count = count if self.accumulation_reduction == "mean" else 1
        self.counted = count + (self.counted if self.micro_steps % self.window else 0)
        with np.errstate(all="ignore"):
            for weight, gradient in zip(self.weights, gradients, strict=True):
                self._accumulate(weight, gradient, loss_scale, count)
            if (self.micro_steps + 1) % self.window == 0:
                self._close_window(loss_scale)
            self.micro_steps += 1

    def replace(self, values):
        """Something else has assigned all weights."""
        self.mean_start = self.iterations
        for weight, value in zip(self.weights, values, strict=True):
            weight.value, weight.average = np.array(value, np.float64), np.array(value, np.float64)
            if self.rule == "schedule_free_adamw":
                weight.slots[0] = np.array(weight.value)

    def _accumulate(self, weight, gradient, loss_scale, count):
        if gradient is None:
            return
        weight.has_gradient = True
        if isinstance(gradient, Rows) and self.lazy and weight.regularizer is None:
            weight.present[np.asarray(gradient.indices, np.int64)] = True
        else:
            weight.present[...] = True
        if isinstance(gradient, Rows):
            gradient = gradient.dense(weight.value.shape)
        weight.accumulator += count * np.asarray(gradient, np.float64)
        if weight.regularizer:
            penalty = penalty_gradient(weight.value, *weight.regularizer)
            weight.accumulator += count * loss_scale * penalty

    def _decays(self, weight):
        return weight.decays and (weight.regularizer is None or self.decay_regularized)

    def _close_window(self, loss_scale):
        updated = [weight for weight in self.weights if weight.has_gradient]
        gradients = [self._unscaled(weight, loss_scale) for weight in updated]
        self.grad_norm = np.sqrt(sum(np.sum(np.square(g)) for g in gradients))
        norms = dict(zip(map(id, updated), map(norm, gradients), strict=True))
        self.grad_norms = [norms.get(id(weight), 0.0) for weight in self.weights]
        if self.skip_nonfinite and not all(np.isfinite(g).all() for g in gradients):
            self.skipped_steps += 1
            self.micro_steps -= self.window
        else:
            for weight, gradient in zip(updated, gradients, strict=True):
                self._update(weight, self._clipped(gradient))
            self.momentum_product *= self._nadam_momentum(self.iterations + 1)
            self.warmed_rates.append(self._warmed(self._rate()))
            if self.use_ema:
                self._average()
            frequency = self.use_ema and self.ema_overwrite_frequency
            is_overwritten = frequency and (self.iterations + 1) % frequency == 0
            for weight in self.weights:
                if weight.constraint and (weight.has_gradient or is_overwritten):
                    free, weight.value = weight.value, weight.constraint(weight.value)
                    weight.removed = np.abs(free - weight.value)
        for weight in self.weights:
            weight.clear_window()

    def _unscaled(self, weight, loss_scale):
        g = weight.accumulator / loss_scale
        if self.accumulation_reduction == "mean":
            g = g / self.counted
        if self.regularizer and self._decays(weight):
            penalty = penalty_gradient(weight.value, *self.regularizer)
            g = g + weight.present * weight.decay_scale * penalty
        return g

    def _clipped(self, g):
        if self.clipvalue:
            return np.clip(g, -self.clipvalue, self.clipvalue)
        if self.clipnorm and self.clipnorm < np.inf:
            return g * self.clipnorm / max(norm(g), self.clipnorm)
        if self.global_clipnorm and self.global_clipnorm < np.inf:
            return g * self.global_clipnorm / max(self.grad_norm, self.global_clipnorm)
        return g

    def _rate(self):
        rate = self.learning_rate
        return float(rate(self.micro_steps)) if callable(rate) else rate

    def _update(self, weight, g):
        rate = self._rate()
        left_to_adamw = self.rule == "muon" and not weight.orthogonalized
        decay = self.adam_weight_decay if left_to_adamw else self.weight_decay
        decay = (decay or 0.0) * weight.decay_scale if self._decays(weight) else 0.0
        value, slots = getattr(self, f"_{self.rule}")(weight, g, rate * weight.rate_scale, decay)
        weight.last_step = np.max(np.abs(value - weight.value), initial=0)
        if weight.rate_scale != 0:
            weight.value = np.where(weight.present, value, weight.value)
        for i, slot in enumerate(slots):
            weight.slots[i] = np.where(weight.present, slot, weight.slots[i]) if self.lazy else slot

    def _sgd(self, weight, g, rate, decay):
        w = weight.value * (1 - rate * decay)
        m = self.momentum * weight.slots[0] - rate * g
        return w + (self.momentum * m - rate * g if self.nesterov else m), [m]

    def _heavy_ball(self, weight, g, rate, decay):
        u = self.momentum * weight.slots[0] + g
        step = g + self.momentum * u if self.nesterov else u
        return weight.value * (1 - rate * decay) - rate * step, [u]

    def _direction(self, weight, g, rate, decay):
        u = self.momentum * weight.slots[0] + g
        return weight.value, [u, g + self.momentum * u if self.nesterov else u]

    def _moments(self, weight, g):
        m = self.beta_1 * weight.slots[0] + (1 - self.beta_1) * g
        v = self.beta_2 * weight.slots[1] + (1 - self.beta_2) * g * g
        t = self.iterations + 1
        return m, v, 1 - self.beta_1**t, 1 - self.beta_2**t

    def _adam(self, weight, g, rate, decay):
        m, v, correction_1, correction_2 = self._moments(weight, g)
        peak = np.maximum(weight.slots[2], v)
        denominator = np.sqrt(peak if self.amsgrad else v) + self.epsilon
        step = rate * np.sqrt(correction_2) / correction_1 * m / denominator
        return weight.value * (1 - rate * decay) - step, [m, v, peak]

    def _ademamix(self, weight, g, rate, decay):
        fast = self.beta_1 * weight.slots[0] + (1 - self.beta_1) * g
        slow = self.beta_3 * weight.slots[1] + (1 - self.beta_3) * g
        second = self.beta_2 * weight.slots[2] + (1 - self.beta_2) * g * g
        t = self.iterations + 1
        root = np.sqrt(second / (1 - self.beta_2**t)) + self.epsilon
        step = (fast / (1 - self.beta_1**t) + self.alpha * slow) / root + decay * weight.value
        return weight.value - rate * step, [fast, slow, second]

    def _lamb(self, weight, g, rate, decay):
        m, v, correction_1, correction_2 = self._moments(weight, g)
        w = weight.value if self.decay_in_trust_ratio else weight.value * (1 - rate * decay)

        def direction(m, v):
            d = (m / correction_1) / (np.sqrt(v / correction_2) + self.epsilon)
            return d + decay * w if self.decay_in_trust_ratio else d

        # A lazy step does not visit the absent rows, so its trust ratio cannot count them.
        w_norm, d_norm = norm(w * weight.present), norm(direction(m, v) * weight.present)
        trust = w_norm / d_norm if weight.adapts and w_norm > 0 and d_norm > 0 else 1.0
        d = direction(weight.stored_slots.get(0, m), weight.stored_slots.get(1, v))
        return w - rate * trust * d, [m, v]

    def _lars(self, weight, g, rate, decay):
        w, w_norm, trust = weight.value, norm(weight.value * weight.present), 1.0
        if weight.adapts and w_norm > 0 and norm(g) > 0:
            trust = self.trust_coefficient * w_norm / (norm(g) + decay * w_norm + self.epsilon)
        s = rate * trust * (g + decay * w)
        v = self.momentum * weight.slots[0] + s
        return w - (s + self.momentum * v if self.nesterov else v), [v]

    def _lion(self, weight, g, rate, decay):
        m = weight.slots[0]
        direction = np.sign(self.beta_1 * m + (1 - self.beta_1) * g)
        w = weight.value * (1 - rate * decay) - rate * direction
        return w, [self.beta_2 * m + (1 - self.beta_2) * g]

    def _rmsprop(self, weight, g, rate, decay):
        v = self.rho * weight.slots[0] + (1 - self.rho) * g * g
        mean = self.rho * weight.slots[2 if self.momentum else 1] + (1 - self.rho) * g
        variance = v - mean**2 if self.centered else v
        m = self.momentum * weight.slots[1] + rate * g / np.sqrt(variance + self.epsilon)
        slots = [v, *[m] * bool(self.momentum), *[mean] * self.centered]
        return weight.value * (1 - rate * decay) - m, slots

    def _adadelta(self, weight, g, rate, decay):
        squares = self.rho * weight.slots[0] + (1 - self.rho) * g * g
        step = g * np.sqrt((weight.slots[1] + self.epsilon) / (squares + self.epsilon))
        steps = self.rho * weight.slots[1] + (1 - self.rho) * step * step
        return weight.value * (1 - rate * decay) - rate * step, [squares, steps]

    def _adagrad(self, weight, g, rate, decay):
        n = weight.slots[0] + g * g
        return weight.value * (1 - rate * decay) - rate * g / np.sqrt(n + self.epsilon), [n]

    def _adamax(self, weight, g, rate, decay):
        m, _, correction, _ = self._moments(weight, g)
        u = np.maximum(self.beta_2 * weight.slots[1], np.abs(g))
        step = rate * m / correction / (u + self.epsilon)
        return weight.value * (1 - rate * decay) - step, [m, u]

    def _ftrl(self, weight, g, rate, decay):
        w, n = weight.value * (1 - rate * decay), weight.slots[0] + g * g
        before, after = weight.slots[0] ** -self.learning_rate_power, n**-self.learning_rate_power
        if rate == 0:
            return w, [n, weight.slots[1] * np.where(before == 0, 1, after / before)]
        shrunk = g + 2 * self.l2_shrinkage_regularization_strength * w
        z = weight.slots[1] + shrunk - (after - before) / rate * w
        excess = np.sign(z) * np.maximum(np.abs(z) - self.l1_regularization_strength, 0)
        quadratic = (after + self.beta) / rate + 2 * self.l2_regularization_strength
        return np.where(quadratic == 0, 0, -excess / quadratic), [n, z]

    def _nadam_momentum(self, t):
        return self.beta_1 * (1 - 0.5 * 0.96**t)

    def _nadam(self, weight, g, rate, decay):
        m, v, _, correction = self._moments(weight, g)
        now, then = (self._nadam_momentum(self.iterations + i) for i in (1, 2))
        product = self.momentum_product * now
        ahead = then * m / (1 - product * then) + (1 - now) * g / (1 - product)
        step = rate * ahead / (np.sqrt(v / correction) + self.epsilon)
        return weight.value * (1 - rate * decay) - step, [m, v]

    def _schedule_free_adamw(self, weight, g, rate, decay):
        _, v, _, correction = self._moments(weight, g)
        beta = self.beta_1
        z = np.where((weight.slots[0] == 0) & (weight.slots[1] == 0), weight.value, weight.slots[0])
        x = (weight.value - (1 - beta) * z) / beta
        direction = g / (np.sqrt(v / correction) + self.epsilon) + decay * weight.value
        z = (weight.constraint or np.array)(z - self._warmed(rate) * direction)
        return (1 - beta) * z + beta * (x + (z - x) * self.share), [z, v]

    def _warmed(self, rate):
        return (
            rate * min((self.iterations + 1) / self.warmup_steps, 1) if self.warmup_steps else rate
        )

    @property
    def share(self):
        """Of the next update in the schedule-free mean."""
        rates = [*self.warmed_rates, self._warmed(self._rate())]
        weights = np.maximum.accumulate(rates)[self.mean_start :] ** 2
        return weights[-1] / weights.sum() if weights.any() else 1.0

    def _adafactor(self, weight, g, rate, decay):
        t, w, squares = self.iterations + 1, weight.value * (1 - rate * decay), g * g
        if w.size == 0:
            return w, []

        def advanced(slot, square):
            return weight.slots[slot] + t**self.beta_2_decay * (square - weight.slots[slot])

        squares = squares + self.epsilon_1
        if w.ndim < 2:
            slots = [advanced(0, squares)]
        else:
            r, c = advanced(1, squares.mean(-1)), advanced(2, squares.mean(-2))
            slots = [(r / r.mean(-1, keepdims=True))[..., None] * c[..., None, :], r, c]
        stored = weight.stored_slots.get(0, slots[0])
        u = g / np.sqrt(slots[0] if w.ndim < 2 else stored)
        size = max(self.epsilon_2, rms(w)) * (min(rate, t**-0.5) if self.relative_step else rate)
        size /= max(1, rms(u) / self.clip_threshold)
        return w - size * g / np.sqrt(stored), slots

    def _muon(self, weight, g, rate, decay):
        w, t = weight.value * (1 - rate * decay), self.iterations + 1
        if not weight.orthogonalized:
            m = self.adam_beta_1 * weight.slots[0] + (1 - self.adam_beta_1) * g
            v = self.adam_beta_2 * weight.slots[1] + (1 - self.adam_beta_2) * g * g
            size = np.sqrt(1 - self.adam_beta_2**t) / (1 - self.adam_beta_1**t)
            return w - rate * self.adam_lr_ratio * size * m / (np.sqrt(v) + self.epsilon), [m, v]
        m = self.momentum * weight.slots[0] + g
        x = g + self.momentum * m if self.nesterov else m
        if not np.isfinite(x).all():
            return w * np.nan, [m]
        # Newton-Schulz is a polynomial of the singular values.
        left, s, right = np.linalg.svd(x / (norm(x) + 1e-7), full_matrices=False)
        for _ in range(self.ns_steps):
            s = self.muon_a * s + self.muon_b * s**3 + self.muon_c * s**5
        size = 1 if self.rms_rate is None else self.rms_rate * np.sqrt(max(w.shape))
        return w - rate * size * (left * s) @ right, [m]

    def _layer_muon(self, weight, g, rate, decay):
        if not weight.orthogonalized:
            return self._adam(weight, g, rate, decay)
        w, m = weight.value * (1 - rate * decay), self.momentum * weight.slots[0] + g
        x, as_variable = weight.as_matrix(g + self.momentum * m if self.nesterov else m)
        if not np.isfinite(x).all():
            return w * np.nan, [m]
        left, s, right = np.linalg.svd(x / (norm(x) + 1e-7), full_matrices=False)
        x = 0.2 * np.sqrt(max(x.shape)) * (left * polar_express(s, self.ns_steps)) @ right
        return w - rate * as_variable(x), [m]

    def _row_scaled(self, weight, g, rate, decay):
        if not weight.orthogonalized:
            return self._adam(weight, g, rate, decay)
        m, (g, as_variable) = self.beta_1 * weight.slots[0] + g, weight.as_matrix(g)
        rows = self.rho * weight.slots[1] + (1 - self.rho) * np.mean(g * g, 1)
        u = as_variable(weight.as_matrix(m)[0] / np.sqrt(rows)[:, None])
        return weight.value * (1 - rate * decay) - rate * u / (1 + norm(u)), [m, rows]

    def _cautious(self, weight, g, rate, decay):
        m, v, correction_1, correction_2 = self._moments(weight, g)
        u = m / correction_1 / (np.sqrt(v / correction_2) + self.epsilon)
        mask = u * g > 0
        step = rate * g.size / (mask.sum() + 1) * mask * u
        return weight.value * (1 - rate * decay) - step, [m, v]

    def _average(self):
        t = self.iterations + 1
        momentum = 0.0 if t == 1 else self.ema_momentum
        for weight in self.weights:
            weight.average = momentum * weight.average + (1 - momentum) * weight.value
            if self.ema_overwrite_frequency and t % self.ema_overwrite_frequency == 0:
                weight.value = np.array(weight.average)
