"""A step's branches on a GPU: what they copy to the host, and what they skip."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
from tests import softgpu
from tests.helpers import assert_close, copies

pytestmark = pytest.mark.softgpu
ROUNDS = fo.LocalUpdates(3, 0.0, 1.0, 0.0)


def counts_of_each(step, calls):
    """After as many calls to warm up."""
    counted = []
    for _ in range(2 * calls):
        with softgpu.counting() as counts:
            step()
        counted.append(counts)
    return counted[calls:]


@pytest.mark.sweep(2)
@pytest.mark.parametrize(
    ("options", "expected", "updates"),
    [
        ({"gradient_accumulation_steps": 3}, [1, 1, 1], 2),
        ({"gradient_accumulation_steps": 3, "implementation": "portable"}, [1, 1, 1], 2),
        ({"exchange": ROUNDS}, [1, 1, 1], 6),
        # Whether the round's last update was skipped is known only after it.
        ({"exchange": ROUNDS, "skip_nonfinite": True}, [1, 1, 2], 6),
    ],
    ids=["window", "portable_window", "round", "round_with_skips"],
)
def test_mirrored_gpus_share_one_copy_of_a_condition(options, expected, updates, mirrored):
    with mirrored.scope():
        weight, optimizer = tf.Variable(tf.zeros([4, 3])), fo.FusedSGD(1.0, **options)

    def apply():
        replica = tf.distribute.get_replica_context().replica_id_in_sync_group
        optimizer.apply([tf.fill([4, 3], 1.0 + tf.get_static_value(replica))], [weight])

    counted = counts_of_each(tf.function(lambda: mirrored.run(apply), autograph=False), 3)
    assert [each.totals["device_to_host"] for each in counted] == expected
    assert_close(copies(weight), [np.full((4, 3), -3.0 * updates)] * 2)


@pytest.mark.sweep(2)
@pytest.mark.parametrize("jit_compile", [False, True], ids=["graph", "xla"])
def test_muon_iterates_once_an_update(implementation, jit_compile):
    options = {"learning_rate": 0.1, "gradient_accumulation_steps": 3, "ns_steps": 2}
    gradient = tf.constant(np.random.default_rng(0).normal(size=(8, 16)), tf.float32)
    weight = keras.Variable(tf.zeros([8, 16]))
    optimizer = fo.FusedMuon(**options, implementation=implementation)
    step = tf.function(
        lambda given: optimizer.apply([given], [weight]), autograph=False, jit_compile=jit_compile
    )
    counted = counts_of_each(lambda: step(gradient), 3)
    assert [each.kernels["cublas_gemm"] for each in counted] == [0, 0, 3 * 2]
    assert [each.totals["device_to_host"] for each in counted] == [0 if jit_compile else 1] * 3

    with tf.device("CPU:0"):
        expected, stock = keras.Variable(tf.zeros([8, 16])), keras.optimizers.Muon(**options)
        for _ in range(6):
            stock.apply([gradient], [expected])
    assert_close([weight], [expected], 1e-4)
