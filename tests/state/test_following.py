"""State that holds a weight starts at it, starts again with a new one, and obeys its constraint.

tests/fit/test_combinations_in_fit.py has the replacements between two calls of `fit`.
"""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import (
    assert_close,
    assert_same_bits,
    fit,
    regression_data,
    small_model,
    snapshot,
    stepper,
)


class Lookahead(fo.ElementwiseOptimizer):
    slots = {"slow": fo.Slot(narrow=False, holds_weight=True)}

    @staticmethod
    def formula(step):
        fast = step.weight - step.rate * step.gradient
        step.slots["slow"] = (step.slots["slow"] + fast) / 2
        return step.slots["slow"]


HOLDERS = {
    "ema": lambda: fo.FusedSGD(0.05, use_ema=True, ema_overwrite_frequency=3),
    "schedule_free": lambda: fo.FusedScheduleFreeAdamW(0.05),
    "sharded": lambda: fo.FusedScheduleFreeAdamW(0.05, shard_state=True),
    "local": lambda: fo.FusedSGD(0.05, exchange=fo.LocalUpdates(3)),
    "own": lambda: Lookahead(0.05),
}


def looped(new):
    """A model that knows no optimizer, and a traced step that Python does not see."""
    model, optimizer = small_model(), new()
    step = stepper(optimizer, model.weights, "graph")

    def train(steps, size=1.0):
        for _ in range(steps):
            step(*(size * tf.ones(each.shape) for each in model.weights))

    return model, optimizer, train


def shifted(model):
    return [each + 1 for each in model.get_weights()]


@pytest.mark.parametrize("mode", ["eager", "graph"])
def test_a_slot_starts_at_the_weight_that_the_first_update_finds(mode):
    weight, optimizer = keras.Variable(3.0), Lookahead(1.0)
    optimizer.build([weight])
    assert float(optimizer.variables[2]) == 3
    weight.assign(5.0)
    stepper(optimizer, [weight], mode)(2.0)
    assert float(weight) == (5 + 3) / 2


def test_a_lazy_slot_starts_at_the_weight_in_rows_that_come_later():
    table, optimizer = keras.Variable([[3.0], [5.0]]), Lookahead(1.0, lazy=True)
    for row in (0, 1):
        optimizer.apply([tf.IndexedSlices(tf.constant([[2.0]]), tf.constant([row]))], [table])
    assert table.numpy().tolist() == [[2], [4]]


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", HOLDERS)
def test_in_a_custom_loop_weights_that_are_set_stay_and_a_swap_changes_nothing(name):
    (model, optimizer, train), (other, _, train_other) = (
        looped(HOLDERS[name]),
        looped(HOLDERS[name]),
    )
    train(4), train_other(4)
    present = model.get_weights()
    model.set_weights(shifted(model))
    model.get_layer("head").set_weights(shifted(model.get_layer("head")))
    model.set_weights(present)
    train(3), train_other(3)
    assert_same_bits(model.weights, other.weights)

    new = shifted(model)
    model.set_weights(new)
    optimizer.learning_rate = 0.0
    train(6)
    optimizer.finalize_variable_values(model.weights)
    assert_close(model.weights, new)


def test_weights_that_come_back_after_the_averages_change_nothing():
    (model, optimizer, train), (other, _, train_other) = (
        looped(HOLDERS["ema"]),
        looped(HOLDERS["ema"]),
    )
    train(4), train_other(4)
    present = model.get_weights()
    optimizer.finalize_variable_values(model.weights)
    model.set_weights(present)
    train(2), train_other(2)
    assert_same_bits(model.weights, other.weights)


@pytest.mark.parametrize("state_first", [False, True])
def test_weights_and_their_state_may_be_copied_in_either_order(state_first):
    model, optimizer, train = looped(HOLDERS["ema"])
    other, copy, train_other = looped(HOLDERS["ema"])
    train(4), train_other(1, -1.0)
    pairs = [(other, model.get_weights()), (copy, snapshot(optimizer.variables))]
    for target, values in pairs[::-1] if state_first else pairs:
        target.set_weights(values)
    assert_same_bits(copy.variables, optimizer.variables)


def test_predictions_are_those_of_the_weights_that_were_set():
    model, (x, y) = small_model(), regression_data()
    first, expected = model.get_weights(), model(x)
    model.compile(fo.FusedScheduleFreeAdamW(0.05), "mse")
    for _ in range(5):
        model.train_on_batch(x, y)
    model.set_weights(first)
    assert_close([model.predict_on_batch(x)], [expected])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("way", ["early_stopping", "checkpoint"])
