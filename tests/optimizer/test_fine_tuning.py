"""The script decides the structure, and the file brings only what the run has changed."""

import contextlib

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    OPTIMIZERS,
    assert_close,
    assert_same_bits,
    regression_data,
    small_model,
    snapshot,
)

pytestmark = pytest.mark.filterwarnings("error::UserWarning")
CosineDecay = keras.optimizers.schedules.CosineDecay
WRAPPERS = [lambda inner: inner, lambda inner: fo.LossScaleOptimizer(inner, 4.0, 2)]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.weights.h5"


def step(model, count=1):
    for _ in range(count):
        weights = model.trainable_weights
        model.optimizer.apply(
            [model.optimizer.scale_loss(tf.cos(each)) for each in weights], weights
        )
    return model


def compiled(optimizer, path=None, model=None, built=False):
    model = model or small_model()
    model.compile(optimizer, "mse", run_eagerly=True)
    if built:
        optimizer.build(model.trainable_weights)
    if path:
        model.load_weights(path)
    return model


def fitted(model, **options):
    model.fit(*regression_data(), 16, shuffle=False, verbose=0, **options)
    return model


def three_layers():
    layers = [keras.layers.Dense(2, name=name) for name in "abc"]
    return keras.Sequential([keras.Input((2,)), *layers])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("wrap", WRAPPERS)
@pytest.mark.parametrize("train", [fitted, step])
def test_loading_before_the_build_starts_afresh_as_in_stock_keras(train, wrap, path):
    def rate():
        return CosineDecay(0.0, 3, alpha=0.01, warmup_target=0.01, warmup_steps=1)

    step(compiled(wrap(fo.FusedAdam(rate()))), 5).save_weights(path)
    model, expected = compiled(wrap(fo.FusedAdam(rate())), path), small_model()
    with pytest.warns(
        UserWarning, match="starts afresh.*after its 5 steps.*`initial_epoch`"
    ) as said:
        train(train(model))
    assert len(said) == 1
    expected.load_weights(path)
    train(train(compiled(wrap(keras.optimizers.Adam(rate())), model=expected)))
    assert_close(model.weights, expected.weights)
    assert_close(model.optimizer.variables[2:], expected.optimizer.variables[2:])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("wrap", WRAPPERS)
def test_a_later_epoch_resumes_and_callbacks_see_the_saved_rate(wrap, path):
    halving = [keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)]
    model = fitted(compiled(wrap(fo.FusedAdam(0.01))), epochs=2, callbacks=halving)
    model.save_weights(path)
    resumed = compiled(wrap(fo.FusedAdam(0.5)), path)
    for each in (model, resumed):
        fitted(each, initial_epoch=2, epochs=3, callbacks=halving)
    assert_same_bits(
        snapshot(resumed.weights, resumed.optimizer.variables),
        snapshot(model.weights, model.optimizer.variables),
    )


class Adversarial(keras.Model):
    """Its optimizer is an attribute, and trains a part of it."""

    def __init__(self, frozen="a"):
        super().__init__()
        self.inner, self.own = three_layers(), fo.FusedAdam(0.1)
        self.chosen = lambda: [w for e in self.inner.layers if e.name != frozen for w in e.weights]
        self.compile(run_eagerly=True)
        self.built = True

    def train_step(self, data):
        self.own.apply([tf.cos(each) for each in self.chosen()], self.chosen())
        return {"loss": tf.zeros([])}


@pytest.mark.filterwarnings("ignore:Skipping variable loading for optimizer 'rmsprop'")
def test_an_optimizer_that_a_model_holds_follows_the_same_rule(path):
    model = fitted(Adversarial())
    model.save_weights(path)
    resumed, other = Adversarial(), Adversarial("b")
    for each in (resumed, other):
        each.load_weights(path)
    for each in (model, resumed):
        fitted(each, initial_epoch=1, epochs=2)
    assert_same_bits(resumed.own.variables, model.own.variables)
    with pytest.warns(UserWarning, match="it has nothing for '.*a/kernel'"):
        assert int(fitted(other, initial_epoch=1, epochs=2).own.iterations) == 2


