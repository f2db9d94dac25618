"""What a table's step costs on a GPU, in launches and in waits for the host."""

import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import softgpu
from tests.distribution.slow_link_scenarios import OwnSGD
from tests.helpers import assert_close, assert_same_bits, copies, on_replicas

pytestmark = pytest.mark.softgpu


def entries(count, row_count, seed=0):
    """Rows as frequent as a language's words, and values whose sums round."""
    random = np.random.default_rng(seed)
    rows = np.minimum(random.zipf(1.2, count), row_count - 1)
    return tf.constant(random.normal(size=(count, 2)), tf.float32), tf.constant(rows)


def summed(row_count, values, rows):
    total = np.zeros((row_count, 2))
    np.add.at(total, rows.numpy(), values.numpy())
    return total


def stepper(optimizer, table, jit_compile):
    """For any number of entries."""
    return tf.function(
        lambda values, rows: optimizer.apply([tf.IndexedSlices(values, rows)], [table]),
        [tf.TensorSpec([None, 2]), tf.TensorSpec([None], tf.int64)],
        autograph=False,
        jit_compile=jit_compile,
    )


def counts_of_third_call(step, *arguments):
    """XLA captures its CUDA graph in the second."""
    for _ in range(3):
        with softgpu.counting() as counts:
            step(*arguments)
    return counts


def test_under_xla_three_launches_sort_65536_rows_and_the_sums_repeat():
    given, table = entries(65536, 50000), tf.Variable(tf.zeros([50000, 2]))
    step = stepper(fo.FusedSGD(1.0, implementation="native"), table, jit_compile=True)
    results = []

    def from_zeros():
        table.assign(zeros)
        step(*given)
        results.append(table.numpy())

    zeros = tf.constant(np.zeros(table.shape, np.float32))
    counts_of_third_call(from_zeros)
    assert_same_bits(results[:-1], results[1:])
    np.testing.assert_allclose(results[0], -summed(50000, *given), rtol=1e-5, atol=1e-4)
    with softgpu.counting() as counts:
        step(*given)
    assert sum(count for name, count in counts.kernels.items() if "RowSort" in name) == 3
    assert counts.totals["launches"] <= 10
    assert counts.totals["graph_launches"] == counts.totals["submissions"] == 1


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("make", "updates"),
    [
        (lambda: fo.FusedSGD(1.0, lazy=True, implementation="portable"), 3),
        (lambda: OwnSGD(1.0, gradient_accumulation_steps=3), 1),
    ],
    ids=["portable", "own_rule"],
)
@pytest.mark.parametrize("jit_compile", [True, False], ids=["xla", "graph"])
def test_plain_ops_sum_repeated_rows_with_no_wait(make, updates, jit_compile):
    given, table = entries(300, 20), tf.Variable(tf.zeros([20, 2]))
    counts = counts_of_third_call(stepper(make(), table, jit_compile), *given)
    assert counts.totals["device_to_host"] == counts.totals["synchronizations"] == 0
    assert_close([table], [-updates * summed(20, *given)], 1e-4)


@pytest.mark.parametrize("exchange", [None, fo.Quantized()], ids=["plain", "quantized"])
def test_mirrored_gpus_exchange_rows_with_no_copy_to_the_host(exchange, mirrored):
    given = [entries(100, 600, seed) for seed in range(2)]
    with mirrored.scope():
        table = tf.Variable(tf.zeros([600, 2]))
        optimizer = fo.FusedSGD(1.0, lazy=True, exchange=exchange, implementation="native")

    def apply(values, rows):
        optimizer.apply([tf.IndexedSlices(values, rows)], [table])

    step = tf.function(lambda own: mirrored.run(apply, own), autograph=False)
    placed = []
    for device, own in zip(mirrored.extended.worker_devices, given, strict=True):
        with tf.device(device):
            placed.append(tuple(map(tf.identity, own)))
    counts = counts_of_third_call(step, on_replicas(mirrored, placed))
    assert counts.totals["device_to_host"] == 0
    assert_same_bits(copies(table)[:1], copies(table)[1:])
    assert_close([table], [-3 * sum(summed(600, *own) for own in given)], 1e-4)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("count", [2, 4])
def test_more_or_fewer_indices_than_rows_are_refused(count, implementation):
    """The layout optimizer, which infers shapes, runs only with a GPU in sight."""
    variables = [tf.Variable(tf.ones([4, 3]), name=name) for name in ("good", "bad")]
    optimizer = fo.FusedSGD(1.0, implementation=implementation)

    @tf.function(input_signature=[tf.TensorSpec([None], tf.int32)], autograph=False)
    def step(indices):
        optimizer.apply([tf.ones([4, 3]), tf.IndexedSlices(tf.ones([3, 3]), indices)], variables)

    with pytest.raises(tf.errors.InvalidArgumentError, match=r"bad:0.. needs one index"):
        step(tf.range(count))
    assert_same_bits(variables, [np.ones((4, 3), np.float32)] * 2)


@pytest.mark.gpu
def test_replicas_take_a_sparse_gradient_without_rows(mirrored, implementation):
    with mirrored.scope():
        table = tf.Variable(tf.ones([5, 2]))
        optimizer = fo.FusedSGD(0.5, weight_decay=0.5, implementation=implementation)
        optimizer.build([table])
    empty = tf.IndexedSlices(tf.zeros([0, 2]), tf.zeros([0], tf.int64))
    mirrored.run(lambda: optimizer.apply([empty], [table]))
    assert table.numpy().tolist() == [[0.75, 0.75]] * 5
