"""Every pair of what can happen around `fit` meets in some case, which must match the oracle.

The model is linear, so a batch's gradient is the mean of its samples.
"""

import contextlib
import random

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import devices, oracle
from tests.helpers import assert_close, assert_same_bits, compile_options, copies
from tests.pairwise import pairwise_cases

SHAPES = {"matrix": (4, 3), "vector": (5,)}
BATCH, STEPS, RATE = 2, 4, 0.0625
MASK = np.float32(np.arange(12).reshape(4, 3) % 3 > 0)
CONSTRAINTS = {
    "free": None,
    "pruned": lambda weight: weight * MASK,
    "nonneg": lambda weight: (weight + abs(weight)) / 2,
}
# The class, the oracle's rule, the arguments of both, and more of the class's.
STATES = {
    "adam": (fo.FusedAdam, "adam", {"epsilon": 0.01, "global_clipnorm": 1.0}, {}),
    "ema": (fo.FusedAdam, "adam", {"epsilon": 0.01, "use_ema": True, "ema_momentum": 0.7}, {}),
    "schedulefree": (fo.FusedScheduleFreeAdamW, "schedule_free_adamw", {"epsilon": 0.01}, {}),
    # Linear in the gradients, so the replicas' mean is one device's run.
    "local": (fo.FusedSGD, "sgd", {"momentum": 0.5}, {"exchange": fo.LocalUpdates(3, 0, 1, 0)}),
}
STOPS = {
    "finished": (),
    "instep": ("on_train_batch_begin", "on_train_batch_end"),
    "invalidation": ("on_test_begin", "on_test_batch_end", "on_test_end"),
    "atepoch": ("on_epoch_begin", "on_epoch_end"),
}
FACTORS = {
    "state": list(STATES),
    "holder": ["compiled", "multi", "attributes"],
    "stop": list(STOPS),
    "between": ["kept", "replaced", "loaded", "swapped"],
    "fault": ["clean", "nan", "inf", "spike"],
    "constraint": list(CONSTRAINTS),
    "window": ["nowindow", "window"],
    "scale": ["unscaled", "scaled"],
    "monitor": ["unmonitored", "totals", "records"],
    "mode": ["graph", "xla"],
    "strategy": ["alone", "mirrored", "second"],
}


class Linear(keras.Model):
    def __init__(self, constraint=None, **options):
        super().__init__(autocast=False, **options)
        self.matrix, self.vector = (
            self.add_weight(shape, "ones", autocast=False, name=name)
            for name, shape in SHAPES.items()
        )
        self.matrix.constraint, self.built = constraint, True

    def call(self, x):
        weights = tf.concat([tf.reshape(self.matrix, [-1]), self.vector], 0)
        return tf.reduce_sum(x * weights, axis=1, keepdims=True)


class WithAttributes(Linear):
    def train_step(self, data):
        with tf.GradientTape(persistent=True) as tape:
            loss = self.compute_loss(*data, self(data[0]))
            scaled = [each.scale_loss(loss) for each in self.trainers]
        for optimizer, own, weight in zip(self.trainers, scaled, self.weights, strict=True):
            optimizer.apply(tape.gradient(own, [weight]), [weight])
        return {"loss": loss}


class Stop(keras.callbacks.Callback):
    """Counts the steps, and raises in a hook's call of that number."""

    def __init__(self, hook, number):
        super().__init__()
        self.steps, calls = 0, iter(range(number))

        def count(*_, **__):
            self.steps += 1

        def stop(*_, **__):
            earlier()
            if next(calls, None) is None:
                raise KeyboardInterrupt

        self.on_train_batch_end = count
        if hook:
            earlier = count if hook == "on_train_batch_end" else lambda: None
            setattr(self, hook, stop)


