"""`python -m tf_fusedopt compare`. tests/test_notebook.py runs it on the transformer."""

import math
import re
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.commands.tables import rows_of
from tests.helpers import regression_data, small_model
from tf_fusedopt.__main__ import main
from tf_fusedopt._backends import library, selection
from tf_fusedopt._commands import compare, decoder, memory, trial
from tf_fusedopt._commands.workloads import SavedModel, Transformer

CUSTOM = """
import keras

@keras.saving.register_keras_serializable("compare")
class Doubled(keras.layers.Layer):
    def call(self, x):
        return 2 * x
"""


@pytest.fixture
def run(monkeypatch, capsys, tmp_path):
    """Runs the trials on threads, as each process would take seconds to import TensorFlow."""
    monkeypatch.setattr(compare, "ProcessPoolExecutor", lambda *_: ThreadPoolExecutor(1))
    monkeypatch.setattr(compare.os, "environ", {})
    monkeypatch.setattr("sys.path", list(trial.sys.path))
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        status = main(["compare", "--steps", "4", "--batch-size", "8", *arguments])
        output = capsys.readouterr().out
        return status, output, rows_of(output)

    return run


@pytest.fixture
def only_adamw(monkeypatch):
    """Each row costs time."""
    kept = {name: trial.OPTIMIZERS[name] for name in (trial.BASELINE, "FusedAdamW")}
    monkeypatch.setattr(trial, "OPTIMIZERS", kept)


@pytest.fixture
def with_curves(monkeypatch, run):
    """Runs the command on trials whose losses are `curve(row, rate)`, one for each step."""

    def with_curves(curve, *arguments, held_out_samples=128):
        def scripted(row, training):
            losses = dict(enumerate(curve(row.optimizer, training.learning_rate)))
            milliseconds = 3000 if row.optimizer == trial.BASELINE else 2000
            return trial.Result(
                9.0, milliseconds, 8e6, 1234e6, losses, held_out_samples, False, 1, [], []
            )

        monkeypatch.setattr(trial, "run", scripted)
        return run(*arguments)

    return with_curves


def save_with_data(model):
    x, y = regression_data(200)
    model.compile("sgd", "mae")
    model.save(path := Path("my model.keras"))
    np.savez(data := Path("data.npz"), x=x, y=y)
    return SavedModel(path, data, ())


def test_a_file_with_its_own_loss_and_data(run):
    model = small_model("l2")
    workload = save_with_data(model)
    status, output, rows = run("my model.keras", "--data", "data.npz", "--learning-rate", "0.02")
    assert status == 0
    assert "my model.keras on data.npz; 65 weights; float32" in output
    assert [row["Optimizer"] for row in rows] == list(trial.OPTIMIZERS)

    _, _, (x, y), held_out = workload.load(8, steps=4)
    model.compile(keras.optimizers.AdamW(0.02, global_clipnorm=1.0), "mae")
    model.fit(x, y, 8, shuffle=False, verbose=0)
    expected = model.evaluate(*held_out, verbose=0)
    for row in rows[:3]:
        assert float(row["Loss"]) == pytest.approx(expected, rel=1e-4)
    assert float(rows[3]["Loss"]) != pytest.approx(expected, rel=1e-4)  # Muon takes other steps.
    assert f"The loss to reach is {rows[0]['Loss']}," in output
    assert rows[0]["Steps to loss"] == "4"


def test_the_time_to_a_loss_is_the_steps_to_it_at_each_rows_speed(with_curves):
    curves = {
        trial.BASELINE: [9, 8, 7, 6, 5],
        "FusedAdamW": [9, 8, 7, 6, 5.5, 5],
        "FusedAdamW, int8 state": [9, 8, 7, 6, 6, 6, 6],
        "fo.Muon": [9, 6, 4, 6, 3],
        "fo.Muon, int8 state": [9, math.inf, 4, 4, 4],
    }
    status, _, rows = with_curves(lambda row, rate: curves[row])
    assert status == 0
    assert [list(row.values())[2:] for row in rows] == [
        ["9.0", "3000.0 (1.00x)", "8.0", "1,234", "5", "4", "12.0 (1.00x)"],
        ["9.0", "2000.0 (1.50x)", "8.0", "1,234", "5.5", "5", "10.0 (1.20x)"],
        ["9.0", "2000.0 (1.50x)", "8.0", "1,234", "6", "over 6", "not reached"],
        ["9.0", "2000.0 (1.50x)", "8.0", "1,234", "3", "2", "3.0 (4.00x)"],
        ["9.0", "2000.0 (1.50x)", "8.0", "1,234", "4", "2", "4.0 (3.00x)"],
    ]