def test_the_next_fit_begins_from_weights_that_came_in_another_way(way, tmp_path):
    model, (x, y) = small_model(), regression_data()
    saved = tf.train.Checkpoint(head=model.layers[1], hidden=model.layers[0]).save(tmp_path / "a")
    worst = keras.callbacks.EarlyStopping("loss", patience=9, mode="max", restore_best_weights=True)
    fit(model, fo.FusedScheduleFreeAdamW(0.05), epochs=3, callbacks=[worst] * (way != "checkpoint"))
    if way == "checkpoint":
        tf.train.Checkpoint(head=model.layers[1], hidden=model.layers[0]).restore(saved)
    before, model.optimizer.learning_rate = snapshot(model.weights), 0.0
    model.fit(x, y, verbose=0)
    assert_close(model.weights, before)


def test_switching_between_two_fits_is_no_replacement():
    slots = []
    for switches in (0, 2):
        model = small_model()
        fit(model, fo.FusedScheduleFreeAdamW(0.05))
        for _ in range(switches):
            model.optimizer.train(), model.optimizer.eval()
        model.fit(*regression_data(), epochs=0, verbose=0)
        slots.append(snapshot(model.optimizer.variables))
    assert_same_bits(*slots)


def test_a_callback_that_sets_weights_is_a_part_of_training():
    ours, stock = small_model(), small_model()
    for model, cls in ((ours, fo.FusedSGD), (stock, keras.optimizers.SGD)):
        shrink = keras.callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs, own=model: own.set_weights(
                [each * 0.9 for each in own.get_weights()]
            )
        )
        fit(model, cls(0.05, use_ema=True, ema_momentum=0.5), callbacks=[shrink])
    assert_close(ours.weights, stock.weights)


@pytest.mark.filterwarnings("ignore:Skipping")
def test_a_swap_by_a_file_in_a_callback_changes_nothing(tmp_path):
    models, path = [small_model(), small_model()], tmp_path / "first.weights.h5"
    models[0].save_weights(path)

    def swap(epoch, logs):
        present = models[0].get_weights()
        models[0].load_weights(path)
        models[0].set_weights(present)

    fit(models[0], HOLDERS["ema"](), callbacks=[keras.callbacks.LambdaCallback(on_epoch_end=swap)])
    fit(models[1], HOLDERS["ema"]())
    assert_same_bits(models[0].weights, models[1].weights)


def test_state_that_waits_for_the_build_follows_too(tmp_path):
    saved, model = small_model(), small_model()
    fit(saved, HOLDERS["ema"]())
    model.compile(HOLDERS["ema"](), "mse")
    tf.train.Checkpoint(model=model).read(tf.train.Checkpoint(model=saved).write(tmp_path / "a"))
    new = shifted(model)
    model.set_weights(new)
    model.optimizer.learning_rate = 0.0
    model.fit(*regression_data(), verbose=0)
    assert int(model.optimizer.iterations) == 9
    assert_close(model.weights, new)


def test_swapped_averages_obey_their_constraint_and_training_goes_on_as_it_was():
    norms, models = [], [small_model(kernel_constraint="unit_norm") for _ in range(2)]
    record = keras.callbacks.LambdaCallback(
        on_epoch_end=lambda *_: norms.append(np.linalg.norm(models[0].weights[0], axis=0))
    )
    for model, callbacks in zip(models, ([fo.SwapEMAWeights(True), record], []), strict=True):
        fit(model, fo.FusedSGD(0.3, use_ema=True, ema_momentum=0.5), callbacks=callbacks)
    assert_close(norms, [np.ones(7)] * 2)
    assert_close(models[0].weights, models[1].weights, 1e-6)


def test_a_fit_that_stops_early_ends_with_the_averages_after_a_swap():
    models = [small_model(), small_model()]
    for model, swaps in zip(models, ([fo.SwapEMAWeights(swap_on_epoch=True)], []), strict=True):
        stop = keras.callbacks.EarlyStopping("loss", mode="max")
        fit(model, fo.FusedSGD(0.05, use_ema=True), epochs=5, callbacks=[*swaps, stop])
    assert_same_bits(models[0].weights, models[1].weights)


def test_schedule_free_weights_end_at_the_constrained_minimum():
    """The gradient is that of the distance to (3, -3), whose nearest unit vector is known."""
    weight = keras.Variable([[1.0], [0.0]])
    weight.constraint, optimizer = (
        keras.constraints.UnitNorm(),
        fo.FusedScheduleFreeAdamW(0.02, epsilon=10.0),
    )
    step = tf.function(lambda: optimizer.apply([10 * (weight - [[3.0], [-3.0]])], [weight]))
    for _ in range(1000):
        step()
    optimizer.eval()
    assert float(tf.norm(weight)) == pytest.approx(1, abs=1e-6)
    np.testing.assert_allclose(weight.numpy().ravel(), [0.5**0.5, -(0.5**0.5)], atol=0.05)


def test_schedule_free_shards_refuse_a_constraint():
    with pytest.raises(ValueError, match=r"shard_state=True.*constraint of '.*kernel'"):
        fit(small_model(kernel_constraint="non_neg"), HOLDERS["sharded"]())
