"""The radix sort of a sparse gradient's rows, beside NumPy's stable sort."""

import numpy as np
import pytest
import tensorflow as tf

from tests.helpers import in_mode
from tf_fusedopt._backends import native, self_check

on_each_device = pytest.mark.parametrize(
    "device", ["CPU:0", pytest.param("GPU:0", marks=pytest.mark.softgpu)]
)


def assert_sorted(results, rows, row_count):
    order = np.argsort(np.clip(rows, -1, row_count), kind="stable")
    np.testing.assert_array_equal(results[1], order)
    np.testing.assert_array_equal(results[0], rows[order])


def some_rows(entries, row_count):
    """Half are a few frequent ones, some of which are out of range."""
    random = np.random.default_rng(entries)
    frequent = np.array([0, row_count - 1, row_count, row_count // 2, -1, -(2**63), 2**63 - 1])
    rare = random.integers(0, max(row_count, 1), entries)
    return np.where(random.random(entries) < 0.5, random.choice(frequent, entries), rare)


@on_each_device
def test_it_is_stable_at_the_edges_of_warps_tiles_and_digits(device):
    sizes = [(n, 50_000) for n in (0, 1, 31, 33, 257, 2048, 2049, 10_001, 270_000)]
    sizes += [(4200, count) for count in (0, 1, 254, 255, 65_534, 65_535, 2**32, 2**63 - 1)]
    for entries, row_count in sizes:
        rows = some_rows(entries, row_count)
        with tf.device(device):
            results = native.sort_rows(tf.constant(rows), row_count)
        assert results[0].device.endswith(device)
        assert_sorted(results, rows, row_count)


@on_each_device
def test_under_xla_with_a_length_that_depends_on_the_data(device):
    rows = some_rows(5000, 300)
    with tf.device(device):
        sort = in_mode("xla", lambda rows: native.sort_rows(rows[rows != 0], 300))
        assert_sorted(sort(tf.constant(rows)), rows[rows != 0], 300)


def test_nonsense_is_refused(mode):
    for rows, row_count, message in (
        ([[0]], 1, "a vector"),
        (0, 1, "a vector"),
        ([0], -1, "least"),
    ):
        sort = in_mode(mode, lambda rows, count=row_count: native.sort_rows(rows, count))
        with pytest.raises((ValueError, tf.errors.InvalidArgumentError), match=f"{message}|less"):
            sort(tf.constant(rows, tf.int64))


def test_the_self_check_notices_a_wrong_order(monkeypatch):
    assert self_check.compare("CPU:0", "sgd", jit_compile=False) is None
    sort = native.sort_rows
    monkeypatch.setattr(
        native, "sort_rows", lambda *given: (sort(*given)[0], sort(*given)[1][::-1])
    )
    assert "sgd differs" in self_check.compare("CPU:0", "sgd", jit_compile=False)
