"""`Quantized` and `LocalUpdates` under Horovod."""

import os
import subprocess

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_fusedopt as fo
import tf_fusedopt.horovod as hvd
from tests.distribution.scenarios import compiled
from tests.distribution.slow_link_scenarios import (
    KINDS,
    ON_SLOW_LINKS,
    Anchored,
    everything,
    wide_model,
)
from tests.distribution.worlds import Ranks
from tests.helpers import assert_close, assert_same_bits, regression_data, snapshot
from tests.horovod.on_rank import RANK, SIZE, assert_alike_on_all_ranks
from tests.horovod.on_ranks_xla import NOTICE

pytestmark = pytest.mark.ranks(2, 3)


@pytest.mark.sweep("on3-what_quantizing")
@pytest.mark.parametrize("scenario", ON_SLOW_LINKS)
def test_horovod(scenario):
    scenario(Ranks())


@pytest.mark.long
@pytest.mark.parametrize("name", KINDS)
def test_fit_under_xla_and_mixed_precision(name, caplog):
    keras.config.set_dtype_policy("mixed_float16")
    model = compiled(
        Ranks(), lambda: fo.FusedAdamW(exchange=KINDS[name]), build=wide_model, jit_compile=True
    )
    losses = Ranks().fit(model, regression_data(48), 12, 4).history["loss"]
    assert losses[-1] < losses[0] and NOTICE not in caplog.text
    assert_alike_on_all_ranks(model.weights)


def _on_the_wire():
    """All that this rank's own connections have carried. Other tests use the loopback too."""
    lines = subprocess.check_output(["ss", "-tinpHO"], text=True).splitlines()
    own = (line for line in lines if f"pid={os.getpid()}," in line)
    return sum(int(w[11:]) for line in own for w in line.split() if w.startswith("bytes_sent:"))


@pytest.mark.long
@pytest.mark.parametrize("name", ["dense", "dgc", *KINDS])
def test_bytes_sent_is_what_the_loopback_carries(name):
    weight, gradient = tf.Variable(tf.zeros([2048, 2048])), tf.random.normal([2048, 2048])
    optimizer = fo.DGCMomentum(sparsity=0.9) if name == "dgc" else fo.FusedSGD()
    optimizer.exchange = KINDS.get(name)
    optimizer = hvd.DistributedOptimizer(optimizer)
    step = tf.function(lambda: optimizer.apply([gradient], [weight]))
    for _ in range(3):
        step()
    before, handed = _on_the_wire(), 0
    for _ in range(3):
        step()
        handed += int(optimizer.bytes_sent)
    hvd.allreduce(0)
    # A sum passes each part twice. Entries go to every other rank.
    factor = SIZE - 1 if name in ("dgc", "local") else 2 * (SIZE - 1) / SIZE
    carried = np.mean(hvd.allgather_object(_on_the_wire() - before))
    assert carried == pytest.approx(handed * factor, rel=0.03)


@pytest.mark.sweep(3)
@pytest.mark.parametrize("other", [None, fo.Quantized(8), fo.LocalUpdates()], ids=str)
def test_ranks_with_different_exchanges_are_told_so(other):
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD(exchange=other if RANK else fo.Quantized()))
    with pytest.raises(ValueError, match=r"differ in `exchange`: rank 0 has Quantized\(bits=4\)"):
        optimizer.apply([tf.ones(1)], [tf.Variable([1.0])])


@pytest.mark.sweep(2)
@pytest.mark.parametrize("name", KINDS)
def test_what_cannot_work_is_refused_by_name(name):
    exchange, title = KINDS[name], type(KINDS[name]).__name__
    with pytest.raises(ValueError, match=f"{title} takes neither `compression`"):
        hvd.DistributedOptimizer(fo.FusedSGD(exchange=exchange), compression=hvd.Compression.fp16)
    with pytest.raises(ValueError, match=f"{title} cannot have local variables"):
        hvd.DistributedOptimizer(fo.FusedSGD(exchange=exchange)).register_local_var(
            tf.Variable(1.0)
        )
    with pytest.raises(ValueError, match="would train alone"):
        fo.FusedSGD(exchange=exchange).apply([tf.ones(1)], [tf.Variable([1.0])])


@pytest.mark.sweep(1)
def test_ranks_that_began_a_round_apart_are_told_so():
    weight = tf.Variable([float(RANK)])
    optimizer = hvd.DistributedOptimizer(fo.FusedSGD(exchange=fo.LocalUpdates(2)))
    with pytest.raises(tf.errors.InvalidArgumentError, match="differ in their weights"):
        for _ in range(4):
            optimizer.apply([tf.ones(1)], [weight])


@pytest.mark.sweep(1)
@pytest.mark.parametrize("with_state", [True, False])
def test_a_broadcast_after_the_first_step_starts_the_round_from_the_roots_weights(with_state):
    weight, exchange = tf.Variable([1.0 + RANK]), fo.LocalUpdates(2, outer_momentum=0)
    optimizer = hvd.DistributedOptimizer(Anchored(1.0, exchange=exchange))
    for step in range(4):
        optimizer.apply([tf.ones(1)], [weight])
        if step == 0:
            hvd.broadcast_variables([weight, *optimizer.variables * with_state], 0)
    assert_close([weight], [[-3]])


@pytest.mark.sweep(1)
def test_a_broadcast_inside_a_round_leaves_each_rank_its_own_change():
    weight, optimizer = tf.Variable([0.0]), fo.FusedSGD(1.0, 0.5, exchange=fo.LocalUpdates())
    optimizer = hvd.DistributedOptimizer(fo.LossScaleOptimizer(optimizer, 1))
    optimizer.apply([[1.0 + RANK]], [weight])
    before = snapshot([weight], optimizer.variables)
    hvd.broadcast_variables([weight], 0)
    hvd.broadcast_variables(optimizer.variables, 0)
    assert_same_bits(snapshot([weight], optimizer.variables), before)


@pytest.mark.sweep(1)
def test_ranks_that_have_not_loaded_take_the_roots_slots():
    weight, optimizer = tf.Variable([0.0]), fo.FusedAdam(exchange=fo.LocalUpdates())
    optimizer = hvd.DistributedOptimizer(optimizer)
    optimizer.build([weight])
    if RANK == 0:
        optimizer.set_weights([5, 0.1, [2.0], [3.0]])
    hvd.broadcast_variables(optimizer.variables, 0)
    assert_close(optimizer.variables[:4], [5, 0.1, [2], [3]])


@pytest.mark.sweep(1)
def test_an_elastic_state_goes_back_into_a_round():
    model = compiled(Ranks(), lambda: fo.FusedAdam(exchange=KINDS["local"]), build=wide_model)
    x, y = (each[RANK::SIZE] for each in regression_data())
    model.train_on_batch(x, y)
    state, committed = hvd.elastic.KerasState(model), everything(model)
    for _ in range(3):
        model.train_on_batch(x, y)
    state.restore()
    state.sync()
    assert_same_bits(everything(model), committed)
