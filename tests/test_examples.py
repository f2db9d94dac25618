import gzip
import re
import runpy

import keras
import numpy as np
import pytest
from sklearn.datasets import load_digits

from tests.helpers import ROOT, finish, start_python


@pytest.fixture
def accuracies(monkeypatch, capsys):
    """Runs an example in this process, as importing TensorFlow takes longer than most examples."""

    def run(name, *arguments):
        command = [str(each) for each in (ROOT / "examples" / f"{name}.py", *arguments)]
        if name == "mirrored":  # It sets up the devices, which a process can do only once.
            output = finish(start_python(*command))
        else:
            monkeypatch.setattr("sys.argv", command)
            runpy.run_path(command[0], run_name="__main__")
            output = capsys.readouterr().out
        return output, [float(each) for each in re.findall(r"test accuracy ([\d.]+)%", output)]

    return run


@pytest.mark.long
def test_the_demo(accuracies):
    output, (fused, stock) = accuracies("digits", "--epochs", 3)
    assert fused > 93
    assert abs(fused - stock) <= 0.5
    assert len(re.findall(r"native +float32 +[\d,]+ +layer \w+ +fused", output)) == 2


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", ["mixed_precision", "embedding", "mirrored"])
def test_an_example_learns_on_the_native_path(name, accuracies):
    output, (accuracy,) = accuracies(name, "--epochs", 4)
    assert accuracy > 85
    assert "native" in output
    assert "portable" not in output


@pytest.mark.long
def test_the_monitor_points_to_each_planted_fault(accuracies):
    output, _ = accuracies("debugging")
    findings = [
        dict(re.findall(r"^(\w+/\w+) .*\d  +([a-z ,]+)$", report, re.MULTILINE))
        for report in output.split("Optimizer '")[1:]
    ]
    healthy, nan_column, dead_layer, high_rate = findings
    assert healthy == {}
    assert nan_column["left/kernel"] == nan_column["right/kernel"] == "not finite"
    assert dead_layer == {"left/kernel": "vanishes"}
    assert "large updates" in high_rate["right/kernel"]


@pytest.mark.long
def test_a_rule_of_your_own(accuracies):
    output, (accuracy,) = accuracies("ademamix", "--epochs", 4)
    assert accuracy > 85
    assert re.search(r"XLA \(no kernel for this rule\) +int8", output)


@pytest.mark.long
@pytest.mark.parametrize("name", ["cautious_adam", "soap"])
def test_a_rule_on_whole_tensors(name, accuracies):
    _, (accuracy,) = accuracies(name, "--epochs", 4)
    assert accuracy > 85


@pytest.mark.long
def test_fine_tuning_thaws_one_layer_in_each_epoch(accuracies):
    output, (accuracy,) = accuracies("fine_tuning", "--epochs", 5)
    moved = re.findall(r"moved: bottom (\S+), middle (\S+), top (\S+)", output)
    thawed = [[float(each) > 0 for each in epoch] for epoch in moved]
    assert thawed == [[0, 0, 0], [0, 0, 1], [0, 1, 1], [1, 1, 1], [1, 1, 1]]
    assert accuracy > 90
    assert "native" in output
    assert "portable" not in output


@pytest.mark.long
@pytest.mark.parametrize("xla", [False, True])
def test_the_cnn_on_digits_in_the_format_of_fashion_mnist(tmp_path, accuracies, monkeypatch, xla):
    compiled, original = [], keras.Model.compile

    def noting(model, *arguments, **options):
        original(model, *arguments, **options)
        compiled.append(model.jit_compile)

    monkeypatch.setattr(keras.Model, "compile", noting)
    images, labels = load_digits(return_X_y=True)
    enlarged = np.pad(
        np.kron(images.reshape(-1, 8, 8) * 15, np.ones((3, 3))), [(0, 0), (2, 2), (2, 2)]
    )
    for split, part in (("train", slice(1400)), ("t10k", slice(1400, None))):
        for name, header, values in (("images-idx3", 16, enlarged), ("labels-idx1", 8, labels)):
            data = bytes(header) + values[part].astype(np.uint8).tobytes()
            (tmp_path / f"{split}-{name}-ubyte.gz").write_bytes(gzip.compress(data))
    # With more epochs, even Keras parts from itself if its weights differ in the last bit.
    arguments = ["--data", tmp_path, "--epochs", 4, *["--xla"] * xla]
    output, (fused, stock) = accuracies("fashion_mnist", *arguments)
    assert compiled == [xla, xla]
    assert "native" in output
    assert "portable" not in output
    assert fused > 80
    assert abs(fused - stock) <= 0.5
