"""`GradientMonitor` on one replica. distribution/scenarios.py has it on several."""

import csv
import re

import keras
import numpy as np
import pytest
import tensorflow as tf
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import tf_fusedopt as fo
from examples.ademamix import AdEMAMix
from tests.fit.test_combinations_in_fit import WithAttributes
from tests.helpers import (
    assert_close,
    assert_same_bits,
    compile_options,
    fit,
    in_mode,
    regression_data,
    small_model,
    snapshot,
    stepper,
)

X, Y = regression_data()
pytestmark = pytest.mark.filterwarnings("ignore:.*has skipped an update")


def gradients_of(model, x, y):
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean((model(x) - y) ** 2)
    return tape.gradient(loss, model.weights)


def by_hand(optimizer, batch=8):
    """Two epochs' norms of the gradients, weights and changes, each by update and variable."""
    model, rows = small_model(), []
    for start in [*range(0, len(X), batch)] * 2:
        before = snapshot(model.weights)
        gradients = gradients_of(model, X[start : start + batch], Y[start : start + batch])
        optimizer.apply(gradients, model.weights)
        changes = map(np.subtract, snapshot(model.weights), before)
        rows.append([list(map(np.linalg.norm, part)) for part in (gradients, before, changes)])
    return np.moveaxis(rows, 1, 0)


def column(monitor, key):
    return np.transpose([series[key] for series in monitor.history.values()])


def scalars_in(folder):
    """As TensorBoard reads them, by tag and step."""
    events = EventAccumulator(str(folder), {"tensors": 0})
    events.Reload()
    return {
        tag: {each.step: tf.make_ndarray(each.tensor_proto) for each in events.Tensors(tag)}
        for tag in events.PluginTagToContent("scalars")
    }


@pytest.mark.parametrize(
    ("mode", "clip", "limit"),
    [("graph", "global_clipnorm", 1.5), ("xla", "clipnorm", 1.1), ("xla", None, None)],
)
def test_the_logs_are_those_of_the_epochs_updates(mode, clip, limit):
    options = {clip: limit} if clip else {}
    norms, *_ = by_hand(keras.optimizers.SGD(0.05, **options))
    logs = fit(small_model(), fo.FusedSGD(0.05, **options), mode, callbacks=[fo.GradientMonitor()])
    global_norms = np.linalg.norm(norms, axis=1).reshape(2, 4)
    assert_close([logs["grad_norm"], logs["learning_rate"]], [global_norms.mean(1), [0.05] * 2])
    assert logs["skipped_steps"] == [0, 0]
    assert "loss_scale" not in logs
    if clip is None:
        assert "clipped" not in logs
        return
    clipped = (global_norms if clip == "global_clipnorm" else norms.max(1).reshape(2, 4)) > limit
    assert 0 < clipped.mean() < 1
    assert logs["clipped"] == clipped.mean(1).tolist()


