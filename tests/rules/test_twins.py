"""Each twin beside its stock class: the interface, `fit`, saved state, and Keras's faults."""

import functools
import inspect
import json

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    STOCK,
    assert_close,
    assert_same_bits,
    compile_options,
    regression_data,
    rows,
    snapshot,
    stepper,
)
from tf_fusedopt._core.any_optimizer import keras_state_of

# No option is at its default, so that one that is ignored shows.
OPTIONS = {
    fo.FusedAdadelta: {"learning_rate": 0.5, "rho": 0.8, "epsilon": 1e-3},
    fo.FusedAdafactor: {
        "learning_rate": 0.4,  # The cap of 1 / sqrt(t) takes over at the seventh step.
        "beta_2_decay": -0.6,
        "epsilon_1": 1e-3,
        "epsilon_2": 0.05,
        "clip_threshold": 0.3,
    },
    fo.FusedAdagrad: {"learning_rate": 0.05, "initial_accumulator_value": 0.3, "epsilon": 1e-2},
    fo.FusedAdamax: {"learning_rate": 0.01, "beta_1": 0.8, "beta_2": 0.7, "epsilon": 1e-3},
    fo.FusedFtrl: {
        "learning_rate": 0.1,
        "learning_rate_power": -0.4,
        "initial_accumulator_value": 0.002,
        "l1_regularization_strength": 0.01,
        "l2_regularization_strength": 0.02,
        "l2_shrinkage_regularization_strength": 0.03,
        "beta": 0.04,
    },
    fo.FusedMuon: {
        "learning_rate": 0.01,
        "adam_beta_1": 0.8,
        "adam_beta_2": 0.9,
        "adam_weight_decay": 0.3,
        "epsilon": 1e-3,
        "exclude_layers": ["excl.ded"],
        "muon_a": 3.0,
        "muon_b": -4.0,
        "muon_c": 1.9,
        "adam_lr_ratio": 0.5,
        "momentum": 0.8,
        "ns_steps": 2,
        "rms_rate": 0.3,
    },
    fo.FusedNadam: {"learning_rate": 0.01, "beta_1": 0.95, "beta_2": 0.9, "epsilon": 1e-3},
    # Keras is right only at this `beta_1`, and without a warm-up or decay.
    fo.FusedScheduleFreeAdamW: {
        "learning_rate": 0.02,
        "beta_1": 1.0,
        "beta_2": 0.9,
        "epsilon": 1e-3,
        "weight_decay": None,
    },
}
COMMON = {"weight_decay": 0.1, "global_clipnorm": 0.5}
# The released twins that take a flag where Keras takes a number, and that number's name.
IS_OLD_KERAS = tuple(map(int, keras.__version__.split(".")[:2])) < (3, 16)


def stock_of(cls):
    if cls in STOCK:
        return STOCK[cls]
    if IS_OLD_KERAS and cls in (fo.FusedMuon, fo.FusedScheduleFreeAdamW):
        pytest.skip("This Keras has no such class, or an earlier rule under its name.")
    return getattr(keras.optimizers, cls.__name__.removeprefix("Fused"))


def positional(cls):
    found = inspect.signature(cls.__init__).parameters.values()
    return [(each.name, each.default) for each in found if each.kind is each.POSITIONAL_OR_KEYWORD]


@pytest.mark.skipif(IS_OLD_KERAS, reason="It lacks some.")
def test_every_rule_of_keras_has_a_twin():
    base = keras.optimizers.Optimizer
    classes = {each for each in vars(keras.optimizers).values() if inspect.isclass(each)}
    wrappers = {base, keras.optimizers.LossScaleOptimizer, keras.optimizers.MultiOptimizer}
    rules = {each for each in classes - wrappers if issubclass(each, base)}
    assert rules == set(map(stock_of, [*STOCK, *OPTIONS]))


@pytest.mark.parametrize("cls", [*STOCK, *OPTIONS])
def test_the_arguments_are_those_of_keras_in_its_order(cls):
    # Keras 3.12 gives `name` a default, where 3.16 makes one up.
    stock = [(n, None if n == "name" else default) for n, default in positional(stock_of(cls))]
    assert positional(cls) == stock


@pytest.mark.parametrize("flag", [False, True])
def test_a_flag_at_the_position_that_it_had_in_release_0_2_is_refused(flag):
    with pytest.raises(ValueError, match="`weight_decay` must be a finite number"):
        fo.FusedLion(0.001, 0.9, 0.99, flag)


