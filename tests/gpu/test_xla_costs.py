"""What `fit`'s step under XLA asks of GPUs, and the schedule that a large update gets."""

import subprocess
import sys

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from benchmarks import gpu_counts
from tests import softgpu
from tests.helpers import ROOT, assert_close
from tf_fusedopt._backends import self_check


@pytest.mark.softgpu
def test_two_mirrored_gpus_queue_little_work(mirrored, monkeypatch):
    # What skipped kernels leave in memory means nothing.
    monkeypatch.setattr(self_check, "quick_check", lambda *_: None)
    with mirrored.scope():
        case = gpu_counts.Case("Fused", {}, jit_compile=True)
        model = gpu_counts.compiled_decoder(gpu_counts.Setting(2, 64, 1), case)
    softgpu.skip_above(1024)
    try:
        counts = gpu_counts.count_steps(model, 1)
    finally:
        softgpu.skip_above(None)
    assert counts.our_launches >= 2
    assert counts.totals["graph_launches"] == 2
    assert counts.totals["submissions"] <= 120


@pytest.mark.long
@pytest.mark.softgpu
def test_the_recipes_peak_is_no_higher_than_that_of_keras():
    command = [sys.executable, "-m", "benchmarks.gpu_counts", "--tables", "one"]
    table = subprocess.run(command, cwd=ROOT, check=True, stdout=subprocess.PIPE, text=True).stdout
    _, float32, int8 = (float(row.split("|")[-2]) for row in table.strip().splitlines()[2:])
    assert float32 <= 1.0
    assert int8 <= 0.65


@pytest.mark.gpu
def test_an_update_that_steers_the_schedule_gets_each_gradient_and_its_norm():
    """A table of 64 MB makes it one, and only the table's rows are touched."""
    table, bias = keras.Variable(np.zeros((1 << 18, 64), "float32")), keras.Variable(tf.zeros(64))
    optimizer = fo.FusedSGD(1.0, global_clipnorm=20.0, lazy=True, implementation="native")

    @tf.function(jit_compile=True)
    def step(ones):
        rows = tf.IndexedSlices(3 * ones[None], tf.constant([7], tf.int64))
        optimizer.apply([rows, 4 * ones], [table, bias])

    optimizer.build([table, bias])
    step(tf.ones(64))
    assert_close([optimizer.grad_norm, table[7], bias], [40, np.full(64, -1.5), np.full(64, -2)])