@pytest.mark.parametrize("compiled_rate", [0.5, 0.125])
def test_what_is_assigned_after_the_load_wins(compiled_rate, path):
    source = step(compiled(fo.FusedAdamW(0.25)))
    source.optimizer.beta_1, source.optimizer.weight_decay = 0.5, 0.5
    source.save_weights(path)
    model = compiled(fo.FusedAdamW(compiled_rate), path)
    model.optimizer.learning_rate, model.optimizer.weight_decay = 0.125, 0.25
    optimizer = fitted(model, initial_epoch=1, epochs=2).optimizer
    assert (int(optimizer.iterations), float(optimizer.learning_rate)) == (3, 0.125)
    assert (optimizer.beta_1, optimizer.weight_decay) == (0.5, 0.25)


def test_state_that_is_not_used_leaves_nothing_behind(path):
    source = compiled(fo.FusedAdamW(0.25), model=three_layers())
    source.layers[0].trainable = False
    step(source, 3).optimizer.weight_decay = 0.5
    source.save_weights(path)
    saved = tf.train.Checkpoint(source).write(str(path.parent / "tf"))
    thawed, twice = (compiled(fo.FusedAdamW(0.125, 0.25), model=three_layers()) for _ in range(2))
    tf.train.Checkpoint(twice).read(saved)
    for model, epoch, message in ((thawed, 1, "has nothing for"), (twice, 0, "starts afresh")):
        model.load_weights(path)
        with pytest.warns(UserWarning, match=message):
            model.fit(np.ones((1, 2)), np.ones((1, 2)), initial_epoch=epoch, epochs=0, verbose=0)
        optimizer = model.optimizer
        assert (int(optimizer.iterations), float(optimizer.learning_rate)) == (0, 0.125)
        assert optimizer.weight_decay == 0.25


def test_a_state_tree_builds_the_optimizer_and_replaces_state_that_waits(path):
    source = step(compiled(fo.FusedAdam(name="adam")))
    source.save_weights(path)
    keras.backend.clear_session(free_memory=False)  # A tree goes by paths.
    model = compiled(fo.FusedAdam(name="adam"), path)
    model.set_state_tree(step(source).get_state_tree())
    for each in (source, model):
        fitted(each, initial_epoch=1, epochs=2)
    assert_same_bits(model.weights, source.weights)


class Pair(keras.Model):
    def __init__(self, *names):
        super().__init__()
        for name in names:
            setattr(self, name, keras.layers.Dense(2))
            getattr(self, name).build((2,))
        self.built = True


@pytest.mark.parametrize("names", ["ab", "pq"])
def test_moments_go_where_keras_puts_the_weights(names, path):
    """It goes by name for attributes that sort before `layers`, and for the others by position."""
    source = step(compiled(fo.FusedAdam(0.1), model=Pair(*names)))
    source.save_weights(path)
    model = compiled(fo.FusedAdam(0.1), path, Pair(*reversed(names)), built=True)
    assert (
        len({each.numpy().tobytes() for each in (*step(source).weights, *step(model).weights)}) == 3
    )


def test_only_assigned_hyperparameters_come_from_the_file_and_reach_a_traced_step(path):
    def started(**options):
        model = small_model()
        model.compile(fo.FusedAdamW(0.25, clipnorm=0.1, regularizer="l1", **options), "mse")
        return fitted(model)

    source, target = started(beta_1=0.5), started(beta_1=0.75)
    optimizer = source.optimizer
    optimizer.weight_decay, optimizer.clipnorm = 0.5, None
    optimizer.regularizer = keras.regularizers.L2(0.25)
    target.optimizer.epsilon = 1.0
    source.save_weights(path)
    target.load_weights(path)
    assert (target.optimizer.beta_1, target.optimizer.epsilon) == (0.75, 1e-7)
    assert (target.optimizer.weight_decay, target.optimizer.clipnorm) == (0.5, None)
    optimizer.beta_1 = 0.75
    assert_same_bits(fitted(target).weights, fitted(source).weights)


