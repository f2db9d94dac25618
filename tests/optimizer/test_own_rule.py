"""A rule of the user's own. test_combinations.py takes AdEMAMix through every pair of features."""

import gc
import inspect
import weakref

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from examples.ademamix import AdEMAMix
from tests.helpers import (
    assert_close,
    assert_same_bits,
    fit,
    regression_data,
    rows,
    small_model,
    stepper,
)
from tf_fusedopt._backends.formats import Format


def rule_with(formula, slots=None, defaults=None):
    slots = {"m": fo.Slot()} if slots is None else slots
    members = {"slots": slots, "defaults": defaults or {}, "formula": staticmethod(formula)}
    return type("Mine", (fo.ElementwiseOptimizer,), members)


def momentum(step):
    step.slots["m"] += step.gradient
    return step.weight - step.rate * step.slots["m"]


def test_ademamix_follows_the_papers_algorithm(mode):
    """Algorithm 1, in float64, with its schedules for alpha and beta_3."""
    steps, rate, decay, (b1, b2, b3), alpha = 40, 0.01, 0.1, (0.9, 0.999, 0.9999), 8.0

    def beta_3_at(t, exp=np.exp):
        mixed = (1 - t / steps) * np.log(b3) + t / steps * np.log(b1)
        return exp(np.log(b1) * np.log(b3) / mixed)

    class Warming(keras.optimizers.schedules.LearningRateSchedule):
        def __init__(self, at):
            self.at = at

        def __call__(self, step):
            return self.at(tf.cast(step, tf.float64) + 1)

    random = np.random.default_rng(0)
    theta, m1, m2, nu = np.float64(np.float32(random.normal(size=50))), 0, 0, 0
    weight = keras.Variable(np.float32(theta))
    schedules = {"beta_3": lambda t: beta_3_at(t, tf.exp), "alpha": lambda t: alpha * t / steps}
    optimizer = AdEMAMix(rate, weight_decay=decay, **{n: Warming(f) for n, f in schedules.items()})
    step = stepper(optimizer, [weight], mode)
    for t in range(1, steps + 1):
        g = np.float64(np.float32(random.normal(size=50)))
        m1, m2 = b1 * m1 + (1 - b1) * g, beta_3_at(t) * m2 + (1 - beta_3_at(t)) * g
        nu = b2 * nu + (1 - b2) * g**2
        mixed = m1 / (1 - b1**t) + alpha * t / steps * m2
        theta = theta - rate * (mixed / (np.sqrt(nu / (1 - b2**t)) + 1e-8) + decay * theta)
        step(g)
    assert_close([weight, *optimizer.variables[2:]], [theta, m1, m2, nu])


def test_xla_fuses_it_in_a_step_that_is_not_compiled():
    def compiled_calls(**options):
        weights, optimizer = [tf.Variable(tf.ones([4, 2])) for _ in range(3)], AdEMAMix(**options)
        gradients = [tf.ones([4, 2]), tf.ones([4, 2]), rows([1], [[1, 1]])]
        graph = (
            tf.function(lambda: optimizer.apply(gradients, weights)).get_concrete_function().graph
        )
        calls = [op for op in graph.get_operations() if "_XlaMustCompile" in op.node_def.attr]
        return len(calls), sum(op.type == "Sqrt" for op in graph.get_operations())

    assert compiled_calls() == (1, 0)
    assert compiled_calls(lazy=True) == (1, 1)
    assert compiled_calls(implementation="portable") == (0, 3)
    with pytest.raises(RuntimeError, match="AdEMAMix, which has no kernel"):
        compiled_calls(implementation="native")


def test_equal_traces_share_a_program_that_holds_no_variable():
    """XLA compiles once for each name, and never frees a program."""
    factor = 2.0

    def formula(step):
        step.slots["m"] += step.gradient
        return step.weight - step.rate * step.slots["m"] * factor

    def stepped():
        weights = [tf.Variable(tf.zeros(2)) for _ in range(3)]
        optimizer = rule_with(formula)(1.0, state_dtype="bfloat16")
        optimizer.add_group(weights[1:2], learning_rate_scale=3.0)
        step = tf.function(lambda: optimizer.apply([tf.ones(2)] * 3, weights))
        step()
        assert_close(weights, [[-factor * scale] * 2 for scale in (1, 3, 1)])
        operations = step.get_concrete_function().graph.get_operations()
        names = {
            op.get_attr("f").name for op in operations if "_XlaMustCompile" in op.node_def.attr
        }
        return names, weakref.ref(weights[0].handle)

    (first, handle), (second, _) = stepped(), stepped()
    assert len(first) == 1
    assert second == first
    gc.collect()
    assert handle() is None
    factor = 5.0
    assert stepped()[0] != first