class Run:
    def __init__(self, case, strategy):
        self.case, self.chance = case, random.Random("-".join(case.values()))
        self.random = np.random.default_rng(self.chance.getrandbits(32))
        self.cls, self.rule, common, self.more = STATES[case["state"]]
        self.options = {"learning_rate": RATE, **common}
        self.options["gradient_accumulation_steps"] = 2 if case["window"] == "window" else None
        # A global clip skips by default.
        self.more = self.more | {"skip_nonfinite": None if case["state"] == "adam" else True}
        with strategy.scope() if strategy else contextlib.nullcontext():
            self.model, self.optimizers = self._compiled()
        self.monitor = fo.GradientMonitor(per_variable=case["monitor"] == "records")
        constraint = CONSTRAINTS[case["constraint"]]
        matrix, vector = self.model.get_weights()
        self.weights = [oracle.Weight(matrix, constraint=constraint), oracle.Weight(vector)]
        parts = [self.weights] if case["holder"] == "compiled" else [[w] for w in self.weights]
        self.oracles = [
            oracle.Oracle(self.rule, each, skip_nonfinite=True, **self.options) for each in parts
        ]

    def _compiled(self):
        case, is_scaled = self.case, self.case["scale"] == "scaled"
        holder, constraint = case["holder"], CONSTRAINTS[case["constraint"]]
        optimizers = [self.cls(**self.options, **self.more) for _ in range(2)]
        if holder == "attributes":
            model, compiled = WithAttributes(constraint), None
            model.trainers = [fo.LossScaleOptimizer(e) if is_scaled else e for e in optimizers]
        else:
            model = Linear(constraint, dtype="mixed_float16" if is_scaled else "float32")
            compiled = optimizers[0]
            if holder == "multi":
                parts = keras.optimizers.OptimizerMap(optimizers[0], {".*vector": optimizers[1]})
                compiled = keras.optimizers.MultiOptimizer(parts)
        model.set_weights(self._drawn_weights())
        model.compile(compiled, lambda _, y: y[:, 0], **compile_options(case["mode"]))
        return model, optimizers[:1] if holder == "compiled" else optimizers

    def _drawn_weights(self):
        matrix, vector = (self.random.integers(1, 9, shape) / 8 for shape in SHAPES.values())
        return [np.float32(matrix * MASK), np.float32(vector)]

    def fit(self, epochs, hooks=(), fault="clean"):
        x = np.float32(self.random.integers(-32, 33, (STEPS * BATCH, 17)) / 8)
        if value := {"nan": np.nan, "inf": np.inf, "spike": 256}.get(fault):
            x[self.chance.randrange(len(x))] = value
        hook = self.chance.choice(hooks) if hooks else None
        stop = Stop(hook, self.chance.randrange(2, 7) if "train_batch" in str(hook) else 1)
        averages = self.case["state"] == "ema" and self.case["holder"] != "attributes"
        callbacks = [fo.SwapEMAWeights(swap_on_epoch=True), stop] if averages else [stop]
        callbacks += [self.monitor] * (self.case["monitor"] != "unmonitored")
        options = {"validation_data": (x[:2], x[:2]), "shuffle": False, "verbose": 0}
        with pytest.raises(KeyboardInterrupt) if hook else contextlib.nullcontext():
            self.model.fit(x, x, BATCH, epochs, callbacks=callbacks, **options)
        for batch in np.split(np.tile(x, (epochs, 1)), STEPS * epochs)[: stop.steps]:
            self._apply(np.float64(batch).mean(axis=0))
        # Keras's callback keeps the averages from the end of the last epoch on.
        is_over = not hook or (hook == "on_epoch_end" and stop.steps == epochs * STEPS)
        for weight in self.weights if averages and is_over else ():
            weight.value = (weight.constraint or np.array)(weight.average)

    def _apply(self, gradient):
        gradients = [gradient[:12].reshape(SHAPES["matrix"]), gradient[12:]]
        # A scale around several optimizers leaves out the micro-step, and not the whole window.
        is_around_parts = self.case["holder"] == "multi" and self.case["scale"] == "scaled"
        for each in self.oracles:
            own = [gradients.pop(0) for _ in each.weights]
            if is_around_parts and not np.isfinite(gradient).all():
                each.skipped_steps += 1
            else:
                each.apply(own)

    def change_weights(self, path):
        between, weights = self.case["between"], self._drawn_weights()
        if between == "swapped":
            present = self.model.get_weights()
            self.model.set_weights(weights)
            self.model.set_weights(present)
        elif between == "replaced":
            self.model.set_weights(weights)
        elif between == "loaded":
            other = Linear()
            other.set_weights(weights)
            other.save_weights(path)
            self.model.load_weights(path)
        for each in self.oracles if between in ("replaced", "loaded") else ():
            each.replace([weights.pop(0) for _ in each.weights])

    def compare(self):
        for optimizer, expected in zip(self.optimizers, self.oracles, strict=True):
            assert int(tf.convert_to_tensor(optimizer.iterations)) == expected.iterations
            assert int(optimizer.skipped_steps) == expected.skipped_steps
        wanted = [each.value for each in self.weights]
        if self.case["state"] == "schedulefree":
            wanted = [(each.value - 0.1 * each.slots[0]) / 0.9 for each in self.weights]
        assert_close(self.model.weights, wanted)
        # With local updates, the monitor has the first replica's own gradients.
        is_local = self.case["state"] == "local" and self.case["strategy"] != "alone"
        if self.case["monitor"] == "records" and not is_local:
            norms = [self.monitor.history[w.path]["grad_norm"][-1] for w in self.model.weights]
            assert_close(norms, [norm for each in self.oracles for norm in each.grad_norms])

    def require_equal_replicas(self):
        for weight in self.model.weights:
            first, *others = copies(weight)
            assert_same_bits(others, [first] * len(others))


def exists(case):
    return (case.get("state"), case.get("constraint")) != ("local", "nonneg")


@pytest.mark.sweep(1)
@pytest.mark.filterwarnings("ignore:.*has skipped an update", "ignore:Skipping")
@pytest.mark.parametrize(
    "case", pairwise_cases(FACTORS, exists), ids=lambda case: "-".join(case.values())
)
def test_matches_the_oracle(case, mirrored, tmp_path):
    strategy = None if case["strategy"] == "alone" else mirrored
    if case["strategy"] == "second":
        mirrored.reduce("SUM", mirrored.run(lambda: tf.zeros([3], tf.int64)), axis=None)
        strategy = tf.distribute.MirroredStrategy([devices.FIRST, devices.SECOND])
    run = Run(case, strategy)
    run.fit(2, STOPS[case["stop"]], case["fault"])
    run.require_equal_replicas()
    run.change_weights(tmp_path / "other.weights.h5")
    run.fit(1)
    run.require_equal_replicas()
    run.compare()