@pytest.mark.parametrize(("mode", "accumulation"), [("graph", None), ("xla", 2)])
def test_the_records_are_those_of_every_second_update(mode, accumulation):
    norms, weights, changes = by_hand(keras.optimizers.Adam(0.01, epsilon=0.01))[:, 1::2]
    monitor = fo.GradientMonitor(every=2, per_variable=True)
    adam = fo.FusedAdam(0.01, epsilon=0.01, gradient_accumulation_steps=accumulation)
    model = small_model()
    optimizer = fo.LossScaleOptimizer(adam, 256, dynamic_growth_steps=5)
    logs = fit(model, optimizer, mode, batch_size=8 // (accumulation or 1), callbacks=[monitor])
    assert logs["loss_scale"] == [256, 512]
    assert list(monitor.history) == [weight.path for weight in model.weights]
    assert column(monitor, "update")[:, 0].tolist() == [2, 4, 6, 8]
    keys = "grad_norm", "weight_norm", "update_ratio"
    assert_close([column(monitor, key) for key in keys], [norms, weights, changes / weights], 1e-4)


def test_an_execution_of_several_steps_gives_one_record():
    norms, weights, _ = by_hand(keras.optimizers.SGD(0.05))
    model, monitor = small_model(), fo.GradientMonitor(per_variable=True)
    model.compile(fo.FusedSGD(0.05), "mse", steps_per_execution=3, jit_compile=False)
    model.fit(X, Y, 8, 2, verbose=0, shuffle=False, callbacks=[monitor])
    assert column(monitor, "update")[:, 0].tolist() == [3, 4, 7, 8]
    assert_close([column(monitor, "grad_norm")], [norms[[2, 3, 6, 7]]])
    assert_close([column(monitor, "weight_norm")], [weights[[0, 3, 4, 7]]])


OPTIMIZERS = {
    "adam": lambda: fo.FusedAdamW(0.01, use_ema=True),
    "muon": lambda: fo.Muon(0.01, gradient_accumulation_steps=2),
    "lamb": lambda: fo.FusedLAMB(0.01, global_clipnorm=0.5, state_dtype="bfloat16"),
    "own": lambda: AdEMAMix(0.01, clipnorm=0.5),
    "portable": lambda: fo.FusedAdam(0.01, implementation="portable"),
    "free": lambda: fo.FusedScheduleFreeAdamW(0.01),
    "keras_scale": lambda: keras.optimizers.LossScaleOptimizer(fo.FusedSGD(), 2.0**127),
}


@pytest.mark.sweep("adam-xla")
@pytest.mark.parametrize("mode", ["eager", "graph", "xla"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_bit_of_the_training_changes(name, mode, monkeypatch):
    monkeypatch.setattr("tf_fusedopt._graph.optimizer_in_backward.BUCKET_BYTES", 1)
    results = []
    for callbacks in ([], [fo.GradientMonitor()], [fo.GradientMonitor(per_variable=True)]):
        model = small_model("l2")
        logs = fit(model, OPTIMIZERS[name](), mode, callbacks=callbacks, validation_data=(X, Y))
        results.append(snapshot(model.weights, model.optimizer.variables, [logs["val_loss"]]))
        assert not callbacks or min(logs["grad_norm"]) > 0
    assert_same_bits(results[1], results[0])
    assert_same_bits(results[2], results[0])


def test_the_logs_reach_the_files_of_callbacks_that_come_first(tmp_path):
    monitor = fo.GradientMonitor(2, per_variable=True, log_dir=tmp_path / "monitor")
    board = keras.callbacks.TensorBoard(tmp_path / "keras", update_freq=4, write_graph=False)
    callbacks = [keras.callbacks.CSVLogger(tmp_path / "log.csv"), board, monitor]
    logs = fit(small_model(), fo.FusedSGD(global_clipnorm=1.0), callbacks=callbacks)
    rows = list(csv.DictReader((tmp_path / "log.csv").read_text().splitlines()))
    of_keras, ours = scalars_in(tmp_path / "keras/train"), scalars_in(tmp_path / "monitor")
    for name in ("grad_norm", "clipped", "learning_rate", "skipped_steps"):
        assert [float(row[name]) for row in rows] == logs[name]
        assert of_keras[f"epoch_{name}"] == pytest.approx(dict(enumerate(logs[name])))
        assert ours[name] == pytest.approx({4: logs[name][0], 8: logs[name][1]})
    assert len(ours) == 4 + 3 * 4
    for path, series in monitor.history.items():
        for key in ("grad_norm", "weight_norm", "update_ratio"):
            expected = dict(zip([2, 4, 6, 8], series[key], strict=True))
            assert ours[f"{key}/{path}"] == pytest.approx(expected)


def test_a_monitor_can_join_and_leave_between_fits():
    norms, *_ = by_hand(keras.optimizers.SGD(0.05))
    model, monitor = small_model(), fo.GradientMonitor(per_variable=True)
    fit(model, fo.FusedSGD(0.05), epochs=1)
    assert model.optimizer.grad_norm is None
    model.fit(X, Y, 8, verbose=0, shuffle=False, callbacks=[monitor])
    traced = model.train_function
    model.train_on_batch(X, Y)
    assert column(monitor, "update")[:, 0].tolist() == [5, 6, 7, 8]
    assert_close([column(monitor, "grad_norm")], [norms[4:]])
    model.fit(X, Y, 16, verbose=0, callbacks=[monitor])
    assert column(monitor, "update")[4:, 0].tolist() == [10, 11]
    assert model.train_function is traced
    assert list(model.fit(X, Y, verbose=0).history) == ["loss"]
    assert model.optimizer.grad_norm is None


def test_each_optimizer_of_a_model_has_its_own_logs():
    model, monitor = WithAttributes(), fo.GradientMonitor(per_variable=True)
    model.trainers = [fo.FusedSGD(name="first"), fo.LossScaleOptimizer(fo.FusedSGD(name="second"))]
    model.compile(None, lambda _, y: y[:, 0], **compile_options("graph"))
    x = np.ones((8, 17), np.float32)
    logs = model.fit(x, x, 4, verbose=0, callbacks=[monitor]).history
    assert_close([logs["grad_norm_first"], logs["grad_norm_second"]], [[12**0.5], [5**0.5]])
    assert [name for name in logs if "scale" in name] == ["loss_scale_second"]
    assert re.findall(r"Optimizer '(\w+)': 2 updates", monitor.report(None)) == ["first", "second"]


def test_a_custom_loop_gets_the_numbers_of_fit():
    in_fit, monitor = (fo.GradientMonitor(per_variable=True) for _ in range(2))
    logs = fit(small_model(), fo.FusedAdam(clipnorm=1.0), epochs=1, callbacks=[in_fit])
    model, optimizer = small_model(), fo.FusedAdam(clipnorm=1.0)
    monitor.attach(optimizer)
    step = in_mode("graph", lambda x, y: optimizer.apply(gradients_of(model, x, y), model.weights))
    for start in range(0, len(X), 8):
        with monitor.step():
            step(X[start : start + 8], Y[start : start + 8])
    assert monitor.read() == pytest.approx({n: logs[n][0] for n in logs if n != "loss"})
    for key in ("update", "grad_norm", "weight_norm", "update_ratio"):
        assert_close([column(monitor, key)], [column(in_fit, key)])


def test_a_model_that_the_first_step_builds_is_recorded_from_the_second():
    model = keras.Sequential([keras.layers.Dense(2)])
    monitor = fo.GradientMonitor(per_variable=True)
    fit(model, fo.FusedSGD(), "xla", epochs=1, callbacks=[monitor])
    assert column(monitor, "update")[:, 0].tolist() == [2, 3, 4]


def findings_for(gradients, names=("a", "b"), per_variable=True, **options):
    """`gradients` has each update's, of two variables that start at 1."""
    variables = [keras.Variable([1.0], name=name) for name in names]
    optimizer = fo.FusedSGD(**{"learning_rate": 1e-4, "skip_nonfinite": True} | options)
    optimizer.build(variables)
    monitor, step = fo.GradientMonitor(per_variable=per_variable), stepper(optimizer, variables)
    monitor.attach(optimizer)
    for first, second in gradients:
        with monitor.step():
            step([first], [second])
    text = monitor.report(None)
    return dict(re.findall(r"^(\w+) .*[\d-]  +([a-z][a-z ,]+)$", text, re.MULTILINE)), text


@pytest.mark.parametrize(
    ("gradients", "options", "expected"),
    [
        ([(1, 1e-3), (0.5, 0), (2, 1), (1e-9, 1e-9)], {}, {}),
        ([(1, 1), (1, 0), (1, 1e-6), (1, 0)], {}, {"b": "vanishes"}),
        ([(1, 0)] * 2, {"names": ("a", "bias")}, {}),
        ([(1, 1), (200, 1), (1, 1)], {}, {"a": "explodes"}),
        ([(1, 1), (1, np.nan), (1, 1)], {}, {"b": "not finite"}),
        ([(np.inf, np.nan)], {"names": ("a", "a")}, {"a": "not finite", "a_1": "not finite"}),
        ([(1, 0.1)] * 2, {"learning_rate": 0.5}, {"a": "large updates"}),
    ],
)
def test_the_report_points_to_the_variable(gradients, options, expected):
    findings, text = findings_for(gradients, **options)
    assert findings == expected
    assert ("No variable stands out" in text) == (not expected)


def test_without_records_the_report_still_names_a_gradient_that_is_not_finite():
    _, text = findings_for([(3, 4), (1, np.nan), (0, 1)], per_variable=False, global_clipnorm=2)
    assert "3 updates. The mean gradient norm was 3. 50% were clipped." in text
    assert "not finite in 1 of them.\nOne such gradient was that of 'b'." in text


def test_a_run_that_ends_in_an_error_can_be_reported(monkeypatch):
    monkeypatch.setattr("tf_fusedopt._keras.skipped_steps.MAX_SKIPS_IN_A_ROW", 10)
    model, monitor = small_model(), fo.GradientMonitor()
    model.compile(fo.FusedSGD(global_clipnorm=1.0), "mse", jit_compile=False)
    with pytest.raises(FloatingPointError):
        model.fit(X * np.nan, Y, 1, verbose=0, callbacks=[monitor])
    assert "not finite in 25 of them" in monitor.report(None)


def test_a_step_that_was_traced_without_it_is_refused():
    variables, monitor, optimizer = [keras.Variable(1.0)], fo.GradientMonitor(), fo.FusedSGD()
    step = stepper(optimizer, variables, "graph")
    step(1.0)
    monitor.attach(optimizer)
    step(1.0)
    with pytest.raises(RuntimeError, match="traced without this GradientMonitor"):
        monitor.read()


def test_misuse_is_named():
    with pytest.raises(ValueError, match="`every`"):
        fo.GradientMonitor(every=0)
    with pytest.raises(ValueError, match="has watched no optimizer"):
        fo.GradientMonitor().report()
    with pytest.raises(ValueError, match=r"needs a fused optimizer.* got Adam"):
        fit(small_model(), keras.optimizers.Adam(), callbacks=[fo.GradientMonitor()])
    with pytest.raises(ValueError, match="only one GradientMonitor"):
        fit(small_model(), fo.FusedSGD(), callbacks=[fo.GradientMonitor(), fo.GradientMonitor()])
