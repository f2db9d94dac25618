"""A hyperparameter that changes reaches a traced step, or raises."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    copies,
    fit,
    in_mode,
    regression_data,
    rows,
    small_model,
    stepper,
)
from tests.oracle import Oracle, Weight
from tf_fusedopt import _arguments
from tf_fusedopt._core.optimizer import checks_of

GRADIENTS = np.random.default_rng(0).normal(size=(4, 3, 2)).astype("float32")


class Steps(keras.optimizers.schedules.LearningRateSchedule):
    def __init__(self, values):
        self.values = values

    def __call__(self, step):
        return tf.gather(tf.constant(self.values, tf.float64), step)

    def get_config(self):
        return {"values": self.values}


@pytest.mark.sweep(6)
@pytest.mark.parametrize("kind", ["number", "tf", "keras", "callable", "schedule"])
@pytest.mark.parametrize(("implementation", "mode"), [("native", "xla"), ("portable", "graph")])
def test_every_kind_of_source_matches_the_oracle(kind, implementation, mode):
    values = {
        "beta_1": [0.9, 0.5, 0.0, 0.75],
        "weight_decay": [0.0, 0.5, 0.25, 0.0],
        "global_clipnorm": [1.0, 0.5, 0.0, 2.0],
        "ema_momentum": [0.5, 0.25, 0.75, 0.5],
    }
    held = {name: (keras if kind == "keras" else tf).Variable(0.5) for name in values}
    sources = {
        "number": {name: each[0] for name, each in values.items()},
        "callable": {name: lambda v=each: v + 0 for name, each in held.items()},
        "schedule": {name: Steps(each) for name, each in values.items()},
    }.get(kind, held)
    optimizer = fo.FusedAdam(0.125, use_ema=True, implementation=implementation, **sources)
    weight = tf.Variable(tf.ones([3, 2]))
    expected = Oracle("adam", [Weight(weight.numpy())], 0.125, use_ema=True)
    step = in_mode(mode, lambda gradient: optimizer.apply([gradient], [weight]))
    for number, gradient in enumerate(GRADIENTS):
        for name, each in values.items():
            setattr(expected, name, each[number])
            held[name].assign(each[number])
            if kind == "number":
                setattr(optimizer, name, each[number])
                assert type(getattr(optimizer, name)) is float
        step(tf.constant(gradient))
        expected.apply([gradient])
    assert len(optimizer.variables) == 5
    assert_close([weight, optimizer.variables[2]], [(w := expected.weights[0]).value, w.average])
    assert step.experimental_get_tracing_count() <= 2  # The first call builds, and traces twice.


@pytest.mark.sweep(12)
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_each_real_argument_reaches_a_traced_step(cls):
    """It equals an optimizer that was made with the new values."""
    reals = [name for name, check in checks_of(cls).items() if isinstance(check, _arguments.Real)]
    # test_combinations.py changes these, which exclude `clipvalue` or need other arguments.
    reals = [name for name in reals if name not in ("clipnorm", "global_clipnorm", "ema_momentum")]
    options = {"momentum": 0.9} if "momentum" in reals else {}
    options |= {"min_size": 0, "sparsity": 0.5} if cls is fo.DGCMomentum else {}
    changed = cls(0.01, clipvalue=9.0, **options)
    new = {name: (getattr(changed, name) or 0.25) * 0.75 for name in reals}
    new |= {"clipvalue": 0.5, "weight_decay": 0.3}
    results = []
    for optimizer in (changed, cls(0.01, **options | new)):
        weight = keras.Variable(np.float32(GRADIENTS[0] + 2), name="kernel")
        optimizer.build([weight])
        step = tf.function(optimizer.apply).get_concrete_function([tf.ones([3, 2])], None, None)
        for name, value in new.items() if optimizer is changed else ():
            setattr(optimizer, name, value)
        for gradient in GRADIENTS:
            step([tf.constant(gradient)], None, None)
        results.append([weight])
    assert_same_bits(*results)


def test_a_schedule_counts_as_the_rates_does():
    weight, decay = tf.Variable(1.0), Steps([9, 0.5, 9, 0.25])
    optimizer = fo.FusedSGD(1.0, weight_decay=decay, gradient_accumulation_steps=2)
    step = stepper(optimizer, [weight], "graph")
    for _ in range(4):
        step(0.0)
    assert float(weight) == 0.375


def test_momentum_cycles_through_zero_on_replicas_and_through_our_wrapper(mirrored):
    with mirrored.scope():
        weight, optimizer = tf.Variable(0.0), fo.LossScaleOptimizer(fo.FusedSGD(1.0, 0.5), 1.0)
    step = tf.function(lambda: mirrored.run(lambda: optimizer.apply([0.5], [weight])))
    for momentum in (0.5, 0, 0.25, tf.constant(0.5)):
        optimizer.momentum = momentum
        step()
    assert optimizer.momentum == optimizer.inner_optimizer.momentum == 0.5
    assert copies(weight) == [-(1 + 1 + 1.25 + 1.625)] * 2
    optimizer.weight_decay = 0.5
    assert optimizer.inner_optimizer.weight_decay == optimizer.weight_decay == 0.5


@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("momentum", 0.9),
        ("clipnorm", 1.0),
        ("regularizer", "l2"),
        ("weight_decay", 0.1),  # The step visits only the rows present.
        ("ema_momentum", tf.Variable(0.5)),
        ("learning_rate", Steps([0.1])),
        ("loss_scale_factor", 2.0),
        ("use_ema", True),
        ("skip_nonfinite", True),
        ("ema_momentum", 1.5),
    ],
)
def test_what_a_traced_step_cannot_follow_raises_and_changes_nothing(name, value):
    table, optimizer = tf.Variable([[0.0]]), fo.FusedSGD(1.0)
    step, before = stepper(optimizer, [table], "graph"), optimizer.get_config()
    step(rows([0], [[1.0]]))
    with pytest.raises(ValueError, match=f"`{name}` (cannot change|must be)"):
        setattr(optimizer, name, value)
    step(rows([0], [[1.0]]))
    assert (optimizer.get_config(), float(table[0, 0])) == (before, -2)


def test_an_eager_step_follows_any_change():
    weight, optimizer = tf.Variable(0.0), fo.FusedSGD(1.0, clipvalue=2.0)
    optimizer.apply([4.0], [weight])
    optimizer.clipnorm = 1.0
    with pytest.raises(ValueError, match="Only one of"):
        optimizer.apply([4.0], [weight])
    optimizer.clipvalue = None
    optimizer.apply([4.0], [weight])
    assert float(weight) == -3


def test_schedules_and_variables_are_saved_with_the_model(tmp_path):
    model, schedule = small_model(), keras.optimizers.schedules.CosineDecay(0.9, 20)
    fit(model, fo.FusedAdamW(0.01, keras.Variable(0.25), beta_1=schedule), epochs=1)
    model.optimizer.beta_2 = 0.5
    model.save(tmp_path / "model.keras")
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    assert (loaded.optimizer.weight_decay, loaded.optimizer.beta_2) == (0.25, 0.5)
    for each in (model, loaded):
        each.train_on_batch(*regression_data())
    assert_same_bits(loaded.weights, model.weights)


def test_a_source_must_give_a_scalar():
    with pytest.raises(ValueError, match="`beta_1` must give a scalar"):
        fo.FusedAdam(beta_1=tf.Variable([0.5, 0.5])).apply([1.0], [tf.Variable(1.0)])
