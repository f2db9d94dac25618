"""Trains a case on a backend and on the oracle, and compares them after every micro-step."""

import zlib

import numpy as np

from tests.gpu_check import abi
from tests.oracle import Oracle, Rows, Weight

# Of the largest value of its kind: some twenty roundings to float32.
TOLERANCE = 2e-6


class MismatchError(AssertionError):
    pass


def narrowed(values, dtype):
    values = np.array(values, np.float32)
    if dtype != abi.BFLOAT16:
        return values.astype(dtype)
    bits = values.view(np.uint32).astype(np.uint64)
    return np.array((bits + 0x7FFF + (bits >> 16) % 2) >> 16, abi.BFLOAT16)


def widened(array):
    if array.dtype == abi.BFLOAT16:
        array = np.array(array.astype(np.uint32) << 16).view(np.float32)
    return array.astype(np.float64)


def bits_of(arrays):
    """As bytes, in which any NaN equals any other: each kind of processor makes its own."""
    return b"".join(_with_one_nan(array).tobytes() for array in arrays)


def _with_one_nan(array):
    if array.dtype not in (np.float32, np.float16, abi.BFLOAT16):
        return array
    return np.where(np.isnan(widened(array)), narrowed(np.nan, array.dtype), array)


def check_case(case, backend):
    """Raises MismatchError, or returns all that the backend computed, as bytes."""
    training = _Training(case, backend)
    for micro_step in range(case.micro_steps):
        training.advance(micro_step)
    return bits_of(array for state in training.states for array in state.values())


def check_same_bits(case, backend, other):
    if check_case(case, backend) != check_case(case, other):
        raise MismatchError(f"{case.name}: both runs match the oracle, but their bits differ")


def takes_no_norm(case):
    """Only the order of a sum differs from one backend to another."""
    clips = {"clipnorm", "global_clipnorm"} & set(case.options)
    return not clips and case.options["rule"] not in ("lamb", "lars", "adafactor")


def _rule_of(oracle, variable):
    """The kernels' name for the rule."""
    if oracle.rule == "sgd" and oracle.momentum:
        return "momentum"
    if oracle.rule == "adam" and oracle.amsgrad:
        return "amsgrad"
    if oracle.rule == "rmsprop":
        return "centered_" * oracle.centered + "rmsprop" + "_momentum" * bool(oracle.momentum)
    if oracle.rule == "adafactor" and len(variable.shape) >= 2:
        return "factored_adafactor"
    return "muon_adamw" if oracle.rule == "muon" else oracle.rule


def _weight_of(state):
    """A master counts wherever it rounds to the weight."""
    weight = widened(state["weight"])
    if "master" not in state:
        return weight
    agrees = widened(narrowed(state["master"], state["weight"].dtype)) == weight
    return np.where(agrees, state["master"], weight)