@pytest.mark.parametrize("cls", [*STOCK, *OPTIONS])
def test_defaults_attributes_and_methods_are_those_of_keras(cls):
    ours, stock = cls(name="twin"), stock_of(cls)(name="twin")
    for optimizer in (ours, stock):
        optimizer.build([keras.Variable(np.ones(shape, "float32")) for shape in [(2, 3), (3,)]])
    assert {name: ours.get_config()[name] for name in stock.get_config()} == stock.get_config()
    for name in (name for name in dir(stock) if not name.startswith("_")):
        mine, theirs = getattr(ours, name), getattr(stock, name)
        assert callable(mine) == callable(theirs), name
        if theirs is None or isinstance(theirs, int | float | str):
            assert mine == theirs, name


@pytest.mark.parametrize(
    ("cls", "options", "names"),
    [
        (fo.FusedSGD, {}, ["momentums"]),
        (fo.FusedSGD, {"momentum": 0.5}, ["momentums"]),
        (fo.FusedMuon, {}, ["momentums", "adam_velocities"]),
    ],
)
def test_public_slots_hold_what_those_of_keras_do(cls, options, names):
    found = []
    for optimizer in (cls(**options), stock_of(cls)(**options)):
        weights = [keras.Variable(np.ones(shape, "float32")) for shape in [(2, 2), (2,)]]
        stepper(optimizer, weights)([[1, 2], [3, 5]], [7, 8])
        found.append([slot for name in names for slot in getattr(optimizer, name)])
    assert [each is None for each in found[0]] == [each is None for each in found[1]]
    assert_close(*([each for each in slots if each is not None] for slots in found))


@pytest.mark.parametrize("options", [{}, {"rms_rate": None, "muon_a": 3.0}])
@pytest.mark.parametrize("shape", [(3, 5), (5, 3), (2, 3, 4)])
def test_the_methods_of_muon_give_what_those_of_keras_do(shape, options):
    x = tf.constant(np.random.default_rng(0).normal(size=shape), tf.float32)
    ours, stock = (
        [each.transpose_last_axis(x), each.lr_adjust(x), each.zeropower_via_newtonschulz5(x, 2)]
        for each in (fo.FusedMuon(**options), stock_of(fo.FusedMuon)(**options))
    )
    assert_close(ours, stock)


@pytest.mark.parametrize("cls", OPTIONS)
def test_the_config_round_trips(cls):
    flags = {"relative_step": False, "nesterov": False, "exclude_embeddings": False, "lazy": True}
    given = OPTIONS[cls] | COMMON | {n: flags[n] for n, _ in positional(cls) if n in flags}
    saved = json.dumps(keras.optimizers.serialize(cls(**given)))
    loaded = keras.optimizers.deserialize(json.loads(saved))
    assert type(loaded) is cls
    given["learning_rate"] = np.float32(given["learning_rate"])
    assert {name: loaded.get_config()[name] for name in given} == given


def compiled(optimizer, mode):
    """Three axes, a wide and a tall matrix, two that Muon leaves out, and a vector."""
    keras.utils.set_random_seed(0)
    dense = functools.partial(keras.layers.Dense, activation="tanh", use_bias=False)
    layers = [keras.layers.Reshape((3, 2)), keras.layers.Conv1D(2, 2, use_bias=False)]
    layers += [keras.layers.Flatten(), dense(5, name="wide"), dense(3, name="tall")]
    layers += [dense(3, name="Embedding"), keras.layers.Dense(2, name="excluded")]
    model = keras.Sequential([keras.Input((6,)), *layers])
    model.compile(optimizer, "mse", **compile_options(mode))
    return model


def train(model, epochs=1):
    """From epoch 1, so that state which was loaded before the build resumes."""
    model.fit(*regression_data(), 8, 1 + epochs, verbose=0, shuffle=False, initial_epoch=1)


def assert_ends_as(model, expected):
    weights, state = expected
    assert_close(model.weights, weights)
    # The layout too: saved state is positional.
    ours = keras_state_of(model.optimizer)
    assert [each.shape for each in ours] == [each.shape for each in state]
    assert_close(ours, state, 1e-4)


