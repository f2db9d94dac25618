"""`python -m tf_fusedopt compare`. tests/test_notebook.py runs it on the transformer."""

import re
from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.helpers import regression_data, small_model
from tf_fusedopt.__main__ import main
from tf_fusedopt._backends import library, selection
from tf_fusedopt._commands import compare, decoder, memory, trial
from tf_fusedopt._commands.workloads import SavedModel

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

    def run(*arguments, xla=("--xla", "off")):
        status = main(["compare", "--steps", "4", *xla, "--batch-size", "8", *arguments])
        output = capsys.readouterr().out
        rows = [[cell.strip() for cell in line.split("|")[1:-1]] for line in output.splitlines()]
        return status, output, [row for row in rows if row and "Adam" in row[0]]

    return run


def test_a_file_with_its_own_loss_and_data(run):
    model, (x, y) = small_model("l2"), regression_data()
    model.compile("sgd", "mae")
    model.save("my model.keras")
    np.savez("data.npz", x=x, y=y)
    status, output, (stock, fused, narrow) = run("my model.keras", "--data", "data.npz")
    assert status == 0
    assert "my model.keras on data.npz; 65 weights; float32" in output
    model.compile(keras.optimizers.AdamW(**trial.RECIPE), "mae")
    expected = model.fit(x, y, 8, 2, shuffle=False, verbose=0).history["loss"][-1]
    for row in (stock, fused, narrow):
        assert float(row[5]) == pytest.approx(expected, rel=1e-4)
    assert abs(float(fused[6])) < 1e-6


@pytest.mark.long
def test_by_default_it_runs_with_and_without_xla(run):
    small_model().save("model.keras")
    status, output, rows = run("model.keras", xla=())
    assert status == 0
    assert [row[1] for row in rows] == ["off"] * 3 + ["on"] * 3
    assert "portable (" not in output


@pytest.mark.long
def test_data_is_made_up_for_ids_unknown_lengths_and_several_outputs(run):
    ids, features = keras.Input((None,), dtype="int64", name="ids"), keras.Input((3,), name="more")
    pooled = keras.layers.GlobalAveragePooling1D()(keras.layers.Embedding(11, 3)(ids))
    outputs = {"a": pooled + features, "b": keras.layers.Dense(2)(features)}
    keras.Model({"ids": ids, "more": features}, outputs).save("model.keras")
    status, _, rows = run("model.keras")
    assert status == 0
    assert abs(float(rows[1][6])) < 1e-6


def test_a_float16_file_gets_each_optimizer_its_loss_scale(run, monkeypatch):
    small_model(dtype="mixed_float16").save("model.keras")
    compiled, original = [], keras.Model.compile

    def noting(model, optimizer, *arguments, **options):
        compiled.append(type(optimizer))
        original(model, optimizer, *arguments, **options)

    monkeypatch.setattr(keras.Model, "compile", noting)
    status, output, rows = run("model.keras")
    assert compiled == [keras.optimizers.LossScaleOptimizer, *[fo.LossScaleOptimizer] * 2]
    assert (status, "float32, mixed_float16" in output) == (0, True)
    assert abs(float(rows[1][6])) < 1e-3


@pytest.mark.long
def test_a_sandbox_that_hides_the_peak_still_gets_its_times(run, monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "_RESET", tmp_path / "absent/clear_refs")
    small_model().save("model.keras")
    status, _, rows = run("model.keras")
    assert (status, rows[0][3:5]) == (0, ["1.00", ""])


def test_an_embedding_behind_a_float_input_gets_all_its_rows(tmp_path):
    keras.Sequential([keras.Input((9,)), keras.layers.Embedding(5, 2)]).save(tmp_path / "a.keras")
    x, _ = SavedModel(tmp_path / "a.keras", None, ()).load(8).data
    assert set(x.flat) == set(range(5))


def test_custom_classes_come_from_a_named_module(run, tmp_path):
    (tmp_path / "my_layers.py").write_text(CUSTOM)
    with keras.saving.custom_object_scope({}):
        exec(CUSTOM, namespace := {"__name__": "elsewhere"})
        layers = keras.Input((3,)), keras.layers.Dense(2), namespace["Doubled"]()
        keras.Sequential(layers).save("model.keras")
    del keras.saving.get_custom_objects()["compare>Doubled"]
    assert "--import" in run("model.keras")[0]
    assert "Cannot import absent" in run("model.keras", "--import", "absent")[0]
    assert run("model.keras", "--import", "my_layers.py")[0] == 0


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("damaged.keras", "Cannot load damaged.keras"),
        ("bare.keras --data data.npz", "has no loss"),
        ("model.keras --data damaged.keras", "must be written by `np.savez"),
        ("model.keras --data uneven.npz", "x has 32 samples, and y has 3"),
        ("model.keras --data narrow.npz", "Keras's built-in optimizer cannot train"),
        ("model.keras --width 8", "apply only to the built-in transformer"),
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


@pytest.mark.parametrize("arguments", ["absent.keras", "--steps 0", "--batch-size 1.5"])
def test_a_bad_argument_is_refused_at_once(run, arguments, capsys):
    with pytest.raises(SystemExit):
        run(*arguments.split())
    assert re.search("no file absent.keras|not a whole number", capsys.readouterr().err)


def test_a_failed_trial_and_the_portable_path_are_reported(run, monkeypatch):
    def failing_with_int8(each, *arguments, original=trial.run):
        if each.state_dtype == "int8":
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
    assert (status, rows[2][2]) == (1, "failed")
    assert "FusedAdamW, without XLA: portable (library not loaded)" in output
    assert re.search("int8 state, without XLA failed: .*out of memory", output)


def test_the_transformer_ties_its_table_and_leaves_padding_out_of_the_loss():
    model, (x, y) = decoder.decoder(8, 1), decoder.sentences(4)
    assert [decoder.WORDS in each.shape for each in model.weights].count(True) == 1
    model.compile(loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True))
    assert (x == 0).any()
    losses = [model.evaluate(x, labels, verbose=0) for labels in (y, np.where(x == 0, 7, y))]
    assert losses[0] == losses[1]


def test_a_row_is_set_against_keras():
    stock, own = trial.Result(30.0, 0, 2.0, 1, [], []), trial.Result(20.0, 1234e6, 1.99, 1, [], [])
    assert compare._cells(own, stock) == ["20.0", "1.50", "1,234", "1.99", "-1.0e-02"]
