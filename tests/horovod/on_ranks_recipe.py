"""Mixed precision and a counted window, by plain `compile` and `fit` on real ranks."""

import keras
import numpy as np
import pytest

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.fit.test_counts import CROSSENTROPY, LABELS, TOKENS, tagger
from tests.helpers import assert_close, assert_same_bits, small_model, snapshot
from tests.horovod.on_rank import RANK, SIZE, assert_alike_on_all_ranks, fit_shard
from tf_fusedopt._backends import widening

OPTIMIZERS = {
    "dense": lambda **options: fo.FusedSGD(0.5, 0.9, **options),
    "sharded": lambda **options: fo.FusedSGD(0.5, 0.9, shard_state=True, **options),
    "dgc": lambda **options: fo.DGCMomentum(0.5, 0.9, sparsity=0.5, min_size=12, **options),
}


@pytest.mark.sweep(1)
@pytest.mark.parametrize(
    ("kind", "mode"), [("dense", "xla"), ("sharded", "eager"), ("dgc", "eager")]
)
def test_each_ranks_window_equals_its_large_batch(kind, mode):
    def trained(window, batch_size, mode):
        model = tagger()
        inner = OPTIMIZERS[kind](gradient_accumulation_steps=window, global_clipnorm=0.3)
        optimizer = hvd.DistributedOptimizer(inner, sparse_as_dense=True)
        model.compile(
            optimizer, CROSSENTROPY(), run_eagerly=mode == "eager", jit_compile=mode == "xla"
        )
        own = slice(3 - RANK, 7 - RANK)
        model.fit(TOKENS[own], LABELS[own], batch_size, 2, verbose=0, shuffle=False)
        assert_alike_on_all_ranks(model.weights)
        return model.weights

    assert_close(trained(2, 2, mode), trained(None, 4, "eager"))


def test_plain_compile_skips_one_ranks_overflow_on_all():
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD())
    keras.config.set_dtype_policy("mixed_float16")
    model = small_model()
    before, x = snapshot(model.weights), np.ones((SIZE, 6), "float32")
    x[0] = 0
    fit_shard(model, optimizer, data=(x, 1e4 * x[:, :2]))
    assert_same_bits(model.weights, before)
    assert float(model.optimizer.dynamic_scale) == 2**14


@pytest.mark.long
@pytest.mark.parametrize(("mode", "compression"), [("xla", "none"), ("graph", "fp16")])
def test_16_bit_gradients_keep_their_bits_on_the_way_to_a_bucket(mode, compression, monkeypatch):
    def trained():
        model = small_model(keras.regularizers.L2(0.1))
        options = {"compression": getattr(hvd.Compression, compression)}
        fit_shard(model, hvd.DistributedOptimizer(fo.FusedAdam(0.01), **options), mode)
        return model.weights

    keras.config.set_dtype_policy("mixed_bfloat16")
    joins, join = [], widening.native.join
    monkeypatch.setattr(widening.native, "join", lambda parts: joins.append(parts) or join(parts))
    weights = trained()
    assert bool(joins) == (compression == "none")
    monkeypatch.setattr(widening, "HALF_TYPES", ())
    assert_same_bits(weights, trained())