@pytest.fixture(scope="module")
def stock_run(tmp_path_factory):
    """Gives the stock class's file after one epoch, and its weights and state after two."""

    @functools.cache
    def run(cls):
        model = compiled(stock_of(cls)(**COMMON | OPTIONS[cls]), "graph")
        path = tmp_path_factory.mktemp("stock") / "model.weights.h5"
        # Built by `fit`, Keras's schedule-free rule loses its copy of the weights, and so them.
        model.optimizer.build(model.weights)
        train(model)
        model.save_weights(path)
        train(model)
        return path, (snapshot(model.weights), snapshot(model.optimizer.variables))

    return run


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("implementation", "mode"), [("native", "graph"), ("native", "xla"), ("portable", "graph")]
)
@pytest.mark.parametrize("cls", OPTIONS)
def test_fit_matches_stock_keras(cls, implementation, mode, stock_run):
    _, expected = stock_run(cls)
    model = compiled(cls(**COMMON | OPTIONS[cls], implementation=implementation), mode)
    train(model, 2)
    assert_ends_as(model, expected)
    assert model.optimizer.summary(None).count(implementation) == len(model.weights)


@pytest.mark.sweep(3)
@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize("built", [False, True])
@pytest.mark.parametrize("cls", OPTIONS)
def test_resumes_from_the_state_of_stock_keras(cls, built, stock_run):
    path, expected = stock_run(cls)
    model = compiled(cls(**COMMON | OPTIONS[cls], implementation="native"), "eager")
    if built:
        model.optimizer.build(model.weights)
    model.load_weights(path)
    train(model)
    assert_ends_as(model, expected)


@pytest.mark.parametrize("cls", [fo.FusedAdagrad, fo.FusedFtrl])
def test_lazy_updates_the_present_rows_as_keras_does_and_no_others(cls, implementation):
    options = {**OPTIONS[cls], "weight_decay": 0.1}
    start = np.arange(1, 9, dtype="float32").reshape(4, 2) / 8
    table, present = keras.Variable(start), keras.Variable(start[[0, 2]])
    lazy = cls(**options, lazy=True, implementation=implementation)
    ours, stock = stepper(lazy, [table]), stepper(stock_of(cls)(**options), [present])
    for _ in range(2):
        ours(rows([2, 0, 2], [[1, 2], [3, -4], [-2, 1]]))
        stock([[3, -4], [-1, 3]])
    assert_close([table.numpy()[[0, 2]]], [present])
    assert_same_bits([table.numpy()[[1, 3]]], [start[[1, 3]]])


# Where Keras goes wrong. docs/migrating.md lists these.


def after(optimizer, start, *gradients):
    weight = keras.Variable(np.float32(start))
    for gradient in gradients:
        stepper(optimizer, [weight])(gradient)
    return weight.numpy()


@pytest.mark.parametrize(("beta_1", "expected"), [(0.0, -2), (0.5, -1.75), (1.0, -1.5)])
def test_the_schedule_free_weight_lies_between_z_and_its_mean(beta_1, expected, implementation):
    """z goes to -1 and then to -2."""
    optimizer = fo.FusedScheduleFreeAdamW(1.0, beta_1, implementation=implementation)
    assert_close([after(optimizer, 0, 3.0, 3.0)], [expected])


def test_schedule_free_keeps_weights_that_were_set_after_the_build(implementation):
    weight = keras.Variable(0.0)
    optimizer = fo.FusedScheduleFreeAdamW(1.0, implementation=implementation)
    optimizer.build([weight])
    weight.assign(5.0)
    stepper(optimizer, [weight])(3.0)
    assert_close([weight], [4])


@pytest.mark.parametrize(("relative_step", "expected"), [(True, 0), (False, -2)])
def test_adafactor_caps_the_rate_only_with_relative_step(relative_step, expected, implementation):
    optimizer = fo.FusedAdafactor(3.0, relative_step=relative_step, implementation=implementation)
    assert_close([after(optimizer, 1, 0.5)], [expected])


def test_adafactor_takes_a_row_and_a_column_without_gradient(implementation):
    optimizer = fo.FusedAdafactor(0.5, implementation=implementation)
    assert_close([after(optimizer, np.ones((2, 2)), [[1, 0], [0, 0]])], [[[0.5, 1], [1, 1]]])


def test_ftrl_takes_a_rate_of_zero(implementation):
    assert after(fo.FusedFtrl(0.0, implementation=implementation), 2, 1.0) == 2


