"""The examples that need keras-hub, beside the oldest TensorFlow and Keras, with small models."""

import json
import math
import os
import re
import subprocess
import venv

import pytest

from tests.commands.tables import rows_of
from tests.helpers import ROOT
from tests.test_install import git_url_of_a_copy

pytestmark = pytest.mark.long

OLDEST = ROOT / ".venv-oldest"  # `make test-all` makes it.
TINY_PRESET = """
import keras_hub
every_byte = map(chr, [*range(33, 127), *range(161, 288), *range(289, 324)])
letters = ["<|endoftext|>", "Ġ", "Ġt", *every_byte]
tokenizer = keras_hub.models.GPT2Tokenizer({each: i for i, each in enumerate(letters)}, ["Ġ t"])
backbone = keras_hub.models.GPT2Backbone(len(letters), 1, 1, 32, 128, 0.0, 16)
tokenizer.save_to_preset("tiny")
backbone.save_to_preset("tiny")
"""


def with_parameters(notebook, **values):
    """Fills in Colab's form fields."""
    for cell in notebook["cells"]:
        for index, line in enumerate(cell["source"]):
            if "# @param" in line:
                name = line.split()[0]
                cell["source"][index] = f"{name} = {values.pop(name)!r}\n"
    assert not values
    return notebook


def test_the_example_with_a_pretrained_model(tmp_path):
    def run(*arguments):
        command = [OLDEST / "bin/python", *arguments]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=900)
        assert done.returncode == 0, done.stdout + done.stderr
        return done.stdout

    run("-c", TINY_PRESET)
    options = "--preset tiny --tokens 16 --policy mixed_float16 --no-xla"
    _, *rows = run(ROOT / "examples/pretrained.py", *options.split()).splitlines()
    losses = [float(row.split()[-3]) for row in rows]
    assert len(losses) == 4
    assert max(losses) - min(losses) < 0.01 * losses[0]
    assert losses[0] < math.log(259)  # That of a uniform guess.


def test_it_installs_checks_compares_and_fine_tunes(tmp_path):
    venv.create(tmp_path / "env", symlinks=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    (borrowed,) = OLDEST.glob("lib/*/site-packages")
    (packages / "oldest.pth").write_text(str(borrowed))
    notebook = with_parameters(
        json.loads((ROOT / "examples/colab.ipynb").read_text()),
        SOURCE=git_url_of_a_copy(tmp_path / "repository"),
        ARGUMENTS="--width 64 --blocks 1 --steps 8 --xla on --learning-rate 0.001",
        PRESET="tiny",
        STEPS=12,
        TOKENS=16,
    )
    notebook["cells"].insert(0, {**notebook["cells"][1], "id": "preset", "source": [TINY_PRESET]})
    (tmp_path / "colab.ipynb").write_text(json.dumps(notebook))
    done = subprocess.run(
        [tmp_path / "env/bin/python", "-m", "IPython", "colab.ipynb"],
        cwd=tmp_path,
        env=os.environ | {"PYTHONPATH": str(ROOT / "tests/startup"), "IPYTHONDIR": str(tmp_path)},
        capture_output=True,
        text=True,
        timeout=1500,
    )
    output = done.stdout
    assert done.returncode == 0, output + done.stderr

    assert [each.name.split("-")[0] for each in packages.glob("*.dist-info")] == ["tf_fusedopt"]
    assert output.count("TensorFlow 2.20.0, Keras 3.12.0") == 2, output
    assert f"Library: {packages}" in output
    assert output.count("XLA: native matches portable") == 2
    assert "training resumes exactly" in output

    assert "a transformer of width 64" in output
    assert "step 8 of 8" in output + done.stderr
    rows = rows_of(output)
    assert [row["XLA"] for row in rows] == ["on"] * 5
    assert rows[3]["Optimizer"] == "fo.Muon"
    assert rows[0]["Steps to loss"] == "8"
    for row in rows:
        assert min(float(row["Step, ms"].split()[0]), float(row["Peak, MB"].replace(",", ""))) > 0
    for row in rows[1:3]:
        assert float(row["Loss"]) == pytest.approx(float(rows[0]["Loss"]), rel=1e-3)

    before, after = re.search(r"went from ([\d.]+) to ([\d.]+)\.", output).groups()
    assert float(after) < float(before)
    assert re.search(r"native +int8", output)
    assert "portable (" not in output