def test_the_constructor_and_the_config_follow_from_the_defaults(tmp_path):
    names = list(inspect.signature(AdEMAMix).parameters)
    assert names[:7] == ["learning_rate", *AdEMAMix.defaults, "weight_decay"]
    model = small_model()
    fit(model, AdEMAMix(0.01, 0.8, alpha=8, weight_decay=0.1, state_dtype="bfloat16"), "eager", 1)
    model.optimizer.alpha = 2.0
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.optimizer.beta_1, loaded.optimizer.alpha) == (0.8, 2.0)
    for each in (model, loaded):
        each.fit(*regression_data(), 16, verbose=0, shuffle=False)
    assert_same_bits(loaded.weights, model.weights)
    with pytest.raises(ValueError, match="`alpha` must be a finite number"):
        AdEMAMix(alpha="8")
    with pytest.raises(ValueError, match="alpah"):
        AdEMAMix(alpah=8)


def test_a_formula_gets_numbers_that_need_no_cast_and_round_last():
    def formula(step, beta, flag):
        assert {each.dtype for each in (beta, step.number, step.rate)} == {step.weight.dtype}
        assert flag is True
        step.slots["m"] = (1 - beta) * step.gradient + np.float32(0) * beta
        warm = keras.ops.minimum(step.number / 4, 1.0) * tf.sqrt(beta / beta)
        return keras.ops.where(
            step.number > 1, step.weight, step.weight - warm * tf.ones_like(step.weight)
        )

    for dtype in ("float32", "float64"):
        weight = keras.Variable([1.0], dtype=dtype)
        optimizer = rule_with(formula, None, {"beta": 0.9999, "flag": True})()
        optimizer.apply([tf.ones(1, dtype)], [weight])
        assert_close([weight, optimizer.variables[2] * 1e4], [[0.75], [1]], 1e-6)


def test_nothing_is_inferred_from_a_slots_name():
    def formula(step):
        step.slots.update({name: each - step.gradient for name, each in step.slots.items()})
        return step.weight * 0.5

    slots = {
        "velocity": fo.Slot(),
        "average": fo.Slot(narrow=False),
        "master": fo.Slot(False, "start"),
    }
    optimizer = rule_with(formula, slots, {"start": 3.0})(use_ema=True, state_dtype="int8")
    weight = keras.Variable(np.ones(4096), dtype="bfloat16")
    optimizer.apply([tf.ones(4096)], [weight])
    (own,) = optimizer._engine.state.replicas[0].parameters
    formats = [getattr(each, "format", None) for each in own.slots.values()]
    assert formats == [Format.SIGNED_BYTES, None, Format.UNSIGNED_BYTES]
    assert [float(each.numpy()[0]) for each in (*own.slots.values(), own.average)] == [
        -1,
        -1,
        2,
        0.5,
    ]


def test_a_rule_without_slots_reaches_the_absent_rows():
    table = tf.Variable(tf.ones([2, 1]))
    rule_with(lambda step: step.weight / 2 - step.gradient, {})().apply([rows([0], [[1]])], [table])
    assert_close([table], [[[-0.5], [0.5]]])


@pytest.mark.parametrize("name", ["formula", "slots", "defaults"])
def test_a_built_in_rule_refuses_what_its_kernel_would_ignore(name):
    with pytest.raises(TypeError, match=f"Other defines `{name}`, which only a subclass of"):
        type("Other", (fo.FusedLion,), {name: getattr(AdEMAMix, name)})()


def test_a_mixin_changes_the_formula_and_a_subclass_some_defaults():
    class Resting:
        @staticmethod
        def formula(step):
            step.slots["momentum"] = step.gradient
            return tf.nn.silu(step.weight)

    weight = tf.Variable([0.0])
    type("Mixed", (Resting, rule_with(momentum, {"momentum": fo.Slot()})), {})(1.0).apply(
        [tf.ones(1)], [weight]
    )
    assert_close([weight], [[0]])
    optimizer = type("Slower", (AdEMAMix,), {"defaults": {"alpha": 2.0}})(0.1, 0.8)
    assert (optimizer.alpha, optimizer.beta_1, optimizer.beta_2) == (2, 0.8, 0.999)


def test_a_flag_that_changes_is_checked_again():
    def formula(step, normalizes):
        return momentum(step) / (tf.norm(step.gradient) if normalizes else 1)

    weight, optimizer = tf.Variable([0.0]), rule_with(formula, None, {"normalizes": False})()
    optimizer.apply([tf.ones(1)], [weight])
    optimizer.normalizes = True
    with pytest.raises(ValueError, match="mixes elements"):
        optimizer.apply([tf.ones(1)], [weight])