@pytest.mark.parametrize("scale", [0.0, 0.5])
def test_a_later_stage_thaws_what_its_script_thaws(scale, path):
    def stage(patterns, scale, path=None):
        optimizer = fo.FusedAdam(0.1)
        optimizer.add_group(var_names=patterns, learning_rate_scale=scale)
        return compiled(optimizer, path, three_layers(), built=True)

    step(stage(["a/", "b/"], 0.0)).save_weights(path)
    with (
        pytest.warns(match="No parameter group has the members")
        if scale
        else contextlib.nullcontext()
    ):
        model = stage(["a/"], scale, path)
    before = model.get_weights()
    moved = [not np.array_equal(*pair) for pair in zip(before, step(model).weights, strict=True)]
    assert moved == [bool(scale)] * 2 + [True] * 4
    assert int(model.optimizer.iterations) == 2


def test_the_saved_exclusions_count_only_where_the_script_gives_none(path):
    def excluding(pattern=None, path=None):
        optimizer = fo.FusedAdamW(weight_decay=0.5)
        if pattern:
            optimizer.exclude_from_weight_decay(var_names=pattern)
        model = compiled(optimizer, path, built=True)
        return model, ["excluded" in line for line in optimizer.summary(None).splitlines()[2:6]]

    excluding("bias")[0].save_weights(path)
    assert excluding(None, path)[1] == [False, True, False, True]
    assert excluding("head/", path)[1] == [False, False, True, True]


def test_a_compile_config_names_variables_by_their_place():
    def unnamed():
        return keras.Sequential([keras.Input((2,)), keras.layers.Dense(2), keras.layers.Dense(2)])

    model, optimizer = unnamed(), fo.FusedAdamW(weight_decay=0.5)
    optimizer.exclude_from_weight_decay([each.bias for each in model.layers])
    optimizer.add_group(var_names=f"{model.layers[1].name}/", learning_rate_scale=0.5)
    rebuilt = unnamed()
    rebuilt.compile_from_config(compiled(optimizer, model=model, built=True).get_compile_config())
    lines = step(rebuilt).optimizer.summary(None).splitlines()[2:6]
    assert ["excluded" in line for line in lines] == [False, True, False, True]
    assert ["x0.5" in line for line in lines] == [False, False, True, True]

    alone = compiled(fo.FusedAdamW.from_config(optimizer.get_config()), model=unnamed())
    with pytest.warns(UserWarning, match="in the optimizer's config match no variable"):
        step(alone)


@keras.saving.register_keras_serializable("tests")
class Task(keras.Sequential):
    """Like a keras-hub task, it has its own `compile`, which `load_model` does not call."""

    def compile(self, optimizer, *arguments, **options):
        super().compile(optimizer, *arguments, **options)


def test_a_model_with_its_own_compile_resumes_as_the_docs_say(tmp_path):
    path = tmp_path / "model.keras"
    model = step(compiled(fo.FusedAdam(0.1), model=Task(three_layers()._layers)))
    model.save(path)
    with pytest.warns(UserWarning, match="`compile\\(\\)` was not called"):
        loaded = keras.saving.load_model(path)
    compiled(fo.FusedAdam(0.1), path, loaded, built=True)
    assert_same_bits(step(loaded).weights, step(model).weights)


@pytest.mark.sweep(4)
@pytest.mark.parametrize("cls", OPTIMIZERS)
def test_zeros_in_all_variables_give_a_fresh_optimizer(cls):
    def started():
        inner = cls(0.125, use_ema=True, gradient_accumulation_steps=2, master_weights="remainder")
        inner.add_group(var_names="bias", learning_rate_scale=0.5)
        return compiled(WRAPPERS[1](inner), model=small_model(dtype="bfloat16"))

    model, fresh = step(started(), 5), started()
    model.optimizer.groups[0].learning_rate_scale = 0.25
    for variable in model.optimizer.variables:
        variable.assign(np.zeros(variable.shape))
    model.optimizer.learning_rate = 0.125
    model.set_weights(fresh.get_weights())
    assert_same_bits(step(model, 4).weights, step(fresh, 4).weights)
