"""The examples, on real ranks."""

import re

import pytest

from benchmarks.ranks import outputs_of, run_ranks
from tests.helpers import run_code

pytestmark = pytest.mark.long

SECONDS = 1200


@pytest.fixture(autouse=True)
def _no_process_sets(monkeypatch):
    monkeypatch.setenv("HOROVOD_DYNAMIC_PROCESS_SETS", "0")  # They add to an idle rank's work.


def test_the_example_with_a_tape_learns():
    output, _ = outputs_of(run_ranks(2, ["examples/horovod_tape.py", "--steps", 100], SECONDS))
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 88


def test_the_example_learns_with_dgc_and_its_model_opens_without_horovod(tmp_path):
    path = tmp_path / "model.keras"
    arguments = "examples/horovod_digits.py", "--dgc", "--epochs", 5, "--save", path
    output, _ = outputs_of(run_ranks(2, arguments, SECONDS))
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 88
    assert output.count("compressed, top 0.1%") == 2
    assert int(re.search(r"(\d+) bytes sent", output)[1]) < 30_000
    code = f"""
        import sys
        sys.modules["horovod"] = None
        import keras, numpy as np, pytest, tf_fusedopt
        with pytest.warns(UserWarning, match="lacks the others' error feedback"):
            model = keras.saving.load_model({str(path)!r})
        before = int(model.optimizer.iterations)
        model.train_on_batch(np.ones((2, 64)), np.ones(2))
        assert int(model.optimizer.iterations) == before + 1 > 100
        with pytest.raises(ImportError, match="install-horovod"):
            import tf_fusedopt.horovod
    """
    run_code(code)


def test_the_language_model_is_interrupted_and_resumes(tmp_path):
    arguments = (
        "examples/language_model.py",
        "--checkpoints",
        tmp_path,
        "--epochs",
        3,
        "--steps",
        15,
    )
    interrupted = run_ranks(2, [*arguments, "--interrupt-in-epoch", 2], SECONDS)
    assert [outcome.status for outcome in interrupted] != [0, 0]
    assert "Epoch 2/3" in interrupted[0].output
    output, _ = outputs_of(run_ranks(2, arguments, SECONDS))
    assert re.findall(r"Epoch (\d)/3", output) == ["2", "3"]
    assert "45 updates" in output
    losses = [float(each) for each in re.findall(r"loss: ([\d.]+)", interrupted[0].output + output)]
    assert losses[0] > losses[1] > losses[2]
