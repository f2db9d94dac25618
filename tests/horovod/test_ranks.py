"""Starts real ranks on loopback. Each runs pytest on a file named on_ranks_*.py, in step."""

import re
import signal

import pytest

from benchmarks.ranks import outputs_of, run_ranks
from tests.helpers import run_code

SECONDS = 1200
# Keras imports these if it finds them, which takes a third of a rank's start.
PYTEST = """
import sys
sys.modules.update(dict.fromkeys(["jax", "matplotlib", "pandas", "scipy", "sklearn"]))
import pytest
sys.exit(pytest.main())
"""


@pytest.fixture(autouse=True)
def _shared_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("SHARED_FOLDER", str(tmp_path))
    monkeypatch.setenv("HOROVOD_DYNAMIC_PROCESS_SETS", "0")  # They add to an idle rank's work.


def run_pytest(ranks, names, chosen):
    options = "-xsv", "--tb=short", "-p", "no:cacheprovider", "-k", chosen
    files = [f"tests/horovod/on_ranks_{name}.py" for name in names.split()]
    return run_ranks(ranks, ["-c", PYTEST, *options, *files], SECONDS)


def passes(ranks, names, chosen):
    for output in outputs_of(run_pytest(ranks, names, chosen)):
        assert re.search(r"\d+ passed", output)
        assert "skipped" not in output


def passes_until_rank_1_dies(ranks, names, chosen, last):
    """`last` kills it. The others must then fail there, and not wait."""
    outcomes = run_pytest(ranks, f"{names} endings", f"({chosen}) and not endings or {last}")
    killed = outcomes.pop(1)
    assert killed.status == -signal.SIGKILL, killed.output
    for status, output in outcomes:
        assert status not in (0, None), output
        # Horovod raises or aborts, depending on where the loss finds it.
        before, _, after = output.partition(f"::test_a_rank_{last} ")
        assert "PASSED" in before, output
        assert re.search("Horovod has been shut down|gloo", after), output
        assert "SKIPPED" not in output


def test_jobs_of_two_ranks_then_one_and_three(monkeypatch):
    """The later ones resume from what the first has saved. Starting a rank takes long."""
    not_for_now = "not test_groups and not resumes"
    names = "sharding formats overlap xla checkpoints"
    passes_until_rank_1_dies(2, names, not_for_now, "dies_while_it_writes")
    names = "training safety callbacks device hyperparameters scripts endings"
    passes(2, names, "not dies and not three_ranks")
    passes(1, "sharding checkpoints", "any_world or resumes")
    monkeypatch.delenv("HOROVOD_DYNAMIC_PROCESS_SETS")
    names, chosen = "sharding checkpoints training", "any_world or resumes or three_ranks"
    passes_until_rank_1_dies(3, names, chosen, "dies_between_steps")


def test_the_features_of_scripts_on_two_ranks_and_three():
    names = "collectives tape batch_norm local pace combinations elastic"
    passes(2, names, "not three_ranks")
    passes(3, names, "")


def test_the_example_with_a_tape_learns():
    output, _ = outputs_of(run_ranks(2, ["examples/horovod_tape.py", "--steps", 100], SECONDS))
    assert float(re.search(r"test accuracy ([\d.]+)%", output)[1]) > 88


def test_shard_groups_on_four_ranks(monkeypatch):
    monkeypatch.delenv("HOROVOD_DYNAMIC_PROCESS_SETS")
    passes(4, "sharding", "groups")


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
        with pytest.warns(UserWarning, match="lacks the others' residuals"):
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
