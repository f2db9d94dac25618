"""Nothing is lost or torn when a round of local updates is interrupted, or saved."""

import signal
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    assert_close,
    assert_same_bits,
    compile_options,
    copies,
    regression_data,
    small_model,
)

X, Y = regression_data(16)


def compiled(strategy, mode="graph"):
    with strategy.scope():
        model = small_model()
        optimizer = fo.FusedSGD(0.05, exchange=fo.LocalUpdates(8, 0.0, 1.0, 0.5))
        model.compile(optimizer, "mse", **compile_options(mode))
    return model


def train(model, start=0, **options):
    return model.fit(X[start:], Y[start:], 4, shuffle=False, verbose=0, **options)


def all_copies(model):
    return [copy for each in model.weights for copy in copies(each)]


class Interrupt(keras.callbacks.Callback):
    """Sends SIGINT at some call into the exchange's code, after the epoch's last step."""

    def __init__(self, number):
        super().__init__()
        self.calls = iter(range(number))

    def on_train_batch_end(self, batch, logs=None):
        if batch == 3:
            sys.settrace(self.trace)

    def trace(self, frame, event, argument):
        if "exchange" in frame.f_code.co_filename and next(self.calls, None) is None:
            sys.settrace(None)
            signal.raise_signal(signal.SIGINT)


@pytest.fixture
def ctrl_c():
    """A job in the background ignores it."""
    handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    yield
    sys.settrace(None)
    signal.signal(signal.SIGINT, handler)


@pytest.mark.sweep(1)
@pytest.mark.parametrize(("mode", "numbers"), [("eager", range(5, 40, 6)), ("graph", [20])])
def test_ctrl_c_while_a_round_ends(mode, numbers, ctrl_c):
    alone = tf.distribute.get_strategy()
    model, expected = compiled(alone, mode), compiled(alone, mode)
    for number in numbers:
        with pytest.raises(KeyboardInterrupt):
            train(model, callbacks=[Interrupt(number)])
        model.optimizer.synchronize()
        train(expected)
        assert_same_bits(model.weights, expected.weights)


def test_a_new_optimizer_finds_equal_replicas(mirrored):
    model = compiled(mirrored)
    dataset = mirrored.experimental_distribute_dataset(tf.data.Dataset.from_tensors((X, Y)))
    model.make_train_function()
    model.train_function(iter(dataset))
    apart = copies(model.weights[0])
    assert not np.array_equal(*apart)
    with mirrored.scope():
        model.compile(fo.FusedSGD(), "mse")
    assert_same_bits(all_copies(model)[::2], all_copies(model)[1::2])


@pytest.mark.long
@pytest.mark.parametrize("kind", ["weights", "checkpoint"])
def test_a_file_holds_all_replicas_of_its_process(kind, mirrored, tmp_path):
    saved, resumed, path = compiled(mirrored), compiled(mirrored), tmp_path / "a.weights.h5"
    alone, at_save = compiled(tf.distribute.get_strategy()), []

    def save(batch, logs):
        if batch == 1:
            at_save.extend(np.mean(copies(each), axis=0) for each in saved.weights)
            saved.save_weights(path)
            tf.train.Checkpoint(model=saved).write(str(tmp_path / "a"))

    train(saved, callbacks=[keras.callbacks.LambdaCallback(on_train_batch_end=save)])
    alone.optimizer.build(alone.trainable_weights)
    for model in (resumed, alone):
        if kind == "weights":
            model.load_weights(path)
        else:
            tf.train.Checkpoint(model=model).read(str(tmp_path / "a")).expect_partial()
    assert_close(alone.weights, at_save)
    train(resumed, 8, initial_epoch=1, epochs=2)
    assert_same_bits(all_copies(resumed), all_copies(saved))
