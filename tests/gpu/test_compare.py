"""`python -m tf_fusedopt compare` on GPUs, where each trial needs a process of its own."""

import keras
import numpy as np
import pytest
import tensorflow as tf

from tests.commands.tables import rows_of
from tests.helpers import regression_data, small_model
from tf_fusedopt.__main__ import main
from tf_fusedopt._commands import memory

GPUS = len(tf.config.list_physical_devices("GPU"))

pytestmark = [pytest.mark.gpu, pytest.mark.skipif(GPUS < 2, reason="It needs two GPUs.")]


@pytest.mark.long
def test_every_row_trains_on_all_gpus(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    model, (x, y) = small_model(), regression_data(200)
    model.compile(
        "sgd", keras.losses.Huber(0.1)
    )  # Too flat for the clip, which Keras applies per GPU.
    model.save("model.keras")
    np.savez("data.npz", x=x, y=y)
    command = f"compare model.keras --data data.npz --steps 2 --batch-size {8 * GPUS}".split()
    command += ["--learning-rate", "0.02"]

    assert main([*command, "--all-gpus"]) == 0
    output = capsys.readouterr().out
    assert f"Device: {GPUS} x " in output
    assert "portable (" not in output
    rows = rows_of(output)
    assert [row["XLA"] for row in rows] == ["off", "on", "on", "on", "on"]
    assert rows[0]["Steps to loss"] == "2"
    assert float(rows[1]["Loss"]) == pytest.approx(float(rows[0]["Loss"]), rel=1e-4)


def test_a_batch_that_the_gpus_cannot_share_is_refused():
    message = main(["compare", "--all-gpus", "--batch-size", str(GPUS + 1)])
    assert f"must be a multiple of the {GPUS} GPUs" in message


def test_the_peak_is_that_of_the_fullest_gpu():
    first, both = memory.GpuPeak(1), memory.GpuPeak(2)
    both.reset()
    size = both.bytes() + 2**20
    with tf.device("GPU:1"):
        tf.identity(np.zeros(size // 4, "float32"))
    assert first.bytes() < size - 4 <= both.bytes()
