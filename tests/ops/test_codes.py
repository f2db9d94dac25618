"""`Quantized`'s two stages as ops, beside the NumPy of tests/gpu_check/codes.py."""

import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests.gpu_check import codes
from tests.helpers import stepper


@pytest.mark.parametrize("shape", [(3, 23, 259), (1100, 1), (1, 1030)], ids=str)
def test_tiles_that_overhang_their_matrix(shape, implementation):
    gradient = np.float32(np.random.default_rng(0).normal(size=shape))
    weight = tf.Variable(tf.zeros(shape))
    optimizer = fo.FusedSGD(1.0, exchange=fo.Quantized(), implementation=implementation)
    stepper(optimizer, [weight])(gradient)
    matrix = gradient.reshape(-1, shape[-1])
    expected, (tiles, sides) = np.zeros_like(matrix), codes.tiles_of(matrix.shape)
    for tile in tiles:
        expected[tile] = codes.rounded(matrix[tile], sides, 4).values
    np.testing.assert_array_equal(-weight, expected.reshape(shape))


@pytest.mark.parametrize("bad", [np.nan, np.inf])
def test_without_skipping_what_is_not_finite_reaches_the_weight(bad, implementation):
    gradient, weight = np.ones((40, 40), np.float32), tf.Variable(tf.zeros([40, 40]))
    gradient[3, 5] = bad
    options = {"skip_nonfinite": False, "implementation": implementation}
    stepper(fo.FusedSGD(1.0, exchange=fo.Quantized(), **options), [weight])(gradient)
    assert not np.isfinite(weight[3, 5])