def storing(value):
    return lambda step: (step.slots.update(m=value(step)), step.weight)[1]


FAULTS = {
    "forgets": (lambda step: step.weight - step.slots["m"], r"never assigns `step.slots\['m'\]`"),
    "reads": (
        storing(lambda step: step.slots["n"]),
        r"reads slot 'n', but `slots` declares \['m'\]",
    ),
    "writes": (lambda step: (step.slots.update(n=0), momentum(step))[1], "assigns slot 'n'"),
    "scalar": (storing(lambda step: step.rate), "slot 'm' must have the shape"),
    "axis": (lambda step: momentum(step)[None], "the new weight must have the shape"),
    "dtype": (
        storing(lambda step: step.gradient > 0),
        "slot 'm' must have the shape and the dtype",
    ),
    "nothing": (lambda step: (momentum(step), None)[1], "the new weight must .* but is None"),
    "norm": (lambda step: momentum(step) / tf.norm(step.gradient), "op Sum mixes elements"),
    "rare": (
        lambda step: tf.where(step.number > 1e9, tf.reduce_max(step.weight), momentum(step)),
        "Max mixes",
    ),
    "order": (lambda step: momentum(step)[::-1], "StridedSlice mixes"),
    "size": (
        lambda step: momentum(step) / tf.cast(tf.shape(step.weight)[0], "float32"),
        "variable's shape",
    ),
    "rank": (lambda step: momentum(step) * step.weight.shape.rank, "variable's shape"),
    "matrices": (
        lambda step: momentum(step) * float(len(step.weight.shape) > 1),
        "variable's shape",
    ),
    "swapped": (
        lambda step: (
            momentum(step) - (step.weight if step.weight.shape.rank > 1 else step.gradient)
        ),
        "variable's shape",
    ),
    "static": (
        lambda step: momentum(step) * (0.5 if step.weight.shape.num_elements() else 2),
        "variable's shape",
    ),
    "cond": (
        lambda step: (
            tf.cond(step.number > 1, lambda: step.weight, lambda: step.gradient) + momentum(step)
        ),
        "Use `tf.where`",
    ),
    "noise": (lambda step: momentum(step) + tf.random.normal([]), "random numbers"),
    "branch": (lambda step: momentum(step) if step.number > 1 else step.weight, "Use `tf.where`"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_faulty_formula_is_refused_by_name(fault):
    (formula, message), weight = FAULTS[fault], tf.Variable(tf.ones([2, 2]))
    with pytest.raises(ValueError, match=f"The formula of Mine .*{message}"):
        rule_with(formula)().apply([tf.ones([2, 2])], [weight])
    assert np.all(weight.numpy() == 1)


@pytest.mark.parametrize("special", [(), (3, 3)])
def test_the_formula_is_checked_for_every_shape(special):
    def formula(step):
        return momentum(step) * (0.5 if tuple(step.weight.shape) == special else 2)

    weights = [tf.Variable(tf.ones(shape)) for shape in [(), (2, 2), (3, 3), (4, 4)]]
    with pytest.raises(ValueError, match="variable's shape"):
        rule_with(formula)().build(weights)


def test_ops_that_trace_differently_for_each_shape_are_taken():
    def formula(step):
        ones = keras.ops.ones_like(step.weight) + tf.zeros_like(step.weight)
        return keras.ops.add(momentum(step), ones * tf.fill(tf.shape(step.weight), 3.0))

    weights = [tf.Variable(tf.ones(shape)) for shape in [(), (5,), (1, 5), (40, 40)]]
    rule_with(formula)(1.0).apply([tf.ones_like(each) for each in weights], weights)
    assert_close(weights, [np.full(each.shape, 3) for each in weights])


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ((lambda step, beta: 0,), "takes `beta`, which is none of its own `defaults`"),
        ((momentum, ["m"]), "needs `slots` as a dict"),
        ((momentum, {"m": fo.Slot}), "a plain name and a `Slot`"),
        ((momentum, {"m": fo.Slot(initial="start")}), "'start', which is not in its `defaults`"),
        ((momentum, None, {"l2": 0.1}), "cannot name a hyperparameter `l2`"),
        ((momentum, None, {"iterations": 3}), "cannot name a hyperparameter `iterations`"),
    ],
)
def test_a_faulty_declaration_is_refused_by_name(declared, message):
    with pytest.raises(TypeError, match=f"Mine .*{message}"):
        rule_with(*declared)()