@pytest.mark.parametrize("best", [0.008, 0.001, 0.000125])
def test_all_rows_take_the_rate_that_suits_keras(with_curves, best):
    rates = {}

    def curve(row, rate):
        rates.setdefault(row, []).append(rate)
        return [9, 8, 7, 6, math.inf if rate > 2 * best else 1 + abs(math.log2(rate / best))]

    _, output, rows = with_curves(curve)
    searched = rates.pop(trial.BASELINE)
    assert len(searched) == len(set(searched))
    assert {best / 2, best, best * 2} <= set(searched)
    assert list(rates.values()) == [[best]] * 4
    assert f"2 at {best / 2}, 1 at {best}, 2 at {best * 2}" in output
    assert rows[0]["Loss"] == "1"


@pytest.mark.parametrize(
    ("losses", "held_out_samples", "cause"),
    [
        ([9, 8, 7, 6, 5], 31, "it needs 32 held-out samples"),
        ([9, 6, 5, 6, 7], 128, "ended no better"),
        ([5, 8, 8, 7, 6], 128, "ended no better"),
        ([9, *[math.inf] * 4], 128, "ended no better"),
    ],
)
def test_no_time_is_claimed_for_a_loss_that_means_nothing(
    with_curves, losses, held_out_samples, cause
):
    status, output, rows = with_curves(lambda *_: losses, held_out_samples=held_out_samples)
    assert (status, list(rows[0])[-1]) == (0, "Loss")
    assert re.search(f"There is no time to a loss, as .*{cause}", output)


@pytest.mark.parametrize(("target", "steps"), [(math.inf, 4), (0.0, 6)])
def test_a_trial_goes_on_only_while_it_is_short_of_the_target(run, target, steps):
    training = trial.Training(save_with_data(small_model()), 0, False, 8, 4, 0.01, target)
    result = trial.run(trial.Trial(trial.BASELINE, False), training)
    assert list(result.losses) == list(range(steps + 1))


def test_held_out_samples_are_never_trained_on(run):
    for workload in (save_with_data(small_model()), Transformer(8, 1, "float32")):
        _, _, (x, _), (held_out, _) = workload.load(2, steps=50)
        assert (len(x), len(held_out)) == (100, 32)
        assert len(np.unique(np.concatenate([x, held_out]), axis=0)) == 132


@pytest.mark.long
def test_the_transformer_learns_and_each_row_has_its_own_state(run):
    options = "--width 64 --blocks 1 --steps 40 --learning-rate 0.004 --policy float32"
    status, _, rows = run(*options.split())
    assert status == 0
    assert max(float(row["Loss"]) for row in rows) < 0.7 * math.log(256)  # A uniform guess's.
    assert rows[0]["Steps to loss"] == "40"
    keras_state, fused, int8, muon, muon_int8 = (float(row["State, MB"]) for row in rows)
    assert keras_state == fused > muon > int8 >= muon_int8


@pytest.mark.long
def test_it_runs_with_and_without_xla(run):
    small_model().save("model.keras")
    status, output, rows = run("model.keras", "--xla", "both")
    assert status == 0
    assert [row["XLA"] for row in rows] == ["off"] * 5 + ["on"] * 5
    assert "portable (" not in output


@pytest.mark.long
def test_data_is_made_up_for_ids_unknown_lengths_and_several_outputs(run):
    ids, features = keras.Input((None,), dtype="int64", name="ids"), keras.Input((3,), name="more")
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(11, 3)(ids))
    outputs = {"a": pooled + features, "b": keras.layers.Dense(2)(features)}
    keras.Model({"ids": ids, "more": features}, outputs).save("model.keras")
    status, _, rows = run("model.keras")
    assert status == 0
    assert rows[1]["Loss"] == rows[0]["Loss"]


def test_a_float16_file_gets_each_optimizer_its_loss_scale(run, only_adamw, monkeypatch):
    small_model(dtype="mixed_float16").save("model.keras")
    compiled, original = [], keras.Model.compile

    def noting(model, optimizer, *arguments, **options):
        compiled.append(type(optimizer))
        original(model, optimizer, *arguments, **options)

    monkeypatch.setattr(keras.Model, "compile", noting)
    status, output, rows = run("model.keras")
    assert compiled == [keras.optimizers.LossScaleOptimizer, fo.LossScaleOptimizer]
    assert (status, "float32, mixed_float16" in output) == (0, True)
    assert abs(float(rows[1]["Loss"]) - float(rows[0]["Loss"])) < 1e-3


