"""Horovod's all-gather overflows at 2 GiB, so a larger one goes in pieces."""

import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests import softgpu
from tests.helpers import assert_same_bits
from tests.horovod.on_rank import RANK
from tf_fusedopt.horovod import _communicator

pytestmark = pytest.mark.ranks(2, 3)
OPTIMIZERS = {
    "quantized": lambda: fo.FusedSGD(exchange=fo.Quantized(8)),
    "local": lambda: fo.FusedSGD(exchange=fo.LocalUpdates(1, sparsity=0.9)),
    "dgc": lambda: fo.DGCMomentum(sparsity=0.9),
    "sharded": lambda: fo.FusedSGD(momentum=0.9, shard_state=True),
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_pieces_change_no_result(name, monkeypatch):
    def train():
        weight = tf.Variable(tf.ones([70, 1001]))
        gradient = tf.constant(np.random.default_rng(RANK).normal(size=weight.shape), tf.float32)
        optimizer = hvd.DistributedOptimizer(OPTIMIZERS[name]())
        step = tf.function(lambda: optimizer.apply([gradient], [weight]))
        for _ in range(2):
            step()
        gathers = step.get_concrete_function().graph.as_graph_def()
        return weight, str(gathers).count('op: "HorovodAllgather"')

    whole, gathers = train()
    monkeypatch.setattr(_communicator, "_MOST_GATHERED_BYTES", 25_000)
    in_pieces, more_gathers = train()
    assert more_gathers > gathers
    assert_same_bits([in_pieces], [whole])


@pytest.mark.long
@pytest.mark.ranks(2)
@pytest.mark.new_ranks
@pytest.mark.skipif(softgpu.is_in_use(), reason="A rank would take 14 GB of the host's memory.")
def test_more_than_two_gibibytes():
    """After a small reduce-scatter, Gloo keeps a send buffer so small that this would take ages."""
    lengths = [(1 << 29) + 3, 5]
    vector = tf.pad(tf.constant([RANK + 1.0]), [[lengths[RANK] - 1, 0]])
    communicator = _communicator.HorovodCommunicator(_communicator.Options())
    (whole,) = communicator.gather_large([vector], lengths)
    assert whole.shape == [sum(lengths)]
    assert whole[-6:].numpy().tolist() == [1, 0, 0, 0, 0, 2]
