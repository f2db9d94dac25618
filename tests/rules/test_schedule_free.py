"""The schedule-free rule beside its authors' package, and where its averaged weights are used."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    assert_close,
    assert_same_bits,
    regression_data,
    run_code,
    small_model,
    snapshot,
    stepper,
)
from tests.released import scope_of

pytestmark = pytest.mark.filterwarnings("error::UserWarning", "ignore:Gradients do not exist")
X, Y = regression_data()
RATES = [0.05, 0.1, 0.02]  # One for each epoch.
# PyTorch runs apart: its libraries and TensorFlow's do not always share a process.
AUTHORS = """
import numpy as np, schedulefree, torch

given = np.load("{folder}/given.npz")
x, y, *start = map(torch.tensor, given.values())
a, b, c, d = weights = [each.double().requires_grad_() for each in start]
optimizer = schedulefree.AdamWScheduleFree(weights, weight_decay=0.3, warmup_steps=6, eps=1e-3)
loss = lambda x, y: (((x.double() @ a + b).tanh() @ c + d - y) ** 2).mean()
losses = []
for rate in {rates}:
    optimizer.param_groups[0]["lr"] = rate
    optimizer.train()
    for batch in zip(x.split(8), y.split(8)):
        optimizer.zero_grad()
        loss(*batch).backward()
        optimizer.step()
    optimizer.eval()
    losses.append(loss(x, y).item())