@pytest.mark.long
def test_a_sandbox_that_hides_the_peak_still_gets_its_times(run, only_adamw, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_RESET", tmp_path / "absent/clear_refs")
    small_model().save("model.keras")
    status, _, rows = run("model.keras")
    assert (status, rows[0]["Peak, MB"]) == (0, "")
    assert rows[0]["Step, ms"].endswith("(1.00x)")


def test_an_embedding_behind_a_float_input_gets_all_its_rows(tmp_path):
    keras.Sequential([keras.Input((9,)), keras.layers.Embedding(5, 2)]).save(tmp_path / "a.keras")
    x, _ = SavedModel(tmp_path / "a.keras", None, ()).load(8, steps=4).samples
    assert set(x.flat) == set(range(5))


def test_custom_classes_come_from_a_named_module(run, only_adamw, tmp_path):
    (tmp_path / "my_layers.py").write_text(CUSTOM)
    with keras.saving.custom_object_scope({}):
        exec(CUSTOM, namespace := {"__name__": "elsewhere"})
        layers = keras.Input((3,)), keras.layers.Dense(2), namespace["Doubled"]()
        keras.Sequential(layers).save("model.keras")
    del keras.saving.get_custom_objects()["compare>Doubled"]
    assert "--import" in run("model.keras")[0]
    assert "Cannot import absent" in run("model.keras", "--import", "absent")[0]
    status, output, rows = run("model.keras", "--import", "my_layers.py")
    assert (status, list(rows[0])[-1]) == (0, "Loss")
    assert "no time to a loss, as random targets hold nothing to learn" in output


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("damaged.keras", "Cannot load damaged.keras"),
        ("bare.keras --data data.npz", "has no loss"),
        ("model.keras --data damaged.keras", "must be written by `np.savez"),
        ("model.keras --data uneven.npz", "x has 32 samples, and y has 3"),
        ("model.keras --data narrow.npz", "Keras's built-in optimizer cannot train"),
        ("model.keras --width 8", "apply only to the built-in transformer"),
        ("--all-gpus", "--all-gpus needs a GPU, and TensorFlow sees none"),
        ("--data data.npz", "go with a .keras file"),
    ],
)
def test_bad_input_is_named(run, tmp_path, arguments, message):
    model, (x, y) = small_model(), regression_data()
    model.save("bare.keras")
    model.compile("sgd", "mse")
    model.save("model.keras")
    (tmp_path / "damaged.keras").write_text("no archive")
    for name, arrays in {"data": (x, y), "uneven": (x, y[:3]), "narrow": (y, y)}.items():
        np.savez(name, x=arrays[0], y=arrays[1])
    status, output, _ = run(*arguments.split())
    assert message in status
    assert output == ""


@pytest.mark.parametrize(
    "arguments", ["absent.keras", "--steps 0", "--batch-size 1.5", "--learning-rate nan"]
)
def test_a_bad_argument_is_refused_at_once(run, arguments, capsys):
    with pytest.raises(SystemExit):
        run(*arguments.split())
    assert re.search("no file absent.keras|not a (whole )?number", capsys.readouterr().err)


def test_a_failed_trial_and_the_portable_path_are_reported(run, monkeypatch):
    def failing_with_int8(each, *arguments, original=trial.run):
        if each.optimizer not in (trial.BASELINE, "FusedAdamW"):
            raise tf.errors.ResourceExhaustedError(None, None, "out of memory")
        return original(each, *arguments)

    monkeypatch.setattr(trial, "run", failing_with_int8)
    monkeypatch.setattr(library, "_load_once", lambda: "It is gone.")
    monkeypatch.setattr(selection, "_warn_once", lambda *_: None)
    selection._obstacle_on.cache_clear()
    small_model().save("model.keras")
    try:
        status, output, rows = run("model.keras")
    finally:
        selection._obstacle_on.cache_clear()
    assert (status, rows[2]["Compile, s"]) == (1, "failed")
    assert "FusedAdamW: portable (library not loaded)" in output
    assert re.search("int8 state failed: .*out of memory", output)


def test_the_transformer_ties_its_table_and_leaves_padding_out_of_the_loss():
    model, (x, y) = decoder.decoder(8, 1), decoder.sentences(4)
    assert [decoder.WORDS in each.shape for each in model.weights].count(True) == 1
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert (x == 0).any()
    losses = [model.evaluate(x, labels, verbose=0) for labels in (y, np.where(x == 0, 7, y))]
    assert losses[0] == losses[1]