class _Training:
    def __init__(self, case, backend):
        self.case, self.backend = case, backend
        self.random = np.random.default_rng(zlib.crc32(case.name.encode()))
        self.oracle = oracle = Oracle(weights=[], **case.options)
        self.rules = [_rule_of(oracle, variable) for variable in case.variables]
        self.clip = next((i for i, name in enumerate(abi.CLIPS) if name in case.options), 0)
        self.states = [self._new_state(variable) for variable in case.variables]
        for variable, state, rule in zip(case.variables, self.states, self.rules, strict=True):
            weight = Weight(_weight_of(state), variable.penalty, variable.decays, variable.adapts)
            weight.rate_scale, weight.decay_scale = variable.scales
            weight.average = np.zeros_like(weight.value)  # As the bare kernels get it.
            oracle.start_slots(weight)
            oracle.weights.append(weight)
            for i in range(backend.library.rule(rule).slots):
                state[abi.SLOTS[i]] = np.array(weight.slots[i], np.float32)

    def advance(self, micro_step):
        oracle, count = self.oracle, len(self.states)
        drawn = [self._draw_gradient(micro_step, i) for i in range(count)]
        tensors, gradients = [each[0] for each in drawn], [each[1] for each in drawn]
        active = [gradient is not None for gradient in gradients]
        if oracle.window > 1:
            for part in self._by_rule([i for i in range(count) if active[i]]):
                square_sum = self._run(abi.ACCUMULATE, part, tensors, active)
                self._expect(micro_step, "an accumulation's square_sum", square_sum, 0.0, 0.0)
            active = [active[i] or oracle.weights[i].has_gradient for i in range(count)]
            tensors = [self._tensor(i, abi.ACCUMULATED) for i in range(count)]

        calls = np.array_split(range(count), self.case.calls)
        parts = [part for indices in calls for part in self._by_rule(indices)]
        measures = oracle.skip_nonfinite or abi.CLIPS[self.clip] in ("clipnorm", "global_clipnorm")
        frozen = [i for i, each in enumerate(self.case.variables) if each.scales[0] == 0]
        before, given = self._weight_bits(frozen), None
        if len(parts) > 1 and measures:
            given = sum(self._run(abi.MEASURE, part, tensors, active) for part in parts)
        square_sums = [self._run(abi.UPDATE, part, tensors, active, given) for part in parts]

        closes = (oracle.micro_steps + 1) % oracle.window == 0
        oracle.apply(gradients, self.case.loss_scale)
        expected = oracle.grad_norm**2 if closes and measures else 0.0
        for square_sum in square_sums:
            if np.isfinite(expected) or np.isfinite(square_sum):
                self._expect(micro_step, "square_sum", square_sum, expected, expected)
        self._compare_state(micro_step)
        if not oracle.ema_overwrite_frequency and self._weight_bits(frozen) != before:
            raise MismatchError(f"{self.case.name}: a weight with a rate scale of 0 changed")

    def _weight_bits(self, indices):
        states = [self.states[i] for i in indices]
        return [s[name].tobytes() for s in states for name in ("weight", "master") if name in s]

    def _by_rule(self, indices):
        rules = dict.fromkeys(self.rules[i] for i in indices)
        return [[i for i in indices if self.rules[i] == rule] for rule in rules]

    def _settings(self, rule):
        oracle = self.oracle
        l1, l2 = oracle.regularizer or (0, 0)
        decay = oracle.adam_weight_decay if rule == "muon_adamw" else oracle.weight_decay
        limit = self.case.options.get(abi.CLIPS[self.clip], 0)
        values = vars(oracle) | {
            "weight_decay": decay or 0,
            "clip_limit": limit,
            "l1": l1,
            "l2": l2,
            "share": oracle.share,
            "averaged": 0,
        }
        return np.array([values[name] for name in self.backend.library.setting_names(rule)], float)

    def _is_lazy(self, variable):
        has_rows = {"sparse", "empty", "stray", "padded"} & set(variable.gradients)
        return self.oracle.lazy and has_rows and not variable.penalty

    def _new_state(self, variable):
        values = np.array(self.random.standard_normal(variable.shape), np.float32)
        state = {"weight": narrowed(values, variable.dtype)}
        if variable.dtype != np.float32:
            # Half of it is stale, as after an assignment to the weight.
            state["master"] = np.where(self.random.random(variable.shape) < 0.5, values, 9)
        names = ["average"] * self.oracle.use_ema
        if self.oracle.window > 1:
            state["accumulator"] = np.zeros(variable.shape, variable.accumulator_dtype)
            if self._is_lazy(variable):
                state["marks"] = np.zeros(variable.shape[0], bool)
        return state | {name: np.zeros(variable.shape, np.float32) for name in names}

    def _draw_gradient(self, micro_step, index):
        """The kernels' tensor, and the oracle's gradient."""
        variable = self.case.variables[index]
        kind = variable.gradients[micro_step % len(variable.gradients)]
        if kind == "none":
            return self._tensor(index, abi.ABSENT), None
        if kind == "zero":
            return self._tensor(index, abi.ZERO), np.zeros(variable.shape)
        if kind in ("dense", "inactive"):
            values = self._draw_values(micro_step, index, variable.shape)
            tensor = self._tensor(index, abi.DENSE, gradient=values)
            return tensor, widened(values) if kind == "dense" else None

        row_count = variable.shape[0]
        rows = self.random.integers(row_count, size=0 if kind == "empty" else row_count + 2)
        if kind == "stray":
            rows = np.append(rows, [-(2**40), -1, row_count, 2**40, abi.NO_ROW, abi.NO_ROW])
        if kind == "padded":
            rows = np.append(rows, np.repeat([1, 2, 3, 4], [2200, 31, 70, 1100]))
        rows = np.sort(rows)
        values = self._draw_values(micro_step, index, (len(rows), *variable.shape[1:]))
        valid = (rows >= 0) & (rows < row_count)
        sent = valid | (rows == abi.NO_ROW) | self.backend.ignores_stray_rows
        tensor = self._tensor(index, abi.SPARSE, gradient=values[sent], rows=rows[sent])
        return tensor, Rows(rows[valid], widened(values[valid]))

    def _draw_values(self, micro_step, index, shape):
        case, variable = self.case, self.case.variables[index]
        values = np.array(self.random.standard_normal(shape) * variable.scale * case.loss_scale)
        if variable.exact:
            values = np.round(values * 8) / 8
        if case.poison and case.poison[:2] == (micro_step, index):
            values.flat[-1] = case.poison[2]
        return narrowed(values, variable.gradient_dtype or variable.dtype)

    def _tensor(self, index, source, **gradient):
        variable, flags = self.case.variables[index], 0
        if variable.penalty and source not in (abi.ABSENT, abi.ACCUMULATED):
            flags |= abi.PENALIZED
        if not variable.penalty:
            flags |= abi.DECAYED | (abi.REGULARIZED if self.oracle.regularizer else 0)
        if self._is_lazy(variable) and source in (abi.SPARSE, abi.ACCUMULATED):
            flags |= abi.LAZY
        return abi.Tensor(source, flags, self.states[index] | gradient, variable.shifted)

    def _run(self, stage, indices, tensors, active, given=None):
        oracle, scale, rule = self.oracle, self.case.loss_scale, self.rules[indices[0]]
        variables = [self.case.variables[i] for i in indices]
        divisor = scale * (oracle.window if oracle.accumulation_reduction == "mean" else 1)
        inputs = {
            "micro_step": np.array(oracle.micro_steps, np.int64),
            "learning_rate": np.array(oracle.learning_rate, np.float32),
            "divisor": np.array(1 if stage == abi.ACCUMULATE else divisor, np.float32),
            "settings": self._settings(rule),
        }
        # What no tensor needs stays null.
        if any(each.penalty for each in variables):
            penalties = [each.penalty or (np.nan, np.nan) for each in variables]
            inputs["penalties"] = np.array(penalties, np.float32) * np.float32(scale)
        if not all(each.decays and each.adapts for each in variables):
            inputs["exclusions"] = ~np.array([(each.decays, each.adapts) for each in variables])
        if not all(active[i] or tensors[i].source == abi.ABSENT for i in indices):
            inputs["active"] = np.array([active[i] for i in indices])
        if any(each.scales != (1, 1) for each in variables):
            inputs["scales"] = np.array([each.scales for each in variables], np.float64)
        if given is not None:
            inputs["given_square_sum"] = np.array(given, np.float64)
        call = abi.Call(stage, rule, inputs, [tensors[i] for i in indices], self.clip)
        call.skip_nonfinite, call.window = oracle.skip_nonfinite, oracle.window
        call.ema_overwrite_frequency = oracle.ema_overwrite_frequency or 0
        return self.backend.run(call)

    def _compare_state(self, micro_step):
        pairs = {}
        for index, (state, weight) in enumerate(zip(self.states, self.oracle.weights, strict=True)):
            expected = {"weight": weight.value, "average": weight.average}
            expected |= {"accumulator": weight.accumulator}
            expected |= dict(zip(abi.SLOTS, weight.slots, strict=True))
            if "marks" in state:
                expected["marks"] = weight.present.reshape(len(weight.present), -1).any(axis=1)
            for name in set(state) - {"master"}:
                actual = _weight_of(state) if name == "weight" else widened(state[name])
                pairs.setdefault(name, []).append((index, actual, expected[name]))
        for name, entries in sorted(pairs.items()):
            scale = max(np.abs(each[2][np.isfinite(each[2])]).max(initial=0) for each in entries)
            for index, actual, expected in entries:
                self._expect(micro_step, f"{name} of variable {index}", actual, expected, scale)

    def _expect(self, micro_step, what, actual, expected, scale):
        actual, expected = (np.ravel(each).astype(np.float64) for each in (actual, expected))
        bound = TOLERANCE * scale if np.isfinite(scale) else 0
        wrong = np.flatnonzero(~np.isclose(actual, expected, rtol=0, atol=bound, equal_nan=True))
        if wrong.size:
            raise MismatchError(
                f"{self.case.name}, micro-step {micro_step}: {what} differs from the oracle in "
                f"{wrong.size} of {actual.size} places. At {wrong[0]} it is "
                f"{actual[wrong[0]]:.9g} and not {expected[wrong[0]]:.9g}."
            )