np.savez("{folder}/authors.npz", losses, *(each.detach() for each in weights))
"""


@pytest.fixture(scope="module")
def authors(tmp_path_factory):
    folder = tmp_path_factory.mktemp("authors")
    np.savez(folder / "given.npz", X, Y, *small_model().get_weights())
    run_code(AUTHORS.format(folder=folder, rates=RATES))
    return list(np.load(folder / "authors.npz").values())


def compiled(strategy=None, jit_compile=False, dtype=None, **options):
    with scope_of(strategy):
        model = small_model(dtype=dtype)
        options = {"weight_decay": 0.3, "warmup_steps": 6, "epsilon": 1e-3} | options
        model.compile(fo.FusedScheduleFreeAdamW(0.05, **options), "mse", jit_compile=jit_compile)
    return model


def fit(model, first, last, *callbacks):
    rates = keras.callbacks.LearningRateScheduler(lambda epoch: RATES[epoch])
    options = {"validation_data": (X, Y), "shuffle": False, "verbose": 0, "initial_epoch": first}
    return model.fit(X, Y, 8, last, callbacks=[rates, *callbacks], **options).history["val_loss"]


@pytest.mark.long
@pytest.mark.parametrize("kind", ["native", "xla", "portable", "sharded"])
def test_it_agrees_with_the_authors_package(kind, authors, mirrored):
    options = {
        "native": {"implementation": "native"},
        "xla": {"implementation": "native", "jit_compile": True},
        "portable": {"implementation": "portable"},
        "sharded": {"strategy": mirrored, "shard_state": True},
    }
    model = compiled(**options[kind])
    assert_close([fit(model, 0, 2) + fit(model, 2, 3), *model.weights], authors)


@pytest.mark.sweep(1)
def test_decay_alone_gives_the_authors_numbers(implementation):
    weight = tf.Variable(1.0)
    optimizer = fo.FusedScheduleFreeAdamW(0.01, weight_decay=0.1, implementation=implementation)
    step = stepper(optimizer, [weight], "graph")
    for _ in range(1000):
        step(0.0)
    assert [float(weight), float(optimizer.variables[2].numpy())] == pytest.approx(
        [0.549, 0.241], abs=1e-3
    )


def test_a_checkpoint_of_an_epoch_holds_the_averages_and_resumes(tmp_path):
    path, model = tmp_path / "{epoch}.keras", compiled(dtype="bfloat16")
    losses = fit(model, 0, 3, keras.callbacks.ModelCheckpoint(path))
    plain = keras.saving.load_model(tmp_path / "2.keras", compile=False)
    plain.compile(loss="mse")
    assert_close([plain.evaluate(X, Y, 8, verbose=0)], [losses[1]])
    resumed = compiled(dtype="bfloat16")
    resumed.load_weights(tmp_path / "2.keras")
    fit(resumed, 2, 3)
    assert_same_bits(resumed.weights, model.weights)


def test_reading_between_steps_takes_the_averages_and_changes_no_bit(tmp_path):
    model = compiled()
    for _ in range(3):
        model.train_on_batch(X, Y)
    training, predicted = snapshot(model.weights), model.predict(X, verbose=0)
    model.save(tmp_path / "model.keras")
    assert_same_bits(model.weights, training)
    loaded = keras.saving.load_model(tmp_path / "model.keras")
    model.optimizer.eval()
    assert_same_bits(loaded.weights, model.weights)
    assert_close([predicted], [model(X)])
    assert not np.allclose(training[0], model.weights[0], atol=1e-3)
    loaded.optimizer.train()
    assert_same_bits(loaded.weights, training)


def test_a_traced_step_goes_on_from_the_averages(implementation):
    results = []
    for evaluates in (False, True):
        weight = tf.Variable([1.0, 2.0])
        optimizer = fo.FusedScheduleFreeAdamW(0.5, implementation=implementation)
        step = stepper(optimizer, [weight], "graph")
        for gradient in ([1, 2], [3, -1], [2, 2], [1, 0]):
            optimizer.eval() if evaluates else None
            step(gradient)
        results.append(weight)
    assert_close(results[:1], results[1:])


def test_a_model_without_an_input_gives_the_built_models_result():
    def trained(*first):
        dense = keras.layers.Dense(2, kernel_initializer=keras.initializers.GlorotNormal(1))
        model = keras.Sequential([*first, dense])
        model.compile(fo.FusedScheduleFreeAdamW(0.05), "mse")
        fit(model, 0, 1)
        return model.weights

    assert_same_bits(trained(), trained(keras.Input((6,))))


def test_a_variable_that_is_created_in_a_trace_may_get_its_first_gradient_late(implementation):
    weights, optimizer = [], fo.FusedScheduleFreeAdamW(1.0, implementation=implementation)

    @tf.function
    def step(is_late):
        weights.extend(
            []
            if weights
            else [keras.Variable(keras.initializers.Constant(5), ()) for _ in range(2)]
        )
        optimizer.apply([tf.constant(1.0), tf.constant(0.0) if is_late else None], weights)

    step(False)
    step(True)
    assert float(weights[1]) == 5


def test_weights_that_are_set_after_the_build_may_get_their_first_gradient_late():
    weights, optimizer = [tf.Variable(1.0), tf.Variable(1.0)], fo.FusedScheduleFreeAdamW(1.0)
    optimizer.build(weights)
    weights[1].assign(5)
    stepper(optimizer, weights[:1])(1.0)
    optimizer.eval()
    stepper(optimizer, weights)(1.0, 0.0)
    assert float(weights[1]) == 5


def test_weights_without_state_are_not_averaged_with_the_earlier_ones(tmp_path):
    model, other = compiled(), small_model()
    other.save_weights(tmp_path / "other.weights.h5")
    for _ in range(3):
        model.train_on_batch(X, Y)
    with pytest.warns(UserWarning, match="Skipping"):
        model.load_weights(tmp_path / "other.weights.h5")
    assert_close([model.predict_on_batch(X)], [other(X)])


def test_a_checkpoint_from_between_two_steps_is_averaged_before_the_build(tmp_path):
    model, restored = compiled(), compiled()
    for _ in range(3):
        model.train_on_batch(X, Y)
    tf.train.Checkpoint(restored).read(tf.train.Checkpoint(model).write(str(tmp_path / "tf")))
    assert_same_bits([restored.predict_on_batch(X)], [model.predict_on_batch(X)])