def test_ftrl_takes_a_zero_gradient_while_its_sum_is_zero(implementation):
    optimizer = fo.FusedFtrl(0.5, initial_accumulator_value=0.0, implementation=implementation)
    assert_close([after(optimizer, [2, 2], [0, 1])], [[0, 1.5]])


def test_muon_warns_of_a_pattern_that_matches_nothing():
    weights = [keras.Variable(tf.eye(2), name=name) for name in ("hidden", "logits")]
    with pytest.warns(UserWarning, match="`exclude_layers`: 'haed' matches no variable") as caught:
        fo.FusedMuon(exclude_layers=["log.ts", "haed"]).build(weights)
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("state_dtype", "mode", "options"),
    [
        ("int8", "graph", {"global_clipnorm": 30.0, "gradient_accumulation_steps": 2}),
        ("int8", "eager", {"clipvalue": 1.0, "nesterov": False}),
        ("bfloat16", "xla", {"clipnorm": 30.0}),
        ("bfloat16", "eager", {"sparse": True}),
    ],
)
def test_muons_direction_has_the_true_gradient_with_narrow_state(state_dtype, mode, options):
    """From the same momentum, a step is that of float32 state."""
    gradients = np.float32(np.random.default_rng(0).normal(size=(2, 64, 64)))
    options = {"weight_decay": None, "ns_steps": 1, "implementation": "native", **options}
    last = gradients[1]
    if options.pop("sparse", False):
        last = rows([*range(32), *range(32)], last)
    weights = [keras.Variable(tf.zeros([64, 64])) for _ in range(2)]
    narrow, wide = (fo.FusedMuon(1.0, **options, state_dtype=d) for d in (state_dtype, "float32"))
    for optimizer, weight in zip((narrow, wide), weights, strict=True):
        optimizer.build([weight])
    narrow.momentums[0].assign(gradients[0])
    wide.momentums[0].assign(narrow.momentums[0])
    assert not np.array_equal(wide.momentums[0], gradients[0])
    for optimizer, weight in zip((narrow, wide), weights, strict=True):
        step = stepper(optimizer, [weight], mode)
        for _ in range(optimizer.gradient_accumulation_steps or 1):
            step(last)
    assert_close(weights[:1], weights[1:])


def test_muon_takes_a_plain_tensorflow_variable(implementation):
    weight = tf.Variable(tf.eye(2))
    options = {"weight_decay": None, "ns_steps": 0, "rms_rate": None}
    stepper(fo.FusedMuon(1.0, implementation=implementation, **options), [weight])([[3, 0], [0, 4]])
    assert_close([weight], [[[0.4, 0], [0, 0.2]]])


@pytest.mark.parametrize("size", [1e10, 1e25])
def test_muon_takes_the_same_step_for_a_large_gradient(size, implementation):
    gradient = np.random.default_rng(0).normal(size=(5, 3))
    steps = [
        after(fo.FusedMuon(1.0, implementation=implementation), 0 * gradient, each * gradient)
        for each in (size, 1)
    ]
    assert_close(steps[:1], steps[1:], 1e-4)


@pytest.mark.parametrize("size", [1e-8, 1e-11, 0])
def test_muons_step_fades_with_the_momentum_as_in_keras(size, implementation):
    """Otherwise a matrix whose gradients have ceased would go on taking whole steps."""
    gradient = size * np.random.default_rng(0).normal(size=(5, 3))
    ours, stock = keras.Variable(tf.zeros([5, 3])), keras.Variable(tf.zeros([5, 3]))
    stepper(fo.FusedMuon(1.0, implementation=implementation), [ours])(gradient)
    stepper(stock_of(fo.FusedMuon)(1.0), [stock])(gradient)
    assert_close([ours], [stock], 1e-4)


@pytest.mark.sweep(1)
@pytest.mark.filterwarnings("error:Skipping variable loading")
@pytest.mark.parametrize("cls", OPTIONS)
def test_stock_keras_resumes_from_our_float32_state(cls, stock_run, tmp_path):
    _, (weights, _) = stock_run(cls)
    ours, stock = (compiled(c(**COMMON | OPTIONS[cls]), "eager") for c in (cls, stock_of(cls)))
    train(ours)
    ours.save_weights(tmp_path / "model.weights.h5")
    stock.optimizer.build(stock.weights)
    stock.load_weights(tmp_path / "model.weights.h5")
    train(stock)
    assert_close(stock.weights, weights)
